"""The cross-entropy and its gradient, with one read and one write of the logits.

A softmax usually reads its row twice, as nothing can be written before the row's sum is known. This
kernel writes the exponentials at once, and leaves the division by their sum to the caller, who
applies it to the matmuls' far smaller other factors. That needs the range of bfloat16 or float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from maester.config.settings import IGNORED

_BLOCK = 8192
_HEADROOM = 30.0
"""An exponential may be as large as this power of two before the row is scaled down."""


def loss_and_gradient_(
    logits: Tensor, labels: Tensor, factor: Tensor, z_weight: float, softcap: float
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss times `factor`, and a scale for each row of `logits`.

    The logits, (tokens, vocab), are overwritten. Times their scales, they are then their gradient.
    """
    tokens, vocab = logits.shape
    losses, scales = (logits.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    _cross_entropy[(tokens,)](
        logits,
        labels,
        factor,
        losses,
        scales,
        Z_WEIGHT=z_weight,
        SOFTCAP=softcap,
        VOCAB=vocab,
        IGNORED_LABEL=IGNORED,
        HEADROOM=_HEADROOM,
        BLOCK=min(_BLOCK, triton.next_power_of_2(vocab)),
        num_warps=8,
    )
    return losses, scales


@triton.jit
def _capped(stored: tl.tensor, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the capped logits in float32, and the cap's slope."""
    x = stored.to(tl.float32)
    slope = 1.0
    if SOFTCAP != 0:
        tanh = 2 * tl.sigmoid(2 * x / SOFTCAP) - 1
        x, slope = tanh * SOFTCAP, 1 - tanh * tanh
    return x, slope


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    losses: tl.tensor,
    scales: tl.tensor,
    Z_WEIGHT: tl.constexpr,
    SOFTCAP: tl.constexpr,
    VOCAB: tl.constexpr,
    IGNORED_LABEL: tl.constexpr,
    HEADROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    log2_of_e: tl.constexpr = 1.4426950408889634
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * VOCAB
    label = tl.load(labels + token)
    if label == IGNORED_LABEL:
        tl.store(losses + token, 0.0)
        tl.store(scales + token, 0.0)
        return
    target, target_slope = _capped(tl.load(row + label), SOFTCAP)
    tl.debug_barrier()  # Every thread has the label's logit before any overwrites it.

    # The exponentials are divided by 2 ** shift. The shift is whole, so changing it rounds nothing.
    shift = tl.ceil(target * log2_of_e)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, slope = _capped(tl.load(row + columns, mask=columns < VOCAB, other=0.0), SOFTCAP)
        powers = tl.where(columns < VOCAB, x * log2_of_e, -float("inf"))
        highest = tl.ceil(tl.max(powers, 0))
        if highest > shift + HEADROOM:  # This takes a token with a loss above 20, and so is rare.
            shrinking = tl.exp2(shift - highest)
            sums *= shrinking
            shift = highest
            tl.debug_barrier()
            for earlier in range(0, start, BLOCK):
                written = row + earlier + tl.arange(0, BLOCK)
                tl.store(written, tl.load(written).to(tl.float32) * shrinking)
        exponentials = tl.exp2(powers - shift)
        sums += exponentials
        tl.store(row + columns, exponentials * slope, mask=columns < VOCAB)

    total = tl.sum(sums, 0)
    log_total = (shift + tl.log2(total)) / log2_of_e
    factor = tl.load(factors)
    tl.store(losses + token, (log_total - target + Z_WEIGHT * log_total * log_total) * factor)

    # The gradient is factor * (growth * softmax - one_hot), in which the z-loss sets the growth.
    growth = 1 + 2 * Z_WEIGHT * log_total
    growth = tl.where(growth == 0, 1e-7, growth)
    tl.store(scales + token, factor * growth / total)
    tl.debug_barrier()  # The label's entry is written last.
    tl.store(row + label, (tl.exp2(target * log2_of_e - shift) - total / growth) * target_slope)
