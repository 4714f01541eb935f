"""Starting a job's ranks on this machine. Unlike torchrun, this hands on their exit status."""

import os
import signal
import socket
import subprocess
import sys
import time

_GRACE_SECONDS = 30


def spawn_ranks(words: list[str], count: int) -> int:
    """Run `maester WORDS` as `count` ranks. The first to fail ends the others."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shared = {"OMP_NUM_THREADS": str(max(1, (cores or 1) // count)), **os.environ}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    command = [sys.executable, "-m", "maester", *words]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        while True:
            statuses = [rank.poll() for rank in ranks]
            if failures := [status for status in statuses if status]:
                status = 2 if 2 in failures else failures[0]
                return status if status > 0 else 128 - status
            if None not in statuses:
                return 0
            time.sleep(0.05)
    finally:
        signal.signal(signal.SIGTERM, handler)
        _stop(ranks)


def _stop(ranks: list[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        rank.terminate()
    for rank in ranks:
        try:
            rank.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()
