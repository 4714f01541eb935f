"""Lines for people: on the screen and in `logs/`. On a terminal, above a progress bar."""

import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console as Terminal

from maester.errors import drop_unwritten_output, printable
from maester.monitor.appending import AppendOnlyFile, Gaps

_MOST_WAITING = 100


class Console:
    """Writes each line to the log, if there is one, and to stdout if it is `on_screen`."""

    def __init__(self, log: Path | None, on_screen: bool):
        self._log = _Log(log) if log else None
        self._log_gaps = Gaps(str(log), self.warn)
        self._on_screen = on_screen
        self._redirected = _Redirected()
        self._output_gaps = Gaps("stdout", self.warn)
        self._bar: progress.Progress | None = None

    def say(self, text: str) -> None:
        text = printable(text)
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"
        if self._log:
            with self._log_gaps.tolerated():
                self._log.write(f"{line}\n".encode(), is_warning=text.startswith("Warning: "))
        if self._on_screen and _goes_to_a_file():
            with self._output_gaps.tolerated():
                self._redirected.write(f"{line}\n".encode())
        elif self._on_screen:
            with _even_if_nobody_reads():
                if self._bar:
                    self._bar.console.print(text, markup=False, highlight=False, emoji=False)
                else:
                    print(f"{text if sys.stdout.isatty() else line}\n", end="", flush=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def show_progress(self, step: int, steps: int) -> None:
        if self._bar is None and self._on_screen and sys.stdout.isatty():
            columns: list[str | progress.ProgressColumn] = [
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                "ETA",
                progress.TimeRemainingColumn(),
            ]
            # The estimate needs several steps in its period, and a step may take minutes.
            self._bar = progress.Progress(
                *columns, console=Terminal(), speed_estimate_period=1800, refresh_per_second=2
            )
            self._bar.add_task("", total=steps, completed=step)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step)

    def close(self) -> None:
        if self._bar:
            with _even_if_nobody_reads():
                self._bar.stop()
        drop_unwritten_output()


class _Log:
    """Appends whole lines to the log.

    Warnings that do not fit wait for room, as they may be all that tells of the full disk.
    """

    def __init__(self, path: Path):
        self._file = AppendOnlyFile(path)
        self._lock = threading.Lock()
        self._waiting: list[bytes] = []

    def write(self, line: bytes, is_warning: bool) -> None:
        with self._lock:
            try:
                self._file.append(b"".join([*self._waiting, line]))
            except OSError:
                if is_warning and len(self._waiting) < _MOST_WAITING:
                    self._waiting.append(line)
                raise
            self._waiting.clear()


class _Redirected:
    """Writes whole lines to a stdout that is a file.

    Others write to it too, so a line that a full disk has torn is not cut off, but finished before
    the next.
    """

    def __init__(self) -> None:
        self._rest = b""
        self._lock = threading.Lock()

    def write(self, line: bytes) -> None:
        with self._lock:
            sys.stdout.flush()
            self._finish()
            written = os.write(sys.stdout.fileno(), line)
            self._rest = line[written:]
            self._finish()

    def _finish(self) -> None:
        while self._rest:
            written = os.write(sys.stdout.fileno(), self._rest)
            self._rest = self._rest[written:]


def _goes_to_a_file() -> bool:
    is_replaced = sys.stdout is not sys.__stdout__  # A notebook does that.
    return not is_replaced and stat.S_ISREG(os.fstat(1).st_mode)


@contextmanager
def _even_if_nobody_reads() -> Iterator[None]:
    """Discards all output once stdout fails, as when Ctrl-C ends a `| tee` before the job saves."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
