"""The default recipe against published ones and a tuned AdamW, and a ladder's prediction."""

import argparse
import itertools
import statistics
from functools import partial

from benchmarks import small_runs
from benchmarks.ladder import show_prediction
from benchmarks.measuring import describe_machine
from benchmarks.published import show_published
from benchmarks.small_runs import SEQ_LEN, SEQUENCES, Runs, Settings, model_of

SHARES = (0.5, 0.6)
"""The default trains on these shares of AdamW's tokens."""
CHOICES: dict[str, list[float]] = {
    "lr": [float(f"{0.0005 * 2 ** (n / 2):.2g}") for n in range(15)],
    "warmup": [0.02, 0.05, 0.1, 0.2, 0.4, 0.6],
    "cooldown": [0.15, 0.3, 0.6, 1.0],
    "beta1": [0.2, 0.4, 0.6, 0.8, 0.9, 0.95],
    "weight_decay": [0.0, 0.1, 0.3, 1.0],
}
"""AdamW is tuned over these. The warmup and the cooldown are shares of the run."""
Choice = dict[str, float]
_FIRST_CHOICE: Choice = {"warmup": 0.2, "cooldown": 0.6, "beta1": 0.6, "weight_decay": 0.1}


def adamw(choice: Choice, steps: int) -> Settings:
    """Returns the settings of AdamW alone, with a linear decay to 0. It decays only matrices."""
    options = {"lr": choice["lr"], "betas": [choice["beta1"], 0.95], "eps": 1e-9, "fused": True}
    groups = [
        {"opt_class": "torch.optim.AdamW", "opt_cfg": options | {"weight_decay": decay}} | only
        for decay, only in ((choice["weight_decay"], {"min_dim": 2}), (0.0, {}))
    ]
    return {
        "optimizer_groups": groups,
        "train_num_steps": steps,
        "warmup_ratio": choice["warmup"],
        "cooldown_steps": max(1, round(choice["cooldown"] * steps)),
    }


def tuned(runs: Runs, model: Settings, steps: int, best: Choice) -> Choice:
    """Moves one setting at a time to a neighbouring value while that lowers the first seed's loss.

    The rate is tuned first, and again after the others.
    """

    def loss(choice: Choice) -> float:
        return runs.loss(model | adamw(choice, steps) | {"seed": 0})

    for name in [*CHOICES, "lr"]:
        values, start = CHOICES[name], best
        for direction in (1, -1):
            index = values.index(best[name]) + direction
            while 0 <= index < len(values) and loss(best | {name: values[index]}) < loss(best):
                best = best | {name: values[index]}
                index += direction
            if best != start:
                break
    return best


def best_gain(runs: Runs, default: Settings, seeds: int) -> str:
    """Says which halving or doubling of one of the default's rates does best, and by how much."""
    groups = runs.resolved(default).optimizers.optimizer_groups
    unchanged = statistics.fmean(runs.losses(default, seeds))
    changes = {}
    for (number, group), factor in itertools.product(enumerate(groups), (0.5, 2)):
        rate = {f"optimizer_groups.{number}.opt_cfg.lr": group.opt_cfg["lr"] * factor}
        name = f"{group.opt_class.rpartition('.')[2]} x {factor}"
        changes[name] = statistics.fmean(runs.losses(default | rate, seeds)) / unchanged - 1
    name = min(changes, key=changes.__getitem__)
    return f"{changes[name]:+.1%} ({name})"


def rows_of(runs: Runs, options: argparse.Namespace, family: str, width: int) -> list[str]:
    model = model_of(family, width)
    choice = _FIRST_CHOICE | {"lr": min(CHOICES["lr"], key=lambda x: abs(x - 0.045 / width**0.5))}
    rows = []
    for steps in options.steps:
        choice = tuned(runs, model, steps, choice)
        defaults = [model | {"train_num_steps": round(share * steps)} for share in SHARES]
        losses = [runs.losses(x, options.seeds) for x in (model | adamw(choice, steps), *defaults)]
        cells = [
            *(family, width, f"{steps * SEQUENCES * SEQ_LEN / 1e6:.2f}M"),
            ", ".join(f"{choice[name]:g}" for name in CHOICES),
            *(f"{statistics.fmean(x):.3f} ± {(max(x) - min(x)) / 2:.3f}" for x in losses),
            best_gain(runs, defaults[-1], options.seeds),
        ]
        rows.append(f"| {' | '.join(map(str, cells))} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=["llama3", "gemma3"])
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 96, 128])
    parser.add_argument("--steps", type=int, nargs="+", default=[160, 320], help="AdamW's")
    small_runs.add_options(parser)
    options = parser.parse_args()
    runs = Runs.prepared(options)

    show_published()
    print(f"\n{describe_machine()}, {runs.text_bytes / 1e6:.1f} MB of text")
    print(f"Validation losses are the mean of {options.seeds} seed(s), ± half their range.\n")
    header = [
        *("Family", "Width", "Tokens", f"AdamW's {', '.join(CHOICES)}", "Tuned AdamW"),
        *(f"Default at {share:.0%}" for share in SHARES),
        "Best change of a rate",
    ]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    models = list(itertools.product(options.families, options.widths))
    with small_runs.pool() as pool:
        for rows in pool.map(partial(rows_of, runs, options), *zip(*models, strict=True)):
            print("\n".join(rows), flush=True)
    for family in options.families:
        print(f"\nA ladder of {family}:", flush=True)
        show_prediction(runs, family, options.seeds)


if __name__ == "__main__":
    main()
