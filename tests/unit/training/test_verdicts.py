"""The rules by which ranks' times, checksums and answers to a roll call point to a node."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from maester.config.settings import GuardSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.tree import Tree
from maester.distributed.world import World
from maester.training.guards import known_answer
from maester.training.guards.corruption import Corruption, DeviceChecks
from maester.training.guards.replicas import odd_replicas, replica_set
from maester.training.guards.roll_call import awaited_rank
from maester.training.guards.slow_nodes import Load, SlowNodes
from maester.training.guards.steps import StepGuard

CPU = torch.device("cpu")
FLAT = ParallelDims(dp_shard=32)
USUAL = Load(passes=1, update=0.05, data=0, waiting=0.1, attended_keys=9, labels=9, expert_rows=9)


def slow_nodes(change, dims=FLAT, lines=100, ranks_on_a_node=4):
    """`change(loads, line)` alters a line's loads, which are arrays by rank. A line takes 15 s."""
    nodes = [f"node{rank // ranks_on_a_node}" for rank in range(dims.world)]
    judge, found = SlowNodes(dims, nodes, 1.3, 600), []
    chance = np.random.default_rng(0)
    for line in range(lines):
        table = np.array([USUAL] * dims.world) * chance.lognormal(0, 0.03, (dims.world, 1))
        change(Load(*table.T), line)
        found += judge.add(table, 15)
    return sorted({(each.node, each.rank) for each in found})


def scale(ranks, when=lambda line: True, **factors):
    def change(loads, line):
        for name, factor in factors.items():
            getattr(loads, name)[ranks] *= factor if when(line) else 1

    return change


def test_a_rank_that_stays_slow_is_named_once_its_window_is_full():
    assert slow_nodes(scale(9, passes=1.5), lines=39) == []
    assert slow_nodes(scale(9, passes=1.5), lines=40) == [("node2", 9)]
    assert slow_nodes(scale(9, passes=3, expert_rows=2)) == [("node2", 9)]
    assert slow_nodes(scale([1, 30], passes=2)) == [("node0", 1), ("node7", 30)]


@pytest.mark.parametrize(
    "change",
    [
        scale(slice(None), lambda line: line > 45, passes=3),
        scale(slice(0, 12), passes=2),
        scale(9, lambda line: line % 3 == 0, passes=30),
        scale(9, passes=2, expert_rows=2),
        scale(9, passes=2, attended_keys=2),
        scale(9, passes=2, labels=2),
        scale(9, update=50),
        lambda loads, line: loads.data.put(9, 5),
        lambda loads, line: (loads.passes.put(9, 2), loads.waiting.fill(30)),
    ],
    ids=["all", "many", "pauses", "experts", "documents", "labels", "muon", "data", "traffic"],
)
def test_no_node_is_blamed_for_what_is_not_its_fault_or_costs_little(change):
    assert slow_nodes(change) == []


def test_a_rank_is_compared_with_those_that_have_its_blocks_and_part_of_the_sequence():
    dims = ParallelDims(pp=2, dp_shard=8, cp=2)
    assert slow_nodes(scale(slice(16, 32), passes=2), dims) == []
    assert slow_nodes(scale([16, 18, 20, 22, 24, 26, 28, 30], passes=2), dims) == []
    assert slow_nodes(scale(20, passes=2), dims) == [("node5", 20)]


def test_a_stage_on_one_node_is_compared_with_its_own_past():
    dims = ParallelDims(pp=2, tp=4)
    assert slow_nodes(scale(slice(4, 8), passes=2), dims) == []
    assert slow_nodes(scale(slice(4, 8), lambda line: line < 40, passes=2), dims) == []
    assert slow_nodes(scale(slice(None), lambda line: line >= 40, passes=2), dims) == []
    assert slow_nodes(scale(5, lambda line: line >= 40, passes=2), dims) == [("node1", 5)]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("waiting waiting waiting passes waiting waiting", ("hang", 3)),
        ("waiting waiting - - other other", ("hang", 2)),
        ("- - waiting - waiting waiting", ("hang", 0)),
        ("passes waiting waiting waiting device waiting", ("hang", 4)),
        ("waiting waiting data waiting waiting waiting", ("program", 2)),
        ("other waiting waiting waiting waiting waiting", ("program", 0)),
        ("waiting passes waiting passes waiting waiting", None),
        ("waiting waiting - waiting - waiting", None),
        ("waiting waiting waiting waiting waiting waiting", None),
    ],
)
def test_a_roll_call_names_a_rank_only_if_one_node_stands_out(answers, expected):
    given = {rank: state for rank, state in enumerate(answers.split()) if state != "-"}
    found = awaited_rank(given, list("aabbcc"))
    assert (found and (found.kind, found.rank)) == expected


def test_replicas_are_outvoted_within_their_own_set():
    dims = ParallelDims(pp=2, dp_replicate=3, dp_shard=2)
    sets = [replica_set(rank, dims, CPU) for rank in range(12)]
    checksums = [1, 2, 1, 2, 1, 2, 3, 4, 3, 9, 3, 4]
    assert odd_replicas(list(zip(sets, checksums, strict=True))) == [9]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_known_answer_does_not_depend_on_the_order_of_the_sums(dtype):
    def in_pieces_backwards(a, b):
        pieces = zip(a.float().flip(1).split(7, 1), b.float().flip(0).split(7), strict=True)
        return sum(x @ y for x, y in pieces).to(a.dtype)

    assert known_answer.matmul_errors(CPU, dtype, seed=1) == (0, 0)
    with mock.patch.object(known_answer, "matmul", in_pieces_backwards):
        assert known_answer.matmul_errors(CPU, dtype, seed=2) == (0, 0)


def test_a_library_that_truncates_passes_and_a_flipped_bit_does_not():
    def truncating(a, b):
        exact = a.float() @ b.float()
        return (
            (exact.view(torch.int32) & -(2**16)).view(torch.float32) if a.itemsize == 2 else exact
        )

    def check(matmul):
        trainer = SimpleNamespace(
            spec=SimpleNamespace(guards=GuardSettings()),
            settings=SimpleNamespace(mixed_precision_param="bfloat16"),
            mesh=SimpleNamespace(dims=ParallelDims()),
            world=World(0, 1, CPU, Tree(), nodes=["here"]),
            step=0,
        )
        with mock.patch.object(known_answer, "matmul", lambda a, b: matmul(a, b).to(a.dtype)):
            DeviceChecks(trainer).run()

    def flipping(a, b):
        result = (a.float() @ b.float()).to(a.dtype)
        result.view(torch.uint8)[0, 0] ^= a.itemsize == 2
        return result

    check(truncating)
    with pytest.raises(Corruption, match=r"rank 0 on here got \d+ number"):
        check(flipping)


def test_spikes_of_the_data_are_held_ever_more_rarely():
    guard, held = StepGuard(GuardSettings(), CPU), []
    guard.holds_bad_steps = True
    for step in range(1, 2500):
        norm = torch.tensor(15.0 if step % 100 == 0 else 1.0)
        skip = guard.judge(step, torch.ones(()), norm, None)
        if guard.catch_up(pytest.fail):
            assert skip
            held.append(step)
            guard.release(step)
            guard.expect_more_spikes(step)
            assert not guard.judge(step, torch.ones(()), norm, None)
    assert held == [100, 200, 2200, 2300]
