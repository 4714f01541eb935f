"""Tensor parallelism with sequence parallelism, by what the layers declare.

Between a block's sublayers a rank has a piece of the sequence. Inside them it has the whole
sequence and some of the heads or features. Weights are DTensors, so that FSDP2, optimizers and
checkpoints see unsharded matrices; activations are plain tensors.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from maester.distributed.collectives import (
    all_gather,
    all_reduce,
    all_reduce_gradient,
    reduce_scatter,
)
from maester.kernels.loss import LinearCrossEntropy, Tally, VocabularyPart
from maester.models.decoder import Decoder
from maester.models.layers.base import Declared, Layer, chunk, declared, modules_of
from maester.models.layers.embedding import Embedding

Loss = Callable[..., Tensor]
"""From `hidden`, the lm_head's `weight`, `labels` and a `factor` to a rank's share of the loss."""

_SEQUENCE = 1


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    """Leaves stacks of matrices alone, which have a mesh of their own."""
    group, rank, ranks = mesh.get_group().group_name, mesh.get_local_rank(), mesh.size()
    for each in declared(model).values():
        if (spec := each.spec).shares_heads(ranks):  # Each keeps all, and computes with one.
            distribute(each, mesh, None)
            width = spec.shape[0] // spec.heads
            start = rank * spec.heads // ranks * width
            each.layer.transforms[each.key].append(partial(_rows, start=start, count=width))
        elif spec.role != "stack":
            distribute(each, mesh, spec.split_dim)
    for layer in modules_of(model, Layer):
        layer.use_tensor_ranks(rank, ranks, partial(all_reduce, group=group))

    summed = partial(reduce_scatter, dim=_SEQUENCE, group=group)
    for embedding in modules_of(model, Embedding):
        embedding.register_forward_hook(partial(_leave, combine=summed))
    for sublayer in (each for block in model.blocks for each in block.sublayers):
        # One with no split parameter gives every rank the whole result, and not a share of it.
        is_split = any(each.spec.split == "rowwise" for each in declared(sublayer).values())
        sublayer.register_forward_pre_hook(partial(_enter, group=group))
        sublayer.register_forward_hook(
            partial(_leave, combine=summed if is_split else model.own_tokens)
        )


def split_loss(
    make_loss: Callable[..., LinearCrossEntropy],
    vocab: int,
    mesh: DeviceMesh,
    by_vocabulary: bool,
) -> Loss:
    """The loss of a rank that has a piece of the sequence and a piece of the vocabulary."""
    group, rank, size = mesh.get_group().group_name, mesh.get_local_rank(), mesh.size()
    if by_vocabulary:
        part = VocabularyPart(
            chunk(vocab, size, rank).start, vocab, partial(all_gather, dim=0, group=group)
        )
        loss = make_loss(part=part)
        whole = partial(all_gather, dim=_SEQUENCE, group=group)

        def by_parts(hidden: Tensor, *args: Any, **kw: Any) -> Tensor:
            if teacher := kw.get("teacher"):
                kw["teacher"] = teacher._replace(hidden=whole(teacher.hidden))
            return loss(whole(hidden), *args, **kw)

        return by_parts

    loss = make_loss()

    def by_tokens(
        hidden: Tensor, weight: Tensor, labels: Tensor, tally: Tally | None = None, **kw: Any
    ) -> Tensor:
        tally = tally and tally._replace(groups=_own_tokens(tally.groups, rank, size))
        if teacher := kw.get("teacher"):
            kw["teacher"] = teacher._replace(weight=gather_lm_head(teacher.weight, vocab, mesh))
        unsharded = gather_lm_head(weight.to(hidden.dtype), vocab, mesh)
        return loss(hidden, unsharded, _own_tokens(labels, rank, size), tally=tally, **kw)

    return by_tokens


def gather_lm_head(weight: Tensor, vocab: int, mesh: DeviceMesh) -> Tensor:
    if mesh.size() == 1:
        return weight
    padded = F.pad(weight, (0, 0, 0, chunk(vocab, mesh.size(), 0).stop - len(weight)))
    return all_gather(padded, 0, mesh.get_group().group_name)[:vocab]


def align_gradients(parameters: Iterable[Tensor]) -> None:
    """Without FSDP2, torch 2.10 replicates the gradient of a matrix with unevenly split columns."""
    for weight in parameters:
        gradient: Any = weight.grad
        if isinstance(weight, DTensor) and gradient.placements != weight.placements:
            weight.grad = gradient.redistribute(placements=weight.placements)


def distribute(target: Declared, mesh: DeviceMesh, *dims: int | None) -> None:
    """Split that dimension of the parameter along each of the mesh's. None copies it instead."""
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    weight, transforms = target.parameter, target.layer.transforms[target.key]
    split = distribute_tensor(weight, mesh, placements, src_data_rank=None)
    target.layer.register_parameter(target.key, nn.Parameter(split, weight.requires_grad))
    transforms.append(_own)
    if dims[-1] is None and weight.requires_grad:
        group = mesh.get_group(mesh.ndim - 1).group_name
        transforms.append(partial(all_reduce_gradient, group=group))


def _own(weight: Tensor) -> Tensor:
    assert isinstance(weight, DTensor)
    return weight.to_local()


def _rows(weight: Tensor, start: int, count: int) -> Tensor:
    return weight[start : start + count]


def _own_tokens(x: Tensor, rank: int, ranks: int) -> Tensor:
    return x.chunk(ranks, _SEQUENCE)[rank]


def _enter(module: nn.Module, args: tuple[Any, ...], group: str) -> tuple[Any, ...]:
    return all_gather(args[0], _SEQUENCE, group), *args[1:]


def _leave(
    module: nn.Module, args: tuple[Any, ...], output: Any, combine: Callable[[Tensor], Tensor]
) -> Any:
    return (combine(output[0]), output[1]) if isinstance(output, tuple) else combine(output)
