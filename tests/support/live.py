"""Jobs as real processes that run the command line, to be signalled, frozen and killed."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from maester.cli import main
from maester.job.folder import JobFolder
from tests.support.jobs import ranks_of
from tests.support.ranks import context, environment_of, meeting_place, move_into

PATIENCE_SECONDS = 120


class LiveJob:
    """Runs `maester train` on each rank. `setup(rank, pids)` runs first, to plant a fault."""

    def __init__(self, config, setup=None, count=None):
        self.folder, count = JobFolder.of(config), count or ranks_of(config)
        self._held = ExitStack()
        self._scratch = Path(self._held.enter_context(tempfile.TemporaryDirectory()))
        path = write_config(config, self._scratch)
        environment = environment_of(count) | self._held.enter_context(meeting_place())
        environment |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        self.pids = context.Array("i", count, lock=False)
        self.ranks = [
            context.Process(target=_rank, args=(environment, rank, path, setup, self.pids))
            for rank in range(count)
        ]
        for process in self.ranks:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            process.kill()
            process.join()
        self._held.close()

    def statuses(self, ranks=None):
        """Waits for the ranks to end by themselves, and returns their exit statuses."""
        processes = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        try:
            wait_until(lambda: not any(process.is_alive() for process in processes))
        except AssertionError:
            for process in filter(lambda each: each.is_alive(), processes):
                os.kill(process.pid, signal.SIGABRT)
                process.join(10)
            raise AssertionError(f"A rank hangs.\n{self.output()}") from None
        return [process.exitcode for process in processes]

    def output(self):
        return "".join(path.read_text() for path in sorted(self._scratch.glob("*.out")))

    def wait_for_step(self, step):
        wait_until(lambda: f"step {step}/" in self.output())


def write_config(config, folder):
    path = Path(folder, "job.json")
    path.write_text(
        json.dumps({"format_version": 1, **config.model_dump(mode="json", exclude_unset=True)})
    )
    return path


def wait_until(condition, patience=PATIENCE_SECONDS, pause=0.01):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(pause)


def before_call(target, number, action):
    """Runs `action` before the `number`th call of `module:function`, or for 0 before each."""
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    original, calls = getattr(owner, name), [0]

    def patched(*args, **kwargs):
        calls[0] += 1
        if number in (0, calls[0]):
            action()
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def _rank(environment, rank, path, setup, pids):
    pids[rank] = os.getpid()
    move_into(environment | {"RANK": str(rank)})
    output = os.open(path.with_name(f"{rank}.out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    if setup:
        setup(rank, pids)
    sys.exit(main(["train", str(path)]))
