"""`maester rollback`"""

import argparse
import shlex
from pathlib import Path

from maester.cli.arguments import Parser
from maester.config.loading import is_job_folder, load_config
from maester.errors import UserError, printable, warn

_MOST_SKIPPED = 10**6


def run(words: list[str]) -> int:
    about = "Take a stopped job back to a checkpoint. What came after it is set aside."
    parser = Parser("rollback", about)
    parser.add_argument("job", type=Path, metavar="JOB", help="a job's folder")
    parser.add_argument("--to-step", type=_count, required=True, metavar="N", help="a checkpoint's")
    parser.add_argument(
        "--skip-steps",
        type=_count,
        default=0,
        metavar="K",
        help="leave out the data of the K steps after it; default: 0",
    )
    arguments = parser.parse_args(words)
    job, step, skip = arguments.job, arguments.to_step, arguments.skip_steps
    if not is_job_folder(job):
        raise UserError(f"{job} is not a job's folder, like jobs/demo.")
    if skip > _MOST_SKIPPED:
        raise UserError(f"--skip-steps can be at most {_MOST_SKIPPED:,}, but is {skip:,}.")

    from maester.training.rollback import roll_back

    folders, warnings = roll_back(load_config(job), step, skip)
    for warning in warnings:
        warn(warning)
    lines = [f"The job goes on with step {step + 1}, and leaves out the data of {skip} step(s)."]
    lines += [f"Set aside: {each}" for each in folders]
    lines += [f"To go on, train or submit it again: maester train {shlex.quote(str(job))}"]
    print(printable("\n".join(lines)))
    return 0


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number from 0, but is {text!r}")
    return int(text)
