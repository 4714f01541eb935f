"""From a config to a job folder that SLURM can run: checked, complete, and apart from this code."""

import subprocess
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from maester.cluster.code import with_copied_plugins, write_script_and_code
from maester.cluster.environment import sbatch_environment
from maester.cluster.images import is_url
from maester.cluster.script import render_script
from maester.cluster.site import Site, load_site, locate_site, site_names
from maester.cluster.storage import network_warnings
from maester.config import Config
from maester.config.loading import save_config, save_given_config
from maester.errors import UserError, Warn
from maester.files import writing
from maester.job.folder import JobFolder, keep_checkpoints, slurm_log
from maester.job.identity import claim
from maester.job.lock import JobLock
from maester.slurm import refuse_if_queued, require_sbatch, sbatch

if TYPE_CHECKING:
    from maester.cluster.resources import PlannedJob
    from maester.resolve.spec import JobSpec

Say = Callable[[str], None]


def submit(config: Config, dry_run: bool, say: Say, warn: Warn) -> tuple[Path | None, str | None]:
    """Checks a job, writes its folder, and queues it. Returns the script and the SLURM job's id.

    A dry run has no id. If the job has begun, it also writes nothing, and so has no script.
    """
    from maester.checkpoint.mirror import restore_from_mirror
    from maester.cluster.resources import PlannedJob, time_limit
    from maester.resolve.spec import HOW_TO_EXTEND

    job = JobFolder.of(config)
    site = site_for(config)
    if not dry_run:
        require_sbatch()
    refuse_if_queued(job.root, must_know=True)
    with closing(JobLock(job)) as lock:
        lock.take_if_started()
        restore_from_mirror(config, lock.take, say)
        resolved_job = resolve_for_site(config, site, warn)
        if resolved_job.current.is_done and (job.read_status() or {}).get("state") == "finished":
            done = f"The job {job.root} has finished, at step {resolved_job.current.last_step:,}"
            raise UserError(f"{done}. {HOW_TO_EXTEND}")
        planned = PlannedJob(resolved_job, site)
        config = resolved_job.stored
        time = time_limit([planned], site)
        script = render_script([config.changed(time=time)], site, job.root)
        summarize(planned, site, time, say, warn)
        check_disk([planned], dry_run, warn)
        if dry_run and job.has_begun():
            return None, None
        lock.take()
        refuse_if_queued(job.root, must_know=True)  # Another may have submitted it meanwhile.
        path = write_script_and_code(script, job.root, config.plugins)
        write_job(with_copied_plugins(config, job.root), resolved_job.given)
        if dry_run:
            return path, None
        check_python(path, config, site, warn)
        return path, queue_script(path)


def queue_script(script: Path, *options: str) -> str:
    """Submits the script without variables that would override it, and returns the job's id."""
    return sbatch(script, sbatch_environment(script.read_text()), *options)


def site_for(config: Config) -> Site:
    """Loads the config's site, and checks that the settings which it requires are given."""
    site = load_site(config.site)
    for name in site.required:
        if not (getattr(config, name) or getattr(site, name)):
            raise UserError(f"The site {config.site} needs the setting {name}.")
    return site


def resolve_for_site(config: Config, site: Site, warn: Warn) -> "JobSpec":
    """Resolves the job for that site, which also fetches what it needs from the hub."""
    from maester.cluster.resources import require_host_memory

    gpus = config.gpus_per_node or site.gpus_per_node
    if config.device == "cpu" and site.has_gpus:
        raise UserError(f'device is "cpu", and the site {config.site} asks for GPUs. Remove it.')
    if not config.enable_checkpoint:
        warn("enable_checkpoint is false, so the time limit or a crash loses all of the run.")
    if config.enable_wandb and config.wandb_choice("wandb_mode") in (None, "online"):
        warn('If compute nodes have no network, set wandb_mode = "offline".')
    at_site = config.changed(
        gpu=config.gpu or site.gpu, network_gbit=config.network_gbit or site.network_gbit
    )
    ranks_are = f"{config.num_nodes} node(s) of {gpus}"
    job = resolve_for_ranks(at_site, config.num_nodes * gpus, warn, ranks_are)
    require_host_memory(job.stages, site, gpus)
    for warning in network_warnings(job.stored):
        warn(warning)
    # The job runs in its own folder, so it needs absolute paths.
    image = config.container
    stored = job.stored.changed(
        site=config.site if config.site in site_names() else str(locate_site(config.site)),
        container=str(Path(image).absolute()) if image and not is_url(image) else image,
    )
    return replace(job, given=config, stored=stored)


def summarize(job: "PlannedJob", site: Site, time: str, say: Say, warn: Warn) -> None:
    """Prints what each stage will take, and warns of a poor layout."""
    from maester.planning.summary import layout_warnings, summary

    for spec, saves, pace in zip(job.specs, job.saves, job.paces, strict=True):
        if job.has_stages:
            say(str(spec.span))
        for line in summary(saves, pace, spec.config.changed(time=time)):
            say(line)
        if site.has_gpus:
            for warning in layout_warnings(saves.estimate):
                warn(warning)
    say(f"{'disk':<10}up to {job.disk_gib:,.1f} GiB of checkpoints and export")


def check_disk(jobs: list["PlannedJob"], dry_run: bool, warn: Warn) -> None:
    """Refuses jobs that will not fit their disk. A dry run only warns, as it may be elsewhere."""
    from maester.cluster.resources import disk_problem

    if problem := disk_problem(jobs):
        if not dry_run:
            raise UserError(problem)
        warn(f"Without --dry-run, this is refused. {problem}")


def resolve_for_ranks(
    config: Config, ranks: int, warn: Warn, ranks_are: str = "--nproc"
) -> "JobSpec":
    """Resolves the job without a device. An error about the ranks also says what `ranks_are`."""
    from maester.checkpoint.store import damaged_newest, require_own_checkpoints
    from maester.resolve.run import resolve_job

    job = JobFolder.of(config)
    require_own_checkpoints(job)
    damaged = damaged_newest(job)
    try:
        resolved_job = resolve_job(config, ranks, None, damaged.keys())
    except UserError as error:
        hint = f" (The ranks are {ranks_are}.)" if "ranks" in str(error) else ""
        raise UserError(f"{error}{hint}") from None
    for warning in resolved_job.warnings:
        warn(warning)
    return resolved_job


def write_job(config: Config, given: Config) -> None:
    """Writes the job's folder, with the resolved `config` and the one that the user has `given`."""
    job = JobFolder.of(config)
    with writing(job.root):
        slurm_log(job.root, "").parent.mkdir(parents=True, exist_ok=True)
        claim(job)
        save_given_config(given, job.root)
        save_config(config, job.root)
        job.stop_file.unlink(missing_ok=True)
    from maester.resolve.frozen_model import names_of_starting_weights

    keep_checkpoints(names_of_starting_weights(config))


def check_python(script: Path, config: Config, site: Site, warn: Warn) -> None:
    """Warns if the job's own Python or container cannot import Maester here.

    It is no error, as a login node may be unable to run what a compute node can.
    """
    if not (config.container or site.container or site.python):
        return
    try:
        command = ["bash", str(script), "--check"]
        done = subprocess.run(
            command,
            cwd=script.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        said = done.stderr.strip().rpartition("\n")[2] if done.returncode else None
    except subprocess.TimeoutExpired:
        said = "no answer in 5 minutes"
    if said is not None:
        warn(f"The job's Python cannot run Maester on this node: {said}")
