"""A parallel decoder as an objective sees it: from a microbatch to a rank's share of a loss."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from maester.config.architecture import Architecture
from maester.config.settings import INPUT_FEATURES, StepSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.errors import UserError
from maester.hardware.device import has_host_memory_only
from maester.kernels.log_probs import LabelLogits
from maester.kernels.loss import LinearCrossEntropy, Tally, Teacher, capped, chunk_tokens
from maester.kernels.matmul import matmul
from maester.models.decoder import Decoder, Segment
from maester.models.layers.embedding import LMHeadFunction
from maester.parallel.compiling import compiled
from maester.parallel.context import shard_sequence, whole_sequences
from maester.parallel.pipeline.links import Links
from maester.parallel.tensor import LogProbs, Loss, gather_lm_head, split_log_probs, split_loss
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
    """Each token's loss is multiplied by this: `loss_scale` over what the objective counts in
    the global batch, usually its labels."""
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
        self.frozen = decoder if decoder.reference_switch else frozen
        """With LoRA, the reference is the decoder itself under its starting adapters."""
        self.mesh = mesh
        self.links = Links(decoder, mesh, settings)
        self._frozen_links = Links(self.frozen or decoder, mesh, settings)
        self._vocab = decoder.architecture.vocab_size
        self._softcap = decoder.architecture.logit_softcap
        self._last_stage_input: Callable[[], Tensor | None] = lambda: None
        make = loss_maker(settings, self._softcap)
        self._cross_entropy: Loss = (
            split_loss(make, self._vocab, mesh.tensor, settings.enable_loss_parallel)
            if mesh.dims.tp > 1
            else make()
        )
        self._log_probs = _log_probs_of(decoder, mesh, settings)
        self._frozen_log_probs = _log_probs_of(self.frozen or decoder, mesh, settings)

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
            logits = partial(self._logits, softcap=self.frozen.architecture.logit_softcap)
            arrays["frozen_logits"] = self._frozen_forward(microbatch, logits)

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            losses = function(self._logits(hidden, weight, self._softcap), arrays)
            _require_shape(losses, hidden.shape[:-1], "token")
            self._tally(losses, microbatch)
            return losses.sum() * microbatch.factor

        return self._forward(microbatch, lm_head)

    def sequence_loss(self, microbatch: Microbatch, function: LossFunction) -> Tensor:
        """Computes a loss that `function` gives for each whole sequence, without full logits.

        It gets the labels' log-probabilities, (sequences, seq_len) with 0 where there is no label,
        and the whole arrays. With a frozen model, those include its `frozen_log_probs`. It returns
        a loss for each sequence, or one for each token, which then counts for that token's source.
        """
        context = self.mesh.context
        arrays = {name: whole_sequences(x, context) for name, x in _by_token(microbatch).items()}

        def log_probs(compute: LogProbs, hidden: Tensor, weight: Tensor) -> Tensor:
            return compute(hidden, weight, microbatch["labels"], microbatch.most_labels)

        if self.frozen:
            of_frozen = self._frozen_forward(microbatch, partial(log_probs, self._frozen_log_probs))

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            if self.frozen:
                arrays["frozen_log_probs"] = whole_sequences(of_frozen, context)
            own = log_probs(self._log_probs, hidden, weight)
            losses = function(whole_sequences(own, context), arrays)
            is_by_token = losses.shape == arrays["labels"].shape
            if not is_by_token:
                _require_shape(losses, hidden.shape[:1], "sequence")
            by_token = shard_sequence(losses, context) if is_by_token else -own
            self._tally(self.decoder.own_tokens(by_token), microbatch)
            return losses.sum() * microbatch.factor / self.ranks_per_sequence

        return self._forward(microbatch, lm_head)

    @property
    def ranks_per_sequence(self) -> int:
        """Counts the ranks that have a piece of a sequence. In `sequence_loss`, all of them compute
        its whole loss."""
        return self.mesh.dims.tp * self.mesh.dims.cp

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
        if self.frozen is None:
            return self._forward(microbatch, None)
        # The trained pass comes last, as it leaves its dropout seeds for the backward pass.
        of_frozen = self._frozen_forward(microbatch, None)
        return torch.cat([self._forward(microbatch, None), of_frozen], dim=-1)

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
            staged = replace(microbatch, stage=StageInput(number, hidden, microbatch.arrays))
            if self.frozen:
                self._frozen_forward(staged, None)
            self.cross_entropy(staged)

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
        forward: Callable[..., Tensor | None] = self._frozen_links.forward
        if stage := microbatch.stage:
            _require_own_inputs(microbatch, stage)
            hidden = stage.hidden
            if hidden is not None:
                hidden = hidden[..., self.decoder.architecture.dim :].contiguous()
            forward = partial(
                self.frozen, segment=self.frozen.segments[stage.number], hidden=hidden
            )
        with self.frozen.as_reference():
            result = forward(
                microbatch["input_ids"],
                microbatch["position_ids"],
                lm_head,
                document_starts=microbatch.document_starts,
                features=microbatch.arrays.get(INPUT_FEATURES),
            )
        return torch.zeros_like(microbatch.factor) if result is None else result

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

    def _logits(self, hidden: Tensor, weight: Tensor, softcap: float) -> Tensor:
        """Returns the float32 logits of this rank's tokens, over the whole vocabulary."""
        weight = gather_lm_head(weight.to(hidden.dtype), self._vocab, self.mesh.tensor)
        return capped(matmul(hidden, weight.T).float(), softcap)

    def _tally(self, losses: Tensor, microbatch: Microbatch) -> None:
        if tally := microbatch.tally:
            groups = self.decoder.own_tokens(tally.groups).flatten()
            tally.add(losses.detach().flatten() * microbatch.factor, groups)


def _require_own_inputs(microbatch: Microbatch, stage: StageInput) -> None:
    if any(microbatch[name] is not stage.arrays[name] for name in _MODEL_INPUTS):
        raise UserError(_ONE_PASS)


def _by_token(microbatch: Microbatch) -> dict[str, Tensor]:
    return {name: x for name, x in microbatch.arrays.items() if name != INPUT_FEATURES}


def label_logits_of(
    architecture: Architecture, dims: ParallelDims, settings: StepSettings, device: torch.device
) -> LabelLogits:
    """Makes the kernel behind `sequence_loss`."""
    on_cpu, is_plain = has_host_memory_only(device), "loss" in settings.plain_kernels
    return LabelLogits(
        loss_chunk(settings, dims, architecture.vocab_size, on_cpu),
        architecture.logit_softcap,
        # The number of labels differs from one microbatch to the next.
        compiled=None if is_plain else partial(compiled, settings=settings, dynamic=True),
        overwrites_logits=has_compiled_loss(settings) and not on_cpu,
    )


def _log_probs_of(model: Decoder, mesh: Mesh, settings: StepSettings) -> LogProbs:
    kernel = label_logits_of(model.architecture, mesh.dims, settings, mesh.device)
    vocab = model.architecture.vocab_size
    return split_log_probs(kernel, vocab, mesh.tensor, settings.enable_loss_parallel)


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
