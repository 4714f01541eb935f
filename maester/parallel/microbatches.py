"""Gradient accumulation without a pipeline. With one, `pipeline/runner.py` takes its place."""

from collections.abc import Callable

import torch
from torch import Tensor

from maester.config.settings import StepSettings
from maester.distributed.dims import ParallelDims
from maester.divisors import divisors
from maester.hardware.device import end_graph
from maester.parallel.compiling import backward
from maester.parallel.fsdp import begin_microbatch
from maester.parallel.model import Microbatch, ParallelModel
from maester.parallel.pipeline.schedules import usable_microbatches

MicrobatchAt = Callable[[int], Microbatch]
Losses = Callable[[Microbatch], list[Tensor]]
"""Runs a forward pass. Returns the loss that is logged, and then the auxiliary losses."""


def accumulate_microbatches(
    model: ParallelModel,
    settings: StepSettings,
    count: int,
    microbatch_at: MicrobatchAt,
    losses: Losses,
    on_progress: Callable[[], None],
) -> Tensor:
    """Runs forward and backward on `count` microbatches, and returns the sum of the logged loss."""
    total = torch.zeros_like(microbatch_at(0).factor)
    end_graph(model.mesh.device)
    for number in range(count):
        begin_microbatch(model.decoder, settings, is_last=number == count - 1)
        loss, *auxiliary = losses(microbatch_at(number))
        total += loss.detach()
        backward(sum(auxiliary, loss), settings)
        end_graph(model.mesh.device)
        on_progress()
    return total


def microbatch_sizes(step: StepSettings, dims: ParallelDims) -> list[int]:
    """Lists, in rising order, the microbatch sizes that suit the global batch and the pipeline."""
    rows = step.global_batch // dims.dp
    return [
        size
        for size in divisors(rows)
        if usable_microbatches(step.pipeline_schedule, dims.pp, rows // size) == rows // size
    ]
