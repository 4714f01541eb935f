"""Finding a job's machine, and saying what to change if the job does not fit it."""

import math
from dataclasses import replace

import torch

from maester.config import Config
from maester.errors import UserError
from maester.hardware.cards import LARGEST, Card, card_named, is_tpu
from maester.hardware.device import gpu_count
from maester.hardware.pinned import rounds_pinned_memory
from maester.planning.advice import savings
from maester.planning.estimate import Estimate, Machine
from maester.planning.memory import estimate_memory, fits, host_gib, host_has_room
from maester.slurm import allocated_gib_per_rank

_PROGRAM_GIB = 4
"""A rank is assumed to take this much of the host for torch, the driver and its data workers."""


def machine_for(config: Config, device: torch.device | None) -> Machine:
    """Returns the machine of that device, or on a login node, which has none, that of the config.

    Without the setting `gpu` it takes the largest card, and so only shows what fits no card at all.
    """
    if device:
        machine = Machine.of(device)
    else:
        card = card_named(config.gpu) if config.gpu else LARGEST
        usual_kind = "tpu" if is_tpu(card) else "cuda"
        kind = usual_kind if config.device in ("auto", "cpu") else config.device
        machine = Machine(card, kind, is_known=bool(config.gpu))
    if not machine.is_cpu:
        _check_precision(config, machine.card)
    network = config.network_gbit * 1e9 / 8 if config.network_gbit else machine.network
    # A login node does not know which torch a container has.
    is_torch_unknown = device is None and bool(config.container)
    rounds = machine.kind == "cuda" and (is_torch_unknown or rounds_pinned_memory())
    return replace(
        machine,
        node_size=config.gpus_per_node or machine.node_size,
        network=network,
        rounds_pinned_memory=rounds,
    )


def _check_precision(config: Config, card: Card) -> None:
    fallbacks = {"mixed_precision_param": "float16", "mixed_precision_reduce": "float32"}
    for name, fallback in fallbacks.items():
        if getattr(config, name) == "bfloat16" and not card.has_bfloat16:
            raise UserError(f'The {card.name} has no bfloat16. Set {name} = "{fallback}".')


def memory_warnings(estimate: Estimate) -> list[str]:
    advice = memory_advice if host_has_room(estimate) else host_advice
    return [] if fits(estimate) else [f"The job will probably not fit. {advice(estimate)}"]


def memory_advice(estimate: Estimate) -> str:
    """Says how much device memory a rank needs and has, and which settings would save some."""
    advice = (
        f"By the estimate, a rank's tensors take {estimate_memory(estimate).peak:,.2f} GiB, and "
        f"the {estimate.machine.card.name} has {estimate.capacity_gib:,.2f} for them. "
    )
    if changes := savings(estimate):
        numbered = "".join(f"\n  {n}. {line}" for n, line in enumerate(changes, start=1))
        advice += (
            f"Keep the run as it is with global_batch_size = {estimate.step.global_batch} and no "
            f"gradient_accumulation_steps, and change these in order until it fits:{numbered}\n"
        )
    if estimate.machine.is_cpu and host_gib(estimate):
        advice += f"checkpoint_async = false saves {host_gib(estimate):,.2f} GiB. "
    return (
        f"{advice}More ranks, a shorter seq_len and adapters save memory too. `maester plan` "
        "tries them."
    )


def host_advice(estimate: Estimate) -> str:
    return (
        f"A rank keeps {host_gib(estimate):,.2f} GiB in the host's memory, for checkpoint_async "
        "and enable_cpu_offload. Turn one off, or raise ram_limit_gb or the job's memory."
    )


def slurm_memory_problem(estimate: Estimate, asked_gib: float | None) -> str | None:
    """Says why a rank will not fit the host memory that the job asks of SLURM for each rank."""
    needed_gib = host_gib(estimate) + _PROGRAM_GIB
    if estimate.machine.is_cpu or asked_gib is None or needed_gib <= asked_gib:
        return None
    switches = {
        "checkpoint_async": estimate.saves_async,
        "enable_cpu_offload": estimate.step.enable_cpu_offload,
    }
    ways_out = "".join(f", or set {name} = false" for name, is_on in switches.items() if is_on)
    return (
        f"A rank needs about {needed_gib:,.1f} GiB of the host's memory, and the job asks SLURM "
        f"for {asked_gib:,.1f}, so SLURM would kill it. Give sbatch "
        f"--mem-per-gpu={math.ceil(1.1 * needed_gib)}G, as a site file can, or use more "
        f"nodes{ways_out}."
    )


def allocation_warnings(estimate: Estimate) -> list[str]:
    """Warns if a running job needs more host memory than its SLURM allocation has."""
    ranks_per_node = min(estimate.dims.world, max(1, gpu_count()))
    problem = slurm_memory_problem(estimate, allocated_gib_per_rank(ranks_per_node))
    return [problem] if problem else []


def with_room_on_the_host(estimate: Estimate) -> Estimate:
    """Gives up asynchronous saves if their copy would get the job killed by SLURM."""
    return replace(estimate, saves_async=False) if allocation_warnings(estimate) else estimate
