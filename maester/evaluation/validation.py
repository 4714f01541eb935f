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

_LARGEST_EXPONENT = 700
"""`math.exp` overflows a little above this."""


class Validator:
    """Measures the next token's plain cross-entropy, whatever the job minimizes."""

    def __init__(self, model: Decoder, mesh: Mesh, step: StepSettings, sets: Sequence[HeldOut]):
        plain = LossSettings(loss_chunk_tokens=step.loss_chunk_tokens)
        self._model = ParallelModel(model, mesh, step.changed(**dict(plain)))
        self._mesh = mesh
        self._microbatch_size = step.microbatch_size
        self._sets = sets
        self._has_rehearsed = False

    def run(self, on_microbatch: Callable[[], None] = lambda: None) -> Metrics:
        """Returns each source's loss, perplexity and bits per byte. All ranks call it together."""
        metrics: Metrics = {}
        for source in self._sets:
            try:
                nats = self._summed_loss(source, on_microbatch)
            finally:  # `on_microbatch` may end the validation.
                free_gathered_weights(self._model.decoder)
            loss = nats / source.labels
            perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
            metrics |= {
                f"eval/{source.name}/loss": loss,
                f"eval/{source.name}/perplexity": perplexity,
                f"eval/{source.name}/bits_per_byte": nats / math.log(2) / (source.text_bytes or 1),
            }
        return metrics

    @torch.no_grad()
    def _summed_loss(self, held_out: HeldOut, on_microbatch: Callable[[], None]) -> float:
        mesh, size = self._mesh, self._microbatch_size
        factor = torch.ones((), device=mesh.device)
        losses = []
        # Every rank makes as many passes, as each needs the others. Spare rows have no labels.
        for first in range(0, held_out.sequences(), size * mesh.dims.dp):
            own_first = first + mesh.data_rank * size
            batch = held_out.batch(range(own_first, own_first + size))
            microbatch = Microbatch(
                shard_batch(batch.arrays, mesh), factor, document_starts=batch.document_starts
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
