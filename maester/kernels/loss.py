"""The head and the cross-entropy as one operation, which never holds the full logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.settings import IGNORED, LossSettings
from maester.hardware.abilities import abilities_of
from maester.hardware.compilers import has_triton
from maester.kernels import liger
from maester.kernels.matmul import add_matmul, matmul, upcast


class _ChunkResult(NamedTuple):
    losses: Tensor
    """These are the tokens' losses."""
    gradient: Tensor
    """This is the logits' gradient, (tokens, vocab), once its rows are multiplied by any scales."""
    scales: Tensor | None = None


_ChunkLoss = Callable[[Tensor, Tensor], _ChunkResult]
"""This takes a chunk's logits and labels."""


@dataclass(frozen=True)
class VocabularyPart:
    """Says that this rank's lm_head has only the rows from `start` on, out of `total`."""

    start: int
    total: int
    gather: Callable[[Tensor], Tensor]
    """This concatenates all the parts' tensors along dimension 0."""


class Tally(NamedTuple):
    """Adds up tokens' losses by their groups."""

    groups: Tensor
    """This has each token's group, in the shape of the labels."""
    add: Callable[[Tensor, Tensor], None]
    """This takes some tokens' losses, times the factor, and their groups."""


class Teacher(NamedTuple):
    """Holds what a teacher's logits are made of, and their share of the distillation loss."""

    hidden: Tensor
    weight: Tensor
    softcap: float
    share: float
    temperature: float


def capped(logits: Tensor, softcap: float) -> Tensor:
    return (logits / softcap).tanh() * softcap if softcap else logits


class LinearCrossEntropy:
    """Computes `factor` times the summed losses of the tokens that have a label.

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
        self.settings = settings
        self.part = part
        self._softcap = softcap
        self._is_plain = plain
        self._is_compiled = is_compiled
        self._with_liger = with_liger and not (part or plain or softcap)
        self._distilled = _distilled if plain else compiled(_distilled)
        self._in_place = compiled(_loss_and_gradient_in_place)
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
        """Returns the loss of `hidden`, (..., dim), under the lm_head's `weight`, (vocab, dim).

        `labels` are (...). `factor` is a float32 scalar. It is applied before gradients are
        rounded, so float16's loss scale belongs in it. If the host knows that there are at most
        `most_labels`, the other tokens get no logits.
        """
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        chosen: Tensor | slice = slice(None)
        smoothing, z_weight = self.settings.label_smoothing, self.settings.z_loss_weight
        softcap = self._softcap

        def total(losses: Tensor) -> Tensor:
            if tally:
                tally.add(losses.detach(), tally.groups.flatten()[chosen])
            return losses.sum()

        if self.settings.enable_cut_cross_entropy:
            size = self.settings.loss_chunk_tokens or chunk_tokens(
                len(weight), weight.is_cpu, self._is_compiled, bool(teacher)
            )
            is_static = most_labels is None or not abilities_of(hidden.device).tuned_kernels
            most = len(labels) if is_static else max(1, most_labels or 0)
            kept = -(-most // size) * size  # Only whole chunks are kept, so that they compile once.
            if kept < len(labels):
                chosen = (labels == IGNORED).byte().argsort(stable=True)[:kept]
                hidden, labels = hidden.index_select(0, chosen), labels[chosen]
        elif self.part or teacher:
            size = len(hidden)
        else:
            logits = matmul(hidden, weight.to(hidden.dtype).T)
            losses = self._unchunked_loss(logits, labels, smoothing, z_weight, softcap)
            return total(losses * factor)

        per_chunk: _ChunkLoss = partial(self._cross_entropy, hidden.dtype, factor)
        if teacher:
            teacher_hidden = teacher.hidden.flatten(0, -2)[chosen]
            # A chunk then gets its tokens' indices, by which it finds the teacher's states too.
            indices = torch.arange(len(labels), device=labels.device)
            per_chunk = self._distillation(teacher, teacher_hidden, labels, factor)
            labels = indices

        if not torch.is_grad_enabled():
            weight = upcast(weight.to(hidden.dtype))
            chunks = zip(hidden.split(size), labels.split(size), strict=True)
            return total(torch.cat([per_chunk(upcast(x) @ weight.T, y).losses for x, y in chunks]))
        return _Chunked.apply(hidden, weight, labels, size, per_chunk, total, self._is_plain)

    def _cross_entropy(
        self, precision: torch.dtype, factor: Tensor, logits: Tensor, labels: Tensor
    ) -> _ChunkResult:
        """Computes a chunk's loss and gradient with the fastest kernel that applies."""
        smoothing, z_weight = self.settings.label_smoothing, self.settings.z_loss_weight
        # Two kernels round the gradient before the factor, which float16 has too little range for.
        has_range = precision != torch.float16
        if self._with_liger and has_range:
            return _ChunkResult(
                *liger.loss_and_gradient(logits, labels, factor, smoothing, z_weight)
            )
        # Smoothing and a split vocabulary need a row's sum before they can write its gradient.
        is_one_pass = self._is_compiled and has_range and not (smoothing or self.part)
        if is_one_pass and has_triton(logits.device):
            losses, scales = _in_one_pass_(
                logits, labels.contiguous(), factor, z_weight, self._softcap
            )
            return _ChunkResult(losses, logits, scales)
        arguments = labels, factor, smoothing, z_weight, self._softcap, self.part
        if self._is_compiled and not logits.is_cpu:
            return _ChunkResult(self._in_place(logits, *arguments), logits)
        return _ChunkResult(*self._loss_and_gradient(logits, *arguments))

    def _distillation(
        self, teacher: Teacher, teacher_hidden: Tensor, labels: Tensor, factor: Tensor
    ) -> _ChunkLoss:
        """Returns a chunk's loss under a teacher. It takes tokens' indices in place of labels."""
        teacher_head = upcast(teacher.weight)
        terms = self.settings.label_smoothing, self.settings.z_loss_weight, self._softcap
        teacher_terms = teacher.softcap, teacher.share, teacher.temperature

        def per_chunk(logits: Tensor, indices: Tensor) -> _ChunkResult:
            teacher_logits = upcast(teacher_hidden[indices]) @ teacher_head.T
            arguments = labels[indices], factor, terms, teacher_terms, self.part
            return _ChunkResult(*self._distilled(logits, teacher_logits, *arguments))

        return per_chunk


def chunk_tokens(vocab: int, on_cpu: bool, is_compiled: bool, has_teacher: bool = False) -> int:
    """Returns how many tokens get their logits at once by default, as a multiple of 512.

    Each chunk costs a pass over the lm_head's gradient, so chunks should not be small.
    """
    if on_cpu:
        logits = 2**25
    elif is_compiled:
        logits = 2**30
    else:
        logits = 2**29
    if has_teacher:
        logits //= 4
    return max(512, logits // vocab // 512 * 512)


class _Chunked(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, while its logits exist.

    That takes three matmuls, where recomputing the logits in backward would take four.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        size: int,
        per_chunk: _ChunkLoss,
        total: Callable[[Tensor], Tensor],
        plain: bool,
    ) -> Tensor:
        precision, weight_dtype = hidden.dtype, weight.dtype
        hidden, weight = upcast(hidden), upcast(weight.to(precision))
        losses = []
        grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        for start in range(0, len(hidden), size):
            x, grad_x = hidden[start : start + size], grad_hidden[start : start + size]
            chunk_loss, grad_logits, scales = per_chunk(x @ weight.T, labels[start : start + size])
            losses.append(chunk_loss)
            if scales is None:
                torch.mm(grad_logits, weight, out=grad_x)
            else:  # They go to the matmuls' other factors, which are far smaller than the logits.
                torch.mul(add_matmul(None, grad_logits, weight), scales[:, None], out=grad_x)
                x = torch.mul(x, scales[:, None], out=torch.empty_like(x))
            if ctx.needs_input_grad[1] and len(hidden) <= size and weight_dtype == hidden.dtype:
                grad_weight = grad_logits.T @ x
            elif ctx.needs_input_grad[1]:
                # Summed in float32, so that the number of chunks does not show in the result.
                grad_weight = add_matmul(grad_weight, grad_logits.T, x, plain)
            del grad_logits
        grad_weight = None if grad_weight is None else grad_weight.to(weight_dtype)
        ctx.save_for_backward(grad_hidden.to(precision), grad_weight)
        return total(torch.cat(losses) if len(losses) > 1 else losses[0])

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
    """Returns each token's loss from its logits, (tokens, vocab), and the logits' gradient."""
    in_float32 = capped(logits.float(), softcap)
    width = logits.size(1)
    start, vocab = (part.start, part.total) if part else (0, width)
    token_factor = torch.where(labels == IGNORED, 0.0, factor)[:, None]
    columns = labels[:, None] - start
    nearest = columns.clamp(0, width - 1)

    # `target` is the mean of the logits under the smoothed label.
    target = torch.where(columns == nearest, in_float32.gather(1, nearest), 0.0) * (1 - smoothing)
    if smoothing:
        target = target + in_float32.sum(1, keepdim=True) * (smoothing / vocab)
    highest = in_float32.amax(1, keepdim=True)
    unnormalized = (in_float32 - highest).exp_()
    log_total = highest + unnormalized.sum(1, keepdim=True).log()
    if part:
        parts = part.gather(torch.stack([log_total, target])[None])
        log_total, target = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)

    loss = log_total - target
    gradient = unnormalized.mul_((highest - log_total).exp())
    if z_weight:
        loss = loss + z_weight * log_total.square()
        gradient *= 1 + 2 * z_weight * log_total
    if smoothing:
        gradient -= smoothing / vocab
    is_label = torch.arange(width, device=labels.device) == columns
    gradient.add_(is_label, alpha=smoothing - 1)
    if softcap:
        gradient *= 1 - (in_float32 / softcap).square()
    # Every part of the vocabulary has the whole loss, and only the first reports it.
    reported = (loss * token_factor).flatten() * int(start == 0)
    return reported, gradient.mul_(token_factor).to(logits.dtype)


def _distilled(
    logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    factor: Tensor,
    terms: tuple[float, float, float],
    teacher_terms: tuple[float, float, float],
    part: VocabularyPart | None,
) -> tuple[Tensor, Tensor]:
    """Returns each token's cross-entropy mixed with KL(teacher || student), and the gradient.

    Each part of the vocabulary reports its own terms of the divergence.
    """
    smoothing, z_weight, softcap = terms
    teacher_softcap, share, temperature = teacher_terms
    ours = capped(logits.float(), softcap)
    theirs = capped(teacher_logits.float(), teacher_softcap)
    scaled = [ours / temperature, theirs / temperature]
    del theirs  # Uncompiled, it would hold another chunk of float32 logits.
    log_totals = torch.stack([each.logsumexp(1, keepdim=True) for each in scaled])
    if part:
        log_totals = part.gather(log_totals[None]).logsumexp(0)
    student_log_probs = scaled[0] - log_totals[0]
    teacher_log_probs = scaled[1] - log_totals[1]
    teacher_probs = teacher_log_probs.exp()
    weight = torch.where(labels == IGNORED, 0.0, factor * share * temperature)
    loss = (teacher_probs * (teacher_log_probs - student_log_probs)).sum(1) * weight * temperature
    gradient = student_log_probs.exp_().sub_(teacher_probs).mul_(weight[:, None])
    if softcap:
        gradient *= 1 - (ours / softcap).square()
    if share < 1:
        label_loss, label_gradient = _loss_and_gradient(
            logits.float(), labels, factor * (1 - share), smoothing, z_weight, softcap, part
        )
        loss = loss + label_loss
        gradient.add_(label_gradient)
    return loss, gradient.to(logits.dtype)


@torch.library.custom_op("maester::cross_entropy_", mutates_args=("logits",))
def _in_one_pass_(
    logits: Tensor, labels: Tensor, factor: Tensor, z_weight: float, softcap: float
) -> tuple[Tensor, Tensor]:
    from maester.kernels.triton_kernels.cross_entropy import loss_and_gradient_

    return loss_and_gradient_(logits, labels, factor, z_weight, softcap)


def _loss_and_gradient_in_place(logits: Tensor, *arguments: Any) -> Tensor:
    """Writes the gradient over the logits. Compiled, it then needs no memory of its own."""
    loss, gradient = _loss_and_gradient(logits, *arguments)
    logits.copy_(gradient)
    return loss


def _unchunked_loss(
    logits: Tensor, labels: Tensor, smoothing: float, z_weight: float, softcap: float
) -> Tensor:
    in_float32 = capped(logits.float(), softcap)
    loss = F.cross_entropy(in_float32, labels, reduction="none", label_smoothing=smoothing)
    if z_weight:
        loss = loss + z_weight * in_float32.logsumexp(1).square() * (labels != IGNORED)
    return loss
