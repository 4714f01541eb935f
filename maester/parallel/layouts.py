"""How many ranks each kind of parallelism takes, and whether the model can be split that way."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from maester.config.settings import ParallelSettings
from maester.distributed.dims import ParallelDims
from maester.divisors import divisors, listed
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer, chunk, declared, modules_of

S = TypeVar("S", bound=ParallelSettings)

SETTING_NAMES = {
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
    "pp": "pipeline_parallel_degree",
}
"""The setting for each field of `ParallelDims`."""


def dims_used_by(dims: ParallelDims, model: Decoder) -> ParallelDims:
    """Returns the layout of a frozen model. A dense one makes no use of the expert ranks."""
    return dims if experts_of(model) else replace(dims, ep=1)


def resolve_dims(settings: ParallelSettings, world_size: int) -> ParallelDims:
    replicate, shard = settings.data_parallel_replicate_degree, settings.data_parallel_shard_degree
    context, tensor = settings.context_parallel_degree, settings.tensor_parallel_degree
    expert, pipeline = settings.expert_parallel_degree, settings.pipeline_parallel_degree
    left = max(1, world_size // (replicate * context * tensor * pipeline))
    dims = ParallelDims(
        replicate, left if shard == -1 else shard, context, tensor, expert, pipeline
    )
    if settings.expert_parallel_chunks and dims.ep == 1:
        raise UserError(
            "expert_parallel_chunks needs an expert_parallel_degree above 1. Remove it."
        )
    if dims.world != world_size:
        given = {name: value for name, value in settings if name.endswith("_degree") and value > 1}
        given.pop("expert_parallel_degree", None)
        factors = " x ".join(f"{name} ({value})" for name, value in given.items())
        if shard == -1:
            raise UserError(
                f"{factors} does not divide the number of ranks, {world_size}. Start a multiple "
                f"of {dims.world // left} ranks, or use degrees whose product is one of "
                f"{listed(divisors(world_size))}."
            )
        raise UserError(
            f"The degrees multiply to {dims.world}{f', as {factors}' if factors else ''}, but "
            f"the number of ranks is {world_size}. Start {dims.world}, or set "
            "data_parallel_shard_degree = -1 to take the ranks that are left."
        )
    return dims


def for_ranks(settings: S, ranks: int, kept: Collection[str]) -> S:
    """A layout that is for another number of ranks gives way, but for the `kept` settings."""
    with suppress(UserError):
        if (dims := resolve_dims(settings, ranks)).dp_shard * dims.cp % dims.ep == 0:
            return settings
    names = {*SETTING_NAMES.values(), "expert_parallel_chunks"} - {*kept}
    return settings.changed(**{x: ParallelSettings.model_fields[x].default for x in names})


def chunks_of(settings: ParallelSettings, on_cpu: bool) -> int:
    """In which tokens travel to their experts. A CPU has no spare cores for them to travel on."""
    return settings.expert_parallel_chunks or (1 if on_cpu else 2)


def other_chunks(settings: ParallelSettings, on_cpu: bool) -> dict[str, list[int]]:
    """For `maester tune` to try."""
    has_choice = settings.expert_parallel_degree > 1
    return {"expert_parallel_chunks": [3 - chunks_of(settings, on_cpu)] * has_choice}


def fewest_ranks(settings: ParallelSettings) -> int:
    shared = max(settings.data_parallel_shard_degree, 1) * settings.context_parallel_degree
    others = settings.data_parallel_replicate_degree * settings.tensor_parallel_degree
    return (
        math.lcm(shared, settings.expert_parallel_degree)
        * others
        * settings.pipeline_parallel_degree
    )


def check_layout(dims: ParallelDims, model: Decoder, seq_len: int, infers: bool = False) -> None:
    """Refuse a layout that cannot work, and name the degrees that would."""
    _check_experts(dims, experts_of(model))
    _check_token_mixing(dims, model, infers)
    if reason := _tensor_problem(dims.tp, model):
        fitting = [n for n in divisors(model.architecture.n_heads) if not _tensor_problem(n, model)]
        fitting = [n for n in fitting if _splits(seq_len, dims.cp, n)] or fitting
        raise UserError(
            f"tensor_parallel_degree ({dims.tp}) {reason}. Use one of {listed(fitting)}."
        )
    if not _splits(seq_len, dims.cp, dims.tp):
        pairs = [
            f"{context} and {tensor}"
            for context in divisors(dims.ranks_per_stage // dims.dp_replicate)
            for tensor in divisors(dims.ranks_per_stage // dims.dp_replicate // context)
            if _splits(seq_len, context, tensor) and not _tensor_problem(tensor, model)
        ]
        multiple = next(n for n in range(1, 2 * dims.world + 1) if _splits(n, dims.cp, dims.tp))
        raise UserError(
            f"seq_len ({seq_len}) cannot be split by context_parallel_degree ({dims.cp}) "
            f"and tensor_parallel_degree ({dims.tp}). Make it a multiple of {multiple}, or "
            f"use the degrees {', or '.join(pairs[-6:])}."
        )


def layouts(world: int, model: Decoder, seq_len: int) -> Iterator[ParallelDims]:
    """All without a pipeline that `check_layout` accepts."""
    for tensor in (each for each in divisors(world) if not _tensor_problem(each, model)):
        for context in divisors(world // tensor):
            try:
                check_layout(ParallelDims(cp=context, tp=tensor), model, seq_len)
            except UserError:
                continue
            data, experts = world // tensor // context, experts_of(model) or 1
            for shard in reversed(divisors(data)):
                for expert in divisors(math.gcd(shard * context, experts)):
                    yield ParallelDims(data // shard, shard, context, tensor, expert)


def experts_of(model: Decoder) -> int:
    sizes = model.architecture
    return sizes.n_experts if sizes.n_dense_layers < sizes.n_layers else 0


def _check_experts(dims: ParallelDims, experts: int) -> None:
    setting, ranks = f"expert_parallel_degree ({dims.ep})", dims.dp_shard * dims.cp
    if dims.ep > 1 and not experts:
        raise UserError(f"{setting} needs experts, and this model is dense. Set it to 1.")
    for what, count in {"model.n_experts": experts, "the shard x context ranks": ranks}.items():
        if count % dims.ep:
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
        "context_parallel_degree above 1": dims.cp > 1,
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
