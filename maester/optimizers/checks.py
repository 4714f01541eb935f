"""What can be found out about the optimizer groups before a model has memory."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from maester.config.settings import OptimizerGroup, OptimizerSettings
from maester.errors import UserError, first_line
from maester.optimizers.groups import Optimizers, Specs, build_optimizer, members_of, tiny_like
from maester.optimizers.muon import DEFAULT_LR


def trial_optimizers(
    parameters: Mapping[str, Tensor],
    settings: OptimizerSettings,
    steps: int,
    specs: Specs | None = None,
) -> Optimizers:
    """Builds the optimizers, with their state, for tiny parameters of the same names."""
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
    """Tries the groups and the schedule on tiny parameters, and returns `Optimizers.classes()`."""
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
    """Refuses optimizers that use operators which DTensors lack in torch 2.13.

    The dry run cannot find those, as it has plain tensors.
    """
    for group in groups:
        name = group.opt_class.rpartition(".")[2]
        if name in ("Adafactor", "Rprop"):
            raise UserError(
                f"optimizer_groups: {name} cannot update sharded weights. Use another optimizer, or"
                ' one rank without enable_cpu_offload and fsdp_reshard_after_forward = "always".'
            )
        is_torchs = group.opt_class.startswith("torch.")
        if is_torchs and name in ("SGD", "Adagrad") and group.opt_cfg.get("fused"):
            raise UserError(
                f"optimizer_groups: fused {name} cannot update sharded weights. Remove fused from "
                "its opt_cfg."
            )


def refuse_coupled(groups: list[OptimizerGroup]) -> None:
    """Refuses optimizers whose update of one parameter depends on the others.

    In a pipeline each rank's optimizer sees only its own parameters. One that also goes by the
    others, as Prodigy does for its step size, would make another run.
    """
    for number, group in enumerate(groups):
        if group.is_frozen:
            continue
        alone = _after_some_steps(group, number, count=1)
        beside_another = _after_some_steps(group, number, count=2)
        if not torch.allclose(alone, beside_another, rtol=1e-4, atol=0, equal_nan=True):
            raise UserError(
                f"optimizer_groups.{number}: {group.opt_class} updates a parameter by what it sees "
                "of the others, and no rank of a pipeline has them all. Use another optimizer, or "
                "set pipeline_parallel_degree = 1."
            )


def _after_some_steps(group: OptimizerGroup, number: int, count: int) -> Tensor:
    """Trains `count` small matrices together, and returns the first.

    The others have larger gradients, which change their sign in every step.
    """
    matrices: list[Tensor] = [nn.Parameter(torch.zeros(2, 2 + n)) for n in range(count)]
    optimizer = build_optimizer(group, number, matrices)
    with torch.random.fork_rng(devices=[]):
        for step in range(10):
            torch.default_generator.manual_seed(step)  # The optimizer may draw random numbers.
            for index, matrix in enumerate(matrices):
                sign = (-1) ** (index * step)
                matrix.grad = (torch.eye(*matrix.shape) + 0.5) * sign * 10**index
            optimizer.step()
    return matrices[0].detach()


def idle_groups(parameters: Mapping[str, Tensor], groups: list[OptimizerGroup]) -> list[int]:
    """Returns the numbers of the groups whose parameters LoRA leaves all frozen."""
    members = members_of(parameters, groups)
    return [
        number for number, group in enumerate(groups) if not (members[number] or group.is_frozen)
    ]


def fresh_muon_groups(parameters: Mapping[str, Tensor], groups: list[OptimizerGroup]) -> list[int]:
    """Returns the numbers of the groups that use Muon at a learning rate for fresh weights."""
    members = members_of(parameters, groups)
    return [
        number
        for number, group in enumerate(groups)
        if members[number]
        and group.opt_class.endswith(".Muon")
        and group.opt_class.startswith("maester.")
        and group.opt_cfg.get("lr", DEFAULT_LR) >= DEFAULT_LR
    ]
