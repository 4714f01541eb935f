"""What each kind of device can do. A kind that is not listed gets the cautious defaults."""

from typing import NamedTuple

import torch


class Abilities(NamedTuple):
    tuned_kernels: bool = False
    """Without these, every kernel takes its plain form, whose shapes do not depend on the data."""
    collectives: bool = True
    """It has collectives and streams, which FSDP2 needs. Without them a job has one rank."""
    float64: bool = False
    float16: bool = False
    """It has float16, and the operator that loss scaling needs."""
    fused_optimizers: bool = False
    pinned_memory: bool = False
    """It has pinned memory, and a stream that copies from it."""
    timed_events: bool = False
    """It has streams, on which events note when it gets to them."""
    memory_cap: bool = False
    compile_backend: str | None = None
    """This back end takes the place of the default one."""
    is_lazy: bool = False
    """It records operations, and compiles and runs them together."""


_TUNED = Abilities(
    tuned_kernels=True,
    float64=True,
    float16=True,
    fused_optimizers=True,
    compile_backend="inductor",
)
ABILITIES = {
    "cpu": _TUNED,
    "cuda": _TUNED._replace(pinned_memory=True, timed_events=True, memory_cap=True),
    "xpu": Abilities(
        float16=True,
        fused_optimizers=True,
        pinned_memory=True,
        timed_events=True,
        compile_backend="inductor",
    ),
    "mps": Abilities(collectives=False),
    "tpu": Abilities(compile_backend="tpu"),
    "xla": Abilities(collectives=False, is_lazy=True),
}
_UNKNOWN = Abilities()


def abilities_of(device: torch.device) -> Abilities:
    return abilities_of_kind(device.type)


def abilities_of_kind(kind: str) -> Abilities:
    """Takes the kind by name, as a plan may be for one that this PyTorch does not know."""
    return ABILITIES.get(kind, _UNKNOWN)
