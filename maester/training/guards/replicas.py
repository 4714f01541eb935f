"""Compares the weights and optimizer state of ranks that should hold the very same bits."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
import xxhash
from torch import Tensor

from maester.distributed.dims import ParallelDims
from maester.hardware.device import device_name, read_scalars
from maester.optimizers.groups import Optimizers
from maester.parallel.shards import local

_REPEATABLE = {"Muon", "AdamW", "Adam", "SGD", "frozen"}
"""These give replicas equal bits. Another optimizer may sum over ranks in orders that differ."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def replica_set(rank: int, dims: ParallelDims, device: torch.device) -> Hashable:
    """Returns a key that is equal for ranks that have the same shards, and round alike.

    Tensor ranks' copies of a norm do not count, as their gradients are summed by different groups.
    """
    stage, within_stage = divmod(rank, dims.ranks_per_stage)
    place = within_stage % (dims.ranks_per_stage // dims.dp_replicate)
    host = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return stage, place, device_name(device), *host


def checksum(optimizers: Optimizers) -> int:
    """Returns a number that any one flipped bit in this rank's shards changes."""
    states, classes = optimizers.states(), optimizers.classes()
    sums: dict[torch.device, list[Tensor]] = defaultdict(list)
    for name, parameter in optimizers.parameters.items():
        if classes[name] in _REPEATABLE:
            for tensor in (parameter, *states.get(name, {}).values()):
                if isinstance(tensor, Tensor):
                    values = local(tensor).detach()
                    # A sum in the same width wraps around, where a wider one would need a copy.
                    bits = values.view(_INTEGERS[values.itemsize])
                    sums[values.device].append(bits.sum(dtype=bits.dtype))
    return xxhash.xxh3_64_intdigest(repr([read_scalars(each) for each in sums.values()]).encode())


def odd_replicas(checksums: Sequence[tuple[Hashable, int]]) -> list[int]:
    """Takes each rank's set and checksum, and returns the ranks that lack a majority in theirs."""
    sizes, votes = Counter(key for key, _ in checksums), Counter(checksums)
    return [rank for rank, each in enumerate(checksums) if 2 * votes[each] <= sizes[each[0]]]
