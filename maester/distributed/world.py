"""The job's processes: joining them, and letting them agree on results and on errors."""

import operator
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from maester.config.settings import DeviceType
from maester.distributed.handshake import Purpose, shake_hands
from maester.distributed.network import (
    LOOPBACK,
    choose_interfaces,
    launcher_has_the_store,
    open_store,
    own_address,
)
from maester.distributed.tree import Tree, connect
from maester.errors import NodeError, SharedError, UserError, first_line
from maester.hardware.device import backend_of, device_identity, has_host_memory_only, select_device
from maester.launcher import SUBMITTED, Launch, node_name
from maester.torch_compat import default_store, without_gloo_greetings

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Lets the ranks exchange Python values between their hosts. All call each method together."""

    rank: int
    size: int
    device: torch.device
    tree: Tree
    """This carries all messages outside a step. It has no timeout, as a download may take long."""
    is_one_node: bool = True
    nodes: Sequence[str] = ()
    """These are the names of the ranks' nodes, in the order of the ranks."""

    def all_reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self.tree.broadcast(self.tree.reduce(value, combine))

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        return self.tree.broadcast(self.gather_on_rank0(value))

    def gather_on_rank0(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        values = self.tree.reduce({self.rank: value}, operator.or_)
        return [] if self.rank else [values[rank] for rank in range(self.size)]

    def scatter(self, values: Sequence[T]) -> T:
        """Returns this rank's entry of the `values` that rank 0 passes."""
        return self.tree.scatter(dict(enumerate(values)))

    def all_reduce_max(self, *values: float) -> list[float]:
        """Returns the maximum of each value over the ranks."""
        return self.all_reduce(np.array(values, float), np.maximum).tolist()

    def all_reduce_sum(self, values: list[list[float]]) -> list[list[float]]:
        """Returns the sum of each value over the ranks."""
        return self.all_reduce(np.array(values, float), np.add).tolist()

    def require_a_device_each(self) -> None:
        """Refuses ranks that share a GPU, on which NCCL would abort later and less clearly."""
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
        """Returns the same world, with messages that cannot get mixed up with this one's."""
        return replace(self, tree=self.tree.on_another_channel())

    def barrier(self) -> None:
        self.all_reduce(True, operator.and_)

    def from_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only. All ranks return its result, or raise its `UserError`."""
        result: Any = None
        message = None
        if self.rank == 0:
            try:
                result = work()
            except UserError as error:
                message = str(error)
        result, message = self.tree.broadcast((result, message))
        if message is not None:
            raise SharedError(message)
        return result

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """If any ranks raise a `UserError` in the block, makes all raise that of the lowest."""
        errors = []
        try:
            yield
        except UserError as error:
            errors.append((self.rank, str(error)))
        errors = self.all_reduce(errors, lambda ours, theirs: sorted(ours + theirs)[:1])
        if errors:
            _, message = errors[0]
            raise SharedError(message)


@contextmanager
def join(
    launch: Launch, timeout_seconds: int, wish: DeviceType = "auto", purpose: Purpose | None = None
) -> Iterator[World]:
    """Yields the world of this launch, and closes its process groups if the block succeeds."""
    world = start_world(launch, timeout_seconds, wish, purpose)
    yield world
    # Not after an exception: the other ranks may be in a collective, and this would wait for them.
    world.tree.close()
    dist.destroy_process_group()


def start_world(
    launch: Launch, timeout_seconds: int, wish: DeviceType = "auto", purpose: Purpose | None = None
) -> World:
    """Starts the process groups, or takes those that the caller has. A single process has them
    too, so that it needs no other code."""
    if dist.is_initialized():
        launch = replace(launch, rank=dist.get_rank(), size=dist.get_world_size())
    device = _start_device(launch, wish)
    timeout = timedelta(seconds=timeout_seconds)
    with without_gloo_greetings():
        store, tree = meet_other_ranks(launch, purpose or Purpose(), timeout)
        if not dist.is_initialized():
            dist.init_process_group(
                backend_of(device),
                timeout=timeout,
                rank=launch.rank,
                world_size=launch.size,
                store=store,
            )
    world = World(launch.rank, launch.size, device, tree, launch.is_one_node)
    return replace(world, nodes=world.gather(node_name()))


def meet_other_ranks(
    launch: Launch, purpose: Purpose, timeout: timedelta
) -> tuple[dist.Store, Tree]:
    """Returns a store that has only this job's keys, and the tree of its hosts."""
    if launch.size == 1:
        choose_interfaces(LOOPBACK)
        return dist.HashStore(), Tree()
    with suppress(ValueError):  # Under srun, rank 0 holds the store, and so a socket to each rank.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if dist.is_initialized():  # The caller has chosen the ranks, and may have run other jobs.
        admission = shake_hands(default_store(), launch, purpose, is_reused=True, is_chosen=True)
    else:
        is_torchrun_store = launcher_has_the_store()
        is_chosen = is_torchrun_store and launch.is_one_node  # One torchrun has started all ranks.
        admission = shake_hands(
            open_store(launch, timeout),
            launch,
            purpose,
            is_reused=is_torchrun_store,
            is_chosen=is_chosen,
        )
    address = own_address(admission.master)
    choose_interfaces(address)
    tree = connect(admission.store, launch.rank, launch.size, address, admission.secret, timeout)
    return admission.store, tree


def _start_device(launch: Launch, wish: DeviceType) -> torch.device:
    try:
        device = select_device(launch.local_rank, wish)
    except RuntimeError as error:
        raise NodeError(f"{node_name()} cannot start its GPU: {first_line(error)}") from None
    if os.environ.get(SUBMITTED) == "gpu" and has_host_memory_only(device):
        raise NodeError(
            f"{node_name()} has no GPU that torch {torch.__version__} can use. Check that this "
            "build of torch suits the cluster's GPUs and their driver."
        )
    return device
