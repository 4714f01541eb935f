"""Weights & Biases: one run across restarts."""

import os
import queue
import tempfile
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
from maester.monitor.appending import Gaps
from maester.monitor.wandb_files import mend

_LOGIN_SECONDS, _INIT_SECONDS, _FINISH_SECONDS = 30, 60, 50
_GRACE_SECONDS = 10
"""For the client to keep those limits by itself."""
_MOST_WAITING_STEPS = 10_000
_ROOM_BYTES = 2**17
"""The client writes in blocks of 32 KiB."""
_LONGEST_GROUP = 128


class WandB:
    """A `Sink`. Any call of the client can block for ever, so all are made by a thread."""

    def __init__(self, config: Config, warn: Warn):
        self._run, self._warn = _Run(config, warn), warn
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._has_started, self._has_failed, self._has_ended = threading.Event(), False, False
        self._thread = threading.Thread(target=self._send, name="wandb", daemon=True)
        self._thread.start()
        self._has_started.wait(_LOGIN_SECONDS + _INIT_SECONDS + _GRACE_SECONDS)

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        if self._rows.qsize() >= _MOST_WAITING_STEPS:
            self._give_up(f"it is {_MOST_WAITING_STEPS:,} lines behind")
        if not self._has_ended:
            self._rows.put({"step": step} | {printable(key): x for key, x in metrics.items()})

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        rows = [[step, *map(printable, each)] for each in samples]
        self.write(step, {"samples": wandb.Table(["step", "prompt", "text"], rows)})

    def close(self, failed: bool) -> None:
        self._has_failed = failed
        self._rows.put(None)
        self._thread.join(seconds := _FINISH_SECONDS + _GRACE_SECONDS)
        if self._thread.is_alive():
            self._give_up(f"it did not finish in {seconds} s. `wandb sync` uploads what is left")
        if self._has_ended and (self._thread.is_alive() or self._run.is_open):
            # This first withdraws the client's exit hook, which would wait just as long.
            teardown = threading.Thread(target=_tear_down, daemon=True)
            teardown.start()
            teardown.join(_GRACE_SECONDS)

    def _send(self) -> None:
        try:
            self._run.open()
            self._has_started.set()
            while row := self._rows.get():
                self._run.log(row)
            self._run.finish(self._has_failed)
        except Exception as error:
            self._give_up(first_line(error))
        finally:
            self._has_started.set()

    def _give_up(self, reason: str) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._warn(f"Training goes on without W&B, which failed: {reason}")


def _tear_down() -> None:
    with suppress(Exception):
        wandb.teardown(exit_code=1)


class _Run:
    """The client never again writes to a file that it once could not write to, and does not say so.
    An offline run is only that file, so after a full disk it goes on in a new one."""

    def __init__(self, config: Config, warn: Warn):
        self._config, self._job = config, JobFolder.of(config)
        self._folder = self._job.wandb_id.parent
        self._gaps = Gaps(self._folder, warn)
        self._client: Any = None
        self._was_full = False

    @property
    def is_open(self) -> bool:
        return self._client is not None

    def open(self) -> None:
        if self._has_room():
            self._connect()

    def log(self, row: dict[str, Any]) -> None:
        if not self.is_open or self._client.offline:
            if not self._has_room():
                return
            if self._was_full:
                self.finish(failed=False)
                self._connect()
        self._client.log(row)

    def finish(self, failed: bool) -> None:
        if self.is_open:
            self._client.finish(exit_code=int(failed))
            self._client = None

    def _has_room(self) -> bool:
        """By trying, as the free space says nothing of a quota."""
        with self._gaps.tolerated():
            self._folder.mkdir(exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder) as probe:
                probe.write(os.urandom(_ROOM_BYTES))
            return True
        self._was_full = True
        return False

    def _connect(self) -> None:
        config, job, self._was_full = self._config, self._job, False
        if not job.wandb_id.exists():
            write_text(job.wandb_id, uuid.uuid4().hex[:12])
        for path in self._folder.glob("offline-run-*/*.wandb"):
            with suppress(Exception):  # A file that is beyond mending must not cost the new one.
                mend(path)
        limits = {"login_timeout": _LOGIN_SECONDS, "init_timeout": _INIT_SECONDS}
        # Older clients lack this one.
        if "finish_timeout" in wandb.Settings.model_fields:
            limits |= {"finish_timeout": _FINISH_SECONDS, "finish_timeout_raises": True}
        self._client = wandb.init(
            entity=config.wandb_entity,
            project=config.wandb_choice("wandb_project") or config.wandb_project,
            mode=config.wandb_choice("wandb_mode"),
            name=os.environ.get("WANDB_NAME") or printable(config.job_name),
            group=os.environ.get("WANDB_RUN_GROUP") or _sweep_of(job.root),
            id=job.wandb_id.read_text().strip(),
            resume="allow",  # Offline it is recorded, so that `wandb sync` appends.
            dir=job.root,
            config=config.model_dump(),
            settings=wandb.Settings(console="off", quiet=True, **limits),
        )
        # W&B drops what is logged for a step that it has passed, so ours is a metric of its own.
        self._client.define_metric("*", step_metric="step")


def _sweep_of(job: Path) -> str | None:
    is_point = job.name.isdecimal() and (job.parent / SWEEP_FILE).is_file()
    return printable(job.parent.name)[:_LONGEST_GROUP] if is_point else None
