"""Fits loss = floor + scale x compute^-exponent, and says how far a prediction from it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

FEWEST_SIZES = 4
"""The law has three numbers, and one more size shows how well it fits."""
CONFIDENCE = 0.9
_EXPONENTS = np.geomspace(0.01, 1.5, 300)
_DRAWS = 2000


class Prediction(NamedTuple):
    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class ScalingLaw:
    """Holds the best fit at index 0 of each array, and then the fits to simulated ladders."""

    floors: Array
    scales: Array
    exponents: Array
    unit: float
    """The fits count compute in units of this many FLOPs, which is the smallest run's."""
    misfits: Array
    """This is the root mean square of each fit's residuals."""
    noise: Array
    """This is how far a new run lies from the best fit, beside each simulated ladder."""

    @classmethod
    def fit(cls, flops: Sequence[float], losses: Sequence[float]) -> "ScalingLaw":
        """Fits runs of at least `FEWEST_SIZES` different sizes, and then simulated ladders, which
        are the best fit with new noise."""
        unit = min(flops)
        compute, measured = np.array(flops) / unit, np.array(losses)
        floor, scale, exponent, misfit = _least_squares(compute, measured[None])
        noise = misfit * np.random.default_rng(0).standard_normal((_DRAWS, len(measured) + 1))
        ladders = np.vstack([measured, floor + scale * compute**-exponent + noise[:, 1:]])
        floors, scales, exponents, misfits = _least_squares(compute, ladders)
        return cls(floors, scales, exponents, unit, misfits, noise[:, 0])

    def predict(self, flops: float) -> Prediction:
        """Returns a run's expected loss, and the range that it has with the `CONFIDENCE`.

        The range is a bootstrap-t interval: each simulated ladder's error counts in units of its
        own misfit, as a few runs say little about the size of the noise.
        """
        losses = self.floors + self.scales * (flops / self.unit) ** -self.exponents
        best = float(losses[0])
        errors = (best + self.noise - losses[1:]) / self.misfits[1:]
        tail = (1 - CONFIDENCE) / 2
        low, high = best + self.misfits[0] * np.quantile(errors, [tail, 1 - tail])
        return Prediction(best, max(0.0, min(best, float(low))), max(best, float(high)))

    def __str__(self) -> str:
        floor, scale, exponent = self.floors[0], self.scales[0], self.exponents[0]
        return f"{floor:.3f} + {scale:.3f} x (FLOPs / {self.unit:.3g})^-{exponent:.3f}"


def _least_squares(compute: Array, ladders: Array) -> tuple[Array, Array, Array, Array]:
    """Returns the floor, scale, exponent and misfit for each row of `ladders`, (rows, runs).

    Given the exponent the law is a straight line, so it tries them all. The floor is at least 0.
    Each run weighs as much as its compute, because the smallest stray furthest from the law.
    """
    weights = compute / compute.sum()
    x = compute ** -_EXPONENTS[:, None]
    mean_x, mean_losses = x @ weights, (ladders @ weights)[:, None]
    centred = x - mean_x[:, None]
    scales = (ladders * weights) @ centred.T / (np.square(centred) @ weights)
    floors = mean_losses - scales * mean_x
    products = (ladders * weights) @ x.T
    scales = np.where(floors < 0, products / (np.square(x) @ weights), scales)
    floors = floors.clip(min=0)
    # At its best line a fit's mean squared error is the mean of the squared losses, less this.
    explained = floors * mean_losses + scales * products
    best = (np.arange(len(ladders)), explained.argmax(1))
    residuals = ladders - floors[best][:, None] - scales[best][:, None] * x[best[1]]
    misfits = np.sqrt(np.square(residuals).mean(1)).clip(min=1e-9)
    return floors[best], scales[best], _EXPONENTS[best[1]], misfits
