"""Which attention back ends a device has, and switching FlashAttention 3 on."""

from importlib.util import find_spec

import torch
from torch.nn import attention as registry

from maester.config.settings import AttentionBackend
from maester.errors import first_line
from maester.hardware.abilities import abilities_of
from maester.hardware.device import architecture_of, has_bfloat16, has_host_memory_only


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
    if backend == "flash3":
        if architecture_of(device) != "sm_90":
            return "it needs a card such as the H100"
        if not (find_spec("flash_attn_interface") and _has_flash3()):
            return "it needs FlashAttention 3 installed, and torch 2.11"
        try:
            activate("flash3")
        except Exception as error:  # Such as one that was built for another torch.
            return f"FlashAttention 3 does not load: {first_line(error).rstrip('.')}"
        activate("auto")
    return None


def activate(backend: AttentionBackend) -> None:
    """Switches FlashAttention 3 on or off, in place of torch's flash kernels in this process."""
    is_active = _has_flash3() and registry.current_flash_attention_impl() == "FA3"
    if backend == "flash3" and not is_active:
        registry.activate_flash_attention_impl("FA3")
    elif is_active and backend != "flash3":
        registry.restore_flash_attention_impl()


def _has_flash3() -> bool:
    if not hasattr(registry, "list_flash_attention_impls"):
        return False
    return "FA3" in registry.list_flash_attention_impls()
