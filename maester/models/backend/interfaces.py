"""Maester's attention and grouped matmuls, as functions that transformers' modules can call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.kernels.attention import Mask
from maester.kernels.grouped import permute
from maester.models.backend.modules import Module, logits_of, use_implementations
from maester.models.layers.moe import sorted_by_expert

OURS = "maester"
"""The functions are registered under this name."""
_RECORDING = "maester_recording"
_WITHOUT_EFFECT = {
    *("sliding_window", "position_ids", "cache_position", "position_embeddings"),
    *("use_cache", "output_attentions", "output_router_logits", "output_hidden_states"),
    *("return_dict", "is_causal", "deterministic"),
}
"""transformers' plain attention ignores these arguments too. The mask has the window."""

_mask_maker: ContextVar[Callable[[int], Any]] = ContextVar("mask_maker")


class AttentionCall(NamedTuple):
    """Describes how a module of the tiny copy has called the attention interface."""

    head_dim: int
    """This is the width of a query or of a value, whichever is wider."""
    shares_heads: bool
    scale: float
    is_windowed: bool
    extras: frozenset[str]
    """These arguments, such as a cap or sinks, would be lost on a fused kernel."""


class _Window(NamedTuple):
    size: int


@cache
def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    AttentionInterface.register(OURS, _attention)
    AttentionInterface.register(_RECORDING, _record)
    AttentionMaskInterface.register(OURS, _mask)
    AttentionMaskInterface.register(_RECORDING, _mask)
    ExpertsInterface.register(OURS, _experts)


@contextmanager
def making_masks(make: Callable[[int], Any]) -> Iterator[None]:
    """Lets `make` answer when a module asks for a mask. It gets the window, or 0 for none."""
    token = _mask_maker.set(make)
    try:
        yield
    finally:
        _mask_maker.reset(token)


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Any:
    if use_vmap:
        raise NotImplementedError("The model lays a mask of its own over the causal one.")
    return _mask_maker.get()(local_size or 0)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Mask, **arguments: Any
) -> tuple[Tensor, None]:
    """Takes tensors of (batch, heads, length, dim), and returns (batch, length, heads, dim)."""
    layer = module.dot_product_layer
    factor = _scale(q, arguments) / layer.scale
    q = q if factor == 1 else q * factor
    width = v.size(-1)
    q, k, v = (_widened(x.transpose(1, 2), layer.head_dim) for x in (q, k, v))
    return layer(q, k, v, attention_mask)[..., :width], None


def _scale(q: Tensor, arguments: dict[str, Any]) -> float:
    scale = arguments.get("scaling")
    return q.size(-1) ** -0.5 if scale is None else scale


def _widened(x: Tensor, width: int) -> Tensor:
    """Pads the heads with zeros, as the kernels take values only if they are as wide as keys."""
    return x if x.size(-1) == width else F.pad(x, (0, width - x.size(-1)))


def record_attention(module: Module, ids: Tensor) -> dict[str, AttentionCall]:
    """Runs a pass, and returns how each module has called the attention interface, by its name.

    If the model makes masks or attends in a way of its own, the result may be empty.
    """
    register()
    use_implementations(module, _RECORDING)
    try:
        with torch.no_grad(), making_masks(_Window):
            logits_of(module, ids)
        is_complete = True
    except Exception:
        is_complete = False
    use_implementations(module, "eager")
    calls = {name: vars(each).pop("recorded", None) for name, each in module.named_modules()}
    return {name: call for name, call in calls.items() if call and is_complete}


def _record(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: _Window, **arguments: Any
) -> tuple[Tensor, None]:
    given = {key for key, x in arguments.items() if isinstance(x, Tensor) or x}
    module.recorded = AttentionCall(
        head_dim=max(q.size(-1), v.size(-1)),
        shares_heads=k.size(1) < q.size(1),
        scale=_scale(q, arguments),
        is_windowed=attention_mask.size > 0,
        extras=frozenset(given - _WITHOUT_EFFECT - {"scaling"}),
    )
    return q.new_zeros(len(q), q.size(2), q.size(1), v.size(-1)), None


def stacks_of(module: Any) -> tuple[str, ...]:
    """Names a module's two stacks, if it computes through transformers' experts interface."""
    if not (hasattr(module, "is_transposed") and hasattr(module, "has_gate")):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Returns the weighted sum of each token's experts' results, (tokens, dim).

    The indices and the weights are (tokens, active experts).
    """
    order, inverse, counts = sorted_by_expert(top_k_index, module.num_experts)
    experts = top_k_index.flatten()[order]

    def multiply(name: str, rows: Tensor) -> Tensor:
        result = module.held[name].layer(rows, counts)
        return result + getattr(module, f"{name}_bias")[experts] if module.has_bias else result

    first, second = stacks_of(module)
    copies = hidden_states[:, None].expand(*top_k_index.shape, -1)
    x = multiply(first, permute(copies.flatten(0, 1), order, inverse))
    x = multiply(second, module._apply_gate(x) if module.has_gate else module.act_fn(x))
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, experts)
    results = permute(x, inverse, order).unflatten(0, top_k_index.shape)
    return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
