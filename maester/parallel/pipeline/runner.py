"""Running a rank's part of a schedule.

PyTorch's own runner would keep a buffer for every microbatch of a step, override what FSDP2 has
been told, and run a forward pass of its own to learn the shapes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from maester.config.settings import StepSettings
from maester.models.decoder import Decoder
from maester.parallel.fsdp import begin_microbatch, end_backward
from maester.parallel.microbatches import Losses, MicrobatchAt
from maester.parallel.model import Microbatch, ParallelModel, StageInput
from maester.parallel.pipeline.links import wait_for
from maester.parallel.pipeline.schedules import Action, timeline
from maester.parallel.pipeline.stages import split_into_stages


class _InFlight(NamedTuple):
    """Keeps what a microbatch's backward pass needs from its forward pass through a stage."""

    hidden: Tensor | None
    """This is the stage's input. The first stage has none."""
    result: Tensor
    """This is the next stage's input, or in the last stage the loss."""
    auxiliary: list[Tensor]
    dropout_seeds: Tensor | None


class _Address(NamedTuple):
    """Says which pass a tensor is the input of."""

    stage: int | None
    is_forward: bool
    microbatch: int


class PipelineRunner:
    """Runs a step's microbatches through this rank's stages, in the order of the schedule."""

    def __init__(self, model: ParallelModel, plain: Decoder, settings: StepSettings):
        """`plain` is the whole model, from which every rank works out the same costs."""
        self._model = model.decoder
        self._links = model.links
        self._settings = settings
        self._segments = self._model.segments
        self._ranks = model.mesh.dims.pp
        self._costs = split_into_stages(
            plain, self._ranks, settings.pipeline_schedule, settings.seq_len
        ).costs
        self._width = model.stage_width
        self._count = 0
        """The actions are planned for this many microbatches."""
        self._actions: list[Action] = []
        self._is_rehearsing = self._has_rehearsed = False
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        """Its keys are a stage and a microbatch."""
        self._inbox: dict[_Address, tuple[Tensor, dist.Work | None]] = {}

    def _plan(self, count: int) -> None:
        """Lists this rank's actions, and those of other ranks whose results it receives.

        Every rank sends and receives in the order of one timeline, so that no two can deadlock.
        """
        own = self._segments
        timed = timeline(self._settings.pipeline_schedule, self._ranks, count, self._costs)
        self._count = count
        self._actions = [each for _, each in timed if each.stage in own or each.receiver in own]

    def rehearse_once(self, count: int, microbatch: Microbatch, losses: Losses) -> None:
        """Runs one microbatch through this rank's stages without the other pipeline ranks, and
        discards the gradients. All stages so compile at once. In a real step, each would only
        begin when the one before it had finished."""
        if self._has_rehearsed:
            return
        self._has_rehearsed = True
        self._plan(count)
        self._count = 1
        self._is_rehearsing = True
        self._actions = [each for each in self._actions if each.microbatch == 0]
        # The tally stays, so that the same graph is compiled, but it counts nothing.
        uncounted = microbatch.tally._replace(add=lambda *_: None) if microbatch.tally else None
        self(1, lambda _: replace(microbatch, tally=uncounted), losses, lambda: None)
        self._count = 0
        self._is_rehearsing = False
        self._model.zero_grad()

    def __call__(
        self,
        count: int,
        microbatch_at: MicrobatchAt,
        losses: Losses,
        on_progress: Callable[[], None],
    ) -> Tensor:
        """Runs forward and backward on `count` microbatches, and returns the sum of the logged
        loss.

        That is 0 on a rank that does not have the last stage.
        """
        if count != self._count:
            self._plan(count)
        total = torch.zeros_like(microbatch_at(0).factor)
        for action in self._actions:
            if action.stage not in self._segments:
                self._start_receiving(action, microbatch_at(action.microbatch))
                continue
            if action.kind == "F":
                self._forward(action, microbatch_at(action.microbatch), losses, total)
            elif action.kind == "W":
                self._weight_gradient_pass(action)
            else:
                self._backward(action)
            on_progress()
        self._links.flush()
        return total

    def _forward(
        self, action: Action, microbatch: Microbatch, losses: Losses, total: Tensor
    ) -> None:
        segment = self._segments[action.stage]
        hidden = None if segment.is_first else self._wait_for_input(action).requires_grad_()
        stage = StageInput(action.stage, hidden, microbatch.arrays)
        result, *auxiliary = losses(replace(microbatch, stage=stage))
        flight = _InFlight(hidden, result, auxiliary, self._model.dropout_seeds.per_token)
        self._in_flight[action.stage, action.microbatch] = flight
        if segment.is_last:
            total += result.detach()
        else:
            self._send(action, result)

    def _backward(self, action: Action) -> None:
        """Runs a whole backward pass, or with ZB-V the input-gradient pass."""
        segment = self._segments[action.stage]
        hidden, result, auxiliary, dropout_seeds = self._in_flight.pop(
            (action.stage, action.microbatch)
        )
        result_grad = None if segment.is_last else self._wait_for_input(action)
        pairs = [(result, result_grad), *((loss, None) for loss in auxiliary)]
        pairs = [(output, grad) for output, grad in pairs if output.requires_grad]
        self._model.dropout_seeds.per_token = (
            dropout_seeds  # A checkpointed block reads them again.
        )
        self._tell_fsdp(action)
        if pairs:
            torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
        else:  # A frozen first stage has no backward pass that would tell FSDP2.
            end_backward(self._model)
        if hidden is not None:
            assert hidden.grad is not None
            self._send(action, hidden.grad)
            hidden.grad = None
        if action.kind == "I":
            for block in self._model.blocks_of(segment):
                assert block.split_backward
                block.split_backward.after_input_gradient_pass()

    def _weight_gradient_pass(self, action: Action) -> None:
        self._tell_fsdp(action)
        for block in reversed(self._model.blocks_of(self._segments[action.stage])):
            assert block.split_backward
            block.split_backward.run_weight_gradient_pass()
            end_backward(block)
        end_backward(self._model)

    def _tell_fsdp(self, action: Action) -> None:
        is_last = action.kind != "I" and action.microbatch == self._count - 1
        begin_microbatch(
            self._model,
            self._settings,
            is_last,
            self._segments[action.stage],
            is_input_gradient_pass=action.kind == "I",
            ends_step=action == self._actions[-1],
        )

    def _send(self, action: Action, x: Tensor) -> None:
        """Hands the action's result to the neighbouring stage, which may be on this rank."""
        assert action.receiver is not None
        if action.receiver in self._segments:
            self._inbox[_destination(action)] = x.detach(), None
        elif not self._is_rehearsing:
            self._links.send(x, action.receiver)

    def _start_receiving(self, action: Action, microbatch: Microbatch) -> None:
        """Starts receiving the result of another rank's action. A rehearsal takes noise instead."""
        positions = microbatch["position_ids"]
        address = _destination(action)
        if self._is_rehearsing:
            self._inbox[address] = self._links.random_hidden(positions, self._width), None
        else:
            self._inbox[address] = self._links.receive(positions, action.stage, self._width)

    def _wait_for_input(self, action: Action) -> Tensor:
        x, work = self._inbox.pop(_Address(action.stage, action.kind == "F", action.microbatch))
        if work:
            wait_for(work)
        return x


def _destination(action: Action) -> _Address:
    return _Address(action.receiver, action.kind == "F", action.microbatch)
