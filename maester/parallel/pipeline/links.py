"""What travels between a pipeline's ranks, and a forward pass through all of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester.config.settings import StepSettings
from maester.distributed.mesh import Mesh
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.embedding import LMHeadFunction
from maester.parallel.pipeline.schedules import stage_ranks
from maester.parallel.shards import local


class Links:
    """Stages are named by their numbers. Without a pipeline there is one, and nothing travels."""

    def __init__(self, model: Decoder, mesh: Mesh, settings: StepSettings):
        self._model, self._mesh = model, mesh
        self._dtype = getattr(torch, settings.mixed_precision_param)
        self._ranks = stage_ranks(settings.pipeline_schedule, mesh.dims.pp)
        self._group = mesh.pipeline.get_group() if mesh.pipeline else None
        self._sending: dist.Work | None = None

    def send(self, x: Tensor, stage: int) -> None:
        """It travels beside the work that follows, until the next is sent."""
        if x.dtype != self._dtype:
            raise UserError(f"In a pipeline a block must return {self._dtype}, not {x.dtype}.")
        self.flush()
        self._sending = self._start(dist.isend, x.detach().contiguous(), stage)

    def flush(self) -> None:
        if self._sending:
            self._sending.wait()
        self._sending = None

    def receive(self, positions: Tensor, stage: int, width: int) -> tuple[Tensor, dist.Work]:
        """Those tokens' hidden states, or their gradient, once the work is done."""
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
        """As a batch, or else NCCL would make a communicator for each two ranks."""
        operation = dist.P2POp(transfer, x, group=self._group, group_peer=self._ranks[stage])
        return dist.batch_isend_irecv([operation])[0]

    def forward(
        self, ids: Tensor, positions: Tensor, lm_head: LMHeadFunction | None, **more: Any
    ) -> Tensor | None:
        """As the decoder's, but stage by stage, and with no gradient between ranks. Only the
        rank that has the lm_head gets a result."""
        segments, x = self._model.segments, None
        for stage, segment in segments.items():
            if not (segment.is_first or stage - 1 in segments):
                x, work = self.receive(positions, stage - 1, self._model.architecture.dim)
                work.wait()
            x = self._model(ids, positions, lm_head, segment=segment, hidden=x, **more)
            if not (segment.is_last or stage + 1 in segments):
                self.send(x, stage + 1)
                self.flush()
        return x if segment.is_last else None

    def from_last(self, x: Tensor) -> Tensor:
        """Fill it with what the rank of the last stage has."""
        if self._group:
            dist.broadcast(x, group=self._group, group_src=self._ranks[-1])
        return x

    @property
    def tied_copies(self) -> dict[str, Tensor]:
        """The parameters of which the first stage's rank has the originals."""
        model = self._model
        is_copy = model.holds(model.tok_embeddings) and 0 not in model.segments
        return dict(model.tok_embeddings.named_parameters("tok_embeddings")) if is_copy else {}

    def sum_tied_gradients(self) -> None:
        """Both ends get the same sum, so that their copies stay equal."""
        model, first, last = self._model, self._ranks[0], self._ranks[-1]
        if first == last or model.output or not model.holds(model.tok_embeddings):
            return
        for weight in (each for each in model.tok_embeddings.parameters() if each.requires_grad):
            assert weight.grad is not None
            if not (own := local(weight.grad)).numel():
                continue
            total = own.to(self._mesh.device).contiguous()
            if 0 in model.segments:
                self._start(dist.irecv, theirs := torch.empty_like(total), -1).wait()
                self._start(dist.isend, total.add_(theirs), -1).wait()
            else:
                self._start(dist.isend, total, 0).wait()
                self._start(dist.irecv, total, 0).wait()
            own.copy_(total)
