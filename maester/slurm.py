"""Calling SLURM's commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from maester.config.cluster import SLURM_TIME
from maester.errors import UserError, warn
from maester.job.folder import SCRIPT_FILE

_PATIENCE_SECONDS = 300


class QueueUnknown(UserError):
    """`squeue` has failed, as when SLURM's controller is down."""


@dataclass(frozen=True)
class Queued:
    id: str
    state: str
    """Such as PENDING or RUNNING."""
    reason: str
    folder: Path


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch here. Run this on a cluster's login node and outside any "
            "container, or add --dry-run to only write the job."
        )


def sbatch(script: Path, environment: dict[str, str], *options: str) -> str:
    """Returns the job's id."""
    try:
        answer = _call(["sbatch", "--parsable", *options, str(script)], environment)
    except UserError as error:
        raise UserError(
            f"{error} Nothing is queued. Check partition, account, time, num_nodes and the site "
            f"against {script}."
        ) from None
    return answer.strip().splitlines()[-1].partition(";")[0]


def scancel(ids: list[str]) -> None:
    _call(["scancel", *ids])


def queued(folder: Path) -> list[Queued]:
    """The unfinished SLURM jobs of a job's or sweep's folder, however they were submitted."""
    has_script = any((each / SCRIPT_FILE).exists() for each in (folder, folder.parent))
    if not (has_script and shutil.which("squeue")):
        return []
    # A user's own filters would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i\t%T\t%K\t%r\t%Z\t%o"]
    try:
        answer = _call(command, environment)
    except UserError as error:
        raise QueueUnknown(
            f"It is unknown whether {folder} is in SLURM's queue, as {error} Check `squeue`."
        ) from None
    found = []
    for line in answer.splitlines():
        if len(fields := line.split("\t")) == 6 and fields[5].endswith(f"/{SCRIPT_FILE}"):
            job, state, index, reason, place, _ = fields
            own = Path(place, f"{int(index):03}" if index.isdecimal() else "")
            if folder in (own, Path(place)):
                found.append(Queued(job, state, reason, own))
    return found


def queued_if_known(folder: Path, otherwise: str) -> list[Queued] | None:
    """If `squeue` fails, it warns of that and of what happens `otherwise`."""
    try:
        return queued(folder)
    except QueueUnknown as error:
        warn(f"{error} {otherwise}")
        return None


def refuse_if_queued(folder: Path, must_know: bool = False) -> None:
    """One who holds the folder's lock need not know: it keeps out a job that starts meanwhile."""
    otherwise = "Going on. If it is queued, the folder's lock keeps it out until this run ends."
    if found := queued(folder) if must_know else queued_if_known(folder, otherwise):
        raise UserError(
            f"{folder} is {found[0].state.lower()} already, as SLURM job {found[0].id}. To change "
            "it, first run `maester cancel` on it. To run another, set job_name."
        )


def partition_limits(partitions: str | None) -> list[str]:
    """Returns the time limits that SLURM states for those partitions, or for the default one."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SINFO_")}
    try:
        answer = _call(["sinfo", "--noheader", "--all", "--format=%P %l"], environment)
    except UserError:
        return []
    return [
        limit
        for name, _, limit in (line.strip().partition(" ") for line in answer.splitlines())
        if (name.removesuffix("*") in partitions.split(",") if partitions else name.endswith("*"))
        and SLURM_TIME.fullmatch(limit)
    ]


def asked_gib_per_rank(options: Iterable[str], ranks_per_node: int, cpus: int) -> float | None:
    """Reads the host memory from sbatch's options, for ranks of one GPU and `cpus` cores. It is
    None if they do not say, or ask for all of a node's."""
    pattern = r"--mem(-per-gpu|-per-cpu)?[= ]+[\"']?(\d+)([KMGT]?)"
    if not (found := re.findall(pattern, " ".join(options), re.IGNORECASE)):
        return None
    kind, number, unit = found[-1]
    gib = int(number) * 1024 ** "KMGT".index(unit.upper() or "M") / 1024**2
    return gib * {"": 1 / ranks_per_node, "-per-gpu": 1, "-per-cpu": cpus}[kind] or None


def allocated_gib_per_rank(ranks_per_node: int) -> float | None:
    """Reads the host memory of the allocation that this process is in, if SLURM has named it."""
    names = {"mem": "NODE", "mem-per-gpu": "GPU", "mem-per-cpu": "CPU"}
    options = [f"--{x}={os.environ.get(f'SLURM_MEM_PER_{y}')}" for x, y in names.items()]
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) // ranks_per_node
    return asked_gib_per_rank(options, ranks_per_node, cpus)


def _call(command: list[str], environment: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{command[0]} did not answer: {error}.") from None
    if done.returncode:
        said = [line.removeprefix(f"{command[0]}: error: ") for line in done.stderr.splitlines()]
        why = "; ".join(said).rstrip(".") or f"exit status {done.returncode}"
        raise UserError(f"{command[0]} failed: {why}.")
    return done.stdout
