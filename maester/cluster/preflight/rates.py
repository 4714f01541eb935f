"""How fast a rank's device, disk and network are. A wrong result raises a `RuntimeError`."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from maester.distributed.world import World
from maester.hardware.device import has_bfloat16, has_host_memory_only, wait_for_device
from maester.parallel.communicators import Collective
from maester.torch_compat import without_gloo_greetings
from maester.training.guards.collective_check import wrong_collectives

_SUBGROUP_RANKS = 16
"""This spans two usual nodes. An all-to-all of thousands of ranks would take long to connect."""


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the shortest time of a few runs."""
    times = []
    for _ in range(6):
        wait_for_device(device)
        began = time.perf_counter()
        work()
        wait_for_device(device)
        times.append(time.perf_counter() - began)
    return min(times)


def matmul_rate(device: torch.device) -> float:
    """Returns TFLOP/s."""
    size = 512 if has_host_memory_only(device) else 8192
    ones = torch.ones(size, size, device=device)
    ones = ones.bfloat16() if has_bfloat16(device) else ones
    if (ones @ ones != size).any():
        raise RuntimeError("the matmul is wrong")
    noise = torch.randn_like(ones)  # A GPU is quicker on constants than on real numbers.
    return 2 * size**3 / _seconds(lambda: noise @ noise, device) / 1e12


def write_rate(folder: Path) -> float:
    """Returns GB/s."""
    content = os.urandom(2**24)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".preflight-") as file:
        began = time.perf_counter()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        seconds = time.perf_counter() - began
        if Path(file.name).read_bytes() != content:
            raise RuntimeError("the file did not read back as it was written")
    return len(content) / seconds / 1e9


def _payload(device: torch.device) -> torch.Tensor:
    return torch.ones(2**20 if has_host_memory_only(device) else 2**26, device=device)


def all_reduce_rate(world: World) -> float:
    """Returns the bus bandwidth in GB/s, as nccl-tests count it."""
    assert dist.group.WORLD
    payload = _payload(world.device)
    seconds = _seconds(lambda: dist.all_reduce(payload), world.device)
    _require_right(dist.group.WORLD, "all-reduce", world.device)
    return payload.nbytes * 2 * (world.size - 1) / world.size / seconds / 1e9


def all_to_all_rate(world: World) -> float:
    """Returns the GB/s that a rank sends within a subgroup of neighbouring ranks."""
    size = min(_SUBGROUP_RANKS, max(2, world.size // 2))
    parts = np.array_split(np.arange(world.size), world.size // size)
    with without_gloo_greetings():
        group, _ = dist.new_subgroups_by_enumeration([each.tolist() for each in parts])
    payload = _payload(world.device)
    sent = payload[: len(payload) // group.size() * group.size()]
    received = torch.empty_like(sent)
    seconds = _seconds(lambda: dist.all_to_all_single(received, sent, group=group), world.device)
    _require_right(group, "all-to-all", world.device)
    return sent.nbytes * (group.size() - 1) / group.size() / seconds / 1e9


def _require_right(group: dist.ProcessGroup, collective: Collective, device: torch.device) -> None:
    if wrong_collectives(group, [collective], device):
        raise RuntimeError("its result is wrong")


def link_rate(world: World, nodes: list[str]) -> float:
    """Returns the GB/s to the better of the two neighbouring nodes, while all ranks send.

    All ranks see the same all-reduce, but only a slow node is slow to both of its neighbours.
    `nodes` names each rank's node. On a single node, each rank counts as a node of its own.
    """
    ranks_per_node = nodes.count(nodes[0]) if len(set(nodes)) > 1 else 1
    node_count = world.size // ranks_per_node
    node, local_rank = divmod(world.rank, ranks_per_node)
    turns = [
        [(n, n + 1) for n in range(0, node_count - 1, 2)],
        [(n, n + 1) for n in range(1, node_count - 1, 2)],
        [(node_count - 1, 0)],  # With an odd count, the last and the first fit in neither turn.
    ]
    sent, received = _payload(world.device), _payload(world.device)
    best = 0.0
    for pairs in turns:
        world.barrier()
        for first, second in pairs:
            if first != second and node in (first, second):
                neighbour = second if node == first else first
                peer = neighbour * ranks_per_node + local_rank
                seconds = _seconds(partial(_exchange, sent, received, peer), world.device)
                best = max(best, sent.nbytes / seconds / 1e9)
    return best


def _exchange(sent: torch.Tensor, received: torch.Tensor, peer: int) -> None:
    operations = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    for request in dist.batch_isend_irecv(operations):
        request.wait()
