"""Pinned host memory, which torch's allocator rounds up to powers of two unless told not to."""

import os

import torch

_NO_ROUNDING = "pinned_max_round_threshold_mb"
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch reads the first of these that is set."""


def users_allocator_settings() -> str | None:
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), None)


def rounds_pinned_memory() -> bool:
    """Returns whether pinned allocations will be rounded up. A user's own threshold counts so.

    Before torch 2.15 no threshold is safe: the allocator may then hand out a freed block that is
    too small (pytorch#192722).
    """
    return torch.__version__ < "2.15" or _NO_ROUNDING in (users_allocator_settings() or "")


def pinned_memory_settings() -> list[str]:
    """Returns the allocator's settings with which tensors above 1 MiB take their exact size. The
    copy for an async checkpoint would otherwise take up to twice its own."""
    return [] if rounds_pinned_memory() else [f"{_NO_ROUNDING}:1"]


def free_cached_pinned_memory(device: torch.device) -> None:
    """Frees the cache between stages, whose tensors may differ in size, if torch is able to."""
    if device.type == "cuda" and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
