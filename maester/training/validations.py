"""Decides when a job validates, and makes up for a validation that a stop has cut short."""

from maester.evaluation.runner import Interrupted
from maester.job.history import History
from maester.monitor.metrics import Monitor
from maester.monitor.metrics_file import last_line
from maester.monitor.sinks import Metrics
from maester.training.guards.stopping import StopRequests
from maester.training.guards.watchdog import Watchdog
from maester.training.trainer import Trainer


class Validations:
    """Measures the loss on `dataset.eval_dirs`. All ranks call its methods together."""

    def __init__(
        self, trainer: Trainer, monitor: Monitor, watchdog: Watchdog, requests: StopRequests
    ):
        self._trainer = trainer
        self._spec = trainer.spec
        self._world = trainer.world
        self._monitor = monitor
        self._watchdog = watchdog
        self._requests = requests
        self.is_owed = bool(self._spec.held_out) and self._world.from_rank0(self._is_missing)
        """This says whether the weights as they are now have yet to be validated."""

    def is_due(self, step: int) -> bool:
        last = self._spec.step.train_num_steps
        is_due = step == last or step % (self._spec.config.eval_interval or last) == 0
        return bool(self._spec.held_out) and is_due

    def run(self) -> tuple[Metrics, int]:
        """Returns the metrics, or else the request to stop that has cut the validation short."""
        self.is_owed = True
        with self._watchdog.extended_timeout():
            try:
                metrics = self._trainer.validator.run(self._go_on_or_stop)
            except Interrupted as request:
                return {}, request.args[0]
        self.is_owed = False
        return metrics, 0

    def make_up(self) -> int:
        """Validates before this start's first step. Returns the request to stop, if any."""
        metrics, request = self.run()
        self._monitor.log_evaluation(self._trainer.step, metrics, [])
        if self._world.rank == 0 and self._has_starting_weights():
            self._monitor.starting_scores = metrics
        return request

    def _is_missing(self) -> bool:
        """Says whether the step that the job starts from should have a validation, and has none.

        Starting weights are validated too, so that the job's change shows from there.
        """
        if not self._spec.start.resumes:
            return self._has_starting_weights()
        step = self._trainer.step
        line = last_line(self._spec.job.metrics)
        if line.get("step") != step:
            return self._has_starting_weights()
        was_validated = any(key.endswith("/bits_per_byte") for key in line)
        return step > 0 and self.is_due(step) and not was_validated

    def _has_starting_weights(self) -> bool:
        """Says whether the weights are still those of `forced_load_path`.

        That can hold at a resume too: a branch that takes its trunk's step saves that step when it
        is stopped, even if it has not trained yet.
        """
        if not self._spec.start.resumes:
            return self._spec.start.name is not None
        first = History(self._spec.job).periods[0]
        return first.step == self._trainer.step + 1 and bool(first.settings["forced_load_path"])

    def _go_on_or_stop(self) -> None:
        self._watchdog.beat()
        if request := int(self._world.all_reduce_max(self._requests.pending())[0]):
            raise Interrupted(request)
