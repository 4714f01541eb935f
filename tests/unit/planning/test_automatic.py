"""What `ac_mode`, `fsdp_reshard_after_forward` and `train_batch_size` come to when "auto"."""

from dataclasses import replace

import pytest

from maester.config import load_config
from maester.config.settings import StepSettings
from maester.hardware.cards import card_named
from maester.job.folder import JobFolder
from maester.models.registry import resolve_architecture
from maester.parallel.layouts import resolve_dims
from maester.planning.advice import recommend, savings
from maester.planning.automatic import decided
from maester.planning.estimate import Estimate, Machine
from maester.planning.memory import estimate_memory
from maester.planning.timing import step_seconds
from maester.planning.traffic import traffic
from maester.resolve.model import model_spec_of
from maester.resolve.optimizers import with_recipe
from tests.support.jobs import layout, run_job


def on_a_card_of(gib, ranks=64, has_teacher=False, **settings):
    config = load_config("llama3_8b", settings)
    spec = model_spec_of(resolve_architecture(config, 1), config)
    config = with_recipe(config, spec.architecture, config.train_num_steps)
    frozen = replace(spec, precision="bfloat16", is_frozen=True) if has_teacher else None
    machine = Machine(card_named("H100")._replace(memory_gib=gib))
    dims = resolve_dims(config, ranks)
    step = config.part(StepSettings)
    return decided(Estimate.of(config, step, spec.build(), dims, machine, frozen=frozen))


def share_used(estimate, **changes):
    return estimate_memory(estimate.changed(**changes)).peak / estimate.capacity_gib


def test_with_room_nothing_is_recomputed_or_gathered_twice():
    found = on_a_card_of(80)
    assert set(found.checkpointing) == {"none"} and found.gathered_units == 33
    # 2 bytes of each weight once, and 4 of each gradient in each of 8 microbatches.
    assert traffic(found)["shard"] == pytest.approx(8.03e9 * (2 + 8 * 4) * 63 / 64, rel=0.01)


@pytest.mark.parametrize("gib", [20, 32, 44])
def test_it_recomputes_the_least_that_leaves_a_tenth_free(gib):
    found = on_a_card_of(gib, fsdp_reshard_after_forward="default")
    assert share_used(found) <= 0.9 < share_used(found, ac_level=found.step.ac_level - 1)
    assert found.checkpointing[0] == ("full" if gib == 20 else "op")


@pytest.mark.parametrize("gib", [56, 60])
def test_it_keeps_as_many_blocks_as_leave_a_tenth_free(gib):
    found = on_a_card_of(gib, ac_mode="none")
    assert 0 < found.gathered_units < 32 and set(found.checkpointing) == {"none"}
    assert share_used(found) <= 0.9 < share_used(found, gathered_units=found.gathered_units + 1)


def test_both_together_are_no_slower_than_either_and_more_memory_never_hurts():
    times = [step_seconds(on_a_card_of(gib)) for gib in (24, 40, 56, 80)]
    assert times == sorted(times, reverse=True)
    for fixed in ({"ac_mode": "selective"}, {"fsdp_reshard_after_forward": "default"}):
        assert times[1] <= step_seconds(on_a_card_of(40, **fixed))


def test_what_cannot_fit_takes_the_least_memory():
    found = on_a_card_of(8, train_batch_size="auto")
    assert (set(found.checkpointing), found.gathered_units) == ({"full"}, 0)
    assert (found.step.train_batch_size, found.step.gradient_accumulation_steps) == (1, 8)


def test_a_larger_microbatch_is_not_bought_with_recomputing():
    found = on_a_card_of(140, ranks=8, train_batch_size="auto")
    assert found.step.train_batch_size == 2 and set(found.checkpointing) == {"none"}


def test_each_rank_of_a_pipeline_has_its_own_stages_of_a_teacher():
    settings = {"pipeline_parallel_degree": 4, "pipeline_schedule": "1f1b", "ac_mode": "none"}
    taught = on_a_card_of(80, has_teacher=True, **settings)
    alone = replace(taught, teacher=None)
    ranks = list(taught.of_ranks())
    table, block, norm = 2 * 128_256 * 4096, 2 * 218_112_000, 2 * 4096
    ends = [table, 0, 0, norm + table]
    expected = [rank.layers * block + end for rank, end in zip(ranks, ends, strict=True)]
    assert [rank.teacher_bytes.weights for rank in ranks] == expected
    assert [rank.teacher_bytes.lm_head for rank in ranks] == [0, 0, 0, table]

    # The first rank holds four microbatches' outputs, and two tensors are in transit.
    hidden_gib = 2 * taught.tokens * 4096 / 2**30
    more = estimate_memory(ranks[0]).activations - estimate_memory(alone.of_rank(0)).activations
    assert more == pytest.approx(6 * hidden_gib)
    assert traffic(taught)["pipeline"] == 2 * traffic(alone)["pipeline"]


def test_a_job_says_what_it_chose_and_decides_again_at_each_start(tiny):
    config = tiny(ac_mode="auto", fsdp_reshard_after_forward="auto", **layout(shard=2))
    run_job(config)
    job = JobFolder.of(config)
    assert (
        "0 with selective activation checkpointing, 2 gathered only once" in job.log(0).read_text()
    )
    stored = load_config(job.root)
    assert stored.ac_mode == stored.fsdp_reshard_after_forward == "auto"


def test_the_advice_has_nothing_that_the_device_refuses():
    estimate = on_a_card_of(80, 1, ac_mode="none", train_batch_size=2)
    on = {
        x: replace(estimate, machine=Machine(card_named("H100"), x)) for x in ("cuda", "mps", "xla")
    }
    cuda, mps, xla = (" ".join(savings(each)) for each in on.values())
    assert "ac_mode" in cuda and "offload" in cuda
    assert "ac_mode" in mps and "offload" not in mps
    assert "ac_mode" not in xla and "train_batch_size" in xla
    assert recommend(on["cuda"]).step.enable_cpu_offload and recommend(on["xla"]) is None
