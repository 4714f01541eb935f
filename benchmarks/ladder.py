"""How well a ladder of small runs predicts a larger one, through `maester sweep` and `report`."""

import argparse
import json
import subprocess
import sys

from benchmarks import small_runs
from benchmarks.small_runs import VOCABULARY, Runs, Settings, model_of
from maester.cluster.ladder import ladder_of, run_to_predict
from maester.cluster.sweep import Sweep

WIDTHS, HELD_OUT_WIDTH = (32, 40, 48, 64, 80), 128
_TOKENS_PER_PARAMETER = 10


def _point(family: str, width: int) -> Settings:
    parameters = 2 * 12 * width**2 + VOCABULARY * width  # Two blocks and the lm_head.
    return model_of(family, width) | {"train_num_tokens": _TOKENS_PER_PARAMETER * parameters}


def _maester(*words: object) -> None:
    command = [sys.executable, "-m", "maester", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _swept(runs: Runs, family: str, name: str, widths: tuple[int, ...], seeds: int) -> Sweep:
    def lines(settings: Settings) -> str:
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())

    name = f"{family}-{name}"
    shared = runs.shared_settings() | {"job_name": name, "log_freq": 2, "compile": False}
    shared |= {"global_batch_size": 32, "train_batch_size": 32, "model_weights_only": False}
    points = "".join(f"[[sweep.points]]\n{lines(_point(family, width))}" for width in widths)
    path = runs.folder / f"{name}.toml"
    path.write_text(f"{lines(shared)}[sweep]\nseed = {list(range(seeds))}\n{points}")
    _maester("sweep", path, "--local")
    return Sweep.at(runs.folder / "jobs" / name)


def show_prediction(runs: Runs, family: str, seeds: int) -> None:
    rungs = _swept(runs, family, "ladder", WIDTHS, seeds)
    held_out = _swept(runs, family, "held-out", (HELD_OUT_WIDTH,), seeds)
    ladder = ladder_of(rungs.configs())
    targets = [run_to_predict(config) for config in held_out.configs()]
    print(*ladder.summary(targets[0])[:2], sep="\n")
    for target in targets:
        print(f"Seed {target.config.seed}: {' '.join(ladder.summary(target)[2:])}")
    page = runs.folder / f"{family}-ladder.html"
    _maester("report", rungs.root, "--predict", held_out.folder(0), "--out", page)
    print(f"The report is {page}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="llama3")
    small_runs.add_options(parser)
    options = parser.parse_args()
    show_prediction(Runs.prepared(options), options.family, options.seeds)


if __name__ == "__main__":
    main()
