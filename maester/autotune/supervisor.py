"""Running trials. Each rank of the command starts one rank of a trial, and watches it."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from maester.autotune.trial import OUT_OF_MEMORY, Outcome, Request
from maester.config.evaluation import EvaluationSettings
from maester.distributed.world import World
from maester.launcher import child_imports, reserved_port

CUT_SHORT = "was cut short"
_POLL_SECONDS = 0.1
_GRACE_POLLS = 10
"""After one rank's process has failed, the others get this many polls to end by themselves."""


def supervise(
    request: Request, world: World, environment: dict[str, str], must_stop: Callable[[], bool]
) -> Outcome:
    """Runs a trial, and returns the same outcome on all ranks, which must call this together.

    If one rank's process fails, those of the others are ended.
    """
    with reserved_port() as port, tempfile.TemporaryDirectory() as folder:
        environment = environment | {"MASTER_PORT": str(world.from_rank0(lambda: port))}
        environment.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # The trial has a store of its own.
        file, log = Path(folder, "trial"), Path(folder, "log")
        # The trial gets a job folder that does not exist, beside the caches that jobs share.
        config = request.config.changed(job_name=Path(folder).name, evaluation=EvaluationSettings())
        file.write_bytes(pickle.dumps(Request(config, request.known_work, request.must_fit)))
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "maester", "trial", file],
                env=environment | child_imports(),
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            is_stopped = _watch(process, world, must_stop)
            status = process.poll()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # This includes its data workers.
            process.wait()
        own = None if status is None else _outcome(file, log, status)
    if is_stopped:
        return Outcome(CUT_SHORT)
    outcomes = [each for each in world.gather(own) if each]
    # A rank that has run out of memory makes the others fail too.
    return max(outcomes, key=lambda x: (x.failure == OUT_OF_MEMORY, x.is_refused, bool(x.failure)))


def _watch(process: subprocess.Popen[bytes], world: World, must_stop: Callable[[], bool]) -> bool:
    """Waits until all ranks' processes have ended, or one has failed.

    Returns true if `must_stop` has cut the wait short on any rank.
    """
    polls_left = _GRACE_POLLS
    while polls_left:
        status = process.poll()
        is_running, has_failed, stops = world.all_reduce_max(
            status is None, bool(status), must_stop()
        )
        if not is_running:
            break
        if stops:
            return True
        if has_failed:
            polls_left -= 1
        time.sleep(_POLL_SECONDS)
    return False


def _outcome(file: Path, log: Path, status: int) -> Outcome:
    """Returns what the ended process has written to `file`, or else says how it died."""
    if status == -signal.SIGKILL:  # That is how the kernel ends a process that takes too much.
        return Outcome(OUT_OF_MEMORY)
    with suppress(EOFError, pickle.UnpicklingError):
        if isinstance(found := pickle.loads(file.read_bytes()), Outcome):
            return found
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return Outcome(f"crashed with status {status}: {last[:200]}")
