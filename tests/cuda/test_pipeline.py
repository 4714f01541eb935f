"""One of a pipeline's ranks at a time, against its planned memory."""

import json
from functools import partial
from unittest import mock

import pytest

from maester.cli import main
from maester.parallel.pipeline.schedules import stage_ranks
from tests.cuda.jobs import flags, on_text
from tests.support.marks import slow


def _as_pipeline_rank(rank):
    """The process is rank 0 of its groups, so the others' numbers turn with its own."""

    def turned(schedule, ranks):
        return [(each - rank) % ranks for each in stage_ranks(schedule, ranks)]

    mock.patch("maester.distributed.mesh.Mesh.pipeline_rank", rank).start()
    mock.patch("maester.parallel.pipeline.links.stage_ranks", turned).start()


def check(train, corpus, capsys, recipe, settings, ranks, rank):
    outcome = train(recipe, settings, ranks, setup=partial(_as_pipeline_rank, rank))
    outcome.assert_clean()
    words = [recipe, "--gpu=H100", f"--gpus={ranks}", "--json", *flags(on_text(corpus) | settings)]
    assert main(["plan", *words]) == 0
    plan = json.loads(capsys.readouterr().out)
    planned = plan["pipeline"]["ranks"][rank]["peak_memory_gib"]
    print(f"{recipe}, rank {rank}: planned {planned:.2f} GiB, took {outcome.peak_gib:.2f}")
    assert outcome.nccl_gib <= plan["nccl_gib"] and outcome.nccl_gib_after_model == 0
    assert plan["fits"] and planned == pytest.approx(outcome.peak_gib, rel=0.1)


@pytest.mark.parametrize("rank", [0, slow(8), 15])
def test_the_405b_recipe(train, corpus, capsys, rank):
    """On its fewest GPUs, with 32 of a step's 512 microbatches, which fill the pipeline."""
    check(train, corpus, capsys, "llama3_405b", {"global_batch_size": 128}, 512, rank)


@pytest.mark.parametrize(("schedule", "rank"), [slow("gpipe", 3), ("1f1b", 0), ("zbv", 0)])
def test_the_other_schedules(train, corpus, capsys, schedule, rank):
    settings = {"pipeline_parallel_degree": 4, "pipeline_schedule": schedule, "ac_mode": "none"}
    settings |= {"model": {"n_layers": 16}, "global_batch_size": 32}
    check(train, corpus, capsys, "llama3_8b", settings, 16, rank)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_tied_embedding_and_validation(train, corpus, rank):
    settings = {"pipeline_parallel_degree": 2, "global_batch_size": 8, "compile": False}
    settings |= {"model": {"n_layers": 4, "sliding_window": 0}, "train_batch_size": 1}
    settings |= {"seq_len": 512, "dataset.eval_dirs": [corpus / "held-out"], "eval_num_batches": 2}
    outcome = train("gemma3_1b", settings, 4, setup=partial(_as_pipeline_rank, rank))
    outcome.assert_clean()
    assert "held-out" in outcome.output.partition("step 3/3")[2]
