"""Multiplying the projections and the experts in float8.

That changes the result, so it is never turned off: where it cannot apply, it is refused.
"""

from importlib.util import find_spec

import torch

from maester.config.settings import ParallelSettings
from maester.errors import UserError
from maester.hardware.cards import Card, has_mxfp8
from maester.hardware.device import has_host_memory_only
from maester.kernels.float8 import Float8Matmul, Mxfp8Matmul, size_multiple
from maester.kernels.grouped_float8 import Float8GroupedMatmul
from maester.models.decoder import Decoder
from maester.models.layers.base import declared
from maester.models.layers.linear import GroupedLinear, Linear


def use_float8(model: Decoder, settings: ParallelSettings, device: torch.device) -> None:
    plain = "float8_matmul" in settings.plain_kernels
    recipe = settings.float8_recipe
    matmul = (
        Mxfp8Matmul(device, plain) if recipe == "mxfp8" else Float8Matmul(recipe, device, plain)
    )
    for layer in projections(model).values():
        layer.use_matmul(matmul)
    grouped = Float8GroupedMatmul(plain, plain_gradient="grouped_matmul" in settings.plain_kernels)
    for stack in expert_stacks(model).values():
        stack.use_matmul(grouped)


def projections(model: Decoder) -> dict[str, Linear]:
    """Returns the layers that float8 applies to. The lm_head, routers and LoRA need precision."""
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, Linear))
    return {name: each for name, each in layers if each.specs["weight"].role == "projection"}


def expert_stacks(model: Decoder) -> dict[str, GroupedLinear]:
    """Returns the experts' layers, without LoRA's adapters in them."""
    layers = ((name, x) for name, x in model.named_modules() if isinstance(x, GroupedLinear))
    return {name: each for name, each in layers if not each.specs["weight"].is_added}


def check_float8(
    settings: ParallelSettings,
    model: Decoder,
    tokens: float,
    card: Card | None,
    device: torch.device | None,
) -> list[str]:
    """Refuses float8 where it cannot apply, and returns warnings.

    `tokens` counts a rank's tokens of one sequence. On a login node, `device` is None.
    """
    on_cpu = device is not None and has_host_memory_only(device)
    if problem := _problem(settings, model, tokens, card, on_cpu):
        raise UserError(f"enable_float8 {problem}, or set it to false.")
    if device and not find_spec("torchao"):
        raise UserError("enable_float8 needs torchao. Install that, or set it to false.")
    warnings = []
    if on_cpu:
        warnings.append("A CPU only emulates float8, which is slower than not using it.")
    elif not settings.compile:
        warnings.append("Without compile, float8 is slower than bfloat16.")
    covered = expert_stacks(model).values()
    for name, each in declared(model).items():
        if each.spec.role == "stack" and not each.spec.is_added and each.layer not in covered:
            return [*warnings, f"float8 does not apply to {name}, which is no GroupedLinear's."]
    return warnings


def _problem(
    settings: ParallelSettings, model: Decoder, tokens: float, card: Card | None, on_cpu: bool
) -> str | None:
    """Returns why float8 cannot apply, in words that follow "enable_float8", or None."""
    if card and not (card.has_float8 or on_cpu):
        return f"needs a GPU with float8, which {card.name} lacks. Use one such as H100 or MI300X"
    is_mx = settings.float8_recipe == "mxfp8"
    if card and is_mx and not (has_mxfp8(card) or on_cpu):
        return f"needs a GPU such as the B200 for mxfp8, not {card.name}. Change float8_recipe"
    precision = settings.mixed_precision_param
    needs_bfloat16 = settings.float8_recipe != "tensorwise"
    if precision == "float16" or (precision == "float32" and needs_bfloat16 and not on_cpu):
        return 'needs mixed_precision_param = "bfloat16". Use that'
    sizes = {"model.dim": float(model.architecture.dim), "seq_len": tokens}
    for name, layer in {**projections(model), **expert_stacks(model)}.items():
        if not layer.weight.is_floating_point():
            return "does not apply to NF4 weights. Remove load_in_4bit"
        shape = layer.specs["weight"].shape_on_rank(settings.tensor_parallel_degree)
        sizes |= {f"the output of {name}": shape[-2], f"the input of {name}": shape[-1]}
    multiple = size_multiple(settings.float8_recipe)
    for name, size in sizes.items():
        if size % multiple:
            found = f"{name} is {size:g} on a rank"
            return f"needs sizes that {multiple} divides, and {found}. Change that"
    return None
