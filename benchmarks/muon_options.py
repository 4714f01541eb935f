"""What each option that other recipes use does to the default's validation loss, at two widths."""

import argparse
import statistics
from functools import partial

from benchmarks import small_runs
from benchmarks.measuring import describe_machine
from benchmarks.small_runs import Runs, Settings, model_of

_OF_MUON = "optimizer_groups.0.opt_cfg"
OPTIONS: dict[str, Settings] = {
    "`cautious = true`": {f"{_OF_MUON}.cautious": True},
    "`normuon_beta = 0.95`": {f"{_OF_MUON}.normuon_beta": 0.95},
    '`adjust_lr_fn = "match_rms_adamw"`': {f"{_OF_MUON}.adjust_lr_fn": "match_rms_adamw"},
    "`document_masking = true`": {"document_masking": True},
    "The groups and the cosine of `gemma3_1b_cosine`": {
        **{f"{_OF_MUON}.lr": 0.02, f"{_OF_MUON}.momentum": 0.95, f"{_OF_MUON}.wd": 0.01},
        "optimizer_groups.1.opt_cfg": {"lr": 3e-4, "betas": [0.9, 0.95], "weight_decay": 0.0},
        "scheduler": "linear_warmup_cosine",
    },
}


def changes(runs: Runs, options: argparse.Namespace, width: int) -> list[str]:
    """Returns each option's mean change of the loss, and the range of that over the seeds."""
    default = model_of("llama3", width) | {"train_num_steps": options.steps}
    before = runs.losses(default, options.seeds)
    cells = []
    for settings in OPTIONS.values():
        after = runs.losses(default | settings, options.seeds)
        shares = [new / old - 1 for new, old in zip(after, before, strict=True)]
        cells.append(f"{statistics.fmean(shares):+.1%} ({min(shares):+.1%} to {max(shares):+.1%})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--steps", type=int, default=120)
    small_runs.add_options(parser)
    options = parser.parse_args()
    runs = Runs.prepared(options)
    with small_runs.pool() as pool:
        columns = list(pool.map(partial(changes, runs, options), options.widths))
    header = ["Option", *(f"Width {width}" for width in options.widths)]
    print(f"{describe_machine()}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in zip(OPTIONS, *columns, strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
