"""Muon: momentum, orthogonalized."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from maester.kernels.orthogonalize import batch_elements, orthogonalize, working_dtype
from maester.optimizers.row_scaling import ROW_MOMENTS, scale_rows
from maester.optimizers.unsharded import Matrix, map_unsharded, plan_buckets
from maester.optimizers.updates import converted, descend_
from maester.parallel.shards import compute_device, local
from maester.torch_compat import SkipsOnDevice, foreach_lerp

BATCH_ELEMENTS = 2**26
"""Matrices of one shape are orthogonalized together, up to this many elements."""

DEFAULT_LR = 0.02


class Muon(SkipsOnDevice, Optimizer):
    """Gives the update of `torch.optim.Muon` with its defaults, for plain and sharded matrices.

    Each matrix is orthogonalized unsharded and once, on one of the ranks that share it. The step
    uses Nesterov momentum, is scaled by the root of max(1, rows / columns), and decays the weights
    by `lr * wd`. All ranks must have gradients for the same parameters. A 3-D parameter is a stack
    of matrices, and each of those is orthogonalized by itself.

    With `adjust_lr_fn = "match_rms_adamw"` the scale is 0.2 times the root of max(rows, columns),
    which gives the update the size of AdamW's at the same rate.

    `cautious` decays only the weights that the update shrinks too. `normuon_beta` turns on
    NorMuon's scaling of rows, whose running mean squares keep that share in each step.
    """

    iteration_dtype: torch.dtype | None = None
    """The Newton-Schulz iteration computes in this type. If unset, it follows from the device."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = DEFAULT_LR,
        momentum: float = 0.95,
        ns_steps: int = 5,
        wd: float = 0.01,
        cautious: bool = False,
        normuon_beta: float | None = None,
        adjust_lr_fn: str | None = None,
    ):
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError('adjust_lr_fn must be "original" or "match_rms_adamw"')
        if not isinstance(cautious, bool) or not 0 <= (normuon_beta or 0) < 1:
            raise ValueError("cautious must be true or false, and normuon_beta from 0 to below 1")
        if lr < 0 or wd < 0 or not 0 <= momentum < 1:
            raise ValueError("lr and wd must be at least 0, and momentum from 0 to below 1")
        if not isinstance(ns_steps, int) or ns_steps < 1:
            raise ValueError("ns_steps must be a whole number above 0")
        options = {
            "lr": lr,
            "momentum": momentum,
            "ns_steps": ns_steps,
            "wd": wd,
            "cautious": cautious,
            "normuon_beta": normuon_beta,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for matrix in param_group["params"]:
            if matrix.ndim not in (2, 3):
                raise ValueError(
                    f"Muon takes only matrices and stacks of them, not {matrix.ndim}-D tensors. "
                    "Set min_dim = 2."
                )
            self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
            if param_group["normuon_beta"] is not None:
                self._row_moments(matrix)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            matrices = [each for each in group["params"] if each.grad is not None]
            for bucket in plan_buckets(matrices):
                self._update(bucket, group)
        return loss

    def _update(self, bucket: list[Matrix], group: dict[str, Any]) -> None:
        """Updates a bucket of matrices, which share their collectives."""
        matrices = [each.tensor for each in bucket]
        updates = map_unsharded(
            partial(_orthogonalize_all, steps=group["ns_steps"]),
            bucket,
            self._directions(matrices, group["momentum"]),
        )
        if (beta := group.get("normuon_beta")) is not None:
            moments = [self._row_moments(each) for each in matrices]
            updates = scale_rows(matrices, updates, moments, beta, self._skip)
        for batch in _batches(matrices):
            weights = [local(matrices[index]) for index in batch]
            steps = converted(
                [updates[index] for index in batch], weights[0].dtype, weights[0].device
            )
            scale = _scale(matrices[batch[0]], group.get("adjust_lr_fn"))
            decay = group["wd"] / scale  # The scale below is not to change the decay.
            if group.get("cautious"):
                steps = [
                    step.addcmul(weight, step * weight >= 0, value=decay)
                    for weight, step in zip(weights, steps, strict=True)
                ]
                decay = 0
            descend_(weights, steps, rate=group["lr"] * scale, decay=decay, skip=self._skip)

    def _directions(self, matrices: list[Tensor], momentum: float) -> list[Tensor]:
        """Advances the momentum, and returns this rank's parts of the Nesterov directions."""
        directions: dict[int, Tensor] = {}
        for batch in _batches(matrices):
            advanced = self._advance([matrices[index] for index in batch], momentum)
            directions |= dict(zip(batch, advanced, strict=True))
        return [directions[index] for index in range(len(matrices))]

    def _row_moments(self, matrix: Tensor) -> Tensor:
        state = self.state[matrix]
        if ROW_MOMENTS not in state:
            state[ROW_MOMENTS] = torch.zeros(matrix.shape[:-1], device=local(matrix).device)
        return state[ROW_MOMENTS]

    def _advance(self, matrices: list[Any], momentum: float) -> list[Tensor]:
        """Does the work of `_directions` for matrices of one shape and type, in few launches."""
        gradients = [local(each.grad) for each in matrices]
        averages = [local(self.state[each]["momentum_buffer"]) for each in matrices]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradients = [each / scale for each in gradients]
        descend_(averages, gradients, rate=1 - momentum, decay=1, skip=self._skip, towards=True)
        device = compute_device(matrices[0])
        dtype = self.iteration_dtype or working_dtype(device)
        return converted(foreach_lerp(gradients, averages, momentum), dtype, device)

    @property
    def _skip(self) -> Tensor | None:
        return getattr(self, "found_inf", None)


def _scale(matrix: Tensor, adjust_lr_fn: str | None) -> float:
    """Returns the factor on the orthogonalized update of a matrix of this whole shape."""
    rows, columns = matrix.shape[-2:]
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * max(rows, columns) ** 0.5
    return max(1, rows / columns) ** 0.5


def _batches(matrices: list[Tensor]) -> Iterator[list[int]]:
    """Yields the indices of matrices of one shape and type, as many as one launch can update."""
    by_kind = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_kind[matrix.shape, matrix.dtype].append(index)
    for indices in by_kind.values():
        part = local(matrices[indices[0]])
        size = max(1, batch_elements(part) // max(1, part.numel()))
        yield from _chunks(indices, size)


def _chunks(indices: list[int], size: int) -> Iterator[list[int]]:
    for start in range(0, len(indices), size):
        yield indices[start : start + size]


def _orthogonalize_all(matrices: list[Tensor], steps: int) -> list[Tensor]:
    """Orthogonalizes whole matrices or stacks, in batches of one shape."""
    by_shape = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_shape[matrix.shape].append(index)
    results: dict[int, Tensor] = {}
    for shape, indices in by_shape.items():
        size = max(1, BATCH_ELEMENTS // max(1, shape.numel()))
        for batch in _chunks(indices, size):
            stack = torch.stack([matrices[index] for index in batch])
            done = orthogonalize(stack.flatten(0, -3), steps).contiguous().view(stack.shape)
            results |= dict(zip(batch, done, strict=True))
    return [results[index] for index in range(len(matrices))]
