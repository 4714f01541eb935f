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
    """Does `tensor -= rate * (decay * tensor + direction)` for each pair, in one launch.

    With `towards`, the direction has the opposite sign. If `skip` is 1, nothing changes, whatever
    the directions hold.
    """
    pairs = [
        (tensor, direction)
        for tensor, direction in zip(tensors, directions, strict=True)
        if tensor.numel()
    ]
    if not pairs:
        return
    if not abilities_of(tensors[0].device).fused_optimizers:
        for tensor, direction in pairs:
            moved = tensor - rate * (decay * tensor + (-direction if towards else direction))
            tensor.copy_(moved if skip is None else torch.where(skip > 0, tensor, moved))
        return
    # The fused kernel takes both as flat memory. On a CPU, torch 2.13's leaves 16 bits unchanged.
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    flat = [tensor.to(dtype).contiguous() for tensor, _ in pairs]
    flat_directions = [direction.to(dtype).contiguous() for _, direction in pairs]
    sgd(
        flat,
        flat_directions,
        [None] * len(flat),
        lr=rate,
        weight_decay=decay,
        maximize=towards,
        momentum=0,
        dampening=0,
        nesterov=False,
        fused=True,
        found_inf=skip,
    )
    for (tensor, _), result in zip(pairs, flat, strict=True):
        if result is not tensor:
            tensor.copy_(result)
    torch.autograd.graph.increment_version(tensors)


def converted(tensors: list[Tensor], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Returns the tensors as contiguous ones of that type and device, copying only if it must.

    The copy takes one launch if they are on that device already.
    """
    if all(
        x.dtype == dtype and x.device.type == device.type and x.is_contiguous() for x in tensors
    ):
        return tensors
    sizes = [each.numel() for each in tensors]
    pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    results = [piece.view(each.shape) for piece, each in zip(pieces, tensors, strict=True)]
    foreach_copy_(results, tensors)
    return results
