"""A pipeline's stages compile at the same time."""

import time

import pytest
import torch

from maester.evaluation.validation import Validator
from maester.parallel.model import ParallelModel
from maester.parallel.pipeline.runner import PipelineRunner
from tests.support.jobs import layout, metrics_of, train_on
from tests.support.ranks import run_ranks

RANKS = 3


def _train_with_a_compiler_that_waits_for_all(world, config, folder):
    """A rank's first graph for training, and its first for validation, waits for the others'."""
    were_rehearsed, running = [], set()

    def backend(graph, inputs):
        kind = "validation" if "run" in running else "training"
        (folder / f"{kind}-{world.rank}").touch()
        deadline = time.monotonic() + 30
        while len(list(folder.glob(f"{kind}-*"))) < RANKS:
            assert time.monotonic() < deadline, f"Rank {world.rank} compiles alone for {kind}."
            time.sleep(0.01)
        were_rehearsed.append(bool(running & {"rehearse", "rehearse_once"}))
        return graph

    def watched(method):
        def call(*args):
            running.add(method.__name__)
            result = method(*args)
            running.remove(method.__name__)
            return result

        return call

    ParallelModel.rehearse = watched(ParallelModel.rehearse)
    PipelineRunner.rehearse_once = watched(PipelineRunner.rehearse_once)
    Validator.run = watched(Validator.run)
    torch._dynamo.register_backend(backend, name="waiting")
    assert train_on(world, config) == 0
    return were_rehearsed


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_no_stage_waits_for_another_to_compile(tiny, toy, tmp_path, schedule):
    config = tiny(
        model={"n_layers": 6},
        dataset={"eval_dirs": [toy / "held-out"]},
        **{"eval_num_batches": 1, "train_num_steps": 2, "kernel_check": False},
        **{"compile": True, "compile_backend": "waiting", "pipeline_schedule": schedule},
        **layout(pipeline=RANKS),
    )
    graphs = run_ranks(RANKS, _train_with_a_compiler_that_waits_for_all, config, tmp_path)
    assert all(graphs) and all(map(all, graphs)), "A graph was compiled outside a rehearsal."
    assert "eval/held-out/loss" in metrics_of(config)[-1]
