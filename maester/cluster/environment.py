"""What of the submitter's environment must not reach `sbatch`."""

import os
import re

# sbatch reads most options from SBATCH_ and their name. These have other names.
_NAMES = {
    "A": "ACCOUNT",
    "C": "CONSTRAINT",
    "G": "GPUS",
    "J": "JOB_NAME",
    "M": "CLUSTERS",
    "O": "OVERCOMMIT",
    "S": "CORE_SPEC",
    "i": "INPUT",
    "k": "NO_KILL",
    "m": "DISTRIBUTION",
    "o": "OUTPUT",
    "p": "PARTITION",
    "q": "QOS",
    "t": "TIMELIMIT",
    "bb": "BURST_BUFFER",
    "cluster": "CLUSTERS",
    "cpu-freq": "CPU_FREQ_REQ",
    "mem": "MEM_PER_NODE",
    "switches": "REQ_SWITCH",
    "time": "TIMELIMIT",
}
# Each of these says the same thing in another way, and so undoes or contradicts the others.
_RIVALS = [
    {"REQUEUE", "NO_REQUEUE"},
    {"EXCLUSIVE", "OVERSUBSCRIBE"},
    {"REQ_SWITCH", "WAIT4SWITCH"},
    {"MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"},
    {"CPUS_PER_TASK", "CPUS_PER_GPU"},
    {"GPUS_PER_NODE", "GPUS", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "TRES_PER_TASK"},
]
# Every script counts on the defaults: its environment, one log, no array, and an answer at once.
_NEVER = {"EXPORT", "ERROR", "ARRAY_INX", "WAIT"}
# The rest of SLURM_* describes the job that the submitter is in. These say how to use SLURM.
_KEPT = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|MPI_TYPE|TIME_FORMAT|UMASK)")


def overriding(script: str) -> list[str]:
    """Returns the variables that are set, and that would win over the script's directives."""
    lines = re.findall(r"^#SBATCH (.*)", script, re.MULTILINE)
    unquoted = re.sub(r"\"[^\"\n]*\"|'[^'\n]*'", "", "\n".join(lines))
    matches = re.findall(r"(?<!\S)(?:--([\w-]+)|-([A-Za-z]))", unquoted)
    options = [long or short for long, short in matches]
    names = {_NAMES.get(each, each.upper().replace("-", "_")) for each in options}
    names = names.union(_NEVER, *(group for group in _RIVALS if group & names))
    found = {f"SBATCH_{name}" for name in names} & os.environ.keys()
    if "GPUS_PER_NODE" in names and re.search(r"\bgpu\b", os.environ.get("SBATCH_GRES", "")):
        found.add("SBATCH_GRES")
    return sorted(found)


def of_an_outer_job() -> list[str]:
    """Returns the variables that describe a SLURM job in which the submitter is running.

    The new job would inherit them, and its `srun` would take them for options.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return []
    names = (name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_")))
    return sorted(name for name in names if not _KEPT.fullmatch(name))


def sbatch_environment(script: str) -> dict[str, str]:
    hidden = {*overriding(script), *of_an_outer_job()}
    return {name: value for name, value in os.environ.items() if name not in hidden}
