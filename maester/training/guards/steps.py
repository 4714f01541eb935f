"""Decides which updates are skipped. The device decides at once, and the host learns of it
later."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maester.config.settings import GuardSettings
from maester.hardware.device import read_scalars

_FINE, _OVERFLOW, _SPIKE, _NOT_FINITE, _HELD = range(5)
_REASONS = {
    _OVERFLOW: "float16 overflowed",
    _SPIKE: "the gradient spiked",
    _NOT_FINITE: "the loss or gradient was not finite",
}
_SPIKE_MEMORY = 20
"""The usual norm is a moving average over about this many steps, and counts once it has them."""
_SPIKE_FACTOR = 5.0
"""A norm of this many times the usual one is a spike, unless `skip_grad_spike_factor` is set."""
_LEAST_SEEN_TO_HOLD = 3
_STEPS_OF_PATIENCE = 2000
"""For this long after a spike that was no device's fault, it takes a higher one to be held. So the
replays cost little in a job whose data often spikes."""


class StepGuard:
    """Skips steps that are not finite or whose gradient spikes, and counts them.

    All ranks have the same loss and gradient norm, so all decide alike without talking.

    With `holds_bad_steps`, such a step and all after it are *held*: they change nothing on the
    device, so that the host can run them again once it learns of it (`replays.py`).
    """

    def __init__(
        self, settings: GuardSettings, device: torch.device, saved: dict[str, Any] | None = None
    ):
        saved = saved or {"skipped": 0, "streak": 0, "usual_norm": 0.0, "norms_seen": 0.0}
        self._settings = settings
        self.skipped: int = saved["skipped"]
        self.streak: int = saved["streak"]
        """This many of the last steps in a row were not finite."""
        self._usual = torch.tensor(saved["usual_norm"], device=device)
        self._seen = torch.tensor(saved["norms_seen"], device=device)
        self._unread: dict[int, Tensor] = {}
        self.failed_steps: range | None = None
        """This is set to those steps once there are `max_nonfinite_steps` of them."""
        self._bad_steps: list[int] = []
        self.holds_bad_steps = False
        self.is_holding = torch.tensor(False, device=device)
        self._released_step = 0
        self._patience = 1.0
        self._patient_until = 0

    def judge(self, step: int, loss: Tensor, norm: Tensor, loss_scale: Tensor | None) -> Tensor:
        """Returns a scalar on the device: 1.0 if the step is to be skipped, and else 0.0."""
        loss_is_finite = loss.isfinite().to(norm.device)
        finite = loss_is_finite & norm.isfinite()
        verdict = torch.where(finite, _FINE, _NOT_FINITE)
        if loss_scale is not None:  # As long as the scale can fall, it is the likely cause.
            overflow = loss_is_finite & ~finite & (loss_scale.to(norm.device) > 1)
            verdict = torch.where(overflow, _OVERFLOW, verdict)
        usual, seen = self._usual.to(norm.device), self._seen.to(norm.device)
        factor = self._settings.skip_grad_spike_factor or _SPIKE_FACTOR
        spike = finite & (seen >= _SPIKE_MEMORY) & (norm > factor * usual)
        if self._settings.skip_grad_spike_factor:
            verdict = torch.where(spike, _SPIKE, verdict)

        self.is_holding = self.is_holding.to(norm.device)
        if self.holds_bad_steps and step != self._released_step:
            limit = min(factor, _SPIKE_FACTOR) * self._patience_at(step) * usual
            is_high = finite & (seen >= _LEAST_SEEN_TO_HOLD) & (norm > limit)
            self.is_holding = self.is_holding | is_high | (verdict == _NOT_FINITE)
            verdict = torch.where(self.is_holding, _HELD, verdict)

        # A spike counts as just the limit. So norms that stay high are soon accepted.
        counts = finite & ~self.is_holding
        counted = torch.where(counts, torch.where(spike, factor * usual, norm), usual)
        self._seen = (seen + counts).clamp(max=_SPIKE_MEMORY)
        self._usual = usual.lerp(counted, 1 / self._seen.clamp(min=1))
        self._unread[step] = verdict
        return (verdict != _FINE).float()

    def release(self, step: int) -> None:
        """Ends the holding. That step, which is to be run again, is then not held."""
        self.is_holding = torch.zeros_like(self.is_holding)
        self._released_step = step

    def expect_more_spikes(self, step: int) -> None:
        """Doubles the height of the spikes that are held, after one of the data in that step."""
        self._patience = 2 * self._patience_at(step)
        self._patient_until = step + _STEPS_OF_PATIENCE

    def _patience_at(self, step: int) -> float:
        return self._patience if step < self._patient_until else 1.0

    def catch_up(self, warn: Callable[[str], None]) -> int | None:
        """Reads the verdicts so far, which waits for the device, and warns of skipped steps.

        Returns the first step that is held, if any is.
        """
        unread, self._unread = self._unread, {}
        for step, verdict in zip(unread, read_scalars([*unread.values()]), strict=True):
            if verdict == _HELD:
                return step
            if verdict in (_SPIKE, _NOT_FINITE):
                self._bad_steps.append(step)
            self.streak = self.streak + 1 if verdict == _NOT_FINITE else 0
            if verdict != _FINE:
                self.skipped += 1
                warn(f"Step {step} changed no weight: {_REASONS[int(verdict)]}.")
            if self.streak >= self._settings.max_nonfinite_steps and not self.failed_steps:
                self.failed_steps = range(step - self.streak + 1, step + 1)
        return None

    def take_bad_steps(self) -> list[int]:
        """Returns the steps since the last call that were skipped, but for float16's overflows."""
        steps, self._bad_steps = self._bad_steps, []
        return steps

    def state(self) -> dict[str, Any]:
        assert not self._unread
        return {
            "skipped": self.skipped,
            "streak": 0 if self.failed_steps else self.streak,  # A restart is a new try.
            "usual_norm": self._usual.item(),
            "norms_seen": self._seen.item(),
        }
