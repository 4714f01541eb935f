"""`timeline.jsonl`, in which rank 0 notes from when on the job does what.

Unlike the metrics, it keeps what a restart repeats, and so shows where the wall time went.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, get_args

from maester.files import pop_format_version, tail
from maester.job.folder import JobFolder
from maester.monitor.appending import AppendOnlyFile

FORMAT_VERSION = 1
Activity = Literal["starting", "training", "evaluating", "saving", "stopped"]


class Mark(NamedTuple):
    time: float
    activity: str
    """The job does this from then until the next mark."""
    step: int | None = None
    """This many steps are done. It is None while the ranks are not running."""
    is_start: bool = False
    is_logged: bool = False
    """The metrics got the line of this step then."""
    ends_attempt: bool = False


class Timeline:
    """Appends marks to the job's timeline. A full disk loses them, and is no error."""

    def __init__(self, job: JobFolder, is_rank0: bool):
        is_ours = is_rank0 and job.root.exists()  # A folder that has moved must not come back.
        self._file = AppendOnlyFile(job.timeline) if is_ours else None
        self._activity: Activity = "starting"

    def start(self, began: float, step: int) -> None:
        """Notes that the ranks have been starting since that time, to go on after `step`."""
        # The line break ends whatever a kill has left of a line.
        self._write(step, "\n", time=round(began, 3), start=True, format_version=FORMAT_VERSION)

    def switch(self, activity: Activity, step: int | None = None) -> None:
        self._activity = activity
        self._write(step)

    def note_logged(self, step: int) -> None:
        self._write(step, logged=True)

    @contextmanager
    def during(self, activity: Activity, step: int) -> Iterator[None]:
        before = self._activity
        self.switch(activity, step)
        yield
        self.switch(before, step)

    def _write(self, step: int | None, prefix: str = "", **more: Any) -> None:
        line = {"time": round(time.time(), 3), "activity": self._activity, "step": step, **more}
        if self._file:
            with suppress(OSError):
                self._file.append(f"{prefix}{json.dumps(line)}\n".encode())


def read_marks(job: JobFolder, only_the_latest: bool = False) -> list[Mark]:
    """Returns the timeline's marks in order, without any line that is damaged."""
    if not job.timeline.is_file():
        return []
    text = tail(job.timeline) if only_the_latest else job.timeline.read_text(errors="replace")
    marks = []
    for each in text.splitlines():
        with suppress(ValueError, KeyError, TypeError, OverflowError):
            line = json.loads(each)
            if "format_version" in line:
                pop_format_version(line, FORMAT_VERSION, job.timeline)
            if line["activity"] in get_args(Activity):
                step = None if line["step"] is None else int(line["step"])
                flags = ("start" in line, "logged" in line)
                marks.append(Mark(float(line["time"]), line["activity"], step, *flags))
    return marks
