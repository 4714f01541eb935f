"""Context parallelism: a rank has some of each sequence's queries, and fetches the keys they see.

A sequence is cut into two pieces for each rank. Rank r takes the rth from the front and the rth
from the back, so that all have the same share of a causal mask. A block with full attention
all-gathers the keys and values. One with a sliding window fetches only its halo, the tokens that
its windows reach, in an all-to-all. A recurrence needs all tokens in their order, so there the
ranks trade their pieces of all heads for whole sequences of some, and trade the results back.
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
from maester.kernels.attention import InferenceMask
from maester.models.decoder import Decoder, MakeMask
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import chunk, modules_of
from maester.models.layers.recurrence import Recurrence, Scan, Tensors


def shard_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Returns this rank's two pieces of (batch, length, ...), joined along the length."""
    if mesh.size() == 1:
        return x
    return _share_of(x, mesh.get_local_rank(), mesh.size())


def _share_of(x: Tensor, rank: int, ranks: int) -> Tensor:
    pieces = x.chunk(2 * ranks, dim=1)
    return torch.cat([pieces[rank], pieces[-1 - rank]], dim=1)


def whole_sequences(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Puts the ranks' shares of (batch, length, ...) together again, on each of them."""
    if mesh.size() == 1:
        return x
    return _in_order(all_gather(x[None], 0, mesh.get_group().group_name))


def _in_order(shares: Tensor) -> Tensor:
    """Joins the ranks' shares, (ranks, batch, their tokens, ...), into (batch, length, ...)."""
    pieces = shares.unflatten(2, (2, -1))  # This is (ranks, batch, front or back, piece, ...).
    return torch.cat([*pieces[:, :, 0], *pieces[:, :, 1].flip(0)], dim=1)


def shard_batch(arrays: Mapping[str, NDArray[Any]], mesh: Mesh) -> dict[str, Tensor]:
    """Returns this rank's share of each array, on its device.

    The input features stay whole, as any token may refer to any of them.
    """

    def own(name: str, x: Tensor) -> Tensor:
        return x if name == INPUT_FEATURES else shard_sequence(x, mesh.context)

    return {
        name: to_device(own(name, torch.from_numpy(array)), mesh.device)
        for name, array in arrays.items()
    }


def apply_context_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    """Makes the model work on `shard_sequence` of its inputs."""
    rank, ranks = mesh.get_local_rank(), mesh.size()
    group = mesh.get_group().group_name

    def make_own_mask(
        make_mask: MakeMask, positions: Tensor, window: int, dtype: torch.dtype, **_: Any
    ) -> Any:
        """Makes the mask of this rank's queries over the keys that it fetches.

        Only those keys are numbered. The keys in any one query's window are still consecutive.
        """
        piece = positions.size(1) // 2
        seen = _seen_tokens(rank, ranks, piece, window)
        starts = sum(seen[:rank]), sum(seen) - piece
        queries = [torch.arange(start, start + piece, device=positions.device) for start in starts]
        if not _has_window(window, ranks, piece):
            seen = [piece] * 2 * ranks
        return make_mask(positions, window, dtype, places=torch.cat(queries), keys=sum(seen))

    model.use_masks(lambda make_mask: partial(make_own_mask, make_mask))
    for block in model.blocks:
        hook = partial(_fetch_keys, window=block.window, rank=rank, ranks=ranks, group=group)
        for module in modules_of(block, DotProduct):
            module.register_forward_pre_hook(hook)
    model.use_whole_sequences(partial(whole_sequences, mesh=mesh))
    by_heads = partial(_scan_own_heads, rank=rank, ranks=ranks, group=group)
    for recurrence in modules_of(model, Recurrence):
        recurrence.use_whole_sequences(by_heads)


def _scan_own_heads(
    scan: Scan,
    inputs: Tensors,
    weights: Tensors,
    positions: Tensor,
    rank: int,
    ranks: int,
    group: str,
) -> Tensor:
    """Runs a `Recurrence` on the whole sequences of this rank's heads.

    The inputs and the result are (batch, this rank's tokens, all heads, ...).
    """

    def exchanged(parts: Tensors) -> Tensor:
        return all_to_all(torch.stack(list(parts)), [1] * ranks, [1] * ranks, group)

    whole = [_in_order(exchanged(each.chunk(ranks, 2))) for each in inputs]
    own_weights = [each[chunk(len(each), ranks, rank)] for each in weights]
    result = scan(whole, own_weights, positions)
    arrived = exchanged([_share_of(result, other, ranks) for other in range(ranks)])
    return arrived.movedim(0, 2).flatten(2, 3)


def _has_window(window: int, ranks: int, piece: int) -> bool:
    """Says whether there is a sliding window that is shorter than the whole sequence."""
    return 0 < window < 2 * ranks * piece


def _seen_tokens(rank: int, ranks: int, piece: int, window: int) -> list[int]:
    """Counts, for each piece up to the rank's back one, the last tokens that its queries see.

    `piece` is the length of a piece. The rank's own two pieces count in full.
    """
    front, back = rank, 2 * ranks - 1 - rank
    reach = max(1, window - 1) if window else back * piece
    seen = []
    for number in range(back + 1):
        next_own = front if number <= front else back
        pieces_between = next_own - number - 1
        seen.append(max(0, min(piece, reach - pieces_between * piece)))
    return seen


@torch.compiler.assume_constant_result
def _halo_plan(rank: int, ranks: int, piece: int, window: int) -> tuple[Any, ...]:
    """Plans the all-to-all in which a rank fetches the keys of its sliding windows.

    Returns the spans of its own tokens that it sends, how many tokens arrive from each rank and
    leave for each, and the spans that make up its keys in the order of the sequence. A span is a
    start and a stop in the rank's own tokens followed by those that have arrived.
    """
    # seen[r][n] counts the tokens of piece n that rank r needs.
    seen = [_seen_tokens(each, ranks, piece, window) + [0] * each for each in range(ranks)]
    pieces_of = [(each, 2 * ranks - 1 - each) for each in range(ranks)]
    others = [each for each in range(ranks) if each != rank]

    sent = []
    arriving, leaving = [0] * ranks, [0] * ranks
    for other in others:
        for number, stop in zip(pieces_of[rank], (piece, 2 * piece), strict=True):
            if count := seen[other][number]:
                sent.append((stop - count, stop))
                leaving[other] += count
        arriving[other] = sum(seen[rank][number] for number in pieces_of[other])

    spans, start = {}, 0
    for owner in [rank, *others]:
        for number in pieces_of[owner]:
            if count := seen[rank][number]:
                spans[number] = start, start + count
                start += count
    keys = [spans[number] for number in sorted(spans)]
    return tuple(sent), tuple(arriving), tuple(leaving), tuple(keys)


def _fetch_keys(
    module: nn.Module, args: tuple[Any, ...], window: int, rank: int, ranks: int, group: str
) -> tuple[Any, ...]:
    """Runs before a `DotProduct`, and gives it all keys and values that its queries see.

    q, k and v are (batch, this rank's tokens, heads, head_dim).
    """
    q, k, v, mask = args
    if isinstance(mask, InferenceMask):  # Then each rank has whole sequences of its own.
        return args
    if not _has_window(window, ranks, k.size(1) // 2):
        return q, *_gather_keys(k, v, group), mask
    sent, arriving, leaving, spans = _halo_plan(rank, ranks, k.size(1) // 2, window)
    own = torch.stack([k, v]).movedim(2, 0)  # (tokens, keys or values, batch, heads, dim)
    outgoing = torch.cat([own[start:stop] for start, stop in sent])
    halo = all_to_all(outgoing, list(arriving), list(leaving), group)
    count = len(own)
    parts = [
        own[start:stop] if start < count else halo[start - count : stop - count]
        for start, stop in spans
    ]
    k, v = torch.cat([each.movedim(0, 2) for each in parts], dim=2)
    return q, k, v, mask


def _gather_keys(k: Tensor, v: Tensor, group: str) -> tuple[Tensor, ...]:
    """Returns the keys and values of the whole sequences, with one all-gather."""
    # This is (ranks, keys or values, batch, front or back, piece, heads, dim).
    pieces = all_gather(torch.stack([k, v]).unflatten(2, (2, -1))[None], 0, group)
    in_order = torch.cat([pieces[:, :, :, 0], pieces[:, :, :, 1].flip(0)])
    return in_order.movedim(0, 2).flatten(2, 3).unbind()
