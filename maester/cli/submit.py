"""`maester submit`"""

import shlex

from maester.cli.arguments import CONFIG_HELP, Parser, warn_once
from maester.cluster.environment import of_an_outer_job, overriding
from maester.cluster.submit import submit
from maester.config import load_config
from maester.errors import printable


def run(words: list[str]) -> int:
    about = "Check a job, write its folder, and submit it to SLURM. --site names the cluster."
    parser = Parser("submit", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check, and write a job that has not begun, but do not submit",
    )
    arguments, overrides = parser.parse_with_overrides(words)
    config = load_config(arguments.config, overrides)
    script, slurm_job = submit(config, arguments.dry_run, say=print, warn=warn_once())
    if script is None:
        print("The job has begun, so a dry run leaves it as it is. To go on, leave out --dry-run.")
    elif slurm_job:
        job = shlex.quote(str(script.parent))
        print(printable(f"Submitted as SLURM job {slurm_job}. See `maester status {job}`."))
    else:
        hidden = [*overriding(script.read_text()), *of_an_outer_job()]
        clean = ["env", *(f"-u{name}" for name in hidden)] if hidden else []
        command = shlex.join([*clean, "sbatch", str(script)])
        print(printable(f"Wrote the job. To submit it: {command}"))
    return 0
