"""Running each collective once on each of a job's groups, before the model takes the memory.

NCCL connects a communicator at its first use, and each algorithm and each peer at theirs. It takes
the buffers for that from the driver, so it fails once torch's cache has filled the card. A rank
also waits for the others then, which in a pipeline may be compiling.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from maester import torch_compat
from maester.distributed.activity import waiting
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.errors import SharedError
from maester.hardware.abilities import abilities_of
from maester.hardware.device import forget_peak_memory, has_host_memory_only
from maester.launcher import node_name
from maester.parallel.communicators import Collective, Communicator, GroupName

_ELEMENTS = (2**8, 2**14, 2**19, 2**24)
"""NCCL chooses among its algorithms by the size of a message."""


def connect(communicators: Sequence[Communicator], mesh: Mesh, world: World) -> None:
    """Runs each communicator's collectives once, and raises a `SharedError` if one is wrong.

    All ranks must call this together.
    """
    if not abilities_of(world.device).collectives:
        return
    world.barrier()
    with waiting():
        faults = [
            f"The {collective} of the {each.name} group"
            for each in communicators
            for collective in wrong_collectives(
                _group(mesh, each.name), each.collectives, world.device
            )
        ]
    forget_peak_memory(world.device)
    place = f"rank {world.rank} ({node_name()})"
    own = [(world.rank, f"{faults[0]} gives a wrong result on {place}")] if faults else []
    found = world.all_reduce(own, lambda ours, theirs: sorted(ours + theirs))
    if found:
        others = f", and {len(found) - 1} more rank(s) get a wrong one" if len(found) > 1 else ""
        raise SharedError(f"{found[0][1]}{others}. A device or the network is broken.")


def _group(mesh: Mesh, name: GroupName) -> dist.ProcessGroup:
    if name == "world":
        assert dist.group.WORLD
        return dist.group.WORLD
    owner, dimension = {
        "replicate": (mesh.weights, "replicate"),
        "shard": (mesh.weights, "shard"),
        "context": (mesh.context, "context"),
        "tensor": (mesh.tensor, "tensor"),
        "expert": (mesh.experts, "expert"),
        "expert replicate": (mesh.expert_weights, "replicate"),
        "expert shard": (mesh.expert_weights, "shard"),
        "expert tensor": (mesh.experts, "tensor"),
        "pipeline": (mesh.pipeline, "pipeline"),
        "stage": (mesh.stage, "stage"),
    }[name]
    assert owner is not None
    return owner.get_group(dimension)


def wrong_collectives(
    group: dist.ProcessGroup, collectives: Iterable[Collective], device: torch.device
) -> list[Collective]:
    """Runs each collective at several sizes, and returns those that were wrong on this rank."""
    has_algorithms = group.size() > 1 and not has_host_memory_only(device)
    sizes = _ELEMENTS if has_algorithms else _ELEMENTS[:1]
    wrong: list[Collective] = []
    for collective in collectives:
        lengths = (max(1, size // group.size()) for size in sizes)
        results = (_run(collective, group, length, device) for length in lengths)
        # any() would stop early, and leave the other ranks waiting in the later sizes.
        if sum(bool((found != expected).any()) for found, expected in results):
            wrong.append(collective)
    return wrong


def _run(
    collective: Collective, group: dist.ProcessGroup, length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Runs one collective, and returns this rank's result and the right one.

    Rank a has `senders[a]` times `pieces[b]` for rank b. These are small whole numbers, whose sums
    are exact.
    """
    rank, size, name = group.rank(), group.size(), group.group_name
    ranks = torch.arange(size, dtype=torch.int32, device=device)[:, None]
    senders = (ranks % 13 + 1).float()
    pieces = ((ranks + torch.arange(length, dtype=torch.int32, device=device)) % 7 + 1).float()
    own = senders[rank] * pieces
    if collective == "all-reduce":
        dist.all_reduce(own, group=group)
        return own, senders.sum() * pieces
    if collective == "broadcast":
        dist.broadcast(own, group=group, group_src=size - 1)
        return own, senders[-1] * pieces
    if collective == "all-gather":
        return torch_compat.all_gather(own[rank : rank + 1], 0, name), senders * pieces
    if collective == "reduce-scatter":
        return torch_compat.reduce_scatter(own, 0, name), senders.sum() * pieces[rank]
    found = torch.zeros_like(own)
    if collective == "all-to-all":
        dist.all_to_all_single(found, own, [1] * size, [1] * size, group=group)
        return found, senders * pieces[rank]
    neighbours = sorted({(rank - 1) % size, (rank + 1) % size})
    transfers = [
        dist.P2POp(transfer, rows[peer], group=group, group_peer=peer)
        for peer in neighbours
        for transfer, rows in ((dist.isend, own), (dist.irecv, found))
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    return found[neighbours], senders[neighbours] * pieces[rank]
