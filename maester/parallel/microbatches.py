"""Running a step's microbatches one after the other. A pipeline is the other way."""

from collections.abc import Callable
from functools import partial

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
"""Runs a forward pass. The first is the one that is logged."""


def run_in_turn(
    model: ParallelModel,
    settings: StepSettings,
    count: int,
    microbatch_at: MicrobatchAt,
    losses: Losses,
    on_progress: Callable[[], None],
) -> Tensor:
    """Forward and backward. Returns the sum of the logged loss."""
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
    """Those that keep the global batch, in rising order."""
    rows, usable = (
        step.global_batch // dims.dp,
        partial(usable_microbatches, step.pipeline_schedule, dims.pp),
    )
    return [size for size in divisors(rows) if usable(rows // size) == rows // size]
