"""Chooses the optimizer groups of a job that names none, by the weights that it starts from."""

from maester.config import Config
from maester.config.settings import OptimizerGroup, with_peak_lr
from maester.objectives.registry import needs_of

_LORA_LR = 2e-4
_TUNING_LR, _TUNING_WIDTH = 2e-5, 2048
"""Trained weights of that width get this rate. Adam's best rate falls as the width grows."""
_MOST_TUNING_LR = 1e-4


def with_default_optimizer(config: Config, trained_width: int | None) -> Config:
    """Returns the config with its `optimizer_groups` set, and with `lr` worked into them.

    `trained_width` is the `dim` of the starting weights, and None for fresh ones.
    """
    if "optimizer_groups" in config.model_fields_set:
        return config
    groups = config.optimizer_groups
    if trained_width:
        for_all_weights = min(_TUNING_LR * _TUNING_WIDTH / trained_width, _MOST_TUNING_LR)
        lr = (_LORA_LR if config.lora else for_all_weights) * needs_of(config).lr_factor
        options = {"lr": float(f"{lr:.2g}"), "betas": [0.9, 0.95], "weight_decay": 0.0}
        groups = [OptimizerGroup(opt_class="torch.optim.AdamW", opt_cfg=options | {"fused": True})]
    if config.lr is not None:
        groups = with_peak_lr(groups, config.lr)
    return config.changed(optimizer_groups=groups, lr=None)
