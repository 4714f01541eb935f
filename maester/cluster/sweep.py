"""A grid of jobs in one folder, each in a subfolder named by its number."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maester.cluster.code import with_copied_plugins, write_script_and_code
from maester.cluster.grid import Point, describe, names_of, points_of
from maester.cluster.script import render_script
from maester.cluster.site import Site
from maester.cluster.status import Status, status_of
from maester.cluster.submit import (
    Say,
    check_disk,
    check_python,
    queue_script,
    resolve_for_ranks,
    resolve_for_site,
    site_for,
    summarize,
    write_job,
)
from maester.config import Config, load_config
from maester.config.loading import CONFIG_FILE, is_job_folder, load_with_grid
from maester.errors import UserError, Warn
from maester.files import read_stored, write_stored, writing
from maester.job.folder import SCRIPT_FILE, SWEEP_FILE, JobFolder
from maester.job.lock import JobLock
from maester.plugin_loader import absolute_plugins
from maester.slurm import Queued, refuse_if_queued, require_sbatch
from maester.storage.paths import path_of
from maester.storage.transfers import download, upload

if TYPE_CHECKING:
    from maester.resolve.spec import JobSpec

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Sweep:
    root: Path
    points: list[Point]
    """These are all points that it has ever had. A point keeps its number when the grid grows."""

    @classmethod
    def at(cls, root: Path) -> "Sweep":
        if not (root / SWEEP_FILE).exists():
            return cls(root, [])
        return cls(root, read_stored(root / SWEEP_FILE, FORMAT_VERSION)["points"])

    def folder(self, number: int) -> Path:
        return self.root / f"{number:03}"

    def configs(self) -> list[Config]:
        return [load_config(self.folder(number)) for number in range(len(self.points))]

    def statuses(self, queue: list[Queued] | None) -> list[Status]:
        return [status_of(config, queue) for config in self.configs()]


def sweep_root(source: str, overrides: Mapping[str, Any]) -> Path:
    """Returns the folder of the sweep or job that a command's argument names."""
    if Path(source, SWEEP_FILE).is_file():
        return Path(source).resolve()
    return JobFolder.of(load_with_grid(source, overrides)[0]).root


def write_sweep(
    source: str,
    overrides: Mapping[str, Any],
    local_ranks: int | None,
    limit: int | None,
    say: Say,
    warn: Warn,
    dry_run: bool = False,
) -> tuple[Sweep, list[int]]:
    """Checks every point, and then writes the unfinished ones. Returns their numbers.

    Without `local_ranks` they are for SLURM, which runs at most `limit` at a time. A dry run
    writes nothing once a point has begun.
    """
    from maester.checkpoint.job_copy import JobCopy
    from maester.checkpoint.mirror import mirror_url, restore_from_mirror

    base, grid = load_with_grid(source, overrides)
    mirror = mirror_url(base)
    # Its points keep their numbers, by which their mirrors are named.
    listing = JobFolder.of(base).root / SWEEP_FILE
    if mirror and not listing.exists() and path_of(f"{mirror}/{SWEEP_FILE}").exists():
        download(f"{mirror}/{SWEEP_FILE}", listing)
        for number in range(len(Sweep.at(listing.parent).points)):
            JobCopy(f"{mirror}/{number:03}").download_records(listing.parent / f"{number:03}")
    sweep = Sweep.at(listing.parent)
    if is_job_folder(sweep.root):
        raise UserError(f"{sweep.root} is a job, not a sweep. Use another job_name.")
    refuse_if_queued(sweep.root, must_know=not local_ranks)
    states = [status.state for status in sweep.statuses([])]
    if "running" in states:
        raise UserError(f"{sweep.folder(states.index('running'))} is running. Cancel it first.")
    has_begun = any(JobFolder.of(each).has_begun() for each in sweep.configs())
    site = None if local_ranks else site_for(base)

    jobs: dict[int, JobSpec] = {}
    for point in points_of(grid, source):
        if point not in sweep.points:
            sweep.points.append(point)
        number = sweep.points.index(point)
        place = {"dump_dir": sweep.root, "job_name": sweep.folder(number).name}
        if mirror:
            place["checkpoint_mirror"] = mirror
        try:
            config, _ = load_with_grid(source, {**overrides, **point, **place})
            with closing(JobLock(JobFolder.of(config))) as lock:
                restore_from_mirror(config, lock.take, say)
            if site:
                job = resolve_for_site(config, site, warn)
            else:
                job = resolve_for_ranks(config, local_ranks or 1, warn)
        except UserError as error:
            raise UserError(f"At the point {describe(point)}: {error}") from None
        if not _has_finished(job):
            if site and not jobs:
                say(f"The first point to run, {describe(point)}:")
            jobs[number] = job
    time = _plan(list(jobs.values()), site, dry_run, say, warn) if site and jobs else None

    if dry_run and has_begun:
        say("The sweep has begun, so a dry run leaves it as it is.")
        return sweep, list(jobs)
    script = None
    if site and jobs:
        plugins = absolute_plugins(base.plugins)
        shared = {"time": base.time or time, "num_nodes": base.num_nodes}
        configs = [job.stored.changed(**shared) for job in jobs.values()]
        text = render_script(configs, site, sweep.root, _array(list(jobs), limit))
        script = write_script_and_code(text, sweep.root, plugins)
    for job in jobs.values():
        write_job(with_copied_plugins(job.stored, sweep.root) if script else job.stored, job.given)
    with writing(sweep.root):
        write_stored(sweep.root / SWEEP_FILE, FORMAT_VERSION, {"points": sweep.points})
    if mirror and not dry_run:
        for number in jobs:  # A point that has not started has nothing else there.
            name = f"{sweep.folder(number).name}/{CONFIG_FILE}"
            upload(sweep.root / name, f"{mirror}/{name}")
        upload(listing, f"{mirror}/{SWEEP_FILE}")
    if site and script:
        check_python(script, base, site, warn)
    return sweep, list(jobs)


def _has_finished(job: "JobSpec") -> bool:
    status = JobFolder.of(job.stored).read_status() or {}
    return status.get("state") == "finished" and status.get("step") == job.current.last_step


def _plan(jobs: list["JobSpec"], site: Site, dry_run: bool, say: Say, warn: Warn) -> str:
    """Summarizes the first job, checks the disk for all, and returns the time limit for those
    that have none of their own."""
    from maester.cluster.resources import PlannedJob, time_limit

    planned = [PlannedJob(job, site) for job in jobs]
    time = time_limit([job for job in planned if not job.config.time] or planned, site)
    summarize(planned[0], site, planned[0].config.time or time, say, warn)
    check_disk(planned, dry_run, warn)
    return time


def submit_points(sweep: Sweep, numbers: list[int], limit: int | None) -> Iterator[tuple[str, int]]:
    """Queues those points, as a job array for each number of nodes and time limit.

    Yields each array's id, with its number of points.
    """
    require_sbatch()
    script = sweep.root / SCRIPT_FILE
    if not script.exists():
        raise UserError(f"{sweep.root} has only run locally. Add --local, or leave out --retry.")
    arrays = defaultdict(list)
    for number in numbers:
        arrays[_allocation(sweep, number)].append(number)
    for options, own in arrays.items():
        yield queue_script(script, f"--array={_array(own, limit)}", *options), len(own)


def _allocation(sweep: Sweep, number: int) -> tuple[str, ...]:
    """Returns the options for sbatch by which a point departs from the sweep's script."""
    names, config = names_of(sweep.points[number]), load_config(sweep.folder(number))
    options = [f"--nodes={config.num_nodes}"] if "num_nodes" in names else []
    if "time" in names and config.time:
        options += [f"--time={config.time}", f"--signal=USR1@{config.stop_margin}"]
    return tuple(options)


def _array(numbers: list[int], limit: int | None) -> str:
    """Returns the value of sbatch's --array for those points, of which `limit` may run at once."""
    return ",".join(map(str, sorted(numbers))) + (f"%{limit}" if limit else "")
