"""`maester eval` and `maester generate`, which need neither the training data nor an optimizer."""

import json
import math
from contextlib import closing
from typing import Any, NamedTuple

from maester.config import Config
from maester.distributed.world import World
from maester.errors import printable, tell
from maester.evaluation.evaluator import Evaluator
from maester.monitor.sinks import Metrics, Sample
from maester.resolve.start import Start
from maester.resolve.weights import Overrides, find_weights
from maester.training.inference import build_for_evaluation, load_for_evaluation


class _Results(NamedTuple):
    start: Start
    metrics: Metrics
    samples: list[Sample]
    has_failed_task: bool


def evaluate_job(config: Config, world: World, overrides: Overrides) -> int:
    """Prints the metrics as JSON, and leaves nothing in the job's folder."""
    results = _evaluate(config, world, overrides)
    if world.rank == 0:
        start = results.start
        shown: dict[str, Any] = {"weights": str(start.checkpoint or start.name)}
        if start.state:
            shown["step"] = start.state.step
        shown |= {key: x if math.isfinite(x) else None for key, x in results.metrics.items()}
        if results.samples:
            shown["samples"] = [sample._asdict() for sample in results.samples]
        print(json.dumps(shown), flush=True)
    return world.from_rank0(lambda: int(results.has_failed_task))


def print_continuation(config: Config, world: World, overrides: Overrides) -> int:
    for sample in _evaluate(config, world, overrides, is_quiet=True).samples:
        print(printable(sample.text))
    return 0


def _evaluate(
    config: Config, world: World, overrides: Overrides, is_quiet: bool = False
) -> _Results:
    """Loads the weights, and validates, scores and samples. If quiet, it prints only warnings."""
    spec = find_weights(config, world, overrides)

    def say(text: str) -> None:
        if world.rank == 0 and (text.startswith("Warning: ") or not is_quiet):
            tell(text)

    def warn(text: str) -> None:
        say(f"Warning: {text}")

    for warning in spec.warnings:
        warn(warning)
    runner, validator, frozen = build_for_evaluation(spec, config, world, say)
    with closing(Evaluator(spec.evaluation, runner, warn)) as evaluator:
        evaluator.require_tasks()
        load_for_evaluation(spec, runner, frozen, config.seed)
        metrics = validator.run() | evaluator.scores()
        return _Results(spec.start, metrics, evaluator.samples(), evaluator.has_failed)
