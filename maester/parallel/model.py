"""A parallel decoder as an objective sees it: from a microbatch to a rank's share of a loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from maester.config.settings import INPUT_FEATURES, StepSettings
from maester.errors import UserError
from maester.kernels.loss import LinearCrossEntropy, Tally, Teacher, capped, chunk_tokens
from maester.kernels.matmul import matmul
from maester.models.decoder import Decoder, Segment
from maester.models.layers.embedding import LMHeadFunction
from maester.parallel.compiling import compiled
from maester.parallel.layouts import ParallelDims
from maester.distributed.mesh import Mesh
from maester.parallel.pipeline.links import Links
from maester.parallel.tensor import Loss, gather_lm_head, split_loss


@dataclass(frozen=True)
class Microbatch:
    arrays: Mapping[str, Tensor]
    """The batch's, on the device: (sequences, this rank's tokens)."""
    factor: Tensor
    """What each token's loss is multiplied by: `loss_scale` over the global batch's labels."""
    loss_scale: Tensor | float = 1.0
    most_labels: int | None = None
    """An upper bound, if the host knows one."""
    document_starts: NDArray[Any] | None = None
    """Its rows of `Batch.document_starts`."""
    side_outputs: list[Any] = field(default_factory=list)
    """What the blocks returned beside their results, in its last forward pass."""
    tally: Tally | None = None
    """In a logged step, it sums the tokens' losses by their sources."""
    segment: Segment | None = None
    hidden: Tensor | None = None
    """In a pipeline, the stage that is to run and its input. All but the last return the next
    one's input in place of a loss."""

    def __getitem__(self, name: str) -> Tensor:
        return self.arrays[name]


class ParallelModel:
    """Each method is one forward pass. The ranks' results sum to the global batch's."""

    def __init__(self, decoder: Decoder, mesh: Mesh, settings: StepSettings):
        self.decoder, self.mesh, self._vocab = decoder, mesh, decoder.architecture.vocab_size
        self.links = Links(decoder, mesh, settings)
        make, by_vocabulary = (
            loss_maker(settings, decoder.architecture.logit_softcap),
            settings.enable_loss_parallel,
        )
        self._cross_entropy: Loss = (
            split_loss(make, self._vocab, mesh.tensor, by_vocabulary)
            if mesh.dims.tensor > 1
            else make()
        )

    def cross_entropy(
        self, microbatch: Microbatch, labels: Tensor | None = None, teacher: Teacher | None = None
    ) -> Tensor:
        """Of the microbatch's labels or of these, without ever holding the full logits. It is
        mixed with the divergence from a `teacher`."""
        most = microbatch.most_labels if labels is None else None
        labels = microbatch["labels"] if labels is None else labels
        loss = partial(
            self._cross_entropy, labels=labels, factor=microbatch.factor, teacher=teacher
        )
        return self._forward(microbatch, partial(loss, most_labels=most, tally=microbatch.tally))

    def token_loss(
        self, microbatch: Microbatch, function: Callable[[Tensor, Mapping[str, Tensor]], Tensor]
    ) -> Tensor:
        """`function` gets some tokens' float32 logits, (sequences, tokens, vocabulary), and their
        arrays. It returns each token's loss, which must not depend on the other tokens."""
        by_token = {x: y for x, y in microbatch.arrays.items() if x != INPUT_FEATURES}
        arrays = {name: self.decoder.own_tokens(x) for name, x in by_token.items()}
        softcap = self.decoder.architecture.logit_softcap

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            weight = gather_lm_head(weight.to(hidden.dtype), self._vocab, self.mesh.tensor)
            losses = function(capped(matmul(hidden, weight.T).float(), softcap), arrays)
            if losses.shape != hidden.shape[:-1]:  # A mean would differ from layout to layout.
                raise UserError(
                    f"token_loss needs each token's loss, of the shape {tuple(hidden.shape[:-1])}, "
                    f'and got {tuple(losses.shape)}. Use reduction="none".'
                )
            if tally := microbatch.tally:
                groups = self.decoder.own_tokens(tally.groups).flatten()
                tally.add(losses.detach().flatten() * microbatch.factor, groups)
            return losses.sum() * microbatch.factor

        return self._forward(microbatch, lm_head)

    def rehearse(self, microbatch: Microbatch) -> None:
        """In a pipeline, runs this rank's stages forward on noise, so that all ranks compile them
        at once and not one after another."""
        if self.mesh.dims.pipeline == 1:
            return
        for segment in self.decoder.segments.values():
            positions = microbatch["position_ids"]
            hidden = None if segment.is_first else self.links.random_hidden(positions)
            self.cross_entropy(replace(microbatch, segment=segment, hidden=hidden))

    def _forward(self, microbatch: Microbatch, lm_head: LMHeadFunction) -> Tensor:
        microbatch.side_outputs.clear()
        own = partial(self.decoder, segment=microbatch.segment, hidden=microbatch.hidden)
        result = (own if microbatch.segment else self.links.forward)(
            microbatch["input_ids"],
            microbatch["position_ids"],
            lm_head,
            noise=microbatch.arrays.get("noise"),
            on_side_output=microbatch.side_outputs.append,
            document_starts=microbatch.document_starts,
            features=microbatch.arrays.get(INPUT_FEATURES),
        )
        return torch.zeros_like(microbatch.factor) if result is None else result


def has_compiled_loss(settings: StepSettings) -> bool:
    is_fused = settings.compile and settings.compile_backend == "inductor"
    return is_fused and "loss" not in settings.plain_kernels


def loss_maker(settings: StepSettings, softcap: float = 0.0) -> Callable[..., LinearCrossEntropy]:
    """Takes the `part` of the vocabulary, if that is split."""
    compiler, plain = partial(compiled, settings=settings), "loss" in settings.plain_kernels
    return partial(
        LinearCrossEntropy,
        settings,
        compiler,
        with_liger=settings.enable_liger,
        plain=plain,
        is_compiled=has_compiled_loss(settings),
        softcap=softcap,
    )


def loss_chunk(
    step: StepSettings, dims: ParallelDims, vocab: int, on_cpu: bool, has_teacher: bool = False
) -> int:
    """The tokens whose logits the loss makes at once, for the whole model's `vocab`."""
    own = -(-vocab // dims.tensor) if step.enable_loss_parallel else vocab
    return step.loss_chunk_tokens or chunk_tokens(own, on_cpu, has_compiled_loss(step), has_teacher)
