"""One optimizer and one scheduler for each group of parameters."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maester.config.settings import OptimizerGroup, OptimizerSettings
from maester.errors import UserError, first_line
from maester.hardware.abilities import abilities_of
from maester.models.layers.parameters import ParameterSpec
from maester.optimizers.classes import import_class
from maester.optimizers.mup import lr_scale, scaled
from maester.optimizers.schedules import Rewarm, make_scheduler
from maester.torch_compat import skips_on_device

Specs = Mapping[str, ParameterSpec]


class _Subgroup(NamedTuple):
    """Stands for the parameters of a group that share a muP scale, and so an optimizer."""

    group: int
    lr_scale: float


class Optimizers:
    """Steps the optimizers and learning rate schedules of all groups together."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        settings: OptimizerSettings,
        steps: int,
        specs: Specs | None = None,
        held: Mapping[str, Tensor] | None = None,
        rewarm: Rewarm | None = None,
    ):
        """Makes an optimizer for each group, and for each muP scale that `specs` give within it.

        The whole model's `parameters` decide the groups. What is trained are the `held` parameters
        of the same names, which in a pipeline are not all.
        """
        self.parameters = parameters if held is None else held
        self.trained = [each for each in self.parameters.values() if each.requires_grad]
        groups = settings.optimizer_groups
        subgroups = _subgroups_of(parameters, groups, specs or {})
        self._subgroups = list(subgroups)
        self.optimizers: list[Optimizer] = []
        self.names: list[list[str]] = []
        """These name the parameters that each optimizer trains on this rank."""
        self._classes = dict.fromkeys(parameters, "frozen")
        for (number, _), names in subgroups.items():
            own = [name for name in names if name in self.parameters]
            # An optimizer with nothing to train gets a stand-in, and still follows its schedule.
            tensors = [self.parameters[name] for name in own] or [tiny_like(parameters[names[0]])]
            optimizer = build_optimizer(groups[number], number, tensors)
            self.optimizers.append(optimizer)
            self.names.append(own)
            self._classes |= dict.fromkeys(names, type(optimizer).__name__)
        self._schedulers = [
            make_scheduler(optimizer, subgroup.group, settings, steps, rewarm)
            for subgroup, optimizer in zip(self._subgroups, self.optimizers, strict=True)
        ]
        self._scheduled_step = 1
        self._configured = [_numeric_options(optimizer) for optimizer in self.optimizers]

    def schedule(self, step: int) -> list[float]:
        """Moves the schedules on to this step, and returns each group's learning rate."""
        with warnings.catch_warnings():
            # torch warns when a schedule advances without its optimizer, as it does in a resume.
            warnings.filterwarnings("ignore", "Detected call of|Seems like")
            for _ in range(self._scheduled_step, step):
                for scheduler in self._schedulers:
                    scheduler.step()
        self._scheduled_step = max(step, self._scheduled_step)
        by_group = {
            subgroup.group: optimizer
            for subgroup, optimizer in zip(self._subgroups, self.optimizers, strict=True)
        }
        return [float(optimizer.param_groups[0]["lr"]) for optimizer in by_group.values()]

    def scheduled_options(self) -> list[dict[str, Any]]:
        """Returns what the schedules have set for this step, as they cannot run backwards."""
        groups = (optimizer.param_groups[0] for optimizer in self.optimizers)
        return [
            {x: group[x] for x in ("lr", "momentum", "betas") if x in group} for group in groups
        ]

    def restore_scheduled_options(self, options: list[dict[str, Any]]) -> None:
        for optimizer, own in zip(self.optimizers, options, strict=True):
            optimizer.param_groups[0].update(own)

    def step(self, skip: Tensor) -> None:
        """Updates the weights and frees the gradients. If `skip` is 1.0, it only frees them."""
        for optimizer, subgroup, names in zip(
            self.optimizers, self._subgroups, self.names, strict=True
        ):
            if not names:
                continue
            # If fused SGD skips its first step itself, its momentum stays uninitialized.
            is_new_sgd = isinstance(optimizer, torch.optim.SGD) and not optimizer.state
            can_skip = skips_on_device(optimizer) and not is_new_sgd
            if can_skip:
                # It decides on the device, so the host need not wait for `skip`.
                optimizer.found_inf = skip  # type: ignore[attr-defined]
            if can_skip or not skip.item():
                with scaled(optimizer, subgroup.lr_scale):
                    optimizer.step()
            optimizer.zero_grad()

    def create_state(self) -> None:
        """Makes the optimizers' state, which a checkpoint needs to load into, by a step on zeros.

        Most optimizers make their state only in their first step. That step may change the weights.
        """
        for optimizer, names in zip(self.optimizers, self.names, strict=True):
            if names and not optimizer.state:
                for name in names:
                    self.parameters[name].grad = torch.zeros_like(self.parameters[name])
                optimizer.step()
                optimizer.zero_grad()

    def states(self) -> dict[str, dict[str, Any]]:
        """Returns each parameter's state by its name. These are the optimizers' own dicts."""
        return {
            name: optimizer.state[self.parameters[name]]
            for optimizer, names in zip(self.optimizers, self.names, strict=True)
            for name in names
            if optimizer.state.get(self.parameters[name])
        }

    def values(self) -> dict[str, Any]:
        """Returns the state that is not a tensor, with any options that have changed."""
        groups = [
            {
                key: value
                for key, value in _numeric_options(optimizer).items()
                if value != configured.get(key)
            }
            for optimizer, configured in zip(self.optimizers, self._configured, strict=True)
        ]
        parameters = {
            name: {key: value for key, value in state.items() if not isinstance(value, Tensor)}
            for name, state in self.states().items()
        }
        return {"groups": groups, "parameters": parameters}

    def restore_values(self, saved: dict[str, Any]) -> None:
        """Takes back what `values` has returned. Call it after `create_state`.

        A parameter that had no state when it was saved loses its state again.
        """
        for number, optimizer in enumerate(self.optimizers):
            changed = saved["groups"][number] if number < len(saved["groups"]) else {}
            optimizer.param_groups[0].update(self._configured[number] | changed)
        for name, state in self.states().items():
            if name in saved["parameters"]:
                state.update(saved["parameters"][name])
            else:
                state.clear()

    def classes(self) -> dict[str, str]:
        """Returns the name of each parameter's optimizer class, or "frozen"."""
        return self._classes


def _subgroups_of(
    parameters: Mapping[str, Tensor], groups: list[OptimizerGroup], specs: Specs
) -> dict[_Subgroup, list[str]]:
    """Returns the names of the trained parameters, by their group and muP scale."""
    subgroups: dict[_Subgroup, list[str]] = {}
    for number, names in enumerate(members_of(parameters, groups)):
        if groups[number].is_frozen:
            continue
        for name in names:
            subgroup = _Subgroup(number, lr_scale(groups[number], specs.get(name)))
            subgroups.setdefault(subgroup, []).append(name)
    if not subgroups:
        raise UserError("optimizer_groups leave no parameter to train.")
    return subgroups


def merged_values(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Merges two ranks' `Optimizers.values()`. Where an option differs, ours wins."""
    groups = [other | own for own, other in zip(ours["groups"], theirs["groups"], strict=True)]
    return {"groups": groups, "parameters": ours["parameters"] | theirs["parameters"]}


def tiny_like(like: Tensor) -> Tensor:
    """Makes a parameter with as many dimensions, each of size 2."""
    return nn.Parameter(torch.zeros([2] * like.ndim), like.requires_grad)


def _numeric_options(optimizer: Optimizer) -> dict[str, float]:
    options = optimizer.param_groups[0].items()
    return {key: value for key, value in options if key != "lr" and isinstance(value, int | float)}


def members_of(parameters: Mapping[str, Tensor], groups: list[OptimizerGroup]) -> list[list[str]]:
    """Returns the names of each group's trainable parameters, and refuses groups that cannot work.

    A parameter joins the first group that takes it.
    """
    members: list[list[str]] = [[] for _ in groups]
    unused = set(range(len(groups)))
    for name, parameter in parameters.items():
        number = next((n for n, x in enumerate(groups) if x.takes(name, parameter.ndim)), None)
        unused -= {number}
        if parameter.requires_grad:
            if number is None:
                raise UserError(
                    f"No entry of optimizer_groups takes {name}. "
                    "End the list with one that has neither min_dim nor any names."
                )
            members[number].append(name)
    if unused:
        raise UserError(
            f"optimizer_groups.{min(unused)} gets no parameter: each joins the first group "
            "that takes it. Remove that group, or move it up."
        )
    for number, group in enumerate(groups):
        for part in group.include_names:
            if not any(part in name for name in parameters):
                raise UserError(
                    f"optimizer_groups.{number}.include_names: no parameter has {part!r} in its "
                    "name. They are named like layers.0.attention.q_proj.weight."
                )
    return members


def build_optimizer(group: OptimizerGroup, number: int, parameters: list[Tensor]) -> Optimizer:
    kind = import_class(group.opt_class, Optimizer, f"optimizer_groups.{number}.opt_class")
    arguments = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in group.opt_cfg.items()
    }
    if not abilities_of(parameters[0].device).fused_optimizers:
        arguments.pop("fused", None)
    try:
        return kind(parameters, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"optimizer_groups.{number} ({group.opt_class}): {first_line(error)}"
        ) from None
