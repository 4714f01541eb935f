"""Runs one stage of a job: it builds the trainer and the loop, trains, and records the end."""

import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from maester import progress
from maester.checkpoint.compile_cache import CompileCache
from maester.checkpoint.mirror import mirror_url
from maester.config.settings import StepSettings
from maester.data.feed import Feed
from maester.distributed.world import World
from maester.errors import Outage, SharedError, UserError
from maester.hardware.limits import capped_memory, is_host_out_of_memory, is_out_of_memory
from maester.job.identity import find_moved, has_moved
from maester.monitor.console import Console
from maester.monitor.metrics import Monitor
from maester.monitor.metrics_file import starting_scores
from maester.monitor.sinks import open_sinks
from maester.monitor.timeline import Timeline
from maester.planning.automatic import decided
from maester.planning.estimate import Estimate
from maester.planning.fit import host_advice, memory_advice
from maester.planning.memory import estimate_memory, fits
from maester.resolve.run import estimate_of
from maester.resolve.spec import JobSpec, RunSpec
from maester.training.evaluations import Evaluations
from maester.training.guards.corruption import Corruption, DeviceChecks
from maester.training.guards.kernel_check import checked_step
from maester.training.guards.replays import Replays
from maester.training.guards.stopping import FOLDER_MOVED, StopRequests, describe_request
from maester.training.guards.stragglers import Stragglers
from maester.training.guards.watchdog import Watchdog
from maester.training.introduction import introduce, step_lines
from maester.training.loop import Loop
from maester.training.mirroring import UPLOADING
from maester.training.saver import Saver
from maester.training.trainer import Trainer
from maester.training.validations import Validations


def run_stage(job: JobSpec, world: World, requests: StopRequests, console: Console) -> int | None:
    """Returns the exit status, or None if another stage follows. It may raise `Corruption`."""
    spec = job.current
    estimate = estimate_of(spec, world.device)
    introduce(job, estimate, world, console)
    try:
        with capped_memory(spec.limits, world.device):
            with Watchdog(world, spec.job, spec.guards).watching():
                estimate = _with_checked_kernels(spec, estimate, world, console)
            return _train_and_finish(job, estimate.step, world, requests, console)
    except BaseException as error:
        if not is_out_of_memory(error):
            raise
        on_host = is_host_out_of_memory(error) and not estimate.machine.is_cpu
        advice = host_advice if on_host else memory_advice
        raise UserError(f"Rank {world.rank} ran out of memory. {advice(estimate)}") from None


def _with_checked_kernels(
    spec: RunSpec, planned: Estimate, world: World, console: Console
) -> Estimate:
    """Checks the kernels, and returns the estimate with a plain one for each that has failed.

    Plain kernels may need more memory, so the settings that are "auto" are then decided again.
    """
    _compile_cache(spec, spec.step, world).load()  # The check is the first to compile.
    step = checked_step(spec, world, console.say)
    if step == spec.step:
        return planned
    undecided = replace(planned, step=step.changed(train_batch_size=spec.config.train_batch_size))

    def decide() -> StepSettings:
        now = decided(undecided)
        if not fits(now) and estimate_memory(now).peak > estimate_memory(planned).peak:
            raise UserError(f"With its plain kernels the job does not fit. {memory_advice(now)}")
        return now.step

    step = world.from_rank0(decide)
    checked = replace(planned, step=step)
    for line in step_lines(checked):
        if line not in step_lines(planned):
            console.say(line)
    return checked


def _compile_cache(spec: RunSpec, settings: StepSettings, world: World) -> CompileCache:
    folder = spec.job if spec.config.enable_checkpoint else None
    return CompileCache(folder, settings, spec.dims, world)


def _train_and_finish(
    job: JobSpec, settings: StepSettings, world: World, requests: StopRequests, console: Console
) -> int | None:
    """Runs the loop, saves and exports. Returns the exit status, or None if a stage follows."""
    spec = job.current
    watchdog = Watchdog(world, spec.job, spec.guards)
    with ExitStack() as cleanup:  # What is slow to close, such as W&B, waits until all is saved.
        with watchdog.watching(), progress.listening(watchdog.heartbeat_for_all):
            trainer = Trainer(spec, world, settings)
            loop = _build_loop(job, trainer, watchdog, requests, console, cleanup)
            saver = loop.saver
            try:
                request = loop.run()
                exports = request != FOLDER_MOVED and saver.save_the_end(trainer)
            except Corruption:
                with watchdog.extended_timeout():
                    saver.wait()  # That save is of a step that has passed the checks.
                raise
            except BaseException as error:
                saver.linger(spec.guards.train_timeout_seconds)
                if isinstance(error, SharedError):
                    _stop_if_moved(loop, console)
                raise
            _stop_if_moved(loop, console)
            with world.agreeing():
                if fault := loop.feed.error:
                    problem = "cannot be had" if isinstance(fault, Outage) else "is bad"
                    raise UserError(f"The data for step {trainer.step + 1} {problem}. {fault}")

        if trainer.step < spec.last_step and not (request or trainer.guard.failed_steps):
            return None

        def finish() -> None:
            if exports:
                saver.export(trainer)
            owes_scores = loop.validations.is_owed or loop.evaluations.is_owed
            _record_the_end(trainer, request, owes_scores, console)
            requests.fulfil()

        # The others wait, as a launcher may kill rank 0 some time after they have ended.
        world.from_rank0(finish)
    return 1 if trainer.guard.failed_steps else 0


def _build_loop(
    job: JobSpec,
    trainer: Trainer,
    watchdog: Watchdog,
    requests: StopRequests,
    console: Console,
    cleanup: ExitStack,
) -> Loop:
    """Loads the trainer, and opens all that the loop needs. `cleanup` will close it."""
    spec, world, settings = trainer.spec, trainer.world, trainer.settings
    batches = cleanup.enter_context(closing(trainer.batches()))
    feed = Feed(batches, spec.skips, settings.global_batch * settings.seq_len)
    trainer.load()  # Meanwhile the data's workers start.

    shown_config = spec.config.changed(stages=job.stored.stages)
    sinks = open_sinks(shown_config, trainer.step, console.warn) if world.rank == 0 else []
    monitor = Monitor(
        spec.monitor,
        settings,
        trainer.plain_model,
        world,
        console,
        sinks,
        trainer.step,
        trainer.tokens,
        spec.last_step,
    )
    cleanup.enter_context(monitor)
    if world.rank == 0:
        monitor.starting_scores = starting_scores(spec.job.metrics)
    checks = DeviceChecks(trainer)
    return Loop(
        trainer=trainer,
        feed=feed,
        saver=Saver(spec.checkpoints, spec.job, world, spec.data.tokenizer, console.say),
        monitor=monitor,
        timeline=Timeline(spec.job, world.rank == 0),
        watchdog=watchdog,
        stragglers=Stragglers(spec, world, requests, console.warn),
        checks=checks,
        replays=Replays(trainer, checks, watchdog, console.warn),
        requests=requests,
        compile_cache=_compile_cache(spec, settings, world),
        validations=Validations(trainer, monitor, watchdog, requests),
        evaluations=cleanup.enter_context(
            closing(Evaluations(trainer, monitor, watchdog, requests))
        ),
    )


def _stop_if_moved(loop: Loop, console: Console) -> None:
    """Ends the job if its folder has moved, after saving where the folder is now.

    Going on at the old path would split the job in two.
    """
    trainer = loop.trainer
    spec, world = trainer.spec, trainer.world
    if not world.from_rank0(partial(has_moved, spec.job)):
        return
    loop.saver.linger(None)
    problem = f"The folder {spec.job.root} was moved or removed while the job ran"
    if (job := world.from_rank0(partial(find_moved, spec.job))) is None:
        raise SharedError(f"{problem}. Start the job by its new path, to go on from its last save.")
    loop.check_before_saving()
    is_saved = world.from_rank0(job.checkpoint(trainer.step).exists)
    if spec.checkpoints.enable_checkpoint and not is_saved:
        there = Saver(spec.checkpoints, job, world, spec.data.tokenizer, console.say)
        there.save(*trainer.snapshot(), keep_older=True)
    reason = describe_request(FOLDER_MOVED)
    world.from_rank0(partial(job.write_status, "stopped", reason, trainer.step))
    raise SharedError(f"{problem}, so it stopped after step {trainer.step}. It is now {job.root}.")


def _record_the_end(trainer: Trainer, request: int, owes_scores: bool, console: Console) -> None:
    """Writes the job's status, which is failed, stopped or finished, and says why it has ended."""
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
        if mirror_url(trainer.spec.config):  # `Mirroring.finish` has the last word.
            job.write_status("running", UPLOADING, step)
        else:
            job.write_status("finished", None, step)
        shutil.rmtree(job.compiled, ignore_errors=True)
