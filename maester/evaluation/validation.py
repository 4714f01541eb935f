"""The loss on held-out data."""

import math
from collections.abc import Callable, Sequence

import torch

from maester.config.settings import IGNORED, LossSettings, StepSettings
from maester.data.dataset import HeldOut
from maester.distributed.collectives import reduce_over_world
from maester.distributed.mesh import Mesh
from maester.hardware.device import end_graph
from maester.models.decoder import Decoder
from maester.monitor.sinks import Metrics
from maester.objectives.base import Objective
from maester.parallel.context import shard_batch
from maester.parallel.fsdp import free_gathered_weights
from maester.parallel.model import Microbatch, ParallelModel

_LARGEST_EXPONENT = 700
"""`math.exp` overflows a little above this."""


class Validator:
    """Measures the next token's plain cross-entropy, and whatever the objective adds to that."""

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        step: StepSettings,
        sets: Sequence[HeldOut],
        objective: Objective,
        reference: Decoder | None = None,
    ):
        plain = LossSettings(loss_chunk_tokens=step.loss_chunk_tokens)
        self._model = ParallelModel(model, mesh, step.changed(**dict(plain)), reference)
        self._objective = objective
        self._mesh = mesh
        self._microbatch_size = step.microbatch_size
        self._sets = sets
        self._has_rehearsed = False

    def run(self, on_microbatch: Callable[[], None] = lambda: None) -> Metrics:
        """Returns each source's loss, perplexity and bits per byte. All ranks call it together."""
        metrics: Metrics = {}
        for source in self._sets:
            try:
                sums = self._sums(source, on_microbatch)
            finally:  # `on_microbatch` may end the validation.
                free_gathered_weights(self._model.decoder)
                self._model.end_step()
            nats = sums[0]
            loss = nats / source.labels
            perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
            found = {
                "loss": loss,
                "perplexity": perplexity,
                "bits_per_byte": nats / math.log(2) / (source.text_bytes or 1),
            }
            found |= self._objective.validation_metrics(sums)
            metrics |= {f"eval/{source.name}/{name}": value for name, value in found.items()}
        return metrics

    @torch.no_grad()
    def _sums(self, held_out: HeldOut, on_microbatch: Callable[[], None]) -> list[float]:
        mesh, size = self._mesh, self._microbatch_size
        factor = torch.ones((), device=mesh.device)
        sums = []
        # Every rank makes as many passes, as each needs the others. Spare rows have no labels.
        for first in range(0, held_out.sequences(), size * mesh.dims.dp):
            own_first = first + mesh.data_rank * size
            batch = held_out.batch(range(own_first, own_first + size))
            microbatch = Microbatch(
                shard_batch(batch.arrays, mesh),
                factor,
                most_labels=int((batch["labels"] != IGNORED).sum()),
                document_starts=batch.document_starts,
            )
            if not self._has_rehearsed:
                self._model.rehearse(microbatch)
                self._has_rehearsed = True
            sums.append(self._objective.validation_sums(self._model, microbatch))
            end_graph(mesh.device)
            on_microbatch()
        total = torch.stack(sums).sum(0)
        reduce_over_world(total)
        return total.tolist()
