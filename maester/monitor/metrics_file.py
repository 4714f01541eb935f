"""metrics.jsonl, which can take gigabytes, and samples.jsonl: a line for each step, in order."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from maester.errors import Warn
from maester.files import sync, write_bytes
from maester.monitor.appending import AppendOnlyFile, Gaps

SAMPLES_VERSION = 1
_BLOCK_BYTES = 2**16


class MetricsFile:
    """This `Sink` appends a JSON line for each step, and keeps only whole lines on a full disk.

    It first drops the lines after `steps_done`, for which it reads only the end of the file.
    """

    def __init__(self, path: Path, steps_done: int, warn: Warn):
        self._path = path
        self._file = AppendOnlyFile(path)
        self._gaps = Gaps(path, warn)
        self._last_step = steps_done
        self._line_break = b""
        """This goes before the next line, and is a line break if the file's last lacks its own."""
        with self._gaps.tolerated():
            if path.exists():
                end, self._line_break = _end_of(path, steps_done) if steps_done else (0, b"")
                self._file.truncate(end)
            self._file.append(b"")

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        """Appends the step's line. More metrics of the last step are merged into its line."""
        line = {"step": step, **{key: _finite(x) for key, x in metrics.items()}}
        with self._gaps.tolerated():
            old = last_line(self._path) if step == self._last_step else {}
            if old.get("step") == step:
                start, _ = _end_of(self._path, step - 1)
                self._file.replace_from(start, f"{json.dumps(old | line)}\n".encode())
            else:
                self._file.append(self._line_break + f"{json.dumps(line)}\n".encode())
            self._line_break = b""
            self._last_step = step

    def close(self, failed: bool) -> None:
        pass


class SamplesFile:
    """This `Sink` writes samples.jsonl, which it creates only when there are samples."""

    def __init__(self, path: Path, steps_done: int, warn: Warn):
        self._open = cache(partial(MetricsFile, path, steps_done, warn))
        if path.exists():
            self._open()

    def write_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        found = [{"prompt": prompt, "text": text} for prompt, text in samples]
        self._open().write(step, {"format_version": SAMPLES_VERSION, "samples": found})

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        pass

    def close(self, failed: bool) -> None:
        pass


def last_line(path: Path, having: str = "step") -> dict[str, Any]:
    """Returns the last whole line that has that key, or {} if there is none."""
    key = json.dumps(having).encode()
    with suppress(FileNotFoundError), path.open("rb") as file:
        lines = (_parsed(text) for _, text in _lines_backwards(file) if key in text)
        return next(filter(None, lines), {})
    return {}


def starting_scores(path: Path) -> dict[str, Any]:
    """Returns the validation of the starting weights: a first line that has no training loss."""
    first = next(read_lines(path), {})
    return {} if "loss" in first else first


def change_since(starting: float | None, loss: float) -> str:
    """Returns what to show after a validation loss, if the starting weights had one."""
    return f" ({loss / starting - 1:+.1%} since the start)" if starting else ""


def scores_among(keys: Iterable[str]) -> list[str]:
    """Returns the keys that are task scores. A validation source differs by having a loss."""
    sources = {key: key.rpartition("/")[0] for key in keys if key.startswith("eval/")}
    return [key for key, source in sources.items() if f"{source}/loss" not in sources]


def of_named_tasks(scores: list[str], tasks: Collection[str]) -> list[str]:
    """Returns the scores of the `tasks` themselves, without those of a group's members.

    If one of the tasks has no score of its own, it returns all scores.
    """
    named = [key for key in scores if key.split("/")[1] in tasks]
    return named if tasks and {key.split("/")[1] for key in named} == {*tasks} else scores


def _end_of(path: Path, step: int) -> tuple[int, bytes]:
    """Returns the offset at which the lines up to that step end, and any missing line break."""
    with path.open("rb") as file:
        for start, text in _lines_backwards(file):
            if (line := _parsed(text)) and line["step"] <= step:
                return start + len(text), b"" if text.endswith(b"\n") else b"\n"
    return 0, b""


def move_lines_after(path: Path, step: int, aside: Path) -> None:
    """Moves the lines after that step to `aside`. They leave only once they are safe in there."""
    if path.exists() and (end := _end_of(path, step)[0]) < path.stat().st_size:
        aside.parent.mkdir(exist_ok=True)
        with path.open("rb") as file:
            file.seek(end)
            write_bytes(aside, file.read())
        sync(aside.parent)
        os.truncate(path, end)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines one at a time, without any that a kill has cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parsed, file))


def _finite(value: Any) -> Any:
    """Returns None for a number that is not finite, which JSON cannot hold."""
    return value if isinstance(value, list | str) or math.isfinite(value) else None


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line: dict[str, Any] = json.loads(text)
        return line | {"step": int(line["step"])}
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yields each line's offset and bytes, from the last line to the first."""
    start = file.seek(0, os.SEEK_END)
    rest = b""
    while start:
        size = min(start, max(_BLOCK_BYTES, len(rest)))
        start = file.seek(start - size)
        block = file.read(size) + rest
        end = start + len(block)
        lines = block.splitlines(keepends=True)
        rest = lines.pop(0) if start else b""  # It may begin in the block before.
        for line in reversed(lines):
            end -= len(line)
            yield end, line
