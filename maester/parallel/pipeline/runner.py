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
from maester.parallel.pipeline.schedules import Action, timeline
from maester.parallel.pipeline.stages import deal


class _InFlight(NamedTuple):
    hidden: Tensor | None
    result: Tensor
    """The next stage's input, or the loss."""
    auxiliary: list[Tensor]
    dropout_seeds: Tensor | None


class PipelineRunner:
    def __init__(self, model: ParallelModel, plain: Decoder, settings: StepSettings):
        """The costs are those of the `plain` model, which is the same on every rank."""
        self._model, self._links, self._settings = model.decoder, model.links, settings
        self._segments, self._ranks = self._model.segments, model.mesh.dims.pp
        self._costs = deal(plain, self._ranks, settings.pipeline_schedule, settings.seq_len).costs
        self._width = model.stage_width
        self._count, self._actions = 0, list[Action]()
        self._is_rehearsing = self._has_rehearsed = False
        self._flying: dict[tuple[int, int], _InFlight] = {}
        self._inbox: dict[tuple[int | None, bool, int], tuple[Tensor, dist.Work | None]] = {}

    def _plan(self, count: int) -> None:
        """Its own actions, and those of others that it gets a result from. Every rank sends and
        receives in the order of one timeline, so that no two can wait for each other."""
        schedule, own, ranks = self._settings.pipeline_schedule, self._segments, self._ranks
        actions = (each for _, each in timeline(schedule, ranks, count, self._costs))
        self._count = count
        self._actions = [x for x in actions if x.stage in own or x.receiver in own]

    def rehearse_once(self, count: int, microbatch: Microbatch, losses: Losses) -> None:
        """Runs one microbatch through this rank's stages without the other pipeline ranks, and
        discards the gradients. All stages so compile at once. In a real step, each would only
        begin when the one before it had finished."""
        if self._has_rehearsed:
            return
        self._has_rehearsed = True
        self._plan(count)
        self._count, self._is_rehearsing = 1, True
        self._actions = [each for each in self._actions if each.microbatch == 0]
        uncounted = microbatch.tally and microbatch.tally._replace(add=lambda *_: None)
        self(1, lambda _: replace(microbatch, tally=uncounted), losses, lambda: None)
        self._count, self._is_rehearsing = 0, False
        self._model.zero_grad()

    def __call__(
        self,
        count: int,
        microbatch_at: MicrobatchAt,
        losses: Losses,
        on_progress: Callable[[], None],
    ) -> Tensor:
        """As `run_in_turn`."""
        if count != self._count:
            self._plan(count)
        total = torch.zeros_like(microbatch_at(0).factor)
        for action in self._actions:
            if action.stage not in self._segments:
                positions = microbatch_at(action.microbatch)["position_ids"]
                self._inbox[_address(action)] = (
                    (self._links.random_hidden(positions, self._width), None)
                    if self._is_rehearsing
                    else self._links.receive(positions, action.stage, self._width)
                )
                continue
            if action.kind == "F":
                self._forward(action, microbatch_at(action.microbatch), losses, total)
            elif action.kind == "W":
                self._backward_for_weights(action)
            else:
                self._backward(action)
            on_progress()
        self._links.flush()
        return total

    def _forward(
        self, action: Action, microbatch: Microbatch, losses: Losses, total: Tensor
    ) -> None:
        segment = self._segments[action.stage]
        hidden = None if segment.is_first else self._arrival(action).requires_grad_()
        result, *auxiliary = losses(
            replace(microbatch, stage=StageInput(action.stage, hidden, microbatch.arrays))
        )
        flight = _InFlight(hidden, result, auxiliary, self._model.dropout_seeds.keys)
        self._flying[action.stage, action.microbatch] = flight
        if segment.is_last:
            total += result.detach()
        else:
            self._hand_on(action, result)

    def _backward(self, action: Action) -> None:
        segment = self._segments[action.stage]
        hidden, result, auxiliary, dropout_seeds = self._flying.pop(
            (action.stage, action.microbatch)
        )
        pairs = [(result, None if segment.is_last else self._arrival(action))]
        pairs = [x for x in [*pairs, *((each, None) for each in auxiliary)] if x[0].requires_grad]
        self._model.dropout_seeds.keys = dropout_seeds  # A checkpointed block reads them again.
        self._tell_fsdp(action)
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])
        else:  # A frozen first stage.
            end_backward(self._model)
        if hidden is not None:
            assert hidden.grad is not None
            self._hand_on(action, hidden.grad)
            hidden.grad = None
        if action.kind == "I":
            for block in self._model.blocks_of(segment):
                assert block.split_backward
                block.split_backward.after_input_gradient_pass()

    def _backward_for_weights(self, action: Action) -> None:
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
            is_half=action.kind == "I",
            ends_step=action == self._actions[-1],
        )

    def _hand_on(self, action: Action, x: Tensor) -> None:
        assert action.receiver is not None
        if action.receiver in self._segments:
            self._inbox[_address(action)] = x.detach(), None
        elif not self._is_rehearsing:
            self._links.send(x, action.receiver)

    def _arrival(self, action: Action) -> Tensor:
        x, work = self._inbox.pop((action.stage, action.kind == "F", action.microbatch))
        if work:
            work.wait()
        return x


def _address(action: Action) -> tuple[int | None, bool, int]:
    return action.receiver, action.kind == "F", action.microbatch
