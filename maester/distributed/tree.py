"""The ranks' hosts, joined as a tree with rank 0 at its root.

One gloo group of all ranks would give each a socket for every other. Here each edge of the tree is
a group of two, so a rank has at most `FAN_OUT` + 1 sockets, and 4,096 ranks are three levels deep.
A rank that dies closes its sockets, and so ends any wait for it.
"""

import atexit
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from maester.distributed.links import Link
from maester.torch_compat import gloo_pair

T = TypeVar("T")

FAN_OUT = 16


@dataclass(frozen=True)
class Tree:
    """All ranks call the same methods in the same order, each from one thread at a time."""

    rank: int = 0
    links: dict[int, Link] = field(default_factory=dict)
    channel: int = 0
    free_channels: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Gives rank 0 all values combined. The others get a part of that."""
        for child in self._children:
            value = combine(value, self._receive(child))
        if self.rank:
            self.links[_parent_of(self.rank)].send(pickle.dumps(value), self.channel)
        return value

    def broadcast(self, value: T) -> T:
        """Gives all ranks the value of rank 0."""
        if not self.links:
            return value
        parent = self.links.get(_parent_of(self.rank))
        message = parent.receive(self.channel) if parent else pickle.dumps(value)
        for child in self._children:
            self.links[child].send(message, self.channel)
        return pickle.loads(message) if parent else value

    def scatter(self, values: dict[int, T]) -> T:
        """Gives each rank the value that rank 0 has for it."""
        if self.rank:
            values = self._receive(_parent_of(self.rank))
        branches: dict[int, dict[int, T]] = {child: {} for child in self._children}
        for rank in values.keys() - {self.rank}:
            child = rank
            while child not in branches:
                child = _parent_of(child)
            branches[child][rank] = values[rank]
        for child, branch in branches.items():
            self.links[child].send(pickle.dumps(branch), self.channel)
        return values[self.rank]

    def on_another_channel(self) -> "Tree":
        """Returns the same tree for another thread, whose messages stay apart from these."""
        return replace(self, channel=next(self.free_channels))

    def ended_neighbour(self) -> int | None:
        """Names a neighbouring rank that has ended. Any thread may ask."""
        return next((rank for rank, link in self.links.items() if link.has_ended), None)

    def is_waiting(self) -> bool:
        """Says whether some thread of this rank waits for a neighbour. Any thread may ask."""
        return any(link.is_awaited for link in self.links.values())

    def close(self) -> None:
        """Returns once the neighbours have closed it too, or have died."""
        for link in self.links.values():
            link.say_farewell()
        for link in self.links.values():
            link.await_end()
            link.abort()
            atexit.unregister(link.abort)

    @property
    def _children(self) -> list[int]:
        return [each for each in self.links if each > self.rank]

    def _receive(self, rank: int) -> Any:
        return pickle.loads(self.links[rank].receive(self.channel))


def connect(
    store: dist.Store, rank: int, size: int, address: str, secret: bytes, timeout: timedelta
) -> Tree:
    """Links this rank to its parent and children. It listens on `address` alone."""
    children = range(rank * FAN_OUT + 1, min(size, (rank + 1) * FAN_OUT + 1))
    device = dist.ProcessGroupGloo.create_device(hostname=address)
    links = {}
    for peer in [_parent_of(rank), *children] if rank else children:
        of_the_edge = dist.PrefixStore(f"tree/{max(rank, peer)}", store)
        try:
            group = gloo_pair(of_the_edge, rank < peer, device, timeout)
        except RuntimeError as error:
            raise RuntimeError(f"Rank {peer} has ended, or cannot be reached.") from error
        links[peer] = Link(group, rank, peer, secret)
        atexit.register(links[peer].abort)
    return Tree(rank, links)


def _parent_of(rank: int) -> int:
    return (rank - 1) // FAN_OUT
