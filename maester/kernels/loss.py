"""The head and the cross-entropy as one operation, which never holds the full logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.settings import IGNORED, LossSettings
from maester.hardware.abilities import abilities_of
from maester.kernels import liger
from maester.kernels.matmul import add_matmul, matmul, upcast


@dataclass(frozen=True)
class VocabularyPart:
    """Says that the head's weight has only the rows from `start` on, of `total`."""

    start: int
    total: int
    gather: Callable[[Tensor], Tensor]
    """Joins a tensor of each part's along dimension 0."""


class Tally(NamedTuple):
    """Adds up tokens' losses by their groups."""

    groups: Tensor
    """Shaped as the labels."""
    add: Callable[[Tensor, Tensor], None]
    """Takes some tokens' losses, times the factor, and their groups."""


class Teacher(NamedTuple):
    """What its logits are made of, and what they count for."""

    hidden: Tensor
    weight: Tensor
    softcap: float
    share: float
    temperature: float


def capped(logits: Tensor, softcap: float) -> Tensor:
    return (logits / softcap).tanh() * softcap if softcap else logits


class LinearCrossEntropy:
    """`factor` times the sum of the losses of the tokens that have a label.

    With a `part`, each part gets its share of the gradients, and the first alone reports the loss.
    The `plain` form has only torch's elementary kernels.
    """

    def __init__(
        self,
        settings: LossSettings,
        compiled: Callable[[Any], Any] = lambda function: function,
        part: VocabularyPart | None = None,
        with_liger: bool = False,
        plain: bool = False,
        is_compiled: bool = False,
        softcap: float = 0.0,
    ):
        self._softcap, self._distilled = softcap, _distilled if plain else compiled(_distilled)
        self.settings, self.part, self._is_plain = settings, part, plain
        self._is_compiled, self._in_place = is_compiled, compiled(_loss_and_gradient_in_place)
        self._with_liger = with_liger and not (part or plain or softcap)
        self._loss_and_gradient = _loss_and_gradient if plain else compiled(_loss_and_gradient)
        self._unchunked_loss = _unchunked_loss if plain else compiled(_unchunked_loss)

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        factor: Tensor,
        most_labels: int | None = None,
        tally: Tally | None = None,
        teacher: Teacher | None = None,
    ) -> Tensor:
        """hidden: (..., dim). weight: (vocab, dim). labels: (...). factor: a float32 scalar.

        The factor is applied before gradients are rounded, so float16's loss scale belongs in it.
        If the host knows that there are at most `most_labels`, the other tokens get no logits.
        """
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        chosen: Tensor | slice = slice(None)
        terms = self.settings.label_smoothing, self.settings.z_loss_weight, self._softcap

        def total(losses: Tensor) -> Tensor:
            if tally:
                tally.add(losses.detach(), tally.groups.flatten()[chosen])
            return losses.sum()

        if self.settings.enable_cut_cross_entropy:
            usual = chunk_tokens(len(weight), weight.is_cpu, self._is_compiled, bool(teacher))
            size = self.settings.loss_chunk_tokens or usual
            is_static = most_labels is None or not abilities_of(hidden.device).tuned_kernels
            most = len(labels) if is_static else max(1, most_labels or 0)
            kept = -(-most // size) * size  # Whole chunks, so that they compile once.
            if kept < len(labels):
                chosen = order = (labels == IGNORED).byte().argsort(stable=True)[:kept]
                hidden, labels = hidden.index_select(0, order), labels[order]
        elif self.part or teacher:
            size = len(hidden)
        else:
            logits = matmul(hidden, weight.to(hidden.dtype).T)
            return total(self._unchunked_loss(logits, labels, *terms) * factor)

        if teacher:  # A chunk then gets its tokens' places, and finds their labels itself.
            taught, targets = teacher.hidden.flatten(0, -2)[chosen], labels
            labels = torch.arange(len(labels), device=labels.device)
            teachers_head = upcast(teacher.weight)

        def per_chunk(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            if teacher:
                theirs, how = upcast(taught[labels]) @ teachers_head.T, teacher[2:]
                return self._distilled(
                    logits, theirs, targets[labels], factor, terms, how, self.part
                )
            # Liger rounds the gradient before the factor, which float16 has too little range for.
            if self._with_liger and hidden.dtype != torch.float16:
                return liger.loss_and_gradient(logits, labels, factor, *terms[:2])
            if self._is_compiled and not logits.is_cpu:
                return self._in_place(logits, labels, factor, *terms, self.part), logits
            return self._loss_and_gradient(logits, labels, factor, *terms, self.part)

        if not torch.is_grad_enabled():
            weight = upcast(weight.to(hidden.dtype))
            chunks = zip(hidden.split(size), labels.split(size), strict=True)
            return total(torch.cat([per_chunk(upcast(x) @ weight.T, y)[0] for x, y in chunks]))
        return _Chunked.apply(hidden, weight, labels, size, per_chunk, total, self._is_plain)


def chunk_tokens(vocab: int, on_cpu: bool, is_compiled: bool, has_teacher: bool = False) -> int:
    """Each chunk costs a pass over the head's gradient, so chunks should not be small."""
    logits = 2**25 if on_cpu else 2**30 if is_compiled else 2**29
    return max(512, logits // (1 + 3 * has_teacher) // vocab // 512 * 512)


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist: three matmuls, where recomputing
    them in backward would take four."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        size: int,
        per_chunk: Any,
        total: Any,
        plain: bool,
    ) -> Tensor:
        precision, stored = hidden.dtype, weight.dtype
        hidden, weight = upcast(hidden), upcast(weight.to(precision))
        losses, grad_hidden, grad_weight = [], torch.empty_like(hidden), None
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            chunk_loss, grad_logits = per_chunk(hidden[chunk] @ weight.T, labels[chunk])
            losses.append(chunk_loss)
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if ctx.needs_input_grad[1] and len(hidden) <= size and stored == hidden.dtype:
                grad_weight = grad_logits.T @ hidden
            elif ctx.needs_input_grad[1]:
                # Summed in float32, so that the number of chunks does not show in the result.
                grad_weight = add_matmul(grad_weight, grad_logits.T, hidden[chunk], plain)
            del grad_logits
        grad_weight = None if grad_weight is None else grad_weight.to(stored)
        ctx.save_for_backward(grad_hidden.to(precision), grad_weight)
        return total(torch.cat(losses) if losses[1:] else losses[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each.mul_(grad) for each in ctx.saved_tensors)
        return *scaled, None, None, None, None, None


def _loss_and_gradient(
    logits: Tensor,
    labels: Tensor,
    factor: Tensor,
    smoothing: float,
    z_weight: float,
    softcap: float,
    part: VocabularyPart | None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss from (tokens, vocab) logits, and the gradient with respect to them."""
    wide, width = capped(logits.float(), softcap), logits.size(1)
    start, vocab = (part.start, part.total) if part else (0, width)
    share = torch.where(labels == IGNORED, 0.0, factor)[:, None]
    columns = labels[:, None] - start
    nearest = columns.clamp(0, width - 1)

    # `target` is the mean of the logits under the smoothed label.
    target = torch.where(columns == nearest, wide.gather(1, nearest), 0.0) * (1 - smoothing)
    if smoothing:
        target = target + wide.sum(1, keepdim=True) * (smoothing / vocab)
    highest = wide.amax(1, keepdim=True)
    unnormalized = (wide - highest).exp_()
    log_total = highest + unnormalized.sum(1, keepdim=True).log()
    if part:
        parts = part.gather(torch.stack([log_total, target])[None])
        log_total, target = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)

    loss, gradient = log_total - target, unnormalized.mul_((highest - log_total).exp())
    if z_weight:
        loss = loss + z_weight * log_total.square()
        gradient *= 1 + 2 * z_weight * log_total
    if smoothing:
        gradient -= smoothing / vocab
    is_label = torch.arange(width, device=labels.device) == columns
    gradient.add_(is_label, alpha=smoothing - 1)
    if softcap:
        gradient *= 1 - (wide / softcap).square()
    return (loss * share).flatten() * int(start == 0), gradient.mul_(share).to(logits.dtype)


def _distilled(
    logits: Tensor,
    teachers: Tensor,
    labels: Tensor,
    factor: Tensor,
    terms: tuple[float, float, float],
    how: tuple[float, float, float],
    part: VocabularyPart | None,
) -> tuple[Tensor, Tensor]:
    """The same, mixed with KL(teacher || student). Each part reports its own terms of that sum."""
    (teachers_cap, share, temperature), softcap = how, terms[2]
    ours = capped(logits.float(), softcap)
    logs = [x / temperature for x in (ours, capped(teachers.float(), teachers_cap))]
    totals = torch.stack([each.logsumexp(1, keepdim=True) for each in logs])
    totals = part.gather(totals[None]).logsumexp(0) if part else totals
    student, teacher = logs[0] - totals[0], logs[1] - totals[1]
    wanted = teacher.exp()
    weight = torch.where(labels == IGNORED, 0.0, factor * share * temperature)
    loss = (wanted * (teacher - student)).sum(1) * weight * temperature
    gradient = student.exp_().sub_(wanted).mul_(weight[:, None])
    if softcap:
        gradient *= 1 - (ours / softcap).square()
    if share < 1:
        plain = _loss_and_gradient(logits.float(), labels, factor * (1 - share), *terms, part)
        loss, gradient = loss + plain[0], gradient.add_(plain[1])
    return loss, gradient.to(logits.dtype)


def _loss_and_gradient_in_place(logits: Tensor, *arguments: Any) -> Tensor:
    """Compiled, it writes the gradient over the logits, and needs no memory for it."""
    loss, gradient = _loss_and_gradient(logits, *arguments)
    logits.copy_(gradient)
    return loss


def _unchunked_loss(
    logits: Tensor, labels: Tensor, smoothing: float, z_weight: float, softcap: float
) -> Tensor:
    wide = capped(logits.float(), softcap)
    loss = F.cross_entropy(wide, labels, reduction="none", label_smoothing=smoothing)
    if z_weight:
        loss = loss + z_weight * wide.logsumexp(1).square() * (labels != IGNORED)
    return loss
