"""The loop around the step: logging, validating, saving, evaluating, and knowing when to stop."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from maester.checkpoint.compile_cache import CompileCache
from maester.data.feed import Feed
from maester.monitor.metrics import Monitor
from maester.monitor.profiling import Profiler
from maester.training.evaluations import Evaluations
from maester.training.guards.stopping import FOLDER_MOVED, StopRequests
from maester.training.guards.watchdog import Watchdog
from maester.training.saver import Saver
from maester.training.trainer import Trainer
from maester.training.validations import Validations


def run_loop(
    trainer: Trainer,
    feed: Feed,
    saver: Saver,
    monitor: Monitor,
    watchdog: Watchdog,
    requests: StopRequests,
    compile_cache: CompileCache,
    validations: Validations,
    evaluations: Evaluations,
) -> int:
    """Train until the stage ends, bad steps, bad data, or a request to stop, which is returned."""
    spec, world, guard = trainer.spec, trainer.world, trainer.guard
    first, last = trainer.step + 1, spec.span.last
    profiler = Profiler(
        spec.monitor, spec.job, world, watchdog.extended_timeout, monitor.console.warn
    )
    trainer.on_microbatch = watchdog.beat
    votes: list[Callable[[], list[float]]] = []

    def vote(step: int) -> None:
        """Take the batch after that step, and start sharing what may keep it from being used."""
        request, is_due = requests.pending(), step >= first and saver.is_due(step)
        if step < last and not request:
            feed.advance(step + 1)
        failures = feed.error is not None, saver.has_failed
        votes.append(world.start_all_reduce_max(request, is_due, *failures))

    # A vote travels while the devices clip and update, which need all ranks anyway. An earlier one
    # would hide no more, and would keep a signal waiting for another step.
    trainer.after_backward = lambda: vote(trainer.step)
    vote(trainer.step)
    request, _, data_failed, _ = votes.pop()()
    if validations.is_owed and not request:
        request = validations.make_up()
    if evaluations.is_owed and not request:
        request = evaluations.run(trainer.step)
    watchdog.allow("init_timeout_seconds")
    with _without_automatic_collection():
        while trainer.step < last and not (request or data_failed or guard.failed_steps):
            step, batch, waited = trainer.step + 1, feed.batch, feed.waited
            validates = validations.is_due(step)
            evaluates = evaluations.is_due(step)
            logs = monitor.is_due(step) or validates or evaluates
            with profiler.watching(step):
                result = trainer.train_step(batch, logs)

            request, saves, data_failed, save_failed = votes.pop()()
            if request == FOLDER_MOVED:
                break
            monitor.count(step, waited)
            if logs or saves:
                guard.catch_up(monitor.console.warn)
            if logs:
                metrics = monitor.measure(step, trainer.tokens, result) | trainer.counts()
                if spec.monitor.logs_coordinates:
                    with watchdog.extended_timeout():
                        metrics |= trainer.coordinates(batch)
                if validates:
                    scores, interruption = validations.run()
                    metrics, request = metrics | scores, request or interruption
                monitor.log(step, metrics)
            if evaluates := evaluates and not guard.failed_steps:
                is_risky = evaluations.owe(step) or step == last
                saves = saves or (is_risky and spec.checkpoints.enable_checkpoint)
            if save_failed or (saves and not guard.failed_steps):
                with watchdog.extended_timeout():
                    saver.wait()
                    is_regular = step == last or step % spec.checkpoints.checkpoint_interval == 0
                    saver.start(*trainer.snapshot(), is_temporary=not (is_regular or request))
            if evaluates and not request:
                with watchdog.extended_timeout():
                    saver.wait()  # So that a crash in the evaluation cannot cost the checkpoint.
                request = evaluations.run(step)

            if step == first:
                compile_cache.save()
                gc.collect()
                gc.freeze()  # What compiling left is there to stay, and slow to look through.
                watchdog.allow("train_timeout_seconds")
            elif step % spec.step.gc_freq == 0:
                gc.collect()
    watchdog.allow("slow_timeout_seconds")
    return int(request)


@contextmanager
def _without_automatic_collection() -> Iterator[None]:
    """Left to itself, each rank collects garbage at another time, and all wait for each."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
