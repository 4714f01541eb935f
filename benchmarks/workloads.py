"""The jobs of the benchmarks, and the files from which every trainer reads one."""

import contextlib
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.job import ADAMW, MAX_GRAD_NORM, Job, positions_of
from maester.cli import main as maester
from maester.config.architecture import Architecture
from maester.config.settings import ModelSettings
from maester.data.toy import build_toy_corpus
from maester.models.family import sizes
from maester.models.flops import flops_per_token
from maester.models.hf_format import architecture_to_hf
from maester.models.registry import resolve_architecture
from maester.models.spec import ModelSpec


@dataclass(frozen=True)
class Workload:
    model_name: str
    flavor: str
    model: dict[str, Any]
    seq_len: int = 1024
    sequences_per_rank: int = 2
    document_masking: bool = False

    @property
    def model_settings(self) -> dict[str, Any]:
        return {"model_name": self.model_name, "flavor": self.flavor, "model": self.model}

    @property
    def architecture(self) -> Architecture:
        return resolve_architecture(ModelSettings(**self.model_settings), 2048)

    def flops_per_token(self, job: Job) -> float:
        """Under a document mask, with the keys that the samples' queries see."""
        model = ModelSpec(self.architecture).build()
        if not self.document_masking:
            return flops_per_token(model, self.seq_len)
        earlier = statistics.mean(x for s in job.samples() for x in positions_of(s["document_ids"]))
        return flops_per_token(model, round(2 * earlier) + 1)

    def write(self, folder: Path, precision: str, ranks: int, steps: int) -> Job:
        """Real documents: the modules of Python's library, cut before each function and class."""
        build_toy_corpus(toy := folder.parent / "toy")
        (folder / "text").mkdir(parents=True)
        texts = pq.read_table(toy / "code").to_pylist()
        (folder / "text/all.jsonl").write_text("".join(json.dumps(x) + "\n" for x in texts))
        adamw = {"opt_class": "torch.optim.AdamW", "opt_cfg": ADAMW | {"fused": True}}
        settings = self.model_settings | {
            "dump_dir": str(folder / "jobs"),
            "tokenizer_name": str(toy / "tokenizer"),
            "dataset": {"data_dirs": [str(toy / "code")]},
            "seq_len": self.seq_len,
            "train_batch_size": self.sequences_per_rank,
            "global_batch_size": self.sequences_per_rank * ranks,
            "document_masking": self.document_masking,
            "mixed_precision_param": precision,
            "optimizer_groups": [adamw],
            "max_grad_norm": MAX_GRAD_NORM,
            "train_timeout_seconds": 1800,
            "init_timeout_seconds": 1800,
            "enable_checkpoint": False,
            "model_weights_only": False,
        }
        lines = (f"{name} = {_toml(value)}\n" for name, value in settings.items())
        (folder / "maester.toml").write_text("".join(lines))
        with (folder / "samples.jsonl").open("w") as file, contextlib.redirect_stdout(file):
            dump = ["data", "dump", str(folder / "maester.toml"), f"--last-step={steps + 1}"]
            assert maester(dump) == 0
        shape = self.seq_len, self.sequences_per_rank, self.document_masking
        return Job(
            str(folder), architecture_to_hf(self.architecture), *shape, precision, ranks, steps
        )


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {_toml(each)}" for name, each in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _experts(count: int, active: int, vocab: int) -> dict[str, Any]:
    own = {"n_experts": count, "n_active_experts": active, "router_aux_loss_coef": 0.001}
    return own | {"vocab_size": vocab}


_LLAMA = sizes(576, 6, 9, 3, 1536) | {"vocab_size": 49_152}
WORKLOADS = {
    "A": Workload("llama3", "custom", _LLAMA),
    "B": Workload("gemma3", "270M", {"n_layers": 6}, 4096, 1),
    "C": Workload("llama3", "custom", _LLAMA, 4096, 1, document_masking=True),
    "moe": Workload("qwen3_moe", "custom", sizes(512, 4, 8, 4, 256) | _experts(32, 4, 8192)),
    "tiny": Workload("llama3", "debugmodel", {"n_layers": 1, "vocab_size": 2048}, 128),
}
