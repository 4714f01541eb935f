"""The settings of published, tuned runs with Muon, beside those that the default rules give."""

from typing import NamedTuple

from maester.config.optimizers import OptimizerSettings
from maester.optimizers.recipe import with_recipe_values


class Published(NamedTuple):
    width: int
    tokens: float
    batch_tokens: int
    adjust_lr_fn: str
    muon_lr: float
    adamw_lr: float
    weight_decay: float = 0.1

    def ratios(self) -> dict[str, float]:
        """Returns each of the default's values for this run, over the published one."""
        steps = round(self.tokens / self.batch_tokens)
        muon, adamw = OptimizerSettings().optimizer_groups
        muon = muon.changed(opt_cfg=muon.opt_cfg | {"adjust_lr_fn": self.adjust_lr_fn})
        of_muon, of_adamw = (
            with_recipe_values(x, self.width, steps).opt_cfg for x in (muon, adamw)
        )
        return {
            "Muon's rate": of_muon["lr"] / self.muon_lr,
            "Muon's weight decay": of_muon["wd"] / self.weight_decay,
            "AdamW's rate": of_adamw["lr"] / self.adamw_lr,
            "AdamW's weight decay": of_adamw["weight_decay"] / self.weight_decay,
        }


# docs/recipe.md has the sources. Where the batch grows, this is its last size.
PUBLISHED = {
    "Marin 130M": Published(512, 2.6e9, 2**19, "original", 0.016, 3.2e-3),
    "Marin 300M": Published(768, 6e9, 2**19, "original", 0.008, 2.4e-3),
    "Marin 520M": Published(1024, 10.4e9, 2**19, "original", 0.008, 2.4e-3),
    "Marin 1.2B": Published(2048, 24e9, 2**20, "original", 0.004, 1.2e-3),
    "Moonlight 16B": Published(2048, 5.7e12, 2**25, "match_rms_adamw", 4.2e-4, 4.2e-4),
    "GLM-4.5 355B": Published(5120, 23e12, 64_000_000, "match_rms_adamw", 2.5e-4, 2.5e-4),
    "Kimi K2 1T": Published(7168, 15.5e12, 2**26, "match_rms_adamw", 2e-4, 2e-4),
}


def show_published() -> None:
    ratios = {name: run.ratios() for name, run in PUBLISHED.items()}
    header = ["The default over", *ratios["Marin 130M"]]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name, own in ratios.items():
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in own.values())} |")
