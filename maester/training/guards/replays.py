"""Runs a step again that was not finite or has spiked, to tell a bad device from bad data.

The host learns of such a step only some steps later. Until then the device holds back all updates
(`steps.py`), so the step can be run again on the very same weights, twice:

1. The data-parallel rank with the worst loss trades its batch with another. A loss that comes from
   the data moves with the batch, and one that comes from a device stays.
2. The step is run as it was, and now counts. A fault that has passed gives another result.

Then the steps that were held after it follow, and the job is where it would have been anyway.
"""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from maester.data.dataset import Batch
from maester.errors import Warn
from maester.job.events import notify
from maester.monitor.metrics import StepResult
from maester.training.guards.corruption import EFFORT_OF_A_SEARCH, Corruption, DeviceChecks
from maester.training.guards.watchdog import Watchdog
from maester.training.trainer import Trainer

_MOST_KEPT_STEPS = 200
_TOLERANCE, _NEGLIGIBLE = 0.1, 1e-6
"""Two runs of a step agree within this share, which is far beyond a GPU's order of summing."""


class _Step(NamedTuple):
    """Has what it takes to run a step again, and what came of its first run."""

    number: int
    batch: Batch
    is_logged: bool
    scheduled_options: list[dict[str, Any]]
    loss: Tensor
    own_loss: Tensor
    grad_norm: Tensor

    def having(self, result: StepResult) -> "_Step":
        return self._replace(loss=result.loss, own_loss=result.own_loss, grad_norm=result.grad_norm)


class Replays:
    """All ranks call each method together."""

    def __init__(self, trainer: Trainer, checks: DeviceChecks, watchdog: Watchdog, warn: Warn):
        self._trainer = trainer
        self._checks = checks
        self._watchdog = watchdog
        self._warn = warn
        self._steps: list[_Step] = []
        trainer.guard.holds_bad_steps = trainer.spec.guards.corruption_check_interval is not None

    @property
    def is_full(self) -> bool:
        """Says that it is time to catch up, as the batches that are kept take memory."""
        return len(self._steps) >= _MOST_KEPT_STEPS

    def keep(self, batch: Batch, is_logged: bool, result: StepResult) -> None:
        """Keeps the step that the trainer has just made, until its verdict is known."""
        step, options = self._trainer.step, self._trainer.optimizers.scheduled_options()
        results = result.loss, result.own_loss, result.grad_norm
        self._steps.append(_Step(step, batch, is_logged, options, *results))

    def catch_up(self) -> StepResult | None:
        """Reads the verdicts so far, which waits for the device, and makes up for held steps.

        Returns the latest step's new result, if that has been run again. It raises `Corruption` if
        a device was at fault.
        """
        guard, result = self._trainer.guard, None
        held = guard.catch_up(self._warn)
        steps = [step for step in self._steps if held and step.number >= held]
        self._steps.clear()
        if steps:
            result = self._examine(steps[0])
        for step in steps[1:]:
            result = self._repeat(step)
            if guard.catch_up(self._warn):
                result = self._examine(step.having(result))
        if bad := min([*guard.take_bad_steps(), *(step.number for step in steps)], default=0):
            self._notify(bad)
        return result

    def _notify(self, step: int) -> None:
        spec = self._trainer.spec
        if self._trainer.world.rank == 0:
            message = f"The loss or gradient of step {step} has spiked, or was not finite."
            notify(spec.job, spec.guards, "spike", message, step=step)

    def _examine(self, step: _Step) -> StepResult:
        """Replays the step that the guard is holding, and returns the result that counts."""
        guard = self._trainer.guard
        self._checks.check_known_answer()
        losses = self._losses_by_data_rank(step.own_loss)
        traded = self._trade_batches(step, losses) if len(losses) > 1 else None
        guard.release(step.number)
        result = self._repeat(step)
        first = step.loss.item(), step.grad_norm.item()
        second = result.loss.item(), result.grad_norm.item()
        if any(map(_differ, first, second)):
            again = self._losses_by_data_rank(result.own_loss)
            odd = [
                rank for rank, pair in enumerate(zip(losses, again, strict=True)) if _differ(*pair)
            ]
            detail = (
                f"step {step.number} gave a loss of {first[0]:.4g} and a gradient norm of "
                f"{first[1]:.4g}, and then from the same weights and data {second[0]:.4g} and "
                f"{second[1]:.4g}"
            )
            raise self._corruption(step, detail, odd)
        if traded:
            raise traded
        self._warn(
            f"Step {step.number} gave a loss of {first[0]:.4g} and a gradient norm of "
            f"{first[1]:.4g} in a replay too, so the likely cause is its data or the weights."
        )
        if all(map(math.isfinite, first)):
            guard.expect_more_spikes(step.number)
        guard.catch_up(self._warn)
        return result

    def _trade_batches(self, step: _Step, losses: list[float]) -> Corruption | None:
        """Runs the step with the worst batch on another device, and says if its loss changes."""
        trainer, own_rank = self._trainer, self._trainer.mesh.data_rank
        suspect = max(range(len(losses)), key=lambda rank: _badness(losses[rank]))
        witness = (suspect + len(losses) // 2) % len(losses)  # It is likely on another node.
        partners = {suspect: witness, witness: suspect}
        batch, offered = step.batch, {}
        if own_rank in partners:
            seeds = {"dropout_seeds": trainer.dropout_seeds(batch)}
            arrays = (
                {**batch.arrays, **seeds} if trainer.model.dropout_seeds.is_needed else batch.arrays
            )
            offered[partners[own_rank]] = arrays, batch.sources
        if received := trainer.world.all_reduce(offered, operator.or_).get(own_rank):
            batch = replace(batch, arrays=received[0], sources=received[1])
        result = self._repeat(step._replace(batch=batch))
        trainer.guard.catch_up(self._warn)
        own, other = losses[suspect], self._losses_by_data_rank(result.own_loss)[witness]
        if not _differ(own, other):
            return None
        wrong, worse, better = (suspect, own, other)
        if _badness(other) > _badness(own):
            wrong, worse, better = (witness, other, own)
        detail = (
            f"a batch of step {step.number} added {worse:.4g} to the loss on one device, and "
            f"{better:.4g} on another"
        )
        return self._corruption(step, detail, [wrong])

    def _repeat(self, step: _Step) -> StepResult:
        return self._trainer.repeat_step(
            step.number, step.scheduled_options, step.batch, step.is_logged, self._watchdog.beat
        )

    def _losses_by_data_rank(self, own_loss: Tensor) -> list[float]:
        mesh, world = self._trainer.mesh, self._trainer.world
        dims = mesh.dims
        shares = np.array(world.gather(own_loss.item())).reshape(dims.pp, dims.dp, -1)
        with np.errstate(invalid="ignore"):  # Infinities may cancel.
            return shares.sum((0, 2)).tolist()

    def _corruption(self, step: _Step, detail: str, data_ranks: list[int]) -> Corruption:
        """Suspects the ranks that had a part in those data ranks' losses, if they share a node.

        A longer search with the known answer comes first, as that names the very device.
        """
        self._checks.check_known_answer(EFFORT_OF_A_SEARCH)
        dims, nodes = self._trainer.mesh.dims, self._trainer.world.nodes
        team = math.lcm(dims.cp, dims.ep) * dims.tp  # This many neighbours exchange activations.
        teams = {rank * dims.cp * dims.tp // team for rank in data_ranks}
        suspects = [x for x in range(dims.world) if x % dims.ranks_per_stage // team in teams]
        if len({nodes[rank] for rank in suspects}) != 1:
            return Corruption(step.number, detail, [])
        detail += f", which points to {self._checks.named(suspects)}"
        return Corruption(step.number, detail, suspects)


def _badness(loss: float) -> float:
    return abs(loss) if math.isfinite(loss) else math.inf


def _differ(first: float, second: float) -> bool:
    if not (math.isfinite(first) and math.isfinite(second)):
        return math.isfinite(first) != math.isfinite(second)
    return not math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=_NEGLIGIBLE)
