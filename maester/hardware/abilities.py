"""What each kind of device can do. A kind that is not listed gets the cautious defaults."""

from typing import NamedTuple

import torch


class Abilities(NamedTuple):
    tuned_kernels: bool = False
    """Else every kernel takes its plain form, with shapes that the data does not change."""
    collectives: bool = True
    """With them and with streams, which FSDP2 needs. Else a job has one rank."""
    float64: bool = False
    float16: bool = False
    """With the operator that scales the loss."""
    fused_optimizers: bool = False
    pinned_memory: bool = False
    """And a stream that copies from it."""
    memory_cap: bool = False
    compile_backend: str | None = None
    """Which takes the place of the default."""
    is_lazy: bool = False
    """It records operations, and compiles and runs them together."""


_TUNED = Abilities(
    True, float64=True, float16=True, fused_optimizers=True, compile_backend="inductor"
)
ABILITIES = {
    "cpu": _TUNED,
    "cuda": _TUNED._replace(pinned_memory=True, memory_cap=True),
    "xpu": Abilities(
        float16=True, fused_optimizers=True, pinned_memory=True, compile_backend="inductor"
    ),
    "mps": Abilities(collectives=False),
    "tpu": Abilities(compile_backend="tpu"),
    "xla": Abilities(collectives=False, is_lazy=True),
}
_UNKNOWN = Abilities()


def abilities_of(device: torch.device) -> Abilities:
    return abilities_of_kind(device.type)


def abilities_of_kind(kind: str) -> Abilities:
    """A plan may be for one that this PyTorch does not know."""
    return ABILITIES.get(kind, _UNKNOWN)
