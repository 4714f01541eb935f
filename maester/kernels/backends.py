"""Which attention back ends a device has, and switching FlashAttention 3 or 4 on."""

from typing import NamedTuple

import torch
from torch.nn import attention as registry

from maester.config.settings import AttentionBackend
from maester.errors import first_line
from maester.hardware.abilities import abilities_of
from maester.hardware.device import architecture_of, has_bfloat16, has_host_memory_only


class _Flash(NamedTuple):
    """Describes a newer FlashAttention, which torch's registry can put in place of its own."""

    name: str
    """torch's registry knows it by this name."""
    title: str
    architectures: tuple[str, ...]
    """It runs on the cards whose architecture begins with one of these."""
    example_card: str


_NEWER_FLASH = {
    "flash3": _Flash("FA3", "FlashAttention 3", ("sm_90",), "H100"),
    "flash4": _Flash("FA4", "FlashAttention 4", ("sm_90", "sm_10"), "H100 or B200"),
}


def obstacle(backend: AttentionBackend, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the back end cannot run on this device in this precision, or None."""
    if backend == "auto":
        return None
    if has_host_memory_only(device):
        return "there is no GPU"
    if not abilities_of(device).tuned_kernels:
        return f"{device.type} has only plain attention"
    if backend != "flex" and (dtype.itemsize != 2 or not has_bfloat16(device)):
        return "it needs 16-bit precision, and a card as new as the A100"
    if backend == "cudnn" and torch.version.hip:
        return "it needs an NVIDIA GPU"
    return _flash_obstacle(backend, device) if backend in _NEWER_FLASH else None


def _flash_obstacle(backend: AttentionBackend, device: torch.device) -> str | None:
    flash = _NEWER_FLASH[backend]
    if not architecture_of(device).startswith(flash.architectures):
        return f"it needs a card such as the {flash.example_card}"
    if not _has_registry():
        return "it needs torch 2.11"
    try:
        activate(backend)
    except ModuleNotFoundError:
        return f"it needs {flash.title} installed"
    except Exception as error:  # Such as one that was built for another torch.
        return f"{flash.title} does not load: {first_line(error).rstrip('.')}"
    activate("auto")
    return None


def activate(backend: AttentionBackend) -> None:
    """Puts the back end's FlashAttention in place of torch's in this process, or restores that."""
    if not _has_registry():
        return
    wanted = _NEWER_FLASH[backend].name if backend in _NEWER_FLASH else None
    active = registry.current_flash_attention_impl()
    if active == wanted:
        return
    if active:
        registry.restore_flash_attention_impl()
    if wanted:
        registry.activate_flash_attention_impl(wanted)


def _has_registry() -> bool:
    """torch 2.10 has a first form of it, which cannot restore its own kernels."""
    return hasattr(registry, "restore_flash_attention_impl")
