"""Dealing blocks, the schedules' bubbles, and what `maester plan` makes of them."""

import json
from contextlib import closing

import pytest
from torch.utils.flop_counter import FlopCounterMode

from maester.config.settings import ModelSettings
from maester.models.registry import resolve_architecture
from maester.models.spec import ModelSpec
from maester.parallel.pipeline.runner import PipelineRunner
from maester.parallel.pipeline.schedules import Cost, bubble, stage_ranks
from maester.parallel.pipeline.stages import pipeline_problem, split_into_stages
from tests.support.commands import printed
from tests.support.jobs import layout, loaded_trainer
from tests.support.ranks import run_ranks


def published(name, flavor):
    return ModelSpec(resolve_architecture(ModelSettings(model_name=name, flavor=flavor), 0)).build()


def test_the_head_and_the_embedding_count():
    """Gemma 3 1B's lm_head has 11 times the weights of a block, and Llama 405B's two thirds."""
    assert split_into_stages(published("gemma3", "1B"), 2, "1f1b", 2048).blocks == [18, 8]
    assert split_into_stages(published("gemma3", "1B"), 4, "1f1b", 2048).blocks[-1] == 0
    assert split_into_stages(published("llama3", "405B"), 16, "1f1b", 8192).blocks == [
        7,
        *[8] * 14,
        7,
    ]


def test_blocks_that_read_from_others_are_refused():
    assert "share keys" in pipeline_problem(published("gemma4", "E2B"), 2, "1f1b")


@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (4, 8), (8, 96)])
def test_the_bubbles_of_equal_stages_are_the_papers(ranks, count):
    def of(schedule):
        share = bubble(schedule, ranks, count, (Cost(1, 2, 1),) * len(stage_ranks(schedule, ranks)))
        return share / (1 - share)  # Of the time at work.

    assert [of("gpipe"), of("1f1b")] == pytest.approx([(ranks - 1) / count] * 2)
    assert of("interleaved_1f1b") == pytest.approx((ranks - 1) / count / 2)
    assert of("zbv") == pytest.approx((ranks - 1) / count / 6)  # A rank's wait for its first input.


def _costs(world, config):
    return loaded_trainer(world, config).pipeline._costs


def test_all_ranks_go_by_one_timeline(tiny):
    ours, theirs = run_ranks(2, _costs, tiny(pipeline_schedule="zbv", **layout(pipeline=2)))
    assert ours == theirs and any(each.weight_gradients for each in ours)


def _flops(world, config):
    trainer, in_second_halves = loaded_trainer(world, config), []
    second_half = PipelineRunner._weight_gradient_pass

    def counted(*args):
        before = counter.get_total_flops()
        second_half(*args)
        in_second_halves.append(counter.get_total_flops() - before)

    with closing(trainer.batches()) as batches:
        trainer.accumulate_gradients(next(batches))  # The first step has a rehearsal too.
        PipelineRunner._weight_gradient_pass = counted
        with FlopCounterMode(display=False) as counter:
            trainer.accumulate_gradients(next(batches))
    return counter.get_total_flops(), sum(in_second_halves)


def test_zbv_postpones_the_weights_matmuls_and_repeats_none(tiny):
    def flops(schedule):
        config = tiny(pipeline_schedule=schedule, **layout(pipeline=2))
        return [sum(each) for each in zip(*run_ranks(2, _flops, config), strict=True)]

    weights = 2 * 40 * (2 * 32 + 2 * 16 + 3 * 54)
    assert flops("zbv") == [flops("1f1b")[0], 2 * weights * 8 * 48]


def test_the_plan_has_each_rank_and_suggests_a_pipeline_only_on_a_slow_network():
    def plan(*words):
        return json.loads(printed("plan", "llama3_405b", "--gpu=H100", "--gpus=1024", *words))

    slow = plan("--json", "--network=50", "--pipeline-schedule=1f1b")
    ranks = slow["pipeline"]["ranks"]
    assert [each["microbatches_in_flight"] for each in ranks] == list(range(16, 0, -1))
    assert slow["peak_memory_gib"] == max(each["peak_memory_gib"] for each in ranks)
    assert 15 / 271 < slow["pipeline"]["bubble"] < 15 / 271 + 0.01
    assert slow["recommended"]["pipeline_parallel_degree"] > 1
    assert plan("--json")["recommended"]["pipeline_parallel_degree"] == 1
