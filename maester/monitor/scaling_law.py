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
    noise: Array
    """This is how far a new run lies from each fit, as the ladder's own runs did."""

    @classmethod
    def fit(cls, flops: Sequence[float], losses: Sequence[float]) -> "ScalingLaw":
        """Fits runs of at least `FEWEST_SIZES` different sizes, by least squares.

        The interval is a parametric bootstrap: the best fit with new noise is fitted again and
        again. A few runs say little about the size of that noise, so each draw has its own.
        """
        unit = min(flops)
        compute, measured = np.array(flops) / unit, np.array(losses)
        floor, scale, exponent = _least_squares(compute, measured[None])
        fitted = floor + scale * compute**-exponent
        chance = np.random.default_rng(0)
        squares = np.square(measured - fitted).sum()
        deviations = np.sqrt(squares / chance.chisquare(len(measured) - 3, _DRAWS))
        noise = deviations[:, None] * chance.standard_normal((_DRAWS, len(measured) + 1))
        ladders = np.vstack([measured, fitted + noise[:, 1:]])
        return cls(*_least_squares(compute, ladders), unit, noise[:, 0])

    def predict(self, flops: float) -> Prediction:
        """Returns a run's expected loss, and the range that it has with the `CONFIDENCE`."""
        losses = self.floors + self.scales * (flops / self.unit) ** -self.exponents
        tail = (1 - CONFIDENCE) / 2
        low, high = np.quantile(losses[1:] + self.noise, [tail, 1 - tail])
        best = float(losses[0])
        return Prediction(best, max(0.0, min(best, float(low))), max(best, float(high)))

    def __str__(self) -> str:
        floor, scale, exponent = self.floors[0], self.scales[0], self.exponents[0]
        return f"{floor:.3f} + {scale:.3f} x (FLOPs / {self.unit:.3g})^-{exponent:.3f}"


def _least_squares(compute: Array, ladders: Array) -> tuple[Array, Array, Array]:
    """Returns the floor, the scale and the exponent for each row of `ladders`, (rows, runs).

    Given the exponent the law is a straight line, so it tries them all. The floor is at least 0.
    """
    x = compute ** -_EXPONENTS[:, None]
    centred = x - x.mean(1, keepdims=True)
    scales = ladders @ centred.T / np.square(centred).sum(1)
    floors = ladders.mean(1, keepdims=True) - scales * x.mean(1)
    products, x_squares = ladders @ x.T, np.square(x).sum(1)
    scales = np.where(floors < 0, products / x_squares, scales)
    floors = floors.clip(min=0)
    # At its best line a fit's squared error is the sum of the squared losses, less this.
    explained = floors * ladders.sum(1, keepdims=True) + scales * products
    best = (np.arange(len(ladders)), explained.argmax(1))
    return floors[best], scales[best], _EXPONENTS[best[1]]
