"""Copying tokens to rows and summing those again, which are an MoE's dispatch and combine.

`places`, (tokens, most rows of a token), lists each token's rows, and has -1 where a token has
fewer. Every row belongs to exactly one token. Each of the two functions is the other's gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.hardware.compilers import has_triton


def copy_to_rows(tokens: Tensor, places: Tensor, rows: int, plain: bool = False) -> Tensor:
    """Returns that many rows, (rows, features), each a copy of its token."""
    if not plain and has_triton(tokens.device):
        return _fused_copy(tokens.contiguous(), places.contiguous(), rows)
    owners = places.new_empty(rows + 1)  # The place -1 is the last, which is then dropped.
    owners[places] = torch.arange(len(places), device=places.device)[:, None]
    return tokens.index_select(0, owners[:rows])


def sum_of_rows(rows: Tensor, places: Tensor, plain: bool = False) -> Tensor:
    """Returns the sum of each token's rows, (tokens, features), always added in the same order."""
    if not plain and has_triton(rows.device):
        return _fused_sum(rows.contiguous(), places.contiguous())
    is_used = places >= 0
    counts = is_used.sum(1)
    return F.embedding_bag(places[is_used], rows, counts.cumsum(0) - counts, mode="sum")


# These are custom operators so that a profile shows them with their shapes.


@torch.library.custom_op("maester::copy_to_rows", mutates_args=())
def _fused_copy(tokens: Tensor, places: Tensor, rows: int) -> Tensor:
    from maester.kernels.triton_kernels import rows as kernels

    return kernels.copy_to_rows(tokens, places, rows)


@torch.library.custom_op("maester::sum_of_rows", mutates_args=())
def _fused_sum(rows: Tensor, places: Tensor) -> Tensor:
    from maester.kernels.triton_kernels import rows as kernels

    return kernels.sum_of_rows(rows, places)
