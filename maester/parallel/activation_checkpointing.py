"""Activation checkpointing and compilation of each block."""

from functools import partial
from typing import Any, Literal

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from maester.config.settings import StepSettings
from maester.kernels.grouped import grouped_operator
from maester.kernels.grouped_float8 import scaled_operator
from maester.models.decoder import Decoder
from maester.models.layers.block import Function
from maester.models.layers.linear import Linear
from maester.parallel.compiling import block_options, compile_options, compiled
from maester.parallel.shards import local
from maester.torch_compat import (
    SCALED_MM,
    hide_checkpoint_policy_warning,
    overload_of,
)

Checkpointing = Literal["none", "op", "full"]
"""A block keeps all its activations, the results of some operators, or only its inputs."""

# These operators are costly to repeat or, like a router's choice, must not come out differently.
# They are matched by name, as each backend has its own attention.
_ALWAYS_SAVED = ("attention", "delta_rule", "reduce_scatter", "all_to_all", "topk", "sort")
_MATMULS = (
    torch.ops.aten.mm.default,
    SCALED_MM,
    overload_of(grouped_operator),
    overload_of(scaled_operator),
)


def checkpoint_and_compile(model: Decoder, settings: StepSettings) -> None:
    """Wraps each block's forward pass in activation checkpointing and `torch.compile`."""
    forced = _forced_shapes(model, settings.per_op_sac_force_recompute_mm_shapes_by_fqns)
    modes = checkpointing_of(settings, len(model.blocks))
    options = block_options(settings)
    for block, mode in zip(model.blocks, modes, strict=True):
        if mode == "op":
            hide_checkpoint_policy_warning()
            block.wrap(partial(_checkpointed, context_fn=partial(_selective_contexts, forced)))
        block.wrap(partial(compiled, settings=settings, options=options))
        if mode == "full":  # This goes outside the compiler, so that all blocks share one graph.
            block.wrap(_checkpointed)
    if settings.compile and getattr(model.norm, "kind", None) == "compiled_rmsnorm":
        model.norm.compile(**compile_options(settings))


def checkpointing_of(settings: StepSettings, blocks: int) -> list[Checkpointing]:
    """Returns how each of that many blocks is checkpointed."""
    if settings.ac_mode == "auto":
        return [_auto_mode(block, blocks, settings.ac_level) for block in range(blocks)]
    if settings.ac_mode != "selective":
        return [settings.ac_mode] * blocks
    if settings.selective_ac_option == "op":
        return ["op"] * blocks
    every = int(settings.selective_ac_option)
    return ["full" if (block + 1) % every == 0 else "none" for block in range(blocks)]


def _auto_mode(block: int, blocks: int, level: int) -> Checkpointing:
    """Each level turns one more block to "op", and once all have that, one more to "full".

    The first blocks go first, as their activations would be kept the longest.
    """
    if block < level - blocks:
        return "full"
    return "op" if block < level else "none"


def _checkpointed(forward: Function, **options: Any) -> Function:
    def run(*args: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **options)

    return run


def linear_layers(model: Decoder, name_part: str) -> list[Linear]:
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, Linear) and name_part in name
    ]


def _forced_shapes(model: Decoder, names: list[str]) -> tuple[tuple[int, ...], ...]:
    """Returns the shapes that those layers' weights have as a matmul's second operand."""
    layers = [layer for name in names for layer in linear_layers(model, name)]
    return tuple({tuple(local(layer.weight).shape[::-1]) for layer in layers})


def _selective_contexts(forced: tuple[tuple[int, ...], ...]) -> Any:
    """Makes a policy that saves `_ALWAYS_SAVED` and every second matmul.

    A matmul whose weight has one of the `forced` shapes is always recomputed.
    """
    matmuls = {False: 0, True: 0}  # The forward pass and its recomputation count separately.

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = any(name in str(operator) for name in _ALWAYS_SAVED)
        if operator in _MATMULS and tuple(args[1].shape) not in forced:
            matmuls[context.is_recompute] += 1
            keep = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
