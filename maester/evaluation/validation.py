"""The loss on held-out data."""

import math
from collections.abc import Callable, Sequence

import torch

from maester.config.settings import LossSettings, StepSettings
from maester.data.dataset import HeldOut
from maester.distributed.collectives import reduce_over_world
from maester.distributed.mesh import Mesh
from maester.hardware.device import end_graph
from maester.models.decoder import Decoder
from maester.monitor.sinks import Metrics
from maester.parallel.context import shard_batch
from maester.parallel.fsdp import free_gathered_weights
from maester.parallel.model import Microbatch, ParallelModel


class Validator:
    """It measures the next token's plain cross-entropy, whatever the job minimizes."""

    def __init__(self, model: Decoder, mesh: Mesh, step: StepSettings, sets: Sequence[HeldOut]):
        plain = LossSettings(loss_chunk_tokens=step.loss_chunk_tokens)
        self._model = ParallelModel(model, mesh, step.changed(**dict(plain)))
        self._mesh, self._size, self._sets = mesh, step.microbatch_size, sets
        self._has_rehearsed = False

    def run(self, on_microbatch: Callable[[], None] = lambda: None) -> Metrics:
        """All ranks must call it together."""
        metrics: Metrics = {}
        for each in self._sets:
            try:
                nats = self._summed_loss(each, on_microbatch)
            finally:  # `on_microbatch` may end the validation.
                free_gathered_weights(self._model.decoder)
            metrics |= {
                f"eval/{each.name}/loss": (loss := nats / each.labels),
                f"eval/{each.name}/perplexity": math.exp(loss) if not loss > 700 else math.inf,
                f"eval/{each.name}/bits_per_byte": nats / math.log(2) / (each.text_bytes or 1),
            }
        return metrics

    @torch.no_grad()
    def _summed_loss(self, held_out: HeldOut, on_microbatch: Callable[[], None]) -> float:
        mesh, size = self._mesh, self._size
        one, losses = torch.ones((), device=mesh.device), []
        # Every rank makes as many passes, as each needs the others. Spare rows have no labels.
        for first in range(0, held_out.sequences(), size * mesh.dims.dp):
            batch = held_out.batch(range(own := first + mesh.data_rank * size, own + size))
            microbatch = Microbatch(
                shard_batch(batch.arrays, mesh), one, document_starts=batch.document_starts
            )
            if not self._has_rehearsed:
                self._model.rehearse(microbatch)
                self._has_rehearsed = True
            losses.append(self._model.cross_entropy(microbatch))
            end_graph(mesh.device)
            on_microbatch()
        total = torch.stack(losses).sum()
        reduce_over_world(total)
        return total.item()
