"""One rank of one trainer, on the same clock as the others: the end of each step of AdamW.

python -m benchmarks.timed MODULE:FUNCTION JOB.json
"""

import json
import multiprocessing
import os
import pkgutil
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.job import Job

ON_GPU = torch.cuda.is_available()
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::_scaled_mm", "aten::_grouped_mm")
_WITHIN = {
    "attention": ("attention",),
    "optimizer": ("adamw",),
    "collectives": ("fsdp::", "c10d"),
}


class Clock:
    def __init__(self, job: Job):
        self._job, self._ends = job, list[float]()
        self._profiler = torch.profiler.profile()
        self.result: dict[str, Any] = {}

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        # Maester first tries its optimizer on tiny weights, and torchtitan wraps its own.
        if type(optimizer) is not torch.optim.AdamW or max(x.numel() for x in weights) <= 8:
            return
        if ON_GPU:
            torch.cuda.synchronize()
        self._ends.append(time.perf_counter())
        if len(self._ends) == self._job.steps:
            self.result = {
                "ends": list(self._ends),
                "peak_bytes": _peak_bytes(),
                "parameters": _count(weights),
            }
            if self._job.profiles:
                self._profiler.start()
                self._ends[-1] = time.perf_counter()
        elif len(self._ends) > self._job.steps:
            self._profiler.stop()
            self.result["profile"] = _seconds(self._profiler, self._ends[-1] - self._ends[-2])


def _peak_bytes() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + _peak_of_workers()


def _peak_of_workers() -> int:
    """Maester reads its data in another process."""
    files = (Path(f"/proc/{each.pid}/status") for each in multiprocessing.active_children())
    lines = (line for file in files if file.exists() for line in file.read_text().splitlines())
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def _count(weights: list[torch.Tensor]) -> int:
    count = sum(each.numel() for each in weights)
    if not hasattr(weights[0], "_fsdp_flattened"):
        return count
    total = torch.tensor(count, device=weights[0].device)  # FSDP1 shows a rank only its shards.
    torch.distributed.all_reduce(total)
    return int(total)


def _seconds(profiler: Any, whole: float) -> dict[str, float]:
    """Where a step went. gloo's own threads are left out: the step waits for them."""
    seconds = defaultdict[str, float](float)
    for event in profiler.events():
        path, parent = event.name.lower(), event
        while parent := parent.cpu_parent:
            path += parent.name.lower()
        kinds = [kind for kind, parts in _WITHIN.items() if any(part in path for part in parts)]
        if event.name in _PRODUCTS:
            kinds.append("products")
        if kinds and "gloo:" not in path and event.device_type.name == "CPU":
            own = event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            seconds[kinds[0]] += own / 1e6
    named = {kind: seconds[kind] for kind in ("products", *_WITHIN)}
    return named | {"other": whole - sum(named.values())}


def main(trainer: str, job: Job) -> None:
    clock = Clock(job)
    register_optimizer_step_post_hook(clock.after_step)
    pkgutil.resolve_name(trainer)(job)
    if os.environ["RANK"] == "0":
        job.path("timing.json").write_text(json.dumps(clock.result))


if __name__ == "__main__":
    main(sys.argv[1], Job.load(sys.argv[2]))
