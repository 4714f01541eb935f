"""Finds the ranks that the others were waiting for when a job hung.

Each rank that can still run answers with what it is doing. The answers are the names of empty files
in the job's folder, as any way through the ranks' own connections may lead through the hung one.
"""

import shutil
import time
from contextlib import suppress
from typing import NamedTuple

from maester.background import in_background
from maester.distributed.activity import current_activity
from maester.distributed.world import World
from maester.hardware.clocks import has_queued_work
from maester.job.evidence import Evidence
from maester.job.folder import JobFolder

_POLL_SECONDS = 0.5
_DEVICE_SECONDS = 1
_SILENT = "silent"
_STATES = {
    _SILENT: "gave no answer",
    "device": "got no answer from its device",
    "passes": "was in a forward or backward pass",
    "update": "was in the update",
    "data": "was reading its data",
    "other": "was busy between steps",
}


class Hang(NamedTuple):
    """Has the outcome of a roll call."""

    speaker: int
    """This is the lowest rank that has answered. It reports for all."""
    evidence: Evidence | None
    """This is None unless all ranks that were not waiting are on one node."""


class RollCall:
    def __init__(self, world: World, job: JobFolder):
        self._world = world
        self._folder = job.stacks(0).with_name("roll-call")
        if world.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def answer(self) -> None:
        with suppress(OSError):
            self._folder.parent.mkdir(exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            (self._folder / f"{self._world.rank}-{self._own_state()}").touch()

    def conclude(self, seconds: float) -> Hang:
        """Waits up to that long for the other ranks' answers, and says what follows from them."""
        deadline = time.monotonic() + seconds
        while len(answers := self._answers()) < self._world.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if self._world.size == 1 or self._world.rank not in answers:  # The disk may be the cause.
            return Hang(min(answers, default=0), None)
        return Hang(min(answers), awaited_rank(answers, list(self._world.nodes)))

    def _own_state(self) -> str:
        """A GPU's host runs ahead and then blocks anywhere. If the host is what hangs, the GPU runs
        out of work."""
        try:
            has_work = in_background(has_queued_work, self._world.device).result(_DEVICE_SECONDS)
        except (RuntimeError, TimeoutError):
            return "device"
        return "waiting" if has_work or self._world.tree.is_waiting() else current_activity()

    def _answers(self) -> dict[int, str]:
        with suppress(OSError):
            parts = (each.name.partition("-") for each in self._folder.iterdir())
            return {int(rank): state for rank, _, state in parts if rank.isdecimal()}
        return {}


def awaited_rank(answers: dict[int, str], nodes: list[str]) -> Evidence | None:
    """Names the rank that gave no answer, or else the one that was not waiting.

    Of several on one node it names the lowest, and if they are on several nodes none.
    """
    silent = [rank for rank in range(len(nodes)) if rank not in answers]
    if 0 in silent:  # Its node holds the store, without which others may not have heard the call.
        silent = [rank for rank in silent if nodes[rank] == nodes[0]]
    busy = sorted(rank for rank, state in answers.items() if state != "waiting")
    awaited = silent or [rank for rank in busy if answers[rank] == "device"] or busy
    if len({nodes[rank] for rank in awaited}) != 1 or len(awaited) == len(nodes):
        return None
    rank = awaited[0]
    state = answers.get(rank, _SILENT)
    detail = f"the others were waiting for rank {rank} on {nodes[rank]}, which {_STATES[state]}"
    if len(awaited) > 1:
        detail += f", and for {len(awaited) - 1} more on that node"
    # Between steps rank 0 has chores of its own, such as logging, which may hang on any node.
    is_the_jobs = state == "data" or (state == "other" and rank == 0)
    kind = "program" if is_the_jobs else "hang"
    return Evidence(kind=kind, node=nodes[rank], rank=rank, detail=detail)
