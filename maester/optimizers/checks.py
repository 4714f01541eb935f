"""What can be found out about the optimizer groups before a model has memory."""

import json
from collections.abc import Mapping

from torch import Tensor

from maester.config.settings import OptimizerGroup, OptimizerSettings
from maester.errors import UserError, first_line
from maester.optimizers.groups import Optimizers, Specs, members_of, tiny_like
from maester.optimizers.muon import DEFAULT_LR


def trial_optimizers(
    parameters: Mapping[str, Tensor],
    settings: OptimizerSettings,
    steps: int,
    specs: Specs | None = None,
) -> Optimizers:
    """For tiny parameters of the same names, with their state."""
    tiny = {name: tiny_like(each) for name, each in parameters.items()}
    optimizers = Optimizers(tiny, settings, steps, specs)
    try:
        optimizers.create_state()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer_groups: a trial step failed: {first_line(error)}") from None
    return optimizers


def dry_run(
    parameters: Mapping[str, Tensor],
    settings: OptimizerSettings,
    steps: int,
    specs: Specs | None = None,
) -> dict[str, str]:
    """Try the groups and the schedule. Returns `Optimizers.classes()`."""
    optimizers = trial_optimizers(parameters, settings, steps, specs)
    try:
        json.dumps(optimizers.values())
    except TypeError as error:
        raise UserError(
            f"optimizer_groups: a checkpoint holds only tensors and JSON. {error}."
        ) from None
    try:
        optimizers.schedule(steps if "." in settings.scheduler else 1)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(
            f"scheduler_cfg does not last for train_num_steps ({steps}): {first_line(error)}"
        ) from None
    return optimizers.classes()


def refuse_unshardable(groups: list[OptimizerGroup]) -> None:
    """In torch 2.13 these two use operators that DTensors lack. The dry run has plain tensors."""
    for name in {"Adafactor", "Rprop"} & {each.opt_class.rpartition(".")[2] for each in groups}:
        raise UserError(
            f"optimizer_groups: {name} cannot update sharded weights. Use another optimizer, or "
            'one rank without enable_cpu_offload and fsdp_reshard_after_forward = "always".'
        )


def idle_groups(parameters: Mapping[str, Tensor], groups: list[OptimizerGroup]) -> list[int]:
    """Those whose parameters adapters leave frozen."""
    members = members_of(parameters, groups)
    return [n for n, group in enumerate(groups) if not (members[n] or group.is_frozen)]


def fresh_muon_groups(parameters: Mapping[str, Tensor], groups: list[OptimizerGroup]) -> list[int]:
    """Those that train with Muon at a learning rate for fresh weights."""
    members = members_of(parameters, groups)
    return [
        number
        for number, group in enumerate(groups)
        if members[number]
        and group.opt_class.endswith(".Muon")
        and group.opt_class.startswith("maester.")
        and group.opt_cfg.get("lr", DEFAULT_LR) >= DEFAULT_LR
    ]
