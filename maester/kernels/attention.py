"""Causal attention whose cost follows the keys that are visible, not the square of the length.

Every mask is one run of keys for each query: from `first` to `last`, both included.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from maester.config.settings import AttentionBackend
from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_bfloat16, has_flash_attention
from maester.kernels.flex_tiles import flex_options
from maester.kernels.inference import Inference
from maester.kernels.matmul import upcast
from maester.kernels.plain_attention import plain_attention
from maester.kernels.sinks import after_sinks
from maester.kernels.tiled_attention import tiled_attention
from maester.kernels.varlen import Documents, varlen_attention

_FLEX_BLOCK = 128
_FLEX_NARROWEST_HEAD = 16
FLASH_WIDEST_HEAD = 256
FLASH_BACKENDS = ("flash", "flash3", "flash4")
_SDPA_BACKENDS = {
    **dict.fromkeys(FLASH_BACKENDS, SDPBackend.FLASH_ATTENTION),
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@dataclass(frozen=True)
class _Spans:
    """This mask is for the tiled or the plain kernel. Its tensors are (batch or 1, queries)."""

    first: Tensor
    last: Tensor
    is_plain: bool


@dataclass(frozen=True)
class _Causal:
    """This mask is for SDPA's own causal attention."""

    shares_heads: bool
    """If true, the fast kernel takes fewer key heads than query heads."""
    backend: AttentionBackend = "auto"


@dataclass(frozen=True)
class InferenceMask:
    """This takes the place of a mask in a pass that scores or generates."""

    inference: Inference
    window: int


@dataclass(frozen=True)
class MaxLogitMask:
    """This wraps a mask with its runs of keys, so that QK-clip can measure the visible logits."""

    mask: "Mask"
    first: Tensor
    last: Tensor


@dataclass(frozen=True)
class PositionMask:
    """This wraps the mask of a block with a `Recurrence`, which restarts where a position is 0."""

    mask: "Mask"
    positions: Tensor
    """These are (batch, length), for whole sequences even under context parallelism."""


Mask = _Spans | _Causal | Documents | BlockMask | InferenceMask | MaxLogitMask | PositionMask


def make_max_logit_mask(make: Callable[..., Mask], *args: Any, **options: Any) -> MaxLogitMask:
    """Makes the mask that `make` would, and wraps it as `MaxLogitMask`."""
    spans = make(*args, **options | {"plain": True})
    assert isinstance(spans, _Spans)
    return MaxLogitMask(make(*args, **options), spans.first, spans.last)


def make_mask(
    positions: Tensor,
    window: int,
    dtype: torch.dtype,
    documents: bool,
    places: Tensor | None = None,
    keys: int = 0,
    plain: bool = False,
    backend: AttentionBackend = "auto",
    starts: NDArray[Any] | None = None,
    has_sinks: bool = False,
) -> Mask:
    """Returns a mask in the form that the device's kernel for `dtype` takes, or the `plain` one.

    `positions` are (batch, queries). With `documents` they restart at each document, and a query
    sees back to its document's start. A `window` of 0 sets no other limit. If the queries are only
    some of a sequence of `keys` tokens, `places`, (queries,), says which. If the host knows the
    documents' `starts`, those take flash attention, and so does a window with a flash `backend`.
    Attention that `has_sinks` is treated like documents, as SDPA does not report its log-sums.
    """
    device = positions.device
    keys = keys or positions.size(1)
    plain = plain or not abilities_of(device).tuned_kernels
    on_gpu = device.type == "cuda"
    windowed = 0 < window < keys
    needs_spans = plain or places is not None or (on_gpu and backend == "flex")
    wants_flash = documents or has_sinks or (windowed and backend in FLASH_BACKENDS)
    if (
        wants_flash
        and starts is not None
        and not needs_spans
        and has_flash_attention(device, dtype)
    ):
        # Without document masking, each sequence is one document.
        return Documents.of(starts & documents, window if windowed else 0, device)
    if not (needs_spans or windowed or documents or has_sinks):
        in_16_bits = upcast(positions.new_empty(0, dtype=dtype)).dtype != torch.float32
        if on_gpu:  # Only its flash kernels share heads, and they came with bfloat16's cards.
            return _Causal(shares_heads=in_16_bits and has_bfloat16(device), backend=backend)
        if not in_16_bits:  # In 16 bits, tiles are faster than a CPU's SDPA.
            return _Causal(shares_heads=True)
    last = (torch.arange(keys, device=device) if places is None else places)[None]
    first = last - positions if documents else torch.zeros_like(last)
    if windowed:
        first = torch.maximum(first, last - window + 1)
    last = last.expand_as(first).contiguous()
    return block_mask(first, last, keys) if on_gpu and not plain else _Spans(first, last, plain)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Runs the kernel that the mask is for, and returns (batch, queries, heads, dim).

    q has that shape too. k and v are (batch, keys, kv_heads, dim). `sinks`, (heads,), are each
    head's logit of one more key, whose value is zero.
    """
    assert not isinstance(mask, (InferenceMask, MaxLogitMask, PositionMask))
    precision = q.dtype
    q, k, v = upcast(q), upcast(k), upcast(v)
    if isinstance(mask, _Spans):
        kernel = plain_attention if mask.is_plain else tiled_attention
        return kernel(q, k, v, mask.first, mask.last, scale, sinks).to(precision)
    if isinstance(mask, Documents):
        return varlen_attention(q, k, v, mask, scale, sinks)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if isinstance(mask, BlockMask):
        return _flex(q, k, v, mask, scale, sinks)
    assert sinks is None, "The mask was made without has_sinks."
    return _sdpa(q, k, v, mask, scale).transpose(1, 2).to(precision)


def _flex(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, sinks: Tensor | None
) -> Tensor:
    """Runs FlexAttention on (batch, heads, length, dim). The result has the length second."""
    # Uncompiled, FlexAttention builds the whole square of scores.
    flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
    width = q.size(-1)
    if width < _FLEX_NARROWEST_HEAD:
        q, k, v = (F.pad(x, (0, _FLEX_NARROWEST_HEAD - width)) for x in (q, k, v))
    options = dict(flex_options(q.device, q.size(-1), q.dtype))
    attend = partial(flex, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options)
    if sinks is None:
        return attend(q, k, v)[..., :width].transpose(1, 2)
    result, more = attend(q, k, v, return_aux=AuxRequest(lse=True))
    return after_sinks(result[..., :width].transpose(1, 2), more.lse.mT, sinks)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: _Causal, scale: float) -> Tensor:
    """Runs causal SDPA on tensors of (batch, heads, length, dim)."""
    is_wide = q.is_cuda and q.size(-1) > FLASH_WIDEST_HEAD
    if is_wide or not mask.shares_heads:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    shared = k.size(1) != q.size(1)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=shared)
    if is_wide or mask.backend == "auto":
        result = attend(q, k, v)
    else:
        with sdpa_kernel(_SDPA_BACKENDS[mask.backend]):
            result = attend(q, k, v)
    return result


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    """Returns a FlexAttention that stays compiled when blocks are told to run eagerly.

    muP's coordinate check tells them that.
    """
    return torch.compiler.set_stance("default")(torch.compile(flex_attention, dynamic=False))


def block_mask(first: Tensor, last: Tensor, keys: int) -> BlockMask:
    """Builds FlexAttention's mask block by block, and without waiting for the device.

    `first` and `last`, (batch, queries), are each query's first and last visible key.
    """
    batch, queries = first.shape
    padding = -queries % _FLEX_BLOCK
    # A padded query repeats the last real one, so it changes no block's kind.
    first, last = (torch.cat([x, x[:, -1:].expand(-1, padding)], dim=1) for x in (first, last))
    firsts, lasts = (x.view(batch, 1, -1, _FLEX_BLOCK, 1) for x in (first, last))
    starts = torch.arange(0, keys, _FLEX_BLOCK, device=first.device)
    ends = starts + _FLEX_BLOCK - 1
    touched = (firsts.amin(3) <= ends) & (starts <= lasts.amax(3))
    full = (firsts.amax(3) <= starts) & (ends <= lasts.amin(3))

    def counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.int().argsort(dim=-1, descending=True, stable=True)
        return blocks.sum(-1, dtype=torch.int32), order.int()

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row = row % batch
        return (first[row, query] <= key) & (key <= last[row, query])

    return BlockMask.from_kv_blocks(
        *counts_and_indices(touched & ~full),
        *counts_and_indices(full),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=visible,
        seq_lengths=(queries, keys),
    )
