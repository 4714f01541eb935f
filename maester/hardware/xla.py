"""torch-xla, which `torch.accelerator` does not know."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch

_Listener = Callable[[object], None]
_listeners: list[tuple[_Listener, _Listener]] = []


def is_asked_for() -> bool:
    return "PJRT_DEVICE" in os.environ and find_spec("torch_xla") is not None


def _module(name: str = "") -> Any:
    # Without this, a number that happens to be 0 or 1 in some step makes a graph of its own.
    os.environ.setdefault("XLA_NO_SPECIAL_SCALARS", "1")
    return importlib.import_module(f"torch_xla{name}")


@functools.cache  # torch-xla warns of a precision that is set twice.
def select() -> torch.device:
    # By default, a TPU multiplies float32 matrices in bfloat16.
    _module(".backends").set_mat_mul_precision("highest")
    return _module().device()


def count() -> int:
    return _module().device_count()


def name(device: torch.device) -> str:
    kind: str = _module(".core.xla_model").xla_device_kind(device)
    return kind if kind.startswith("TPU") else f"XLA {kind}"


def memory(device: torch.device) -> dict[str, int]:
    """Returns `bytes_used`, `peak_bytes_used` and `bytes_limit`, or nothing for host memory."""
    with suppress(RuntimeError):
        return dict(_module(".core.xla_model").get_memory_info(device))
    return {}


def run_recorded(wait: bool) -> None:
    """Runs the operations that have been recorded, and compiles them if their graph is new."""
    with ExitStack() as afterwards:
        for before, after in _listeners:
            before(None)
            afterwards.callback(after, None)
        _module().sync(wait=wait)


@contextmanager
def around_each_graph(before: _Listener, after: _Listener) -> Iterator[None]:
    """Has `run_recorded` call these two around each graph, while the context is open."""
    _listeners.append((before, after))
    try:
        yield
    finally:
        _listeners.pop()
