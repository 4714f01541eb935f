"""A job's settings on a device that has no tuned kernels."""

from typing import get_args

from maester.config.settings import Kernel, StepSettings
from maester.distributed.dims import ParallelDims
from maester.errors import UserError
from maester.hardware.abilities import abilities_of_kind
from maester.models.decoder import Decoder


def portable_settings(
    step: StepSettings, model: Decoder, dims: ParallelDims, kind: str
) -> StepSettings:
    """Switches to plain kernels and the device's own compiler, if the device needs that.

    It refuses the settings that cannot work there.
    """
    abilities = abilities_of_kind(kind)
    if abilities.tuned_kernels:
        return step
    if dims.world > 1 and not abilities.collectives:
        raise UserError(
            f"A job on {kind} has one rank, as FSDP2 cannot run there, and {dims.world} "
            'were started. Start one, or set device = "cpu".'
        )
    refused = refused_settings(step, kind)
    if model.is_quantized:
        refused.append("load_in_4bit")
    if refused:
        raise UserError(f"{refused[0]} does not work on {kind}. Remove it.")
    is_default_backend = step.compile_backend == "inductor"
    backend = abilities.compile_backend if is_default_backend else step.compile_backend
    return step.changed(
        ac_mode="none" if abilities.is_lazy else step.ac_mode,
        plain_kernels=list(get_args(Kernel)),
        compile=step.compile and backend is not None,
        compile_backend=backend or step.compile_backend,
    )


def refused_settings(step: StepSettings, kind: str) -> list[str]:
    """Names those of the job's settings that do not work on that kind of device."""
    abilities = abilities_of_kind(kind)
    refused = []
    if not abilities.collectives:
        if step.enable_cpu_offload:
            refused.append("enable_cpu_offload")
        if step.fsdp_reshard_after_forward == "always":
            refused.append('fsdp_reshard_after_forward = "always"')
    if not abilities.float16 and step.mixed_precision_param == "float16":
        refused.append('mixed_precision_param = "float16"')
    if abilities.is_lazy:
        # XLA would find the repeated forward pass, and keep the first one's results for it.
        if step.ac_mode in ("full", "selective"):
            refused.append("ac_mode")
        if step.compile_backend != "inductor":
            refused.append("compile_backend")
    if not abilities.tuned_kernels:
        if step.enable_float8:
            refused.append("enable_float8")
        if step.enable_compiled_autograd:
            refused.append("enable_compiled_autograd")
    return refused
