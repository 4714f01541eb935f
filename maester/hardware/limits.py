"""Caps on a rank's memory, and knowing when one has been hit."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from maester.config.settings import MemorySettings
from maester.errors import UserError
from maester.hardware.abilities import abilities_of

_HEADROOM = 2**28
"""This is for the stacks of threads that are yet to start, which are mapped and hardly used."""


def cap_memory(settings: MemorySettings, device: torch.device) -> None:
    """Applies `vram_fraction` and `ram_limit_gb` to this process."""
    if settings.vram_fraction and abilities_of(device).memory_cap:
        module = torch.get_device_module(device)
        module.set_per_process_memory_fraction(settings.vram_fraction, device)
    if settings.ram_limit_gb:
        held, unused = _held_and_unused()
        limit = int(settings.ram_limit_gb * 2**30)
        if limit < held + _HEADROOM:
            raise UserError(
                f"ram_limit_gb is {settings.ram_limit_gb:g}, and a rank holds {held / 2**30:.1f} "
                "GiB before it has a model. Raise it."
            )
        # This counts what is mapped, used or not. But unlike a limit on the address space, it
        # leaves out the terabytes that a GPU's driver reserves.
        limit += unused + _HEADROOM
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


@contextmanager
def capped_memory(settings: MemorySettings, device: torch.device) -> Iterator[None]:
    """Caps the memory and lifts the caps afterwards, for a process that goes on to other work."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        cap_memory(settings, device)
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        if settings.vram_fraction:
            cap_memory(MemorySettings(vram_fraction=1), device)


def spare_bytes(settings: MemorySettings, device: torch.device) -> int:
    """Returns how much memory a rank may take for a while, between two steps."""
    if device.type != "cuda":  # Other ranks and programs share the host's. Other devices guess.
        return int(2**30 * min(2, (settings.ram_limit_gb or 16) / 8))
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    held = module.memory_reserved(device)
    most = min(free + held, int(total * (settings.vram_fraction or 1)))
    return max(0, most - module.memory_allocated(device))


def _held_and_unused() -> tuple[int, int]:
    """Returns this process's resident bytes, and those that it has mapped beyond them."""
    status = Path("/proc/self/status")
    if not status.exists():
        return 0, 0
    sizes = dict(re.findall(r"(VmRSS|VmData):\s*(\d+)", status.read_text()))
    held, mapped = (1024 * int(sizes.get(name, 0)) for name in ("VmRSS", "VmData"))
    return held, max(0, mapped - held)


def is_out_of_memory(error: BaseException) -> bool:
    signs = (
        "DefaultCPUAllocator",
        "out of memory",
        "bad_alloc",
        "RESOURCE_EXHAUSTED",
        "can't start new thread",
    )
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return has_sign or isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_host_out_of_memory(error: BaseException) -> bool:
    """Returns whether an out-of-memory error is about the host's memory and not a device's."""
    return not (
        isinstance(error, torch.OutOfMemoryError)
        or re.search("out of memory|RESOURCE_EXH", str(error))
    )
