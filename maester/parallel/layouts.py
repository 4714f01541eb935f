"""Whether a model can be split as a layout asks."""

import math
from collections.abc import Iterator
from dataclasses import replace

from maester.divisors import divisors, listed
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer, chunk, declared, modules_of
from maester.parallel.dims import ParallelDims


def check_layout(dims: ParallelDims, model: Decoder, seq_len: int, infers: bool = False) -> None:
    """Refuse a layout that cannot work, and name the degrees that would."""
    _check_experts(dims, experts_of(model))
    _check_token_mixing(dims, model, infers)
    if reason := _tensor_problem(dims.tensor, model):
        fitting = [n for n in divisors(model.architecture.n_heads) if not _tensor_problem(n, model)]
        fitting = [n for n in fitting if _splits(seq_len, dims.context, n)] or fitting
        raise UserError(
            f"tensor_parallel_degree ({dims.tensor}) {reason}. Use one of {listed(fitting)}."
        )
    if not _splits(seq_len, dims.context, dims.tensor):
        pairs = [
            f"{context} and {tensor}"
            for context in divisors(dims.stage // dims.replicate)
            for tensor in divisors(dims.stage // dims.replicate // context)
            if _splits(seq_len, context, tensor) and not _tensor_problem(tensor, model)
        ]
        multiple = next(
            n for n in range(1, 2 * dims.world + 1) if _splits(n, dims.context, dims.tensor)
        )
        raise UserError(
            f"seq_len ({seq_len}) cannot be split by context_parallel_degree ({dims.context}) "
            f"and tensor_parallel_degree ({dims.tensor}). Make it a multiple of {multiple}, or "
            f"use the degrees {', or '.join(pairs[-6:])}."
        )


def layouts(world: int, model: Decoder, seq_len: int) -> Iterator[ParallelDims]:
    """All without a pipeline that `check_layout` accepts."""
    for tensor in (each for each in divisors(world) if not _tensor_problem(each, model)):
        for context in divisors(world // tensor):
            try:
                check_layout(ParallelDims(context=context, tensor=tensor), model, seq_len)
            except UserError:
                continue
            data, experts = world // tensor // context, experts_of(model) or 1
            for shard in reversed(divisors(data)):
                for expert in divisors(math.gcd(shard * context, experts)):
                    yield ParallelDims(data // shard, shard, context, tensor, expert)


def experts_of(model: Decoder) -> int:
    sizes = model.architecture
    return sizes.n_experts if sizes.n_dense_layers < sizes.n_layers else 0


def used_by(model: Decoder, dims: ParallelDims) -> ParallelDims:
    """A dense teacher shares the ranks of a student with experts."""
    return dims if experts_of(model) else replace(dims, expert=1)


def _check_experts(dims: ParallelDims, experts: int) -> None:
    setting, ranks = f"expert_parallel_degree ({dims.expert})", dims.shard * dims.context
    if dims.expert > 1 and not experts:
        raise UserError(f"{setting} needs experts, and this model is dense. Set it to 1.")
    for what, count in {"model.n_experts": experts, "the shard x context ranks": ranks}.items():
        if count % dims.expert:
            fitting = listed(divisors(math.gcd(experts, ranks)))
            raise UserError(f"{setting} does not divide {what} ({count}). Use one of {fitting}.")


def _tensor_problem(degree: int, model: Decoder) -> str | None:
    parts = [*model.block_kinds, model.tok_embeddings] if degree > 1 else []
    for layer in (each for part in parts for each in modules_of(part, Layer)):
        if problem := layer.tensor_parallel_problem(degree):
            return problem
    for name, each in (item for part in parts for item in declared(part).items()):
        if (dim := each.spec.split_dim) is not None and not each.spec.shares_heads(degree):
            size = each.spec.shape[dim]
            if chunk(size, degree, degree - 1).start == size:
                what = "vocab_size" if each.spec.split == "vocab" else f"a block's {name}"
                return f"leaves the last rank nothing of {what} ({size})"
    for sublayer in (each for block in model.block_kinds for each in block.sublayers if parts):
        splits = {each.spec.split for each in declared(sublayer).values()}
        if "colwise" in splits and "rowwise" not in splits:
            return f"cannot split {type(sublayer).__name__}, which has no rowwise parameter"
    return None


def token_boundaries(dims: ParallelDims, masks_documents: bool, infers: bool) -> list[str]:
    """The job's features under which only a `DotProduct` may mix tokens. It alone gets other ranks'
    tokens, and knows where documents begin."""
    features = {
        "context_parallel_degree above 1": dims.context > 1,
        "document_masking, which fine-tuning always has,": masks_documents,
        "Scoring tasks or generating": infers,
    }
    return [name for name, is_on in features.items() if is_on]


def _check_token_mixing(dims: ParallelDims, model: Decoder, infers: bool) -> None:
    for feature in token_boundaries(dims, model.masks_documents, infers):
        for layer in (block.attention for block in model.block_kinds):
            if not modules_of(layer, DotProduct):
                kind = type(layer).__name__
                raise UserError(f"{feature} does not work with {kind}, which has no DotProduct.")


def _splits(seq_len: int, context: int, tensor: int) -> bool:
    """A context rank takes two equal pieces, and its tensor ranks share those equally."""
    return seq_len % (context * tensor) == 0 and (context == 1 or seq_len % (2 * context) == 0)
