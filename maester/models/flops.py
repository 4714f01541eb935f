"""The arithmetic that a token needs, as MFU counts it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from maester.models.decoder import Decoder
from maester.models.layers.base import Declared, Layer, declared, modules_of
from maester.models.layers.block import Block
from maester.models.layers.recurrence import Recurrence


class Flops(NamedTuple):
    """Divides the FLOPs of `flops_per_token` by the kernels that do them."""

    projections: float
    experts: float
    other_matrices: float
    """These are mostly the lm_head's."""
    attention: float
    recurrences: float


def flops_per_token(model: Decoder, seq_len: int) -> float:
    """Counts a token's matmul FLOPs in forward and backward, as MFU does.

    Recomputation, LoRA and a speech adapter do not count. Attention counts only the keys that a
    query sees under the causal mask and the window. It ignores document masking, which depends on
    the data. A frozen weight needs no matmul for its gradient.
    """
    return sum(flops_by_kind(model, seq_len))


def flops_by_kind(model: Decoder, seq_len: int) -> Flops:
    parameters = _counted_parameters(model)
    projections = _weight_flops(each for each in parameters if each.spec.role == "projection")
    experts = _weight_flops(each for each in parameters if each.spec.role == "stack")
    others = _weight_flops(parameters) - projections - experts
    keys = [_mean_keys(seq_len, block.window) for block in model.blocks]
    recurrences = 3 * sum(
        x.flops(0) for block in model.blocks for x in modules_of(block, Recurrence)
    )
    attention = _weightless_flops(model.blocks, keys) - recurrences
    return Flops(projections, experts, others, attention, recurrences)


def block_flops(block: Block, seq_len: int) -> float:
    """Counts a token's FLOPs in one block, by the rules of `flops_per_token`."""
    of_weights = _weight_flops(_counted_parameters(block))
    return of_weights + _weightless_flops([block], [_mean_keys(seq_len, block.window)])


def torchtitan_flops_per_token(model: Decoder, seq_len: int) -> float:
    """Counts a token's FLOPs as torchtitan 0.3.0 does, so that the two MFUs can be compared.

    Each parameter that a token uses costs 6, also if it is a norm's or frozen. Attention counts
    all keys, whatever the mask or the window.
    """
    weights = 6 * sum(map(_active_elements, _counted_parameters(model)))
    return weights + _weightless_flops(model.blocks, [seq_len] * len(model.blocks))


def _weight_flops(parameters: Iterable[Declared]) -> float:
    """Counts 2 FLOPs for each element in forward, and 2 for each gradient that backward needs."""
    matrices = (each for each in parameters if len(each.spec.shape) > 1)
    return sum(
        (6 if each.parameter.requires_grad else 4) * _active_elements(each) for each in matrices
    )


def _counted_parameters(model: Layer) -> list[Declared]:
    """Lists the parameters that cost FLOPs. An embedding does only if it is the lm_head too."""
    return [
        each
        for each in declared(model).values()
        if not each.spec.is_added
        and (each.spec.role != "embedding" or getattr(each.layer, "is_tied", False))
    ]


def _active_elements(each: Declared) -> int:
    return round(math.prod(each.spec.shape) * each.spec.active_share)


def _weightless_flops(blocks: list[Block], keys: list[float]) -> float:
    """Counts FLOPs such as attention's, given how many keys a query sees in each block."""
    pairs = zip(blocks, keys, strict=True)
    return 3 * sum(layer.flops(n) for block, n in pairs for layer in modules_of(block, Layer))


def _mean_keys(seq_len: int, window: int) -> float:
    """Returns how many keys a query sees on average, under the causal mask and the window."""
    reach = min(window or seq_len, seq_len)
    return (reach * (reach + 1) / 2 + (seq_len - reach) * reach) / seq_len
