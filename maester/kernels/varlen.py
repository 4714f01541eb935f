"""Flash attention over packed documents, each of which is a sequence of its own to the kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from maester import torch_compat
from maester.hardware.device import to_device
from maester.kernels.sinks import after_sinks

DOCUMENTS_AT_ONCE = 256
"""One launch takes at most this many documents. The kernel's backward needs 128 tokens' worth of
float32 memory for each, however short it is."""


@dataclass(frozen=True)
class Documents:
    """This is the mask for flash attention over packed documents."""

    bounds: Tensor
    """This has each document's start among all the microbatch's tokens, and then their number. That
    is repeated up to a fixed length, so that the compiler sees one shape."""
    on_host: Tensor
    """This is the host's copy of `bounds`, from which it sizes the launches."""
    window: int

    @classmethod
    def of(cls, is_start: NDArray[Any], window: int, device: torch.device) -> "Documents":
        """Makes the mask from booleans of (batch, length). Each sequence also starts a document."""
        begins = torch.tensor(is_start)
        begins[:, 0] = True
        starts = begins.flatten().nonzero()[:, 0]
        tokens = begins.numel()
        bounds = torch.full((tokens + 1,), tokens, dtype=torch.int32)
        bounds[: len(starts)] = starts
        return cls(to_device(bounds, device), bounds, window)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Documents, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Attends within each document, and returns the shape of q, (batch, length, heads, dim).

    k and v are (batch, length, kv_heads, dim).
    """
    flat = [each.flatten(0, 1) for each in (q, k, v)]
    options = mask.bounds, mask.on_host, mask.window, scale
    if sinks is None:
        return _forward(*flat, *options)[0].view(q.shape)
    return _WithSinks.apply(*flat, sinks, *options).view(q.shape)


class _WithSinks(torch.autograd.Function):
    """Adds sinks to flash attention, whose backward pass needs no change for them.

    That pass makes each weight anew from its softmax's log-sum, and otherwise needs only the
    result. So it is right if both of those include the sink.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        bounds: Tensor,
        on_host: Tensor,
        window: int,
        scale: float,
    ) -> Tensor:
        result, log_sums = _forward(q, k, v, bounds, on_host, window, scale)
        result = after_sinks(result, log_sums.T, sinks).contiguous()
        log_sums = torch.logaddexp(log_sums, sinks.float()[:, None])
        ctx.save_for_backward(q, k, v, result, log_sums, sinks, bounds, on_host)
        ctx.window, ctx.scale = window, scale
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, result, log_sums, sinks, bounds, on_host = ctx.saved_tensors
        tensors = [grad.contiguous(), q, k, v, result]
        of_qkv = _backward(tensors, log_sums, bounds, on_host, ctx.window, ctx.scale)
        weights = (sinks.float() - log_sums.T).exp()
        of_sinks = -(weights * (grad.float() * result).sum(-1)).sum(0)
        return *of_qkv, of_sinks.to(sinks.dtype), None, None, None, None


def _launches(bounds: Tensor, on_host: Tensor) -> Iterator[tuple[slice, Tensor, int]]:
    """Yields each launch's tokens, its documents' bounds within them, and its longest document."""
    documents = int(torch.searchsorted(on_host, on_host[-1]))
    host_bounds = on_host[: documents + 1].tolist()
    for first in range(0, documents, DOCUMENTS_AT_ONCE):
        own = host_bounds[first : first + DOCUMENTS_AT_ONCE + 1]
        within = bounds[first : first + len(own)]
        if first:
            within = within - own[0]
        longest = max(end - start for start, end in pairwise(own))
        yield slice(own[0], own[-1]), within, longest


def _joined(parts: tuple[Tensor, ...], dim: int = 0) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)


@torch.library.custom_op("maester::varlen_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, on_host: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the result, (tokens, heads, dim), and each softmax's log-sum, (heads, tokens)."""
    per_launch = [
        torch_compat.flash_forward(q[part], k[part], v[part], within, longest, window, scale)
        for part, within, longest in _launches(bounds, on_host)
    ]
    results, log_sums = zip(*per_launch, strict=True)
    return _joined(results), _joined(log_sums, 1)


@torch.library.custom_op("maester::varlen_attention_backward", mutates_args=())
def _backward(
    tensors: list[Tensor],
    log_sums: Tensor,
    bounds: Tensor,
    on_host: Tensor,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`tensors` are the result's gradient, q, k, v and the result."""
    per_launch = [
        torch_compat.flash_backward(
            [each[part] for each in tensors],
            log_sums[:, part].contiguous(),
            within,
            longest,
            window,
            scale,
        )
        for part, within, longest in _launches(bounds, on_host)
    ]
    grad_q, grad_k, grad_v = map(_joined, zip(*per_launch, strict=True))
    return grad_q, grad_k, grad_v


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.size(1), len(q), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    q, k, v, bounds, on_host, result, log_sums = ctx.saved_tensors
    tensors = [grad.contiguous(), q, k, v, result]
    grad_q, grad_k, grad_v = _backward(tensors, log_sums, bounds, on_host, ctx.window, ctx.scale)
    return grad_q, grad_k, grad_v, None, None, None, None


_backward.register_fake(lambda tensors, *_: tuple(x.new_empty(x.shape) for x in tensors[1:4]))
_forward.register_autograd(_differentiate, setup_context=_save)
