"""How fast a stage will run: as the job has measured it, or else as estimated."""

import math
import statistics
from typing import Literal, NamedTuple

from maester.config import Config
from maester.config.settings import ParallelSettings
from maester.job.folder import JobFolder
from maester.job.history import History
from maester.planning.estimate import Estimate
from maester.planning.timing import step_seconds

_RECENT_LINES = 20


class Pace(NamedTuple):
    step_seconds: float
    tokens_per_gpu_second: float
    mfu: float | None
    """This is None unless the card's peak in 16 bits applies."""
    source: Literal["measured", "estimated", "assumed"]

    def gpu_hours(self, tokens: float) -> float:
        return tokens / self.tokens_per_gpu_second / 3600

    def __str__(self) -> str:
        mfu = f" (an MFU of {self.mfu:.0%})" if self.mfu else ""
        return f"{self.tokens_per_gpu_second:,.0f} tokens/s a GPU{mfu}, as {self.source}"


def pace_of(estimate: Estimate, config: Config, mfu: float | None = None) -> Pace | None:
    """Returns the pace at that `mfu`, else the job's own, else an estimate. Each may be unknown."""
    card, ranks = estimate.machine.known_card, estimate.dims.world
    peak = card.teraflops * 1e12 if card and card.teraflops and estimate.itemsize == 2 else None
    flops = sum(estimate.flops) + estimate.teacher_flops
    tokens = estimate.step.global_batch * estimate.step.seq_len / ranks

    def at(speed: float, source: Literal["measured", "estimated", "assumed"]) -> Pace:
        return Pace(tokens / speed, speed, speed * flops / peak if peak else None, source)

    if mfu and peak:
        return at(mfu * peak / flops, "assumed")
    if measured := _measured_speed(config, ranks, peak):
        return at(measured / ranks, "measured")
    return at(tokens / step_seconds(estimate), "estimated") if peak else None


def _measured_speed(config: Config, ranks: int, peak: float | None) -> float | None:
    """Returns the job's latest tokens/s, if it last ran as planned and on a card of that `peak`."""
    job = JobFolder.of(config)
    history = History(job)
    starts = [event for event in history.events if event["event"] == "start"]
    if not history.periods or starts[-1].get("ranks") != ranks:
        return None
    period = history.periods[-1]
    planned = config.model_dump(mode="json", include={"seq_len", *ParallelSettings.model_fields})
    if any(period.settings.get(name, value) != value for name, value in planned.items()):
        return None

    # The first line after a start has the compiler's time in it.
    first = math.ceil(period.step / config.log_freq) * config.log_freq if period.step > 1 else 1
    lines = [
        x for x in job.last_metrics() if x.get("step", 0) > first and x.get("tokens_per_second")
    ]
    if not lines:
        return None
    its_peak = lines[-1]["tflops"] * 1e12 / lines[-1]["mfu"] if lines[-1].get("mfu") else 0
    if peak and not math.isclose(its_peak, peak, rel_tol=0.01):
        return None
    return statistics.median(line["tokens_per_second"] for line in lines[-_RECENT_LINES:])
