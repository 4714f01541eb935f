"""What travels between a pipeline's ranks, and a forward pass through all of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester.config.settings import StepSettings
from maester.distributed.activity import waiting
from maester.distributed.mesh import Mesh
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.embedding import LMHeadFunction
from maester.parallel.pipeline.schedules import stage_ranks
from maester.parallel.shards import local


def wait_for(transfer: dist.Work) -> None:
    with waiting():
        transfer.wait()


class Links:
    """Sends tensors between a pipeline's stages, which are named by their numbers.

    Without a pipeline there is one stage, and nothing travels.
    """

    def __init__(self, model: Decoder, mesh: Mesh, settings: StepSettings):
        self._model = model
        self._mesh = mesh
        self._dtype = getattr(torch, settings.mixed_precision_param)
        self._ranks = stage_ranks(settings.pipeline_schedule, mesh.dims.pp)
        self._group = mesh.pipeline.get_group() if mesh.pipeline else None
        self._sending: dist.Work | None = None

    def send(self, x: Tensor, stage: int) -> None:
        """Waits for the last send, and starts sending `x` to that stage beside the work that
        follows."""
        if x.dtype != self._dtype:
            raise UserError(f"In a pipeline a block must return {self._dtype}, not {x.dtype}.")
        self.flush()
        self._sending = self._start(dist.isend, x.detach().contiguous(), stage)

    def flush(self) -> None:
        """Waits for the last send."""
        if self._sending:
            wait_for(self._sending)
        self._sending = None

    def receive(self, positions: Tensor, stage: int, width: int) -> tuple[Tensor, dist.Work]:
        """Starts receiving hidden states, or their gradient, for those positions from that stage.

        Returns a tensor of (sequences, this rank's tokens, width), and the work that fills it.
        """
        x = self._empty_hidden(positions, width)
        return x, self._start(dist.irecv, x, stage)

    def random_hidden(self, positions: Tensor, width: int) -> Tensor:
        """Returns noise in place of what another stage would send for those tokens. Zeros would
        all be routed to the same experts, whose ranks might not have room for them."""
        return self._empty_hidden(positions, width).normal_(
            generator=torch.Generator(self._mesh.device)
        )

    def _empty_hidden(self, positions: Tensor, width: int) -> Tensor:
        shape = *self._model.own_tokens(positions).shape, width
        return torch.empty(shape, dtype=self._dtype, device=self._mesh.device)

    def _start(self, transfer: Callable[..., Any], x: Tensor, stage: int) -> dist.Work:
        """Starts a send or a receive as a batch of one.

        Otherwise NCCL would make a communicator for each pair of ranks.
        """
        operation = dist.P2POp(transfer, x, group=self._group, group_peer=self._ranks[stage])
        return dist.batch_isend_irecv([operation])[0]

    def forward(
        self, ids: Tensor, positions: Tensor, lm_head: LMHeadFunction | None, **more: Any
    ) -> Tensor | None:
        """Runs the decoder forward stage by stage, with no gradient between the ranks.

        Only the rank that has the lm_head gets a result, and the others get None.
        """
        segments = self._model.segments
        x = None
        for stage, segment in segments.items():
            if not (segment.is_first or stage - 1 in segments):
                x, work = self.receive(positions, stage - 1, self._model.architecture.dim)
                wait_for(work)
            x = self._model(ids, positions, lm_head, segment=segment, hidden=x, **more)
            if not (segment.is_last or stage + 1 in segments):
                self.send(x, stage + 1)
                self.flush()
        return x if segment.is_last else None

    def from_last(self, x: Tensor) -> Tensor:
        """Fills `x` with the values that it has on the last stage's rank, and returns it."""
        if self._group:
            with waiting():
                dist.broadcast(x, group=self._group, group_src=self._ranks[-1])
        return x

    @property
    def tied_copies(self) -> dict[str, Tensor]:
        """Returns this rank's tied parameters whose originals are on the first stage's rank."""
        model = self._model
        is_copy = model.holds(model.tok_embeddings) and 0 not in model.segments
        return dict(model.tok_embeddings.named_parameters("tok_embeddings")) if is_copy else {}

    def sum_tied_gradients(self) -> None:
        """Adds up a tied embedding's gradients from the two ends of the pipeline.

        Both get the same sum, so that their copies stay equal. Each rank sends only its own shard.
        """
        model = self._model
        is_on_two_ranks = self._ranks[0] != self._ranks[-1] and not model.output
        if not (is_on_two_ranks and model.holds(model.tok_embeddings)):
            return
        for weight in model.tok_embeddings.parameters():
            if not weight.requires_grad:
                continue
            assert weight.grad is not None
            own = local(weight.grad)
            if own.numel() == 0:
                continue
            total = own.to(self._mesh.device).contiguous()
            if 0 in model.segments:
                theirs = torch.empty_like(total)
                wait_for(self._start(dist.irecv, theirs, -1))
                wait_for(self._start(dist.isend, total.add_(theirs), -1))
            else:
                wait_for(self._start(dist.isend, total, 0))
                wait_for(self._start(dist.irecv, total, 0))
            own.copy_(total)
