"""A model on a machine, in the few numbers from which memory, traffic and time are estimated.

Throughout this package, sizes are in bytes unless a name ends in `_gib` or `_mib`, or counts
`elements`. A weight is "gathered" as the forward pass has it: whole over the FSDP ranks, but still
split over the tensor and expert ranks. A rank's "own" part of it is the shard that it stores.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from maester.config import Config
from maester.config.settings import MemorySettings, OptimizerGroup, StepSettings
from maester.distributed.dims import ParallelDims
from maester.errors import UserError
from maester.hardware.cards import Card
from maester.hardware.detection import card_of
from maester.models.decoder import Decoder, Segment
from maester.models.flops import Flops, flops_by_kind, flops_per_token
from maester.models.layers.base import parameter_specs
from maester.models.layers.block import Block
from maester.models.layers.footprint import Footprint, Workload
from maester.models.spec import ModelSpec
from maester.objectives.registry import needs_of
from maester.optimizers.checks import trial_optimizers
from maester.parallel.activation_checkpointing import Checkpointing, checkpointing_of
from maester.parallel.communicators import communicators_of
from maester.parallel.fsdp import count_gathered_blocks, needs_fsdp
from maester.parallel.layouts import resolve_dims
from maester.parallel.pipeline.schedules import bubble
from maester.parallel.pipeline.stages import Stages, split_into_stages
from maester.planning.buffers import nccl_gib

GIB = 2**30
FLOAT32_BYTES = 4

_RESERVED_GIB = 1.0
"""The driver takes this much of a card, and on a CPU the program does."""
_USABLE_SHARE = 0.92
"""The rest of the memory goes to the allocator's gaps and to the collectives' buffers."""
_USABLE_SHARE_BESIDE_NCCL = 0.95
"""This applies where the collectives' buffers are counted separately."""

WeightRole = Literal["embedding", "lm_head", "table", "experts", "dense"]
"""A `table` is an embedding other than the tokens'. `dense` is all the rest, mostly in blocks."""
_ROLES: tuple[WeightRole, ...] = ("embedding", "lm_head", "table", "experts", "dense")

Measure = Literal[
    "stored", "working", "cast", "quantized", "trained", "optimizer", "in_muon", "unfused"
]
"""This names a field of `Weights`."""


@dataclass(frozen=True)
class Machine:
    card: Card
    kind: str = "cuda"
    is_known: bool = True
    """If this is false, the card is a stand-in: the largest that there is."""
    node_size: int = 8
    """This many ranks share a node's fast links."""
    network: float = 40e9
    """A rank sends this many bytes a second to other nodes."""
    rounds_pinned_memory: bool = False
    """If this is true, each pinned tensor takes the next power of two of bytes."""

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        return cls(card_of(device), device.type)

    @property
    def is_cpu(self) -> bool:
        """Says whether the ranks run on a CPU, where they all share one memory."""
        return self.kind == "cpu"

    @property
    def known_card(self) -> Card | None:
        return self.card if self.is_known else None


@dataclass
class Weights:
    """Measures the parameters of one role, summed over all ranks."""

    stored: float = 0
    """They take this many bytes in the type in which they are stored."""
    working: float = 0
    """They take this many bytes in the type in which forward and backward use them."""
    cast: float = 0
    """This many of the `working` bytes are casts of weights that are stored in a wider type."""
    quantized: float = 0
    """This many of the `stored` bytes are quantized."""
    trained: float = 0
    """This many elements, not bytes, get a gradient."""
    optimizer: float = 0
    """Their optimizers' moments take this many bytes."""
    in_muon: float = 0
    """Muon updates this many of the `stored` bytes."""
    unfused: float = 0
    """Other optimizers that are not fused update this many of the `stored` bytes."""

    def times(self, share: float) -> "Weights":
        return Weights(**{name: value * share for name, value in vars(self).items()})


class TeacherBytes(NamedTuple):
    """Measures a frozen model as one rank gathers it."""

    weights: float = 0
    """This covers all that the rank's pipeline stages have of it."""
    largest_block: float = 0
    lm_head: float = 0
    """This is 0 on a pipeline's ranks that lack the last stage."""


@dataclass(frozen=True)
class Estimate:
    """Holds one stage of a job. `changed` makes cheap copies, with which to try other settings."""

    step: StepSettings
    """These settings have a `global_batch_size`, and a number as their `train_batch_size`."""
    model: Decoder
    """It is on the meta device, and not parallelized."""
    dims: ParallelDims
    machine: Machine
    limits: MemorySettings
    saves_async: bool
    logs_updates: bool
    """A job that logs the norms of its updates keeps a copy of the weights from before each."""
    has_lora: bool
    lanes: int | None
    flops: Flops
    weights: dict[WeightRole, Weights]
    shapes: dict[Measure, set[tuple[int, ...]]]
    """These are the shapes of the parameters `in_muon`, and of the `unfused` ones."""
    tensor_sizes: Counter[int]
    """This counts the whole parameters and moments that have each number of bytes."""
    optimizer_groups: Sequence[OptimizerGroup]
    earlier: Sequence[Config]
    """These are the job's earlier stages, whose communicators still take memory."""
    teacher: Decoder | None = None
    """This is the objective's frozen model, on the meta device."""
    has_reference: bool = False
    """The frozen weights are the job's starting ones, which checkpoints hold. With LoRA there is
    then no `teacher`, and the model itself makes the frozen pass."""
    pipeline_rank: int | None = None
    """If this is set, `weights` has only what that rank of the pipeline holds."""
    _cache: dict[object, Any] = field(default_factory=dict)
    """All copies share this, as a search asks for the same slow results thousands of times."""

    @classmethod
    def of(
        cls,
        config: Config,
        step: StepSettings,
        model: Decoder,
        dims: ParallelDims,
        machine: Machine,
        earlier: Sequence[Config] = (),
        frozen: ModelSpec | None = None,
    ) -> "Estimate":
        weights, shapes, tensor_sizes = _measure_weights(config, step, model)
        return cls(
            step=step,
            model=model,
            dims=dims,
            machine=machine,
            limits=config.part(MemorySettings),
            saves_async=config.enable_checkpoint and config.checkpoint_async,
            logs_updates=config.log_layer_norms,
            has_lora=config.lora is not None,
            lanes=config.dataset.num_lanes,
            flops=flops_by_kind(model, step.seq_len),
            weights=weights,
            shapes=shapes,
            tensor_sizes=tensor_sizes,
            optimizer_groups=config.optimizer_groups,
            earlier=earlier,
            teacher=frozen.build() if frozen else None,
            has_reference=needs_of(config).reference,
        )

    def changed(self, dims: ParallelDims | None = None, **settings: object) -> "Estimate":
        """Returns a copy with another layout or settings, which must leave `weights` as it is."""
        return replace(self, step=self.step.changed(**settings), dims=dims or self.dims)

    # The batch, and its precision.

    @property
    def microbatches(self) -> int:
        """Counts the microbatches that a rank runs in a step."""
        return self.step.global_batch // (self.step.microbatch_size * self.dims.dp)

    @property
    def tokens(self) -> float:
        """Counts the tokens of a rank's microbatch, before tensor ranks split them further."""
        return self.step.microbatch_size * self.step.seq_len / self.dims.cp

    @cached_property
    def itemsize(self) -> int:
        """Gives the bytes of one element of an activation or a gathered weight."""
        return getattr(torch, self.step.mixed_precision_param).itemsize

    @property
    def reduce_itemsize(self) -> int:
        """Gives the bytes of one element of a gradient while it is reduced."""
        return getattr(torch, self.step.mixed_precision_reduce).itemsize

    @property
    def is_upcast(self) -> bool:
        """Says whether matmuls work on float32 copies, as on a CPU without bfloat16."""
        return self.machine.is_cpu and self.itemsize == 2 and not self.machine.card.has_bfloat16

    # The weights.

    @property
    def parameters(self) -> int:
        """Counts the model's parameters, without those that LoRA adds."""
        specs = parameter_specs(self.model).values()
        return sum(math.prod(spec.shape) for spec in specs if not spec.is_added)

    @property
    def trained_parameters(self) -> int:
        return round(sum(each.trained for each in self.weights.values()))

    @property
    def has_fsdp(self) -> bool:
        return needs_fsdp(self.step, self.dims)

    @property
    def fsdp_ranks(self) -> int:
        """Counts the ranks over which FSDP shards one tensor rank's weights."""
        return self.dims.dp_shard * self.dims.cp

    def gathered(self, measure: Measure, *roles: WeightRole) -> float:
        """Sums a measure of the weights of those roles, or of all, as a rank gathers them."""
        total = sum(
            getattr(self.weights[role], measure) / (self.dims.ep if role == "experts" else 1)
            for role in roles or self.weights
        )
        return total / self.dims.tp

    def own(self, measure: Measure) -> float:
        """Sums a measure of all weights, over the shards that one rank stores."""
        total = sum(getattr(each, measure) for each in self.weights.values())
        return total / self.dims.tp / self.fsdp_ranks

    @property
    def head_role(self) -> WeightRole:
        """Names the role of the weight that makes the logits."""
        return "embedding" if self.model.architecture.tie_embeddings else "lm_head"

    # The blocks.

    @cached_property
    def layers(self) -> int:
        """Counts a rank's blocks. Without a `pipeline_rank`, it takes the rank with the most."""
        if self.dims.pp == 1:
            return len(self.model.blocks)
        return max(1, *(self.stages.blocks[rank] for rank in self._pipeline_ranks))

    @cached_property
    def checkpointing(self) -> list[Checkpointing]:
        """Gives the activation checkpointing of each of a rank's blocks."""
        return checkpointing_of(self.step, self.layers)

    def share_of_blocks(self, mode: Checkpointing) -> float:
        return self.checkpointing.count(mode) / self.layers

    @property
    def gathered_units(self) -> int:
        """Counts the FSDP units that stay gathered all through a step."""
        return count_gathered_blocks(self.step, self.layers) if self.has_fsdp else 0

    @cached_property
    def block(self) -> Footprint:
        """Gives the bytes that a token takes in the average block."""
        length = self.step.seq_len / self.dims.cp
        plain = tuple(self.step.plain_kernels)
        if self.machine.is_cpu or self.itemsize == FLOAT32_BYTES:  # fla-core's kernels cannot run.
            plain += ("delta_rule",)
        key = ("block", self.dims, self.itemsize, self.step.compile, length, plain)
        if key not in self._cache:
            workload = Workload(
                self.dims.degrees, self.itemsize, self.is_upcast, self.step.compile, length=length
            )
            self._cache[key] = _mean_footprint(self.model, workload._replace(plain_kernels=plain))
        return self._cache[key]

    # The pipeline.

    @cached_property
    def stages(self) -> Stages:
        return self._stages_of(self.model)

    @property
    def segments(self) -> dict[int, Segment]:
        """Gives the rank's stages by their numbers."""
        return self.stages.of_rank(self.pipeline_rank or 0)

    @cached_property
    def bubble(self) -> float:
        """Gives the share of a step for which a pipeline's ranks are idle."""
        if self.dims.pp == 1:
            return 0
        schedule = self.step.pipeline_schedule
        return bubble(schedule, self.dims.pp, self.microbatches, self.stages.costs)

    @property
    def stage_output_bytes(self) -> float:
        """Gives the size of the hidden states that a stage sends on for one microbatch.

        Those of a frozen model travel beside the trained model's.
        """
        width = sum(model.architecture.dim for model in (self.model, self.frozen) if model)
        return self.tokens * width / self.dims.tp * self.itemsize

    def of_ranks(self) -> Iterator["Estimate"]:
        """Yields an estimate for each rank of the pipeline, or just itself if there is none."""
        return map(self.of_rank, self._pipeline_ranks)

    def of_rank(self, rank: int) -> "Estimate":
        """Returns a copy with only the weights that this rank of the pipeline holds."""
        if self.dims.pp == 1 or self.pipeline_rank is not None:
            return self
        segments = tuple(self.stages.of_rank(rank).values())
        if (key := ("weights", segments)) not in self._cache:
            shares = self._shares_in(segments)
            self._cache[key] = {role: x.times(shares[role]) for role, x in self.weights.items()}
        return replace(self, weights=self._cache[key], pipeline_rank=rank)

    def of_busiest_rank(self) -> "Estimate":
        """Returns the estimate of the pipeline's rank with the most blocks."""
        return self.of_rank(self.stages.blocks.index(self.layers))

    @property
    def _pipeline_ranks(self) -> Sequence[int]:
        return range(self.dims.pp) if self.pipeline_rank is None else [self.pipeline_rank]

    def _stages_of(self, model: Decoder) -> Stages:
        arguments = model, self.dims.pp, self.step.pipeline_schedule, self.step.seq_len
        if (key := ("stages", arguments)) not in self._cache:
            self._cache[key] = split_into_stages(*arguments)
        return self._cache[key]

    def _shares_in(self, segments: Sequence[Segment]) -> dict[WeightRole, float]:
        """Returns the share of each role's weights that lies in those segments."""
        if "block elements" not in self._cache:
            self._cache["block elements"] = _block_elements(self.model.blocks)
        in_model = self._cache["block elements"]
        held = _block_elements([x for each in segments for x in self.model.blocks_of(each)])
        has_first = any(segment.is_first for segment in segments)
        has_last = any(segment.is_last for segment in segments)
        is_tied = self.model.architecture.tie_embeddings
        return {
            "embedding": float(has_first or (has_last and is_tied)),
            "table": float(has_first),
            "lm_head": float(has_last),
            "experts": held["experts"] / (in_model["experts"] or 1),
            "dense": held["dense"] / (in_model["dense"] or 1),
        }

    # The frozen model.

    @property
    def frozen(self) -> Decoder | None:
        """Gives the model that makes a forward pass without gradients, if any does."""
        return self.teacher or (self.model if self.has_reference else None)

    @property
    def has_teacher_logits(self) -> bool:
        """Says whether the loss holds two models' logits at once, as it does for a teacher."""
        return self.teacher is not None and not self.has_reference

    @property
    def saved_reference_bytes(self) -> float:
        """Gives the size of the second model in a checkpoint."""
        return _bytes_of(self.teacher) if self.teacher and self.has_reference else 0

    @cached_property
    def teacher_bytes(self) -> TeacherBytes:
        """Measures the rank's part of the frozen model, where a teacher has stages of its own."""
        teacher, dims = self.teacher, self.dims
        if not teacher:
            return TeacherBytes()

        def gathered_block(block: Block) -> float:
            experts = sum(x.nbytes for x in block.parameters() if _is_expert_weight(x)) / dims.tp
            return _bytes_of(block) / dims.tp - experts * (1 - 1 / dims.ep)

        modules: list[nn.Module] = [teacher]
        has_lm_head = True
        if dims.pp > 1:
            stages = self.stages if self.has_reference else self._stages_of(teacher)
            segments = stages.of_rank(self.pipeline_rank or 0).values()
            modules = [module for segment in segments for module in teacher.modules_in(segment)]
            has_lm_head = any(segment.is_last for segment in segments)
        lm_head = teacher.output or teacher.tok_embeddings
        return TeacherBytes(
            weights=_bytes_of(*modules) / dims.tp,
            largest_block=max(map(gathered_block, teacher.block_kinds)),
            lm_head=_bytes_of(lm_head) / dims.tp if has_lm_head else 0,
        )

    @cached_property
    def teacher_flops(self) -> float:
        """Counts the FLOPs of one token's forward pass through the frozen model."""
        if not self.frozen:
            return 0
        # The count includes a backward pass, which without weight gradients is half of it.
        return flops_per_token(self.frozen, self.step.seq_len) / 2

    # The machine.

    @property
    def capacity_gib(self) -> float:
        """Gives the memory that a rank's tensors may take."""
        card_gib, limits = self.machine.card.memory_gib, self.limits
        if self.machine.is_cpu:
            available = min(card_gib / self.dims.world, limits.ram_limit_gb or card_gib)
        else:
            allowed = card_gib * (limits.vram_fraction or 1) + _RESERVED_GIB
            available = min(card_gib - self.nccl_gib, allowed)
        usable_share = _USABLE_SHARE_BESIDE_NCCL if self.nccl_gib else _USABLE_SHARE
        return max(0, available - _RESERVED_GIB) * usable_share

    @property
    def nccl_gib(self) -> float:
        """Gives what the communicators of this stage and the earlier ones take of a card."""
        if self.machine.kind != "cuda":
            return 0
        offloads = self.step.enable_cpu_offload
        if (key := ("nccl", self.dims, offloads)) not in self._cache:
            stages = [(self.dims, self.step, self.optimizer_groups)]
            for stage in self.earlier:
                with suppress(UserError):  # That stage ran on another number of ranks.
                    dims = resolve_dims(stage, self.dims.world)
                    stages.append((dims, stage.part(StepSettings), stage.optimizer_groups))
            layouts = [
                (dims, communicators_of(dims, step, self.model, groups, self.teacher))
                for dims, step, groups in stages
            ]
            self._cache[key] = nccl_gib(layouts, self.machine.node_size, offloads)
        return self._cache[key]


def _measure_weights(
    config: Config, step: StepSettings, model: Decoder
) -> tuple[dict[WeightRole, Weights], dict[Measure, set[tuple[int, ...]]], Counter[int]]:
    """Returns an estimate's `weights`, `shapes` and `tensor_sizes`.

    It builds the job's optimizers as a trial, to learn which moments they keep.
    """
    parameters, specs = dict(model.named_parameters()), parameter_specs(model)
    optimizers = trial_optimizers(parameters, config, 0, specs)
    states, classes = optimizers.states(), optimizers.classes()
    unfused = {
        name
        for optimizer, names in zip(optimizers.optimizers, optimizers.names, strict=True)
        if not optimizer.defaults.get("fused")
        for name in names
    }
    working_itemsize = getattr(torch, step.mixed_precision_param).itemsize

    by_role = {role: Weights() for role in _ROLES}
    shapes: dict[Measure, set[tuple[int, ...]]] = defaultdict(set)
    tensor_sizes = Counter[int]()
    for name, weight in parameters.items():
        total = by_role[_role_of(name, specs[name].role)]
        elements = weight.numel()
        total.stored += weight.nbytes
        total.working += elements * min(working_itemsize, weight.itemsize)
        if working_itemsize < weight.itemsize:
            total.cast += elements * working_itemsize
        if not weight.is_floating_point():
            total.quantized += weight.nbytes
        if weight.requires_grad:
            total.trained += elements

        moment_sizes = [
            elements * value.itemsize
            for value in states.get(name, {}).values()
            if getattr(value, "ndim", 0) == weight.ndim
        ]
        total.optimizer += sum(moment_sizes)
        tensor_sizes.update([weight.nbytes, *moment_sizes])
        if "Muon" in classes[name]:
            total.in_muon += weight.nbytes
            shapes["in_muon"].add(specs[name].shape)
        elif name in unfused:
            total.unfused += weight.nbytes
            shapes["unfused"].add(specs[name].shape)
    return by_role, shapes, tensor_sizes


def _role_of(name: str, declared_role: str) -> WeightRole:
    if declared_role == "embedding":
        return "embedding" if name.startswith("tok_embeddings.") else "table"
    if declared_role == "lm_head":
        return "lm_head"
    return "experts" if declared_role == "stack" else "dense"


def _is_expert_weight(parameter: nn.Parameter) -> bool:
    """The experts' matrices are stacked as (experts, outputs, inputs)."""
    return parameter.ndim == 3


def _bytes_of(*modules: nn.Module) -> int:
    """Counts a tied parameter once."""
    parameters = {id(x): x for module in modules for x in module.parameters()}
    return sum(parameter.nbytes for parameter in parameters.values())


def _block_elements(blocks: Sequence[Block]) -> dict[WeightRole, int]:
    parameters = [parameter for block in blocks for parameter in block.parameters()]
    experts = sum(x.numel() for x in parameters if _is_expert_weight(x))
    return {"experts": experts, "dense": sum(x.numel() for x in parameters) - experts}


def _mean_footprint(model: Decoder, workload: Workload) -> Footprint:
    """Averages what the blocks save and send. Of temporary memory, only the largest counts."""
    weighted = [
        (block.footprint(workload), count / len(model.blocks))
        for block, count in model.block_kinds.items()
    ]
    return Footprint(
        saved=sum(each.saved * share for each, share in weighted),
        saved_selectively=sum(each.saved_selectively * share for each, share in weighted),
        temporary=max(each.temporary for each, _ in weighted),
        sent={
            group: sum(each.sent.get(group, 0) * share for each, share in weighted)
            for group in workload.ranks
        },
    )
