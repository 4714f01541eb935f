"""Decides which updates are skipped. The device decides at once, and the host learns of it
later."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maester.config.settings import GuardSettings
from maester.hardware.device import read_scalars

_FINE, _OVERFLOW, _SPIKE, _NOT_FINITE = range(4)
_REASONS = {
    _OVERFLOW: "float16 overflowed",
    _SPIKE: "the gradient spiked",
    _NOT_FINITE: "the loss or gradient was not finite",
}
_SPIKE_MEMORY = 20
"""The usual norm is a moving average over about this many steps, and counts once it has them."""


class StepGuard:
    """Skips steps that are not finite or whose gradient spikes, and counts them.

    All ranks have the same loss and gradient norm, so all decide alike without talking.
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

    def judge(self, step: int, loss: Tensor, norm: Tensor, loss_scale: Tensor | None) -> Tensor:
        """Returns a scalar on the device: 1.0 if the step is to be skipped, and else 0.0."""
        loss_is_finite = loss.isfinite().to(norm.device)
        finite = loss_is_finite & norm.isfinite()
        verdict = torch.where(finite, _FINE, _NOT_FINITE)
        if loss_scale is not None:  # As long as the scale can fall, it is the likely cause.
            overflow = loss_is_finite & ~finite & (loss_scale.to(norm.device) > 1)
            verdict = torch.where(overflow, _OVERFLOW, verdict)
        if factor := self._settings.skip_grad_spike_factor:
            usual, seen = self._usual.to(norm.device), self._seen.to(norm.device)
            spike = finite & (seen >= _SPIKE_MEMORY) & (norm > factor * usual)
            verdict = torch.where(spike, _SPIKE, verdict)
            # A spike counts as just the limit. So norms that stay high are soon accepted.
            counted = torch.where(spike, factor * usual, torch.where(finite, norm, usual))
            self._seen = (seen + finite).clamp(max=_SPIKE_MEMORY)
            self._usual = usual.lerp(counted, 1 / self._seen.clamp(min=1))
        self._unread[step] = verdict
        return (verdict != _FINE).float()

    def catch_up(self, warn: Callable[[str], None]) -> None:
        """Reads the verdicts so far, which waits for the device, and warns of skipped steps."""
        verdicts = read_scalars([*self._unread.values()])
        for step, verdict in zip(self._unread, verdicts, strict=True):
            self.streak = self.streak + 1 if verdict == _NOT_FINITE else 0
            if verdict != _FINE:
                self.skipped += 1
                warn(f"Step {step} changed no weight: {_REASONS[int(verdict)]}.")
            if self.streak >= self._settings.max_nonfinite_steps and not self.failed_steps:
                self.failed_steps = range(step - self.streak + 1, step + 1)
        self._unread.clear()

    def state(self) -> dict[str, Any]:
        assert not self._unread
        return {
            "skipped": self.skipped,
            "streak": 0 if self.failed_steps else self.streak,  # A restart is a new try.
            "usual_norm": self._usual.item(),
            "norms_seen": self._seen.item(),
        }
