"""Initial weights, as a function of the seed, the parameter's name and the element's place.

So they cannot depend on the mesh or the device, and a rank draws little more than its own part.
"""

import numpy as np
import torch
from torch import Tensor

from maester.models.layers.parameters import ParameterSpec
from maester.seeds import derive_seed

_BAND_ELEMENTS = 2**16


def initial_weights(seed: int, name: str, spec: ParameterSpec, part: tuple[slice, ...]) -> Tensor:
    """Returns a part of a parameter's initial value, on the CPU.

    `part` has a slice with a start and a stop for each dimension.
    """
    if spec.draw:
        return spec.draw(seed)[part]
    if not spec.std:
        return torch.full([each.stop - each.start for each in part], spec.mean, device="cpu")
    drawn = _normal(seed, name, spec.shape[-1], part).mul_(spec.std)
    return drawn.add_(spec.mean) if spec.mean else drawn


def _normal(seed: int, name: str, width: int, part: tuple[slice, ...]) -> Tensor:
    """Draws a part of a standard normal tensor whose last dimension has this `width`.

    Each band of rows has a generator of its own, so only the bands that the part touches are drawn.
    """
    if len(part) == 1:
        return _normal(seed, name, width, (slice(0, 1), *part))[0]
    if len(part) == 3:
        names = (f"{number}.{name}" for number in range(part[0].start, part[0].stop))
        return torch.stack([_normal(seed, each, width, part[1:]) for each in names])
    rows, columns = part
    height = max(1, _BAND_ELEMENTS // width)
    bands = range(rows.start // height, -(-rows.stop // height))
    drawn = np.empty((len(bands), height, width), dtype=np.float32)
    for band, out in zip(bands, drawn, strict=True):
        generator = np.random.default_rng(derive_seed(seed, name, band))
        generator.standard_normal(dtype=np.float32, out=out)
    start = bands.start * height
    return torch.from_numpy(
        drawn.reshape(-1, width)[rows.start - start : rows.stop - start, columns]
    )
