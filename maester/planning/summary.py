"""What `maester submit` says of a job before it is queued."""

import math

from maester.config.cluster import ClusterSettings
from maester.planning.advice import as_toml, recommend, settings_of
from maester.planning.automatic import describe_choices
from maester.planning.estimate import Estimate
from maester.planning.memory import estimate_memory, fits, host_gib
from maester.planning.pace import Pace
from maester.planning.saves import Saves, crash_seconds
from maester.planning.timing import step_seconds

_MUCH_SLOWER = 1.5
"""The figures behind `step_seconds` are too round to warn of a smaller ratio than this."""


def summary(saves: Saves, pace: Pace | None, cluster: ClusterSettings) -> list[str]:
    """Returns a few labelled lines on one stage of the job."""
    estimate = saves.estimate
    step, machine = estimate.step, estimate.machine
    at_risk = crash_seconds(saves, pace.step_seconds if pace else None)
    card = machine.known_card
    room = f", of the {estimate.capacity_gib:,.1f} that fit on the {card.name}" if card else ""
    fields = {
        "layout": f"{cluster.num_nodes} node(s) of {machine.node_size} rank(s), as {estimate.dims}",
        "step": f"{step.global_batch:,} sequence(s) of {step.seq_len:,} tokens. A rank takes "
        f"{estimate.microbatches} microbatch(es) of {step.train_batch_size}",
        "auto": "".join(describe_choices(estimate)),
        "memory": f"about {estimate_memory(estimate).peak:,.1f} GiB a rank{room}, and "
        f"{host_gib(estimate):,.1f} on the host",
        "duration": _describe_duration(estimate, pace, cluster, saves.steps),
        "a crash": "" if at_risk is None else f"costs up to {format_duration(at_risk)} of work",
    }
    return [f"{label:<10}{text}" for label, text in fields.items() if text]


def format_duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{math.ceil(seconds / 60)} min"


def _describe_duration(
    estimate: Estimate, pace: Pace | None, cluster: ClusterSettings, steps: int
) -> str:
    if pace is None:
        missing = "16-bit precision" if estimate.machine.is_known else "the setting gpu"
        return (
            f"{steps:,} step(s), in attempts of {cluster.time}. An estimate of their time needs "
            f"{missing}"
        )
    seconds = steps * pace.step_seconds
    gpu_hours = seconds * estimate.dims.world / 3600
    attempts = max(1, math.ceil(seconds / (cluster.time_seconds - cluster.stop_margin)))
    return (
        f"{steps:,} step(s) in about {format_duration(seconds)} at {pace}: "
        f"{gpu_hours:,.1f} GPU hours, in {attempts:,} attempt(s) of {cluster.time}"
    )


def layout_warnings(estimate: Estimate) -> list[str]:
    """Warns of a layout that is needlessly slow. One that does not fit has a warning elsewhere."""
    dims, node_size = estimate.dims, estimate.machine.node_size
    warnings = []
    if dims.world > node_size and node_size % dims.tp:
        warnings.append(
            f"tensor_parallel_degree = {dims.tp} reaches across nodes of {node_size} GPU(s), so "
            f"every layer waits for the network. Use a divisor of {node_size}."
        )
    best = recommend(estimate) if estimate.machine.is_known and fits(estimate) else None
    if best and (ratio := step_seconds(estimate) / step_seconds(best)) >= _MUCH_SLOWER:
        present = settings_of(estimate)
        changes = {name: x for name, x in settings_of(best).items() if present.get(name) != x}
        warnings.append(
            f"By a rough estimate, a step takes {ratio:.1f} times as long as it would with "
            f"{', '.join(as_toml(changes))}. `maester plan` has the details."
        )
    return warnings
