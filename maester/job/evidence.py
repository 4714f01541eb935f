"""What the ranks have seen go wrong, kept as small files for whoever decides on the next attempt.

A rank may die right after it has seen something, and so may the others. So each writes a file of
its own, and needs no other rank for that.
"""

import os
import shutil
import time
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field

from maester.errors import UserError
from maester.files import read_stored, write_stored
from maester.job.folder import JobFolder
from maester.launcher import SUBMITTED

FORMAT_VERSION = 1
_REPLACEABLE = ".replaceable"

Kind = Literal["corrupt", "slow", "hang", "preflight", "crash", "program", "lost"]
"""A node has computed wrong numbers, has stayed slow, has kept the others waiting until a timeout,
has failed a test of preflight, or has had an error that a broken node can cause. `program` is an
error that comes from the config, the data or the code, and so speaks for the node. `lost` is one
that only follows from the end of another rank."""


class Evidence(BaseModel):
    """Describes one thing that was seen of one node."""

    kind: Kind
    node: str
    """This is the node's `launcher.node_name()`, by which SLURM knows it."""
    rank: int | None = None
    detail: str
    """This says what was seen, with its figures, in a clause without a full stop."""
    step: int | None = None
    time: float = Field(default_factory=lambda: round(time.time(), 3))

    def __str__(self) -> str:
        is_named = self.rank is None or f"rank {self.rank} " in self.detail
        rank = "" if is_named else f" at rank {self.rank}"
        return f"{self.node} ({self.kind}{rank}: {self.detail})"


def record(job: JobFolder, evidence: Evidence, witness: int) -> None:
    """Keeps what the rank `witness` has seen. Any thread may call it, and it raises no error."""
    with suppress(OSError):
        job.evidence.parent.mkdir(exist_ok=True)  # A job's folder that has moved stays away.
        job.evidence.mkdir(exist_ok=True)
        path = job.evidence / f"{evidence.kind}-of-rank{evidence.rank}-by-rank{witness}.json"
        write_stored(path, FORMAT_VERSION, evidence.model_dump(exclude_none=True))


def read_evidence(job: JobFolder) -> list[Evidence]:
    """Returns what has been recorded since the attempt began, from the earliest on."""
    found = []
    for path in sorted(job.evidence.glob("*.json")):
        with suppress(UserError, ValueError):  # A broken node may have written it.
            found.append(Evidence(**read_stored(path, FORMAT_VERSION)))
    return sorted(found, key=lambda each: each.time)


def start_afresh(job: JobFolder, can_replace_a_node: bool) -> None:
    """Drops the last attempt's evidence, and tells the next one's ranks what they can hope for."""
    shutil.rmtree(job.evidence, ignore_errors=True)
    if can_replace_a_node:
        with suppress(OSError):
            job.evidence.mkdir(parents=True, exist_ok=True)
            (job.evidence / _REPLACEABLE).touch()


def can_replace_a_node(job: JobFolder) -> bool:
    """Says whether the job would get another node if it stopped now with evidence against one."""
    return SUBMITTED in os.environ and (job.evidence / _REPLACEABLE).exists()
