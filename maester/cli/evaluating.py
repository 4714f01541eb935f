"""`maester eval` and `maester generate`, which need neither the training data nor an optimizer."""

import json
import math
from contextlib import closing

from maester.config import Config
from maester.distributed.world import World
from maester.errors import printable, tell
from maester.evaluation.evaluator import Evaluator
from maester.monitor.sinks import Metrics, Sample
from maester.resolve.start import Start
from maester.resolve.weights import Overrides, find_weights
from maester.training.inference import built, load_for_evaluation


def evaluate_job(config: Config, world: World, overrides: Overrides) -> int:
    """Print the metrics as JSON. Leaves nothing in the job's folder."""
    start, metrics, samples, has_failed = _measure(config, world, overrides)
    if world.rank == 0:
        which = {"step": start.state.step} if start.state else {}
        texts = {"samples": [each._asdict() for each in samples]} if samples else {}
        numbers = {key: x if math.isfinite(x) else None for key, x in metrics.items()}
        weights = str(start.checkpoint or start.name)
        print(json.dumps({"weights": weights, **which, **numbers, **texts}), flush=True)
    return world.from_rank0(lambda: int(has_failed))


def print_continuation(config: Config, world: World, overrides: Overrides) -> int:
    for sample in _measure(config, world, overrides, is_quiet=True)[2]:
        print(printable(sample.text))
    return 0


def _measure(
    config: Config, world: World, overrides: Overrides, is_quiet: bool = False
) -> tuple[Start, Metrics, list[Sample], bool]:
    """Also says whether a task has failed."""
    spec = find_weights(config, world, overrides)

    def say(text: str) -> None:
        if world.rank == 0 and (text.startswith("Warning: ") or not is_quiet):
            tell(text)

    def warn(text: str) -> None:
        say(f"Warning: {text}")

    for warning in spec.warnings:
        warn(warning)
    runner, validator = built(spec, config, world, say)
    with closing(Evaluator(spec.evaluation, runner, warn)) as evaluator:
        evaluator.require_tasks()
        load_for_evaluation(spec, runner, config.seed)
        metrics = validator.run() | evaluator.scores()
        return spec.start, metrics, evaluator.samples(), evaluator.has_failed
