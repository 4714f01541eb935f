"""Context parallelism: a rank has some of each sequence's queries, and fetches the keys they see.

A sequence is cut into two pieces for each rank. Rank r takes the rth from the front and the rth
from maester.models.decoder import MakeMask
from maester.models.decoder import MakeMask
from the back, so that all have the same share of a causal mask.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from maester.config.settings import INPUT_FEATURES
from maester.distributed.collectives import all_gather, all_to_all
from maester.distributed.mesh import Mesh
from maester.hardware.device import to_device
from maester.kernels.attention import Inferring
from maester.models.decoder import Decoder, MakeMask
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import modules_of


def shard_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's share of (batch, length, ...)."""
    if mesh.size() == 1:
        return x
    pieces, rank = x.chunk(2 * mesh.size(), dim=1), mesh.get_local_rank()
    return torch.cat([pieces[rank], pieces[-1 - rank]], dim=1)


def whole_sequences(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Puts the ranks' shares of (batch, length, ...) together again, on each of them."""
    if mesh.size() == 1:
        return x
    # This is (ranks, batch, front or back, piece, ...).
    pieces = all_gather(x.unflatten(1, (2, -1))[None], 0, mesh.get_group().group_name)
    return torch.cat([*pieces[:, :, 0], *pieces[:, :, 1].flip(0)], dim=1)


def shard_batch(arrays: Mapping[str, NDArray[Any]], mesh: Mesh) -> dict[str, Tensor]:
    """This rank's share of each, on its device. Any token may refer to any input features."""

    def own(name: str, x: Tensor) -> Tensor:
        return x if name == INPUT_FEATURES else shard_sequence(x, mesh.context)

    return {x: to_device(own(x, torch.from_numpy(y)), mesh.device) for x, y in arrays.items()}


def apply_context_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    """Make the model take `shard_sequence` of its inputs."""
    rank, ranks, group = mesh.get_local_rank(), mesh.size(), mesh.get_group().group_name

    def make_own_mask(
        make_mask: MakeMask, positions: Tensor, window: int, dtype: torch.dtype, **_: Any
    ) -> Any:
        """It numbers only the keys that the rank gets. Those of any one window are consecutive."""
        piece = positions.size(1) // 2
        seen = _seen_tokens(rank, ranks, piece, window)
        starts = sum(seen[:rank]), sum(seen) - piece
        ends = [torch.arange(start, start + piece, device=positions.device) for start in starts]
        if not _has_window(window, ranks, piece):
            seen = [piece] * 2 * ranks
        return make_mask(positions, window, dtype, places=torch.cat(ends), keys=sum(seen))

    model.use_masks(lambda make_mask: partial(make_own_mask, make_mask))
    for block in model.blocks:
        hook = partial(_fetch_keys, window=block.window, rank=rank, ranks=ranks, group=group)
        for module in modules_of(block, DotProduct):
            module.register_forward_pre_hook(hook)


def _has_window(window: int, ranks: int, piece: int) -> bool:
    return 0 < window < 2 * ranks * piece


def _seen_tokens(rank: int, ranks: int, piece: int, window: int) -> list[int]:
    """Of each piece up to the rank's last, how many of its last tokens the rank's queries see."""
    back = 2 * ranks - 1 - rank
    reach = max(1, window - 1) if window else back * piece
    gaps = [(rank if n <= rank else back) - n - 1 for n in range(back + 1)]
    return [max(0, min(piece, reach - gap * piece)) for gap in gaps]


@torch.compiler.assume_constant_result
def _halo_plan(rank: int, ranks: int, piece: int, window: int) -> tuple[Any, ...]:
    """The runs of its own tokens that a rank sends, the sizes of the all-to-all, and the runs that
    make up its keys. A run is a start and a stop in its own tokens, followed by those it got."""
    seen = [_seen_tokens(each, ranks, piece, window) + [0] * each for each in range(ranks)]
    pieces = [(each, 2 * ranks - 1 - each) for each in range(ranks)]
    others = [each for each in range(ranks) if each != rank]
    sent = [
        (stop - seen[other][n], stop)
        for other in others
        for n, stop in zip(pieces[rank], (piece, 2 * piece), strict=True)
    ]
    runs, end = {}, 0
    for n in (n for owner in [rank, *others] for n in pieces[owner]):
        runs[n] = end, (end := end + seen[rank][n])
    leaving = [sum(seen[x][n] for n in pieces[rank]) * (x != rank) for x in range(ranks)]
    arriving = [sum(seen[rank][n] for n in pieces[x]) * (x != rank) for x in range(ranks)]
    sent, kept = (
        [(a, b) for a, b in x if a < b] for x in (sent, map(runs.__getitem__, sorted(runs)))
    )
    return tuple(sent), tuple(arriving), tuple(leaving), tuple(kept)


def _fetch_keys(
    module: nn.Module, args: tuple[Any, ...], window: int, rank: int, ranks: int, group: str
) -> tuple[Any, ...]:
    q, k, v, mask = args
    if isinstance(mask, Inferring):  # Then each rank has whole sequences of its own.
        return args
    if not _has_window(window, ranks, k.size(1) // 2):
        return q, *_gather_keys(k, v, group), mask
    sent, arriving, leaving, runs = _halo_plan(rank, ranks, k.size(1) // 2, window)
    own = torch.stack([k, v]).movedim(2, 0)  # (tokens, keys or values, batch, heads, dim)
    outgoing = torch.cat([own[start:stop] for start, stop in sent])
    got, count = all_to_all(outgoing, list(arriving), list(leaving), group), len(own)
    parts = [own[a:b] if a < count else got[a - count : b - count] for a, b in runs]
    k, v = torch.cat([each.movedim(0, 2) for each in parts], dim=2)
    return q, k, v, mask


def _gather_keys(k: Tensor, v: Tensor, group: str) -> tuple[Tensor, ...]:
    # (ranks, keys or values, batch, front or back, piece, heads, dim), in one collective.
    pieces = all_gather(torch.stack([k, v]).unflatten(2, (2, -1))[None], 0, group)
    in_order = torch.cat([pieces[:, :, :, 0], pieces[:, :, :, 1].flip(0)])
    return in_order.movedim(0, 2).flatten(2, 3).unbind()
