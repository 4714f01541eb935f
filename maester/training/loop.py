"""The loop around the step: logging, validating, saving, evaluating, and agreeing when to stop.

Any rank may learn of a reason to stop: a request, such as a signal (`guards/stopping.py`), bad data
or a failed save. No rank acts on that alone. In each step all ranks vote, by taking the maximum of
what they know, so one rank's reason suffices and all act on the same `Decision`. A validation or
evaluation holds the same kind of vote between its batches. Bad steps need none, as all ranks have
the same loss and norm.

After a request, bad data or bad steps, `stage.py` saves a checkpoint of the last step. A check that
finds wrong numbers instead raises `Corruption` on all ranks, and nothing more is saved.
"""

import gc
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from maester.background import in_background
from maester.checkpoint.compile_cache import CompileCache
from maester.data.dataset import Batch
from maester.data.feed import Feed
from maester.distributed.activity import doing
from maester.monitor.metrics import Monitor, StepResult
from maester.monitor.profiling import Profiler
from maester.monitor.timeline import Timeline
from maester.training.evaluations import Evaluations
from maester.training.guards.corruption import DeviceChecks
from maester.training.guards.replays import Replays
from maester.training.guards.stopping import FOLDER_MOVED, StopRequests
from maester.training.guards.stragglers import Stragglers
from maester.training.guards.watchdog import Watchdog
from maester.training.saver import Saver
from maester.training.trainer import Trainer
from maester.training.validations import Validations


class Decision(NamedTuple):
    """Each field is the maximum over all ranks."""

    stop_request: int
    """This is 0 if there is none. `guards/stopping.py` has the others."""
    save_is_due: bool
    data_failed: bool
    save_failed: bool


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    feed: Feed
    saver: Saver
    monitor: Monitor
    timeline: Timeline
    watchdog: Watchdog
    stragglers: Stragglers
    checks: DeviceChecks
    replays: Replays
    requests: StopRequests
    compile_cache: CompileCache
    validations: Validations
    evaluations: Evaluations

    def run(self) -> int:
        """Trains until the stage ends or the ranks agree to stop. Returns the request, if any."""
        trainer, spec, watchdog = self.trainer, self.trainer.spec, self.watchdog
        first_step = trainer.step + 1
        profiler = Profiler(
            spec.monitor,
            spec.job,
            trainer.world,
            watchdog.extended_timeout,
            self.monitor.console.warn,
        )
        self.checks.run()
        decision = self._fetch_batch_and_start_vote(may_save=False).result()
        request = decision.stop_request or self._run_missed_evaluations()
        watchdog.allow("init_timeout_seconds")
        with _without_automatic_collection():
            while trainer.step < spec.span.last:
                if request or decision.data_failed or trainer.guard.failed_steps:
                    break
                step = trainer.step + 1
                batch, waited = self.feed.batch, self.feed.waited
                is_logged = (
                    self.monitor.is_due(step)
                    or self.validations.is_due(step)
                    or self.evaluations.is_due(step)
                )
                with profiler.watching(step), self.stragglers.timing(batch, waited, is_logged):
                    gradients = trainer.compute_gradients(batch, is_logged, watchdog.beat)
                    # The vote travels while the devices update, which hides its latency. Voting
                    # earlier would gain nothing, and a signal during backward would miss it.
                    vote = self._fetch_batch_and_start_vote(may_save=True)
                    result = trainer.update(gradients)
                self.replays.keep(batch, is_logged, result)
                decision = vote.result()
                request = decision.stop_request
                if request == FOLDER_MOVED:  # Nothing may be written to the old path any more.
                    break

                self.monitor.count(step, waited)
                if is_logged or decision.save_is_due or self.replays.is_full:
                    result = self.replays.catch_up() or result
                if is_logged:
                    self.checks.run_if_due()
                    interruption = self._validate_and_log(batch, result)
                    request = request or interruption
                request = self._save_and_evaluate(decision, request)

                if step == first_step:
                    self._settle_in()
                elif step % trainer.settings.gc_freq == 0:
                    gc.collect()
        watchdog.allow("slow_timeout_seconds")
        self.check_before_saving()
        self.timeline.switch("saving", trainer.step)
        return request

    def check_before_saving(self) -> None:
        """Raises `Corruption` unless the steps so far pass the checks for wrong numbers."""
        self.replays.catch_up()
        self.checks.run_before_a_save()

    def _fetch_batch_and_start_vote(self, may_save: bool) -> Future[Decision]:
        """Starts telling all ranks what this one knows.

        The next step's batch is fetched first, so that bad data in it is part of the vote.
        """
        step, world = self.trainer.step, self.trainer.world
        request = self.requests.pending()
        save_is_due = may_save and self.saver.is_due(step)
        if step < self.trainer.spec.span.last and not request:
            with doing("data"):
                self.feed.advance(step + 1)
        own = Decision(request, save_is_due, self.feed.error is not None, self.saver.has_failed)
        return in_background(world.all_reduce, own, _merged)

    def _run_missed_evaluations(self) -> int:
        """Validates starting weights, and repeats a validation or evaluation that a stop cut short.

        Returns a request to stop, if one has arrived meanwhile.
        """
        request = self.validations.make_up() if self.validations.is_owed else 0
        if self.evaluations.is_owed and not request:
            request = self.evaluations.run(self.trainer.step)
        return request

    def _validate_and_log(self, batch: Batch, result: StepResult) -> int:
        """Returns a request to stop, if one has cut the validation short."""
        trainer = self.trainer
        request = 0
        metrics = self.monitor.measure(trainer.step, trainer.tokens, result) | trainer.counts()
        metrics |= self.stragglers.measure(trainer.step)
        if trainer.spec.config.mup_log_coord_check:
            with self.watchdog.extended_timeout():
                metrics |= trainer.coordinates(batch)
        if self.validations.is_due(trainer.step):
            with self.timeline.during("evaluating", trainer.step):
                scores, request = self.validations.run()
            metrics |= scores
        self.monitor.log(trainer.step, metrics)
        self.timeline.note_logged(trainer.step)
        return request

    def _save_and_evaluate(self, decision: Decision, request: int) -> int:
        """Returns the request to stop, which may also arrive during an evaluation."""
        trainer, config, step = self.trainer, self.trainer.spec.config, self.trainer.step
        is_last = step == trainer.spec.span.last
        is_sound = not trainer.guard.failed_steps
        evaluates = self.evaluations.is_due(step) and is_sound
        saves = decision.save_is_due
        if evaluates:
            crashed_last_time = self.evaluations.owe(step)
            saves |= (crashed_last_time or is_last) and config.enable_checkpoint
        if decision.save_failed or (saves and is_sound):
            with self.timeline.during("saving", step), self.watchdog.extended_timeout():
                self.saver.wait()  # This raises the error of a failed save, on all ranks.
                self.check_before_saving()
                is_permanent = bool(request) or is_last or step % config.checkpoint_interval == 0
                self.saver.start(*trainer.snapshot(), is_temporary=not is_permanent)
        if evaluates and not request:
            with self.timeline.during("saving", step), self.watchdog.extended_timeout():
                self.saver.wait()  # A crash in the evaluation must not cost the checkpoint.
            with self.timeline.during("evaluating", step):
                request = self.evaluations.run(step)
        return request

    def _settle_in(self) -> None:
        """Keeps what the first step has compiled, and switches to the shorter timeout."""
        self.compile_cache.save()
        gc.collect()
        gc.freeze()  # What compiling left is there to stay, and slow to look through.
        self.watchdog.allow("train_timeout_seconds")
        self.timeline.switch("training", self.trainer.step)


def _merged(ours: Decision, theirs: Decision) -> Decision:
    return Decision._make(map(max, ours, theirs))


@contextmanager
def _without_automatic_collection() -> Iterator[None]:
    """Turns off automatic garbage collection, which would pause each rank at another time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
