"""The speed settings of a config that names none."""

import pytest

from maester.config import Config
from maester.resolve.plan import plan_report
from tests.support.jobs import run_job, spec_of

UNSET = dict.fromkeys(["train_batch_size", "ac_mode", "fsdp_reshard_after_forward"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"global_batch_size": 1}, 1),
        ({"global_batch_size": 7}, 7),
        ({"global_batch_size": None}, 2),
        ({"global_batch_size": None, "gradient_accumulation_steps": 3}, 6),
        ({"global_batch_size": 6, "gradient_accumulation_steps": 3}, 6),
    ],
)
def test_they_never_change_the_global_batch(tiny, given, expected):
    step = spec_of(tiny(**UNSET | given)).step
    assert step.global_batch == step.microbatch_size * step.gradient_accumulation_steps == expected


@pytest.mark.parametrize("batch", [None, 512])
def test_llama_8b_fits_a_node(batch):
    config = Config(model_name="llama3", flavor="8B", gpu="H100", global_batch_size=batch)
    plan = plan_report(config, 8, 0.4)
    assert plan["fits"] and plan["peak_memory_gib"] < 0.9 * plan["capacity_gib"]


def test_a_job_keeps_the_microbatch_that_it_began_with(tiny):
    run_job(tiny(train_batch_size=2, train_num_steps=1))
    assert spec_of(tiny(**UNSET)).step.train_batch_size == 2
