"""The first weights of tokens that the starting weights lack, or have never trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from maester.models.initialization import initial_weights
from maester.models.layers.parameters import ParameterSpec

_ELEMENTS_AT_ONCE = 2**24
_TWIN_DISTANCE = 0.1
"""Two rows are twins within this share of a row's usual distance from the mean. SmolLM2-135M's
unused rows lie within 0.03 of each other, and a trained row's nearest is about 1 away."""

Part = tuple[slice, ...]


def grown_table(
    read: Callable[[Part], Tensor], old: int, seed: int, name: str, spec: ParameterSpec, part: Part
) -> Tensor:
    """Returns a part of an embedding table that has grown beyond its first `old` rows.

    Those rows are read. Each column of the new rows is normal, with the mean and standard deviation
    that it has in the old ones.
    """
    if len(part) == 1:  # An lm_head's bias is a table of one column.
        column = replace(spec, shape=(*spec.shape, 1))
        own = (*part, slice(0, 1))
        return grown_table(lambda x: read(x[:1])[:, None], old, seed, name, column, own)[:, 0]
    rows, columns = part
    kept = read((slice(min(rows.start, old), min(rows.stop, old)), columns)).float()
    if rows.stop <= old:
        return kept
    new = slice(max(rows.start, old), rows.stop), columns
    return torch.cat([kept, _drawn(_moments(read, old, spec.shape[1]), seed, name, spec, new)])


def with_twins_redrawn(
    read: Callable[[Part], Tensor],
    ids: Sequence[int],
    seed: int,
    name: str,
    spec: ParameterSpec,
    part: Part,
) -> Tensor:
    """Returns a part of a table, in which those `ids` that have a twin are drawn as new rows.

    The rows of tokens that pretraining never saw end up all but equal. A model cannot then prefer
    one of them, such as the end of a turn, and a fine-tune's small steps do not part them.
    """
    rows, columns = part
    vocab_size, width = spec.shape
    result = read(part)
    own_ids = [token for token in ids if rows.start <= token < rows.stop]
    if not own_ids:
        return result
    moments = _moments(read, vocab_size, width)
    result = result.float().clone()
    own_rows = torch.cat([read((slice(x, x + 1), slice(0, width))) for x in own_ids]).double()
    radius = _TWIN_DISTANCE * moments[1].norm()
    neighbours = sum(
        (torch.cdist(own_rows, piece) < radius).sum(1) for piece in _pieces(read, vocab_size, width)
    )
    for token, count in zip(own_ids, torch.as_tensor(neighbours).tolist(), strict=True):
        if count > 1:  # One is the row itself.
            row = slice(token, token + 1), columns
            result[token - rows.start] = _drawn(moments, seed, name, spec, row)
    return result


def _drawn(
    moments: tuple[Tensor, Tensor], seed: int, name: str, spec: ParameterSpec, part: Part
) -> Tensor:
    """Draws a part of a table whose columns have these means and standard deviations."""
    mean, std = (each[part[1]] for each in moments)
    return initial_weights(seed, name, replace(spec, mean=0, std=1, draw=None), part) * std + mean


def _pieces(read: Callable[[Part], Tensor], rows: int, width: int) -> Iterator[Tensor]:
    """Reads the table's first rows in float64, a bounded number at a time."""
    size = max(1, _ELEMENTS_AT_ONCE // width)
    for start in range(0, rows, size):
        yield read((slice(start, min(rows, start + size)), slice(0, width))).double()


def _moments(read: Callable[[Part], Tensor], rows: int, width: int) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation of each column over the first rows."""
    sums = torch.zeros(2, width, dtype=torch.float64)
    # NumPy, unlike torch, sums in the same order with any number of threads.
    for piece in map(Tensor.numpy, _pieces(read, rows, width)):
        sums += torch.stack([torch.from_numpy(each.sum(0)) for each in (piece, piece * piece)])
    mean, square = sums / rows
    return mean.float(), (square - mean * mean).clamp(min=0).sqrt().float()
