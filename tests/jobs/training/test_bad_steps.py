import math

import pytest
import torch

from maester.checkpoint.state import read_state
from maester.config.settings import GuardSettings
from maester.job.folder import JobFolder
from maester.parallel.shards import local
from maester.training import trainer as trainer_module
from maester.training.guards.steps import StepGuard
from tests.support.compare import assert_all_equal
from tests.support.jobs import checkpoint_tensors, column, layout, metrics_of, run_job, train_on
from tests.support.ranks import run_ranks

SETTINGS = layout(shard=2) | {"train_batch_size": 4, "checkpoint_interval": 1}


def _train_with_faults(world, config, faults):
    """`faults` maps a step to what one rank alone multiplies its loss and one gradient by.

    That is rank 1, or in a replay whichever has its batch, as with bad data.
    """
    accumulate, batches = trainer_module.Trainer.accumulate_gradients, {}

    def faulty(self, batch, *args):
        loss = accumulate(self, batch, *args)
        own = batch["input_ids"].tobytes()
        is_bad = own == batches.setdefault(self.step, world.gather(own)[1])
        of_loss, of_gradient = faults.get(self.step, (1, 1)) if is_bad else (1, 1)
        local(self.parameters["norm.weight"].grad).mul_(of_gradient)
        return loss * of_loss

    trainer_module.Trainer.accumulate_gradients = faulty
    return train_on(world, config)


def assert_unchanged(job, step):
    assert_all_equal(*(checkpoint_tensors(job.checkpoint(each)) for each in (step - 1, step)))


@pytest.mark.parametrize(
    "groups", [None, [{"opt_class": "torch.optim.AdamW"}]], ids=["default", "unfused"]
)
def test_what_is_not_finite_on_one_rank_is_skipped_on_all(tiny, groups):
    config = tiny(optimizer_groups=groups, **SETTINGS)
    faults = {2: (1, math.nan), 4: (math.inf, 1), 5: (1, math.inf)}
    assert run_ranks(2, _train_with_faults, config, faults) == [0, 0]
    for step in faults:
        assert_unchanged(JobFolder.of(config), step)
    assert column(metrics_of(config), "skipped_steps") == [0, 1, 1, 2, 3, 3]
    assert math.isfinite(metrics_of(config)[-1]["loss"])


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_several_in_a_row_stop_the_job_and_name_the_steps(tiny, precision):
    settings = {"max_nonfinite_steps": 3, "checkpoint_interval": 2, "checkpoint_keep_last": 1}
    config = tiny(
        train_num_steps=12, log_freq=100, mixed_precision_param=precision, **SETTINGS | settings
    )
    faults = dict.fromkeys([3, 4, 5], (math.nan, math.nan))
    assert run_ranks(2, _train_with_faults, config, faults) == [1, 1]
    job = JobFolder.of(config)
    assert f"maester data dump {job.root} --first-step 3 --last-step 5" in job.log(0).read_text()
    assert (job.read_status()["state"], job.saved_steps()) == ("failed", [2, 4, 6])
    assert not job.export.exists()

    assert run_job(config)[-1]["skipped_steps"] == 3  # A restart goes on after them.
    if precision == "float16":
        assert read_state(job.checkpoint(12)).loss_scale["value"] == 2**16


def test_a_job_that_ends_in_bad_steps_keeps_its_last_good_checkpoint(tiny):
    config = tiny(checkpoint_keep_last=1, **SETTINGS)
    faults = dict.fromkeys([2, 5, 6], (math.nan, 1))
    assert run_ranks(2, _train_with_faults, config, faults) == [0, 0]
    assert JobFolder.of(config).saved_steps() == [4, 5, 6]


def test_a_spike_is_skipped_also_after_a_restart(tiny):
    settings = SETTINGS | {
        "skip_grad_spike_factor": 5,
        "checkpoint_interval": 22,
        "scheduler": "constant",
    }
    run_job(tiny(train_num_steps=22, **settings))
    config = tiny(train_num_steps=23, **settings)
    run_ranks(2, _train_with_faults, config, {23: (1, 1e4)})
    assert_unchanged(JobFolder.of(config), 23)
    assert column(metrics_of(config), "skipped_steps")[-2:] == [0, 1]


def test_norms_that_stay_high_are_soon_accepted():
    guard, warnings = StepGuard(GuardSettings(skip_grad_spike_factor=3), torch.device("cpu")), []
    norms = [50.0] + [1.0] * 100 + [math.nan] + [10.0] * 30
    skips = [
        guard.judge(s, torch.ones(()), torch.tensor(n), None).item() for s, n in enumerate(norms)
    ]
    guard.catch_up(warnings.append)
    assert not any(skips[:101]) and all(skips[101:105]) and not any(skips[-15:])
    assert guard.skipped == len(warnings) == sum(skips)
    assert guard.failed_steps is None
