"""The arithmetic that a token needs, as MFU counts it."""

import math

from maester.models.decoder import Decoder
from maester.models.layers.base import Declared, Layer, declared, modules_of
from maester.models.layers.block import Block


def flops_per_token(model: Decoder, seq_len: int) -> float:
    """Matmuls of forward and backward, without activation checkpointing or adapters.

    Attention counts only the keys that a query sees under the causal mask and the window. It
    ignores document masking, which depends on the data. A frozen weight needs no matmul for its
    gradient.
    """
    keys = [_mean_keys(seq_len, block.window) for block in model.blocks]
    return _of_weights(model) + _beside_weights(model.blocks, keys)


def block_flops(block: Block, seq_len: int) -> float:
    """The same of one block."""
    return _of_weights(block) + _beside_weights([block], [_mean_keys(seq_len, block.window)])


def torchtitan_flops_per_token(model: Decoder, seq_len: int) -> float:
    """As torchtitan 0.3.0 counts them, so that an MFU can be set beside one of its.

    Each parameter that a token uses costs 6, also if it is a norm's or frozen. Attention counts
    all keys, whatever the mask or the window.
    """
    weights = 6 * sum(map(_active, _used(model)))
    return weights + _beside_weights(model.blocks, [seq_len] * len(model.blocks))


def _of_weights(model: Layer) -> float:
    matrices = (each for each in _used(model) if len(each.spec.shape) > 1)
    return sum((6 if x.parameter.requires_grad else 4) * _active(x) for x in matrices)


def _used(model: Layer) -> list[Declared]:
    """Looking a token up is free, so an embedding counts only if it is the lm_head too."""
    own = (each for each in declared(model).values() if not each.spec.is_added)
    return [x for x in own if x.spec.role != "embedding" or getattr(x.layer, "is_tied", False)]


def _active(each: Declared) -> int:
    return round(math.prod(each.spec.shape) * each.spec.active_share)


def _beside_weights(blocks: list[Block], keys: list[float]) -> float:
    pairs = zip(blocks, keys, strict=True)
    return 3 * sum(layer.flops(n) for block, n in pairs for layer in modules_of(block, Layer))


def _mean_keys(seq_len: int, window: int) -> float:
    reach = min(window or seq_len, seq_len)
    return (reach * (reach + 1) / 2 + (seq_len - reach) * reach) / seq_len
