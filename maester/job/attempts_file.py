"""`attempts.json`, which has a record of each time that SLURM has run a job."""

from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from maester.errors import UserError
from maester.files import read_stored, write_stored
from maester.job.evidence import Evidence
from maester.job.folder import JobFolder

FORMAT_VERSION = 2
"""Version 1 lacks all that concerns nodes, and is read with the defaults for that."""

Outcome = Literal[
    "running",
    "finished",
    "time limit",
    "preempted",
    "crashed",
    "bad node",
    "outage",
    "cancelled",
    "failed",
]


class Attempt(BaseModel):
    slurm_job: str
    queued: int | None = None
    """This is when the job was submitted or requeued for this attempt."""
    began: int
    first_step: int
    """This is the step of the newest checkpoint when the attempt began."""
    nodes: str = ""
    """These are the attempt's nodes in the order of their ranks, between commas."""
    ranks_per_node: int = 1
    avoided_by_owner: list[str] = []
    """SLURM was told to keep the job off these nodes, as by `--exclude` among a site's options."""
    spare_nodes: int | None = None
    """The partition had this many more nodes that the job could use, if SLURM has said so."""
    ended: int | None = None
    last_step: int | None = None
    outcome: Outcome = "running"
    error: str | None = None
    blamed: list[str] = []
    """These nodes were first at fault."""
    evidence: list[Evidence] = []
    excluded: list[str] = []
    """The job does without these nodes from the end of this attempt on."""
    readmitted: list[str] = []
    """From then on it may use these again."""
    refused_allocations: int = 0
    """This often since, SLURM has started the job on an excluded node."""
    earlier_status: dict[str, Any] | None = None
    """This is what `status.json` held when the attempt began, and so is not about the attempt."""

    @property
    def has_progressed(self) -> bool:
        return (self.last_step or 0) > self.first_step

    def evidence_against(self, node: str) -> Evidence:
        return next(each for each in self.evidence if each.node == node)


def read_attempts(job: JobFolder) -> list[Attempt]:
    if not job.attempts.exists():
        return []
    try:
        return [Attempt(**each) for each in read_stored(job.attempts, FORMAT_VERSION)["attempts"]]
    except (ValidationError, KeyError, TypeError):
        raise UserError(f"{job.attempts} is damaged. Restore or remove it.") from None


def write_attempts(job: JobFolder, attempts: list[Attempt]) -> None:
    dumped = [
        each.model_dump(exclude_defaults=True) | {"outcome": each.outcome} for each in attempts
    ]
    write_stored(job.attempts, FORMAT_VERSION, {"attempts": dumped})


def of_the_latest_submission(attempts: list[Attempt]) -> list[Attempt]:
    """Returns the attempts that count for retries and exclusions. A submission starts afresh."""
    return [each for each in attempts if each.slurm_job == attempts[-1].slurm_job]
