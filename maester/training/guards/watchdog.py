"""Ends a rank that makes no progress, after writing where each of its threads is.

When one rank hangs, all others soon wait for it, so every rank that can still run reports. The
first whose time is up calls the roll, which shows the rank that they were waiting for.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch.distributed as dist

from maester.background import in_background
from maester.config.settings import GuardSettings
from maester.distributed.activity import waiting
from maester.distributed.world import World
from maester.hardware.xla import around_each_graph
from maester.job.events import finish_notifying, notify
from maester.job.evidence import record
from maester.job.folder import JobFolder
from maester.torch_compat import around_each_compile, around_each_wait, default_store, flight_record
from maester.training.guards.roll_call import RollCall

Limit = Literal["init_timeout_seconds", "train_timeout_seconds", "slow_timeout_seconds"]

_POLL_SECONDS = 0.2
_ASK_SECONDS = 2
"""Thousands of ranks may be asking the store for news, so each leaves this long in between."""
_ANSWER_SECONDS = 3
_LAST_WORDS_SECONDS = 2
"""A rank waits this long before it exits, so that the others can write their stacks too."""
_ALONE_SECONDS = 10
"""A rank outlives a dead neighbour by this long. Most fail sooner, unless they form a group."""
_ROLL_CALL_SECONDS = 10


class _News(NamedTuple):
    """Has what the other ranks have told the store."""

    is_compiling: bool = False
    heartbeat_at: float = 0.0
    """This is the time of the last `heartbeat_for_all`."""
    expired: Limit | None = None
    """Some rank has reached this limit."""


class Watchdog:
    """Watches from a thread that this rank's heartbeats come within the current timeout."""

    def __init__(self, world: World, job: JobFolder, settings: GuardSettings):
        self._world = world
        self._job = job
        self._settings = settings
        self._store = dist.PrefixStore("watchdog", default_store())
        self._roll_call = RollCall(world, job)
        self._last_beat = self._asked_at = time.monotonic()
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
        world = self._world
        with (
            around_each_wait(waiting, world.device) if world.size > 1 else nullcontext(),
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
            if limit := self._expired_limit():
                self._end_a_hang(limit)

    def _expired_limit(self) -> Limit | None:
        """Returns the limit that this rank or another has reached, if any has."""
        limit = self._limit
        silence = time.monotonic() - self._last_beat
        shortest = _shortest_wait(self._settings)
        has_just_asked = time.monotonic() - self._asked_at < min(_ASK_SECONDS, shortest / 10)
        if silence <= shortest / 2 or has_just_asked:
            return None
        self._asked_at = time.monotonic()
        news = self._ask_the_store()
        if news.expired:
            return news.expired
        seconds = getattr(self._settings, limit)
        if min(silence, time.time() - news.heartbeat_at) <= seconds:
            return None
        if news.is_compiling:
            limit = "slow_timeout_seconds"
        return limit if silence > getattr(self._settings, limit) else None

    @cached_property
    def _own_connection(self) -> dist.Store:
        """Opens a second connection to the store, which most jobs never need.

        A connection serves one call at a time, and the rank's own may be waiting for the very rank
        that is compiling.
        """
        return self._store.clone()  # type: ignore[attr-defined]

    def _ask_the_store(self) -> _News:
        def ask() -> _News:
            store = self._own_connection
            known = (key for key in ("heartbeat_at", "expired") if store.check([key]))
            told: dict[str, Any] = {key: store.get(key).decode() for key in known}
            is_compiling = store.add("compiling", 0) > 0
            return _News(is_compiling, float(told.get("heartbeat_at", 0)), told.get("expired"))

        # In a thread, as the store may live in the very process that is frozen.
        with suppress(dist.DistError, TimeoutError):
            return in_background(ask).result(_ANSWER_SECONDS)
        return _News()

    def _end_a_hang(self, limit: Limit) -> None:
        """Tells the other ranks, finds out with them whom they were waiting for, and ends."""

        def call_the_roll() -> None:
            self._own_connection.set("expired", limit)

        reason = f"the job made no progress for {getattr(self._settings, limit)} s"
        try:
            in_background(call_the_roll)
            self._roll_call.answer()
            seconds = min(_ROLL_CALL_SECONDS, _ANSWER_SECONDS + _shortest_wait(self._settings))
            speaker, evidence = self._roll_call.conclude(seconds)
            reason += f": {evidence.detail}" if evidence else ""
            if speaker == self._world.rank:
                if evidence:
                    record(self._job, evidence, speaker)
                where = evidence.model_dump(include={"node", "rank"}) if evidence else {}
                notify(self._job, self._settings, "stall", f"A stall: {reason}.", **where)
        finally:
            self._end(reason, f" If it is just slow, raise {limit}.")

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
            finish_notifying(_LAST_WORDS_SECONDS)
        finally:
            os._exit(1)

    def _dump_flight_record(self) -> None:
        """Writes NCCL's record of collectives, which NCCL would only do at its own, later timeout.

        This may hang if the device does, so it runs in a thread.
        """
        if (prefix := os.environ.get("TORCH_FR_DUMP_TEMP_FILE")) and (calls := flight_record()):
            with suppress(OSError):
                Path(f"{prefix}{self._world.rank}").write_bytes(calls)


def _shortest_wait(settings: GuardSettings) -> int:
    return min(getattr(settings, limit) for limit in get_args(Limit))


def longest_wait(settings: GuardSettings) -> int:
    return max(getattr(settings, limit) for limit in get_args(Limit))
