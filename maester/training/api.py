"""Runs a job in the caller's own process, for `maester.train`."""

import atexit
import gc
import multiprocessing
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from maester.config import Config
from maester.data.text.workers import WORKER_NAME
from maester.distributed.handshake import Purpose
from maester.distributed.world import start_world
from maester.errors import SharedError, UserError
from maester.job.folder import JobFolder
from maester.launcher import Launch, stop_signals
from maester.torch_compat import reset_compiler
from maester.training.startup import run_job


@dataclass(frozen=True)
class Result:
    folder: Path
    """This is the job's folder."""
    step: int
    """This is the last step that the job has made."""
    finished: bool
    """This is false if a signal or the stop file has ended the job before its last step."""


def train_here(config: Config) -> Result:
    """Runs the job as this process's rank, and leaves the process as it was for another job."""
    if multiprocessing.current_process().name.startswith(WORKER_NAME):
        raise UserError(
            "A data worker has imported the script, which calls maester.train again. Put that "
            'call under `if __name__ == "__main__":`.'
        )
    # The process group outlives the call, as torchrun's ranks cannot safely start a second.
    if not dist.is_initialized():
        atexit.register(_leave)
    launch = Launch.from_environment()
    purpose = Purpose.of(["maester train"], JobFolder.of(config))
    world = start_world(launch, config.init_timeout_seconds, config.device, purpose)
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    try:
        config = world.from_rank0(lambda: config)
        world.require_a_device_each()
        run_job(config, world)
    except SharedError:
        world.tree.close()
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        gc.unfreeze()
        reset_compiler()  # Else each job's graphs count towards the limit of the next's.
    job = JobFolder.of(config)
    status = world.from_rank0(job.read_status) or {}  # So all wait for rank 0's export, too.
    world.tree.close()
    if status["state"] == "failed":
        raise RuntimeError(f"The job {job.root} has failed: {status['reason']}.")
    return Result(job.root, status["step"], status["state"] == "finished")


def _leave() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # After an error it might hang.
        dist.destroy_process_group()
