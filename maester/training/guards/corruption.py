"""Checks that no device computes wrong numbers, now and then and before each checkpoint.

So a checkpoint is only written of steps that have passed, and the newest is the one to go back to.
"""

import operator
from collections.abc import Sequence

import torch

from maester.training.guards.known_answer import matmul_errors
from maester.training.guards.replicas import checksum, odd_replicas, replica_set
from maester.training.trainer import Trainer

_EFFORT_BEFORE_A_SAVE = 8
EFFORT_OF_A_SEARCH = 64
"""Once something is known to be wrong, the known answer is repeated this many times as often."""


class Corruption(Exception):
    """All ranks raise this together. Nothing that the job holds in memory may be saved."""

    def __init__(self, step: int, detail: str, suspects: Sequence[int]):
        super().__init__(detail)
        self.step = step
        self.suspects = suspects
        """The fault lies with one or more of these ranks. None are named if it could be any."""


class DeviceChecks:
    """All ranks call each method together, and it raises `Corruption` if a check fails."""

    def __init__(self, trainer: Trainer):
        self._trainer = trainer
        self._interval = trainer.spec.guards.corruption_check_interval
        self._passed_step: int | None = None
        self._passed_effort = 0
        self._is_exact = True
        """This is false if the devices' library rounds the known answer in a way of its own."""

    def run_if_due(self) -> None:
        if self._interval and self._trainer.step >= (self._passed_step or 0) + self._interval:
            self.run()

    def run_before_a_save(self) -> None:
        self.run(_EFFORT_BEFORE_A_SAVE)

    def run(self, effort: int = 1) -> None:
        """Checks the known answer and the replicas, unless this step has passed that already."""
        step = self._trainer.step
        if not self._interval or (step == self._passed_step and effort <= self._passed_effort):
            return
        self.check_known_answer(effort)
        if self._trainer.mesh.dims.dp_replicate > 1:
            self._compare_replicas()
        self._passed_step = step
        self._passed_effort = effort

    def check_known_answer(self, effort: int = 1) -> None:
        trainer, world = self._trainer, self._trainer.world
        precision = getattr(torch, trainer.settings.mixed_precision_param)
        own = matmul_errors(world.device, precision, trainer.step, effort)
        count = own.inexact if self._is_exact else own.beyond_rounding
        wrong = world.all_reduce({world.rank: count} if count else {}, operator.or_)
        if len(wrong) == world.size and self._is_exact and self._passed_step is None:
            self._is_exact = False  # What all devices do from the start is no fault of one.
            self.check_known_answer(effort)
        elif wrong:
            ranks = sorted(wrong)
            detail = f"{self.named(ranks)} got {sum(wrong.values()):,} number(s) of a matmul wrong"
            raise Corruption(trainer.step, detail, ranks)

    def named(self, ranks: Sequence[int]) -> str:
        shown = [f"rank {rank} on {self._trainer.world.nodes[rank]}" for rank in ranks[:2]]
        if len(ranks) > 2:
            return f"{', '.join(shown)} and {len(ranks) - 2} more"
        return " and ".join(shown)

    def _compare_replicas(self) -> None:
        trainer, world = self._trainer, self._trainer.world
        own = replica_set(world.rank, trainer.mesh.dims, world.device), checksum(trainer.optimizers)
        checksums = world.gather_on_rank0(own)
        if odd := world.from_rank0(lambda: odd_replicas(checksums)):
            self.check_known_answer(EFFORT_OF_A_SEARCH)  # Of two replicas, either may be wrong.
            detail = f"the weights or moments of {self.named(odd)} differ from a replica's"
            raise Corruption(trainer.step, detail, odd)
