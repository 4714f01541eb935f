"""What the benchmarks share: the device, its speed, and how a series of figures is told."""

import statistics
import time
from collections.abc import Callable, Iterable

import torch

from maester.hardware.device import device_name, device_type, has_bfloat16, wait_for_device

DEVICE = torch.device(device_type())
PRECISION = "bfloat16" if has_bfloat16(DEVICE) else "float32"
"""Emulating bfloat16 would measure the emulation."""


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
    size = 2048 if DEVICE.type == "cpu" else 16384
    a, b, out = torch.randn(3, size, size, device=DEVICE, dtype=getattr(torch, precision))
    times = [seconds_of(lambda: torch.mm(a, b.T, out=out)) for _ in range(12)]
    return 2 * size**3 / statistics.median(times[2:])


def spread(values: Iterable[float], form: str) -> str:
    """The median and the range."""
    series = sorted(values)
    middle = f"{statistics.median(series):{form}}"
    return middle if len(series) == 1 else f"{middle} ({series[0]:{form}} to {series[-1]:{form}})"
