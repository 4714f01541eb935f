"""What the benchmarks share: the device, clocks, ranks, and small jobs."""

import contextlib
import io
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from maester.cli import main as maester
from maester.config.settings import OptimizerSettings
from maester.data.toy import build_toy_corpus
from maester.distributed.world import join
from maester.hardware.device import device_name, device_type, has_bfloat16, wait_for_device
from maester.launcher import Launch, reserved_port, usable_cores

T = TypeVar("T")

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
DEVICE = torch.device(device_type())
PRECISION = "bfloat16" if has_bfloat16(DEVICE) else "float32"
"""Emulating bfloat16 would measure the emulation."""
MATMUL_SIZE = 2048 if DEVICE.type == "cpu" else 16384


def describe_machine(precision: str = PRECISION) -> str:
    return f"{device_name(DEVICE)}, {precision}, torch {torch.__version__}"


def seconds_of(work: Callable[[], object]) -> float:
    wait_for_device(DEVICE)
    start = time.perf_counter()
    work()
    wait_for_device(DEVICE)
    return time.perf_counter() - start


def matmul_ceiling(precision: str) -> float:
    """The FLOP/s of large products on one GPU or all cores, over about a second."""
    size = MATMUL_SIZE
    a, b, out = torch.randn(3, size, size, device=DEVICE, dtype=getattr(torch, precision))
    times = [seconds_of(lambda: torch.mm(a, b.T, out=out)) for _ in range(12)]
    return 2 * size**3 / statistics.median(times[2:])


def spread(values: Iterable[float], form: str) -> str:
    """The median and the range."""
    series = sorted(values)
    middle = f"{statistics.median(series):{form}}"
    return middle if len(series) == 1 else f"{middle} ({series[0]:{form}} to {series[-1]:{form}})"


def on_ranks(count: int, function: Callable[..., T], *args: object) -> T:
    """Rank 0's result of `function(world, *args)`. Each rank has one thread."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["maester.training.trainer"])
    with reserved_port() as port, ProcessPoolExecutor(count, context) as pool:
        launches = (Launch(rank, count, rank) for rank in range(count))
        calls = [pool.submit(_as_rank, launch, port, function, *args) for launch in launches]
        return calls[0].result()


def _as_rank(launch: Launch, port: int, function: Callable[..., T], *args: object) -> T:
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    torch.set_num_threads(1)
    with join(launch, 600) as world:
        return function(world, *args)


def train_demo(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The metrics of the demo recipe with these settings, on one thread."""
    torch.set_num_threads(1)
    quick = dict.fromkeys(["compile", "enable_checkpoint", "model_weights_only"], False)
    settings = quick | {"dataset.num_data_workers": 0} | settings
    flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        assert maester(["train", "demo", f"--dump-dir={folder}", *flags]) == 0
        lines = Path(folder, "demo/metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@contextlib.contextmanager
def demo_pool() -> Iterator[ProcessPoolExecutor]:
    """For `train_demo`: a fresh process for each job, beside the demo's corpus."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["maester.training.startup", "matplotlib.figure"])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        build_toy_corpus(Path("data/toy"))
        workers = usable_cores() if DEVICE.type == "cpu" else 1
        with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
            yield pool


def image_folder(path: Path) -> Path:
    """Made before the jobs and not after them, and absolute, as `demo_pool` works elsewhere."""
    path.mkdir(parents=True, exist_ok=True)
    return path.resolve()


def optimizer_groups(muon_rate: float | None, adamw_rate: float) -> list[dict[str, Any]]:
    """Muon and AdamW at these fixed rates. Without Muon's, AdamW has all parameters."""
    muon, adamw = (group.model_dump() for group in OptimizerSettings().optimizer_groups)
    muon["opt_cfg"] = {"lr": muon_rate}
    adamw["opt_cfg"] |= {"lr": adamw_rate, "betas": [0.9, 0.95], "weight_decay": 0.0}
    return [muon, adamw] if muon_rate else [adamw]
