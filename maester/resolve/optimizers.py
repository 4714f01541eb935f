"""Decides what a config leaves open of the optimizers and their schedule.

The starting weights decide the groups and the scheduler. The values for fresh weights come later,
once the model and the run's length are known.
"""

from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.optimizers import ADAMW, COSINE, LINEAR_COOLDOWN, OptimizerGroup, with_peak_lr
from maester.config.stages import blaming, stage_configs
from maester.errors import UserError
from maester.objectives.registry import needs_of
from maester.optimizers.recipe import recipe_warmup, with_recipe_values

_LORA_LR = 2e-4
_TUNING_LR, _TUNING_WIDTH = 2e-5, 2048
"""Trained weights of that width get this rate. Adam's best rate falls as the width grows."""
_MOST_TUNING_LR = 1e-4


def with_tuning_defaults(config: Config, width: int) -> Config:
    """Returns the config with the groups and the scheduler for trained weights of that `dim`."""
    if "scheduler" not in config.model_fields_set:
        config = config.changed(scheduler=COSINE)
    if "optimizer_groups" in config.model_fields_set:
        for number, group in enumerate(config.optimizer_groups):
            if group.undecided:
                raise UserError(
                    f'optimizer_groups.{number}.opt_cfg.{group.undecided[0]}: "auto" is for fresh '
                    "weights, and would ruin those of forced_load_path. Give a number."
                )
        return config
    for_all_weights = min(_TUNING_LR * _TUNING_WIDTH / width, _MOST_TUNING_LR)
    lr = (_LORA_LR if config.lora else for_all_weights) * needs_of(config).lr_factor
    options = {"lr": float(f"{lr:.2g}"), "betas": [0.9, 0.95], "weight_decay": 0.0, "fused": True}
    return config.changed(optimizer_groups=[OptimizerGroup(opt_class=ADAMW, opt_cfg=options)])


def with_recipe(config: Config, model: Architecture, steps: int) -> Config:
    """Returns the config with numbers in all its groups, and with `lr` worked into them.

    `steps` is the job's last step. Under muP the rates are those of the base width.
    """
    width = model.mup.base_width if model.mup else model.dim
    is_warmup_unset = config.warmup_steps is None and config.warmup_ratio is None
    follows_the_recipe = any(group.undecided for group in config.optimizer_groups)
    if follows_the_recipe and config.warms_up and is_warmup_unset:
        config = config.changed(warmup_steps=recipe_warmup(steps))
    groups = [with_recipe_values(group, width, steps) for group in config.optimizer_groups]
    if config.lr is not None:
        groups = with_peak_lr(groups, config.lr)
    return config.changed(optimizer_groups=groups, lr=None)


def check_stages(config: Config) -> None:
    """Refuses a stage that leaves open what only the job's start can decide."""
    for number, own in enumerate(stage_configs(config)[1:], start=1):
        with blaming(config, number):
            if any(group.undecided for group in own.optimizer_groups):
                raise UserError('Only the job\'s own groups take "auto". Give a number.')
            names_it = config.stages[number - 1].settings.get("scheduler") == LINEAR_COOLDOWN
            if names_it and not (own.cooldown_steps or own.cooldown_ratio):
                raise UserError(
                    f"{LINEAR_COOLDOWN} would by default decay over most of the whole run. Set "
                    "cooldown_steps."
                )
