"""How many ranks each kind of parallelism takes, and whether the model can be split that way."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from maester.config.architecture import BACKEND
from maester.config.settings import ParallelSettings
from maester.distributed.dims import ParallelDims
from maester.divisors import divisors, listed
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer, chunk, declared, modules_of
from maester.models.layers.recurrence import Recurrence

S = TypeVar("S", bound=ParallelSettings)

SETTING_NAMES = {
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
    "pp": "pipeline_parallel_degree",
}
"""This names the setting for each field of `ParallelDims`."""


def dims_used_by(dims: ParallelDims, model: Decoder) -> ParallelDims:
    """Returns the layout of a frozen model. A dense one makes no use of the expert ranks."""
    return dims if expert_count(model) else replace(dims, ep=1)


def resolve_dims(settings: ParallelSettings, world_size: int) -> ParallelDims:
    """Returns the settings' layout on that many ranks, or raises a `UserError` if it does not fit.

    A shard degree of -1 takes the ranks that the other degrees leave.
    """
    dims = ParallelDims(**{field: getattr(settings, name) for field, name in SETTING_NAMES.items()})
    takes_the_rest = dims.dp_shard == -1
    other_degrees = dims.dp_replicate * dims.cp * dims.tp * dims.pp
    if takes_the_rest:
        dims = replace(dims, dp_shard=max(1, world_size // other_degrees))
    if settings.expert_parallel_chunks and dims.ep == 1:
        raise UserError(
            "expert_parallel_chunks needs an expert_parallel_degree above 1. Remove it."
        )
    if dims.world == world_size:
        return dims

    given = {name: value for name, value in settings if name.endswith("_degree") and value > 1}
    given.pop("expert_parallel_degree", None)
    factors = " x ".join(f"{name} ({value})" for name, value in given.items())
    if takes_the_rest:
        raise UserError(
            f"{factors} does not divide the number of ranks, {world_size}. Start a multiple "
            f"of {other_degrees} ranks, or use degrees whose product is one of "
            f"{listed(divisors(world_size))}."
        )
    explanation = f", as {factors}" if factors else ""
    raise UserError(
        f"The degrees multiply to {dims.world}{explanation}, but the number of ranks is "
        f"{world_size}. Start {dims.world}, or set data_parallel_shard_degree = -1 to take the "
        "ranks that are left."
    )


def for_ranks(settings: S, ranks: int, kept: Collection[str]) -> S:
    """Returns the settings as they are if their layout fits that many ranks.

    Otherwise the layout's settings go back to their defaults, except for those named in `kept`.
    """
    with suppress(UserError):
        dims = resolve_dims(settings, ranks)
        if dims.dp_shard * dims.cp % dims.ep == 0:
            return settings
    names = {*SETTING_NAMES.values(), "expert_parallel_chunks"} - {*kept}
    return settings.changed(**{name: ParallelSettings.model_fields[name].default for name in names})


def expert_chunks_of(settings: ParallelSettings, on_cpu: bool) -> int:
    """Returns in how many chunks a microbatch's tokens travel to their experts.

    Two let one travel during the other's compute, for which a CPU has no spare cores.
    """
    return settings.expert_parallel_chunks or (1 if on_cpu else 2)


def other_expert_chunks(settings: ParallelSettings, on_cpu: bool) -> dict[str, list[int]]:
    """Returns the other values of `expert_parallel_chunks` that `maester tune` can try."""
    if settings.expert_parallel_degree == 1:
        return {"expert_parallel_chunks": []}
    return {"expert_parallel_chunks": [2 if expert_chunks_of(settings, on_cpu) == 1 else 1]}


def fewest_ranks(settings: ParallelSettings) -> int:
    """Returns the smallest number of ranks that the settings' degrees fit."""
    shard_ranks = max(settings.data_parallel_shard_degree, 1) * settings.context_parallel_degree
    return (
        math.lcm(shard_ranks, settings.expert_parallel_degree)
        * settings.data_parallel_replicate_degree
        * settings.tensor_parallel_degree
        * settings.pipeline_parallel_degree
    )


def check_layout(dims: ParallelDims, model: Decoder, seq_len: int, infers: bool = False) -> None:
    """Refuses a layout that cannot work, and names the degrees that would.

    `infers` says that the job also scores tasks or generates text.
    """
    if model.architecture.model_name == BACKEND:
        _require_data_parallelism(dims)
        return
    _check_experts(dims, expert_count(model))
    _check_token_mixing(dims, model, infers)
    if reason := _tensor_problem(dims.tp, model):
        fitting = [n for n in divisors(model.architecture.n_heads) if not _tensor_problem(n, model)]
        fitting = [n for n in fitting if _sequence_splits(seq_len, dims.cp, n)] or fitting
        raise UserError(
            f"tensor_parallel_degree ({dims.tp}) {reason}. Use one of {listed(fitting)}."
        )
    _check_recurrent_heads(dims, model)
    if not _sequence_splits(seq_len, dims.cp, dims.tp):
        pairs = [
            f"{context} and {tensor}"
            for context in divisors(dims.ranks_per_stage // dims.dp_replicate)
            for tensor in divisors(dims.ranks_per_stage // dims.dp_replicate // context)
            if _sequence_splits(seq_len, context, tensor) and not _tensor_problem(tensor, model)
        ]
        multiple = next(
            n for n in range(1, 2 * dims.world + 1) if _sequence_splits(n, dims.cp, dims.tp)
        )
        raise UserError(
            f"seq_len ({seq_len}) cannot be split by context_parallel_degree ({dims.cp}) "
            f"and tensor_parallel_degree ({dims.tp}). Make it a multiple of {multiple}, or "
            f"use the degrees {', or '.join(pairs[-6:])}."
        )


def layouts(world: int, model: Decoder, seq_len: int) -> Iterator[ParallelDims]:
    """Yields every layout of `world` ranks that has no pipeline and that `check_layout` accepts."""
    experts = expert_count(model) or 1
    for tp in divisors(world):
        for cp in divisors(world // tp):
            try:
                check_layout(ParallelDims(cp=cp, tp=tp), model, seq_len)
            except UserError:
                continue
            dp = world // tp // cp
            for dp_shard in reversed(divisors(dp)):
                for ep in divisors(math.gcd(dp_shard * cp, experts)):
                    yield ParallelDims(
                        dp_replicate=dp // dp_shard, dp_shard=dp_shard, cp=cp, tp=tp, ep=ep
                    )


def expert_count(model: Decoder) -> int:
    """Counts the experts in each MoE layer. A dense model has 0."""
    sizes = model.architecture
    if sizes.model_name == BACKEND:  # Its experts cannot be spread over ranks.
        return 0
    return sizes.n_experts if sizes.n_dense_layers < sizes.n_layers else 0


def _require_data_parallelism(dims: ParallelDims) -> None:
    for field in ("tp", "cp", "ep", "pp"):
        if getattr(dims, field) > 1:
            raise UserError(
                f"{SETTING_NAMES[field]} ({getattr(dims, field)}) does not work with model_name = "
                f'"{BACKEND}", which has only FSDP2 and HSDP. Set it to 1.'
            )


def _check_experts(dims: ParallelDims, experts: int) -> None:
    setting = f"expert_parallel_degree ({dims.ep})"
    ranks = dims.dp_shard * dims.cp
    if dims.ep > 1 and not experts:
        raise UserError(f"{setting} needs experts, and this model is dense. Set it to 1.")
    for what, count in {"model.n_experts": experts, "the shard x context ranks": ranks}.items():
        if count % dims.ep:
            fitting = listed(divisors(math.gcd(experts, ranks)))
            raise UserError(f"{setting} does not divide {what} ({count}). Use one of {fitting}.")


def _tensor_problem(degree: int, model: Decoder) -> str | None:
    """Says why that many tensor ranks cannot split the model, or returns None if they can."""
    if degree == 1:
        return None
    parts = [*model.block_kinds, model.tok_embeddings]
    for part in parts:
        for layer in modules_of(part, Layer):
            if problem := layer.tensor_parallel_problem(degree):
                return problem
    for part in parts:
        for name, parameter in declared(part).items():
            spec = parameter.spec
            if spec.split_dim is None or spec.shares_heads(degree):
                continue
            size = spec.shape[spec.split_dim]
            if chunk(size, degree, degree - 1).start == size:
                what = "vocab_size" if spec.split == "vocab" else f"a block's {name}"
                return f"leaves the last rank nothing of {what} ({size})"
    for block in model.block_kinds:
        for sublayer in block.sublayers:
            splits = {each.spec.split for each in declared(sublayer).values()}
            if "colwise" in splits and "rowwise" not in splits:
                return f"cannot split {type(sublayer).__name__}, which has no rowwise parameter"
    return None


def token_boundaries(dims: ParallelDims, masks_documents: bool, infers: bool) -> list[str]:
    """Names the job's features under which only a `DotProduct` or a `Recurrence` may mix tokens.

    Only those get other ranks' tokens, and know where documents begin.
    """
    features = {
        "context_parallel_degree above 1": dims.cp > 1,
        "document_masking, which fine-tuning always has,": masks_documents,
        "Scoring tasks or generating": infers,
    }
    return [name for name, is_on in features.items() if is_on]


def _check_token_mixing(dims: ParallelDims, model: Decoder, infers: bool) -> None:
    for feature in token_boundaries(dims, model.masks_documents, infers):
        for layer in (block.attention for block in model.block_kinds if not block.is_recurrent):
            if not modules_of(layer, DotProduct):
                kind = type(layer).__name__
                raise UserError(
                    f"{feature} does not work with {kind}, which has no DotProduct or Recurrence."
                )


def _check_recurrent_heads(dims: ParallelDims, model: Decoder) -> None:
    """Context ranks share out the heads that a tensor rank has of each recurrence."""
    for layer in (each for block in model.block_kinds for each in modules_of(block, Recurrence)):
        heads = layer.heads // dims.tp
        if heads % dims.cp:
            raise UserError(
                f"context_parallel_degree ({dims.cp}) does not divide the heads of "
                f"{type(layer).__name__} on a tensor rank ({heads}). Use one of "
                f"{listed(divisors(heads))}."
            )


def _sequence_splits(seq_len: int, context: int, tensor: int) -> bool:
    """Says whether each context rank gets two equal pieces, for its tensor ranks to share."""
    return seq_len % (context * tensor) == 0 and (context == 1 or seq_len % (2 * context) == 0)
