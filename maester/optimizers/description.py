"""What a job says about its optimizers and their schedule."""

from maester.config import Config
from maester.config.optimizers import OptimizerGroup
from maester.optimizers.schedules import decay_start, min_lr_ratio, warmup_steps

_SHOWN_OPTIONS = {"wd": "weight decay", "weight_decay": "weight decay", "momentum": "momentum"}


def describe_optimizers(config: Config) -> list[str]:
    """Returns a line for the groups and one for the schedule, of a config that is resolved."""
    groups = [_group(group) for group in config.optimizer_groups if not group.is_frozen]
    steps = config.train_num_steps
    schedule = config.scheduler
    if config.warms_up:
        schedule += f": a warmup of {warmup_steps(config, steps):,} step(s)"
    if config.decays:
        first = decay_start(config, steps) + 1
        schedule += f", and from step {first:,} a decay to {min_lr_ratio(config):g} of the peak"
    return [" and ".join(groups), f"The schedule is {schedule}"]


def _group(group: OptimizerGroup) -> str:
    options = group.opt_cfg
    shown = [f"{name} {options[key]}" for key, name in _SHOWN_OPTIONS.items() if options.get(key)]
    rate = f"{group.opt_class.rpartition('.')[2]} at {options.get('lr', 'its default rate')}"
    return f"{rate} ({', '.join(shown)})" if shown else rate
