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
    """The norm of all gradients together, with one collective. The same on every rank, and beside
    its gradients. A pipeline's rank may have none."""
    by_copies: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        assert parameter.grad is not None
        copies = mesh.dims.ranks_per_stage // piece_count(parameter)
        by_copies.setdefault(copies, []).append(local(parameter.grad))
    squares = [sum_of_squares(gradients) / copies for copies, gradients in by_copies.items()]
    total = torch.stack(squares).sum() if squares else torch.zeros((), device=mesh.device)
    reduce_over_world(shared := total.to(mesh.device))
    return shared.sqrt().to(total.device)


def unscale_and_clip(
    parameters: list[Tensor], norm: Tensor, scale: Tensor | None, max_norm: float
) -> Tensor:
    """Divide out the loss scale and clip, in one pass. Returns the unscaled norm before that."""
    factor = torch.ones_like(norm) if scale is None else 1 / scale.to(norm.device)
    norm = norm * factor
    if max_norm:
        factor = factor * (max_norm / (norm + 1e-6)).clamp(max=1)
    if parameters and (max_norm or scale is not None):
        foreach_mul_([local(p.grad) for p in parameters if p.grad is not None], factor)
    return norm


class LossScale:
    """Keeps float16 gradients in range: halves on an overflow, and doubles after a calm stretch."""

    def __init__(self, device: torch.device, saved: dict[str, Any] | None = None):
        saved = saved or {"value": _FIRST_SCALE, "good_steps": 0}
        self.value = torch.tensor(saved["value"], dtype=torch.float32, device=device)
        self.good_steps = torch.tensor(saved["good_steps"], dtype=torch.int32, device=device)

    def update(self, loss: Tensor, norm: Tensor) -> None:
        """A loss that is not finite is not the scale's fault."""
        found = (loss.isfinite() & ~norm.isfinite().to(loss.device)).float()
        update_loss_scale_(self.value, self.good_steps, found, _GOOD_STEPS_TO_DOUBLE)
        self.value.clamp_(min=1)

    def state(self) -> dict[str, Any]:
        return {"value": self.value.item(), "good_steps": self.good_steps.item()}
