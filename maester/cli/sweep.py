"""`maester sweep`"""

import shlex

from maester.cli.arguments import Parser, positive, warn_once
from maester.cli.spawn import spawn_ranks
from maester.cli.status import print_results
from maester.cluster.grid import describe
from maester.cluster.sweep import Sweep, submit_points, sweep_root, write_sweep
from maester.errors import UserError, printable
from maester.slurm import queued, require_sbatch


def run(words: list[str]) -> int:
    about = "Run a job for each point of a grid. `maester status` lists the results."
    parser = Parser("sweep", about, takes_settings=True)
    parser.add_argument("file", metavar="FILE", help="a config with a [sweep] table")
    parser.add_argument("--local", action="store_true", help="run them here in turn, not by SLURM")
    parser.add_argument("--nproc", type=positive, metavar="N", help="the ranks of a local job")
    parser.add_argument("--at-once", type=positive, metavar="N", help="at most N of an array")
    parser.add_argument("--retry", action="store_true", help="only the failed points, as they were")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check, and write a sweep that has not begun, but do not run",
    )
    arguments, overrides = parser.parse_with_overrides(words)
    if (arguments.local and arguments.at_once) or (arguments.nproc and not arguments.local):
        raise UserError("--nproc is for --local, and --at-once is for SLURM.")
    if arguments.retry and overrides.keys() - {"job_name", "dump_dir"}:
        raise UserError("--retry runs points as they were. To change settings, leave it out.")
    if not (arguments.local or arguments.dry_run):
        require_sbatch()

    ranks = (arguments.nproc or 1) if arguments.local else None
    if arguments.retry:
        sweep = Sweep.at(sweep_root(arguments.file, overrides))
        statuses = sweep.statuses(queued(sweep.root))
        numbers = [n for n, x in enumerate(statuses) if x.state in ("failed", "killed")]
    else:
        sweep, numbers = write_sweep(
            arguments.file,
            overrides,
            local_ranks=ranks,
            limit=arguments.at_once,
            say=print,
            warn=warn_once(),
            dry_run=arguments.dry_run,
        )
    if not numbers or arguments.dry_run:
        print(f"{len(numbers)} of the {len(sweep.points)} points in {sweep.root} are to run.")
        return 0
    if ranks:
        return _run_here(sweep, numbers, ranks)
    for slurm_job, count in submit_points(sweep, numbers, arguments.at_once):
        print(f"Submitted {count} point(s) as SLURM job {slurm_job}.")
    print(f"See `maester status {shlex.quote(str(sweep.root))}`.")
    return 0


def _run_here(sweep: Sweep, numbers: list[int], ranks: int) -> int:
    """Trains those points one after another. Returns 1 if any has failed."""
    has_failed = False
    for number in numbers:
        folder = sweep.folder(number)
        print(printable(f"\n{folder.name}: {describe(sweep.points[number])}"), flush=True)
        status = spawn_ranks(["train", str(folder)], ranks)
        has_failed |= status != 0
        # A Ctrl-C or another request to stop is meant for the whole sweep.
        if status in (130, 143) or sweep.statuses([])[number].state == "stopped":
            break
    print()
    print_results(sweep)
    return int(has_failed)
