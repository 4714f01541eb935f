"""NorMuon: each row of an orthogonalized update is divided by its own running size."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from maester.distributed.activity import waiting
from maester.parallel.shards import compute_device, own_part, piece_count

ROW_MOMENTS = "row_moments"
"""A parameter's state has each row's running mean square under this key, whole on every rank."""


def scale_rows(
    matrices: list[Tensor],
    updates: list[Tensor],
    moments: list[Tensor],
    beta: float,
    skip: Tensor | None,
) -> list[Tensor]:
    """Advances the rows' `moments`, and returns the updates with each row divided by its root.

    `updates` are this rank's parts, of matrices that are on one mesh. Each whole update keeps its
    Frobenius norm. If `skip` is 1, the moments stay as they are.
    """
    results = []
    for matrix, update, moment, squares in zip(
        matrices, updates, moments, _row_squares(matrices, updates), strict=True
    ):
        updated = moment.to(squares.device).lerp(squares / matrix.size(-1), 1 - beta)
        if skip is None:
            moment.copy_(updated)
        else:
            moment.copy_(updated.where(skip.to(updated.device) == 0, moment.to(updated)))
        factors = 1 / (updated.sqrt() + 1e-10)
        norm_before = squares.sum(-1, keepdim=True).sqrt()
        norm_after = (squares * factors**2).sum(-1, keepdim=True).sqrt()
        factors = factors * (norm_before / (norm_after + 1e-10))
        results.append(update * factors[own_part(matrix)[:-1]][..., None])
    return results


def _row_squares(matrices: list[Tensor], updates: list[Tensor]) -> list[Tensor]:
    """Returns each row's sum of squares in the unsharded updates.

    That takes one all-reduce for each dimension of the mesh.
    """
    mesh = matrices[0].device_mesh if isinstance(matrices[0], DTensor) else None
    sizes = [each.shape[:-1].numel() for each in matrices]
    flat = torch.zeros(sum(sizes), device=compute_device(matrices[0]))
    squares = [
        piece.view(matrix.shape[:-1])
        for piece, matrix in zip(flat.split(sizes), matrices, strict=True)
    ]
    for matrix, update, rows in zip(matrices, updates, squares, strict=True):
        copies = mesh.size() // piece_count(matrix) if mesh else 1
        rows[own_part(matrix)[:-1]] = update.float().square().sum(-1) / copies
    if mesh:
        # Replicas sum last, so that they get the same bits even if their other groups round apart.
        for group in reversed(mesh.get_all_groups()):
            with waiting():
                dist.all_reduce(flat, group=group)
    return squares
