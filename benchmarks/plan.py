"""The planned peak of a rank's tensors beside that of real steps."""

import argparse
import bisect
import itertools
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import on_ranks
from maester.config import Config
from maester.data.toy import build_toy_corpus
from maester.distributed.world import World
from maester.hardware.device import peak_memory_bytes
from maester.planning.memory import estimate_memory
from maester.resolve.run import estimate_of, resolve
from maester.training.trainer import Trainer

_SIZES = {
    "dim": 256,
    "n_layers": 6,
    "n_heads": 8,
    "head_dim": 32,
    "ffn_dim": 768,
    "vocab_size": 4096,
}
_GEMMA: dict[str, Any] = {"model_name": "gemma3"}
_SHORT: dict[str, Any] = {"seq_len": 64}
_ADAMW = {"optimizer_groups": [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"fused": True}}]}
_WORDY = {"model": _SIZES | {"vocab_size": 32_000}}
_EXPERTS = {"model_name": "qwen3_moe", "model": _SIZES | {"ffn_dim": 192}}
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "Llama": (1, {}),
    "Llama, compiled": (1, {"compile": True}),
    "Llama, bfloat16": (1, {"mixed_precision_param": "bfloat16"}),
    "Llama, short, Muon": (1, _SHORT),
    "Llama, short, AdamW, shard 2": (2, _SHORT | _ADAMW),
    "Llama, short, Muon, replicate 2": (2, _SHORT | {"data_parallel_replicate_degree": 2}),
    "Llama, short, vocabulary 32,000, unfused AdamW": (
        1,
        _SHORT | _WORDY | {"optimizer_groups": [{"opt_class": "torch.optim.AdamW"}]},
    ),
    "Gemma, short, vocabulary 32,000, tensor 2": (
        2,
        _SHORT | _WORDY | _GEMMA | {"tensor_parallel_degree": 2},
    ),
    "Llama, shard 2, accumulating": (2, {"global_batch_size": 4}),
    "Llama, tensor 2, selective": (2, {"tensor_parallel_degree": 2, "ac_mode": "selective"}),
    "Llama, LoRA": (1, {"lora": {}}),
    "Llama, QLoRA, shard 2, full": (2, {"lora": {"load_in_4bit": True}, "ac_mode": "full"}),
    "Gemma, shard 2, full": (2, _GEMMA | {"ac_mode": "full"}),
    "Gemma, context 2": (2, _GEMMA | {"context_parallel_degree": 2}),
    "Gemma, shard 2, selective, compiled": (2, _GEMMA | {"ac_mode": "selective", "compile": True}),
    "Gemma, tensor 2, short, bfloat16": (
        2,
        _GEMMA | _SHORT | {"tensor_parallel_degree": 2, "mixed_precision_param": "bfloat16"},
    ),
    "Qwen3-MoE, expert 2": (2, _EXPERTS | {"expert_parallel_degree": 2}),
}


def planned_and_measured(world: World, config: Config) -> tuple[float, float]:
    """In GiB. A CPU's allocator keeps no count, so the profiler's record of it is added up."""
    spec = resolve(config, world.size, world.device)
    with torch.autograd.profiler.profile(profile_memory=True) as record:
        trainer = Trainer(spec, world)
        trainer.load()
        with closing(trainer.batches()) as batches:
            for _ in range(2):
                trainer.train_step(next(batches))
    on_cpu = world.device.type == "cpu"
    peak = _recorded_peak(record.kineto_results) if on_cpu else peak_memory_bytes(world.device)
    return estimate_memory(estimate_of(spec, world.device)).peak, max(world.gather(peak)) / 2**30


def _recorded_peak(results: Any) -> int:
    """The record misses what gloo's threads free. That shows when the memory is given out again,
    and such a tensor is taken to have ended with the first collective after it began."""
    nodes, found = list(results.experimental_event_tree()), []
    while nodes:
        nodes += (node := nodes.pop()).children
        if node.name == "[memory]":
            found.append((node.start_time_ns, node.extra_fields.alloc_size, node.extra_fields.ptr))
    ends = sorted(each.end_ns() for each in results.events() if each.name().startswith("gloo:"))
    changes, live = [], dict[int, tuple[int, int]]()
    for time, size, place in sorted(found):
        if size > 0:
            for old in [at for at, (_, n) in live.items() if at < place + size and place < at + n]:
                began, lost = live.pop(old)
                changes.append((min([time, *ends[bisect.bisect(ends, began) :][:1]]), -lost))
            live[place] = time, size
        if size > 0 or live.pop(place, None):
            changes.append((time, size))
    return max(itertools.accumulate(size for _, size in sorted(changes)))


def config_of(name: str, tokenizer: Path, data: Path, dump_dir: Path) -> Config:
    plain: dict[str, Any] = {
        "dump_dir": dump_dir,
        "model_name": "llama3",
        "flavor": "debugmodel",
        "model": _SIZES,
        "tokenizer_name": tokenizer,
        "dataset": {"data_dirs": [data], "num_data_workers": 0},
        "seq_len": 1024,
        "train_batch_size": 1,
        "mixed_precision_param": "float32",
        "compile": False,
    }
    return Config(**plain | CASES[name][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    wanted = parser.parse_args().only
    print("| Run | Planned, MiB | Measured | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        build_toy_corpus(toy := Path(folder, "toy"))
        for name, (ranks, _) in ((k, v) for k, v in CASES.items() if wanted in k):
            config = config_of(name, toy / "tokenizer", toy / "code", Path(folder))
            planned, measured = on_ranks(ranks, planned_and_measured, config)
            error = planned / measured - 1
            print(
                f"| {name} | {planned * 1024:.0f} | {measured * 1024:.0f} | {error:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
