"""Copies of a job, links to its checkpoints, and a folder that is renamed while it runs."""

import os
import shutil
from functools import partial

import pytest

from maester.checkpoint.state import read_state
from maester.cli import main
from maester.config import load_config
from maester.errors import UserError
from maester.hf.export import export_checkpoint, new_export
from maester.job.folder import JobFolder
from maester.job.identity import identity_of
from tests.support.jobs import contents, exported, layout, metrics_of, repeatable, run_job
from tests.support.live import LiveJob, before_call
from tests.support.tiny import tiny_config

TWO_RANKS = layout(shard=2) | {"train_batch_size": 4, "checkpoint_interval": 2}
SAVES = {"checkpoint_interval": 1, "checkpoint_keep_last": 1, "train_num_steps": 2}


def trained(config):
    run_job(config)
    job = JobFolder.of(config)
    job.wandb_id.parent.mkdir()
    job.wandb_id.write_text("the run")
    return job


def further(folder):
    return load_config(folder, {"train_num_steps": 4})


@pytest.mark.parametrize("case", ["linked", "linked later", "renamed original", "no identity"])
def test_a_copy_leaves_the_originals_checkpoints_alone(tiny, tmp_path, case):
    job, scratch = JobFolder.of(config := tiny(**SAVES)), tmp_path / "scratch"
    if case == "linked later":
        run_job(config)
        job.checkpoints.rename(scratch)
        job.checkpoints.symlink_to(scratch)
    else:
        scratch.mkdir()
        job.root.mkdir(parents=True)
        job.checkpoints.symlink_to(scratch)
        run_job(config)
    if case == "no identity":
        for path in tmp_path.rglob(".identity.json"):
            path.unlink()
    copy = shutil.copytree(job.root, tmp_path / "copy", symlinks=True)
    original = job.root.rename(tmp_path / "renamed") if case == "renamed original" else job.root
    before = contents(scratch)
    with pytest.raises(
        UserError, match=f"{scratch}, which has the checkpoints of the job {job.root}"
    ):
        run_job(further(copy))
    assert main(["rollback", str(copy), "--to-step=2"]) == 2 and contents(scratch) == before
    run_job(further(original))
    assert JobFolder.of(load_config(original)).saved_steps() == [4]


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_folder_that_takes_a_renamed_jobs_name_does_not_take_its_link(tiny, tmp_path, is_copy):
    job, scratch = JobFolder.of(config := tiny(**SAVES)), tmp_path / "scratch"
    scratch.mkdir()
    job.root.mkdir(parents=True)
    job.checkpoints.symlink_to(scratch)
    run_job(config)
    original = job.root.rename(job.root.with_name("first try"))
    shutil.copytree(
        original, job.root, True, None if is_copy else shutil.ignore_patterns("*.json*")
    )
    with pytest.raises(UserError, match=f"has the checkpoints of the job {original}"):
        run_job(config)
    run_job(further(original))


def test_a_copy_becomes_a_job_of_its_own_and_a_renamed_job_stays_itself(tiny, tmp_path):
    job = trained(tiny(**SAVES))
    first = identity_of(job).id
    copy = JobFolder.of(further(shutil.copytree(job.root, tmp_path / "copy")))
    renamed = JobFolder.of(further(job.root.rename(tmp_path / "renamed")))
    results = [repeatable(run_job(further(each.root))) for each in (copy, renamed)]
    assert results[0] == results[1] and copy.saved_steps() == renamed.saved_steps() == [4]
    assert identity_of(renamed).id == first != identity_of(copy).id
    assert renamed.wandb_id.exists() and not copy.wandb_id.exists()


def test_another_jobs_checkpoint_is_not_resumed(tiny):
    job, other = trained(tiny(**SAVES)), trained(tiny(job_name="other", train_num_steps=3))
    shutil.copytree(other.checkpoint(3), job.checkpoint(3))
    with pytest.raises(UserError, match=r"step-3 was saved by another job"):
        run_job(further(job.root))


def _rename_in(place, old, new, rank, pids):
    if rank == 0:
        before_call(*place, partial(os.rename, old, new))


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    return repeatable(run_job(tiny_config(toy, tmp_path_factory.mktemp("unbroken"), **TWO_RANKS)))


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (("maester.training.trainer:shard_batch", 3), "jobs/renamed"),
        (("maester.training.trainer:unscale_and_clip", 2), "elsewhere"),
        (("maester.checkpoint.store:write_manifest", 1), "jobs/renamed"),
    ],
)
def test_a_job_whose_folder_is_renamed_saves_there_and_stops(tiny, unbroken, tmp_path, place, name):
    config = tiny(**TWO_RANKS)
    job, new = JobFolder.of(config), tmp_path / name
    with LiveJob(config, partial(_rename_in, place, job.root, new)) as live:
        assert live.statuses() == [2, 2] and f"It is now {new}" in live.output(), live.output()
    moved = JobFolder.of(load_config(new))
    assert not job.root.exists() and moved.saved_steps()[-1] == moved.read_status()["step"] > 1
    run_job(load_config(new))
    assert repeatable(metrics_of(load_config(new)))[-1] == unbroken[-1]


def test_two_exports_to_one_folder_do_not_mix(tiny):
    job = trained(tiny(train_num_steps=2, checkpoint_interval=1))
    shutil.rmtree(out := job.export)
    first = job.checkpoint(1)
    with (
        pytest.raises(UserError, match="Another export has written"),
        new_export(first, read_state(first), out, "float32", replace=False),
    ):
        export_checkpoint(job.checkpoint(2), out, "bfloat16")
    assert exported(job) == (2, "bfloat16") and not [*job.root.glob(".export*")]
