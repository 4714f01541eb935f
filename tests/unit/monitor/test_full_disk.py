"""A limit on the size of files stands for a full disk: it too lets a part of a write through."""

import errno
import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maester.config import Config
from maester.job.folder import JobFolder
from maester.monitor import profiling
from maester.monitor.console import Console
from maester.monitor.sinks import open_sinks
from tests.support.jobs import column, metrics_of
from tests.support.ranks import run_alone


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _log_steps(config, rooms):
    """`rooms` has the limit at the start, and then at each step."""
    warnings, unlimited = [], resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    with room_for(unlimited if rooms[0] is None else rooms[0]):
        sinks = open_sinks(config, 0, warnings.append)
    for step, room in enumerate(rooms[1:], 1):
        with room_for(unlimited if room is None else room):
            for sink in sinks:
                sink.write(step, {"loss": step / 2, "x" * 1000: 0})
    with room_for(0):
        for sink in sinks:
            sink.close(failed=False)
    return warnings


@pytest.mark.parametrize(
    ("rooms", "steps"), [([None, None, 1500, 1500, None], [1, 4]), ([0, 10, None, None], [2, 3])]
)
def test_the_metrics_file_warns_once_keeps_whole_lines_and_writes_again(tmp_path, rooms, steps):
    config = Config(dump_dir=tmp_path, enable_tensorboard=False)
    (warning,) = run_alone(_log_steps, config, rooms)
    assert "File too large" in warning and column(metrics_of(config), "step") == steps


def test_tensorboard_ends_with_a_warning_and_a_restart_goes_on(tmp_path):
    config = Config(dump_dir=tmp_path, enable_tensorboard=True)
    _, warning = run_alone(_log_steps, config, [None, None, 1500, None])
    assert "goes on without TensorBoard" in warning
    open_sinks(config, 3, pytest.fail)[-1].write(4, {"loss": 2.0})
    reader = EventAccumulator(str(JobFolder.of(config).tensorboard)).Reload()
    assert [(x.step, x.value) for x in reader.Scalars("loss")] == [(1, 0.5), (4, 2.0)]
    assert reader.file_version == 2


def test_a_resume_that_cannot_drop_its_tail_does_so_before_its_first_line(tmp_path):
    config, warnings = Config(dump_dir=tmp_path), []
    sink, _ = open_sinks(config, 0, warnings.append)
    for step in (1, 2, 3):
        sink.write(step, {})
    with mock.patch("os.truncate", side_effect=OSError(errno.ENOSPC, "No space left")):
        sink, _ = open_sinks(config, 1, warnings.append)
        sink.write(2, {})
    sink.write(3, {"new": 1})
    assert metrics_of(config) == [{"step": 1}, {"step": 3, "new": 1}] and len(warnings) == 1


_TALK = """
import pathlib, resource, sys, warnings
from maester.monitor.console import Console

console, usual = Console(pathlib.Path(sys.argv[1]), True), resource.getrlimit(resource.RLIMIT_FSIZE)
for word, room in [("a", None), ("b", 150), ("c", 150), ("d", None), ("e", 0)]:
    resource.setrlimit(resource.RLIMIT_FSIZE, usual if room is None else (room, usual[1]))
    console.say(word * 80)
warnings.warn("of a library")
console.close()
"""


def test_the_log_and_redirected_output_go_on_with_whole_lines_and_status_0(tmp_path):
    log, out = tmp_path / "logs" / "log", tmp_path / "out"
    buffered = {name: x for name, x in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with out.open("w") as file:
        command = [sys.executable, "-c", _TALK, log]
        subprocess.run(command, stdout=file, stderr=file, env=buffered, check=True)
    first, *warnings, last = (line[20:] for line in log.read_text().splitlines())
    assert (first, last) == ("a" * 80, "d" * 80)
    assert [each.split(": ")[1] for each in warnings] == [
        f"Cannot write {x}" for x in (log, "stdout")
    ]
    said = [line[20:] for line in out.read_text().splitlines()]
    assert said[0] == "a" * 80 and said[1].endswith("the job goes on.") and said[2:] == ["d" * 80]


def test_a_log_that_cannot_be_made_is_one_warning(tmp_path, capsys):
    console = Console(tmp_path / "logs" / "log", on_screen=True)
    with mock.patch("os.mkdir", side_effect=OSError(errno.ENOSPC, "No space left")):
        console.say("a")
        console.say("b")
    console.say("c")
    assert capsys.readouterr().out.count("No space left") == 1
    assert (tmp_path / "logs" / "log").read_text().endswith(" c\n")


def _profile(config):
    warnings, world = [], mock.Mock(rank=0)
    stand_ins = {
        "record_allocations": lambda _: True,
        "dump_allocations": lambda path: path.write_bytes(bytes(2000)),
    }
    with mock.patch.multiple(profiling, **stand_ins):
        job = JobFolder.of(config)
        profiler = profiling.Profiler(config, job, world, nullcontext, warnings.append)
        for step in (1, 2, 3):
            with room_for(1000) if step < 3 else nullcontext(), profiler.watching(step):
                torch.ones(3).sum()
        with pytest.raises(torch.OutOfMemoryError), room_for(1000), profiler.watching(4):
            raise torch.OutOfMemoryError
    return warnings


def test_the_profiler_leaves_whole_files_or_none(tmp_path):
    switches = {"enable_profiling": True, "enable_memory_snapshot": True}
    job = JobFolder.of(config := Config(dump_dir=tmp_path, profile_freq=1, **switches))
    assert len(run_alone(_profile, config)) == 2
    assert {*job.root.rglob("rank*")} == {job.trace(3, 0), job.snapshot(3, 0)}
    assert json.loads(job.trace(3, 0).read_text())["traceEvents"]
