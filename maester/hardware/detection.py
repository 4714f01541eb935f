"""What this machine has."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from maester.hardware.cards import Card, recognize
from maester.hardware.device import device_name, device_type, gpu_count, has_bfloat16

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Found:
    kind: str
    count: int
    card: Card | None
    remark: str = ""


def card_of(device: torch.device) -> Card:
    """The device's own answers, and the table's peak if it is in there."""
    name = device_name(device)
    if device.type == "cpu":
        return Card(name, host_memory_gib(), None, has_bfloat16(device), False)
    properties = torch.get_device_module(device).get_device_properties(device)
    if torch.version.hip:
        float8 = properties.gcnArchName.startswith(("gfx94", "gfx95", "gfx12"))
    else:
        float8 = (getattr(properties, "major", 0), getattr(properties, "minor", 0)) >= (8, 9)
    peak = known.teraflops if (known := recognize(name)) else None
    return Card(name, properties.total_memory / 2**30, peak, has_bfloat16(device), float8)


def host_memory_gib() -> float:
    """Or the container's limit."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdecimal():
            sizes.append(int(limit))
    return min(sizes) / 2**30


def detect(cores: int) -> list[Found]:
    kind = "ROCm" if torch.version.hip else device_type().upper()
    cards = [card_of(torch.device(device_type(), index)) for index in range(gpu_count())]
    found = [Found(kind, cards.count(card), card) for card in dict.fromkeys(cards)]
    if torch.backends.mps.is_available():
        memory = torch.mps.recommended_max_memory() / 2**30
        card = Card("Apple GPU", memory, None, torch.backends.mps.is_macos_or_newer(14, 0), False)
        found.append(Found("MPS", 1, card, "FSDP2 has no backend for it, so jobs use the CPU"))
    chips = len(list(Path("/dev").glob("accel[0-9]*")))
    named = {"TPU_NAME", "TPU_ACCELERATOR_TYPE", "COLAB_TPU_ADDR"} & os.environ.keys()
    if chips or named or os.environ.get("PJRT_DEVICE") == "TPU":
        found.append(Found("TPU", chips or 1, None, "not supported"))
    return [*found, Found("CPU", cores, card_of(torch.device("cpu")))]
