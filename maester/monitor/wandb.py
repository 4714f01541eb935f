"""Weights & Biases: one run across restarts."""

import os
import queue
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb

from maester.config import Config
from maester.errors import Warn, first_line, printable
from maester.files import write_text
from maester.job.folder import SWEEP_FILE, JobFolder

_LOGIN_SECONDS = 30
_INIT_SECONDS = 60
_FINISH_SECONDS = 50
_GRACE_SECONDS = 10
"""The job waits this much longer than those limits, so that the client can keep them by itself."""
_MOST_WAITING_STEPS = 10_000
_LONGEST_GROUP = 128


class WandB:
    """This `Sink` calls the client only from a thread, as any call can block for ever."""

    def __init__(self, config: Config, warn: Warn):
        self._config = config
        self._warn = warn
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        """The thread logs these, and finishes the run when it takes a None."""
        self._has_started = threading.Event()
        self._is_open = False
        self._job_has_failed = False
        self._has_given_up = False
        self._thread = threading.Thread(target=self._send, name="wandb", daemon=True)
        self._thread.start()
        self._has_started.wait(_LOGIN_SECONDS + _INIT_SECONDS + _GRACE_SECONDS)

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        if self._rows.qsize() >= _MOST_WAITING_STEPS:
            self._give_up(f"it is {_MOST_WAITING_STEPS:,} lines behind")
        if not self._has_given_up:
            self._rows.put({"step": step} | {printable(key): x for key, x in metrics.items()})

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        rows = [[step, *map(printable, each)] for each in samples]
        self.write(step, {"samples": wandb.Table(["step", "prompt", "text"], rows)})

    def close(self, failed: bool) -> None:
        self._job_has_failed = failed
        self._rows.put(None)
        seconds = _FINISH_SECONDS + _GRACE_SECONDS
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._give_up(f"it did not finish in {seconds} s. `wandb sync` uploads what is left")
        if self._has_given_up and (self._thread.is_alive() or self._is_open):
            # This first withdraws the client's exit hook, which would wait just as long.
            teardown = threading.Thread(target=_tear_down, daemon=True)
            teardown.start()
            teardown.join(_GRACE_SECONDS)

    def _send(self) -> None:
        try:
            run = _open_run(self._config)
            self._is_open = True
            # W&B drops what is logged for a step that it has passed, so ours is a metric.
            run.define_metric("*", step_metric="step")
            self._has_started.set()
            while row := self._rows.get():
                run.log(row)
            run.finish(exit_code=int(self._job_has_failed))
            self._is_open = False
        except Exception as error:
            self._give_up(first_line(error))
        finally:
            self._has_started.set()

    def _give_up(self, reason: str) -> None:
        if not self._has_given_up:
            self._has_given_up = True
            self._warn(f"Training goes on without W&B, which failed: {reason}")


def _tear_down() -> None:
    with suppress(Exception):
        wandb.teardown(exit_code=1)


def _open_run(config: Config) -> Any:
    """Starts the job's run, or resumes the one whose id the job's folder holds."""
    job = JobFolder.of(config)
    if not job.wandb_id.exists():
        job.wandb_id.parent.mkdir(exist_ok=True)
        write_text(job.wandb_id, uuid.uuid4().hex[:12])
    settings = wandb.Settings(
        console="off",
        quiet=True,
        login_timeout=_LOGIN_SECONDS,
        init_timeout=_INIT_SECONDS,
        finish_timeout=_FINISH_SECONDS,
        finish_timeout_raises=True,
    )
    return wandb.init(
        entity=config.wandb_entity,
        project=config.wandb_choice("wandb_project") or config.wandb_project,
        mode=config.wandb_choice("wandb_mode"),
        name=os.environ.get("WANDB_NAME") or printable(config.job_name),
        group=os.environ.get("WANDB_RUN_GROUP") or _sweep_of(job.root),
        id=job.wandb_id.read_text().strip(),
        resume="allow",  # Offline it is recorded, so that `wandb sync` appends.
        dir=job.root,
        config=config.model_dump(exclude={"notify_command"}),  # It may have a secret address.
        settings=settings,
    )


def _sweep_of(job: Path) -> str | None:
    """Returns the name of the sweep of which the job is a point, if it is one."""
    is_point = job.name.isdecimal() and (job.parent / SWEEP_FILE).is_file()
    return printable(job.parent.name)[:_LONGEST_GROUP] if is_point else None
