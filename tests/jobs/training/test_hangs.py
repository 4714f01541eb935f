"""A hang names the rank that the others were waiting for."""

from functools import partial

import pytest

from maester.job.evidence import read_evidence
from maester.training.guards import watchdog
from tests.support.jobs import layout, ranks_of
from tests.support.live import LiveJob
from tests.support.nodes import FAULTY, become_a_node

slow = partial(pytest.param, marks=pytest.mark.slow)


def _break(victim, fault, rank, pids):
    watchdog._LAST_WORDS_SECONDS = 1
    become_a_node(rank, {victim: {"fault": fault, "from_step": 3}})


@pytest.mark.parametrize(
    ("settings", "victim", "fault", "state"),
    [
        (layout(tensor=2), 1, "hang", "was in a forward or backward pass"),
        (layout(shard=3), 2, "freeze", "gave no answer"),
        (layout(shard=2), 1, "stuck_data", "was reading its data"),
        slow(layout(shard=3), 0, "freeze", "gave no answer"),
        slow(layout(shard=2, pipeline=2), 2, "hang", "was in a forward"),
        slow(layout(shard=2, expert=2) | {"family": "qwen3_moe"}, 0, "hang", "was in a forward"),
    ],
)
def test_the_awaited_rank_is_named(tiny, settings, victim, fault, state):
    config = tiny(global_batch_size=6, train_timeout_seconds=3, **FAULTY | settings)
    others = [rank for rank in range(ranks_of(config)) if rank != victim]
    with LiveJob(config, partial(_break, victim, fault)) as live:
        assert live.statuses(others) == [1] * len(others)
        assert f"waiting for rank {victim} on node{victim}, which {state}" in live.output()
    kind = "program" if fault == "stuck_data" else "hang"
    first = read_evidence(live.folder)[0]
    assert (first.kind, first.node, first.rank) == (kind, f"node{victim}", victim)
