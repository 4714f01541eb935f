"""Starting a job's ranks on this machine. Unlike torchrun, this hands on their exit status."""

import math
import os
import signal
import subprocess
import sys
import time

from maester.launcher import SPAWNED, child_imports, reserved_port, stop_signals, usable_cores

_GRACE_SECONDS = 3
"""After one rank has failed, the others have this long to report what they know."""


def spawn_ranks(words: list[str], count: int) -> int:
    """Runs `maester WORDS` as `count` ranks. The first to fail ends the others."""
    with reserved_port() as port:
        return _run(words, count, port)


def _run(words: list[str], count: int, port: int) -> int:
    shared = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // count)),  # The user's own value wins.
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        SPAWNED: "1",
        **child_imports(),
    }
    command = [sys.executable, "-m", "maester", *words]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]

    def hand_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {number: signal.signal(number, hand_on) for number in stop_signals()}
    try:
        return _wait(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Waits for the ranks, and returns one exit status for all, in a shell's terms.

    A user's mistake (2) explains the most, and then a signal.
    """
    deadline = math.inf
    while True:
        statuses = [rank.poll() for rank in ranks]
        if failures := [status for status in statuses if status]:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None not in statuses or time.monotonic() > deadline:
            status = 2 if 2 in failures else min(failures, default=0)
            return status if status >= 0 else 128 - status
        time.sleep(0.05)
