"""When a job validates, and making up for a validation that a stop has cut short."""

from maester.evaluation.runner import Interrupted
from maester.monitor.metrics import Monitor
from maester.monitor.metrics_file import last_line
from maester.monitor.sinks import Metrics
from maester.training.guards.stopping import StopRequests
from maester.training.guards.watchdog import Watchdog
from maester.training.trainer import Trainer


class Validations:
    """All ranks call its methods together."""

    def __init__(
        self, trainer: Trainer, monitor: Monitor, watchdog: Watchdog, requests: StopRequests
    ):
        self._trainer, self._spec, self._world = trainer, trainer.spec, trainer.world
        self._monitor, self._watchdog, self._requests = monitor, watchdog, requests
        self.is_owed = bool(self._spec.held_out) and self._world.from_rank0(self._is_missing)
        """Whether the weights as they are now have yet to be validated."""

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
        if not self._spec.start.resumes:
            self._monitor.starting_scores = metrics
        return request

    def _is_missing(self) -> bool:
        """Starting weights are validated, so that the job's change shows from there."""
        start, step = self._spec.start, self._trainer.step
        if not start.resumes:
            return start.name is not None
        line = last_line(self._spec.job.metrics)
        was_validated = any(key.endswith("/bits_per_byte") for key in line)
        return step > 0 and self.is_due(step) and line.get("step") == step and not was_validated

    def _go_on_or_stop(self) -> None:
        self._watchdog.beat()
        if request := int(self._world.all_reduce_max(self._requests.pending())[0]):
            raise Interrupted(request)
