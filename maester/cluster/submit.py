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
from maester.config import Config
from maester.config.loading import save_config, save_given_config
from maester.errors import UserError, Warn
from maester.files import writing
from maester.job.folder import JobFolder, keep_starting_checkpoints, slurm_log
from maester.job.identity import claim
from maester.job.lock import JobLock
from maester.slurm import refuse_if_queued, require_sbatch, sbatch

if TYPE_CHECKING:
    from maester.cluster.resources import PlannedJob
    from maester.resolve.spec import JobSpec

Say = Callable[[str], None]


def submit(config: Config, dry_run: bool, say: Say, warn: Warn) -> tuple[Path | None, str | None]:
    """Returns the script, and the SLURM job's id. A dry run of a job that has begun writes none."""
    from maester.cluster.resources import PlannedJob, time_limit
    from maester.resolve.spec import HOW_TO_EXTEND

    job, site = JobFolder.of(config), site_for(config)
    if not dry_run:
        require_sbatch()
    refuse_if_queued(job.root, must_know=True)
    with closing(JobLock(job)) as lock:
        lock.take_if_started()
        resolved_job = checked(config, site, warn)
        if resolved_job.current.is_done and (job.read_status() or {}).get("state") == "finished":
            done = f"The job {job.root} has finished, at step {resolved_job.current.last_step:,}"
            raise UserError(f"{done}. {HOW_TO_EXTEND}")
        planned = PlannedJob(resolved_job, site)
        config, time = resolved_job.stored, time_limit([planned], site)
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
    """Returns the SLURM job's id."""
    return sbatch(script, sbatch_environment(script.read_text()), *options)


def site_for(config: Config) -> Site:
    site = load_site(config.site)
    for name in site.required:
        if not (getattr(config, name) or getattr(site, name)):
            raise UserError(f"The site {config.site} needs the setting {name}.")
    return site


def checked(config: Config, site: Site, warn: Warn) -> "JobSpec":
    """Resolves the job for that site, which also fetches what it needs from the hub."""
    from maester.cluster.resources import require_host_memory

    gpus = config.gpus_per_node or site.gpus_per_node
    if config.device == "cpu" and site.has_gpus:
        raise UserError(f'device is "cpu", and the site {config.site} asks for GPUs. Remove it.')
    if not config.enable_checkpoint:
        warn("enable_checkpoint is false, so the time limit or a crash loses all of the run.")
    if config.enable_wandb and config.wandb_choice("wandb_mode") in (None, "online"):
        warn('If compute nodes have no network, set wandb_mode = "offline".')
    given, config = (
        config,
        config.changed(
            gpu=config.gpu or site.gpu, network_gbit=config.network_gbit or site.network_gbit
        ),
    )
    job = resolved(config, config.num_nodes * gpus, warn, f"{config.num_nodes} node(s) of {gpus}")
    require_host_memory(job.stages, site, gpus)
    image = config.container
    places = {
        "site": config.site if config.site in site_names() else str(locate_site(config.site)),
        "container": str(Path(image).absolute()) if image and not is_url(image) else image,
    }
    return replace(job, given=given, stored=job.stored.changed(**places))


def summarize(job: "PlannedJob", site: Site, time: str, say: Say, warn: Warn) -> None:
    from maester.planning.summary import layout_warnings, summary

    for spec, saves in zip(job.specs, job.saves, strict=True):
        heading = [str(spec.span)] if job.has_stages else []
        for line in [*heading, *summary(saves, spec.config.changed(time=time))]:
            say(line)
        for warning in layout_warnings(saves.estimate) if site.has_gpus else []:
            warn(warning)
    say(f"{'disk':<10}up to {job.disk_gib:,.1f} GiB of checkpoints and export")


def check_disk(jobs: list["PlannedJob"], dry_run: bool, warn: Warn) -> None:
    """A dry run may be on another machine than the cluster's, so it only warns."""
    from maester.cluster.resources import disk_problem

    if problem := disk_problem(jobs):
        if not dry_run:
            raise UserError(problem)
        warn(f"Without --dry-run, this is refused. {problem}")


def resolved(config: Config, ranks: int, warn: Warn, ranks_are: str = "--nproc") -> "JobSpec":
    from maester.checkpoint.store import damaged_newest, require_own_checkpoints
    from maester.resolve.run import resolve_job

    require_own_checkpoints(job := JobFolder.of(config))
    damaged = damaged_newest(job)
    try:
        resolved_job = resolve_job(config, ranks, None, damaged.keys())
    except UserError as error:
        raise UserError(
            f"{error} (The ranks are {ranks_are}.)" if "ranks" in str(error) else error
        ) from None
    for warning in resolved_job.warnings:
        warn(warning)
    return resolved_job


def write_job(config: Config, given: Config) -> None:
    job = JobFolder.of(config)
    with writing(job.root):
        slurm_log(job.root, "").parent.mkdir(parents=True, exist_ok=True)
        claim(job)
        save_given_config(given, job.root)
        save_config(config, job.root)
        job.stop_file.unlink(missing_ok=True)
    keep_starting_checkpoints(config)


def check_python(script: Path, config: Config, site: Site, warn: Warn) -> None:
    """Only a warning, as a login node may be unable to run what a compute node can."""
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
