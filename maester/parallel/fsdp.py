"""FSDP2: sharding, replication, mixed precision and offload of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard

from maester.config.settings import ParallelSettings, StepSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.hardware.abilities import abilities_of
from maester.models.decoder import Decoder, Segment
from maester.models.layers.base import declared, modules_of
from maester.models.layers.block import Block
from maester.models.layers.embedding import Embedding
from maester.torch_compat import allow_two_reductions, run_post_backward


class InnerUnit(NamedTuple):
    """A part of a block that other ranks share than the rest."""

    block: Block
    module: nn.Module
    """Calling it with a function and inputs runs that function."""
    ranks: DeviceMesh


class _Gathering(NamedTuple):
    """Says for how long a unit's weights stay gathered. FSDP2 can be told that, but not asked."""

    after_forward: bool
    for_the_whole_step: bool


_GATHERING: WeakKeyDictionary[Any, _Gathering] = WeakKeyDictionary()


def needs_fsdp(settings: ParallelSettings, dims: ParallelDims) -> bool:
    """With nobody to share weights with, FSDP2 only copies them, unless asked to save memory."""
    saves_memory = settings.enable_cpu_offload or settings.fsdp_reshard_after_forward == "always"
    return dims.dp * dims.cp > 1 or saves_memory


def gathered_units(settings: StepSettings, blocks: int) -> int:
    """How many of the last blocks are gathered only once in a step, even if each microbatch
    reduces its gradients. The embedding counts as the one before the first."""
    counts = {"never": blocks + 1, "auto": settings.gathered_units}
    return counts.get(settings.fsdp_reshard_after_forward, 0)


def apply_fsdp(model: Decoder, mesh: Mesh, settings: StepSettings, inner: list[InnerUnit]) -> None:
    precision = getattr(torch, settings.mixed_precision_param)
    if not needs_fsdp(settings, mesh.dims):
        # The lookup casts only its rows, and the loss hands the lm_head a gradient in float32.
        for embedding in modules_of(model, Embedding):
            embedding.use_precision(precision)
        for each in declared(model).values():
            if each.spec.role not in ("embedding", "lm_head"):
                each.layer.transforms[each.key].append(partial(_cast, precision=precision))
        return

    # RoPE's tables are inputs of the blocks, and must stay float32.
    reduce = getattr(torch, settings.mixed_precision_reduce)
    mixed = MixedPrecisionPolicy(precision, reduce, cast_forward_inputs=False)
    pinned = abilities_of(mesh.device).pinned_memory
    offload = CPUOffloadPolicy(pinned) if settings.enable_cpu_offload else OffloadPolicy()

    # A tied embedding is used at both ends, and so stays with the root.
    tables = [each for each in modules_of(model, Embedding) if not each.is_tied]
    ends: list[nn.Module] = [*tables, *filter(model.holds, [model.output] if model.output else [])]
    needed_first = (*(x for last in model.blocks[-1:] for x in last.modules()), model.output, model)
    count = gathered_units(settings, len(model.blocks))
    last = [*reversed(model.blocks), model.tok_embeddings][:count]
    kept = {x for part in last for x in part.modules()} | ({*needed_first} if count else set())
    policy = settings.fsdp_reshard_after_forward
    meshes = {each.module: each.ranks for each in inner}
    for block, module, _ in inner:
        # FSDP2 gathers a unit when it is called, which must be outside compiled code.
        block.wrap(partial(partial, module))
    for unit in [*meshes, *model.blocks, *ends, model]:
        ranks = meshes.get(unit, mesh.weights)
        stays = unit in kept or (policy != "always" and unit in needed_first)
        _GATHERING[unit] = _Gathering(after_forward=stays, for_the_whole_step=unit in kept)
        sharded = fully_shard(
            unit,
            mesh=ranks,
            reshard_after_forward=not stays,
            shard_placement_fn=partial(_placement, ranks=ranks.size(-1), dims=mesh.dims),
            mp_policy=mixed,
            offload_policy=offload,
        )
        # The loss is already divided by the global token count, so gradients are summed. In torch
        # 2.13 these two do not reach nested units.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if unit in tables:  # A lookup's gradient does not need the table.
            sharded.set_unshard_in_backward(False)
    if inner or mesh.dims.pp > 1:
        for segment in model.segments.values():
            _prefetch(model.blocks_of(segment), inner, mesh.dims.pp > 1)
    if inner:
        allow_two_reductions(model)  # A block's two begin together, and compute would await one.


def _prefetch(blocks: list[Block], inner: list[InnerUnit], is_staged: bool) -> None:
    """Left to itself FSDP2 looks one unit ahead, which may be only the small rest of a block. In
    backward it goes by the last forward passes, which in a pipeline were of other microbatches."""
    units: list[Any] = [[x, *(each.module for each in inner if each.block is x)] for x in blocks]
    for unit in (each for group in units for each in group) if is_staged else []:
        unit.set_modules_to_backward_prefetch([unit])  # An empty list would mean the default.
    for earlier, later in pairwise(units):
        earlier[-1].set_modules_to_forward_prefetch(later)
        later[-1].set_modules_to_backward_prefetch(earlier)


def _placement(weight: Tensor, ranks: int, dims: ParallelDims) -> Shard:
    """A stack with too few matrices to go round would be padded, so those are cut instead."""
    if weight.ndim < 3 or weight.size(0) // dims.ep % ranks == 0:
        return Shard(0)
    return Shard(0 if weight.size(1) % (ranks * dims.tp) else 1)


def begin_microbatch(
    model: Decoder,
    settings: ParallelSettings,
    is_last: bool,
    segment: Segment | None = None,
    is_half: bool = False,
    ends_step: bool = False,
) -> None:
    """Say which sums over the ranks its backward pass makes, and what stays gathered after it.

    A pipeline runs the pass of one `segment`, of which the first half leaves the weights'
    gradients for later. Segments may share the root, which waits for the pass that `ends_step`.
    """
    if not isinstance(model, FSDPModule):
        return
    running = {x for part in model.modules_in(segment) for x in part.modules()} if segment else None
    for unit in (each for each in model.modules() if isinstance(each, FSDPModule)):
        is_idle = running is not None and unit not in running
        ends = (ends_step and unit is model) if is_idle else is_last
        reduces = ends or (
            settings.gradient_accumulation_sync_each_step and not (is_idle or is_half)
        )
        unit.set_requires_gradient_sync(reduces, recurse=False)
        # Replicas sum once in a step, unless that would keep offloaded gradients on the device.
        unit.set_requires_all_reduce(
            ends or (reduces and settings.enable_cpu_offload), recurse=False
        )
        gathering = _GATHERING[unit]
        stays = is_idle or (gathering.for_the_whole_step if reduces else gathering.after_forward)
        unit.set_reshard_after_backward(ends or not stays, recurse=False)


def end_backward(module: nn.Module) -> None:
    """For gradients that no backward pass has shown to FSDP2. The model comes last."""
    if isinstance(module, FSDPModule):
        run_post_backward(module)


@contextmanager
def keeping_gathered(model: nn.Module) -> Iterator[None]:
    """For many forward passes in a row."""
    units = [x for x in model.modules() if isinstance(x, FSDPModule)]
    freed = [each for each in units if not _GATHERING[each].after_forward]
    for unit in freed:
        unit.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for unit in freed:
            unit.set_reshard_after_forward(True, recurse=False)


def free_gathered_weights(model: nn.Module) -> None:
    """After a forward pass with no backward pass, which would have done so."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _cast(weight: Tensor, precision: torch.dtype) -> Tensor:
    return weight.to(precision) if weight.is_floating_point() else weight
