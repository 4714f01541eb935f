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
    """Describes an unfinished SLURM job, or one task of a job array."""

    id: str
    state: str
    """This is SLURM's word, such as PENDING or RUNNING."""
    reason: str
    folder: Path


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch here. Run this on a cluster's login node and outside any "
            "container, or add --dry-run to only write the job."
        )


def sbatch(script: Path, environment: dict[str, str], *options: str) -> str:
    """Submits the script, and returns the SLURM job's id."""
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
    """Returns the unfinished SLURM jobs of a job's or sweep's folder, also from a plain sbatch."""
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
        fields = line.split("\t")
        if len(fields) != 6 or not fields[5].endswith(f"/{SCRIPT_FILE}"):
            continue
        slurm_job, state, array_index, reason, work_dir, _ = fields
        job_folder = Path(work_dir)
        if array_index.isdecimal():  # It is a point of a sweep.
            job_folder /= f"{int(array_index):03}"
        if folder in (job_folder, Path(work_dir)):
            found.append(Queued(slurm_job, state, reason, job_folder))
    return found


def queued_if_known(folder: Path, otherwise: str) -> list[Queued] | None:
    """Returns the folder's SLURM jobs. If `squeue` fails, it warns and returns None.

    `otherwise` ends that warning, and says what the caller does without the answer.
    """
    try:
        return queued(folder)
    except QueueUnknown as error:
        warn(f"{error} {otherwise}")
        return None


def refuse_if_queued(folder: Path, must_know: bool = False) -> None:
    """Raises a `UserError` if the folder has a SLURM job that is waiting or running.

    A failure of `squeue` is an error only if the caller `must_know`. One that holds the folder's
    lock need not, as that keeps out a job that starts meanwhile.
    """
    otherwise = "Going on. If it is queued, the folder's lock keeps it out until this run ends."
    found = queued(folder) if must_know else queued_if_known(folder, otherwise)
    if found:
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
    limits = []
    for line in answer.splitlines():
        name, _, limit = line.strip().partition(" ")
        is_default = name.endswith("*")
        is_meant = name.removesuffix("*") in partitions.split(",") if partitions else is_default
        if is_meant and SLURM_TIME.fullmatch(limit):
            limits.append(limit)
    return limits


def asked_gib_per_rank(options: Iterable[str], ranks_per_node: int, cpus: int) -> float | None:
    """Reads the host memory from sbatch's options, for ranks of one GPU and `cpus` cores.

    Returns None if they do not say, or if they ask for all of a node's memory with a size of 0.
    """
    pattern = r"--mem(-per-gpu|-per-cpu)?[= ]+[\"']?(\d+)([KMGT]?)"
    if not (found := re.findall(pattern, " ".join(options), re.IGNORECASE)):
        return None
    kind, number, unit = found[-1]
    gib = int(number) * 1024 ** "KMGT".index(unit.upper() or "M") / 1024**2
    units_per_rank = {"": 1 / ranks_per_node, "-per-gpu": 1, "-per-cpu": cpus}[kind]
    return (gib * units_per_rank) or None


def allocated_gib_per_rank(ranks_per_node: int) -> float | None:
    """Reads the host memory of the allocation that this process is in, if SLURM has named it."""
    variables = {
        "--mem": "SLURM_MEM_PER_NODE",
        "--mem-per-gpu": "SLURM_MEM_PER_GPU",
        "--mem-per-cpu": "SLURM_MEM_PER_CPU",
    }
    options = [f"{option}={os.environ.get(name)}" for option, name in variables.items()]
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) // ranks_per_node
    return asked_gib_per_rank(options, ranks_per_node, cpus)


def _call(command: list[str], environment: dict[str, str] | None = None) -> str:
    """Returns a SLURM command's output, or raises a `UserError` that quotes its complaint."""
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
