"""A parallel decoder as an objective sees it: from a microbatch to a rank's share of a loss."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from maester.config.settings import INPUT_FEATURES, StepSettings
from maester.distributed.collectives import all_gather
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.errors import UserError
from maester.hardware.device import has_host_memory_only
from maester.kernels.loss import LinearCrossEntropy, Tally, Teacher, capped, chunk_tokens
from maester.kernels.matmul import matmul
from maester.models.decoder import Decoder, Segment
from maester.models.layers.embedding import LMHeadFunction
from maester.parallel.compiling import compiled
from maester.parallel.context import whole_sequences
from maester.parallel.pipeline.links import Links
from maester.parallel.tensor import Loss, gather_lm_head, split_loss
from maester.torch_compat import forget_forward_passes

LossFunction = Callable[[Tensor, Mapping[str, Tensor]], Tensor]
_MODEL_INPUTS = ("input_ids", "position_ids")
_ONE_PASS = (
    "In a pipeline, an objective makes one forward pass on the microbatch's own inputs, and this "
    "one makes another. Set pipeline_parallel_degree = 1."
)


class StageInput(NamedTuple):
    """Says which stage of a pipeline is to run, and what the stage before it has sent."""

    number: int
    hidden: Tensor | None
    """The trained model's hidden states, with those of a frozen model beside them."""
    arrays: Mapping[str, Tensor]
    """The earlier stages have run on these."""


@dataclass(frozen=True)
class Microbatch:
    """Holds the sequences of one forward pass, and how their losses are weighted."""

    arrays: Mapping[str, Tensor]
    """These are the batch's arrays on the device, each (sequences, this context rank's tokens)."""
    factor: Tensor
    """Each token's loss is multiplied by this: `loss_scale` over the global batch's labels."""
    loss_scale: Tensor | float = 1.0
    most_labels: int | None = None
    """The microbatch has at most this many labels, if the host knows that."""
    document_starts: NDArray[Any] | None = None
    """These are its rows of `Batch.document_starts`."""
    side_outputs: list[Any] = field(default_factory=list)
    """The blocks have returned these beside their results, in its last forward pass."""
    tally: Tally | None = None
    """In a logged step, this sums the tokens' losses by their sources."""
    stage: StageInput | None = None
    """A pipeline sets this while it trains."""

    def __getitem__(self, name: str) -> Tensor:
        return self.arrays[name]


class HeadInputs(NamedTuple):
    """A model's logits are the capped product of these hidden states and this lm_head."""

    hidden: Tensor
    weight: Tensor
    softcap: float


class ParallelModel:
    """Computes losses with a parallel decoder, each in one forward pass.

    A loss is this rank's share: the ranks' results sum to the loss of the global batch.
    """

    def __init__(
        self, decoder: Decoder, mesh: Mesh, settings: StepSettings, frozen: Decoder | None = None
    ):
        self.decoder = decoder
        self.frozen = frozen
        self.mesh = mesh
        self.links = Links(decoder, mesh, settings)
        self._vocab = decoder.architecture.vocab_size
        self._softcap = decoder.architecture.logit_softcap
        self._chunk_tokens = settings.loss_chunk_tokens or chunk_tokens(
            self._vocab, has_host_memory_only(mesh.device), False, False
        )
        self._last_stage_input: Callable[[], Tensor | None] = lambda: None
        make = loss_maker(settings, self._softcap)
        self._cross_entropy: Loss = (
            split_loss(make, self._vocab, mesh.tensor, settings.enable_loss_parallel)
            if mesh.dims.tp > 1
            else make()
        )

    def cross_entropy(
        self, microbatch: Microbatch, labels: Tensor | None = None, teacher: Teacher | None = None
    ) -> Tensor:
        """Computes the usual loss of the microbatch's labels, or of these, without full logits.

        With a `teacher`, it is mixed with the divergence from that.
        """
        loss = partial(
            self._cross_entropy,
            labels=microbatch["labels"] if labels is None else labels,
            most_labels=microbatch.most_labels if labels is None else None,
            factor=microbatch.factor,
            teacher=teacher,
            tally=microbatch.tally,
        )
        return self._forward(microbatch, loss)

    def token_loss(self, microbatch: Microbatch, function: LossFunction) -> Tensor:
        """Computes a loss that `function` gives for each token, from that token alone.

        It gets some tokens' float32 logits, (sequences, tokens, vocabulary), and their arrays. With
        a frozen model, those include its `frozen_logits`.
        """
        arrays = {name: self.decoder.own_tokens(x) for name, x in _by_token(microbatch).items()}
        if self.frozen:
            arrays["frozen_logits"] = _logits(
                *self._with_whole_vocabulary(self.frozen_head(microbatch))
            )

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            head = self._with_whole_vocabulary(HeadInputs(hidden, weight, self._softcap))
            losses = function(_logits(*head), arrays)
            _require_shape(losses, hidden.shape[:-1], "token")
            self._tally(losses, microbatch)
            return losses.sum() * microbatch.factor

        return self._forward(microbatch, lm_head)

    def sequence_loss(self, microbatch: Microbatch, function: LossFunction) -> Tensor:
        """Computes a loss that `function` gives for each whole sequence, without full logits.

        It gets the labels' log-probabilities, (sequences, seq_len) with 0 where there is no label,
        and the whole arrays. With a frozen model, those include its `frozen_log_probs`.
        """
        arrays = {
            name: whole_sequences(x, self.mesh.context) for name, x in _by_token(microbatch).items()
        }
        labels = self.decoder.own_tokens(microbatch["labels"])
        if self.frozen:
            of_frozen = self._log_probs(self.frozen_head(microbatch), labels)
            arrays["frozen_log_probs"] = self._gathered(of_frozen)

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            own = self._log_probs(HeadInputs(hidden, weight, self._softcap), labels)
            self._tally(-own, microbatch)
            losses = function(self._gathered(own), arrays)
            _require_shape(losses, hidden.shape[:1], "sequence")
            # Each rank that has a piece of the sequences computes the same loss.
            return losses.sum() * microbatch.factor / (self.mesh.dims.tp * self.mesh.dims.cp)

        return self._forward(microbatch, lm_head)

    def frozen_head(self, microbatch: Microbatch) -> HeadInputs:
        """Runs the frozen model up to its lm_head, which stays gathered until the step ends."""
        assert self.frozen
        weights: list[Tensor] = []

        def keep_weight(hidden: Tensor, weight: Tensor) -> Tensor:
            weights.append(weight.to(hidden.dtype))
            return hidden

        hidden = self._frozen_forward(microbatch, keep_weight)
        return HeadInputs(hidden, weights[0], self.frozen.architecture.logit_softcap)

    def segment_of(self, microbatch: Microbatch) -> Segment | None:
        """Returns the blocks that the microbatch is at, if it is in a pipeline."""
        return self.decoder.segments[microbatch.stage.number] if microbatch.stage else None

    def run_inner_stage(self, microbatch: Microbatch) -> Tensor:
        """Runs a pipeline's stage that is not the last, and returns what the next one takes."""
        hidden = self._forward(microbatch, None)
        if self.frozen is None:
            return hidden
        return torch.cat([hidden, self._frozen_forward(microbatch, None)], dim=-1)

    @property
    def stage_width(self) -> int:
        """Counts the features of a token that one stage sends to the next."""
        return sum(each.architecture.dim for each in (self.decoder, self.frozen) if each)

    def rehearse(self, microbatch: Microbatch) -> None:
        """In a pipeline, runs this rank's stages forward on noise, so that all ranks compile them
        at once and not one after another."""
        if self.mesh.dims.pp == 1:
            return
        positions = microbatch["position_ids"]
        for number, segment in self.decoder.segments.items():
            hidden = (
                None if segment.is_first else self.links.random_hidden(positions, self.stage_width)
            )
            stage = StageInput(number, hidden, microbatch.arrays)
            self.cross_entropy(replace(microbatch, stage=stage))

    def end_step(self) -> None:
        if isinstance(self.frozen, FSDPModule):
            forget_forward_passes(self.frozen)

    def _forward(self, microbatch: Microbatch, lm_head: LMHeadFunction | None) -> Tensor:
        microbatch.side_outputs.clear()
        forward: Callable[..., Tensor | None] = self.links.forward
        if stage := microbatch.stage:
            self._require_one_plain_pass(microbatch, stage)
            hidden = stage.hidden
            if self.frozen and hidden is not None:
                hidden = hidden[..., : self.decoder.architecture.dim].contiguous()
            forward = partial(self.decoder, segment=self.segment_of(microbatch), hidden=hidden)
        result = forward(
            microbatch["input_ids"],
            microbatch["position_ids"],
            lm_head,
            dropout_seeds=microbatch.arrays.get("dropout_seeds"),
            on_side_output=microbatch.side_outputs.append,
            document_starts=microbatch.document_starts,
            features=microbatch.arrays.get(INPUT_FEATURES),
        )
        return torch.zeros_like(microbatch.factor) if result is None else result

    @torch.no_grad()
    def _frozen_forward(self, microbatch: Microbatch, lm_head: LMHeadFunction | None) -> Tensor:
        assert self.frozen
        segment, hidden = None, None
        if stage := microbatch.stage:
            _require_own_inputs(microbatch, stage)
            segment = self.frozen.segments[stage.number]
            if stage.hidden is not None:
                hidden = stage.hidden[..., self.decoder.architecture.dim :].contiguous()
        return self.frozen(
            microbatch["input_ids"],
            microbatch["position_ids"],
            lm_head,
            document_starts=microbatch.document_starts,
            segment=segment,
            hidden=hidden,
            features=microbatch.arrays.get(INPUT_FEATURES),
        )

    def _require_one_plain_pass(self, microbatch: Microbatch, stage: StageInput) -> None:
        """Refuses an objective that changes the inputs or makes a second pass in a pipeline.

        The earlier stages have already run once, on the batch's own inputs.
        """
        if stage.hidden is None:
            return
        _require_own_inputs(microbatch, stage)
        if self._last_stage_input() is stage.hidden:
            raise UserError(_ONE_PASS)
        self._last_stage_input = weakref.ref(stage.hidden)

    def _with_whole_vocabulary(self, head: HeadInputs) -> HeadInputs:
        weight = gather_lm_head(head.weight.to(head.hidden.dtype), self._vocab, self.mesh.tensor)
        return head._replace(weight=weight)

    def _log_probs(self, head: HeadInputs, labels: Tensor) -> Tensor:
        """Returns the labels' log-probabilities, in the shape of `labels`.

        It takes the tokens in chunks, whose logits are computed again in the backward pass.
        """
        hidden, weight, softcap = self._with_whole_vocabulary(head)

        def of_chunk(rows: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
            return -F.cross_entropy(_logits(rows, weight, softcap), targets, reduction="none")

        rows, targets = hidden.flatten(0, 1), labels.flatten()
        chunks = zip(rows.split(self._chunk_tokens), targets.split(self._chunk_tokens), strict=True)
        parts = [checkpoint(of_chunk, x, weight, y, use_reentrant=False) for x, y in chunks]
        return torch.cat(parts).view(labels.shape)

    def _gathered(self, own: Tensor) -> Tensor:
        """Turns a value for each of the rank's tokens into one for each of the sequences'."""
        if self.mesh.dims.tp > 1:
            own = all_gather(own, 1, self.mesh.tensor.get_group().group_name)
        return whole_sequences(own, self.mesh.context)

    def _tally(self, losses: Tensor, microbatch: Microbatch) -> None:
        if tally := microbatch.tally:
            groups = self.decoder.own_tokens(tally.groups).flatten()
            tally.add(losses.detach().flatten() * microbatch.factor, groups)


def _require_own_inputs(microbatch: Microbatch, stage: StageInput) -> None:
    if any(microbatch[name] is not stage.arrays[name] for name in _MODEL_INPUTS):
        raise UserError(_ONE_PASS)


def _by_token(microbatch: Microbatch) -> dict[str, Tensor]:
    return {name: x for name, x in microbatch.arrays.items() if name != INPUT_FEATURES}


def _logits(hidden: Tensor, weight: Tensor, softcap: float) -> Tensor:
    return capped(matmul(hidden, weight.T).float(), softcap)


def _require_shape(losses: Tensor, shape: torch.Size, unit: str) -> None:
    """Refuses losses that are already reduced, as a mean would differ from layout to layout."""
    if losses.shape != shape:
        raise UserError(
            f"{unit}_loss needs each {unit}'s loss, of the shape {tuple(shape)}, and got "
            f'{tuple(losses.shape)}. Use reduction="none".'
        )


def has_compiled_loss(settings: StepSettings) -> bool:
    is_fused = settings.compile and settings.compile_backend == "inductor"
    return is_fused and "loss" not in settings.plain_kernels


def loss_maker(settings: StepSettings, softcap: float = 0.0) -> Callable[..., LinearCrossEntropy]:
    """Returns a function that makes the loss, and takes the vocabulary's `part` if it is split."""
    return partial(
        LinearCrossEntropy,
        settings,
        partial(compiled, settings=settings),
        with_liger=settings.enable_liger,
        plain="loss" in settings.plain_kernels,
        is_compiled=has_compiled_loss(settings),
        softcap=softcap,
    )


def loss_chunk(
    step: StepSettings, dims: ParallelDims, vocab: int, on_cpu: bool, has_teacher: bool = False
) -> int:
    """Counts the tokens whose logits the loss makes at once. `vocab` is the whole model's."""
    own = math.ceil(vocab / dims.tp) if step.enable_loss_parallel else vocab
    return step.loss_chunk_tokens or chunk_tokens(own, on_cpu, has_compiled_loss(step), has_teacher)
