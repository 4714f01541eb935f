"""How fast a stage will run: as the job has measured it, or else as estimated."""

import math
import statistics
from typing import Literal, NamedTuple

from maester.config import Config
from maester.config.settings import LossSettings, ParallelSettings
from maester.hardware.cards import recognize
from maester.job.folder import JobFolder
from maester.job.history import Event, History
from maester.planning.estimate import Estimate
from maester.planning.timing import step_seconds

_RECENT_LINES = 20
_SPEED_SETTINGS = {
    *ParallelSettings.model_fields.keys() - {"kernel_check"},
    *LossSettings.model_fields,
    *("seq_len", "train_batch_size", "document_masking", "objective", "distillation"),
}
_Source = Literal["measured", "estimated", "assumed"]


class Pace(NamedTuple):
    step_seconds: float
    tokens_per_gpu_second: float
    mfu: float | None
    """This is None unless the card's peak in 16 bits applies."""
    source: _Source

    def gpu_hours(self, tokens: float) -> float:
        return tokens / self.tokens_per_gpu_second / 3600

    def __str__(self) -> str:
        mfu = f" (an MFU of {self.mfu:.0%})" if self.mfu else ""
        return f"{self.tokens_per_gpu_second:,.0f} tokens/s a GPU{mfu}, as {self.source}"


def pace_of(estimate: Estimate, ran: Config | None, mfu: float | None = None) -> Pace | None:
    """Returns the pace at that `mfu`, else the job's own, else an estimate. Each may be unknown.

    `ran` is the config of the job whose measurements may be taken.
    """
    card, ranks = estimate.machine.known_card, estimate.dims.world
    peak = card.teraflops * 1e12 if card and card.teraflops and estimate.itemsize == 2 else None
    flops = sum(estimate.flops) + estimate.teacher_flops
    tokens = estimate.step.global_batch * estimate.step.seq_len / ranks

    def at(speed: float, source: _Source) -> Pace:
        return Pace(tokens / speed, speed, speed * flops / peak if peak else None, source)

    if mfu:
        return at(mfu * peak / flops, "assumed") if peak else None
    if ran and (measured := _measured_speed(estimate, ran)):
        return at(measured / ranks, "measured")
    return at(tokens / step_seconds(estimate), "estimated") if peak else None


def _measured_speed(estimate: Estimate, config: Config) -> float | None:
    """Returns the job's latest tokens/s, if it last ran just as it is now planned."""
    job = JobFolder.of(config)
    history = History(job)
    starts = [event for event in history.events if event["event"] == "start"]
    if not (history.periods and _is_the_machine_of(starts[-1], estimate)):
        return None
    period = history.periods[-1]
    planned = config.model_dump(mode="json", include=_SPEED_SETTINGS)
    if any(period.settings.get(name, value) != value for name, value in planned.items()):
        return None

    # The first line after a start has the compiler's time in it.
    first = math.ceil(period.step / config.log_freq) * config.log_freq if period.step > 1 else 1
    lines = [
        x for x in job.last_metrics() if x.get("step", 0) > first and x.get("tokens_per_second")
    ]
    if not lines:
        return None
    # A line shows the tokens of a step and the FLOPs of a token, and with those any other model.
    speed, step = lines[-1]["tokens_per_second"], estimate.step
    flops = lines[-1]["tflops"] * 1e12 * estimate.dims.world / speed
    is_same_batch = round(speed * lines[-1]["step_seconds"]) == step.global_batch * step.seq_len
    if not (is_same_batch and math.isclose(flops, sum(estimate.flops), rel_tol=0.01)):
        return None
    return statistics.median(line["tokens_per_second"] for line in lines[-_RECENT_LINES:])


def _is_the_machine_of(start: Event, estimate: Estimate) -> bool:
    """Where the plan names no card, any will do that is not a CPU."""
    name, card = start.get("device"), estimate.machine.known_card
    if not name or start["ranks"] != estimate.dims.world:
        return False
    return name != "CPU" if card is None else card.name == name or card == recognize(name)
