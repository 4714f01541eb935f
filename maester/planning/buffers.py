"""What NCCL takes of a card, outside torch's allocator.

The sizes follow NCCL's defaults on nodes of H100s, by its sources and its users' logs. They were
not measured, and RCCL is taken to need the same.
"""

from collections.abc import Sequence

from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import group_count
from maester.parallel.communicators import Collective, Communicator

# In MiB.
_KERNELS, _TABLES = 640, 32
"""Once in a process, and once for each communicator."""
_RING, _TREE_WITHIN_A_NODE, _TREE_ACROSS_NODES = 320, 288, 640
_NVLS, _NETWORK_POOL = 32, 32
"""These two are for each of the communicator's ranks on the node."""
_PEER_WITHIN_A_NODE, _PEER_ACROSS_NODES = 384, 48
"""For each peer on the same node, which gets far more channels if the communicator stays there."""


def nccl_gib(
    layouts: Sequence[tuple[ParallelDims, list[Communicator]]], node_size: int, offloads: bool
) -> float:
    """Sums the buffers of those layouts' communicators, which live as long as the process."""
    merged: dict[object, Communicator] = {}
    for dims, communicators in layouts:
        for each in communicators:
            # A mesh takes the world's own group for all ranks, unless it needs another back end.
            is_the_worlds = each.name == "world" or (each.size == dims.world and not offloads)
            key = "world" if is_the_worlds else (dims, each.name)
            before = merged.get(key, each).collectives
            merged[key] = each._replace(collectives=(*before, *each.collectives))
    # Since torch 2.16 each of a mesh's groups gets a communicator, also one that is never used.
    groups = 1 + sum(map(group_count, {dims for dims, _ in layouts}))
    connections = sum(_connections_mib(each, node_size) for each in merged.values())
    return (_KERNELS + groups * _TABLES + connections) / 1024


def _connections_mib(communicator: Communicator, node_size: int) -> int:
    size, collectives = communicator.size, set[Collective](communicator.collectives)
    if size == 1:
        return 0
    on_the_node = min(size, -(-node_size // communicator.stride))
    spans_nodes = on_the_node < size
    total = 0
    if collectives - {"all-to-all", "send"}:
        total += _RING
    if "all-reduce" in collectives:
        total += _TREE_ACROSS_NODES if spans_nodes else _TREE_WITHIN_A_NODE
        total += _NVLS * on_the_node
    if collectives & {"all-to-all", "send"}:
        peers = on_the_node - 1 if "all-to-all" in collectives else min(2, on_the_node - 1)
        total += peers * (_PEER_ACROSS_NODES if spans_nodes else _PEER_WITHIN_A_NODE)
        total += _NETWORK_POOL * (on_the_node + 1) if spans_nodes else 0
    return total
