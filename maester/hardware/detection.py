"""What this machine has."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from maester.hardware.cards import Card, recognize
from maester.hardware.device import (
    device_memory_bytes,
    device_name,
    device_type,
    gpu_count,
    has_bfloat16,
)

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class DeviceGroup:
    """Describes the devices of one model that this machine has, or its CPU cores."""

    kind: str
    count: int
    card: Card | None
    remark: str = ""


def card_of(device: torch.device) -> Card:
    """Describes a device by its own answers, with the peak from the table of known cards."""
    name = device_name(device)
    if device.type == "cpu":
        return Card(name, host_memory_gib(), None, has_bfloat16(device), has_float8=False)
    known = recognize(name)
    size = device_memory_bytes(device)
    memory = size / 2**30 if size else host_memory_gib()
    if known and device.type == "tpu":  # torch-tpu gives a chip's, which two ranks may share.
        memory = min(memory, known.memory_gib)
    return Card(
        name=name,
        memory_gib=memory,
        teraflops=known.teraflops if known else None,
        has_bfloat16=has_bfloat16(device),
        has_float8=_has_float8(device),
    )


def _has_float8(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    properties = torch.get_device_module(device).get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.startswith(("gfx94", "gfx95", "gfx12"))
    return (properties.major, properties.minor) >= (8, 9)


def host_memory_gib() -> float:
    """Returns the host's memory, or the container's limit if that is lower."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdecimal():
            sizes.append(int(limit))
    return min(sizes) / 2**30


def detect(cores: int) -> list[DeviceGroup]:
    """Lists this machine's accelerators, also those that PyTorch does not see, and then its CPU."""
    kind = "ROCm" if torch.version.hip else device_type().upper()
    cards = [card_of(torch.device(device_type(), index)) for index in range(gpu_count())]
    found = [DeviceGroup(kind, cards.count(card), card) for card in dict.fromkeys(cards)]
    if torch.backends.mps.is_available():
        card = card_of(torch.device("mps"))._replace(name="Apple GPU")
        found.append(
            DeviceGroup("MPS", 1, card, 'a job of one rank can take it with device = "mps"')
        )
    chips = len(list(Path("/dev").glob("accel[0-9]*")))
    named = {"TPU_NAME", "TPU_ACCELERATOR_TYPE", "COLAB_TPU_ADDR"} & os.environ.keys()
    if kind not in ("TPU", "XLA") and (chips or named or os.environ.get("PJRT_DEVICE") == "TPU"):
        found.append(
            DeviceGroup("TPU", chips or 1, None, "PyTorch does not see it. Install torch-tpu")
        )
    return [*found, DeviceGroup("CPU", cores, card_of(torch.device("cpu")))]
