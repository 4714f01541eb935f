"""What `maester submit` says of a job before it is queued."""

import math

from maester.config.cluster import ClusterSettings
from maester.hardware.cards import USUAL_MFU
from maester.planning.advice import as_toml, recommend, settings_of
from maester.planning.automatic import describe_choices
from maester.planning.estimate import Estimate
from maester.planning.memory import estimate_memory, fits, host_gib
from maester.planning.saves import Saves, crash_seconds
from maester.planning.traffic import step_seconds

_MUCH_SLOWER = 1.5
"""The figures behind `step_seconds` are too round to tell less."""


def summary(saves: Saves, cluster: ClusterSettings) -> list[str]:
    """Of one stage."""
    estimate, steps = saves.estimate, max(0, saves.last - saves.first + 1)
    at_risk = crash_seconds(saves, seconds_per_step(estimate, USUAL_MFU))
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
        "a crash": "" if at_risk is None else f"costs up to {format_duration(at_risk)} of work",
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


def seconds_per_step(estimate: Estimate, mfu: float) -> float | None:
    hours = gpu_hours(estimate, estimate.step.global_batch * estimate.step.seq_len, mfu)
    return hours and hours * 3600 / estimate.dims.world


def format_duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{math.ceil(seconds / 60)} min"


def _duration(estimate: Estimate, cluster: ClusterSettings, steps: int) -> str:
    tokens = steps * estimate.step.global_batch * estimate.step.seq_len
    if (total := gpu_hours(estimate, tokens, USUAL_MFU)) is None:
        lacks = "16-bit precision" if estimate.machine.is_known else "the setting gpu"
        attempts_of = f"{steps:,} step(s), in attempts of {cluster.time}"
        return f"{attempts_of}. An estimate of their time needs {lacks}"
    hours = total / estimate.dims.world
    attempts = max(1, math.ceil(hours * 3600 / (cluster.time_seconds - cluster.stop_margin)))
    time = format_duration(hours * 3600)
    return (
        f"{steps:,} step(s) in about {time} at an MFU of {USUAL_MFU:.0%}: {total:,.1f} GPU hours, "
        f"in {attempts:,} attempt(s) of {cluster.time}"
    )


def layout_warnings(estimate: Estimate) -> list[str]:
    """A job that does not fit has a warning of its own."""
    dims, node, warnings = estimate.dims, estimate.machine.node_size, []
    if dims.world > node and node % dims.tp:
        warnings.append(
            f"tensor_parallel_degree = {dims.tp} reaches across nodes of {node} GPU(s), so "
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
