"""Timing the ranks, the checks for wrong numbers and replays, as a GPU runs them."""

import json
from unittest import mock

import pytest

from maester.training.guards import steps
from tests.support.marks import slow

SHORT = {"model.n_layers": 2, "train_batch_size": 1, "global_batch_size": 8, "compile": False}
REPLICAS = {"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 2}


def _hold_the_first_step():
    """The stand-in's host reads only zeros, which is the verdict on a good step."""
    answers = iter([[steps._HELD]])
    read = steps.read_scalars
    mock.patch.object(steps, "read_scalars", lambda x: next(answers, None) or read(x)).start()


@pytest.mark.parametrize(
    "settings",
    [
        REPLICAS | {"tensor_parallel_degree": 2},
        slow({"tensor_parallel_degree": 2, "compile": True}),
        slow({"pipeline_parallel_degree": 2}),
    ],
)
def test_a_gpu_is_timed_by_events_and_no_step_between_lines_waits(train, tmp_path, settings):
    outcome = train("llama3_8b", SHORT | settings, ranks=8)
    outcome.assert_clean(host_waits=0)
    (metrics,) = tmp_path.glob("jobs/*/metrics.jsonl")
    line = json.loads(metrics.read_text().splitlines()[-1])
    # Under the stand-in, a millisecond passes between any two events.
    spans = line["slowest_rank_compute_seconds"] / 0.001
    assert spans == pytest.approx(round(spans)) and spans > 20


def test_a_held_step_is_replayed(train):
    outcome = train("llama3_8b", SHORT | REPLICAS, ranks=4, setup=_hold_the_first_step)
    assert outcome.status == 0 and "Step 1 gave" in outcome.output, outcome.output
    assert len(outcome.steps) + 1 == 3 + 2
