import shutil

import pytest
import torch
from safetensors.torch import load_file

from maester.checkpoint import store
from maester.checkpoint.state import read_state
from maester.checkpoint.tensors import parts_of
from maester.cli import main
from maester.config import load_config
from maester.hardware.device import device_type
from maester.hf.export import export_checkpoint
from maester.job.folder import JobFolder
from maester.kernels.orthogonalize import working_dtype
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    exported,
    layout,
    loaded_trainer,
    ranks_of,
    repeatable,
    run_job,
    train_on,
    whole,
)
from tests.support.marks import slow
from tests.support.ranks import run_ranks


class Counting(torch.optim.Optimizer):
    """Keeps plain numbers in its state and among its options, as some libraries' optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["calls"] += 1
        for p in group["params"]:
            self.state[p]["seen"] = self.state[p].get("seen", 0) + 1
            p.add_(p.grad, alpha=-group["lr"] / (group["calls"] + self.state[p]["seen"]))


def killed_after(step, finished, config):
    """Make `config`'s folder what a kill would have left of the job `finished`."""
    job = JobFolder.of(config)
    shutil.copytree(JobFolder.of(finished).root, job.root, ignore=shutil.ignore_patterns("export"))
    for later in (each for each in job.saved_steps() if each > step):
        shutil.rmtree(job.checkpoint(later))
    with job.metrics.open("a") as file:
        file.write('{"step": 9, "lo')
    return job


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {}),
        (
            "gemma3",
            layout(shard=2)
            | {"mixed_precision_param": "bfloat16", "dataset": {"num_data_workers": 1}},
        ),
        (
            "llama3",
            layout(replicate=2, tensor=2)
            | {"mixed_precision_param": "float16", "enable_cpu_offload": True},
        ),
        (
            "gemma3",
            {
                "scheduler": "torch.optim.lr_scheduler.OneCycleLR",
                "scheduler_cfg": {"max_lr": [0.02, 0.001], "total_steps": 12},
            },
        ),
        ("llama3", layout(shard=2) | {"optimizer_groups": [{"opt_class": f"{__name__}.Counting"}]}),
    ],
    ids=["alone", "bfloat16", "float16", "one-cycle", "plain-numbers"],
)
def test_resuming_is_an_unbroken_run_bit_for_bit(tiny, family, settings):
    settings = settings | {"train_num_steps": 12, "checkpoint_interval": 4, "train_batch_size": 4}
    unbroken = tiny(family, job_name="unbroken", **settings)
    expected = run_job(unbroken)
    config = tiny(family, **settings)
    job = killed_after(4, unbroken, config)

    assert repeatable(found := run_job(config)) == repeatable(expected)
    assert found[:4] == expected[:4]  # With their timings, so it has not started over.
    assert column(expected, "step") == list(range(1, 13))
    ours, theirs = job.checkpoint(12), JobFolder.of(unbroken).checkpoint(12)
    assert_all_equal(checkpoint_tensors(ours), checkpoint_tensors(theirs))
    assert read_state(ours) == read_state(theirs)


def _state_and_copy(world, config, folder):
    trainer = loaded_trainer(world, config)
    states = trainer.optimizers.states()
    tensors = {f"model.{name}": p for name, p in trainer.parameters.items()}
    tensors |= {f"optimizer.{name}.{k}": v for name in states for k, v in states[name].items()}
    state, live = trainer.snapshot()
    store.write_checkpoint(folder, world, state, trainer.spec.data.tokenizer, parts_of(live))
    return whole(world, tensors)


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("gemma3", layout(shard=4, tensor=2), layout(context=2)),
        ("llama3", layout(replicate=2), layout(shard=2, context=2, tensor=2)),
        slow("llama3", layout(), layout(shard=4, tensor=2)),
        ("gemma3", layout(tensor=4), layout()),
    ],
)
def test_another_layout_goes_on_with_the_same_run(tiny, tmp_path, family, before, after):
    # With 17 rows, a DTensor misplaces the parts of shard 4 x tensor 2.
    shared = {
        "model": {"ffn_dim": 17},
        "train_num_steps": 4,
        "checkpoint_interval": 2,
        "train_batch_size": 2,
    }
    first = tiny(family, job_name="first", **shared, **before)
    expected = run_job(first)
    config = tiny(family, **shared, **after)
    job = killed_after(2, first, config)
    saved = checkpoint_tensors(job.checkpoint(2))

    assert_all_equal(
        run_ranks(ranks_of(config), _state_and_copy, config, tmp_path / "copy")[0], saved
    )
    assert_all_equal(checkpoint_tensors(tmp_path / "copy"), saved)
    assert read_state(tmp_path / "copy") == read_state(job.checkpoint(2))
    for name, checkpoint in (("a", tmp_path / "copy"), ("b", job.checkpoint(2))):
        export_checkpoint(checkpoint, tmp_path / name, "bfloat16")
    assert_all_equal(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"))

    assert column(run_job(config), "loss") == pytest.approx(column(expected, "loss"), rel=1e-4)
    ours, theirs = job.checkpoint(4), JobFolder.of(first).checkpoint(4)
    assert read_state(ours).data == read_state(theirs).data
    # Where Muon iterates in bfloat16, it turns a last bit of the gradient into a percent.
    tolerance = 0.046 if working_dtype(torch.device(device_type())) == torch.bfloat16 else 1e-3
    assert_all_close(checkpoint_tensors(ours), checkpoint_tensors(theirs), tolerance)


def test_a_job_folder_resumes_on_fewer_ranks_after_it_has_moved(tiny, tmp_path):
    settings = {
        "global_batch_size": None,
        "gradient_accumulation_steps": 2,
        "scheduler": "constant",
        "lr": 0.002,  # Muon magnifies the rounding in which the two layouts differ.
    }
    expected = run_job(tiny(job_name="unbroken", **settings, **layout(shard=2)))
    config = tiny(train_num_steps=3, **settings)
    run_ranks(2, train_on, config)
    JobFolder.of(config).root.rename(tmp_path / "moved")

    found = run_job(load_config(tmp_path / "moved", {"train_num_steps": 6}))
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=1e-4)
    assert exported(JobFolder.of(load_config(tmp_path / "moved"))) == (6, "bfloat16")


def test_starting_weights_count_only_until_the_job_has_its_own(tiny):
    base = tiny(job_name="base", model={"rope_theta": 77.0})
    last = run_job(base)[-1]
    settings = {
        "forced_load_path": JobFolder.of(base).root,
        "tokenizer_name": None,
        "checkpoint_interval": 3,
    }
    unbroken = tiny(None, job_name="unbroken", **settings)
    expected = run_job(unbroken)
    assert expected[0]["step"] == 1
    assert expected[0]["loss"] < last["loss"] + 0.05
    assert JobFolder.of(unbroken).saved_config().model.rope_theta == 77

    config = tiny(None, **settings)
    killed_after(3, unbroken, config)
    shutil.rmtree(JobFolder.of(base).root)
    assert repeatable(run_job(config)) == repeatable(expected)


def test_a_finished_job_only_makes_up_a_missing_export(tiny):
    config = tiny()
    job, before = JobFolder.of(config), run_job(config)
    weights = load_file(job.export / "model.safetensors")
    shutil.rmtree(job.export)
    assert run_job(config) == before
    assert_all_equal(load_file(job.export / "model.safetensors"), weights)


def test_without_checkpoints_there_is_still_an_export(tiny):
    config = tiny(enable_checkpoint=False)
    run_job(config)
    assert JobFolder.of(config).saved_steps() == []
    assert exported(JobFolder.of(config)) == (6, "bfloat16")


def test_another_way_to_the_same_step_replaces_the_export(tiny):
    run_job(tiny(checkpoint_interval=3, export_dtype="float32"))
    job = JobFolder.of(tiny())
    shutil.rmtree(job.checkpoint(6))
    run_job(tiny(scheduler="constant", warmup_steps=None, export_dtype="float32"))
    assert torch.equal(
        load_file(job.export / "model.safetensors")["model.norm.weight"],
        checkpoint_tensors(job.checkpoint(6))["model.norm.weight"],
    )


def test_a_job_of_no_steps_can_be_extended(tiny):
    expected = run_job(tiny(job_name="unbroken"))
    run_job(tiny(train_num_steps=0))
    assert repeatable(run_job(tiny())) == repeatable(expected)


def test_a_cooldown_branches_from_an_earlier_checkpoint(tiny, capsys):
    flat = {"scheduler": "linear_warmup_constant_sqrt_decay", "checkpoint_interval": 4}
    trunk = tiny(job_name="trunk", train_num_steps=12, cooldown_steps=1, **flat)
    run_job(trunk)
    cooling = flat | {"train_num_steps": 8, "cooldown_steps": 3}
    expected = run_job(tiny(job_name="unbroken", **cooling))
    parts = ["model", "optimizer", "scheduler", "data"]
    start = {"forced_load_path": JobFolder.of(trunk).checkpoint(4), "forced_load_parts": parts}
    assert repeatable(run_job(branch := tiny(**cooling, **start))) == repeatable(expected[4:])

    def dump(config):
        capsys.readouterr()
        assert main(["data", "dump", str(JobFolder.of(config).root), "--first-step", "6"]) == 0
        return capsys.readouterr().out

    assert dump(branch) == dump(trunk)


def _what_was_loaded(world, config):
    trainer = loaded_trainer(world, config)
    moved = any(
        each["momentum_buffer"].any() for each in trainer.optimizers.optimizers[0].state.values()
    )
    return {
        "optimizer": moved,
        "scheduler": trainer.step == 6,
        "data": trainer.position.samples == 48,
    }


def test_each_part_is_taken_only_when_asked_for(tiny):
    run_job(base := tiny(job_name="base"))
    for part in ("model", "optimizer", "scheduler", "data"):
        config = tiny(forced_load_path=JobFolder.of(base).root, forced_load_parts=["model", part])
        (loaded,) = run_ranks(1, _what_was_loaded, config)
        assert loaded == {name: name == part for name in loaded}
