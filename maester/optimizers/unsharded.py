"""Applying a function to unsharded matrices that are spread over a mesh, once for each.

Every matrix has an owner. Its parts travel there one mesh dimension at a time, in one collective
for all matrices of a bucket, and the results travel back the same way. A 3-D tensor is a stack of
matrices: ranks that hold different ones of those need nothing from each other.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from maester.distributed.activity import waiting
from maester.models.layers.base import chunk
from maester.parallel.shards import MeshSplit, cuts, own_part, piece_count

BUCKET_ELEMENTS = 2**28
"""A rank sends or owns at most this many elements in a bucket, unless one matrix is larger."""


@dataclass(frozen=True)
class Matrix:
    tensor: Tensor
    owner: tuple[int, ...]
    """The rank at this coordinate of the tensor's mesh applies the function."""


def plan_buckets(tensors: Sequence[Tensor]) -> list[list[Matrix]]:
    """Groups the tensors into buckets that share their collectives, and gives each an owner.

    The costliest matrices come first, and each goes to the rank with the least work in its bucket.
    """
    by_mesh: dict[tuple[object, frozenset[int]], list[Tensor]] = {}
    for tensor in sorted(tensors, key=_cost, reverse=True):
        mesh = getattr(tensor, "device_mesh", tensor.device)
        by_mesh.setdefault((mesh, _stack_mesh_dims(tensor)), []).append(tensor)
    buckets: list[list[Matrix]] = []
    for (mesh, stack_dims), alike in by_mesh.items():
        buckets += _fill_buckets(alike, getattr(mesh, "shape", ()), stack_dims)
    return buckets


class _Load(NamedTuple):
    """Says what a rank owns in a bucket so far. Loads are ordered by their work."""

    work: int
    rank: int
    elements: int


def _fill_buckets(
    tensors: list[Tensor], mesh_shape: Sequence[int], stack_dims: frozenset[int]
) -> list[list[Matrix]]:
    # Along a mesh dimension that splits a stack, each rank is the owner of its own matrices.
    owners_shape = [1 if dim in stack_dims else size for dim, size in enumerate(mesh_shape)]
    stack_pieces = math.prod(mesh_shape[dim] for dim in stack_dims)
    buckets: list[list[Matrix]] = []
    loads: list[_Load] = []  # This is a heap.
    sent = 0
    for tensor in tensors:
        to_send = tensor.numel() // piece_count(tensor)
        to_own = tensor.numel() // stack_pieces
        owned = loads[0].elements if loads else 0
        sends_too_much = sent + to_send > BUCKET_ELEMENTS
        owns_too_much = owned > 0 and owned + to_own > BUCKET_ELEMENTS
        if not buckets or sends_too_much or owns_too_much:
            buckets.append([])
            loads = [
                _Load(work=0, rank=rank, elements=0) for rank in range(math.prod(owners_shape))
            ]
            sent = 0
        work, rank, owned = loads[0]
        heapq.heapreplace(loads, _Load(work + _cost(tensor), rank, owned + to_own))
        sent += to_send
        owner = np.unravel_index(rank, owners_shape, order="F")
        buckets[-1].append(Matrix(tensor, tuple(map(int, owner))))
    return buckets


def _cost(tensor: Tensor) -> int:
    """Returns a number that is proportional to the FLOPs of orthogonalizing the tensor."""
    short, long = sorted(tensor.shape[-2:])
    return math.prod(tensor.shape[:-2]) * short * short * (2 * long + short)


def _stack_mesh_dims(tensor: Tensor) -> frozenset[int]:
    """Returns the mesh dimensions that split a stack between its matrices."""
    return frozenset(
        split.mesh_dim for split in cuts(tensor) if tensor.ndim == 3 and split.dim == 0
    )


def map_unsharded(
    function: Callable[[list[Tensor]], list[Tensor]],
    matrices: list[Matrix],
    parts: list[Tensor],
    mesh_dim: int = 0,
) -> list[Tensor]:
    """Returns this rank's parts of `function(whole matrices)`, given its `parts` of the matrices.

    The parts are already whole along the mesh dimensions before `mesh_dim`.
    """
    if not matrices or mesh_dim == len(matrices[0].owner):
        return function(parts)
    if mesh_dim in _stack_mesh_dims(matrices[0].tensor):
        return map_unsharded(function, matrices, parts, mesh_dim + 1)
    exchange = _Exchange(matrices, mesh_dim)
    if exchange.size == 1:
        return map_unsharded(function, matrices, parts, mesh_dim + 1)
    mine = [matrices[index] for index in exchange.owned_by[exchange.rank]]
    results = map_unsharded(function, mine, exchange.collect(parts), mesh_dim + 1)
    return exchange.hand_back(results, parts)


class _Exchange:
    """Moves matrices to their owners along one mesh dimension, and the results back."""

    def __init__(self, matrices: list[Matrix], mesh_dim: int):
        first = matrices[0].tensor
        assert isinstance(first, DTensor)
        self.group = first.device_mesh.get_group(mesh_dim)
        self.rank, self.size = self.group.rank(), self.group.size()
        self.owned_by: list[list[int]] = [[] for _ in range(self.size)]
        """This has the indices of the matrices that each rank owns."""
        self.dims: list[int | None] = []
        """This has the dimension of each matrix that the ranks split, or None if they copy it."""
        self.joined_shapes: list[list[int]] = []
        for index, matrix in enumerate(matrices):
            self.owned_by[matrix.owner[mesh_dim]].append(index)
            split, remaining = _split_along(matrix.tensor, mesh_dim)
            self.dims.append(split.dim)
            self.joined_shapes.append(
                [each.stop - each.start for each in own_part(matrix.tensor, remaining)]
            )
        # An owner has to collect only the matrices that are split, as it has a copy of the others.
        self.split = [[i for i in owned if self.dims[i] is not None] for owned in self.owned_by]

    def collect(self, parts: list[Tensor]) -> list[Tensor]:
        """Returns the matrices that this rank owns, joined along this mesh dimension."""
        mine = self.split[self.rank]
        joined = dict(enumerate(parts))
        if any(self.split):
            outgoing = [[parts[index] for index in indices] for indices in self.split]
            shapes = [[self._shape(index, rank) for index in mine] for rank in range(self.size)]
            pieces = self._all_to_all(outgoing, shapes, parts[0])
            for place, index in enumerate(mine):
                joined[index] = torch.cat([row[place] for row in pieces], self.dims[index] or 0)
        return [joined[index] for index in self.owned_by[self.rank]]

    def hand_back(self, results: list[Tensor], parts: list[Tensor]) -> list[Tensor]:
        """Returns this rank's part of every matrix's result, in the shapes of `parts`."""
        whole = dict(zip(self.owned_by[self.rank], results, strict=True))
        back: dict[int, Tensor] = {}
        if any(self.split):
            outgoing = [
                [whole[index][self._slices(index, rank)] for index in self.split[self.rank]]
                for rank in range(self.size)
            ]
            shapes = [[list(parts[index].shape) for index in indices] for indices in self.split]
            received = self._all_to_all(outgoing, shapes, parts[0])
            for indices, row in zip(self.split, received, strict=True):
                back |= dict(zip(indices, row, strict=True))
        if copied := [index for index, dim in enumerate(self.dims) if dim is None]:
            # A sum with zeros is a broadcast from many owners at once.
            shapes_of_copies = [list(parts[index].shape) for index in copied]
            flat = parts[0].new_zeros(sum(map(math.prod, shapes_of_copies)))
            back |= dict(zip(copied, _unflatten(flat, shapes_of_copies), strict=True))
            for index in whole.keys() & copied:
                back[index].copy_(whole[index])
            with waiting():
                dist.all_reduce(flat, group=self.group)
        return [back[index] for index in range(len(parts))]

    def _slices(self, index: int, rank: int) -> tuple[slice, ...]:
        """Returns where that rank's part lies in the joined matrix of that index."""
        return tuple(
            chunk(size, self.size, rank) if dim == self.dims[index] else slice(0, size)
            for dim, size in enumerate(self.joined_shapes[index])
        )

    def _shape(self, index: int, rank: int) -> list[int]:
        return [piece.stop - piece.start for piece in self._slices(index, rank)]

    def _all_to_all(
        self, outgoing: list[list[Tensor]], shapes: list[list[list[int]]], like: Tensor
    ) -> list[list[Tensor]]:
        """Sends `outgoing[r]` to rank r, and returns the tensors of `shapes[r]` that it sends."""
        sent = torch.cat([like.new_empty(0), *(each.flatten() for row in outgoing for each in row)])
        sent_sizes = [sum(tensor.numel() for tensor in row) for row in outgoing]
        sizes = [sum(map(math.prod, row)) for row in shapes]
        received = like.new_empty(sum(sizes))
        with waiting():
            dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.group)
        return [
            _unflatten(flat, row) for flat, row in zip(received.split(sizes), shapes, strict=True)
        ]


def _split_along(tensor: Tensor, mesh_dim: int) -> tuple[MeshSplit, list[MeshSplit]]:
    """Returns the split of this mesh dimension, and the splits that remain once it is undone."""
    remaining = [
        split
        for split in cuts(tensor)
        if split.mesh_dim >= mesh_dim or split.mesh_dim in _stack_mesh_dims(tensor)
    ]
    split = next(split for split in remaining if split.mesh_dim == mesh_dim)
    applied_later = remaining[remaining.index(split) + 1 :]
    if split.dim is not None and any(other.dim == split.dim for other in applied_later):
        raise ValueError("Muon cannot join a dimension that two plain shards have split.")
    return split, [other for other in remaining if other != split]


def _unflatten(flat: Tensor, shapes: list[list[int]]) -> list[Tensor]:
    pieces = flat.split([math.prod(shape) for shape in shapes]) if shapes else []
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
