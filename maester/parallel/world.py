"""The job's processes: joining them, and letting them agree on results and on errors."""

import operator
import os
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from maester.background import in_background
from maester.config.settings import DeviceType
from maester.errors import SharedError, UserError, first_line
from maester.hardware.device import backend_of, device_identity, has_host_memory_only, select_device
from maester.launcher import SUBMITTED, Launch, node_name
from maester.parallel.tree import Tree, connect
from maester.torch_compat import default_store, without_gloo_greetings

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    tree: Tree
    """For all that is not part of a step. It waits without limit, as a download may take long."""
    another_tree: Callable[[], Tree]

    def all_reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self.tree.broadcast(self.tree.reduce(value, combine))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.tree.broadcast(self.gather_on_rank0(value))

    def gather_on_rank0(self, value: T) -> list[T]:
        """The others get none."""
        values = self.tree.reduce({self.rank: value}, operator.or_)
        return [] if self.rank else [values[rank] for rank in range(self.size)]

    def scatter(self, values: Sequence[T]) -> T:
        """Rank 0 has one for each rank."""
        return self.tree.scatter(dict(enumerate(values)))

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over the ranks."""
        return self.all_reduce(np.array(values, float), np.maximum).tolist()

    def start_all_reduce_max(self, *values: float) -> Callable[[], list[float]]:
        """The same, without waiting. Call the result for the maxima, before any other method."""
        return in_background(self.all_reduce_max, *values).result

    def all_reduce_sum(self, values: list[list[float]]) -> list[list[float]]:
        """The sum of each value over the ranks."""
        return self.all_reduce(np.array(values, float), np.add).tolist()

    def require_a_device_each(self) -> None:
        """NCCL would abort, later and less clearly."""
        devices = self.gather_on_rank0(device_identity(self.device))
        owners: dict[str, int] = {}
        with self.agreeing():
            for rank, device in enumerate(devices):
                if device is not None and owners.setdefault(device, rank) != rank:
                    raise UserError(
                        f"Ranks {owners[device]} and {rank} would share a GPU. Start one rank "
                        "for each, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
                    )

    def for_another_thread(self) -> "World":
        """With its own sockets: two threads' messages on the same would get mixed up."""
        return replace(self, tree=self.another_tree())

    def barrier(self) -> None:
        self.all_reduce(True, operator.and_)

    def from_rank0(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. All get its result, or its `UserError`."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except UserError as error:
                outcome[1] = str(error)
        outcome = self.tree.broadcast(outcome)
        if outcome[1] is not None:
            raise SharedError(outcome[1])
        return outcome[0]

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """If any rank raises a `UserError` in the block, all raise it."""
        errors = []
        try:
            yield
        except UserError as error:
            errors.append((self.rank, str(error)))
        if first := self.all_reduce(errors, lambda a, b: sorted(a + b)[:1]):
            raise SharedError(first[0][1])


@contextmanager
def join(launch: Launch, timeout_seconds: int, wish: DeviceType = "auto") -> Iterator[World]:
    yield start_world(launch, timeout_seconds, wish)
    # Not after an exception: the other ranks may be in a collective, and this would wait for them.
    dist.destroy_process_group()


def start_world(launch: Launch, timeout_seconds: int, wish: DeviceType = "auto") -> World:
    """Start the process groups, or take those that the caller has. A single process has them too,
    so that it needs no other code."""
    try:
        device = select_device(launch.local_rank, wish)
    except RuntimeError as error:
        raise UserError(f"{node_name()} cannot start its GPU: {first_line(error)}") from None
    if os.environ.get(SUBMITTED) == "gpu" and has_host_memory_only(device):
        raise UserError(
            f"{node_name()} has no GPU that torch {torch.__version__} can use. Check that this "
            "build of torch suits the cluster's GPUs and their driver."
        )
    if launch.is_one_node:
        # Else gloo looks up the host's name, which often fails on a laptop or in a container.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with suppress(ValueError):  # Under srun, rank 0 holds the store, and so a socket to each rank.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    if not dist.is_initialized():
        with without_gloo_greetings():
            dist.init_process_group(
                backend_of(device),
                rank=launch.rank,
                world_size=launch.size,
                store=dist.HashStore() if launch.size == 1 else None,
                timeout=timedelta(seconds=timeout_seconds),
            )
    rank, size = dist.get_rank(), dist.get_world_size()
    master = "127.0.0.1" if launch.is_one_node else os.environ["MASTER_ADDR"]
    new_tree = partial(_new_tree, rank, size, master, timeout_seconds)
    return World(rank, size, device, new_tree(), new_tree)


def _new_tree(rank: int, size: int, master: str, timeout_seconds: int) -> Tree:
    # The store may outlive the ranks, so it and not the process counts their trees.
    restart, store = os.environ.get("TORCHELASTIC_RESTART_COUNT"), default_store()
    number = store.add(f"trees/{restart}/{rank}", 1)
    own = dist.PrefixStore(f"tree/{restart}/{number}", store)
    return connect(own, rank, size, master, timeout_seconds)
