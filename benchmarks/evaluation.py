"""SmolLM2-135M's score on a task, and the time for it, beside lm-eval's transformers back end."""

import argparse
import json
import statistics
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import describe_machine, seconds_of, spread
from maester.config import Config
from maester.distributed.mesh import Mesh
from maester.distributed.world import World, join
from maester.errors import warn
from maester.evaluation.evaluator import Evaluator
from maester.evaluation.runner import Runner
from maester.launcher import Launch
from maester.parallel.parallelize import build_model
from maester.resolve.weights import resolve_weights
from maester.training.loading import load_starting_weights

MODEL = "HuggingFaceTB/SmolLM2-135M"


def with_items(task: str, items: Path, folder: Path) -> str:
    """Write that task with that file in place of its data set, and return the new one's name."""
    from lm_eval.tasks import TaskManager

    path = Path(task) if Path(task).is_file() else TaskManager().task_index[task].yaml_path
    table = {
        "task": "local",
        "include": str(path.absolute()),
        "dataset_path": items.suffix[1:].replace("jsonl", "json"),
        "dataset_kwargs": {"data_files": {"test": str(items.absolute())}},
        "test_split": "test",
        **dict.fromkeys(["dataset_name", "training_split", "validation_split"]),
    }
    (folder / "task.yaml").write_text(json.dumps(table))
    return "local"


def our_evaluator(config: Config, world: World) -> Evaluator:
    spec = resolve_weights(config, {}, 1, world.device)
    model = build_model(spec.model, mesh := Mesh.build(spec.dims, world.device), spec.step)
    load_starting_weights(spec.start, model, world, 0)
    evaluator = Evaluator(spec.evaluation, Runner(model, mesh, world, spec.step, config), warn)
    evaluator.require_tasks()
    return evaluator


def compare(options: argparse.Namespace, folder: str, world: World) -> None:
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task, limit, precision = options.task, options.limit, options.precision
    table: Any = {"tasks": [task], "include_path": folder, "limit": limit}
    config = Config(
        dump_dir=folder, forced_load_path=MODEL, mixed_precision_param=precision, evaluation=table
    )
    theirs = HFLM(MODEL, device=str(world.device), dtype=precision)
    manager = TaskManager(include_path=folder, include_defaults=not options.items)
    loaded, scores = manager.load([task]), {}

    def run_theirs(size: int) -> None:
        theirs.batch_size_per_gpu = size
        found = evaluate(theirs, loaded, limit, bootstrap_iters=0)["results"][task]
        scores[f"lm-eval, batch size {size}"] = found["acc,none"], found["acc_norm,none"]

    def run_ours() -> None:
        found = ours.scores()
        scores["Maester"] = found[f"eval/{task}/acc"], found[f"eval/{task}/acc_norm"]

    with closing(our_evaluator(config, world)) as ours:
        works: list[Any] = [run_ours, *(partial(run_theirs, size) for size in options.batch_sizes)]
        times = list(zip(*(map(seconds_of, works) for _ in range(options.runs)), strict=True))
    print(f"{describe_machine(precision)}\n\n| | acc | acc_norm | Seconds | Of Maester's |")
    print("|---|---|---|---|---|")
    for (name, (acc, norm)), own in zip(scores.items(), times, strict=True):
        ratio = statistics.median(own) / statistics.median(times[0])
        print(f"| {name} | {acc:.4f} | {norm:.4f} | {spread(own, '.1f')} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="piqa", help="one with acc and acc_norm")
    parser.add_argument("--items", type=Path, help="its documents, where there is no network")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, join(Launch(0, 1, 0), 600) as world:
        if options.items:
            options.task = with_items(options.task, options.items, Path(folder))
        compare(options, folder, world)


if __name__ == "__main__":
    main()
