"""Tensor parallelism with sequence parallelism, by what the layers declare.

Between a block's sublayers a rank has a piece of the sequence. Inside them it has the whole
sequence and some of the heads or features. Weights are DTensors, so that FSDP2, optimizers and
checkpoints see unsharded matrices; activations are plain tensors.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from maester.config.settings import IGNORED
from maester.distributed.collectives import (
    all_gather,
    all_reduce,
    all_reduce_gradient,
    reduce_scatter,
)
from maester.kernels.log_probs import LabelLogits
from maester.kernels.loss import LinearCrossEntropy, Tally, VocabularyPart
from maester.models.decoder import Decoder
from maester.models.layers.base import Declared, Layer, chunk, declared, modules_of
from maester.models.layers.embedding import Embedding
from maester.models.layers.moe import parameters_of_experts

Loss = Callable[..., Tensor]
"""Returns a rank's loss, given `hidden`, the lm_head's `weight`, `labels` and `factor`."""
LogProbs = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
"""Returns the labels' log-probabilities, given `hidden`, `weight`, `labels` and `most_labels`."""

_SEQUENCE = 1


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    """Splits the weights as their layers declare, and adds the collectives around each sublayer.

    The experts' parameters are left to `expert.py`, as they have a mesh of their own.
    """
    group = mesh.get_group().group_name
    rank, ranks = mesh.get_local_rank(), mesh.size()
    of_experts = parameters_of_experts(model)
    for each in declared(model).values():
        spec = each.spec
        if spec.shares_heads(ranks):
            # With fewer heads than ranks, each rank keeps all heads and computes with one.
            distribute(each, mesh, None)
            width = spec.shape[0] // spec.heads
            start = rank * spec.heads // ranks * width
            each.layer.transforms[each.key].append(partial(_rows, start=start, count=width))
        elif spec.role != "stack" and each not in of_experts:
            distribute(each, mesh, spec.split_dim)
    for layer in modules_of(model, Layer):
        layer.use_tensor_ranks(rank, ranks, partial(all_reduce, group=group))

    sum_and_scatter = partial(reduce_scatter, dim=_SEQUENCE, group=group)
    for embedding in modules_of(model, Embedding):
        embedding.register_forward_hook(partial(_scatter_output, scatter=sum_and_scatter))
    for sublayer in (each for block in model.blocks for each in block.sublayers):
        # A sublayer that is not split gives every rank the whole result, and not a partial sum.
        is_split = any(each.spec.split == "rowwise" for each in declared(sublayer).values())
        sublayer.register_forward_pre_hook(partial(_gather_input, group=group))
        sublayer.register_forward_hook(
            partial(_scatter_output, scatter=sum_and_scatter if is_split else model.own_tokens)
        )


def split_loss(
    make_loss: Callable[..., LinearCrossEntropy],
    vocab: int,
    mesh: DeviceMesh,
    by_vocabulary: bool,
) -> Loss:
    """Returns the loss of a rank that has a piece of the sequence and a piece of the lm_head.

    `by_vocabulary` gathers the sequence, and each rank computes its piece of the logits. Otherwise
    the lm_head is gathered, and each rank computes the logits of its own tokens.
    """
    group = mesh.get_group().group_name
    rank, size = mesh.get_local_rank(), mesh.size()
    if by_vocabulary:
        part = VocabularyPart(
            chunk(vocab, size, rank).start, vocab, partial(all_gather, dim=0, group=group)
        )
        loss = make_loss(part=part)
        gather_sequence = partial(all_gather, dim=_SEQUENCE, group=group)

        def vocabulary_parallel_loss(hidden: Tensor, *args: Any, **options: Any) -> Tensor:
            if teacher := options.get("teacher"):
                options["teacher"] = teacher._replace(hidden=gather_sequence(teacher.hidden))
            return loss(gather_sequence(hidden), *args, **options)

        return vocabulary_parallel_loss

    loss = make_loss()

    def sequence_parallel_loss(
        hidden: Tensor, weight: Tensor, labels: Tensor, tally: Tally | None = None, **options: Any
    ) -> Tensor:
        if tally:
            tally = tally._replace(groups=_own_tokens(tally.groups, rank, size))
        if teacher := options.get("teacher"):
            options["teacher"] = teacher._replace(
                weight=gather_lm_head(teacher.weight, vocab, mesh)
            )
        unsharded = gather_lm_head(weight.to(hidden.dtype), vocab, mesh)
        return loss(hidden, unsharded, _own_tokens(labels, rank, size), tally=tally, **options)

    return sequence_parallel_loss


def split_log_probs(
    label_logits: LabelLogits, vocab: int, mesh: DeviceMesh, by_vocabulary: bool
) -> LogProbs:
    """Returns the function that gives each tensor rank the log-probabilities of all their labels.

    `by_vocabulary` is as in `split_loss`.
    """
    if mesh.size() == 1:
        return lambda *inputs: label_logits(*inputs).log_probs
    group = mesh.get_group().group_name
    rank, size = mesh.get_local_rank(), mesh.size()

    def vocabulary_parallel(
        hidden: Tensor, weight: Tensor, labels: Tensor, most_labels: int | None
    ) -> Tensor:
        hidden = all_gather(hidden, _SEQUENCE, group)
        own = label_logits(hidden, weight, labels, most_labels, chunk(vocab, size, rank).start)
        parts = all_gather(torch.stack(own)[None], 0, group)
        log_probs = parts[:, 0].sum(0) - parts[:, 1].logsumexp(0)
        return torch.where(labels == IGNORED, 0, log_probs)

    def sequence_parallel(
        hidden: Tensor, weight: Tensor, labels: Tensor, most_labels: int | None
    ) -> Tensor:
        unsharded = gather_lm_head(weight.to(hidden.dtype), vocab, mesh)
        own = label_logits(hidden, unsharded, _own_tokens(labels, rank, size), most_labels)
        return all_gather(own.log_probs, _SEQUENCE, group)

    return vocabulary_parallel if by_vocabulary else sequence_parallel


def gather_lm_head(weight: Tensor, vocab: int, mesh: DeviceMesh) -> Tensor:
    """Joins the tensor ranks' rows of the lm_head into (vocab, dim). The last may have fewer."""
    if mesh.size() == 1:
        return weight
    padded = F.pad(weight, (0, 0, 0, chunk(vocab, mesh.size(), 0).stop - len(weight)))
    return all_gather(padded, 0, mesh.get_group().group_name)[:vocab]


def align_gradients(parameters: Iterable[Tensor]) -> None:
    """Gives each gradient the placements of its weight.

    Without FSDP2, torch 2.10 replicates the gradient of a matrix with unevenly split columns.
    """
    for weight in parameters:
        gradient: Any = weight.grad
        if isinstance(weight, DTensor) and gradient.placements != weight.placements:
            weight.grad = gradient.redistribute(placements=weight.placements)


def distribute(target: Declared, mesh: DeviceMesh, *dims: int | None) -> None:
    """Turns a parameter into a DTensor, of which its layer sees the local part.

    `dims` names the parameter's dimension that each of the mesh's splits, or None to replicate it.
    If the mesh's last dimension replicates it, each backward pass all-reduces the gradient over
    those ranks, in the working precision.
    """
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    weight = target.parameter
    transforms = target.layer.transforms[target.key]
    split = distribute_tensor(weight, mesh, placements, src_data_rank=None)
    target.layer.register_parameter(target.key, nn.Parameter(split, weight.requires_grad))
    transforms.append(_to_local)
    if dims[-1] is None and weight.requires_grad:
        group = mesh.get_group(mesh.ndim - 1).group_name
        transforms.append(partial(all_reduce_gradient, group=group))


def _to_local(weight: Tensor) -> Tensor:
    assert isinstance(weight, DTensor)
    return weight.to_local()


def _rows(weight: Tensor, start: int, count: int) -> Tensor:
    return weight[start : start + count]


def _own_tokens(x: Tensor, rank: int, ranks: int) -> Tensor:
    return x.chunk(ranks, _SEQUENCE)[rank]


def _gather_input(module: nn.Module, args: tuple[Any, ...], group: str) -> tuple[Any, ...]:
    return all_gather(args[0], _SEQUENCE, group), *args[1:]


def _scatter_output(
    module: nn.Module, args: tuple[Any, ...], output: Any, scatter: Callable[[Tensor], Tensor]
) -> Any:
    return (scatter(output[0]), output[1]) if isinstance(output, tuple) else scatter(output)
