"""The global gradient norm, clipping and float16's loss scale, all without the host waiting."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from maester.distributed.collectives import reduce_over_world
from maester.distributed.mesh import Mesh
from maester.kernels.norm import sum_of_squares
from maester.parallel.shards import local, piece_count
from maester.torch_compat import foreach_mul_, update_loss_scale_

_FIRST_SCALE = 2.0**16
_GOOD_STEPS_TO_DOUBLE = 2000


def gradient_norm(parameters: Iterable[Tensor], mesh: Mesh) -> Tensor:
    """Returns the norm of all ranks' gradients together, with one all-reduce.

    The result is the same on every rank, and lies on the gradients' device. A shard that several
    ranks hold counts once. In a pipeline, a rank may have no `parameters`.
    """
    by_copies: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        assert parameter.grad is not None
        copies = mesh.dims.ranks_per_stage // piece_count(parameter)
        by_copies.setdefault(copies, []).append(local(parameter.grad))
    squares = [sum_of_squares(gradients) / copies for copies, gradients in by_copies.items()]
    total = torch.stack(squares).sum() if squares else torch.zeros((), device=mesh.device)
    shared = total.to(mesh.device)
    reduce_over_world(shared)
    return shared.sqrt().to(total.device)


def unscale_and_clip(
    parameters: list[Tensor], norm: Tensor, scale: Tensor | None, max_norm: float
) -> Tensor:
    """Divides the gradients by the loss scale and clips them, in one pass.

    Returns their unscaled norm before clipping. A `max_norm` of 0 turns clipping off.
    """
    factor = torch.ones_like(norm) if scale is None else 1 / scale.to(norm.device)
    norm = norm * factor
    if max_norm:
        factor = factor * (max_norm / (norm + 1e-6)).clamp(max=1)
    if parameters and (max_norm or scale is not None):
        foreach_mul_([local(each.grad) for each in parameters if each.grad is not None], factor)
    return norm


class LossScale:
    """Keeps float16 gradients in range: halves on an overflow, and doubles after good steps."""

    def __init__(self, device: torch.device, saved: dict[str, Any] | None = None):
        saved = saved or {"value": _FIRST_SCALE, "good_steps": 0}
        self.value = torch.tensor(saved["value"], dtype=torch.float32, device=device)
        self.good_steps = torch.tensor(saved["good_steps"], dtype=torch.int32, device=device)

    def update(self, loss: Tensor, norm: Tensor, is_held: Tensor) -> None:
        """Adjusts the scale after a step, unless that is held to be run again.

        A loss that is not finite is not the scale's fault.
        """
        overflow = (loss.isfinite() & ~norm.isfinite().to(loss.device)).float()
        value, good_steps = self.value.clone(), self.good_steps.clone()
        update_loss_scale_(value, good_steps, overflow, _GOOD_STEPS_TO_DOUBLE)
        is_held = is_held.to(loss.device)
        self.value = torch.where(is_held, self.value, value.clamp(min=1))
        self.good_steps = torch.where(is_held, self.good_steps, good_steps)

    def state(self) -> dict[str, Any]:
        return {"value": self.value.item(), "good_steps": self.good_steps.item()}
