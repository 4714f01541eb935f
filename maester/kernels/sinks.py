"""Attention sinks: each head has one more logit in its softmax, for a key whose value is zero.

A kernel that knows nothing of sinks serves if it reports each softmax's log-sum. The keys then keep
the share sigmoid(log-sum - sink) of their weights, and the sink takes the rest.
"""

import torch
from torch import Tensor


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns the weights of the keys, (..., keys), and those of any sinks, (..., 1).

    `sinks` broadcast to (..., 1).
    """
    if sinks is None:
        return scores.softmax(-1), None
    column = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, column], -1).softmax(-1)
    return weights[..., :-1], weights[..., -1:]


def after_sinks(result: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Corrects a result, (..., heads, dim), whose softmaxes had these log-sums, (..., heads)."""
    return (result * (log_sums - sinks.float()).sigmoid()[..., None]).to(result.dtype)
