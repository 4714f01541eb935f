"""Keeps a running job's mirror up to date from a thread of rank 0, which no step waits for."""

import math
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from maester.background import in_background
from maester.checkpoint.mirror import HOLDER, Mirror, mirror_url
from maester.checkpoint.store import release_holds, remove_unwanted
from maester.errors import Outage, UserError, first_line
from maester.monitor.console import Console
from maester.resolve.spec import RunSpec
from maester.storage.retrying import set_patience

UPLOADING = "uploading to its mirror"
"""This is the reason in the status of a job that has made its last step, and is still running."""
_POLL_SECONDS = 0.5
_UPDATE_SECONDS = 300
"""Without a new checkpoint, the records go up this often, and a failed update is tried again."""


class Mirroring:
    """Does nothing on other ranks than 0, or for a job without a mirror."""

    def __init__(self, spec: RunSpec, console: Console, is_rank0: bool):
        self._job = spec.job
        self._console = console
        self._settings = spec.checkpoints
        self._patience = spec.config.dataset.max_outage_seconds
        url = mirror_url(spec.config) if is_rank0 else None
        self._mirror = Mirror(url, spec.job, console.say) if url else None
        self._has_ended = threading.Event()
        self._thread: Future[None] | None = None

    def start(self) -> None:
        if self._mirror:
            release_holds(self._job, HOLDER)  # A kill may have left some.
            self._mirror.claim()
            self._thread = in_background(self._follow, self._mirror)

    def enter(self, spec: RunSpec) -> None:
        """Takes the rules of retention of the stage that begins."""
        self._settings = spec.checkpoints

    def finish(self) -> None:
        """Waits until the mirror has all that the job has saved.

        A job that has finished only counts as such once that is so, as nothing else would make up
        for it. Any other does that at its next start.
        """
        if not ((mirror := self._mirror) and self._thread):
            return
        self.close()
        self._thread.result()
        status = self._job.read_status() or {}
        has_finished = status.get("reason") == UPLOADING
        if has_finished:
            set_patience(self._patience)
        try:
            mirror.update(self._settings)
            if has_finished and remove_unwanted(self._job, self._settings):  # An upload held them.
                mirror.update(self._settings)
        except UserError as error:
            if not has_finished:
                return self._warn(mirror, error)
            reason = "an outage of its mirror" if isinstance(error, Outage) else "its mirror"
            with suppress(UserError):
                self._job.write_status("stopped", reason, status["step"])
            raise UserError(
                f"The job has made its last step, but {mirror.url} is not up to date. Start it "
                f"again to finish that. {error}"
            ) from None
        if has_finished:
            self._job.write_status("finished", None, status["step"])
            try:
                mirror.update(self._settings)
            except UserError as error:  # Only that status is missing there.
                self._warn(mirror, error)

    def close(self) -> None:
        """Lets the thread end after any update that is under way."""
        self._has_ended.set()

    def _follow(self, mirror: Mirror) -> None:
        mirrored, updated_at = None, -math.inf
        while not self._has_ended.wait(_POLL_SECONDS):
            try:
                saved = self._job.saved_steps()
                if saved != mirrored or time.monotonic() - updated_at > _UPDATE_SECONDS:
                    mirrored, updated_at = saved, time.monotonic()
                    mirror.update(self._settings)
            except Exception as error:  # Nothing that befalls the mirror may end the job.
                self._warn(mirror, error)

    def _warn(self, mirror: Mirror, error: Exception) -> None:
        self._console.warn(f"The mirror {mirror.url} is not up to date. {first_line(error)}")
