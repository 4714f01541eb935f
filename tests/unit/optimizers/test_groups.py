"""Groups and schedules."""

import math

import pytest
import torch
from torch import nn

from maester.config import load_config
from maester.config.settings import OptimizerSettings
from maester.errors import UserError
from maester.optimizers.checks import dry_run
from maester.optimizers.groups import Optimizers, members_of

SHAPES = {
    "tok_embeddings.weight": (9, 4),
    "layers.0.attention.o_proj.weight": (4, 4),
    "norm.weight": (4,),
    "output.weight": (9, 4),
}
ADAMW = {"opt_class": "torch.optim.AdamW"}
MUON = {"opt_class": "maester.optimizers.Muon", "min_dim": 2}
ONE_CYCLE = "torch.optim.lr_scheduler.OneCycleLR"


def parameters_of(shapes):
    return {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}


def settings_of(**settings):
    groups = load_config("gemma3_1b_cosine").optimizer_groups
    return OptimizerSettings(**{"optimizer_groups": groups} | settings)


def optimizers(steps, **settings):
    return Optimizers(parameters_of(SHAPES), settings_of(**settings), steps)


def test_default_groups():
    muon, _ = members_of(parameters_of(SHAPES), OptimizerSettings().optimizer_groups)
    assert muon == ["layers.0.attention.o_proj.weight"]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"scheduler": "constant"}, [1] * 6),
        ({"scheduler": "linear_warmup_linear"}, [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        (
            {"scheduler": "linear_warmup_linear", "warmup_ratio": 1 / 3, "warmup_steps": 100},
            [0.5, 1, 0.8, 0.6, 0.4, 0.2],
        ),
        (
            {"scheduler": "linear_warmup_cosine"},
            [0.5, 1, 0.6 + 0.4 * math.sqrt(0.5), 0.6, 0.6 - 0.4 * math.sqrt(0.5), 0.2],
        ),
        (
            {"scheduler": "linear_warmup_linear", "min_lr_ratio": None},
            [0.5, 1, 0.775, 0.55, 0.325, 0.1],
        ),
        ({"warmup_steps": 1, "min_lr_ratio": None}, [1, 1, 0.75, 0.5, 0.25, 0]),
        ({"cooldown_steps": 2}, [0.5, 1, 1, 1, 0.6, 0.2]),
        ({"cooldown_ratio": 1 / 3}, [0.5, 1, 1, 1, 0.6, 0.2]),
        ({"cooldown_steps": 50}, [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"warmup_steps": 12}, [n / 12 for n in range(1, 7)]),
        (
            {"scheduler": "linear_warmup_constant_sqrt_decay", "cooldown_steps": 2},
            [0.5, 1, 1, 1, 1 - 0.8 * math.sqrt(0.5), 0.2],
        ),
        (
            {"scheduler": "torch.optim.lr_scheduler.StepLR", "scheduler_cfg": {"step_size": 2}},
            [1, 1, 0.1, 0.1, 0.01, 0.01],
        ),
    ],
)
def test_rates_step_by_step_and_after_a_jump(settings, shares):
    settings = {"warmup_steps": 2, "min_lr_ratio": 0.2} | settings
    unbroken = optimizers(6, **settings)
    for step, share in enumerate(shares, start=1):
        rates = unbroken.schedule(step)
        assert rates == pytest.approx([0.02 * share, 3e-4 * share])
        assert optimizers(6, **settings).schedule(step) == rates


def test_a_torch_scheduler_takes_a_rate_for_each_group():
    arguments = {"max_lr": [0.5, 0.01], "total_steps": 10}
    ours = optimizers(10, scheduler=ONE_CYCLE, scheduler_cfg=arguments)
    sgd = torch.optim.SGD(
        [{"params": [nn.Parameter(torch.zeros(1))]} for _ in range(2)], momentum=0.9
    )
    theirs = torch.optim.lr_scheduler.OneCycleLR(sgd, **arguments)
    for step in range(1, 11):
        assert ours.schedule(step) == theirs.get_last_lr()
        sgd.step()
        theirs.step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer_groups": [ADAMW | {"min_dim": 2}]}, "takes norm.weight"),
        ({"optimizer_groups": [ADAMW, ADAMW]}, r"optimizer_groups.1 gets no parameter"),
        ({"optimizer_groups": [{"opt_class": "torch.optim.Adamw"}]}, "Did you mean 'Adam"),
        ({"optimizer_groups": [{"opt_class": "AdamW"}]}, "full import path"),
        ({"optimizer_groups": [{"opt_class": "torch.nn.Linear"}]}, "not a subclass"),
        ({"optimizer_groups": [ADAMW | {"opt_cfg": {"wd": 1}}]}, "'wd'"),
        ({"optimizer_groups": [{"opt_class": "maester.optimizers.Muon"}]}, "min_dim = 2"),
        ({"optimizer_groups": [{"opt_class": "torch.optim.LBFGS"}]}, "trial step"),
        ({"optimizer_groups": [MUON | {"opt_cfg": {"adjust_lr_fn": "rms"}}, ADAMW]}, "match_rms"),
        ({"scheduler": "cosine"}, "linear_warmup_cosine"),
        ({"scheduler_cfg": {"gamma": 1}}, "is for torch schedulers"),
        ({"scheduler": "linear_warmup_constant_sqrt_decay"}, "do not fit"),
        ({"scheduler": "torch.optim.lr_scheduler.StepLR"}, "step_size"),
        ({"scheduler": "torch.optim.lr_scheduler.ReduceLROnPlateau"}, "needs a metric"),
        ({"scheduler": ONE_CYCLE, "scheduler_cfg": {"max_lr": 1, "total_steps": 9}}, "not last"),
        (
            {"scheduler": ONE_CYCLE, "scheduler_cfg": {"max_lr": [1], "total_steps": 50}},
            "each optimizer",
        ),
    ],
)
def test_mistakes_show_before_training(settings, message):
    with pytest.raises(UserError, match=message):
        dry_run(parameters_of(SHAPES), settings_of(**settings), 50)


def test_fused_sgd_can_skip_its_first_step():
    options = {"lr": 0.1, "momentum": 0.9, "fused": True}
    group = optimizers(5, optimizer_groups=[{"opt_class": "torch.optim.SGD", "opt_cfg": options}])
    for skip, gradient in ((1.0, math.inf), (0.0, 0.0)):
        for weight in group.parameters.values():
            weight.grad = torch.full_like(weight, gradient)
        group.step(torch.tensor(skip))
        assert bool(group.states()) != skip
    assert not any(weight.any() for weight in group.parameters.values())
