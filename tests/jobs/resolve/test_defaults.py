"""What a job gets where its config says nothing, and that it keeps that when it goes on."""

import json
import shutil
from itertools import pairwise

import pytest
from safetensors.torch import load_file

from maester.cli import main
from maester.config import load_config
from maester.config.keeping import with_kept_settings
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.resolve.optimizers import with_tuning_defaults
from tests.support.compare import assert_all_equal
from tests.support.jobs import column, contents, exported, repeatable, run_job, spec_of
from tests.support.live import write_config
from tests.support.tiny import tiny_config

FRESH_GROUPS = load_config("gemma3_1b_cosine").model_dump()["optimizer_groups"]


@pytest.fixture(scope="module")
def base(toy, tmp_path_factory):
    run_job(config := tiny_config(toy, tmp_path_factory.mktemp("base"), train_num_steps=2))
    return JobFolder.of(config).root


def rates(config):
    groups = config.optimizer_groups
    return [(each.opt_class.rpartition(".")[2], each.opt_cfg["lr"]) for each in groups]


def test_the_optimizer_follows_the_job(tiny, base):
    assert rates(spec_of(tiny()).config) == [("Muon", 0.043), ("AdamW", 0.015)]
    assert rates(spec_of(tiny(lr=0.0086)).config) == [("Muon", 0.0086), ("AdamW", 0.003)]
    for settings, lr in [({}, 1e-4), ({"lora": {}}, 2e-4), ({"lr": 3e-5}, 3e-5)]:
        spec = spec_of(tiny(forced_load_path=base, **settings))
        assert rates(spec.config) == [("AdamW", lr)] and not spec.warnings
        assert spec.config.scheduler == "linear_warmup_cosine"
    assert rates(with_tuning_defaults(tiny(), 4096)) == [("AdamW", 1e-5)]


def test_lr_is_refused_beside_groups_of_ones_own(tiny, tmp_path):
    path = write_config(tiny(optimizer_groups=FRESH_GROUPS), tmp_path)
    with pytest.raises(UserError, match="lr is for the default optimizer groups"):
        load_config(path, {"lr": "0.01"})


def test_a_group_that_is_not_written_out_cannot_be_changed_for_trained_weights(
    tiny, base, tmp_path
):
    """The change would go to the groups for fresh weights."""
    change = {"optimizer-groups.0.opt-cfg.lr": "1e-5"}
    assert rates(load_config(write_config(tiny(), tmp_path), change))[0] == ("Muon", 1e-5)
    with pytest.raises(UserError, match="Set lr, or write the groups out"):
        load_config(write_config(tiny(forced_load_path=base), tmp_path), change)
    fresh = change | {"forced-load-path": "none"}
    assert rates(load_config(write_config(tiny(), tmp_path), fresh))[0] == ("Muon", 1e-5)


def test_a_stage_may_change_one_default_group_and_a_branch_takes_that(tiny, base):
    stages = [{"from_step": 2, "optimizer_groups.0.opt_cfg.lr": 1e-5}]
    run_job(trunk := tiny(job_name="trunk", forced_load_path=base, lr=5e-5, stages=stages))
    for step, lr in [(1, 5e-5), (6, 1e-5)]:
        start = JobFolder.of(trunk).checkpoint(step)
        branch = tiny(forced_load_path=start, forced_load_parts=["model", "optimizer"])
        assert rates(spec_of(branch).config) == [("AdamW", lr)]


def test_what_belongs_to_another_setting_is_kept_only_with_it(tiny):
    linear = {"scheduler": "torch.optim.lr_scheduler.LinearLR", "sft": {}}
    earlier = tiny(**linear | {"scheduler_cfg": {"total_iters": 5}, "sft": {"packed_path": "a"}})
    same = with_kept_settings(tiny(**linear), earlier)
    assert (same.scheduler_cfg, same.sft.packed_path) == ({"total_iters": 5}, "a")
    other = with_kept_settings(
        tiny(scheduler="constant", sft={}, dataset={"data_dirs": ["b"]}), earlier
    )
    assert (other.scheduler_cfg, other.sft.packed_path) == ({}, None)


def test_lr_changes_at_a_resume_and_in_a_stage(tiny):
    flat = {"scheduler": "constant", "warmup_steps": None, "lr": 0.01}
    stages = [{"from_step": 2, "lr": 0.004}]
    run_job(config := tiny(train_num_steps=2, stages=stages, **flat))
    root = JobFolder.of(config).root
    run_job(load_config(root, {"train_num_steps": 3}))
    run_job(load_config(root, {"train_num_steps": 4, "stages": [], "lr": "0.002"}))
    metrics = run_job(tiny(train_num_steps=5, **flat | {"lr": 0.001}))
    assert column(metrics, "lr") == [0.01, 0.004, 0.004, 0.002, 0.001]
    assert metrics[-1]["lr_group_1"] == pytest.approx(0.001 * 0.015 / 0.043)


@pytest.mark.parametrize(("steps", "warmup"), [(5, 1), (20, 2), (1000, 100), (10**6, 2000)])
def test_the_warmup_follows_the_runs_length(tiny, steps, warmup):
    config = tiny(train_num_steps=steps, warmup_steps=None, optimizer_groups=FRESH_GROUPS)
    assert spec_of(config).config.warmup_steps == warmup


def test_a_job_keeps_what_its_config_leaves_unset(tiny, base):
    """It began with other defaults, as a job of an earlier release did."""
    began = {"optimizer_groups": FRESH_GROUPS, "warmup_steps": 100, "z_loss_weight": 0.1, "seed": 3}
    began |= {"dataset": {"dataset_weights": [3, 1]}, "forced_load_path": base}
    expected = run_job(tiny(job_name="unbroken", **began))
    run_job(tiny(train_num_steps=3, log_freq=1, ac_mode="full", **began))
    config = tiny(forced_load_path=base, warmup_steps=None)
    assert repeatable(run_job(config)) == repeatable(expected)
    job = JobFolder.of(config)
    assert job.saved_config().ac_mode == "none"
    (line,) = (each for each in job.log(0).read_text().splitlines() if "keeps its own" in each)
    assert {*line.partition("own: ")[2].split(", ")} == {
        *("warmup_steps", "z_loss_weight", "seed", "dataset.dataset_weights")
    }
    assert spec_of(tiny(forced_load_path=base, z_loss_weight=0)).step.z_loss_weight == 0


def test_a_branch_with_the_optimizers_state_takes_its_trunks_groups(tiny, base):
    run_job(trunk := tiny(job_name="trunk", forced_load_path=base, train_num_steps=3, lr=5e-5))
    parts = {"forced_load_parts": ["model", "optimizer", "scheduler"], "warmup_steps": None}
    branch = spec_of(tiny(forced_load_path=JobFolder.of(trunk).root, train_num_steps=90, **parts))
    assert rates(branch.config) == [("AdamW", 5e-5)] and branch.config.warmup_steps == 2


def test_other_starting_weights_are_refused_at_a_resume(tiny, base, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    (base / "checkpoints").rename(tmp_path / "scratch")
    (base / "checkpoints").symlink_to(tmp_path / "scratch")
    run_job(config := tiny(forced_load_path=base, train_num_steps=1))
    run_job(tiny(train_num_steps=2))
    assert spec_of(config.changed(train_num_steps=3)).start.resumes
    with pytest.raises(UserError, match=r"began from .*step-2 .* would have no effect"):
        spec_of(tiny(forced_load_path="HuggingFaceTB/SmolLM2-135M"))
    with pytest.raises(UserError, match="began from fresh weights"):
        spec_of(load_config(base, {"forced_load_path": JobFolder.of(config).root}))


def test_extending_keeps_the_export_and_the_rate_does_not_jump(tiny):
    run_job(config := tiny(train_num_steps=10, warmup_steps=4, checkpoint_interval=11))
    job = JobFolder.of(config)
    first_export = load_file(job.export / "model.safetensors")
    longer = tiny(train_num_steps=30, warmup_steps=4, checkpoint_interval=11)
    found = column(metrics := run_job(longer), "lr")
    assert_all_equal(load_file(job.root / "export-step-10/model.safetensors"), first_export)
    assert exported(job) == (30, "bfloat16")

    unbroken = column(run_job(longer.changed(job_name="unbroken")), "lr")
    assert found[9] == 0 and found[13:] == unbroken[13:]
    assert all(0 < later - earlier <= 0.0431 / 4 for earlier, later in pairwise(found[9:14]))

    assert main(["rollback", str(job.root), "--to-step", "11"]) == 0
    assert repeatable(run_job(longer)) == repeatable(metrics)

    # A job that was extended without a climb, as by an earlier release, does not begin one later.
    job.history.write_text(job.history.read_text().replace("rewarm_share", "unknown"))
    assert main(["rollback", str(job.root), "--to-step", "11"]) == 0
    assert column(run_job(longer), "lr")[11:] == unbroken[11:]


def test_a_finished_job_says_so(base, capsys):
    run_job(load_config(base))
    assert "The job has finished, at step 2. To train it" in (base / "logs/rank0.log").read_text()
    assert main(["submit", str(base), "--site=local", "--dry-run"]) == 2
    assert "has finished, at step 2" in capsys.readouterr().err


def test_a_dry_run_changes_no_job_or_sweep_that_has_begun(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # Without a cluster, squeue would look for one.
    path = write_config(tiny(job_name="grid", site="local", train_num_steps=1), tmp_path)
    (sweep := tmp_path / "sweep.toml").write_text(f'load_config = "{path}"\n[sweep]\nseed = [1]')
    assert main(["sweep", str(sweep), "--dry-run"]) == 0
    point = tmp_path / "jobs/grid/000"
    run_job(load_config(point))
    before = contents(tmp_path / "jobs")
    for command in (["submit", str(point)], ["sweep", str(sweep)]):
        assert main([*command, "--dry-run", "--train-num-steps=9"]) == 0
        assert "has begun, so a dry run leaves it as it is" in capsys.readouterr().out
    assert contents(tmp_path / "jobs") == before
    assert json.loads((point / "config.json").read_text())["train_num_steps"] == 1


def test_the_folder_has_what_the_user_wrote_apart_from_what_was_decided(tiny):
    run_job(config := tiny(warmup_steps=None))
    folder = JobFolder.of(config).root
    run_job(load_config(folder, {"train_num_steps": 7}))
    given = load_config(folder / "given-config.json")
    assert given.model_dump(exclude_unset=True) == config.model_dump(exclude_unset=True)
    assert given.warmup_steps is None and load_config(folder).warmup_steps is not None
