"""The labels' log-probabilities, without the full logits and without any for other tokens.

A loss such as DPO's weighs a token by what it finds in the whole sequence. So the gradient cannot
be taken while a chunk's logits exist, as in `loss.py`, and the backward pass computes them again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maester.config.settings import IGNORED
from maester.hardware.abilities import abilities_of
from maester.kernels.loss import capped
from maester.kernels.matmul import add_matmul, upcast

_ROW_MULTIPLE = 64
"""A multiple of this many tokens get logits, which suits the matmuls' tiles."""


class LabelTerms(NamedTuple):
    """Holds two float32 numbers for each token. Without a label, both are 0."""

    logit: Tensor
    """This is the label's logit, or 0 if another part of the vocabulary has the label."""
    log_total: Tensor
    """This is the log-sum-exp of the token's logits."""

    @property
    def log_probs(self) -> Tensor:
        return self.logit - self.log_total


class LabelLogits:
    """Computes `LabelTerms` from hidden states and an lm_head, `chunk_tokens` at a time.

    Without `compiled` it has only torch's elementary kernels.
    """

    def __init__(
        self,
        chunk_tokens: int,
        softcap: float = 0.0,
        compiled: Callable[[Any], Any] | None = None,
        overwrites_logits: bool = False,
    ):
        self.chunk_tokens = chunk_tokens
        self.softcap = softcap
        self.is_plain = compiled is None
        gradient = _gradient_in_place if overwrites_logits else _gradient
        self.terms = compiled(_terms) if compiled else _terms
        self.gradient = compiled(gradient) if compiled else gradient

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        most_labels: int | None = None,
        first_id: int = 0,
    ) -> LabelTerms:
        """Returns the terms in the shape of `labels`, (...), given `hidden`, (..., dim).

        `weight` has the lm_head's rows from `first_id` on. If the host knows that there are at most
        `most_labels`, the other tokens get no logits.
        """
        rows, columns = hidden.flatten(0, -2), labels.flatten() - first_id
        is_ignored = labels.flatten() == IGNORED
        kept = len(rows)
        if most_labels is not None and abilities_of(hidden.device).tuned_kernels:
            kept = -(-max(1, most_labels) // _ROW_MULTIPLE) * _ROW_MULTIPLE
        if kept < len(rows):
            chosen = is_ignored.byte().argsort(stable=True)[:kept]
            found = _Recomputed.apply(rows.index_select(0, chosen), weight, columns[chosen], self)
            terms = found.new_zeros(2, len(rows)).index_copy(1, chosen, found)
        else:
            terms = _Recomputed.apply(rows, weight, columns, self)
        return LabelTerms(*torch.where(is_ignored, 0, terms).view(2, *labels.shape))


class _Recomputed(torch.autograd.Function):
    """Returns the terms as (2, tokens), and keeps no logits for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, columns: Tensor, kernels: LabelLogits
    ) -> Tensor:
        head, size = upcast(weight.to(hidden.dtype)), kernels.chunk_tokens
        chunks = zip(upcast(hidden).split(size), columns.split(size), strict=True)
        found = [kernels.terms(x @ head.T, y.clone(), kernels.softcap) for x, y in chunks]
        terms = torch.cat(found, dim=1)
        ctx.kernels = kernels
        ctx.save_for_backward(hidden, weight, columns, terms)
        return terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, columns, terms = ctx.saved_tensors
        kernels, precision = ctx.kernels, hidden.dtype
        hidden, head = upcast(hidden.detach()), upcast(weight.detach().to(precision))
        grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        is_one_matmul = len(hidden) <= kernels.chunk_tokens and weight.dtype == hidden.dtype
        for start in range(0, len(hidden), kernels.chunk_tokens):
            chunk = slice(start, start + kernels.chunk_tokens)
            # Compiled code would be specialized on the offsets of views.
            by_token = [x[chunk].clone() for x in (columns, terms[1].detach(), *grad)]
            grad_logits = kernels.gradient(hidden[chunk] @ head.T, *by_token, kernels.softcap)
            torch.mm(grad_logits, head, out=grad_hidden[chunk])
            if ctx.needs_input_grad[1] and is_one_matmul:
                grad_weight = grad_logits.T @ hidden
            elif ctx.needs_input_grad[1]:
                # Summed in float32, so that the number of chunks does not show in the result.
                grad_weight = add_matmul(
                    grad_weight, grad_logits.T, hidden[chunk], kernels.is_plain
                )
            del grad_logits
        grad_weight = None if grad_weight is None else grad_weight.to(weight.dtype)
        return grad_hidden.to(precision), grad_weight, None, None


def _terms(logits: Tensor, columns: Tensor, softcap: float) -> Tensor:
    """Returns the terms, (2, tokens), of the logits, (tokens, vocab), and the labels' columns."""
    in_float32 = capped(logits.float(), softcap)
    nearest = columns.clamp(0, logits.size(1) - 1)
    logit = torch.where(columns == nearest, in_float32.gather(1, nearest[:, None])[:, 0], 0.0)
    return torch.stack([logit, in_float32.logsumexp(1)])


def _gradient(
    logits: Tensor,
    columns: Tensor,
    log_total: Tensor,
    grad_logit: Tensor,
    grad_log_total: Tensor,
    softcap: float,
) -> Tensor:
    """Returns the gradient of the logits, given that of each token's two terms."""
    in_float32 = capped(logits.float(), softcap)
    gradient = (in_float32 - log_total[:, None]).exp_().mul_(grad_log_total[:, None])
    is_label = torch.arange(logits.size(1), device=logits.device) == columns[:, None]
    gradient.addcmul_(is_label, grad_logit[:, None])
    if softcap:
        gradient *= 1 - (in_float32 / softcap).square()
    return gradient.to(logits.dtype)


def _gradient_in_place(logits: Tensor, *arguments: Any) -> Tensor:
    """Writes the gradient over the logits. Compiled, it then needs no memory of its own."""
    return logits.copy_(_gradient(logits, *arguments))
