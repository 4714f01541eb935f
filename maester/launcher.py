"""What torchrun or srun tells a process about its place in the job, and when to stop."""

import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from maester.errors import UserError

SPAWNED = "SPAWNED_BY_MAESTER"
"""This variable is in the environment of the ranks that `--nproc` starts."""
SUBMITTED = "SUBMITTED_BY_MAESTER"
"""`slurm.sh` sets this variable, to "gpu" if it has asked for any and else to "cpu"."""


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def stop_signals() -> list[signal.Signals]:
    """Returns the signals by which a launcher, SLURM or a terminal asks a job to save and stop."""
    signals = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return signals if is_under_nohup else [*signals, signal.SIGHUP]


def launcher_pid() -> int | None:
    """Returns the parent process's id, if that is a launcher which should outlive this rank."""
    return os.getppid() if {SPAWNED, "TORCHELASTIC_RUN_ID"} & os.environ.keys() else None


@contextmanager
def reserved_port() -> Iterator[int]:
    """Holds a port for the ranks' store, which listens only once torch is imported. Within the
    block, Linux gives it to no program that asks for just any IPv4 port."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Lets the store in.
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # There a bound socket may keep the store out too.
            holder.close()
        yield port


def child_imports() -> dict[str, str]:
    """Returns the variables by which a child Python imports from where this one does.

    By itself it would look in the working folder first, and so run a `tokenize.py` that is there.
    """
    own = [] if sys.flags.safe_path else [str(Path(sys.path[0]).absolute())]
    paths = filter(None, [*own, os.environ.get("PYTHONPATH")])
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(paths)}


@contextmanager
def spawning_safely() -> Iterator[None]:
    """Keeps the working folder off the path of the processes that `multiprocessing` starts."""
    was_set = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("PYTHONSAFEPATH", None)


def usable_cores() -> int:
    """Counts the cores that this process may run on, within its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def threads_to_use() -> int | None:
    """Returns a rank's share of the cores if torchrun, and not the user, has set one thread."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(OSError):
            if b"OMP_NUM_THREADS=" not in Path(f"/proc/{os.getppid()}/environ").read_bytes():
                return max(1, usable_cores() // int(os.environ["LOCAL_WORLD_SIZE"]))
    return None


@dataclass(frozen=True)
class Launch:
    """Holds this process's place in the job, as the launcher's environment variables give it."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    is_one_node: bool = True

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            size = int(env["WORLD_SIZE"])
            local_rank = int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", env["RANK"])))
            one_node = size == 1 or env.get("LOCAL_WORLD_SIZE") == str(size)
            launch = cls(int(env["RANK"]), size, local_rank, one_node)
        elif "SLURM_STEP_NUM_TASKS" in env:
            # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process.
            size, nodes = int(env["SLURM_STEP_NUM_TASKS"]), env.get("SLURM_STEP_NUM_NODES")
            launch = cls(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), nodes == "1")
        else:
            return cls()
        if launch.size > 1 and not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
            raise UserError(
                f"The job has {launch.size} ranks, but MASTER_ADDR and MASTER_PORT are not both "
                "set. Export the first node's address and a free port, or start it with torchrun."
            )
        return launch
