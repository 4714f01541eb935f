"""The settings of the optimizers and of the learning-rate schedule."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from maester.config.fields import Fraction, Group
from maester.errors import UserError

MUON, ADAMW = "maester.optimizers.Muon", "torch.optim.AdamW"
AUTO_OPTIONS = {MUON: ("lr", "wd", "momentum"), ADAMW: ("lr",)}
"""These entries of an `opt_cfg` may be "auto", and then follow from the model and the run."""
COSINE = "linear_warmup_cosine"
LINEAR_COOLDOWN = "linear_warmup_constant_linear_decay"
SQRT_COOLDOWN = "linear_warmup_constant_sqrt_decay"
USUAL_MIN_LR_RATIO, USUAL_COOLDOWN_STEPS = 0.1, 200
"""These hold for every scheduler but the linear cooldown, if the settings are unset."""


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

    @property
    def undecided(self) -> list[str]:
        """Returns the names of the options that are still "auto"."""
        names = AUTO_OPTIONS.get(self.opt_class, ())
        return [name for name in names if self.opt_cfg.get(name) == "auto"]

    def takes(self, name: str, ndim: int) -> bool:
        included = any(part in name for part in self.include_names or [""])
        excluded = any(part in name for part in self.exclude_names)
        return ndim >= self.min_dim and included and not excluded

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for name in ("lr", "wd", "weight_decay", "momentum"):
            if self.opt_cfg.get(name) == "auto" and name not in self.undecided:
                raise ValueError(f'has no "auto" for the {name} of {self.opt_class}. Give a number')
        if self.is_frozen and self.opt_cfg:
            raise ValueError("a frozen group takes no opt_cfg")
        return self


def _default_groups() -> list[OptimizerGroup]:
    muon = {"lr": "auto", "momentum": "auto", "ns_steps": 5, "wd": "auto"}
    adamw = {"lr": "auto", "betas": [0.8, 0.95], "weight_decay": 0.1, "eps": 1e-9, "fused": True}
    return [
        OptimizerGroup(
            opt_class=MUON,
            opt_cfg=muon,
            min_dim=2,
            exclude_names=["tok_embeddings", "output"],
        ),
        OptimizerGroup(opt_class=ADAMW, opt_cfg=adamw),
    ]


def with_peak_lr(groups: list[OptimizerGroup], lr: float) -> list[OptimizerGroup]:
    """Returns the groups with `lr` as the first trained group's rate, and the others in
    proportion.

    Groups with a rate of "auto" come back as they are. Only a preview of a job's stages has those,
    as the job itself decides the rates first.
    """
    if any("lr" in group.undecided for group in groups):
        return groups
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
    embedding and the lm_head, and AdamW for the rest, at rates that follow from the model's
    width and the run's length. Trained weights get AdamW alone."""
    scheduler: str = LINEAR_COOLDOWN
    """`linear_warmup_constant_linear_decay`, `linear_warmup_cosine`, `linear_warmup_linear`,
    `linear_warmup_constant_sqrt_decay`, `linear_warmup_constant`, `constant`, or the import path of
    a torch scheduler. For trained weights the default is `linear_warmup_cosine`."""
    scheduler_cfg: dict[str, Any] = Field(default_factory=dict)
    """The arguments of a torch scheduler."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate rises linearly to its peak. Unset, a tenth of the run, up
    to 2,000, or with the default groups for fresh weights a fiftieth, up to 1,000."""
    warmup_ratio: Fraction | None = None
    """The warmup as a share of `train_num_steps`, in place of `warmup_steps`."""
    cooldown_steps: PositiveInt | None = None
    """The length of the decay in the `linear_warmup_constant_*_decay` schedulers. Unset, it is 60%
    of the run for the linear one, and 200 for the other."""
    cooldown_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """The cooldown as a share of `train_num_steps`, in place of `cooldown_steps`."""
    min_lr_ratio: Fraction | None = None
    """The share of the learning rate that is left at the last step. Unset, it is 0 for
    `linear_warmup_constant_linear_decay`, and 0.1 for the other schedulers."""

    @model_validator(mode="after")
    def _check_lr(self) -> Self:
        if self.lr is not None and "optimizer_groups" in self.model_fields_set:
            raise ValueError(
                "lr is for the default optimizer groups, and optimizer_groups is set too. Remove "
                "one of them, or set optimizer_groups.0.opt_cfg.lr"
            )
        return self

    @model_validator(mode="after")
    def _check_cooldown(self) -> Self:
        if self.cooldown_steps and self.cooldown_ratio:
            raise ValueError("cooldown_steps and cooldown_ratio are both set. Remove one of them")
        return self

    @property
    def warms_up(self) -> bool:
        return self.scheduler.startswith("linear_warmup")

    @property
    def decays(self) -> bool:
        return self.warms_up and self.scheduler != "linear_warmup_constant"

    @property
    def cools_down(self) -> bool:
        """Says whether the rate stays flat until the last `cooldown_steps`."""
        return self.scheduler in (LINEAR_COOLDOWN, SQRT_COOLDOWN)

    def freezes(self, name: str, ndim: int) -> bool:
        """Says whether the first group that takes this parameter is a frozen one."""
        takers = (group for group in self.optimizer_groups if group.takes(name, ndim))
        return next((group.is_frozen for group in takers), False)
