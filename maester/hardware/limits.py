"""Caps on a rank's memory, and knowing when one has been hit."""

import resource

import torch

from maester.config.settings import MemorySettings


def cap_memory(settings: MemorySettings, device: torch.device) -> None:
    if settings.vram_fraction and device.type != "cpu":
        module = torch.get_device_module(device)
        module.set_per_process_memory_fraction(settings.vram_fraction, device)
    if settings.ram_limit_gb:
        # Not the address space, of which a GPU's driver reserves terabytes.
        limit, hard = (
            int(settings.ram_limit_gb * 2**30),
            resource.getrlimit(resource.RLIMIT_DATA)[1],
        )
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("DefaultCPUAllocator", "out of memory", "bad_alloc")
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)
