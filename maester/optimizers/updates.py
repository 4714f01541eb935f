"""Updating many tensors in one launch, unless the device knows that the step is skipped."""

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from maester.hardware.abilities import abilities_of
from maester.torch_compat import foreach_copy_


def descend_(
    tensors: list[Tensor],
    directions: list[Tensor],
    rate: float,
    decay: float,
    skip: Tensor | None,
    towards: bool = False,
) -> None:
    """tensor -= rate * (decay * tensor + direction), or less the direction if it moves `towards`.

    If `skip` is 1, nothing changes, whatever the directions hold.
    """
    pairs = [pair for pair in zip(tensors, directions, strict=True) if pair[0].numel()]
    if not pairs:
        return
    if not abilities_of(tensors[0].device).fused_optimizers:
        for tensor, direction in pairs:
            moved = tensor - rate * (decay * tensor + (-direction if towards else direction))
            tensor.copy_(moved if skip is None else torch.where(skip > 0, tensor, moved))
        return
    # The fused kernel takes both as flat memory. On a CPU, torch 2.13's leaves 16 bits unchanged.
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    flat, others = ([x.to(dtype).contiguous() for x in side] for side in zip(*pairs, strict=True))
    options = {"momentum": 0, "dampening": 0, "nesterov": False, "fused": True, "found_inf": skip}
    sgd(flat, others, [None] * len(flat), lr=rate, weight_decay=decay, maximize=towards, **options)  # type: ignore[arg-type]
    for (tensor, _), result in zip(pairs, flat, strict=True):
        if result is not tensor:
            tensor.copy_(result)
    torch.autograd.graph.increment_version(tensors)


def converted(tensors: list[Tensor], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Contiguous tensors of that kind, in one launch if they are on that device already."""
    if all(
        x.dtype == dtype and x.device.type == device.type and x.is_contiguous() for x in tensors
    ):
        return tensors
    sizes = [each.numel() for each in tensors]
    pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    results = [piece.view(each.shape) for piece, each in zip(pieces, tensors, strict=True)]
    foreach_copy_(results, tensors)
    return results
