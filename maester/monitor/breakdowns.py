"""What only a logged step measures: each source's loss, and each block's norms."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maester.data.dataset import Batch
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.hardware.device import read_scalars
from maester.kernels.loss import Tally
from maester.kernels.norm import sum_of_squares
from maester.monitor.sinks import Metrics
from maester.parallel.context import shard_batch
from maester.parallel.shards import local, piece_count


class SourceLosses:
    """Sums the losses of a step's tokens by the data source that each comes from."""

    def __init__(self, names: list[str], batch: Batch, counted: NDArray[np.bool_], mesh: Mesh):
        """A source's sum is divided by the number of its tokens that are `counted`."""
        assert batch.sources is not None
        self._names = names
        self._ranks_per_sample = mesh.dims.world // mesh.dims.dp
        """Each of these ranks counts all labels of their samples."""
        self._labels = np.bincount(batch.sources[counted], minlength=len(names))
        self._sources = shard_batch({"": np.array(batch.sources)}, mesh)[""]
        self._numbers = torch.arange(len(names), device=mesh.device)[:, None]
        self._sums = torch.zeros(len(names), device=mesh.device)

    def tally(self, rows: slice, factor: Tensor) -> Tally:
        """Returns the tally of the microbatch in `rows`, whose losses come scaled by `factor`."""

        def add(losses: Tensor, sources: Tensor) -> None:
            # Multiplying by a mask would let one source's NaN reach the others.
            self._sums += torch.where(sources == self._numbers, losses, 0).sum(1) / factor

        return Tally(self._sources[rows], add)

    def metrics(self, world: World) -> Metrics:
        sums, labels = world.all_reduce_sum([self._sums.tolist(), self._labels.tolist()])
        return {
            f"loss/{name}": total * self._ranks_per_sample / count
            for name, total, count in zip(self._names, sums, labels, strict=True)
            if count
        }


class LayerNorms:
    """Measures the norms of each block's gradients, weights and update, for trained parameters.

    Create it before the gradients are clipped. It holds a copy of the rank's weights until
    `after_update` is called.
    """

    def __init__(self, parameters: Mapping[str, Tensor], loss_scale: Tensor | None, mesh: Mesh):
        self._blocks: dict[str, list[Tensor]] = {}
        for name, parameter in parameters.items():
            if parameter.requires_grad and (block := re.match(r"layers\.\d+", name)):
                self._blocks.setdefault(block[0], []).append(parameter)
        self._loss_scale = loss_scale
        self._ranks = mesh.dims.ranks_per_stage
        self._squares: dict[str, Tensor] = {}
        self._add("grad_norm", lambda each: local(each.grad))
        own = (each for block in self._blocks.values() for each in block)
        self._before = {each: local(each).detach().clone() for each in own}

    def after_update(self) -> None:
        self._add("weight_norm", lambda each: local(each).detach())
        self._add("update_norm", lambda each: self._before.pop(each).sub_(local(each).detach()))

    def metrics(self, world: World) -> Metrics:
        values = read_scalars([*self._squares.values()])
        sums = world.all_reduce(
            dict(zip(self._squares, values, strict=True)),
            lambda a, b: {name: a.get(name, 0) + b.get(name, 0) for name in a | b},
        )
        scale = 1 if self._loss_scale is None else self._loss_scale.item()
        return {
            name: (total / self._ranks) ** 0.5 / (scale if name.startswith("grad") else 1)
            for name, total in sums.items()
        }

    def _add(self, kind: str, values_of: Callable[[Any], Tensor]) -> None:
        """Records the rank's sum of squares for each block.

        A shard is weighted by its tensor's number of shards. The mean over the ranks is then the
        whole tensor's sum, however many ranks hold copies.
        """
        for name, block in self._blocks.items():
            by_shard_count: dict[int, list[Tensor]] = {}
            for parameter in block:
                by_shard_count.setdefault(piece_count(parameter), []).append(values_of(parameter))
            squares = [sum_of_squares(values) * count for count, values in by_shard_count.items()]
            self._squares[f"{kind}/{name}"] = torch.stack(squares).sum()
