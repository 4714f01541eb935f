"""The settings of the optimizers and of the learning-rate schedule."""

from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from maester.config.fields import Fraction, Group
from maester.errors import UserError


class OptimizerGroup(Group):
    opt_class: str
    """An optimizer's import path, or `frozen` for parameters that are not trained."""
    opt_cfg: dict[str, Any] = Field(default_factory=dict)
    """The optimizer's arguments."""
    min_dim: NonNegativeInt = 0
    """The group only takes parameters with at least this many dimensions."""
    exclude_names: list[str] = Field(default_factory=list)
    """The group leaves out a parameter whose name contains one of these."""
    include_names: list[str] = Field(default_factory=list)
    """If there are any, the group only takes a parameter whose name contains one of them."""

    @property
    def is_frozen(self) -> bool:
        return self.opt_class == "frozen"

    def takes(self, name: str, ndim: int) -> bool:
        included = any(part in name for part in self.include_names or [""])
        excluded = any(part in name for part in self.exclude_names)
        return ndim >= self.min_dim and included and not excluded

    @model_validator(mode="after")
    def _check_frozen(self) -> Self:
        if self.is_frozen and self.opt_cfg:
            raise ValueError("a frozen group takes no opt_cfg")
        return self


def _default_groups() -> list[OptimizerGroup]:
    muon = {"lr": 0.02, "momentum": 0.95, "ns_steps": 5, "wd": 0.01}
    adamw = {"lr": 3e-4, "betas": [0.9, 0.95], "weight_decay": 0.0, "eps": 1e-9, "fused": True}
    return [
        OptimizerGroup(
            opt_class="maester.optimizers.Muon",
            opt_cfg=muon,
            min_dim=2,
            exclude_names=["tok_embeddings", "output"],
        ),
        OptimizerGroup(opt_class="torch.optim.AdamW", opt_cfg=adamw),
    ]


def with_peak_lr(groups: list[OptimizerGroup], lr: float) -> list[OptimizerGroup]:
    """Returns the groups with `lr` as the first trained group's rate, and the others in
    proportion."""
    rates = [group.opt_cfg.get("lr") for group in groups if not group.is_frozen]
    if not rates or not rates[0] or None in rates:
        raise UserError(
            "lr cannot scale optimizer_groups that have no lr. Set it in their opt_cfg."
        )

    def scaled(group: OptimizerGroup) -> OptimizerGroup:
        own = float(f"{lr * group.opt_cfg['lr'] / rates[0]:.12g}")
        return group.changed(opt_cfg=group.opt_cfg | {"lr": own})

    return [group if group.is_frozen else scaled(group) for group in groups]


class OptimizerSettings(Group):
    """Optimizers and schedule"""

    lr: PositiveFloat | None = None
    """The peak learning rate of the first default optimizer group. The other groups' rates keep
    their proportion to it. Unset, it follows from the job."""
    optimizer_groups: list[OptimizerGroup] = Field(default_factory=_default_groups, min_length=1)
    """Tables of `opt_class`, `opt_cfg`, `min_dim`, `exclude_names` and `include_names`. A parameter
    joins the first group that takes it. By default, fresh weights get Muon for all matrices but the
    embedding and the lm_head, and AdamW for the rest. Trained weights get AdamW alone."""
    scheduler: str = "linear_warmup_cosine"
    """`linear_warmup_cosine`, `linear_warmup_linear`, `linear_warmup_constant_sqrt_decay`,
    `linear_warmup_constant`, `constant`, or the import path of a torch scheduler."""
    scheduler_cfg: dict[str, Any] = Field(default_factory=dict)
    """The arguments of a torch scheduler."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate rises linearly to its peak. Unset, a tenth of the run, up
    to 2,000."""
    warmup_ratio: Fraction | None = None
    """The warmup as a share of `train_num_steps`, in place of `warmup_steps`."""
    cooldown_steps: PositiveInt = 200
    """The length of the decay in `linear_warmup_constant_sqrt_decay`."""
    min_lr_ratio: Fraction = 0.1
    """The share of the learning rate that is left at the last step."""

    @model_validator(mode="after")
    def _check_lr(self) -> Self:
        if self.lr is not None and "optimizer_groups" in self.model_fields_set:
            raise ValueError(
                "lr is for the default optimizer groups, and optimizer_groups is set too. Remove "
                "one of them, or set optimizer_groups.0.opt_cfg.lr"
            )
        return self

    def freezes(self, name: str, ndim: int) -> bool:
        """Says whether the first group that takes this parameter is a frozen one."""
        takers = (group for group in self.optimizer_groups if group.takes(name, ndim))
        return next((group.is_frozen for group in takers), False)
