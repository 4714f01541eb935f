"""Comparing each rank's shards of a step's tensors with the reference's whole tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from maester.distributed.world import World
from maester.launcher import node_name
from maester.parallel.shards import local, own_part

_ROUNDING_MARGIN = 3
"""A sound result may be this many times as far off as the plain one in the same precision."""
_ONE_RANK_MARGIN = 4
"""A single rank's part may be off by this many times as much again, as it can be very small."""
_LARGEST_LIMIT = 0.5
"""No precision excuses a larger error."""
_NAMED_RANKS = 4


class Mismatch(NamedTuple):
    what: str
    error: float
    limit: float
    """The error and its limit are both relative, in the 2-norm."""
    ranks: list[str]
    """This names the ranks on which it is off. It is empty if it is off on all that hold a part."""

    def __str__(self) -> str:
        where = f" on {', '.join(self.ranks[:_NAMED_RANKS])}" if self.ranks else ""
        if len(self.ranks) > _NAMED_RANKS:
            where += f" and {len(self.ranks) - _NAMED_RANKS} more"
        return (
            f"{self.what} is off by {self.error:.2%}{where}, and rounding explains {self.limit:.2%}"
        )


def worst_mismatch(
    world: World,
    least_limit: float,
    what: str,
    found: Mapping[str, Tensor],
    exact: Mapping[str, Tensor],
    rounded: Mapping[str, Tensor],
    origins: Mapping[str, Tensor] | None = None,
) -> Mismatch | None:
    """Returns the tensor that is furthest beyond what rounding explains, if any is.

    All ranks must call this together, and get the same answer.

    Args:
        least_limit: A relative error that is accepted even where `rounded` has none.
        what: Describes one of the tensors, with {} for its name.
        found: The rank's own tensors, which may be sharded. In a pipeline it has only some.
        exact: All tensors, whole, as computed in float32.
        rounded: The same, as computed in the job's precision.
        origins: With these, `exact` and `rounded` are changes, and `found` is an origin plus its
            change. The rounding of that sum does not count.
    """
    # A gradient that should be zero, such as that of the keys' bias, is only rounding.
    sizes = {name: _root_mean_square(x) for name, x in exact.items()}
    smallest = torch.stack(list(sizes.values())).median() / 100
    rows = []
    for name, expected in exact.items():
        size = sizes[name].maximum(smallest)
        rounding = _root_mean_square(rounded[name] - expected) / size.clamp(min=1e-30)
        limit = (_ROUNDING_MARGIN * rounding + least_limit).clamp(max=_LARGEST_LIMIT)
        wrong = right = expected.new_zeros(())
        if name in found:
            part = own_part(found[name])
            origin = origins[name][part] if origins else torch.zeros_like(wrong)
            difference = local(found[name]).detach().to(expected) - origin - expected[part]
            last_bits = 2 * torch.finfo(origin.dtype).eps * origin.abs()
            difference = (difference.abs() - last_bits).clamp(min=0)
            wrong = difference.square().sum()
            right = expected[part].square().sum().maximum(size.square() * difference.numel())
        rows.append(torch.stack([wrong, right, limit / world.size]))
    own = torch.stack(rows).cpu().double()
    wrong, right, limits = torch.tensor(world.all_reduce_sum(own.tolist())).double().T

    own_errors = _relative(own[:, 0], own[:, 1])
    worst_errors = torch.tensor(world.all_reduce_max(*own_errors.tolist()))
    errors = _relative(wrong, right)
    limits = limits.nan_to_num(nan=least_limit).clamp(min=least_limit)
    excess = errors.maximum(worst_errors / _ONE_RANK_MARGIN) / limits
    row = int(excess.argmax())
    if excess[row] <= 1:
        return None

    has_part = bool(own[row, 1] > 0)
    is_off = bool(own_errors[row] > limits[row])
    answers = world.gather((has_part, is_off, node_name()))
    ranks = [f"rank {rank} ({node})" for rank, (_, off, node) in enumerate(answers) if off]
    is_everywhere = len(ranks) == sum(has for has, _, _ in answers)
    error = errors[row] if is_everywhere else worst_errors[row]
    return Mismatch(
        what=what.format(list(exact)[row]),
        error=float(error),
        limit=float(limits[row]),
        ranks=[] if is_everywhere else ranks,
    )


def _root_mean_square(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def _relative(wrong: Tensor, right: Tensor) -> Tensor:
    """Returns the relative error from sums of squares. It is infinite if they are not finite."""
    return (wrong / right.clamp(min=1e-60)).sqrt().nan_to_num(nan=torch.inf, posinf=torch.inf)
