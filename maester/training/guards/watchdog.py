"""Ends a rank that makes no progress, after writing where each of its threads is.

When one rank hangs, all others soon wait for it, so every rank that can still run reports.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import torch.distributed as dist

from maester.config.settings import GuardSettings
from maester.distributed.world import World
from maester.hardware.xla import around_each_graph
from maester.job.folder import JobFolder
from maester.torch_compat import around_each_compile, default_store, flight_record

Limit = Literal["init_timeout_seconds", "train_timeout_seconds", "slow_timeout_seconds"]

_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 3
_LAST_WORDS_SECONDS = 2
"""A rank waits this long before it exits, so that the others can write their stacks too."""
_ALONE_SECONDS = 10
"""A rank outlives a dead neighbour by this long. Most fail sooner, unless they form a group."""


class Watchdog:
    """Watches from a thread that this rank's heartbeats come within the current timeout."""

    def __init__(self, world: World, job: JobFolder, settings: GuardSettings):
        self._world = world
        self._job = job
        self._settings = settings
        self._store = dist.PrefixStore("watchdog", default_store())
        self._last_beat = time.monotonic()
        self._limit: Limit = "slow_timeout_seconds"

    def allow(self, limit: Limit) -> None:
        """Makes that setting the timeout between heartbeats from now on."""
        self.beat()
        self._limit = limit

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), name="watchdog", daemon=True)
        with (
            around_each_compile(self._compiling, self._compiled),
            around_each_graph(self._compiling, self._compiled),
        ):
            self.beat()
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    @contextmanager
    def extended_timeout(self) -> Iterator[None]:
        """Allows `slow_timeout_seconds` within the block. All ranks enter and leave it together."""
        before = self._limit
        self.allow("slow_timeout_seconds")
        yield
        self._world.barrier()
        self.allow(before)

    def heartbeat_for_all(self) -> None:
        """Tells all ranks that this one makes progress while they wait. Any thread may call it."""
        with suppress(dist.DistError):
            self._store.set("heartbeat_at", str(time.time()))

    # One rank's compiling keeps all waiting, so it is announced to all.
    def _compiling(self, _: object) -> None:
        with suppress(dist.DistError):  # torchrun holds the store, and may have died.
            self._store.add("compiling", 1)

    def _compiled(self, _: object) -> None:
        self.heartbeat_for_all()
        with suppress(dist.DistError):
            self._store.add("compiling", -1)

    def _watch(self, done: threading.Event) -> None:
        alone = 0.0
        while not done.wait(_POLL_SECONDS):
            if (ended := self._world.tree.ended_neighbour()) is not None:
                alone += _POLL_SECONDS
            if alone > _ALONE_SECONDS:
                self._end(f"rank {ended} has ended")
            limit = self._limit
            seconds = getattr(self._settings, limit)
            silence = time.monotonic() - self._last_beat
            if silence <= seconds:
                continue
            is_compiling, heartbeat_at = self._ask_the_store()
            if time.time() - heartbeat_at < seconds:
                continue
            if is_compiling:
                limit = "slow_timeout_seconds"
                seconds = self._settings.slow_timeout_seconds
            if silence > seconds:
                advice = f" If it is just slow, raise {limit}."
                self._end(f"the job made no progress for {seconds} s", advice)

    @cached_property
    def _own_connection(self) -> dist.Store:
        """Opens a second connection to the store, which most jobs never need.

        A connection serves one call at a time, and the rank's own may be waiting for the very rank
        that is compiling.
        """
        return self._store.clone()  # type: ignore[attr-defined]

    def _ask_the_store(self) -> tuple[bool, float]:
        """Returns whether any rank is compiling, and the time of the last `heartbeat_for_all`."""
        answers = [(False, 0.0)]

        def ask() -> None:
            with suppress(dist.DistError):
                store = self._own_connection
                is_compiling = store.add("compiling", 0) > 0
                is_known = store.check(["heartbeat_at"])
                heartbeat_at = float(store.get("heartbeat_at")) if is_known else 0.0
                answers.append((is_compiling, heartbeat_at))

        # In a thread, as the store may live in the very process that is frozen.
        question = threading.Thread(target=ask, daemon=True)
        question.start()
        question.join(_ANSWER_SECONDS)
        return answers[-1]

    def _end(self, reason: str, advice: str = "") -> None:
        """Writes this rank's stacks and the reason, and exits without any cleanup, which might
        hang."""
        stacks = self._job.stacks(self._world.rank)
        try:
            stacks.parent.mkdir(parents=True, exist_ok=True)
            with stacks.open("w") as file:
                faulthandler.dump_traceback(file)
            if self._world.rank == 0:
                self._job.write_status("failed", reason)
            print(f"Error: {reason}. See {stacks}.{advice}", file=sys.stderr, flush=True)
            threading.Thread(target=self._dump_flight_record, daemon=True).start()
            time.sleep(_LAST_WORDS_SECONDS)
        finally:
            os._exit(1)

    def _dump_flight_record(self) -> None:
        """Writes NCCL's record of collectives, which NCCL would only do at its own, later timeout.

        This may hang if the device does, so it runs in a thread.
        """
        if (prefix := os.environ.get("TORCH_FR_DUMP_TEMP_FILE")) and (record := flight_record()):
            with suppress(OSError):
                Path(f"{prefix}{self._world.rank}").write_bytes(record)


def longest_wait(settings: GuardSettings) -> int:
    return max(getattr(settings, limit) for limit in get_args(Limit))
