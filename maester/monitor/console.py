"""Lines for people: on the screen and in `logs/`. On a terminal, above a progress bar."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import progress
from rich.console import Console as Terminal


class Console:
    def __init__(self, log: Path | None, on_screen: bool):
        if log:
            log.parent.mkdir(exist_ok=True)
        self._log = log.open("a", buffering=1, encoding="utf-8") if log else None
        self._on_screen = on_screen
        self._bar: progress.Progress | None = None

    def say(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"
        if self._log:
            with suppress(OSError):  # A full disk is for the next save to report.
                self._log.write(f"{line}\n")
        with _even_if_nobody_reads():
            if self._bar:
                self._bar.console.print(text, markup=False, highlight=False)
            elif self._on_screen:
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
        if self._log:
            with suppress(OSError):
                self._log.close()


@contextmanager
def _even_if_nobody_reads() -> Iterator[None]:
    """Ctrl-C ends a `| tee` at once, and the job has yet to save."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
