"""One optimizer and one scheduler for each group of parameters."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maester.config.settings import OptimizerGroup, OptimizerSettings
from maester.errors import UserError, first_line
from maester.optimizers.classes import import_class
from maester.optimizers.schedules import make_scheduler


class Optimizers:
    def __init__(self, parameters: Mapping[str, Tensor], settings: OptimizerSettings, steps: int):
        self.parameters, self.groups = parameters, settings.optimizer_groups
        self.names = _assign({name: p.ndim for name, p in parameters.items()}, self.groups)
        self.optimizers = [
            _build(group, number, [parameters[name] for name in self.names[number]])
            for number, group in enumerate(self.groups)
        ]
        self._schedulers = [
            make_scheduler(optimizer, number, settings, steps)
            for number, optimizer in enumerate(self.optimizers)
        ]
        self._scheduled_step = 1
        self._configured = [dict(optimizer.param_groups[0]) for optimizer in self.optimizers]

    def schedule(self, step: int) -> list[float]:
        """Move the schedules on to this step, and return each group's rate."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like")  # Of steps replayed.
            for _ in range(self._scheduled_step, step):
                for scheduler in self._schedulers:
                    scheduler.step()
        self._scheduled_step = step
        return [float(optimizer.param_groups[0]["lr"]) for optimizer in self.optimizers]

    def step(self, skip: Tensor | None = None) -> None:
        """Update the weights and free the gradients. If `skip` is 1.0, only free them."""
        for optimizer in self.optimizers:
            if skip is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
                vars(optimizer)["found_inf"] = skip  # It decides on the device.
                optimizer.step()
            elif skip is None or not skip.item():
                optimizer.step()
            optimizer.zero_grad()

    def create_state(self) -> None:
        """Most optimizers make their state in their first step, and a checkpoint needs it to load
        into. So take a step on zeros. It may change the weights."""
        for optimizer, names in zip(self.optimizers, self.names, strict=True):
            if not optimizer.state:
                for name in names:
                    self.parameters[name].grad = torch.zeros_like(self.parameters[name])
                optimizer.step()
                optimizer.zero_grad()

    def states(self) -> dict[str, dict[str, Any]]:
        """Each parameter's state by its name: the optimizers' own dictionaries, not copies."""
        return {
            name: optimizer.state[self.parameters[name]]
            for optimizer, names in zip(self.optimizers, self.names, strict=True)
            for name in names
        }

    def counters(self) -> list[dict[str, float]]:
        """The numbers that each optimizer has changed among its options, as Prodigy does."""
        return [
            {
                key: value
                for key, value in optimizer.param_groups[0].items()
                if key != "lr" and isinstance(value, int | float) and value != configured.get(key)
            }
            for optimizer, configured in zip(self.optimizers, self._configured, strict=True)
        ]

    def restore_counters(self, counters: list[dict[str, float]]) -> None:
        for optimizer, saved in zip(self.optimizers, counters, strict=False):
            optimizer.param_groups[0].update(saved)

    def classes(self) -> dict[str, str]:
        """The name of each parameter's optimizer."""
        pairs = zip(self.optimizers, self.names, strict=True)
        return {name: type(optimizer).__name__ for optimizer, names in pairs for name in names}


def rehearse(
    shapes: Mapping[str, tuple[int, ...]], settings: OptimizerSettings, steps: int
) -> dict[str, str]:
    """Try the groups and the schedule on tiny parameters. Returns `Optimizers.classes()`."""
    tiny = {name: nn.Parameter(torch.zeros([2] * len(shape))) for name, shape in shapes.items()}
    optimizers = Optimizers(tiny, settings, steps)
    try:
        optimizers.create_state()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer_groups: a trial step failed: {first_line(error)}") from None
    try:
        optimizers.schedule(steps if "." in settings.scheduler else 1)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"scheduler_cfg does not last for train_num_steps ({steps}): {first_line(error)}"
        ) from None
    return optimizers.classes()


def _assign(dimensions: Mapping[str, int], groups: list[OptimizerGroup]) -> list[list[str]]:
    members: list[list[str]] = [[] for _ in groups]
    for name, ndim in dimensions.items():
        for group, names in zip(groups, members, strict=True):
            if ndim >= group.min_dim and not any(part in name for part in group.exclude_names):
                names.append(name)
                break
        else:
            raise UserError(
                f"No entry of optimizer_groups takes {name}. "
                "End the list with one that has neither min_dim nor exclude_names."
            )
    if [] in members:
        raise UserError(
            f"optimizer_groups.{members.index([])} gets no parameter: each joins the first group "
            "that takes it. Remove that group, or move it up."
        )
    return members


def _build(group: OptimizerGroup, number: int, parameters: list[Tensor]) -> Optimizer:
    kind = import_class(group.opt_class, Optimizer, f"optimizer_groups.{number}.opt_class")
    arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in group.opt_cfg.items()}
    try:
        return kind(parameters, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"optimizer_groups.{number} ({group.opt_class}): {first_line(error)}"
        ) from None
