"""A job from its start to its exit: checking it, opening its folder, and running each stage."""

import gc
import os
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from maester.checkpoint.mirror import mirror_url, restore_from_mirror
from maester.checkpoint.store import (
    damaged_newest,
    require_own_checkpoints,
    require_valid,
    set_aside,
)
from maester.config import Config
from maester.config.loading import save_config, save_given_config
from maester.distributed.hosts import load_same_code
from maester.distributed.world import World
from maester.errors import SharedError, UserError, first_line, tell
from maester.files import writing
from maester.hardware.device import device_name, free_cached_memory
from maester.hardware.pinned import free_cached_pinned_memory
from maester.job.events import notify
from maester.job.folder import JobFolder, keep_checkpoints
from maester.job.history import History
from maester.job.identity import claim, has_moved, identity_of
from maester.job.lock import JobLock
from maester.launcher import SUBMITTED
from maester.monitor.console import Console
from maester.monitor.timeline import Timeline
from maester.resolve.frozen_model import names_of_starting_weights
from maester.resolve.run import resolve_on_all_ranks
from maester.resolve.spec import JobSpec, RunSpec
from maester.resolve.stages import set_by_stages
from maester.slurm import refuse_if_queued
from maester.torch_compat import reset_compiler
from maester.training.going_back import GoingBack
from maester.training.guards.corruption import Corruption
from maester.training.guards.stopping import StopRequests
from maester.training.mirroring import Mirroring
from maester.training.rollback import finish_rollback
from maester.training.stage import run_stage


def run_job(config: Config, world: World) -> int:
    """Returns the exit status: 0 at the last step or when asked to stop, and 1 after bad steps or
    wrong numbers."""
    began = time.time()
    folder = JobFolder.of(config)
    is_rank0 = world.rank == 0
    load_same_code(world, config.plugins)
    with ExitStack() as cleanup:
        lock = cleanup.enter_context(closing(JobLock(folder)))
        job_id = world.from_rank0(partial(_inspect_folder, config, lock))
        damaged = _damaged_steps(config, lock, world)
        job = resolve_on_all_ranks(config, world, damaged.keys(), job_id)
        folder, start = job.current.job, job.current.start
        if start.checkpoint and not start.resumes:
            require_valid(start.checkpoint, world)

        # The job is accepted. From here on its folder changes.
        requests = StopRequests(folder if is_rank0 else None)
        cleanup.enter_context(requests.listening())
        world.from_rank0(partial(_open_folder, job, lock, world))
        timeline = Timeline(folder, is_rank0)
        timeline.start(began, job.current.span.first - 1)
        if is_rank0:
            _notify_of_the_start(job.current, world)
        console = cleanup.enter_context(_console(job.current, world))
        lock.warn_if_unsupported(console.warn)
        world.from_rank0(partial(_set_damaged_aside, folder, damaged, console))
        mirroring = cleanup.enter_context(closing(Mirroring(job.current, console, is_rank0)))
        try:
            world.from_rank0(mirroring.start)
            status = _run_stages(job, world, requests, mirroring)
        except BaseException as error:
            timeline.switch("stopped")
            if is_rank0:
                _notify_of_the_end(job.current, {"state": "failed", "reason": first_line(error)})
            if is_rank0 and not has_moved(folder):
                with suppress(UserError):  # The disk may be the cause.
                    folder.write_status("failed", first_line(error))
                if isinstance(error, SharedError):  # It may have saved, and the others wait.
                    mirroring.finish()
            raise
        timeline.switch("stopped")
        world.from_rank0(mirroring.finish)
        if is_rank0:
            _notify_of_the_end(job.current, folder.read_status() or {})
        if status:
            world.barrier()  # A launcher kills the other ranks as soon as one has failed.
        return status


def _notify_of_the_start(spec: RunSpec, world: World) -> None:
    step = spec.span.first - 1
    message = f"The job has started after step {step}, on {world.size} rank(s)."
    notify(spec.job, spec.guards, "start", message, step=step)


def _notify_of_the_end(spec: RunSpec, status: dict[str, Any]) -> None:
    """Tells the owner how the job has ended, in the terms of `status.json`.

    A submitted job leaves that to the end of its attempt, which knows whether another follows.
    """
    if SUBMITTED in os.environ:
        return
    state, reason = status.get("state", "ended"), status.get("reason")
    message = f"The job has {state}: {reason.rstrip('.')}." if reason else f"The job has {state}."
    if state == "failed":
        notify(spec.job, spec.guards, "failure", message, step=status.get("step"))
    notify(spec.job, spec.guards, "end", message, step=status.get("step"))


def _inspect_folder(config: Config, lock: JobLock) -> str:
    """Makes sure that the folder is this run's to use, and returns the job's id.

    If its newest checkpoint is only in the mirror, that comes back first.
    """
    folder = JobFolder.of(config)
    require_own_checkpoints(folder)
    lock.take_if_started()
    if SUBMITTED not in os.environ:  # A queued job would take over this run's config.
        refuse_if_queued(folder.root, must_know=not lock.is_supported)
    restore_from_mirror(config, lock.take, tell)
    finish_rollback(folder)
    return identity_of(folder).id


def _damaged_steps(config: Config, lock: JobLock, world: World) -> dict[int, str]:
    """Returns what `damaged_newest` does, once the mirror has replaced what it can."""
    folder = JobFolder.of(config)
    if mirror_url(config):
        with suppress(SharedError):
            if not damaged_newest(folder, world):
                return {}
        world.from_rank0(partial(restore_from_mirror, config, lock.take, tell, tensors=True))
    return damaged_newest(folder, world)


def _run_stages(job: JobSpec, world: World, requests: StopRequests, mirroring: Mirroring) -> int:
    warned: list[str] = []
    going_back = GoingBack(world)
    while True:
        mirroring.enter(job.current)
        with _console(job.current, world) as console:
            for warning in job.warnings:
                if warning not in warned:
                    console.warn(warning)
            warned += job.warnings
            is_next_stage = False
            try:
                if (status := run_stage(job, world, requests, console)) is not None:
                    return status
                is_next_stage = True
            except Corruption as fault:
                if not world.from_rank0(
                    partial(going_back.tries_again, fault, job.current, console)
                ):
                    return 1
        job = _resumed(job, world, is_next_stage)


def _resumed(job: JobSpec, world: World, is_next_stage: bool) -> JobSpec:
    """Resumes from the newest checkpoint, just as a new start would."""
    reset_compiler()
    gc.unfreeze()
    gc.collect()
    free_cached_memory(world.device)
    free_cached_pinned_memory(world.device)
    folder = job.current.job
    steps = [job.current.span.last] if is_next_stage else world.from_rank0(folder.saved_steps)
    Timeline(folder, world.rank == 0).switch("starting", max(steps, default=0))
    if steps:
        require_valid(folder.checkpoint(steps[-1]), world)
    following = resolve_on_all_ranks(job.given, world, job_id=folder.id)
    world.from_rank0(partial(_record_start, following, None if is_next_stage else world))
    return following


def _console(spec: RunSpec, world: World) -> closing[Console]:
    is_rank0 = world.rank == 0
    log = spec.job.log(world.rank) if is_rank0 or not spec.monitor.log_rank0_only else None
    return closing(Console(log, on_screen=is_rank0))


def _open_folder(job: JobSpec, lock: JobLock, world: World) -> None:
    """Locks and claims the job's folder, and writes its history, configs and status."""
    folder = job.current.job
    lock.take()
    claim(folder)
    _record_start(job, world)
    keep_checkpoints(names_of_starting_weights(job.stored))
    with writing(folder.root):
        save_given_config(job.given, folder.root)
        save_config(job.stored, folder.root)
    folder.write_status("running", step=job.current.span.first - 1)


def _record_start(job: JobSpec, world: World | None) -> None:
    """Adds this start to the history. Without `world`, a running job has begun its next stage."""
    spec, span = job.current, job.current.span
    history = History(spec.job)
    earlier = history.period_of(span.first)
    rewarm = spec.rewarm
    history.record_start(
        step=span.first,
        stage=span.number,
        config=spec.config,
        fingerprints=spec.data.fingerprints,
        ranks=world.size if world else None,
        device=device_name(world.device) if world else None,
        set_by_stage=set_by_stages(job.stored, earlier.stage if earlier else 0, span.number),
        skips=spec.skips,
        rewarm_share=rewarm.share if rewarm and rewarm.step == span.first - 1 else None,
    )


def _set_damaged_aside(job: JobFolder, damaged: dict[int, str], console: Console) -> None:
    for step, damage in damaged.items():
        console.warn(
            f"THE CHECKPOINT OF STEP {step} IS DAMAGED: {damage}. It is now "
            f"{set_aside(job, step)}, and the job goes on from an earlier one."
        )
