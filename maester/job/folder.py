"""The job folder: the one place that knows its paths."""

import itertools
import json
import os
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maester.config import Config, load_config, rlrs
from maester.config.keeping import with_kept_settings
from maester.config.loading import CONFIG_FILE, is_job_folder
from maester.errors import UserError
from maester.files import read_json, tail, write_json, writing

EXPORT_STAMP = "maester.json"
# Each checkpoint has these.
STATE_FILE = "state.json"
MANIFEST_FILE = "manifest.json"
JOB_ID_FILE = "job-id"
# A submitted job's folder has these, or its sweep's does.
SCRIPT_FILE = "slurm.sh"
CODE_FOLDER = "code"

SWEEP_FILE = "sweep.json"
FETCHED_FOLDER = ".fetched"
_STATUS_FILE = "status.json"


@dataclass(frozen=True)
class JobFolder:
    root: Path
    checkpoints: Path
    tensorboard: Path
    traces: Path
    snapshots: Path
    id: str | None = None
    """This is the job's identity, once it has claimed the folder."""

    @classmethod
    def of(cls, config: Config) -> "JobFolder":
        root = Path(config.dump_dir, config.job_name).resolve()
        return cls(
            root,
            checkpoints=root / config.checkpoint_folder,
            tensorboard=root / config.save_tb_folder,
            traces=root / config.traces_folder,
            snapshots=root / config.memory_snapshot_folder,
        )

    def moved_to(self, root: Path) -> "JobFolder":
        return JobFolder(
            root,
            checkpoints=root / self.checkpoints.relative_to(self.root),
            tensorboard=root / self.tensorboard.relative_to(self.root),
            traces=root / self.traces.relative_to(self.root),
            snapshots=root / self.snapshots.relative_to(self.root),
            id=self.id,
        )

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.root / "samples.jsonl"

    @property
    def owed_evaluation(self) -> Path:
        return self.root / ".evaluation.json"

    @property
    def history(self) -> Path:
        return self.root / "history.jsonl"

    def rolled_back(self, number: int) -> tuple[Path, Path]:
        """Returns the folders in which that rollback sets aside checkpoints, and all else.

        They are two because the checkpoints may have a disk of their own.
        """
        return self.checkpoints / f"rolled-back-{number}", self.root / f"rolled-back-{number}"

    @property
    def export(self) -> Path:
        return self.root / "export"

    @property
    def compiled(self) -> Path:
        return self.root / ".compiled"

    @property
    def wandb_id(self) -> Path:
        return self.root / "wandb" / "run_id"

    @property
    def attempts(self) -> Path:
        return self.root / "attempts.json"

    @property
    def evidence(self) -> Path:
        return self.root / "logs" / "evidence"

    @property
    def exclusions(self) -> Path:
        """This file tells `slurm.sh` which nodes SLURM is to keep the job off."""
        return self.root / "logs" / ".exclusions"

    @property
    def timeline(self) -> Path:
        return self.root / "timeline.jsonl"

    @property
    def notify_log(self) -> Path:
        return self.root / "logs" / "notify.log"

    @property
    def has_saved(self) -> Path:
        """This file exists once the job has had a checkpoint, so that their loss is noticed."""
        return self.root / ".has-saved"

    @property
    def stop_file(self) -> Path:
        return self.root / "STOP"

    def stacks(self, rank: int) -> Path:
        return self.root / "logs" / f"stacks-rank{rank}.txt"

    def log(self, rank: int) -> Path:
        return self.root / "logs" / f"rank{rank}.log"

    def trace(self, step: int, rank: int) -> Path:
        return self.traces / f"step-{step}" / f"rank{rank}.json"

    def snapshot(self, step: int, rank: int) -> Path:
        return self.snapshots / f"step-{step}" / f"rank{rank}.pickle"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def temporary_mark(self, step: int) -> Path:
        """This file exists if only the clock saved that step, which goes once there is a newer."""
        return _temporary_mark(self.checkpoint(step))

    def earlier_export(self, step: int) -> Path:
        return self.root / f"export-step-{step}"

    def saved_steps(self) -> list[int]:
        """Returns the steps that have a finished checkpoint, oldest first."""
        return sorted(step_folders(self.checkpoints))

    def set_aside(self) -> list[Path]:
        """Returns the checkpoints that were found damaged."""
        return sorted(self.checkpoints.glob("damaged-step-*"))

    def place_aside(self, step: int) -> Path:
        """Returns an unused path to which that step's damaged checkpoint can be moved."""
        path = self.checkpoints / f"damaged-step-{step}"
        numbers = itertools.count(1)
        while path.exists():
            path = self.checkpoints / f"damaged-step-{step}.{next(numbers)}"
        return path

    def write_status(self, state: str, reason: str | None = None, step: int | None = None) -> None:
        where = {"host": socket.gethostname(), "pid": os.getpid(), "time": round(time.time())}
        status = {"format_version": 1, "state": state, "reason": reason, "step": step, **where}
        with suppress(UserError):  # A damaged file must not keep the job from running.
            starts = (self.read_status() or {}).get("starts", [])
            status["starts"] = [*starts, step] if state == "running" and not reason else starts
        with writing(self.root / _STATUS_FILE):
            write_json(self.root / _STATUS_FILE, status)

    def read_status(self) -> dict[str, Any] | None:
        path = self.root / _STATUS_FILE
        return read_json(path) if path.is_file() else None

    def last_metrics(self) -> list[dict[str, Any]]:
        """Returns the last lines of metrics.jsonl, without reading all of the file."""
        lines = []
        for line in tail(self.metrics).splitlines():
            with suppress(ValueError):  # The first and last may be cut.
                parsed = json.loads(line)
                if isinstance(parsed, dict):
                    lines.append(parsed)
        return lines

    def last_step(self) -> int:
        """Returns the last step that the job has logged or saved."""
        lines = self.last_metrics()
        logged = lines[-1].get("step", 0) if lines else 0
        return max(0, logged, *self.saved_steps())

    def has_begun(self) -> bool:
        """Says whether the job has ever run, and has not only been written by `maester submit`."""
        return bool(self.read_status() or self.attempts.exists() or self.saved_steps())

    def require_ours(self) -> None:
        """Refuses a folder of rlrs/maester, whose checkpoints would look damaged to this code."""
        path = self.root / CONFIG_FILE
        if path.is_file() and rlrs.is_theirs(read_json(path)):
            raise UserError(f"{self.root} is a job of rlrs/maester. Give another job_name.")

    def saved_config(self) -> Config | None:
        """Returns the resolved config of the job's latest start, if there has been one."""
        return load_config(self.root) if (self.root / CONFIG_FILE).is_file() else None


def earlier_config(config: Config) -> Config | None:
    """Returns the stored config of the job, if that has a checkpoint to go on from."""
    job = JobFolder.of(config)
    return job.saved_config() if job.saved_steps() else None


def as_resumed(config: Config) -> Config:
    """Returns the config with the values that its job keeps, if that has begun."""
    earlier = earlier_config(config)
    return with_kept_settings(config, earlier) if earlier else config


def keep_checkpoints(names: Iterable[str]) -> None:
    """Makes other jobs keep those of their temporary checkpoints that have one of these paths."""
    for name in names:
        with suppress(OSError):
            _temporary_mark(Path(name).resolve()).unlink()


def _temporary_mark(checkpoint: Path) -> Path:
    return checkpoint.parent / f".{checkpoint.name}.temporary"


def packing_cache(config: Config) -> Path:
    """Returns the folder of packed conversations. It is beside the jobs, so a sweep shares it."""
    return Path(config.dump_dir, ".packed").resolve()


def fetched_weights(config: Config) -> Path:
    """Returns the folder of weights from buckets. A job that is such a copy is in that already."""
    dump_dir = Path(config.dump_dir).resolve()
    above = (each for each in (dump_dir, *dump_dir.parents) if each.name == FETCHED_FOLDER)
    return next(above, dump_dir / FETCHED_FOLDER)


def task_copies(config: Config) -> Path:
    """Returns the folder of the tasks' data sets. It is beside the jobs, so all nodes see it."""
    return Path(config.dump_dir, ".tasks").resolve()


def slurm_log(root: Path, slurm_job: str) -> Path:
    return root / "logs" / f"slurm-{slurm_job}.out"


def step_folders(folder: Path) -> dict[int, Path]:
    """Maps each step to its `step-N` folder within `folder`."""
    try:
        names = {path: re.fullmatch(r"step-(\d+)", path.name) for path in folder.iterdir()}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None
    return {int(name[1]): path for path, name in names.items() if name}


def is_checkpoint(path: Path) -> bool:
    is_damaged_one = (path / MANIFEST_FILE).is_file() and not (path / CONFIG_FILE).exists()
    return (path / STATE_FILE).is_file() or is_damaged_one


def job_folder_of(checkpoint: Path) -> Path | None:
    """Finds the job of a checkpoint, which may be in a subfolder of the job's checkpoints."""
    places = (*checkpoint.absolute().parents[1:3], *checkpoint.resolve().parents[1:3])
    return next(filter(is_job_folder, places), None)


def find_checkpoints(path: Path, damaged_too: bool = False) -> list[Path]:
    """Lists `path` if it is a checkpoint, or a job folder's checkpoints from the oldest on."""
    if is_checkpoint(path):
        return [path]
    if not is_job_folder(path):
        return []
    job = JobFolder.of(load_config(path))
    found = [*(job.set_aside() if damaged_too else []), *map(job.checkpoint, job.saved_steps())]
    if not found:
        raise UserError(f"The job {path} has no checkpoint.")
    return found
