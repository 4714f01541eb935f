"""Whole jobs in a pipeline: their metrics, checkpoints, kills and refusals."""

import os
import signal
import time
from functools import partial

import pytest
import torch

from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.monitor.metrics_file import read_lines
from maester.training.trainer import Trainer
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    layout,
    repeatable,
    run_job,
    run_with_exact_muon,
    spec_of,
)
from tests.support.live import LiveJob, before_call
from tests.support.tiny import tiny_config

ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.003}}]
OF_THE_MACHINE = ("seconds", "tokens_per_second", "tflops", "memory", "time")


def assert_same_metrics(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in (x for x in theirs if not any(word in x for word in OF_THE_MACHINE)):
            is_float = isinstance(value := theirs[name], float)
            assert ours[name] == (pytest.approx(value, tolerance) if is_float else value), name


def last_tensors(config):
    return checkpoint_tensors(JobFolder.of(config).checkpoint(config.train_num_steps))


@pytest.mark.parametrize(
    ("family", "settings", "shared"),
    [
        ("gemma3", layout(pipeline=2, tensor=2), {}),
        (
            "llama3",
            layout(pipeline=2) | {"pipeline_schedule": "zbv"},
            {"qk_clip_threshold": 0.02, "mup_log_coord_check": True},
        ),
        (
            "qwen3_moe",
            layout(pipeline=2, shard=2, expert=2) | {"pipeline_schedule": "interleaved_1f1b"},
            {"model": {"n_layers": 3, "router_bias_rate": 0.01}},
        ),
    ],
    ids=["tied", "clipped", "experts"],
)
def test_every_metric_score_and_sample_is_that_of_one_process(
    tiny, toy, tasks, family, settings, shared
):
    evaluation = {"prompts": ["the cat", "one plus two"], "max_new_tokens": 4}
    if family == "gemma3":
        evaluation |= {"tasks": ["pick"], "include_path": tasks, "limit": 6}
    shared = {"model": {"n_layers": 3}, "evaluation": evaluation} | shared
    shared |= {"log_layer_norms": True, "max_grad_norm": 0.1, "optimizer_groups": ADAMW}
    shared |= {"dataset": {"eval_dirs": [toy / "held-out"]}, "eval_num_batches": 1}
    one = tiny(family, job_name="one", train_num_steps=3, **shared)
    many = tiny(family, train_num_steps=3, **settings, **shared)
    assert_same_metrics(run_job(many), run_job(one), 2e-4)
    assert [*read_lines(JobFolder.of(many).samples)] == [*read_lines(JobFolder.of(one).samples)]


def test_stages_and_resumes_go_from_a_pipeline_to_none_and_back(tiny):
    """With Muon and a tied embedding."""
    make = partial(tiny, "gemma3", model={"n_layers": 5}, scheduler="linear_warmup_constant")
    expected = run_with_exact_muon(unbroken := make(job_name="unbroken", train_num_steps=8))
    run_with_exact_muon(make(train_num_steps=2, **layout(pipeline=4)))
    run_with_exact_muon(make(train_num_steps=4))
    stage = {"from_step": 7, "pipeline_schedule": "1f1b", **layout(shard=2)}
    config = make(train_num_steps=8, pipeline_schedule="zbv", stages=[stage], **layout(pipeline=2))
    assert_same_metrics(repeatable(run_with_exact_muon(config)), repeatable(expected), 1e-4)
    found, wanted = last_tensors(config), last_tensors(unbroken)
    assert found.keys() == wanted.keys()
    weights = [{k: v for k, v in x.items() if k.startswith("model.")} for x in (found, wanted)]
    assert_all_close(*weights, 1e-3)


def _fault(number, rank, pids):
    if rank == 1:
        target = "maester.parallel.pipeline.runner:PipelineRunner._backward"
        before_call(target, 2 * 8 + 3, partial(os.kill, os.getpid(), number))


@pytest.fixture(scope="module")
def three_stages(toy, tmp_path_factory):
    """Returns a job's settings, and the metrics and last tensors that it has if it is unbroken."""
    settings = layout(pipeline=3) | {"checkpoint_interval": 2, "checkpoint_async": False}
    settings |= {"model": {"n_layers": 4}, "train_num_steps": 4}
    config = tiny_config(toy, tmp_path_factory.mktemp("unbroken"), "gemma3", **settings)
    return settings, repeatable(run_job(config)), last_tensors(config)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_middle_stage_ends_the_job_and_the_restart_is_bit_for_bit(tiny, three_stages, number):
    settings, metrics, tensors = three_stages
    limit = {"train_timeout_seconds": 5} if number == signal.SIGSTOP else {}
    with LiveJob(tiny("gemma3", **settings, **limit), partial(_fault, number)) as live:
        live.wait_for_step(2)
        began = time.monotonic()
        assert live.statuses([0, 2]) == [int(number != signal.SIGTERM)] * 2
        assert time.monotonic() - began < 60  # The default of train_timeout_seconds is 100.
    assert live.folder.saved_steps() == ([2, 3] if number == signal.SIGTERM else [2])
    config = tiny("gemma3", **settings)
    assert repeatable(run_job(config)) == metrics
    assert_all_equal(last_tensors(config), tensors)


def _spoil_a_gradient(rank, pids):
    accumulate = Trainer.accumulate_gradients

    def spoiled(trainer, *args):
        loss = accumulate(trainer, *args)
        if trainer.step == 2 and rank == 1:
            trainer.optimizers.trained[0].grad[0] = float("nan")
        return loss

    Trainer.accumulate_gradients = spoiled


def test_all_stages_skip_a_step_that_is_bad_in_one(tiny):
    config = tiny(train_num_steps=2, checkpoint_interval=1, **layout(pipeline=2))
    with LiveJob(config, _spoil_a_gradient) as live:
        assert live.statuses() == [0, 0]
    assert_all_equal(*(checkpoint_tensors(live.folder.checkpoint(step)) for step in (1, 2)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_batch_size": 4}, "has 2 microbatch.* needs 4 .* global_batch_size = 16"),
        ({"global_batch_size": None}, "Set gradient_accumulation_steps = 4"),
        ({"global_batch_size": 9, "pipeline_schedule": "interleaved_1f1b"}, "has 9 .* needs 10"),
        ({"pipeline_schedule": "zbv"}, "8 stages .* need 6 blocks, and the model has 2"),
    ],
)
def test_what_cannot_work_is_refused(tiny, settings, message):
    with pytest.raises(UserError, match=message):
        spec_of(tiny(**layout(pipeline=4) | settings))


class Normalized(torch.optim.SGD):
    """By the norm of all its gradients."""

    def step(self):
        gradients = [each.grad for each in self.param_groups[0]["params"]]
        norm = torch.nn.utils.get_total_norm(gradients) + 1e-6
        for each in gradients:
            each /= norm
        super().step()


class Noisy(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.grad += torch.randn_like(each)
        super().step()


def test_an_optimizer_that_couples_its_parameters_is_refused(tiny):
    def spec(opt_class, **settings):
        return spec_of(tiny(optimizer_groups=[{"opt_class": opt_class}], **settings))

    with pytest.raises(UserError, match="Normalized updates a parameter by what it sees of the"):
        spec(f"{__name__}.Normalized", **layout(pipeline=2))
    assert spec(f"{__name__}.Normalized").dims.pp == 1
    others = ["Adafactor", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
    for each in [f"{__name__}.Noisy", *(f"torch.optim.{name}" for name in others)]:
        assert spec(each, **layout(pipeline=2)).dims.pp == 2
