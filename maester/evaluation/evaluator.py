"""Task scores and samples of the live model.

Rank 0 gets the tasks' requests from lm-eval, which runs in a process of its own, and deals them to
the ranks. All ranks run the model on their shares. Rank 0 collects the results, and has lm-eval
turn them into scores.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from maester.background import in_background
from maester.errors import UserError, first_line
from maester.evaluation.generation import Prompt, generate
from maester.evaluation.harness_process import HarnessProcess
from maester.evaluation.likelihood import Work, likelihoods, share_out
from maester.evaluation.requests import Requests, Results
from maester.evaluation.runner import Runner
from maester.evaluation.spec import EvaluationSpec, refuse
from maester.monitor.sinks import Metrics, Sample

T = TypeVar("T")


class _Share(NamedTuple):
    """Holds the work of the ranks that run the same tokens."""

    rows: Work
    prompts: dict[int, Prompt]


class _LoadedTasks(NamedTuple):
    requests: Requests
    failures: dict[str, str]
    """This has the reason for each task that could not be loaded."""
    shares: list[_Share]


class Evaluator:
    """All ranks call its methods together. Rank 0 talks to lm-eval, and gets the results."""

    def __init__(self, spec: EvaluationSpec, runner: Runner, warn: Callable[[str], None]):
        self._spec = spec
        self._runner = runner
        self._world = runner.world
        self._warn = warn
        self.has_failed = False
        """This becomes true on rank 0 once any task has failed."""
        self._own_share = _Share([], {})

        # Only rank 0 uses these.
        self._requests = Requests(spec.prompter)
        self._loading: Future[_LoadedTasks] | None = None
        self._shown_warnings: set[str] = set()
        self._harness: HarnessProcess | None = None
        self._harness_lock = threading.Lock()
        self._is_closed = False
        self._start_loading()  # The tasks load while the job trains.

    def close(self) -> None:
        with self._harness_lock:
            self._is_closed = True
            if self._harness:
                self._harness.close()

    def require_tasks(self) -> None:
        """Waits until the tasks are loaded, and refuses any that cannot be."""

        def check() -> None:
            if self._loading:
                refuse(self._loading.result().failures)

        self._world.from_rank0(check)

    def samples(self) -> list[Sample]:
        """Continues each of `evaluation.prompts`. Only rank 0 gets the texts."""
        prompts, prompter = self._spec.prompts(), self._spec.prompter
        if not prompts:
            return []
        results = self._run(_Share([], self._dealt(prompts)[self._runner.share]))
        return [
            Sample(self._spec.settings.prompts[n], prompter.continuation(prompts[n].ids, new))
            for n, new in sorted(results.generated.items())
        ]

    def scores(self) -> Metrics:
        """Returns the tasks' scores on rank 0. A task that fails is left out, with a warning.

        It raises `Interrupted` if the job is asked to stop.
        """
        if not self._spec.settings.tasks:
            return {}
        if self._world.from_rank0(lambda: self._loading is not None):
            self._distribute_requests()
        results = self._run(self._own_share)
        metrics: Metrics = {}
        for task in self._world.from_rank0(lambda: list(self._requests.answers)):
            scoring = in_background(self._score, task, results) if self._world.rank == 0 else None
            metrics |= self._await(scoring, f"The task {task}") or {}
        if not self._requests.answers:  # The tasks may load in time for the next evaluation.
            self._start_loading()
        return metrics

    def _start_loading(self) -> None:
        if self._world.rank == 0 and self._spec.settings.tasks:
            self._loading = in_background(self._load_tasks)

    def _living_harness(self) -> HarnessProcess:
        with self._harness_lock:
            if self._is_closed:
                raise UserError("the job has ended")
            if not (self._harness and self._harness.is_alive):  # A task may have ended it.
                self._harness = HarnessProcess(self._spec.harness_settings())
            return self._harness

    def _load_tasks(self) -> _LoadedTasks:
        requests, failures = self._spec.load(self._living_harness())
        rows = share_out(requests.continuations, self._runner)
        prompts = self._dealt(requests.prompts)
        shares = [_Share(*pair) for pair in zip(rows, prompts, strict=True)]
        return _LoadedTasks(requests, failures, shares)

    def _distribute_requests(self) -> None:
        """Waits for the tasks to load, and sends each rank its share, which it keeps for good."""
        loaded = self._await(self._loading, "lm-eval")
        if loaded is None:
            empty_shares = [_Share([], {}) for _ in range(self._runner.shares)]
            loaded = _LoadedTasks(Requests(self._spec.prompter), {}, empty_shares)
        self._requests = loaded.requests
        for task, reason in loaded.failures.items():
            self._fail(f"The task {task}", reason)
        share_of_rank = self._world.gather_on_rank0(self._runner.share)
        self._own_share = self._world.scatter([loaded.shares[n] for n in share_of_rank])
        self._loading = None

    def _dealt(self, prompts: list[Prompt]) -> list[dict[int, Prompt]]:
        """Deals the prompts out in the order of their lengths, so that the shares are even."""
        order = sorted(range(len(prompts)), key=lambda n: len(prompts[n].ids))
        count = self._runner.shares
        return [{n: prompts[n] for n in order[share::count]} for share in range(count)]

    def _run(self, share: _Share) -> Results:
        """Runs the model on this rank's share. Rank 0 gets all ranks' results, the others none."""
        with self._runner.working():
            own = Results(
                likelihoods(share.rows, self._runner),
                generate(share.prompts, self._runner, self._spec.prompter),
            )
        merged = self._world.tree.reduce(own, Results.merged)
        return merged if self._world.rank == 0 else Results({}, {})

    def _score(self, task: str, results: Results) -> Metrics:
        answers = [answer(results) for answer in self._requests.answers[task]]
        harness = self._living_harness()
        scores = harness.call("scores", task, answers)
        for warning in harness.call("warnings"):
            if warning not in self._shown_warnings:
                self._shown_warnings.add(warning)
                self._warn(warning)
        return scores

    def _await(self, work: Future[T] | None, what: str) -> T | None:
        """Waits for rank 0's work, while all ranks listen for a request to stop.

        It returns None on the other ranks, and if the work has failed or timed out.
        """
        timeout = self._spec.timeout_seconds
        deadline = time.monotonic() + timeout
        while self._runner.agree(is_busy=bool(work and wait([work], 0.1).not_done)):
            if work and time.monotonic() > deadline:
                self._fail(what, f"it took over slow_timeout_seconds ({timeout})")
                self._living_harness().close()
                work = None
        if work is None:
            return None
        if error := work.exception():
            self._fail(what, first_line(error))
            return None
        return work.result()

    def _fail(self, what: str, reason: str) -> None:
        self.has_failed = True
        self._warn(f"{what} has failed, and gives no score: {reason}")
