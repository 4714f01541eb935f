"""What `maester submit` says of a job before it is queued."""

import math

from maester.config.cluster import ClusterSettings
from maester.hardware.cards import USUAL_MFU
from maester.planning.advice import as_toml, recommend, settings_of
from maester.planning.automatic import describe_choices
from maester.planning.estimate import Estimate
from maester.planning.memory import estimate_memory, fits, host_gib
from maester.planning.traffic import step_seconds

_MUCH_SLOWER = 1.5
"""The figures behind `step_seconds` are too round to tell less."""


def summary(estimate: Estimate, cluster: ClusterSettings, steps: int) -> list[str]:
    """Of that many steps."""
    step, machine = estimate.step, estimate.machine
    card = machine.known_card
    room = f", of the {estimate.capacity_gib:,.1f} that fit on the {card.name}" if card else ""
    fields = {
        "layout": f"{cluster.num_nodes} node(s) of {machine.node_size} rank(s), as {estimate.dims}",
        "step": f"{step.global_batch:,} sequence(s) of {step.seq_len:,} tokens. A rank takes "
        f"{estimate.microbatches} microbatch(es) of {step.train_batch_size}",
        "auto": "".join(describe_choices(estimate)),
        "memory": f"about {estimate_memory(estimate).peak:,.1f} GiB a rank{room}, and "
        f"{host_gib(estimate):,.1f} on the host",
        "duration": _duration(estimate, cluster, steps),
    }
    return [f"{label:<10}{text}" for label, text in fields.items() if text]


def gpu_hours(estimate: Estimate, tokens: float, mfu: float) -> float | None:
    """None without 16-bit precision and a card whose peak is known."""
    card = estimate.machine.known_card
    if not (card and card.teraflops and estimate.itemsize == 2):
        return None
    return (
        tokens
        * (estimate.flops_per_token + estimate.teacher_flops)
        / (card.teraflops * 1e12 * mfu)
        / 3600
    )


def _duration(estimate: Estimate, cluster: ClusterSettings, steps: int) -> str:
    tokens = steps * estimate.step.global_batch * estimate.step.seq_len
    if (total := gpu_hours(estimate, tokens, USUAL_MFU)) is None:
        lacks = "16-bit precision" if estimate.machine.is_known else "the setting gpu"
        return f"{steps:,} step(s). An estimate of their time needs {lacks}"
    hours = total / estimate.dims.world
    attempts = max(1, math.ceil(hours * 3600 / (cluster.time_seconds - cluster.stop_margin)))
    time = f"{hours:,.1f} h" if hours >= 1 else f"{math.ceil(hours * 60)} min"
    return (
        f"{steps:,} step(s) in about {time} at an MFU of {USUAL_MFU:.0%}: {total:,.1f} GPU hours, "
        f"in {attempts:,} attempt(s) of {cluster.time}"
    )


def layout_warnings(estimate: Estimate) -> list[str]:
    """A job that does not fit has a warning of its own."""
    dims, node, warnings = estimate.dims, estimate.machine.node_size, []
    if dims.world > node and node % dims.tensor:
        warnings.append(
            f"tensor_parallel_degree = {dims.tensor} reaches across nodes of {node} GPU(s), so "
            f"every layer waits for the network. Use a divisor of {node}."
        )
    if estimate.machine.is_known and fits(estimate) and (best := recommend(estimate)):
        ratio, now = step_seconds(estimate) / step_seconds(best), settings_of(estimate)
        changes = {name: x for name, x in settings_of(best).items() if now.get(name) != x}
        if ratio >= _MUCH_SLOWER:
            warnings.append(
                f"By a rough estimate, a step takes {ratio:.1f} times as long as it would with "
                f"{', '.join(as_toml(changes))}. `maester plan` has the details."
            )
    return warnings
