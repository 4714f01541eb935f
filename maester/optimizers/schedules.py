"""Learning rate schedules. They have no state to save: a resumed job replays its own."""

import math
from functools import partial
from typing import NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from maester.config.optimizers import (
    COSINE,
    LINEAR_COOLDOWN,
    SQRT_COOLDOWN,
    USUAL_COOLDOWN_STEPS,
    USUAL_MIN_LR_RATIO,
    OptimizerSettings,
)
from maester.errors import UserError, first_line
from maester.optimizers.classes import import_class

# Each gives what is left of the rate above its minimum, as the progress goes from 0 to 1.
_DECAYS = {
    "constant": lambda progress: 1.0,
    "linear_warmup_constant": lambda progress: 1.0,
    COSINE: lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear_warmup_linear": lambda progress: 1 - progress,
    LINEAR_COOLDOWN: lambda progress: 1 - progress,
    SQRT_COOLDOWN: lambda progress: 1 - math.sqrt(progress),
}

_MOST_WARMUP_STEPS = 2000
_LINEAR_COOLDOWN_RATIO = 0.6


class Rewarm(NamedTuple):
    """Says where the learning rate stood when a job was made longer.

    The longer run's schedule has a higher rate at the same step, which the job climbs to as in a
    warmup.
    """

    step: int
    """This was the last step of the shorter run."""
    share: float
    """The learning rate was this share of its peak at that step."""


def rewarm_after(
    step: int, settings: OptimizerSettings, steps: int, earlier: Rewarm | None
) -> Rewarm | None:
    """Returns where the rewarming starts if a job is made longer after that `step`.

    The other arguments describe the schedule that it had until then. Returns None during the
    warmup, and for torch's schedulers.
    """
    if settings.scheduler not in _DECAYS or step < warmup_steps(settings, steps):
        return None
    return Rewarm(step, _share_of_peak(step - 1, settings, steps, earlier))


def make_scheduler(
    optimizer: Optimizer,
    group: int,
    settings: OptimizerSettings,
    steps: int,
    rewarm: Rewarm | None = None,
) -> LRScheduler:
    """Makes the scheduler for an optimizer of that group, at step 1 of `steps`."""
    name = settings.scheduler
    warmup = warmup_steps(settings, steps)
    if name not in _DECAYS:
        return _torch_scheduler(optimizer, group, settings)
    if settings.scheduler_cfg:
        raise UserError(f"scheduler_cfg is for torch schedulers, not for {name!r}. Remove it.")
    cooldown = cooldown_steps(settings, steps)
    if name == SQRT_COOLDOWN and warmup + cooldown > steps > 0:
        raise UserError(
            f"The warmup ({warmup} steps) and cooldown_steps ({cooldown}) do not "
            f"fit in train_num_steps ({steps}). Shorten one of them."
        )
    return LambdaLR(
        optimizer, partial(_share_of_peak, settings=settings, steps=steps, rewarm=rewarm)
    )


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    """Returns the length of the warmup in a run of that many steps."""
    if not settings.warms_up:
        return 0
    if settings.warmup_ratio is not None:
        return round(settings.warmup_ratio * steps)
    if settings.warmup_steps is not None:
        return settings.warmup_steps
    return min(_MOST_WARMUP_STEPS, math.ceil(steps / 10))


def cooldown_steps(settings: OptimizerSettings, steps: int) -> int:
    """Returns the length of the cooldown in a run of that many steps."""
    if settings.cooldown_steps:
        return settings.cooldown_steps
    if settings.cooldown_ratio is None and settings.scheduler != LINEAR_COOLDOWN:
        return USUAL_COOLDOWN_STEPS
    return max(1, round((settings.cooldown_ratio or _LINEAR_COOLDOWN_RATIO) * steps))


def min_lr_ratio(settings: OptimizerSettings) -> float:
    """Returns the share of the peak rate at which a decay ends."""
    if settings.min_lr_ratio is not None:
        return settings.min_lr_ratio
    return 0.0 if settings.scheduler == LINEAR_COOLDOWN else USUAL_MIN_LR_RATIO


def decay_start(settings: OptimizerSettings, steps: int) -> int:
    """Returns the last step before the decay. A cooldown does not reach into the warmup."""
    flat_until = steps - cooldown_steps(settings, steps) if settings.cools_down else 0
    return max(warmup_steps(settings, steps), flat_until)


def _share_of_peak(
    steps_done: int, settings: OptimizerSettings, steps: int, rewarm: Rewarm | None
) -> float:
    """Returns the next step's learning rate as a share of the peak rate."""
    step = steps_done + 1
    warmup = warmup_steps(settings, steps)
    if step <= warmup:
        share = step / warmup
    else:
        start = decay_start(settings, steps)
        progress = min(1, max(0, step - start) / max(1, steps - start))
        share = 1 - (1 - min_lr_ratio(settings)) * (1 - _DECAYS[settings.scheduler](progress))
    if rewarm and step > rewarm.step and share > rewarm.share:
        length = min(_MOST_WARMUP_STEPS, max(warmup, math.ceil((steps - rewarm.step) / 10)))
        if step < rewarm.step + length:
            return rewarm.share + (share - rewarm.share) * (step - rewarm.step) / length
    return share


def _torch_scheduler(optimizer: Optimizer, group: int, settings: OptimizerSettings) -> LRScheduler:
    name = settings.scheduler
    if "." not in name:
        raise UserError(
            f"scheduler {name!r} is unknown. Use one of {', '.join(_DECAYS)}, or an import path "
            "such as torch.optim.lr_scheduler.StepLR."
        )
    kind = import_class(name, LRScheduler, "scheduler")
    if issubclass(kind, ReduceLROnPlateau):
        raise UserError(f"scheduler: {name} needs a metric. Use one that follows the step alone.")
    arguments = dict(settings.scheduler_cfg)
    # torch takes these as a list with an entry for each group, and our groups are optimizers.
    for key in arguments.keys() & {"max_lr", "base_lr", "base_momentum", "max_momentum"}:
        if isinstance(arguments[key], list):
            if len(arguments[key]) != len(settings.optimizer_groups):
                raise UserError(f"scheduler_cfg.{key} needs one entry for each optimizer group.")
            arguments[key] = arguments[key][group]
    try:
        return kind(optimizer, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"scheduler_cfg does not suit {name}: {first_line(error)}") from None
