"""One rank of one trainer, timed by the same clock as the others: the end of each optimizer step.

python -m benchmarks.timed TRAINER MODEL PRECISION FOLDER
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import workload
from maester.hardware.device import device_type, gpu_count, peak_memory_bytes
from maester.models.hf_format import architecture_to_hf
from maester.models.registry import make_architecture


def run_maester(workload_name: str, precision: str, folder: Path) -> None:
    """Through its command line, reading and tokenizing Parquet text as it goes."""
    from maester.cli import main

    sizes = dict(workload.MODELS[workload_name])
    adamw = {"opt_class": "torch.optim.AdamW", "opt_cfg": workload.ADAMW | {"fused": True}}
    settings = {
        "model_name": sizes.pop("model_name"),
        "model": json.dumps(sizes),
        "optimizer_groups": json.dumps([adamw]),
        "seq_len": workload.SEQ_LEN,
        "train_batch_size": workload.SEQUENCES_PER_RANK,
        "train_num_steps": workload.STEPS,
        "max_grad_norm": workload.MAX_GRAD_NORM,
        "mixed_precision_param": precision,
        "tokenizer_name": folder / "toy" / "tokenizer",
        "dataset.data_dirs": folder / "toy" / "code",
        "dump_dir": folder,
    }
    config = Path(__file__).with_name("maester.toml")
    if status := main(["train", str(config), *(f"--{k}={v}" for k, v in settings.items())]):
        sys.exit(status)


def run_hugging_face(
    workload_name: str, precision: str, folder: Path, compiles: bool = True
) -> None:
    """On tokens that are ready in memory. On several ranks it uses DDP."""
    import transformers

    sizes = workload.MODELS[workload_name]
    described = architecture_to_hf(make_architecture(sizes))
    config = transformers.AutoConfig.for_model(**described, use_cache=False)
    ranks = int(os.environ["WORLD_SIZE"])
    count = workload.STEPS * workload.SEQUENCES_PER_RANK * ranks
    tokens = torch.randint(sizes["vocab_size"], (count, workload.SEQ_LEN))
    arguments = transformers.TrainingArguments(
        output_dir=folder / "hugging-face",
        per_device_train_batch_size=workload.SEQUENCES_PER_RANK,
        max_steps=workload.STEPS,
        max_grad_norm=workload.MAX_GRAD_NORM,
        optim="adamw_torch_fused",
        learning_rate=workload.ADAMW["lr"],
        adam_beta2=workload.ADAMW["betas"][1],
        bf16=precision == "bfloat16",
        torch_compile=compiles,
        use_cpu=gpu_count() == 0,
        ddp_backend="gloo" if ranks > 1 and gpu_count() == 0 else None,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    model = transformers.AutoModelForCausalLM.from_config(config)
    transformers.Trainer(model, arguments, train_dataset=samples).train()


TRAINERS: dict[str, Callable[..., None]] = {
    "maester": run_maester,
    "hugging-face": run_hugging_face,
    "hugging-face-eager": partial(run_hugging_face, compiles=False),
}


def main(trainer: str, workload_name: str, precision: str, folder: Path) -> None:
    ends: list[float] = []

    def note_the_time(*_: object) -> None:
        if gpu_count():
            torch.accelerator.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_the_time)
    TRAINERS[trainer](workload_name, precision, folder)
    if os.environ["RANK"] == "0":
        peak = peak_memory_bytes(torch.device(device_type()))
        (folder / "timing.json").write_text(json.dumps({"ends": ends, "peak_bytes": peak}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
