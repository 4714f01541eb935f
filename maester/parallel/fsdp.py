"""FSDP2: sharding, replication, mixed precision and offload of the weights.

Each block is an FSDP2 unit. So are an untied embedding, its lm_head, and with expert parallelism a
block's experts. The root unit, the decoder itself, has the rest.

The loss is already divided by the global batch's number of labels, so every reduction of gradients
is a sum. Before each backward pass, `begin_microbatch` tells FSDP2 which ones to make. They are:

- Sharding. As soon as a unit's backward pass ends, FSDP2 reduce-scatters its gradients over the
  dp_shard x cp ranks. Experts go over only those of them that hold the same experts.
- Accumulation. Only a step's last microbatch reduce-scatters, and until then each rank adds up its
  own unsharded gradients. With `gradient_accumulation_sync_each_step`, whose name means each
  step of the accumulation, every microbatch does.
- HSDP. After the last microbatch's reduce-scatter, FSDP2 all-reduces each shard over the
  dp_replicate ranks. That is once in a step, except that with CPU offload it follows every
  reduce-scatter.
- Tensor parallelism. A split weight's gradient needs no sum over the tensor ranks. That of a
  replicated weight, such as a norm's, is all-reduced over them in every backward pass, before FSDP2
  sees it. `distribute` in `tensor.py` arranges that.
- Pipelines. Each stage reduces in its own last backward pass, or with ZB-V in its last
  weight-gradient pass, as `pipeline/runner.py` calls `begin_microbatch`. If a tied embedding is on
  both the first and the last rank, the trainer then calls `Links.sum_tied_gradients` in
  `pipeline/links.py`, in which those two add up their shards of its gradient.

After that the gradients are complete, and `gradients.py` takes their norm and clips them. A job
with one data and context rank skips FSDP2, unless that saves memory, and casts its weights to
`mixed_precision_param`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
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
from maester.models.layers.block import Block, Function
from maester.models.layers.embedding import Embedding
from maester.torch_compat import allow_two_reductions, run_post_backward


class InnerUnit(NamedTuple):
    """Names a part of a block, its experts, that is sharded over other ranks than the rest."""

    block: Block
    module: nn.Module
    """Calling this module with a function and its inputs runs that function."""
    ranks: DeviceMesh


class _Gathering(NamedTuple):
    """Says for how long a unit's weights stay gathered. FSDP2 can be told that, but not asked."""

    kept_after_forward: bool
    for_the_whole_step: bool


_GATHERING: WeakKeyDictionary[Any, _Gathering] = WeakKeyDictionary()


def needs_fsdp(settings: ParallelSettings, dims: ParallelDims) -> bool:
    """Says whether the job uses FSDP2.

    With no rank to share the weights with, FSDP2 would only copy them, unless it is to save memory.
    """
    saves_memory = settings.enable_cpu_offload or settings.fsdp_reshard_after_forward == "always"
    return dims.dp * dims.cp > 1 or saves_memory


def count_gathered_blocks(settings: StepSettings, blocks: int) -> int:
    """Counts the last blocks that stay gathered for a whole step.

    They stay so even if each microbatch reduces its gradients. The embedding counts as the block
    before the first.
    """
    if settings.fsdp_reshard_after_forward == "never":
        return blocks + 1
    return settings.gathered_units if settings.fsdp_reshard_after_forward == "auto" else 0


def apply_fsdp(model: Decoder, mesh: Mesh, settings: StepSettings, inner: list[InnerUnit]) -> None:
    """Shards the model's units, or only casts its weights if it needs no FSDP2."""
    precision = getattr(torch, settings.mixed_precision_param)
    model.use_precision(precision)
    if not needs_fsdp(settings, mesh.dims):
        cast_weights_on_use(model, precision)
        return

    mixed_precision = MixedPrecisionPolicy(
        param_dtype=precision,
        reduce_dtype=getattr(torch, settings.mixed_precision_reduce),
        cast_forward_inputs=False,  # RoPE's tables are inputs of the blocks, and stay float32.
    )
    pinned = abilities_of(mesh.device).pinned_memory
    offload = CPUOffloadPolicy(pinned) if settings.enable_cpu_offload else OffloadPolicy()

    # A tied embedding is used at both ends, and so stays with the root.
    embeddings = [each for each in modules_of(model, Embedding) if not each.is_tied]
    inner_meshes = {each.module: each.ranks for each in inner}
    units: list[nn.Module] = [*inner_meshes, *model.blocks, *embeddings]
    if model.output and model.holds(model.output):
        units.append(model.output)
    units.append(model)
    _GATHERING.update(_plan_gathering(model, units, settings))

    for block, module, _ in inner:
        # FSDP2 gathers a unit when it is called, which must be outside compiled code. So the
        # block's whole forward pass runs within a call of its inner unit.
        block.wrap(partial(_within, module))
    for unit in units:
        ranks = inner_meshes.get(unit, mesh.weights)
        sharded = fully_shard(
            unit,
            mesh=ranks,
            reshard_after_forward=not _GATHERING[unit].kept_after_forward,
            shard_placement_fn=partial(_placement, ranks=ranks.size(-1), dims=mesh.dims),
            mp_policy=mixed_precision,
            offload_policy=offload,
        )
        # These make FSDP2 sum and not average. Each unit is told, as in torch 2.13 a call on the
        # root would not reach the others.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if settings.enable_symmetric_memory and ranks.size(-1) > 1:
            sharded.set_symm_mem_for_comm()
        if unit in embeddings:  # A lookup's gradient does not need the table.
            sharded.set_unshard_in_backward(False)
    if inner or mesh.dims.pp > 1:
        for segment in model.segments.values():
            _prefetch(model.blocks_of(segment), inner, in_pipeline=mesh.dims.pp > 1)
    if inner:
        # A block's two reduce-scatters begin together, and compute would wait for the first.
        allow_two_reductions(model)


def _within(module: nn.Module, forward: Function) -> Function:
    return partial(module, forward)


def cast_weights_on_use(model: Decoder, precision: torch.dtype) -> None:
    """Makes the layers of a model without FSDP2 compute in that precision."""
    # The lookup casts only its rows, and the loss hands the lm_head a gradient in float32.
    for embedding in modules_of(model, Embedding):
        embedding.use_precision(precision)
    for each in declared(model).values():
        if each.spec.role not in ("embedding", "lm_head"):
            each.layer.transforms[each.key].append(partial(_cast, precision=precision))


def _cast(weight: Tensor, precision: torch.dtype) -> Tensor:
    return weight.to(precision) if weight.is_floating_point() else weight


def _plan_gathering(
    model: Decoder, units: list[nn.Module], settings: StepSettings
) -> dict[nn.Module, _Gathering]:
    """Decides for how long each unit's weights stay gathered."""
    # The backward pass begins with these, so resharding them after the forward pass saves little.
    needed_first: set[nn.Module] = {model}
    if model.output:
        needed_first.add(model.output)
    if model.blocks:
        needed_first.update(model.blocks[-1].modules())

    count = count_gathered_blocks(settings, len(model.blocks))
    last_parts = [*reversed(model.blocks), model.tok_embeddings][:count]
    whole_step = {module for part in last_parts for module in part.modules()}
    if count:
        whole_step |= needed_first
    kept_after_forward = set(whole_step)
    if settings.fsdp_reshard_after_forward != "always":
        kept_after_forward |= needed_first
    return {
        unit: _Gathering(
            kept_after_forward=unit in kept_after_forward, for_the_whole_step=unit in whole_step
        )
        for unit in units
    }


def _prefetch(blocks: list[Block], inner: list[InnerUnit], in_pipeline: bool) -> None:
    """Makes each of these consecutive blocks prefetch all units of the next one to run.

    Left to itself FSDP2 looks one unit ahead, which may be only the small rest of a block. In
    backward it goes by the last forward passes, which in a pipeline were of other microbatches.
    """
    by_block: list[list[Any]] = [
        [block, *(each.module for each in inner if each.block is block)] for block in blocks
    ]
    if in_pipeline:
        for unit in chain.from_iterable(by_block):
            unit.set_modules_to_backward_prefetch([unit])  # An empty list would mean the default.
    for earlier, later in pairwise(by_block):
        earlier[-1].set_modules_to_forward_prefetch(later)
        later[-1].set_modules_to_backward_prefetch(earlier)


def _placement(weight: Tensor, ranks: int, dims: ParallelDims) -> Shard:
    """Chooses the dimension that FSDP2 shards, which is normally the first.

    A stack with too few experts to go round would be padded, so the experts' rows are split
    instead.
    """
    if weight.ndim < 3 or weight.size(0) // dims.ep % ranks == 0:
        return Shard(0)
    return Shard(0 if weight.size(1) % (ranks * dims.tp) else 1)


def begin_microbatch(
    model: Decoder,
    settings: ParallelSettings,
    is_last: bool,
    segment: Segment | None = None,
    is_input_gradient_pass: bool = False,
    ends_step: bool = False,
) -> None:
    """Tells FSDP2 which reductions the next backward pass makes, and what stays gathered after it.

    Without a pipeline, `is_last` marks the step's last microbatch, and the other arguments are not
    used. In a pipeline a pass covers one `segment`, and `is_last` marks that segment's last one:

    - The segment's units reduce in that pass. An input-gradient pass has no weight gradients yet.
    - The other units wait. The root unit belongs to all of a rank's segments, and so reduces in the
      rank's very last pass, which `ends_step` marks.
    """
    if not isinstance(model, FSDPModule):
        return
    running = None
    if segment:
        running = {module for part in model.modules_in(segment) for module in part.modules()}
    syncs_each_microbatch = settings.gradient_accumulation_sync_each_step
    for unit in _units_of(model):
        if running is None or unit in running:
            is_complete = is_last
            reduces = is_complete or (syncs_each_microbatch and not is_input_gradient_pass)
            gathering = _GATHERING[unit]
            stays_gathered = (
                gathering.for_the_whole_step if reduces else gathering.kept_after_forward
            )
        else:
            is_complete = reduces = ends_step and unit is model
            stays_gathered = True
        unit.set_requires_gradient_sync(reduces, recurse=False)
        # Replicas sum once in a step, unless that would keep offloaded gradients on the device.
        sums_replicas = is_complete or (reduces and settings.enable_cpu_offload)
        unit.set_requires_all_reduce(sums_replicas, recurse=False)
        unit.set_reshard_after_backward(is_complete or not stays_gathered, recurse=False)


def end_backward(module: nn.Module) -> None:
    """Hands FSDP2 the gradients that were computed outside a backward pass that it has seen.

    Call it on the blocks first, and on the model last.
    """
    if isinstance(module, FSDPModule):
        run_post_backward(module)


@contextmanager
def keeping_gathered(model: nn.Module) -> Iterator[None]:
    """Keeps all weights gathered inside the `with` statement, for many forward passes."""
    freed = [each for each in _units_of(model) if not _GATHERING[each].kept_after_forward]
    for unit in freed:
        unit.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for unit in freed:
            unit.set_reshard_after_forward(True, recurse=False)


def free_gathered_weights(model: nn.Module) -> None:
    """Reshards all units after a forward pass that no backward pass will follow."""
    for unit in _units_of(model):
        unit.reshard()


def _units_of(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]
