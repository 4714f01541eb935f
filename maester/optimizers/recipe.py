"""The rules by which the optimizers' settings for fresh weights follow from the job.

They are fitted to published, tuned runs from 130M parameters up, and confirmed on CPUs at the small
end. docs/recipe.md has both. The batch counts through the number of steps.
"""

import math

from maester.config.optimizers import ADAMW, MUON, OptimizerGroup

_FEWEST_STEPS, _MOST_STEPS = 100, 1_000_000
"""A run beyond these gets the values of the nearer, as nothing was tuned on such a length."""
_TOTAL_WEIGHT_DECAY = 8.4
"""This is Muon's peak lr x wd x steps, which is from 5 to 16 in the published runs."""
_MOST_WEIGHT_DECAY = 0.1
_MOST_MOMENTUM = 0.95
_MOST_ADAMW_LR = 0.015
_WARMUP_SHARE, _MOST_WARMUP_STEPS = 0.02, 1000


def with_recipe_values(group: OptimizerGroup, width: int, steps: int) -> OptimizerGroup:
    """Returns the group with a number for each "auto", for that model's `dim` and that run."""
    steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
    rules = {MUON: _muon_values, ADAMW: _adamw_values}
    values = {name: rules[group.opt_class](group, width, steps)[name] for name in group.undecided}
    rounded = {name: float(f"{value:.2g}") for name, value in values.items()}
    return group.changed(opt_cfg=group.opt_cfg | rounded)


def recipe_warmup(steps: int) -> int:
    """Returns the warmup's length. Muon's steps are bounded from the first, so it is short."""
    return min(_MOST_WARMUP_STEPS, math.ceil(_WARMUP_SHARE * steps))


def _muon_values(group: OptimizerGroup, width: int, steps: int) -> dict[str, float]:
    # The rate is the update's spectral norm, whose best value does not depend on the width.
    lr = 0.2 / steps ** (1 / 3)
    wd = min(_MOST_WEIGHT_DECAY, _TOTAL_WEIGHT_DECAY / (lr * steps))
    if group.opt_cfg.get("adjust_lr_fn") == "match_rms_adamw":
        scale = 0.2 * width**0.5  # A square matrix then gets the same update and the same decay.
        lr, wd = lr / scale, wd * scale
    # A short run moves on too quickly for a long memory of its gradients.
    return {"lr": lr, "wd": wd, "momentum": min(_MOST_MOMENTUM, 1 - 2.5 / steps**0.5)}


def _adamw_values(group: OptimizerGroup, width: int, steps: int) -> dict[str, float]:
    """Gives the rate of what Muon leaves: the embedding, the lm_head and the vectors."""
    return {"lr": min(_MOST_ADAMW_LR, 1.45 / width**0.75 / steps ** (1 / 6))}
