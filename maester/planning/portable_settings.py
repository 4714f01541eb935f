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
    """With plain kernels and the device's own compiler. Refuses what cannot work there."""
    if (able := abilities_of_kind(kind)).tuned_kernels:
        return step
    if dims.world > 1 and not able.collectives:
        raise UserError(
            f"A job on {kind} has one rank, as FSDP2 cannot run there, and {dims.world} "
            'were started. Start one, or set device = "cpu".'
        )
    for name in refused_settings(step, kind) + ["load_in_4bit"] * model.is_quantized:
        raise UserError(f"{name} does not work on {kind}. Remove it.")
    backend = able.compile_backend if step.compile_backend == "inductor" else step.compile_backend
    return step.changed(
        ac_mode="none" if able.is_lazy else step.ac_mode,
        plain_kernels=list(get_args(Kernel)),
        compile=step.compile and backend is not None,
        compile_backend=backend or step.compile_backend,
    )


def refused_settings(step: StepSettings, kind: str) -> list[str]:
    able = abilities_of_kind(kind)
    refused = {
        "enable_cpu_offload": not able.collectives and step.enable_cpu_offload,
        'fsdp_reshard_after_forward = "always"': not able.collectives
        and step.fsdp_reshard_after_forward == "always",
        'mixed_precision_param = "float16"': step.mixed_precision_param == "float16"
        and not able.float16,
        # XLA would find the repeated forward pass, and keep the first one's results for it.
        "ac_mode": able.is_lazy and step.ac_mode in ("full", "selective"),
        "compile_backend": able.is_lazy and step.compile_backend != "inductor",
        "enable_float8": step.enable_float8 and not able.tuned_kernels,
        "enable_compiled_autograd": step.enable_compiled_autograd and not able.tuned_kernels,
    }
    return [name for name, is_refused in refused.items() if is_refused]
