"""Thousands of ranks on one machine: as threads with real sockets, or as one of them."""

import resource
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from maester.checkpoint.index import Index, shard_file
from maester.checkpoint.manifest import find_damage, write_manifest
from maester.checkpoint.tensors import Shard, StoredTensors, held_by, write_parts
from maester.distributed.tree import connect
from maester.distributed.world import World
from maester.job.folder import MANIFEST_FILE
from maester.models.layers.base import chunk

T = TypeVar("T")

_TENSORS, _SHAPES = 900, 8
"""About those of Llama 3 8B with its optimizers' state."""


def on_threads(size: int, work: Callable[[World], T]) -> list[T]:
    store, limits = dist.HashStore(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits[1:] * 2)

    def run(rank: int) -> T:
        tree = connect(store, rank, size, "127.0.0.1", b"secret", timedelta(minutes=10))
        result = work(World(rank, size, torch.device("cpu"), tree))
        tree.close()
        return result

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def sockets_of(world: World) -> int:
    """Counts a rank's sockets, once the loop's channel and the saver's have both been used."""
    worlds = [world, world.for_another_thread()]
    assert all(each.all_reduce_max(world.rank) == [world.size - 1] for each in worlds)
    return len(world.tree.links)


def _shards(rank: int, size: int) -> dict[str, Shard]:
    """Narrow, so that the index counts and not the values."""
    kinds = []
    for columns in range(1, _SHAPES + 1):
        rows = chunk(4096, size, rank)
        values = torch.ones(rows.stop - rows.start, columns)
        kinds.append(Shard(values, (rows, slice(0, columns)), (4096, columns), None))
    return {f"model.layers.{n}.feed_forward.weight": kinds[n % _SHAPES] for n in range(_TENSORS)}


def checkpoint_costs(size: int) -> dict[str, tuple[float, float]]:
    """Rank 0's seconds and peak MiB. What the others would send it is made beforehand."""
    shards = _shards(0, size)
    held = [held_by(rank, _shards(rank, size)) for rank in range(size)]
    others = {
        shard_file(rank): {"bytes": 2**40, "xxh128": f"{rank:032}"} for rank in range(1, size)
    }

    def save(folder: Path) -> None:
        index = Index.of({kind: np.concatenate([x[kind] for x in held]) for kind in held[0]})
        index.write(folder)
        (folder / MANIFEST_FILE).unlink(missing_ok=True)
        write_manifest(folder, others | write_parts(shards, index, folder, 0))

    def resume(folder: Path) -> None:
        assert not find_damage(folder, 0, size + 1)
        StoredTensors(folder).fill(shards)

    with tempfile.TemporaryDirectory() as name:
        return {each.__name__: _cost(each, Path(name)) for each in (save, resume)}


def _cost(work: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    began = time.perf_counter()
    work(folder)
    seconds = time.perf_counter() - began
    tracemalloc.start()
    work(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 2**20
