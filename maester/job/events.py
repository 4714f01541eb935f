"""Tells a job's owner what has happened, by running `notify_command` beside the job."""

import atexit
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

from maester.config.settings import GuardSettings
from maester.errors import warn
from maester.job.folder import JobFolder

Event = Literal["start", "failure", "excluded", "slow", "corrupt", "spike", "stall", "end"]

_TIMEOUT_SECONDS = 60
_SECONDS_AT_EXIT = 10
"""A process that is ending waits this long for its commands, which SLURM would end with it."""
_running: dict[subprocess.Popen[bytes], threading.Thread] = {}


def notify(
    job: JobFolder,
    settings: GuardSettings,
    event: Event,
    message: str,
    *,
    step: int | None = None,
    node: str | None = None,
    rank: int | None = None,
) -> None:
    """Starts `notify_command`, if there is one, with the event as JSON on its standard input.

    It returns at once and raises no error. Only one rank should call it for an event.
    """
    if not settings.notify_command:
        return
    content = {
        "event": event,
        "message": message,
        "job": job.root.name,
        "folder": str(job.root),
        "time": round(time.time(), 3),
        "step": step,
        "node": node,
        "rank": rank,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    try:
        # Unlike a pipe, a file never blocks its writer, and stays when this process dies.
        with tempfile.TemporaryFile() as text:
            text.write(f"{json.dumps(content)}\n".encode())
            text.seek(0)
            with _open_log(job) as log:
                process = subprocess.Popen(
                    settings.notify_command,
                    shell=True,
                    stdin=text,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
    except (OSError, ValueError) as error:
        warn(f"notify_command cannot be started for the event {event!r}: {error}.")
        return
    watcher = threading.Thread(target=_watch, args=(process, job, event), daemon=True)
    _running[process] = watcher
    watcher.start()


@atexit.register
def finish_notifying(seconds: float = _SECONDS_AT_EXIT) -> None:
    """Gives the commands that are still running that long in all, and then kills them."""
    deadline = time.monotonic() + seconds
    for process, watcher in list(_running.items()):
        watcher.join(max(0, deadline - time.monotonic()))
        if watcher.is_alive():
            _kill(process)
            watcher.join(1)


def _open_log(job: JobFolder) -> BinaryIO:
    """Opens the commands' log, or nothing: the event may be that the job has lost its folder."""
    with suppress(OSError):
        job.notify_log.parent.mkdir(exist_ok=True)
        return job.notify_log.open("ab")
    return Path(os.devnull).open("ab")


def _watch(process: subprocess.Popen[bytes], job: JobFolder, event: Event) -> None:
    try:
        process.wait(_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        _kill(process)
    if status := process.wait():
        what = "was killed" if status < 0 else f"exited with {status}"
        warn(f"notify_command {what} at the event {event!r}. See {job.notify_log}.")
    del _running[process]


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
