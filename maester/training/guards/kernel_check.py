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
from maester.kernels.grouped import falls_back_to_a_loop
from maester.launcher import node_name
from maester.models.spec import ModelSpec
from maester.resolve.spec import RunSpec
from maester.resolve.speed_settings import symmetric_memory_obstacle
from maester.training.guards.kernel_cases import KernelCase, KernelCases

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
    """Returns `step`, changed so that no rank uses a kernel that fails or cannot run on any.

    If the job `infers`, the kernels of scoring and generation are checked too.
    """
    began = time.perf_counter()
    groups = {"enable_async_tensor_parallel": "tensor", "enable_symmetric_memory": "shard"}
    for setting, group in groups.items():
        if getattr(step, setting) and (why := symmetric_memory_obstacle(dims.spans[group], world)):
            say(f"Warning: {setting} stays off: {why}.")
            step = step.changed(**{setting: False})
    make = partial(KernelCases, model=model, dims=dims, device=world.device, infers=infers)
    cases = make(step)
    if step.kernel_check:
        # Where the plain forms are all that there is, the host's results show a device's faults.
        host = world.device if abilities_of(world.device).tuned_kernels else torch.device("cpu")
        reference = make(step, is_reference=True, host=host)
        for kernel in cases.kernels():
            if fault := _first_fault(kernel, cases, reference, world):
                fallback = _fall_back(kernel, fault, cases.step, make, reference, world)
                instead = _describe_fallback(kernel, cases.step, fallback.step)
                say(f"Warning: the {kernel} kernel {fault}. All ranks take {instead}.")
                cases = fallback
        forget_peak_memory(world.device)
        seconds = time.perf_counter() - began
        say(f"Checked the kernels in {seconds:.1f} s: {', '.join(cases.kernels())}")
    if _loops_over_groups(cases, world.device):
        say(
            f"Warning: on the {device_name(world.device)}, this model's experts are multiplied one "
            "by one while the host waits, which is slow. A grouped matmul needs Triton with a C "
            "compiler, and a card as new as the A100."
        )
    return cases.step


def _describe_fallback(kernel: Kernel, before: StepSettings, after: StepSettings) -> str:
    if kernel not in after.plain_kernels:
        return f'attention_backend = "{after.attention_backend}"'
    if before.compile and not after.compile:
        return "its plain form, and compile stays off"
    return "its plain form"


def _loops_over_groups(cases: KernelCases, device: torch.device) -> bool:
    """Returns whether the job's fast grouped matmul is really a loop for which the host waits."""
    if "grouped_matmul" not in cases.kernels() or "grouped_matmul" in cases.step.plain_kernels:
        return False
    outputs, inputs = cases.group_shape()
    return falls_back_to_a_loop(inputs, outputs, cases.dtype, device)


def _fall_back(
    kernel: Kernel,
    fault: str,
    step: StepSettings,
    make: Callable[[StepSettings], KernelCases],
    reference: KernelCases,
    world: World,
) -> KernelCases:
    """Returns the cases of the first other settings under which a faulty kernel passes.

    Attention has other fast forms to try first. Then comes the plain form, and last the plain form
    uncompiled, as the fault may be the compiler's.
    """
    others: list[AttentionBackend] = ["flash", "flex"] if kernel == "attention" else []
    fast = [
        step.changed(attention_backend=each)
        for each in others
        if each != step.attention_backend and not obstacle(each, world.device, reference.dtype)
    ]
    plain = step.changed(plain_kernels=sorted({*step.plain_kernels, kernel}))
    for cases in map(make, (*fast, plain, plain.changed(compile=False))):
        again = _first_fault(kernel, cases, reference, world)
        if not again:
            return cases
    raise SharedError(
        f"The {kernel} kernel {fault}. Its plain form {again}, so the device may be broken. If "
        f'that kernel crashed it, add "{kernel}" to plain_kernels. kernel_check = false trains '
        "without this check."
    )


def _first_fault(
    kernel: Kernel, cases: KernelCases, reference: KernelCases, world: World
) -> str | None:
    """Returns the fault of the first rank that has one, so that all ranks decide alike."""
    own = _fault(kernel, cases, reference)
    place = f"rank {world.rank} ({node_name()}, {device_name(world.device)})"
    faults = world.gather(f"fails on {place}: {own}" if own else None)
    return next(filter(None, faults), None)


def _fault(kernel: Kernel, cases: KernelCases, reference: KernelCases) -> str | None:
    """Describes how a kernel differs from its reference on this rank, or returns None."""
    limit = _TOLERANCES[cases.dtype]
    try:
        for case, reference_case in zip(cases.of(kernel), reference.of(kernel), strict=True):
            found, expected = _run(case, cases.dtype), _run(reference_case, torch.float32)
            pairs = zip(found, expected, strict=True)
            errors = torch.stack([_relative_errors(x.to(y.device), y) for x, y in pairs])
            for number, (overall, in_a_row) in enumerate(errors.tolist()):
                what = "a gradient" if number else "its result"
                if not overall <= limit:  # Unlike `>`, this also catches NaN.
                    return f"{what} is off by {overall:.1%}"
                if not in_a_row <= _WORST_ROW * limit:
                    return f"a row of {what} is off by {in_a_row:.1%}"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error).rstrip(".")
    return None


def _relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns the relative error of the whole tensor, and that of its worst row.

    A small row's error is measured against the size of a typical row.
    """
    row_errors, row_norms = (torch.atleast_1d(x).norm(dim=-1) for x in (found - expected, expected))
    typical = row_norms.square().mean().sqrt().clamp(min=1e-3)
    worst = (row_errors / row_norms.maximum(typical)).max()
    return torch.stack([row_errors.norm() / row_norms.norm().clamp(min=1e-3), worst])


def _run(case: KernelCase, dtype: torch.dtype) -> list[Tensor]:
    """Returns the result, and the gradient of each input if the kernel has a backward pass."""
    if not case.has_backward:
        result = case.function(*(each.to(dtype) for each in case.inputs)).float()
        end_graph(result.device)
        return [result]
    inputs = [each.to(dtype, copy=True).requires_grad_() for each in case.inputs]
    result = case.function(*inputs)
    drawn = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    grad = (drawn.mul(16).round() / 16).to(result.device)
    gradients = torch.autograd.grad(result, inputs, grad.to(result.dtype) if result.ndim else None)
    found = [each.detach().float() for each in (result, *gradients)]
    end_graph(result.device)
    return found


def checked_step(spec: RunSpec, world: World, say: Callable[[str], None]) -> StepSettings:
    """Returns the spec's step settings, with the plain form of each kernel that is unsound."""
    models = [spec.model]
    if spec.frozen and not spec.frozen.is_reference:  # A reference has the model's own kernels.
        models.append(spec.frozen.model)
    return checked_kernels(spec.step, models, spec.dims, world, say, spec.evaluation is not None)


def checked_kernels(
    step: StepSettings,
    models: list[ModelSpec],
    dims: ParallelDims,
    world: World,
    say: Callable[[str], None],
    infers: bool,
) -> StepSettings:
    """Returns `step` with a fallback for each kernel that is unsound for any of the models.

    The job's own model comes first, and only that one `infers`. A frozen model may follow.
    """
    for number, model in enumerate(models):
        step = with_sound_kernels(step, model, dims, world, say, infers and number == 0)
    return step
