"""The process groups that a job talks over, and the collectives that it runs on each."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from maester.config.settings import OptimizerGroup, StepSettings
from maester.distributed.dims import ParallelDims
from maester.models.decoder import Decoder
from maester.parallel.layouts import expert_count

Collective = Literal[
    "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "send"
]
"""A `send` goes to the two neighbours in the group, of which the last and the first are a pair."""
GroupName = Literal[
    "world",
    "replicate",
    "shard",
    "context",
    "tensor",
    "expert",
    "expert replicate",
    "expert shard",
    "expert tensor",
    "pipeline",
    "stage",
]
"""The experts' weights have a mesh of their own, and so their own groups."""
_ELEMENTWISE = ("Adam", "AdamW", "SGD")


class Communicator(NamedTuple):
    """Describes one of a rank's process groups."""

    name: GroupName
    size: int
    stride: int
    """The global ranks of two neighbouring members differ by this."""
    collectives: tuple[Collective, ...]


def communicators_of(
    dims: ParallelDims,
    step: StepSettings,
    model: Decoder,
    groups: Sequence[OptimizerGroup],
    teacher: Decoder | None = None,
) -> list[Communicator]:
    """Lists the world's group, and each other group that has more than one rank.

    `model` is the whole model, and `groups` are its optimizer groups, if it is trained.
    """
    shard_ranks = dims.dp_shard * dims.cp
    of_optimizers = tuple(sorted({each for group in groups for each in _collectives_of(group)}))
    of_weights: tuple[Collective, ...] = ("all-gather", "reduce-scatter", *of_optimizers)
    of_keys: tuple[Collective, ...] = ("all-gather", "reduce-scatter")
    blocks = list(model.all_blocks)
    if teacher:
        blocks += teacher.all_blocks
    if any(0 < block.window < step.seq_len or block.is_recurrent for block in blocks):
        of_keys += ("all-to-all",)
    of_tensor: tuple[Collective, ...] = tuple(dict.fromkeys([*of_weights, "all-reduce"]))
    replicate = Communicator("replicate", dims.dp_replicate, shard_ranks * dims.tp, ("all-reduce",))
    communicators = [
        replicate,
        Communicator("shard", shard_ranks, dims.tp, of_weights),
        Communicator("context", dims.cp, dims.tp, of_keys),
        Communicator("tensor", dims.tp, 1, of_tensor),
        Communicator("pipeline", dims.pp, dims.ranks_per_stage, ("send", "broadcast")),
    ]
    if dims.ep > 1:
        expert_shard_ranks = shard_ranks // dims.ep
        # Muon sends nothing between ranks that each hold whole experts.
        of_experts = of_weights
        if expert_count(model) % shard_ranks == 0:
            of_experts = tuple(each for each in of_weights if each != "all-to-all")
        of_expert_tensor: tuple[Collective, ...] = tuple(
            dict.fromkeys([*of_optimizers, "all-reduce"])
        )
        of_tokens: tuple[Collective, ...] = tuple(dict.fromkeys(["all-to-all", *of_optimizers]))
        communicators += [
            Communicator("expert", dims.ep, dims.tp, of_tokens),
            replicate._replace(name="expert replicate"),
            Communicator("expert shard", expert_shard_ranks, dims.ep * dims.tp, of_experts),
            Communicator("expert tensor", dims.tp, 1, of_expert_tensor),
        ]
    if dims.pp > 1 and step.enable_float8:  # Its ranks agree on the weights' scales.
        communicators.append(Communicator("stage", dims.ranks_per_stage, 1, ("all-reduce",)))
    world = Communicator("world", dims.world, 1, ("all-reduce",))
    return [world, *(each for each in communicators if each.size > 1)]


def _collectives_of(group: OptimizerGroup) -> tuple[Collective, ...]:
    """Lists what an optimizer runs among the ranks that share a parameter."""
    if "Muon" in group.opt_class:  # It sends each matrix to one owner, and NorMuon sums rows.
        sums_rows = group.opt_cfg.get("normuon_beta") is not None
        return ("all-to-all", "all-reduce") if sums_rows else ("all-to-all",)
    is_elementwise = group.is_frozen or group.opt_class.rpartition(".")[2] in _ELEMENTWISE
    return () if is_elementwise else ("all-reduce",)  # Any other may take a tensor's norm.
