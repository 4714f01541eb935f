"""Async tensor parallelism stays off unless each group's GPUs can map each other's memory."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from maester.hardware.device import has_symmetric_memory, peer_access_of
from maester.resolve import speed_settings as features
from maester.resolve.run import resolve
from maester.training.guards.kernel_check import checked_step
from tests.support.jobs import layout
from tests.support.ranks import run_ranks


def ask_the_driver(card, host="a", visible=(0, 1, 2, 3), islands=({0, 1, 2, 3},)):
    """Return the answer for a rank that sees some of a node's cards. Each island is linked."""

    def can_access(one, other):
        return any({visible[one], visible[other]} <= island for island in islands)

    driver = {
        "device_count": lambda: len(visible),
        "get_device_properties": lambda index: SimpleNamespace(uuid=f"{host}{visible[index]}"),
        "can_device_access_peer": can_access,
    }
    with (
        mock.patch.multiple(torch.cuda, **driver),
        mock.patch.object(torch.version, "hip", None),
        mock.patch("socket.gethostname", return_value=host),
    ):
        return peer_access_of(torch.device("cuda", visible.index(card)))


PAIRS = {"islands": ({0, 1}, {2, 3})}


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([(card, {}) for card in range(4)], True),
        ([(2, PAIRS), (3, PAIRS)], True),
        ([(card, PAIRS) for card in range(4)], False),
        ([(0, {"islands": ()}), (1, {"islands": ()})], False),
        ([(3, {}), (0, {"host": "b"})], False),
        ([(0, {"visible": (0,)}), (1, {"visible": (1,)})], False),
        ([(0, {"visible": (0, 1)}), (1, {"visible": (1, 0)})], False),
    ],
    ids=["switch", "bridge", "two-bridges", "no-peers", "two-nodes", "one-a-task", "same-index"],
)
def test_which_groups_have_it(ranks, expected):
    assert has_symmetric_memory([ask_the_driver(x, **node) for x, node in ranks]) is expected


def test_other_devices_do_not_have_it():
    with mock.patch.object(torch.version, "hip", "7.0"):
        for device in (torch.device("cpu"), torch.device("cuda", 0)):
            assert not has_symmetric_memory([peer_access_of(device)] * 2)


def _decide(world, config):
    """Decide on nodes of two GPUs, and then on nodes of three, which the second group straddles."""
    with mock.patch.object(features, "is_nvidia_gpu", return_value=True):
        spec, outcomes = resolve(config, world.size, world.device), []
    for per_node in (2, 3):
        node, card = divmod(world.rank, per_node)
        answer, said = ask_the_driver(card, host=f"node{node}"), []
        with mock.patch.object(features, "peer_access_of", return_value=answer):
            step = checked_step(spec, world, said.append)
        outcomes.append((step.enable_async_tensor_parallel, said))
    return outcomes


def test_one_group_without_it_turns_it_off_on_every_rank(tiny, on_the_cpu):
    settings = {"compile": True, "enable_async_tensor_parallel": True, "kernel_check": False}
    for within, (is_on, (warning,)) in run_ranks(
        4, _decide, tiny(**layout(shard=2, tensor=2), **settings)
    ):
        assert within == (True, [])
        assert not is_on
        assert "enable_async_tensor_parallel stays off: the GPUs of ranks 2 to 3" in warning
