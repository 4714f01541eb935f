"""A job from its start to its exit: all that surrounds the trainer's loop."""

import gc
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import torch

from maester.checkpoint.compile_cache import CompileCache
from maester.checkpoint.store import (
    damaged_newest,
    require_own_checkpoints,
    require_valid,
    set_aside,
)
from maester.config import Config
from maester.config.loading import save_config
from maester.config.settings import StepSettings
from maester.data import progress
from maester.data.dataset import Position
from maester.data.feed import Feed
from maester.distributed.hosts import load_same_code
from maester.distributed.world import World
from maester.errors import SharedError, UserError, first_line
from maester.files import writing
from maester.hardware.device import device_name, free_cached_memory
from maester.hardware.limits import capped_memory, is_of_the_host, is_out_of_memory
from maester.hardware.pinned import free_cached_pinned_memory
from maester.job.folder import JobFolder, keep_starting_checkpoints
from maester.job.history import History
from maester.job.identity import claim, find_moved, has_moved
from maester.launcher import SUBMITTED
from maester.models.spec import ModelSpec
from maester.monitor.console import Console
from maester.monitor.metrics import Monitor
from maester.monitor.metrics_file import starting_scores
from maester.monitor.sinks import open_sinks
from maester.optimizers.schedules import warmup_steps
from maester.parallel.layouts import ParallelDims
from maester.training.guards.kernel_check import with_sound_kernels
from maester.planning.automatic import decided, describe_choices
from maester.planning.estimate import Estimate
from maester.planning.fit import host_advice, machine_for, memory_advice
from maester.planning.memory import estimate_memory, fits
from maester.slurm import refuse_if_queued
from maester.torch_compat import reset_compiler
from maester.training.evaluations import Evaluations
from maester.job.lock import JobLock
from maester.training.guards.stopping import FOLDER_MOVED, StopRequests, describe_request
from maester.training.guards.watchdog import Watchdog
from maester.training.loop import run_loop
from maester.resolve.run import resolve
from maester.training.rollback import finish_rollback
from maester.training.saver import Saver
from maester.resolve.spec import HOW_TO_EXTEND, RunSpec
from maester.resolve.stages import set_by_stages
from maester.training.trainer import Trainer
from maester.training.validations import Validations


def run_job(config: Config, world: World) -> int:
    """Returns the exit status: 0 at the last step or when asked to stop, 1 after bad steps."""
    job, leads = JobFolder.of(config), world.rank == 0
    load_same_code(world, config.plugins)
    world.from_rank0(partial(require_own_checkpoints, job))
    with ExitStack() as cleanup:
        lock = cleanup.enter_context(closing(JobLock(job)))
        world.from_rank0(lock.take_if_started)
        if SUBMITTED not in os.environ:  # A queued job would take over this run's config.
            world.from_rank0(partial(refuse_if_queued, job.root, must_know=not lock.is_supported))
        world.from_rank0(partial(finish_rollback, job))
        damaged = damaged_newest(job, world)
        spec = resolve_for_ranks(config, world, damaged.keys())
        if spec.start.checkpoint and not spec.start.resumes:
            require_valid(spec.start.checkpoint, world)

        # The job is accepted. From here on its folder changes.
        requests = StopRequests()
        cleanup.enter_context(requests.listening())
        job = world.from_rank0(partial(_open_folder, spec, lock, world.size))
        spec = replace(spec, job=job)
        if leads:
            requests.watch(job)
        with _console(spec, world) as console:
            lock.warn_if_unsupported(console.warn)
            world.from_rank0(partial(_set_damaged_aside, job, damaged, console))
        try:
            while (status := _run_stage(spec, world, requests)) is None:
                spec = _next_stage(config, spec, world)
        except BaseException as error:
            if leads and not has_moved(job):
                with suppress(UserError):  # The disk may be the cause.
                    job.write_status("failed", first_line(error))
            raise
        if status:
            world.barrier()  # A launcher kills the other ranks as soon as one has failed.
        return status


def _run_stage(spec: RunSpec, world: World, requests: StopRequests) -> int | None:
    """Returns the exit status, or None if the next stage is to follow."""
    with _console(spec, world) as console:
        estimate = estimate_of(spec, world.device)
        _introduce(spec, estimate, world, console)
        try:
            with capped_memory(spec.limits, world.device):
                with Watchdog(world, spec.job, spec.guards).watching():
                    estimate = _with_checked_kernels(spec, estimate, world, console)
                spec = replace(spec, step=estimate.step)
                return _train_and_finish(spec, world, requests, console)
        except BaseException as error:
            if not is_out_of_memory(error):
                raise
            on_host = is_of_the_host(error) and not estimate.machine.is_cpu
            advice = host_advice if on_host else memory_advice
            raise UserError(f"Rank {world.rank} ran out of memory. {advice(estimate)}") from None


def _next_stage(config: Config, last: RunSpec, world: World) -> RunSpec:
    """It resumes from the last one's checkpoint, just as a new start would."""
    reset_compiler()
    gc.unfreeze()
    gc.collect()
    free_cached_memory(world.device)
    free_cached_pinned_memory(world.device)
    require_valid(last.job.checkpoint(last.span.last), world)
    spec = replace(resolve_for_ranks(config, world), job=last.job)
    world.from_rank0(partial(_record_start, spec, None))
    return replace(spec, warnings=[each for each in spec.warnings if each not in last.warnings])


def _console(spec: RunSpec, world: World) -> closing[Console]:
    leads = world.rank == 0
    log = spec.job.log(world.rank) if leads or not spec.monitor.log_rank0_only else None
    return closing(Console(log, on_screen=leads))


def resolve_for_ranks(config: Config, world: World, damaged: Collection[int] = ()) -> RunSpec:
    """Rank 0 resolves. Each rank gets only its own share of the position in the data."""
    positions: list[Position] = []

    def without_position() -> RunSpec:
        spec = resolve(config, world.size, world.device, damaged)
        dims, shares = spec.dims, spec.position.shares(spec.dims.data)
        positions.extend(
            [x for x in shares for _ in range(dims.stage // dims.data)] * dims.pipeline
        )
        return replace(spec, position=Position())

    return replace(world.from_rank0(without_position), position=world.scatter(positions))


def estimate_of(spec: RunSpec, device: torch.device) -> Estimate:
    machine = machine_for(spec.config, device)
    return spec.estimate_on(machine)


def checked_step(spec: RunSpec, world: World, say: Callable[[str], None]) -> StepSettings:
    models = [spec.model, spec.teacher.model] if spec.teacher else [spec.model]
    return checked_kernels(spec.step, models, spec.dims, world, say, spec.evaluation is not None)


def checked_kernels(
    step: StepSettings,
    models: list[ModelSpec],
    dims: ParallelDims,
    world: World,
    say: Callable[[str], None],
    infers: bool,
) -> StepSettings:
    """Takes the plain form of each kernel that is unsound for a job's model, which comes first in
    `models`, or for its teacher."""
    for number, model in enumerate(models):
        step = with_sound_kernels(step, model, dims, world, say, infers and number == 0)
    return step


def _with_checked_kernels(
    spec: RunSpec, planned: Estimate, world: World, console: Console
) -> Estimate:
    """Plain kernels may need more memory, and so other values for what is "auto"."""
    _compile_cache(spec, world).load()  # The check is the first to compile.
    if (step := checked_step(spec, world, console.say)) == spec.step:
        return planned
    wished = replace(planned, step=step.changed(train_batch_size=spec.config.train_batch_size))

    def decide() -> StepSettings:
        now = decided(wished)
        if not fits(now) and estimate_memory(now).peak > estimate_memory(planned).peak:
            raise UserError(f"With its plain kernels the job does not fit. {memory_advice(now)}")
        return now.step

    step = world.from_rank0(decide)
    checked = replace(planned, step=step)
    for line in (each for each in _step_lines(checked) if each not in _step_lines(planned)):
        console.say(line)
    return checked


def _compile_cache(spec: RunSpec, world: World) -> CompileCache:
    job = spec.job if spec.checkpoints.enable_checkpoint else None
    return CompileCache(job, spec.step, spec.dims, world)


def _train_and_finish(
    spec: RunSpec, world: World, requests: StopRequests, console: Console
) -> int | None:
    watchdog, cache = Watchdog(world, spec.job, spec.guards), _compile_cache(spec, world)
    with ExitStack() as cleanup:  # What is slow to close, such as W&B, waits until all is saved.
        with watchdog.watching(), progress.listening(watchdog.excuse):
            trainer = Trainer(spec, world)
            batches = cleanup.enter_context(closing(trainer.batches()))
            feed = Feed(batches, spec.skips, spec.step.global_batch * spec.step.seq_len)
            trainer.load()  # Meanwhile the data's workers start.
            sinks = (
                open_sinks(
                    spec.config.changed(stages=spec.stored.stages), trainer.step, console.warn
                )
                if world.rank == 0
                else []
            )
            done = trainer.step, trainer.tokens, spec.last_step
            monitor = Monitor(
                spec.monitor, spec.step, trainer.plain_model, world, console, sinks, *done
            )
            cleanup.enter_context(monitor)
            if world.rank == 0:
                monitor.starting_scores = starting_scores(spec.job.metrics)
            saver = Saver(spec.checkpoints, spec.job, world, spec.data.tokenizer, console.say)
            validations = Validations(trainer, monitor, watchdog, requests)
            evaluations = Evaluations(trainer, monitor, watchdog, requests)
            cleanup.enter_context(closing(evaluations))
            try:
                request = run_loop(
                    trainer,
                    feed,
                    saver,
                    monitor,
                    watchdog,
                    requests,
                    cache,
                    validations,
                    evaluations,
                )
                trainer.guard.catch_up(console.warn)
                exports = request != FOLDER_MOVED and saver.save_the_end(trainer)
            except BaseException as error:
                saver.linger(spec.guards.train_timeout_seconds)
                if isinstance(error, SharedError):
                    _stop_if_moved(trainer, saver, console)
                raise
            _stop_if_moved(trainer, saver, console)
            with world.agreeing():
                if feed.error:
                    raise UserError(f"The data for step {trainer.step + 1} is bad. {feed.error}")

        if trainer.step < spec.last_step and not (request or trainer.guard.failed_steps):
            return None

        def finish() -> None:
            if exports:
                saver.export(trainer)
            _record_the_end(trainer, request, validations.is_owed or evaluations.is_owed, console)
            requests.fulfil()

        # The others wait, as a launcher may kill rank 0 some time after they have ended.
        world.from_rank0(finish)
    return 1 if trainer.guard.failed_steps else 0


def _stop_if_moved(trainer: Trainer, saver: Saver, console: Console) -> None:
    """Saves where the job's folder is now. Going on at the old path would split the job in two."""
    spec, world = trainer.spec, trainer.world
    if not world.from_rank0(partial(has_moved, spec.job)):
        return
    saver.linger(None)
    problem = f"The folder {spec.job.root} was moved or removed while the job ran"
    if (job := world.from_rank0(partial(find_moved, spec.job))) is None:
        raise SharedError(f"{problem}. Start the job by its new path, to go on from its last save.")
    trainer.guard.catch_up(console.warn)
    is_saved = world.from_rank0(job.checkpoint(trainer.step).exists)
    if spec.checkpoints.enable_checkpoint and not is_saved:
        there = Saver(spec.checkpoints, job, world, spec.data.tokenizer, console.say)
        there.save(*trainer.snapshot(), keep_older=True)
    reason = describe_request(FOLDER_MOVED)
    world.from_rank0(partial(job.write_status, "stopped", reason, trainer.step))
    raise SharedError(f"{problem}, so it stopped after step {trainer.step}. It is now {job.root}.")


def _record_the_end(trainer: Trainer, request: int, owes_scores: bool, console: Console) -> None:
    step, job = trainer.step, trainer.spec.job
    if bad := trainer.guard.failed_steps:
        reason = f"the loss or gradient was not finite in steps {bad[0]} to {bad[-1]}"
        job.write_status("failed", reason, step)
        console.say(
            f"Error: {reason}, which changed no weight. To see their samples, run: maester data "
            f"dump {job.root} --first-step {bad[0]} --last-step {bad[-1]} --text"
        )
    elif step < trainer.spec.last_step or owes_scores:
        job.write_status("stopped", describe_request(request), step)
        unsaved = (
            ""
            if trainer.spec.checkpoints.enable_checkpoint
            else ", unsaved: enable_checkpoint is false"
        )
        console.say(f"Stopped after step {step}, for {describe_request(request)}{unsaved}")
    else:
        job.write_status("finished", None, step)
        shutil.rmtree(job.compiled, ignore_errors=True)


def _open_folder(spec: RunSpec, lock: JobLock, ranks: int) -> JobFolder:
    lock.take()
    job = claim(spec.job)
    _record_start(spec, ranks)
    keep_starting_checkpoints(spec.stored)
    with writing(spec.job.root):
        save_config(spec.stored, spec.job.root)
    spec.job.write_status("running", step=spec.span.first - 1)
    return job


def _record_start(spec: RunSpec, ranks: int | None) -> None:
    history, (first, stage) = History(spec.job), (spec.span.first, spec.span.number)
    was = history.period_of(first)
    of_the_stage = set_by_stages(spec.stored, was.stage if was else 0, stage)
    share = spec.rewarm.share if spec.rewarm and spec.rewarm.step == first - 1 else None
    fingerprints = spec.data.fingerprints
    history.record_start(
        first, stage, spec.config, fingerprints, ranks, of_the_stage, spec.skips, share
    )


def _set_damaged_aside(job: JobFolder, damaged: dict[int, str], console: Console) -> None:
    for step, damage in damaged.items():
        console.warn(
            f"THE CHECKPOINT OF STEP {step} IS DAMAGED: {damage}. It is now "
            f"{set_aside(job, step)}, and the job goes on from an earlier one."
        )


def _introduce(spec: RunSpec, estimate: Estimate, world: World, console: Console) -> None:
    config, start = spec.config, spec.start
    for warning in spec.warnings:
        console.warn(warning)
    count, trained = estimate.parameters, estimate.trained_parameters
    which = "" if trained == count else f", and {trained:,} to train"
    console.say(f"{config.model_name} {config.flavor}: {count:,} parameters{which}")
    for line in spec.data.summary(spec.span.steps * spec.step.global_batch * spec.step.seq_len):
        console.say(line)
    console.say(f"{world.size} x {device_name(world.device)} as {spec.dims}")
    for line in _step_lines(estimate):
        console.say(line)
    if spec.teacher:
        console.say(f"Learning from {spec.teacher.start.name}")
    if spec.stored.stages:
        console.say(str(spec.span))
    if skipped := spec.skips.get(spec.span.first):
        console.say(f"After a rollback, the next {skipped:,} tokens of the data are left out")
    rates = (
        f"{group.opt_class.rpartition('.')[2]} at {group.opt_cfg.get('lr', 'its default rate')}"
        for group in spec.optimizers.optimizer_groups
        if not group.is_frozen
    )
    warmup = warmup_steps(config, config.train_num_steps)
    console.say(f"{' and '.join(rates)}, after a warmup of {warmup:,} step(s)")
    if spec.kept:
        console.say(
            f"The config leaves these unset, and the job keeps its own: {', '.join(spec.kept)}"
        )
    if start.resumes and spec.is_done:
        console.say(f"The job has finished, at step {spec.last_step:,}. {HOW_TO_EXTEND}")
    if start.resumes:
        console.say(f"Resuming from {start.checkpoint}")
    elif start.name:
        console.say(f"Starting from {start.name}: its {', '.join(config.forced_load_parts)}")


def _step_lines(estimate: Estimate) -> list[str]:
    step = estimate.step
    batch = (
        f"A step is {step.global_batch} sequence(s) of {step.seq_len} tokens. A rank takes "
        f"{step.gradient_accumulation_steps} microbatch(es) of {step.train_batch_size}"
    )
    return [batch, *describe_choices(estimate)]
