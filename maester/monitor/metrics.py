"""From steps to metrics. Only a logged step makes the host wait for the device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from torch import Tensor

from maester.config.settings import MonitorSettings, StepSettings
from maester.distributed.world import World
from maester.hardware.cards import peak_flops
from maester.hardware.device import device_name, peak_memory_bytes
from maester.models.decoder import Decoder
from maester.models.flops import flops_per_token, torchtitan_flops_per_token
from maester.monitor.breakdowns import LayerNorms, SourceLosses
from maester.monitor.console import Console
from maester.monitor.metrics_file import change_since
from maester.monitor.sinks import Metrics, Sample, Sink

_SHOWN_RATIO = 1.5
"""The console names the slowest rank if it takes this many times as long as the median one."""


@dataclass(frozen=True)
class StepResult:
    loss: Tensor
    """This is the mean loss over the global batch."""
    own_loss: Tensor
    """This is the rank's own share of that mean."""
    grad_norm: Tensor
    learning_rates: list[float]
    loss_scale: Tensor | None
    details: Sequence[SourceLosses | LayerNorms] = ()


class Monitor:
    """Turns the results of steps into metrics, and hands those to the sinks and the console."""

    def __init__(
        self,
        settings: MonitorSettings,
        training: StepSettings,
        model: Decoder,
        world: World,
        console: Console,
        sinks: list[Sink],
        step: int,
        tokens: int,
        last_step: int,
    ):
        self.console = console
        self._settings = settings
        self._world = world
        self._sinks = sinks
        self._last_step = last_step
        self._last_scheduled_step = training.train_num_steps
        self._flops = flops_per_token(model, training.seq_len)
        self._torchtitan_flops = torchtitan_flops_per_token(model, training.seq_len)
        full_precision = training.mixed_precision_param == "float32"  # The peaks are for 16 bits.
        self._peak = None if full_precision else peak_flops(device_name(world.device))
        self._start_interval(step, tokens, time.perf_counter())
        self.starting_scores: Metrics = {}
        """The console shows each validation's change from this one, of the starting weights."""

    def is_due(self, step: int) -> bool:
        """Returns whether the step is one to log."""
        return step % self._settings.log_freq == 0 or step in (1, self._last_scheduled_step)

    def count(self, step: int, data_wait: float) -> None:
        """Notes a finished step, and the seconds that it has waited for its data."""
        self._data_wait += data_wait
        self.console.show_progress(step, self._last_step)

    def log(self, step: int, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink.write(step, metrics)
        if self._world.rank == 0:
            self.console.say(_line(step, self._last_step, metrics))
            for line in _evaluation_lines(metrics, self.starting_scores):
                self.console.say(line)
        if any(key.startswith(("eval/", "coord/")) for key in metrics):
            self._logged_at = time.perf_counter()  # Their time is not training's.

    def log_evaluation(self, step: int, scores: Metrics, samples: list[Sample]) -> None:
        """Adds task scores and samples to the step that was logged last."""
        for sink in self._sinks:
            if scores:
                sink.write(step, scores)
            if samples and (write := getattr(sink, "write_samples", None)):
                write(step, samples)
        for line in _evaluation_lines(scores, self.starting_scores):
            self.console.say(line)
        for prompt, text in samples:
            self.console.say(f"sample {prompt!r} -> {text!r}")
        self._logged_at = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for sink in self._sinks:
            sink.close(failed=error is not None)

    def measure(self, step: int, tokens: int, result: StepResult) -> Metrics:
        """Returns the step's metrics. All ranks must call this together.

        Speeds are means since the last logged step. Memory and waiting are the worst rank's.
        """
        loss = result.loss.item()  # This waits for the device, and so comes before the clock.
        now = time.perf_counter()
        steps = step - self._logged_step
        seconds = now - self._logged_at
        own_memory = peak_memory_bytes(self._world.device) / 2**30
        own_wait = self._data_wait / steps
        if not self._settings.log_rank0_only:
            self.console.say(
                f"step {step}  rank {self._world.rank}  loss share {result.own_loss.item():.4f}  "
                f"{own_memory:.2f} GiB  data wait {own_wait:.3f} s"
            )
        memory, wait = self._world.all_reduce_max(own_memory, own_wait)
        speed = (tokens - self._logged_tokens) / seconds
        flops = speed * self._flops / self._world.size
        self._start_interval(step, tokens, now)

        metrics: Metrics = {"loss": loss, "grad_norm": result.grad_norm.item()}
        for group, rate in enumerate(result.learning_rates):
            metrics[f"lr_group_{group}" if group else "lr"] = rate
        if result.loss_scale is not None:
            metrics["loss_scale"] = result.loss_scale.item()
        metrics |= {"tokens": tokens, "tokens_per_second": speed, "tflops": flops / 1e12}
        if self._peak:
            torchtitan_flops = speed * self._torchtitan_flops / self._world.size
            metrics |= {"mfu": flops / self._peak, "mfu_torchtitan": torchtitan_flops / self._peak}
        metrics |= {
            "peak_memory_gib": memory,
            "step_seconds": seconds / steps,
            "data_wait_seconds": wait,
        }
        for breakdown in result.details:
            metrics |= breakdown.metrics(self._world)
        return metrics

    def _start_interval(self, step: int, tokens: int, now: float) -> None:
        """Marks the point from which the next logged step's means are taken."""
        self._logged_step = step
        self._logged_tokens = tokens
        self._logged_at = now
        self._data_wait = 0.0


def _line(step: int, steps: int, metrics: Metrics) -> str:
    parts = [
        f"step {step}/{steps}",
        f"loss {metrics['loss']:.4f}",
        f"grad {metrics['grad_norm']:.3f}",
        f"lr {metrics['lr']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tok/s",
    ]
    if "reward_margin" in metrics:
        parts[2:2] = [f"{x} {metrics[f'reward_{x}']:.3f}" for x in ("margin", "accuracy")]
    if "mfu" in metrics:
        parts.append(f"MFU {metrics['mfu']:.1%}")
    parts.append(f"{metrics['peak_memory_gib']:.2f} GiB")
    if 1 < step < steps:
        seconds_left = round((steps - step) * metrics["step_seconds"])
        parts.append(f"ETA {timedelta(seconds=min(seconds_left, 10**13))}")
    if step > 1 and (ratio := metrics.get("slowest_rank_ratio", 1)) >= _SHOWN_RATIO:
        parts.append(
            f"slowest rank {metrics['slowest_rank']} on {metrics['slowest_node']}, {ratio:.1f}x"
        )
    return "  ".join(parts)


def _evaluation_lines(metrics: Metrics, starting: Metrics) -> list[str]:
    """Returns a line for each validation source and each task among the metrics."""
    lines: dict[str, str] = {}
    for key in (key for key in metrics if key.startswith("eval/")):
        source, _, name = key.rpartition("/")
        lines[source] = f"{lines.get(source, source)}  {name} {metrics[key]:.4f}"
        if name == "loss":
            lines[source] += change_since(starting.get(key), metrics[key])
    return list(lines.values())
