"""The order in which a plain decoder becomes a parallel one."""

from functools import partial

import torch

from maester.config.settings import StepSettings
from maester.distributed.mesh import Mesh
from maester.hardware.device import has_host_memory_only
from maester.kernels.attention import make_max_logit_mask
from maester.models.decoder import Decoder
from maester.models.layers.base import Layer, modules_of
from maester.models.spec import ModelSpec
from maester.models.transforms.kernels import choose_kernels
from maester.parallel.activation_checkpointing import checkpoint_and_compile
from maester.parallel.context import apply_context_parallel
from maester.parallel.expert import apply_expert_parallel, expert_units
from maester.parallel.float8 import agree_on_scales, gathers_in_float8, mark_weights
from maester.parallel.fsdp import apply_fsdp
from maester.parallel.fused_projections import fuse_projections
from maester.parallel.layouts import expert_chunks_of
from maester.parallel.pipeline.stages import split_into_stages
from maester.parallel.pipeline.weight_gradients import WeightGradients, make_placeholder
from maester.parallel.tensor import apply_tensor_parallel
from maester.torch_compat import enable_async_tensor_parallel


def build_model(
    spec: ModelSpec, mesh: Mesh, settings: StepSettings, like: Decoder | None = None
) -> Decoder:
    """Builds this rank's part of the model, with memory but no values yet.

    In a pipeline it has the same stages as the model that it is `like`, or else even ones.
    """
    model = spec.build(mesh.device)
    choose_kernels(model, settings, mesh.device)
    if settings.qk_clip_threshold:
        model.use_masks(lambda make_mask: partial(make_max_logit_mask, make_mask))
    parallelize(model, mesh, settings, like)
    model.to_empty(device="cpu" if settings.enable_cpu_offload else mesh.device)
    for layer in modules_of(model, Layer):  # Buffers are never offloaded.
        for name in layer.buffer_starts:
            setattr(layer, name, getattr(layer, name).to(mesh.device))
    agree_on_scales(model, mesh)
    return model


def build_frozen_model(
    spec: ModelSpec, mesh: Mesh, settings: StepSettings, copy_of: Decoder | None = None
) -> Decoder:
    """Builds a model that has no backward pass, and keeps its end gathered.

    A `copy_of` the trained model has the same shards, and rounds as that does, so that the two
    agree while their weights do. Any other takes no float8. None is gathered in float8, so a copy
    of float32 weights that are gathered so is rounded twice, where they are rounded once.
    """
    settings = settings.changed(
        ac_mode="none",
        enable_float8=settings.enable_float8 and copy_of is not None,
        enable_float8_all_gather=False,
        qk_clip_threshold=None,
        fsdp_reshard_after_forward="default",
    )
    return build_model(spec, mesh, settings, like=copy_of)


def parallelize(
    model: Decoder, mesh: Mesh, settings: StepSettings, like: Decoder | None = None
) -> None:
    """Applies each kind of parallelism to a model that is on the meta device, and stays there."""
    if mesh.dims.pp > 1:
        _keep_own_stages(model, mesh, settings, like)
    if mesh.dims.tp > 1:
        apply_tensor_parallel(model, mesh.tensor)
        if settings.enable_async_tensor_parallel:
            enable_async_tensor_parallel(mesh.tensor.get_group().group_name)
    chunks = expert_chunks_of(settings, has_host_memory_only(mesh.device))
    apply_expert_parallel(model, mesh, chunks, plain="expert_dispatch" in settings.plain_kernels)
    if mesh.dims.cp > 1:
        apply_context_parallel(model, mesh.context)
    checkpoint_and_compile(model, settings)
    if gathers_in_float8(model, settings, mesh.dims):
        mark_weights(model, mesh.dims)
    apply_fsdp(model, mesh, settings, expert_units(model, mesh))
    fuse_projections(model, mesh, settings)


def _keep_own_stages(
    model: Decoder, mesh: Mesh, settings: StepSettings, like: Decoder | None
) -> None:
    """Drops the other pipeline ranks' blocks, and for ZB-V splits the backward pass of the rest."""
    stages = split_into_stages(model, mesh.dims.pp, settings.pipeline_schedule, settings.seq_len)
    model.keep_only(like.segments if like else stages.of_rank(mesh.pipeline_rank))
    if settings.pipeline_schedule != "zbv":
        return
    tokens = settings.microbatch_size * settings.seq_len // mesh.dims.cp
    precision = getattr(torch, settings.mixed_precision_param)
    placeholder = partial(make_placeholder, tokens, precision, mesh.device)
    for block in model.blocks:
        block.use_split_backward(WeightGradients(block, placeholder, mesh.dims.tp))
