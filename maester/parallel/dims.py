"""How many ranks each kind of parallelism takes."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from maester.config.settings import ParallelSettings
from maester.divisors import divisors, listed
from maester.errors import UserError

S = TypeVar("S", bound=ParallelSettings)

SETTING_NAMES = {
    "replicate": "data_parallel_replicate_degree",
    "shard": "data_parallel_shard_degree",
    "context": "context_parallel_degree",
    "tensor": "tensor_parallel_degree",
    "expert": "expert_parallel_degree",
    "pipeline": "pipeline_parallel_degree",
}


@dataclass(frozen=True)
class ParallelDims:
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    expert: int = 1
    """Of the shard and context ranks."""
    pipeline: int = 1

    @property
    def data(self) -> int:
        """Ranks that get different samples."""
        return self.replicate * self.shard

    @property
    def stage(self) -> int:
        """Ranks that have the same blocks."""
        return self.data * self.context * self.tensor

    @property
    def world(self) -> int:
        return self.stage * self.pipeline

    @property
    def stack(self) -> int:
        """Ranks among which the matrices of a stack are dealt out, before FSDP2 shards those."""
        return self.expert

    @property
    def spans(self) -> dict[str, int]:
        """Over how many neighbouring ranks each dimension's collectives reach."""
        inner = {"context": self.context, "expert": self.expert, "shard": self.shard * self.context}
        spans = {name: self.tensor * size for name, size in inner.items()}
        return {"tensor": self.tensor, **spans, "replicate": self.stage, "pipeline": self.world}

    def __str__(self) -> str:
        names = [*["pipeline"] * (self.pipeline > 1), "replicate", "shard", "context", "tensor"]
        grid = " x ".join(f"{name} {getattr(self, name)}" for name in names)
        return f"{grid}, with experts over {self.expert}" if self.expert > 1 else grid


def resolve_dims(settings: ParallelSettings, world_size: int) -> ParallelDims:
    replicate, shard = settings.data_parallel_replicate_degree, settings.data_parallel_shard_degree
    context, tensor = settings.context_parallel_degree, settings.tensor_parallel_degree
    expert, pipeline = settings.expert_parallel_degree, settings.pipeline_parallel_degree
    left = max(1, world_size // (replicate * context * tensor * pipeline))
    dims = ParallelDims(
        replicate, left if shard == -1 else shard, context, tensor, expert, pipeline
    )
    if settings.expert_parallel_chunks and dims.expert == 1:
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
        if (dims := resolve_dims(settings, ranks)).shard * dims.context % dims.expert == 0:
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
