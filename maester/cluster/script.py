"""Rendering `slurm.sh`. All that a user names is quoted in it, or refused."""

import re
import shlex
import sys
from pathlib import Path

import jinja2

from maester.cluster.allocation import ALLOCATION
from maester.cluster.attempts import CANCEL, GIVE_UP, LATER, LATER_MINUTES, REQUEUE
from maester.cluster.binds import binds
from maester.cluster.entry import PEERS
from maester.cluster.images import as_shell_word
from maester.cluster.site import FOLDER, Site
from maester.cluster.storage import reads_the_hub
from maester.config import Config
from maester.errors import UserError
from maester.job.folder import CODE_FOLDER, slurm_log
from maester.launcher import SUBMITTED


def render_script(configs: list[Config], site: Site, root: Path, array: str | None = None) -> str:
    """Returns the script for the job in `root`, or with `array` for the sweep's points in it."""
    config = configs[0]
    ranks = config.gpus_per_node or site.gpus_per_node
    options = {
        "job-name": root.name,
        "chdir": str(root),
        "output": str(slurm_log(Path("%3a" if array else ""), "%j")),
        "open-mode": "append",
        "export": "ALL",
        "array": array,
        "partition": config.partition or site.partition,
        "account": config.account or site.account,
        "time": config.time,
        "nodes": config.num_nodes,
        "ntasks-per-node": ranks,
        "gpus-per-node": ranks if site.has_gpus else None,
        "cpus-per-task": site.cpus_per_gpu,
        "signal": f"USR1@{config.stop_margin}",
        "mail-user": config.mail_user,
        "mail-type": config.mail_user and "BEGIN,END,FAIL,REQUEUE",
    }
    if "%" in str(root):  # SLURM would expand it in the log's path.
        raise UserError(f"SLURM cannot take the '%' in {root}. Change job_name or dump_dir.")
    directives = [_directive(name, str(value)) for name, value in options.items() if value]
    # Under a WaitTime in slurm.conf, srun would kill the ranks that are left once one has ended.
    srun = ["--kill-on-bad-exit=1", "--wait=0", f"--cpus-per-task={site.cpus_per_gpu}", *site.srun]
    if ranks == site.gpus_per_node:
        srun += site.whole_node_srun
    # Compute nodes often have no network, and `submit` has fetched what they need.
    offline = {} if any(map(reads_the_hub, configs)) else {"HF_HUB_OFFLINE": 1}
    environment = {**offline, "OMP_NUM_THREADS": site.cpus_per_gpu, **site.environment}
    environment[SUBMITTED] = "gpu" if site.has_gpus else "cpu"
    container = _container(configs, site, root)

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    return templates.get_template("job.sh.j2").render(
        options=[*directives, "--requeue", *site.sbatch_for(ranks)],
        srun=srun,
        site=site,
        environment=environment,
        container=container,
        python=site.python or ("python" if container else sys.executable),
        root=root,
        code=root / CODE_FOLDER,
        array=array,
        preflight=config.enable_preflight,
        PEERS=PEERS,
        ALLOCATION=ALLOCATION,
        REQUEUE=REQUEUE,
        LATER=LATER,
        LATER_MINUTES=LATER_MINUTES,
        CANCEL=CANCEL,
        GIVE_UP=GIVE_UP,
        may_exclude=config.max_excluded_nodes > 0,
        retries=config.max_retries_without_progress,
    )


def _directive(name: str, value: str) -> str:
    """Returns an option for an #SBATCH line. sbatch splits it, and expands nothing in quotes."""
    if found := re.search(r'["\\\x00-\x1f\x7f]', value):
        raise UserError(f"SLURM cannot take the {found[0]!r} in its --{name} {value!r}. Change it.")
    return f"--{name}={value}" if re.fullmatch(r"[\w@%:,./+-]+", value) else f'--{name}="{value}"'


def _container(configs: list[Config], site: Site, root: Path) -> list[str]:
    """Returns the lines of the command that come between the container's program and Python."""
    image = configs[0].container or site.container
    if not image:
        return []
    if "run" in site.container_arguments and (found := re.search("[$`]", str(root))):
        raise UserError(f"An image's run script may expand the {found[0]!r} in {root}. Rename it.")
    paths = list(map(str, binds(configs, root, site.python))) if site.bind_paths else []
    for path in paths:
        if found := re.search(r'[,:"\x00-\x1f]', path):
            raise UserError(f"A container cannot be given the {found[0]!r} in {path!r}. Rename it.")
    options = [site.container_arguments, *(["--bind", path] for path in paths)]
    return [*map(shlex.join, options), as_shell_word(image)]
