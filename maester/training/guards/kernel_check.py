"""Holding each fast kernel to its plain form on every rank's device, before a job relies on it."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from maester.config.settings import AttentionBackend, Kernel, StepSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.world import World
from maester.errors import SharedError, first_line
from maester.hardware.abilities import abilities_of
from maester.hardware.device import device_name, end_graph, forget_peak_memory
from maester.hardware.limits import is_out_of_memory
from maester.kernels.backends import obstacle
from maester.kernels.grouped import is_a_waiting_loop
from maester.launcher import node_name
from maester.models.spec import ModelSpec
from maester.resolve.spec import RunSpec
from maester.resolve.speed_settings import async_tensor_parallel_obstacle
from maester.training.guards.kernel_cases import Trial, Trials

# Relative errors in the 2-norm. A sound kernel is off by about one rounding of its precision.
_TOLERANCES = {torch.bfloat16: 8 * 2**-8, torch.float16: 8 * 2**-11, torch.float32: 1e-3}
_WORST_ROW = 4
"""A single row may be off by this many times as much. One key too many hardly shows in the rest."""


def with_sound_kernels(
    step: StepSettings,
    model: ModelSpec,
    dims: ParallelDims,
    world: World,
    say: Callable[[str], None],
    infers: bool = False,
) -> StepSettings:
    """Return `step`, changed so that no rank uses a kernel that fails or cannot run on any of them.

    If the job `infers`, the kernels of scoring and generation are checked too.
    """
    began = time.perf_counter()
    if step.enable_async_tensor_parallel and (why := async_tensor_parallel_obstacle(dims, world)):
        say(f"Warning: enable_async_tensor_parallel stays off: {why}.")
        step = step.changed(enable_async_tensor_parallel=False)
    make = partial(Trials, model=model, dims=dims, device=world.device, infers=infers)
    trials = make(step)
    if step.kernel_check:
        # Where the plain forms are all that there is, the host's results show a device's faults.
        host = world.device if abilities_of(world.device).tuned_kernels else torch.device("cpu")
        reference = make(step, is_reference=True, host=host)
        for kernel in trials.kernels():
            if fault := _first_fault(kernel, trials, reference, world):
                retreat = _retreat(kernel, fault, trials.step, make, reference, world)
                instead = _describe(kernel, trials.step, retreat.step)
                say(f"Warning: the {kernel} kernel {fault}. All ranks take {instead}.")
                trials = retreat
        forget_peak_memory(world.device)
        seconds = time.perf_counter() - began
        say(f"Checked the kernels in {seconds:.1f} s: {', '.join(trials.kernels())}")
    if _loops_over_groups(trials, world.device):
        say(
            f"Warning: on the {device_name(world.device)}, torch {torch.__version__} has no "
            "grouped matmul for this model. Its matrices are multiplied one by one while the host "
            "waits, which is slow. The kernel needs bfloat16, widths that 8 divides, and a card "
            "such as an H100 or B200."
        )
    return trials.step


def _describe(kernel: Kernel, before: StepSettings, after: StepSettings) -> str:
    if kernel not in after.plain_kernels:
        return f'attention_backend = "{after.attention_backend}"'
    return "its plain form" + ", and compile stays off" * (before.compile > after.compile)


def _loops_over_groups(trials: Trials, device: torch.device) -> bool:
    """Whether the fast form of the grouped matmul is itself a loop for which the host waits."""
    is_used = "grouped_matmul" in {*trials.kernels()} - {*trials.step.plain_kernels}
    return is_used and is_a_waiting_loop(*trials.group_shape()[::-1], trials.dtype, device)


def _retreat(
    kernel: Kernel,
    fault: str,
    step: StepSettings,
    make: Callable[[StepSettings], Trials],
    reference: Trials,
    world: World,
) -> Trials:
    """Attention has other fast forms to try first. A plain form that is compiled with its block
    may share the compiler's fault."""
    others: list[AttentionBackend] = ["flash", "flex"] if kernel == "attention" else []
    fast = [
        step.changed(attention_backend=each)
        for each in others
        if each != step.attention_backend and not obstacle(each, world.device, reference.dtype)
    ]
    plain = step.changed(plain_kernels=sorted({*step.plain_kernels, kernel}))
    for trials in map(make, (*fast, plain, plain.changed(compile=False))):
        if not (again := _first_fault(kernel, trials, reference, world)):
            return trials
    raise SharedError(
        f"The {kernel} kernel {fault}. Its plain form {again}, so the device may be broken. If "
        f'that kernel crashed it, add "{kernel}" to plain_kernels. kernel_check = false trains '
        "without this check."
    )


def _first_fault(kernel: Kernel, trials: Trials, reference: Trials, world: World) -> str | None:
    """Of any rank, so that all decide alike."""
    own = _fault(kernel, trials, reference)
    place = f"rank {world.rank} ({node_name()}, {device_name(world.device)})"
    return next(filter(None, world.gather(own and f"fails on {place}: {own}")), None)


def _fault(kernel: Kernel, trials: Trials, reference: Trials) -> str | None:
    limit = _TOLERANCES[trials.dtype]
    try:
        for tried, exact in zip(trials.of(kernel), reference.of(kernel), strict=True):
            found, expected = _run(tried, trials.dtype), _run(exact, torch.float32)
            pairs = zip(found, expected, strict=True)
            errors = torch.stack([_errors(x.to(y.device), y) for x, y in pairs])
            for number, (overall, in_a_row) in enumerate(errors.tolist()):
                what = "a gradient" if number else "its result"
                if not overall <= limit:
                    return f"{what} is off by {overall:.1%}"
                if not in_a_row <= _WORST_ROW * limit:
                    return f"a row of {what} is off by {in_a_row:.1%}"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error).rstrip(".")
    return None


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Of all of it, and of its worst row. A small row is held to the size of a usual one."""
    wrong, rows = (torch.atleast_1d(x).norm(dim=-1) for x in (found - expected, expected))
    usual = rows.square().mean().sqrt().clamp(min=1e-3)
    worst = (wrong / rows.maximum(usual)).max()
    return torch.stack([wrong.norm() / rows.norm().clamp(min=1e-3), worst])


def _run(trial: Trial, dtype: torch.dtype) -> list[Tensor]:
    """Return the result, and the gradient of each input if the kernel has a backward pass."""
    if not trial.has_backward:
        result = trial.function(*(each.to(dtype) for each in trial.inputs)).float()
        end_graph(result.device)
        return [result]
    inputs = [each.to(dtype, copy=True).requires_grad_() for each in trial.inputs]
    result = trial.function(*inputs)
    drawn = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    grad = (drawn.mul(16).round() / 16).to(result.device)
    gradients = torch.autograd.grad(result, inputs, grad.to(result.dtype) if result.ndim else None)
    found = [each.detach().float() for each in (result, *gradients)]
    end_graph(result.device)
    return found


def checked_step(spec: RunSpec, world: World, say: Callable[[str], None]) -> StepSettings:
    """Returns the spec's step settings, with the plain form of each kernel that is unsound."""
    models = [spec.model, spec.frozen.model] if spec.frozen else [spec.model]
    return checked_kernels(spec.step, models, spec.dims, world, say, spec.evaluation is not None)


def checked_kernels(
    step: StepSettings,
    models: list[ModelSpec],
    dims: ParallelDims,
    world: World,
    say: Callable[[str], None],
    infers: bool,
) -> StepSettings:
    """Takes the plain form of each kernel that is unsound for a job's model, which comes first in
    `models`, or for its teacher."""
    for number, model in enumerate(models):
        step = with_sound_kernels(step, model, dims, world, say, infers and number == 0)
    return step
