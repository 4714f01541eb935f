"""`maester attempt`, which only `slurm.sh` runs, and only from its own copy of the code."""

import os
import signal

from maester.cluster import attempts
from maester.cluster.allocation import Allocation
from maester.config import load_config
from maester.errors import printable
from maester.job.folder import JobFolder


def run(words: list[str]) -> int:
    """Runs `attempt check`, `attempt begin JOB` or `attempt end JOB SLURM_STATE`."""
    if words == ["check"]:
        import maester.training.startup  # noqa: F401  It needs all the libraries that a job does.

        return 0
    for number in (signal.SIGTERM, signal.SIGUSR1):  # SLURM may be ending the job meanwhile.
        signal.signal(number, signal.SIG_IGN)
    action, folder, *slurm_says = words
    config = load_config(folder)
    job = JobFolder.of(config)
    if action == "begin":
        allocation = Allocation.from_environment()
        status, line = attempts.begin(job, config, os.environ["SLURM_JOB_ID"], allocation)
    else:
        status, line = attempts.end(job, config, *slurm_says)
    print(printable(line), flush=True)
    return status
