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


@dataclass(frozen=True)
class StepResult:
    loss: Tensor
    """The mean over the global batch."""
    own_loss: Tensor
    """This rank's share of it."""
    grad_norm: Tensor
    learning_rates: list[float]
    loss_scale: Tensor | None
    details: Sequence[SourceLosses | LayerNorms] = ()


class Monitor:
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
        self._settings, self._world, self.console, self._sinks = settings, world, console, sinks
        self._last_step, self._scheduled = last_step, training.train_num_steps
        self._flops = flops_per_token(model, training.seq_len)
        self._torchtitan_flops = torchtitan_flops_per_token(model, training.seq_len)
        full_precision = training.mixed_precision_param == "float32"  # The peaks are for 16 bits.
        self._peak = None if full_precision else peak_flops(device_name(world.device))
        self._logged_step, self._logged_tokens, self._logged_at = step, tokens, time.perf_counter()
        self._data_wait = 0.0
        self.starting_scores: Metrics = {}
        """The validation of the starting weights, from which the console shows each change."""

    def is_due(self, step: int) -> bool:
        """Whether it is one to `log`."""
        return step % self._settings.log_freq == 0 or step in (1, self._scheduled)

    def count(self, step: int, data_wait: float) -> None:
        """Note a finished step."""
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
        """Of the step that was logged last."""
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
        """Speeds are means since the last logged step. Memory and waiting are the worst rank's."""
        loss, now = result.loss.item(), time.perf_counter()
        steps, seconds = step - self._logged_step, now - self._logged_at
        own = peak_memory_bytes(self._world.device) / 2**30, self._data_wait / steps
        if not self._settings.log_rank0_only:
            self.console.say(
                f"step {step}  rank {self._world.rank}  loss share {result.own_loss.item():.4f}  "
                f"{own[0]:.2f} GiB  data wait {own[1]:.3f} s"
            )
        memory, wait = self._world.all_reduce_max(*own)
        speed = (tokens - self._logged_tokens) / seconds
        flops = speed * self._flops / self._world.size
        torchtitan_flops = speed * self._torchtitan_flops / self._world.size
        self._logged_step, self._logged_tokens, self._logged_at = step, tokens, now
        self._data_wait = 0.0
        return {
            "loss": loss,
            "grad_norm": result.grad_norm.item(),
            "lr": result.learning_rates[0],
            **{f"lr_group_{n}": rate for n, rate in enumerate(result.learning_rates) if n},
            **({} if result.loss_scale is None else {"loss_scale": result.loss_scale.item()}),
            "tokens": tokens,
            "tokens_per_second": speed,
            "tflops": flops / 1e12,
            **({"mfu": flops / self._peak} if self._peak else {}),
            **({"mfu_torchtitan": torchtitan_flops / self._peak} if self._peak else {}),
            "peak_memory_gib": memory,
            "step_seconds": seconds / steps,
            "data_wait_seconds": wait,
            **{x: y for each in result.details for x, y in each.metrics(self._world).items()},
        }


def _line(step: int, steps: int, metrics: Metrics) -> str:
    left = timedelta(seconds=min(round((steps - step) * metrics["step_seconds"]), 10**13))
    parts = [
        f"step {step}/{steps}",
        f"loss {metrics['loss']:.4f}",
        f"grad {metrics['grad_norm']:.3f}",
        f"lr {metrics['lr']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tok/s",
        *([f"MFU {metrics['mfu']:.1%}"] if "mfu" in metrics else []),
        f"{metrics['peak_memory_gib']:.2f} GiB",
        *([f"ETA {left}"] if 1 < step < steps else []),
    ]
    return "  ".join(parts)


def _evaluation_lines(metrics: Metrics, starting: Metrics) -> list[str]:
    lines: dict[str, str] = {}
    for key in (key for key in metrics if key.startswith("eval/")):
        source, _, name = key.rpartition("/")
        lines[source] = f"{lines.get(source, source)}  {name} {metrics[key]:.4f}"
        if name == "loss":
            lines[source] += change_since(starting.get(key), metrics[key])
    return list(lines.values())
