"""Tells a job's owner of a spike in the loss while the job runs."""

import math
from typing import Any

from maester.config import Config
from maester.job.events import notify
from maester.job.folder import JobFolder
from maester.monitor.spikes import SpikeFinder


class SpikeAlarm:
    """This `Sink` sends an event at the first logged step of each spike that the report marks."""

    def __init__(self, config: Config):
        self._config = config
        self._finder = SpikeFinder([])

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        # The guard reports a step that is not finite, whether or not it is logged.
        if not math.isfinite(metrics.get("loss", math.nan)):
            return
        known = len(self._finder.spikes)
        self._finder.add({"step": step, **metrics})
        for spike in self._finder.spikes[known:]:
            source = f", most of all in {spike.source}" if spike.source else ""
            message = f"The loss has spiked to {metrics['loss']:.4f} at step {step}{source}."
            notify(JobFolder.of(self._config), self._config, "spike", message, step=step)

    def close(self, failed: bool) -> None:
        pass
