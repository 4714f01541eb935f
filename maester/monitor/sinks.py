"""Where metrics go: metrics.jsonl, TensorBoard, Weights & Biases, and plug-ins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from maester.config import Config
from maester.errors import Warn, first_line
from maester.job.folder import JobFolder
from maester.monitor.alarms import SpikeAlarm
from maester.monitor.metrics_file import MetricsFile, SamplesFile

Metrics = dict[str, Any]
"""The values are numbers, tables of numbers or names. Only metrics.jsonl gets more than numbers."""


class Sample(NamedTuple):
    prompt: str
    text: str


class Sink(Protocol):
    """Receives the metrics of each logged step.

    A step's task scores come in a second `write`. A sink that also has a method
    `write_samples(step, samples)` gets the generated samples.
    """

    def write(self, step: int, metrics: Metrics) -> None: ...
    def close(self, failed: bool) -> None: ...


SINKS: dict[str, Callable[[Config, int], Sink]] = {}
"""Plug-ins register sinks here. Each is made from the stored config and the steps done."""


def open_sinks(config: Config, steps_done: int, warn: Warn) -> list[Sink]:
    """Opens all of a job's sinks, and drops their records after `steps_done`, which will repeat."""
    job = JobFolder.of(config)

    def tensorboard() -> Sink:
        from maester.monitor.tensorboard import TensorBoard

        return TensorBoard(job.tensorboard, steps_done)

    def wandb() -> Sink:
        from maester.monitor.wandb import WandB

        return WandB(config, warn)

    makers: list[tuple[str, Callable[[], Sink]]] = [
        (name, partial(make, config, steps_done)) for name, make in SINKS.items()
    ]
    if config.notify_command:
        makers.append(("the alarm for spikes", partial(SpikeAlarm, config)))
    if config.enable_tensorboard:
        makers.append(("TensorBoard", tensorboard))
    if config.enable_wandb and config.wandb_choice("wandb_mode") != "disabled":
        makers.append(("W&B", wandb))
    return [
        MetricsFile(job.metrics, steps_done, warn),
        SamplesFile(job.samples, steps_done, warn),
        *(_Guarded(name, make, warn) for name, make in makers),
    ]


def _numbers(metrics: Metrics) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if not isinstance(value, list | str)}


class _Guarded:
    """Keeps a sink from ending the job. Its first failure is a warning, and ends only the sink."""

    def __init__(self, name: str, make: Callable[[], Sink], warn: Warn):
        self._name = name
        self._warn = warn
        self._sink: Sink | None = None
        with self._guarding():
            self._sink = make()

    def write(self, step: int, metrics: Metrics) -> None:
        if self._sink is not None:
            with self._guarding():
                self._sink.write(step, _numbers(metrics))

    def write_samples(self, step: int, samples: list[Sample]) -> None:
        if write := getattr(self._sink, "write_samples", None):
            with self._guarding():
                write(step, samples)

    def close(self, failed: bool) -> None:
        if self._sink is not None:
            with self._guarding():
                self._sink.close(failed)

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._sink = None
            self._warn(f"Training goes on without {self._name}, which failed: {first_line(error)}")
