"""muP's learning rates, which depend on how an optimizer's step grows with the width."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.optim import Optimizer

from maester.config.settings import OptimizerGroup
from maester.errors import UserError
from maester.models.layers.parameters import HIDDEN_ROLES, ParameterSpec


class _Powers(NamedTuple):
    """Gives the power of the width's ratio that scales the learning rate of each kind of weight."""

    hidden: float
    """This is for a block's matrices."""
    embedding: float
    """This is for the embedding and the lm_head."""
    vector: float
    fixed_outputs: float
    """This is for matrices whose outputs do not grow with the width, such as a router's."""


# Each element moves by about the rate, and a matmul sums the width's worth of them.
_ADAM = _Powers(hidden=-1, embedding=0, vector=0, fixed_outputs=-1)
# The step's spectral norm is the rate, whatever the width.
_MUON = _Powers(hidden=0, embedding=0.5, vector=0, fixed_outputs=-0.5)
_MUON_WITH_ADAMW_RMS = _Powers(hidden=-0.5, embedding=0, vector=0, fixed_outputs=-1)
_SGD = _Powers(hidden=0, embedding=1, vector=1, fixed_outputs=-1)

_POWERS = {
    "adam": _ADAM,
    "rmsprop": _ADAM,
    "adagrad": _ADAM,
    "lion": _ADAM,
    "muon": _MUON,
    "sgd": _SGD,
}
"""An optimizer takes the first entry whose key is part of its class's name."""


def lr_scale(group: OptimizerGroup, spec: ParameterSpec | None) -> float:
    """Returns the factor that muP puts on that parameter's learning rate, or 1 without muP."""
    if spec is None or spec.width_ratio is None:
        return 1.0
    kind = group.opt_class.rpartition(".")[2].lower()
    powers = next((each for word, each in _POWERS.items() if word in kind), None)
    if powers is None:
        raise UserError(
            f"enable_mup has no rule for {group.opt_class}. Use Muon, SGD, or one like AdamW."
        )
    if group.opt_cfg.get("adjust_lr_fn") == "match_rms_adamw":
        powers = _MUON_WITH_ADAMW_RMS
    if spec.has_fixed_outputs:
        power = powers.fixed_outputs
    elif len(spec.shape) == 1:
        power = powers.vector
    else:
        power = powers.hidden if spec.role in HIDDEN_ROLES else powers.embedding
    return spec.width_ratio**power


@contextmanager
def scaled(optimizer: Optimizer, scale: float) -> Iterator[None]:
    """Multiplies the optimizer's learning rate by `scale` within the block.

    Outside it, schedules and metrics see the configured rate. A decoupled weight decay, which is
    multiplied by the rate, is divided by the scale and so stays as strong as it was.
    """
    if scale == 1:
        yield
        return
    options = optimizer.param_groups[0]
    kind = type(optimizer).__name__.lower()
    factors = {"lr": scale}
    if options.get("decoupled_weight_decay") or any(
        word in kind for word in ("adamw", "muon", "lion")
    ):
        factors["wd"] = factors["weight_decay"] = 1 / scale
    before = {key: options[key] for key in factors if key in options}
    options.update({key: value * factors[key] for key, value in before.items()})
    try:
        yield
    finally:
        options.update(before)
