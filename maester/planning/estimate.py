"""A model on a machine, in the few numbers from which the estimates follow."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from maester.config import Config
from maester.config.settings import MemorySettings, OptimizerGroup, StepSettings
from maester.distributed.dims import ParallelDims
from maester.errors import UserError
from maester.hardware.cards import Card
from maester.hardware.detection import card_of
from maester.models.decoder import Decoder, Segment
from maester.models.flops import flops_per_token
from maester.models.layers.base import parameter_specs
from maester.models.layers.block import Block
from maester.models.layers.footprint import Footprint, Workload
from maester.models.spec import ModelSpec
from maester.optimizers.checks import trial_optimizers
from maester.parallel.activation_checkpointing import Checkpointing, checkpointing_of
from maester.parallel.communicators import communicators_of
from maester.parallel.fsdp import gathered_units, needs_fsdp
from maester.parallel.layouts import resolve_dims
from maester.parallel.pipeline.schedules import bubble
from maester.parallel.pipeline.stages import Stages, deal
from maester.planning.buffers import nccl_gib

_RESERVED_GIB = 1.0
"""For the driver; on a CPU, for the program."""
_USABLE, _USABLE_BESIDE_NCCL = 0.92, 0.95
"""The rest is for the allocator's gaps, and for collectives' buffers unless they are counted."""
_PARTS = ("embedding", "lm_head", "table", "stack", "rest")


@dataclass(frozen=True)
class Machine:
    card: Card
    kind: str = "cuda"
    is_known: bool = True
    """Else the card is only the largest that there is."""
    node_size: int = 8
    """The ranks that share a node's fast links."""
    network: float = 40e9
    """The bytes that a rank sends to other nodes in a second."""
    rounds_pinned_memory: bool = False
    """Each pinned tensor takes the next power of two of bytes."""

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        return cls(card_of(device), device.type)

    @property
    def is_cpu(self) -> bool:
        """Then its ranks share the memory."""
        return self.kind == "cpu"

    @property
    def known_card(self) -> Card | None:
        return self.card if self.is_known else None


@dataclass
class Weights:
    """Some of the model's, on all ranks together. All but `trained` are bytes."""

    stored: float = 0
    working: float = 0
    """As forward and backward have them."""
    cast: float = 0
    """Those of them that are stored in a wider type."""
    quantized: float = 0
    trained: float = 0
    optimizer: float = 0
    in_muon: float = 0
    unfused: float = 0
    """In another optimizer, which is not fused."""

    def times(self, share: float) -> "Weights":
        return Weights(*(each * share for each in vars(self).values()))


@dataclass(frozen=True)
class Estimate:
    step: StepSettings
    """Has a `global_batch_size`, and a number as its `train_batch_size`."""
    model: Decoder
    """On the meta device, and not parallelized."""
    dims: ParallelDims
    machine: Machine
    limits: MemorySettings
    saves_async: bool
    logs_updates: bool
    """Then it holds the weights from before an update."""
    lanes: int | None
    flops_per_token: float
    weights: dict[str, Weights]
    """By role: `embedding`, `lm_head`, `stack`, any other embedding `table`, and the `rest`, which
    is mostly the blocks'."""
    shapes: dict[str, set[tuple[int, ...]]]
    """Of the parameters `in_muon`, and of the `unfused` ones."""
    tensor_sizes: Counter[int]
    """How many whole parameters and tensors of optimizer state have each number of bytes."""
    optimizer_groups: Sequence[OptimizerGroup]
    earlier: Sequence[Config]
    """The job's earlier stages, whose communicators are still there."""
    teacher: Decoder | None = None
    pipeline_rank: int | None = None
    """If it has only that rank's `weights`."""
    _known: dict[object, Any] = field(default_factory=dict)
    """Its changed copies share this."""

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
        parameters, specs = dict(model.named_parameters()), parameter_specs(model)
        optimizers = trial_optimizers(parameters, config, 0, specs)
        states, classes = optimizers.states(), optimizers.classes()
        pairs = zip(optimizers.optimizers, optimizers.names, strict=True)
        unfused = {name for x, names in pairs if not x.defaults.get("fused") for name in names}
        size = getattr(torch, step.mixed_precision_param).itemsize
        parts, shapes = {name: Weights() for name in _PARTS}, defaultdict(set)
        tensor_sizes = Counter[int]()
        for name, weight in parameters.items():
            part, count = parts.get(specs[name].role, parts["rest"]), weight.numel()
            if part is parts["embedding"] and not name.startswith("tok_embeddings."):
                part = parts["table"]
            state = states.get(name, {}).values()
            part.stored += weight.nbytes
            part.working += count * min(size, weight.itemsize)
            part.cast += count * size * (size < weight.itemsize)
            part.quantized += weight.nbytes * (not weight.is_floating_point())
            part.trained += count * weight.requires_grad
            moments = [count * x.itemsize for x in state if getattr(x, "ndim", 0) == weight.ndim]
            part.optimizer += sum(moments)
            tensor_sizes.update([weight.nbytes, *moments])
            if "Muon" in classes[name]:
                part.in_muon += weight.nbytes
                shapes["in_muon"].add(specs[name].shape)
            elif name in unfused:
                part.unfused += weight.nbytes
                shapes["unfused"].add(specs[name].shape)
        saves_async = config.enable_checkpoint and config.checkpoint_async
        limits, lanes = config.part(MemorySettings), config.dataset.num_lanes
        flops = flops_per_token(model, step.seq_len)
        return cls(
            step,
            model,
            dims,
            machine,
            limits,
            saves_async,
            config.log_layer_norms,
            lanes,
            flops,
            parts,
            shapes,
            tensor_sizes,
            config.optimizer_groups,
            earlier,
            frozen.build() if frozen else None,
        )

    def changed(self, dims: ParallelDims | None = None, **settings: object) -> "Estimate":
        """Not for settings that change the weights."""
        return replace(self, step=self.step.changed(**settings), dims=dims or self.dims)

    @cached_property
    def stages(self) -> Stages:
        how = self.dims.pp, self.step.pipeline_schedule, self.step.seq_len
        if how not in self._known:
            self._known[how] = deal(self.model, *how)
        return self._known[how]

    @property
    def segments(self) -> dict[int, Segment]:
        return self.stages.of_rank(self.pipeline_rank or 0)

    def of_ranks(self) -> Iterator["Estimate"]:
        """Of each of a pipeline's."""
        return map(self.of_rank, self._ranks)

    def of_rank(self, rank: int) -> "Estimate":
        if self.dims.pp == 1 or self.pipeline_rank is not None:
            return self
        if (own := tuple(self.stages.of_rank(rank).values())) not in self._known:
            first, last = any(x.is_first for x in own), any(x.is_last for x in own)
            shares = self._shares(own) | {"lm_head": last, "table": first}
            shares["embedding"] = first or (last and self.model.architecture.tie_embeddings)
            self._known[own] = {part: x.times(shares[part]) for part, x in self.weights.items()}
        return replace(self, weights=self._known[own], pipeline_rank=rank)

    @property
    def _ranks(self) -> Sequence[int]:
        return range(self.dims.pp) if self.pipeline_rank is None else [self.pipeline_rank]

    def _shares(self, segments: tuple[Segment, ...]) -> dict[str, float]:
        """Of all blocks' stacks, and of the rest of them."""

        def sizes(blocks: list[Block]) -> dict[str, int]:
            own = [x for block in blocks for x in block.parameters()]
            stacks = sum(x.numel() for x in own if x.ndim == 3)
            return {"stack": stacks, "rest": sum(x.numel() for x in own) - stacks}

        if "blocks" not in self._known:
            self._known["blocks"] = sizes(self.model.blocks)
        own = sizes([x for each in segments for x in self.model.blocks_of(each)])
        return {part: own[part] / (self._known["blocks"][part] or 1) for part in own}

    @cached_property
    def bubble(self) -> float:
        if (ranks := self.dims.pp) == 1:
            return 0
        return bubble(self.step.pipeline_schedule, ranks, self.microbatches, self.stages.costs)

    @cached_property
    def block(self) -> Footprint:
        """The mean of the blocks'."""
        length = self.step.seq_len / self.dims.cp
        if (key := (self.dims, self.itemsize, self.step.compile, length)) not in self._known:
            work = Workload(self.dims.degrees, self.itemsize, self.is_upcast, self.step.compile)
            self._known[key] = self._mean_footprint(work._replace(length=length))
        return self._known[key]

    def _mean_footprint(self, work: Workload) -> Footprint:
        kinds, count = self.model.block_kinds, len(self.model.blocks)
        shares = [(x.footprint(work), n / count) for x, n in kinds.items()]
        return Footprint(
            saved=sum(each.saved * share for each, share in shares),
            saved_selectively=sum(each.saved_selectively * share for each, share in shares),
            temporary=max(each.temporary for each, _ in shares),
            sent={k: sum(x.sent.get(k, 0) * share for x, share in shares) for k in work.ranks},
        )

    @cached_property
    def teacher_bytes(self) -> tuple[float, float, float]:
        """A tensor rank's, as gathered: of all its weights, its largest block and its lm_head."""
        if not (teacher := self.teacher):
            return 0, 0, 0

        def size(module: nn.Module) -> float:
            return sum(each.nbytes for each in module.parameters()) / self.dims.tp

        def gathered(block: Block) -> float:
            stacks = sum(x.nbytes for x in block.parameters() if x.ndim == 3) / self.dims.tp
            return size(block) - stacks * (1 - 1 / self.dims.ep)

        head = teacher.output or teacher.tok_embeddings
        return size(teacher) / self.dims.pp, max(map(gathered, teacher.block_kinds)), size(head)

    @cached_property
    def teacher_flops(self) -> float:
        """A token's. Frozen, a model's backward pass would cost about as much as its forward."""
        return flops_per_token(self.teacher, self.step.seq_len) / 2 if self.teacher else 0

    @cached_property
    def layers(self) -> int:
        """A rank's blocks: the most that any has, unless it is of one."""
        if self.dims.pp == 1:
            return len(self.model.blocks)
        return max(1, *(self.stages.blocks[rank] for rank in self._ranks))

    @cached_property
    def checkpointing(self) -> list[Checkpointing]:
        return checkpointing_of(self.step, self.layers)

    @property
    def gathered_units(self) -> int:
        return gathered_units(self.step, self.layers) * self.has_fsdp

    @property
    def parameters(self) -> int:
        """Without adapters."""
        specs = parameter_specs(self.model).values()
        return sum(math.prod(each.shape) for each in specs if not each.is_added)

    @property
    def trained_parameters(self) -> int:
        return round(sum(each.trained for each in self.weights.values()))

    @property
    def capacity_gib(self) -> float:
        """What a rank's tensors may take."""
        memory, limits = self.machine.card.memory_gib, self.limits
        if self.machine.is_cpu:
            memory = min(memory / self.dims.world, limits.ram_limit_gb or memory)
        else:
            allowed = memory * (limits.vram_fraction or 1) + _RESERVED_GIB
            memory = min(memory - self.nccl_gib, allowed)
        return max(0, memory - _RESERVED_GIB) * (_USABLE_BESIDE_NCCL if self.nccl_gib else _USABLE)

    @property
    def nccl_gib(self) -> float:
        """What the communicators' buffers take of a card."""
        if self.machine.kind != "cuda":
            return 0
        offloads = self.step.enable_cpu_offload
        if (key := ("nccl", self.dims, offloads)) not in self._known:
            stages = [(self.dims, self.step, self.optimizer_groups)]
            for stage in self.earlier:
                with suppress(UserError):  # It ran on another number of ranks.
                    dims = resolve_dims(stage, self.dims.world)
                    stages.append((dims, stage.part(StepSettings), stage.optimizer_groups))
            layouts = [
                (dims, communicators_of(dims, step, self.model, groups, self.teacher))
                for dims, step, groups in stages
            ]
            self._known[key] = nccl_gib(layouts, self.machine.node_size, offloads)
        return self._known[key]

    @property
    def microbatches(self) -> int:
        return self.step.global_batch // (self.step.microbatch_size * self.dims.dp)

    @property
    def tokens(self) -> float:
        """Of a rank's microbatch, inside attention."""
        return self.step.microbatch_size * self.step.seq_len / self.dims.cp

    @cached_property
    def itemsize(self) -> int:
        return getattr(torch, self.step.mixed_precision_param).itemsize

    @property
    def reduce_itemsize(self) -> int:
        return getattr(torch, self.step.mixed_precision_reduce).itemsize

    @property
    def is_upcast(self) -> bool:
        """Whether matmuls work on float32 copies."""
        return self.machine.is_cpu and self.itemsize == 2 and not self.machine.card.has_bfloat16

    @property
    def has_fsdp(self) -> bool:
        return needs_fsdp(self.step, self.dims)

    @property
    def sharers(self) -> int:
        """The ranks that share one tensor rank's weights."""
        return self.dims.dp_shard * self.dims.cp

    def gathered(self, kind: str, *parts: str) -> float:
        """One of the fields of `Weights`, of those parts or all, as a rank gathers them."""
        ranks = {"stack": self.dims.ep}
        each = (getattr(self.weights[x], kind) / ranks.get(x, 1) for x in parts or self.weights)
        return sum(each) / self.dims.tp

    def own(self, kind: str) -> float:
        """The same of all parts, as a rank stores them."""
        total = sum(getattr(each, kind) for each in self.weights.values())
        return total / self.dims.tp / self.sharers
