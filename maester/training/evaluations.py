"""Decides when a job evaluates, and makes up for an evaluation that a stop or crash cut short."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from maester.errors import UserError
from maester.evaluation.evaluator import Evaluator
from maester.evaluation.runner import Interrupted, Runner
from maester.files import read_stored, write_stored
from maester.hardware.limits import is_out_of_memory
from maester.monitor.metrics import Monitor
from maester.seeds import derive_seed
from maester.training.guards.stopping import StopRequests
from maester.training.guards.watchdog import Watchdog
from maester.training.trainer import Trainer

_FORMAT_VERSION = 1
_MOST_TRIES = 2
_TOO_LARGE = "The evaluation does not fit in memory. Lower evaluation.max_length."


class _Record(BaseModel):
    """Tracks an evaluation that has not ended. It is stored in the job's folder."""

    settings: str
    """This is a hash of the `[evaluation]` table."""
    step: int = 0
    """This step is owed an evaluation, or none if it is 0."""
    stops: int = 0
    """That step's evaluation has been stopped this many times."""
    crashes: int = 0
    """This many evaluations in a row have crashed. One counts as crashed until it has ended."""


class Evaluations:
    """Runs the tasks and samples of `[evaluation]`. All ranks call its methods together."""

    def __init__(
        self, trainer: Trainer, monitor: Monitor, watchdog: Watchdog, requests: StopRequests
    ):
        spec, world = trainer.spec, trainer.world
        self._spec = spec
        self._world = world
        self._file = spec.job.owed_evaluation
        self._monitor = monitor
        self._watchdog = watchdog
        self._requests = requests
        self._evaluator: Evaluator | None = None
        self.is_owed = False
        """This says whether the weights as they are now have yet to be evaluated."""
        if spec.evaluation:
            runner = Runner(
                trainer.model, trainer.mesh, world, trainer.settings, spec.limits, self._should_stop
            )
            self._evaluator = Evaluator(spec.evaluation, runner, monitor.console.warn)
            self.is_owed = world.from_rank0(lambda: self._read().step == trainer.step > 0)

    def is_due(self, step: int) -> bool:
        if not (evaluation := self._spec.evaluation):
            return False
        last = self._spec.step.train_num_steps
        return step == last or step % (evaluation.settings.interval or last) == 0

    def owe(self, step: int) -> bool:
        """Records that the step is owed an evaluation. This must come before the step's save.

        Returns whether the step should be saved first, because the last evaluation crashed.
        """
        self.is_owed = self._spec.checkpoints.enable_checkpoint

        def note() -> bool:
            record = self._read()
            self._write(record, step=step, stops=record.stops if record.step == step else 0)
            return 0 < record.crashes < _MOST_TRIES

        return self._world.from_rank0(note)

    def run(self, step: int) -> int:
        """Evaluates and logs. Returns the request to stop if one has cut that short, and else 0."""
        assert self._evaluator
        record = self._world.from_rank0(self._read)
        is_rank0 = self._world.rank == 0
        if reason := _reason_to_skip(record, self._file):
            if is_rank0:
                self._monitor.console.warn(f"Step {step} is not evaluated: {reason}")
                self._write(record, step=0)
            self.is_owed = False
            return 0
        self._write(record, crashes=record.crashes + 1)
        began = time.perf_counter()
        with self._watchdog.extended_timeout():
            try:
                samples, scores = self._evaluator.samples(), self._evaluator.scores()
            except Interrupted as request:
                self._write(record, stops=record.stops + 1)
                return request.args[0]
            except Exception as error:
                if is_out_of_memory(error):  # A UserError would end a submitted job for good.
                    raise RuntimeError(_TOO_LARGE) from error
                raise
        if is_rank0:
            seconds = {"eval_seconds": time.perf_counter() - began}
            self._monitor.log_evaluation(step, scores | seconds, samples)
            with suppress(OSError):
                self._file.unlink()
        self.is_owed = False
        return 0

    def close(self) -> None:
        if self._evaluator:
            self._evaluator.close()

    def _should_stop(self) -> int:
        self._watchdog.beat()
        return self._requests.pending()

    def _read(self) -> _Record:
        """Reads the record. Its counts start again from 0 if the settings have changed."""
        assert self._spec.evaluation
        settings = f"{derive_seed(self._spec.evaluation.settings.model_dump_json()):x}"
        with suppress(UserError, ValidationError):
            record = _Record(**read_stored(self._file, _FORMAT_VERSION))
            if record.settings == settings:
                return record
            return _Record(settings=settings, step=record.step)
        return _Record(settings=settings)

    def _write(self, record: _Record, **changes: int) -> None:
        if self._world.rank == 0:
            with suppress(OSError):
                write_stored(self._file, _FORMAT_VERSION, record.model_dump() | changes)


def _reason_to_skip(record: _Record, file: Path) -> str | None:
    if record.crashes >= _MOST_TRIES:
        return (
            f"the job has died in {record.crashes} evaluations in a row. To try again, change "
            f"[evaluation], or delete {file}."
        )
    if record.stops >= _MOST_TRIES:
        return f"that has been stopped {record.stops} times. `maester eval` can make up for it."
    return None
