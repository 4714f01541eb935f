"""Many ranks as threads, with real sockets."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from benchmarks.many_ranks import on_threads, sockets_of
from maester.distributed import tree
from maester.errors import SharedError, UserError
from tests.support.live import wait_until

SIZE = 300  # Three levels below rank 0.


def _talk(world):
    with pytest.raises(SharedError, match=r"^rank 17$"), world.agreeing():
        if world.rank in (17, 18, 299):
            raise UserError(f"rank {world.rank}")
    return (
        world.gather(-world.rank),
        world.scatter([] if world.rank else range(1, world.size + 1)),
        world.all_reduce_max(world.rank, -world.rank),
        world.all_reduce_sum([[1, world.rank]]),
        world.from_rank0(lambda: b"x" * 10**5 + bytes([world.rank]))[-1],
    )


def test_hundreds_of_ranks_agree():
    gathered, total = [-rank for rank in range(SIZE)], [[SIZE, sum(range(SIZE))]]
    expected = [(gathered, rank + 1, [SIZE - 1, 0], total, 0) for rank in range(SIZE)]
    assert on_threads(SIZE, _talk) == expected


def _open_sockets(world):
    sockets_of(world)
    count = world.from_rank0(lambda: len(psutil.Process().net_connections()))
    world.barrier()
    return count


def test_a_ranks_sockets_do_not_grow_with_the_ranks():
    assert max(on_threads(64, sockets_of)) == max(on_threads(SIZE, sockets_of)) == 17
    before = len(psutil.Process().net_connections())
    assert on_threads(SIZE, _open_sockets)[0] - before <= 3 * SIZE  # An edge's ends, and a port.


class Loud:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


@pytest.mark.parametrize("size", [0, 5000])
def test_a_message_without_the_secret_is_not_unpickled(size):
    store, place = dist.HashStore(), (2, "127.0.0.1")
    with ThreadPoolExecutor(1) as pool:
        stranger = pool.submit(tree.connect, store, 0, *place, b"a guess", timedelta(minutes=1))
        child = tree.connect(store, 1, *place, b"secret", timedelta(minutes=1))
        pool.submit(stranger.result().broadcast, [Loud(), bytes(size)])
        with pytest.raises(RuntimeError, match="not signed by this job"):
            child.broadcast(None)
        assert child.ended_neighbour() is None
        stranger.result().links[1].abort()
        wait_until(lambda: child.ended_neighbour() == 0)
