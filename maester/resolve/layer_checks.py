"""Trying a plug-in's sublayers on a few tokens, for mistakes that only some layouts would show."""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from maester.distributed.dims import ParallelDims
from maester.errors import UserError, first_line
from maester.kernels.attention import Mask, PositionMask, make_mask
from maester.models.layers.base import Layer, chunk, declared, modules_of
from maester.models.layers.block import Block
from maester.models.layers.parameters import ParameterSpec
from maester.models.layers.recurrence import Recurrence, Tensors
from maester.models.spec import ModelSpec
from maester.parallel.layouts import token_boundaries

_TOKENS = 4
_TOLERANCE = 1e-3


@torch.no_grad()
def check_plugin_layers(spec: ModelSpec, dims: ParallelDims, infers: bool) -> list[str]:
    """Refuses a plug-in's sublayers if they would train wrongly on this layout.

    Returns warnings about those that cannot run on the CPU, and so cannot be checked.
    """
    boundaries = token_boundaries(dims, spec.masks_documents, infers)
    if not boundaries and dims.tp == 1:
        return []
    warnings = []
    for block in ModelSpec(spec.architecture).build().block_kinds:
        for layer in filter(_is_from_a_plugin, block.sublayers):
            kind = type(layer).__name__
            run = _runner(block, layer)
            try:
                x = torch.randn(1, _TOKENS, block.dim, generator=torch.Generator().manual_seed(0))
                expected = run(x, 0, 1)
                # If each token is treated by itself, their order does not matter.
                mixes_tokens = bool(boundaries) and _differs(run(x.flip(1), 0, 1).flip(1), expected)
                is_split = any(each.spec.split == "rowwise" for each in declared(layer).values())
                ranks = dims.tp if is_split else 1
                total = torch.stack([run(x, rank, ranks) for rank in range(ranks)]).sum(0)
                fault = _recurrence_fault(layer, run, block.dim) if boundaries else None
            except Exception as error:  # It may need a GPU.
                warnings.append(f"{kind} could not be checked on a CPU: {first_line(error)}")
                continue
            if mixes_tokens:
                raise UserError(
                    f"{boundaries[0]} does not work with {kind}, which mixes tokens outside a "
                    "DotProduct or a Recurrence."
                )
            if fault:
                raise UserError(f"A Recurrence of {kind} {fault}. See docs/extending.md.")
            if _differs(total, expected):
                raise UserError(
                    f"tensor_parallel_degree ({ranks}) changes the result of {kind}. Give each "
                    "part of a fused colwise matrix a Linear of its own, and add a bias after a "
                    "rowwise matrix through Linear(bias=True)."
                )
    return warnings


def _is_from_a_plugin(layer: Layer) -> bool:
    return not all(type(x).__module__.startswith(("maester.", "torch.")) for x in layer.modules())


def _runner(block: Block, layer: Layer) -> Callable[[Tensor, int, int], Tensor]:
    """Returns `run(x, rank, ranks)`, which computes one tensor rank's result with random weights.

    Each token of x is a document of its own.
    """
    positions = torch.zeros(1, _TOKENS, dtype=torch.long)
    mask: Mask = make_mask(positions, 0, torch.float32, documents=True, plain=True)
    if block.is_recurrent:
        mask = PositionMask(mask, positions)
    rope_and_mask = (*block.rope.table(positions), mask) if layer is block.attention else ()
    specs = {name: each.spec for name, each in declared(layer).items()}
    generator = torch.Generator().manual_seed(1)
    weights = {name: torch.randn(spec.shape, generator=generator) for name, spec in specs.items()}
    for weight in weights.values():
        if weight.ndim > 1:
            weight /= weight.size(-1) ** 0.5

    def run(x: Tensor, rank: int, ranks: int) -> Tensor:
        own = copy.deepcopy(layer)
        if ranks > 1:
            for each in modules_of(own, Layer):
                each.on_tensor_parallel(rank, ranks)
        parts = {name: _rank_part(weights[name], spec, rank, ranks) for name, spec in specs.items()}
        result = torch.func.functional_call(own, parts, (x, *rope_and_mask))
        return result[0] if isinstance(result, tuple) else result

    return run


def _recurrence_fault(
    layer: Layer, run: Callable[[Tensor, int, int], Tensor], dim: int
) -> str | None:
    """Says which rule of `Recurrence.scan` one of the layer's recurrences breaks, if any."""
    calls: list[tuple[Recurrence, Tensors, Tensors]] = []

    def note(recurrence: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = inspect.signature(recurrence.forward).bind(*args, **kwargs).arguments
        calls.append((recurrence, given["inputs"], given.get("weights", ())))

    recurrences = modules_of(layer, Recurrence)
    if any(list(each.parameters()) for each in recurrences):
        return "has parameters. Declare them in the layer that calls it, and pass them as weights"
    if recurrences:
        with ExitStack() as hooks:
            for each in recurrences:
                hooks.enter_context(each.register_forward_pre_hook(note, with_kwargs=True))
            run(torch.randn(1, _TOKENS, dim, generator=torch.Generator().manual_seed(0)), 0, 1)
    return next(filter(None, (_scan_fault(*call) for call in calls)), None)


def _scan_fault(recurrence: Recurrence, inputs: Tensors, weights: Tensors) -> str | None:
    """Compares a scan of one sequence with scans of its documents, its pieces and its heads."""
    positions = torch.arange(_TOKENS)[None]
    heads = recurrence.heads
    if {*(x.size(2) for x in inputs), *map(len, weights)} != {heads}:
        return f"gets inputs or weights that do not have its {heads} heads"

    def scan(tokens: slice, positions: Tensor, state: Tensors = ()) -> tuple[Tensor, Tensors]:
        return recurrence.scan([x[:, tokens] for x in inputs], weights, positions, state)

    whole = scan(slice(None), positions)[0]
    half = _TOKENS // 2
    packed = scan(slice(None), positions % half)[0]
    if _differs(packed[:, half:], scan(slice(half, None), positions[:, :half])[0]):
        return "does not restart where a position is 0"
    state: Tensors = [torch.zeros(1, heads, *shape) for shape in recurrence.state_shapes]
    for tokens in slice(0, 1), slice(1, _TOKENS - 1), slice(_TOKENS - 1, None):
        result, state = scan(tokens, positions[:, tokens], state)
        if _differs(result, whole[:, tokens]):
            return "does not go on rightly from the state that it has returned"
    last_head = [x[:, :, -1:] for x in inputs], [x[-1:] for x in weights]
    if _differs(recurrence.scan(*last_head, positions, ())[0], whole[:, :, -1:]):
        return "mixes its heads"
    return None


def _rank_part(weight: Tensor, spec: ParameterSpec, rank: int, ranks: int) -> Tensor:
    """Returns the part of a whole weight that one tensor rank would have."""
    dim = spec.split_dim
    if dim is None:
        return weight
    if spec.shares_heads(ranks):
        rank, ranks = rank * spec.heads // ranks, spec.heads
    piece = chunk(weight.size(dim), ranks, rank)
    return weight.narrow(dim, piece.start, piece.stop - piece.start)


def _differs(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() > _TOLERANCE * expected.norm())
