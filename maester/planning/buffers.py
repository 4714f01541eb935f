"""What NCCL takes of a card, outside torch's allocator.

The sizes follow NCCL's defaults on nodes of H100s, by its sources and its users' logs. They were
not measured, and RCCL is taken to need the same.
"""

import math
from collections.abc import Sequence

from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import group_count
from maester.parallel.communicators import Collective, Communicator

# A process takes this once.
_KERNELS_MIB = 640
# Each communicator takes its tables, and the buffers of the algorithms that it uses.
_TABLES_MIB = 32
_RING_MIB = 320
_TREE_WITHIN_A_NODE_MIB = 288
_TREE_ACROSS_NODES_MIB = 640
# These are for each of the communicator's ranks on the node.
_NVLS_MIB = 32
_NETWORK_POOL_MIB = 32
# These are for each peer on the node. It gets far more channels if the communicator stays there.
_PEER_WITHIN_A_NODE_MIB = 384
_PEER_ACROSS_NODES_MIB = 48

_POINT_TO_POINT: set[Collective] = {"all-to-all", "send"}


def nccl_gib(
    layouts: Sequence[tuple[ParallelDims, list[Communicator]]], node_size: int, offloads: bool
) -> float:
    """Sums the buffers of those layouts' communicators, which live as long as the process."""
    merged: dict[object, Communicator] = {}
    for dims, communicators in layouts:
        for each in communicators:
            # A mesh takes the world's own group for all ranks, unless it needs another back end.
            is_world_group = each.name == "world" or (each.size == dims.world and not offloads)
            key = "world" if is_world_group else (dims, each.name)
            earlier_uses = merged.get(key, each).collectives
            merged[key] = each._replace(collectives=(*earlier_uses, *each.collectives))
    # Since torch 2.16 each of a mesh's groups gets a communicator, also one that is never used.
    groups = 1 + sum(map(group_count, {dims for dims, _ in layouts}))
    connections_mib = sum(_connections_mib(each, node_size) for each in merged.values())
    return (_KERNELS_MIB + groups * _TABLES_MIB + connections_mib) / 1024


def _connections_mib(communicator: Communicator, node_size: int) -> int:
    if communicator.size == 1:
        return 0
    collectives = set(communicator.collectives)
    ranks_on_node = min(communicator.size, math.ceil(node_size / communicator.stride))
    spans_nodes = ranks_on_node < communicator.size
    total = 0
    if collectives - _POINT_TO_POINT:
        total += _RING_MIB
    if "all-reduce" in collectives:
        total += _TREE_ACROSS_NODES_MIB if spans_nodes else _TREE_WITHIN_A_NODE_MIB
        total += _NVLS_MIB * ranks_on_node
    if collectives & _POINT_TO_POINT:
        peers = ranks_on_node - 1
        if "all-to-all" not in collectives:  # A rank only sends to its two neighbours.
            peers = min(2, peers)
        if spans_nodes:
            total += peers * _PEER_ACROSS_NODES_MIB + _NETWORK_POOL_MIB * (ranks_on_node + 1)
        else:
            total += peers * _PEER_WITHIN_A_NODE_MIB
    return total
