"""Damage, full disks, retention, slow writers, and checkpoints from someone else."""

import errno
import json
import os
import pickle
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import xxhash
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from maester.checkpoint import store
from maester.checkpoint.manifest import find_damage, require_present, write_manifest
from maester.checkpoint.state import read_state
from maester.cli import main
from maester.errors import UserError
from maester.hf.export import export_checkpoint
from maester.job.folder import JobFolder
from maester.training import saver
from tests.support.chaos import FULL_DISK, WORKER, campaign
from tests.support.compare import assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    contents,
    layout,
    metrics_of,
    repeatable,
    run_job,
    spec_of,
    train_on,
)
from tests.support.live import LiveJob, before_call, wait_until, write_config
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config

SETTINGS = layout(shard=2) | {"checkpoint_interval": 2, "train_batch_size": 4}


@pytest.fixture(scope="module")
def finished(toy, tmp_path_factory):
    config = tiny_config(toy, tmp_path_factory.mktemp("finished"), **SETTINGS)
    run_job(config)
    return config


@pytest.fixture
def job(finished, tiny):
    """A copy of a job with the checkpoints of steps 2, 4 and 6."""
    folder = JobFolder.of(tiny())
    shutil.copytree(JobFolder.of(finished).root, folder.root)
    return folder


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "flipped bit": (
        lambda folder: flip_a_bit(folder / "__1_0.distcp"),
        "__1_0.distcp has a wrong checksum",
    ),
    "truncated shard": (lambda folder: (folder / "__0_0.distcp").write_bytes(b"PK"), "has 2 bytes"),
    "missing shard": (lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
    "missing manifest": (
        lambda folder: (folder / "manifest.json").unlink(),
        "manifest.json is missing",
    ),
    "flipped state": (lambda folder: flip_a_bit(folder / "state.json"), "state.json has a wrong"),
}


def test_the_manifest_has_every_files_checksum(job):
    folder = job.checkpoint(6)
    files = {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }
    listed = json.loads(files.pop("manifest.json"))["files"]
    assert listed == {
        name: {"bytes": len(data), "xxh128": xxhash.xxh128_hexdigest(data)}
        for name, data in files.items()
    }
    assert main(["verify", str(job.root)]) == 0


@pytest.mark.parametrize("kind", DAMAGES)
def test_damage_is_caught_and_the_job_goes_on_from_the_checkpoint_before(
    job, finished, tiny, tmp_path, capsys, kind
):
    damage, message = DAMAGES[kind]
    damage(job.checkpoint(6))
    assert [
        main(["verify", str(path)]) for path in (job.root, job.checkpoint(6), job.checkpoint(4))
    ] == [1, 1, 0]
    assert message in capsys.readouterr().out
    assert main(["export", str(job.root), str(tmp_path / "out")]) == 2
    with pytest.raises(UserError, match="step-6 is damaged"):
        run_job(tiny(job_name="child", forced_load_path=job.checkpoint(6)))

    assert repeatable(run_job(tiny(**SETTINGS))) == repeatable(metrics_of(finished))
    assert_all_equal(
        *(checkpoint_tensors(each.checkpoint(6)) for each in (job, JobFolder.of(finished)))
    )
    assert "STEP 6 IS DAMAGED" in job.log(0).read_text()
    assert message in find_damage(job.checkpoints / "damaged-step-6")[0]


def test_no_flipped_bit_of_the_manifest_goes_unnoticed(job):
    path = job.checkpoint(6) / "manifest.json"
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            assert find_damage(job.checkpoint(6)), place
        except UserError as error:
            assert "Upgrade Maester" in str(error)


def test_without_a_whole_checkpoint_the_job_never_starts_over(job, tiny):
    for step in (2, 4, 6):
        flip_a_bit(job.checkpoint(step) / "__0_0.distcp")
    before = contents(job.root)
    with pytest.raises(UserError, match=r"No checkpoint in .* is valid"):
        run_job(tiny())
    assert contents(job.root) == before

    shutil.rmtree(job.export)
    for step in (2, 4, 6):
        store.set_aside(job, step)
    with pytest.raises(UserError, match="was set aside"):
        run_job(tiny())
    assert main(["verify", str(job.root)]) == 1

    shutil.rmtree(job.checkpoints)  # As a cluster's clean-up of old files does.
    before = contents(job.root)
    with pytest.raises(UserError, match="has had checkpoints"):
        run_job(tiny())
    assert contents(job.root) == before


def test_a_shard_that_rank_0_cannot_see_is_not_committed(tmp_path):
    with pytest.raises(UserError, match=r"__1_0\.distcp is missing.*share dump_dir"):
        require_present(tmp_path, {"__1_0.distcp": {"bytes": 1, "xxh128": ""}})


def test_the_old_export_stays_if_the_new_one_cannot_take_its_name(job, monkeypatch):
    def rename(path, target):
        if path.name.endswith(".partial"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, target)

    original, before = Path.rename, load_file(job.export / "model.safetensors")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(UserError, match="No space left"):
        export_checkpoint(job.checkpoint(2), job.export, "bfloat16", replace=True)
    assert_all_equal(load_file(job.export / "model.safetensors"), before)


def test_a_checkpoint_of_a_later_release_is_refused_and_stays(job, tiny):
    path = job.checkpoint(6) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade Maester"):
        run_job(tiny())
    assert job.saved_steps() == [2, 4, 6]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("where", ["index", "value"])
def test_loading_runs_no_code_from_a_checkpoint(job, tiny, tmp_path, where):
    folder, marker = job.checkpoint(6), tmp_path / "ran"
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    if where == "index":
        metadata.planner_data = Touch(marker)
    else:  # DCP would unpickle such a value.
        metadata.state_dict_metadata["model.norm.weight"] = BytesStorageMetadata()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    (folder / "index.safetensors").unlink()
    (folder / "manifest.json").unlink()
    write_manifest(folder, {})

    with pytest.raises(UserError, match=r"not allowed|not tensors"):
        run_job(tiny(job_name="child", forced_load_path=folder))
    assert main(["export", str(folder), str(tmp_path / "out")]) == 2
    assert not marker.exists()


def test_nor_from_its_tokenizer(job, tiny, tmp_path, monkeypatch):
    folder, marker = job.checkpoint(6), tmp_path / "ran"
    (folder / "tokenizer" / "tokenizer.json").rename(folder / "tokenizer" / "vocab.json")
    (folder / "tokenizer" / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    names = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "manifest.json").unlink()
    write_manifest(folder, {})
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers would ask.

    with pytest.raises(UserError, match="could not make one"):
        spec_of(tiny(job_name="child", forced_load_path=folder))
    assert not marker.exists()


def _fill_the_disk(target, victim, rank, pids):
    """From then on the kernel refuses to let a file grow, as on a full disk."""
    if rank == victim:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        before_call(target, 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


@pytest.mark.parametrize(
    ("target", "victim", "settings", "message"),
    [
        ("maester.checkpoint.store:write_parts", 1, {}, "step-8 was not saved"),
        (
            "maester.checkpoint.store:write_parts",
            0,
            {"checkpoint_async": False},
            "step-8 was not saved",
        ),
        ("maester.training.saver:export_checkpoint", 0, {}, "export"),
    ],
)
def test_a_full_disk_is_one_clear_error_and_costs_nothing_older(
    job, tiny, target, victim, settings, message
):
    exported = load_file(job.export / "model.safetensors")
    config = tiny(train_num_steps=12, checkpoint_keep_last=1, **SETTINGS, **settings)
    with LiveJob(config, partial(_fill_the_disk, target, victim)) as live:
        assert live.statuses()[0] == 2
        (error,) = [line for line in live.output().splitlines() if "Error" in line]
    assert message in error and "File too large" in error
    assert main(["verify", str(job.root)]) == 0
    assert job.saved_steps() == ([12] if message == "export" else [2, 4, 6])
    assert not list(job.root.rglob("*.partial"))
    assert_all_equal(load_file(job.export / "model.safetensors"), exported)
    assert job.read_status()["state"] == "failed"


def _train_with_a_slow_writer(world, config):
    """Each write begins only when training has gone a step further."""
    steps, write = [], saver.write_checkpoint
    before_call("maester.training.loop:Monitor.count", 0, partial(steps.append, None))

    def late(folder, world, state, *rest):
        wait_until(lambda: len(steps) > state.step or state.step == config.train_num_steps)
        write(folder, world, state, *rest)

    saver.write_checkpoint = late
    train_on(world, config)


def test_an_async_save_holds_one_step_while_training_goes_on(tiny):
    run_job(waiting := tiny(job_name="sync", checkpoint_async=False, **SETTINGS))
    run_ranks(2, _train_with_a_slow_writer, config := tiny(**SETTINGS))
    for step in (2, 4, 6):
        ours, theirs = (JobFolder.of(each).checkpoint(step) for each in (config, waiting))
        assert_all_equal(checkpoint_tensors(ours), checkpoint_tensors(theirs))
        assert read_state(ours) == read_state(theirs)


def test_retention(tiny):
    config = tiny(
        train_num_steps=11, checkpoint_interval=1, checkpoint_keep_last=2, checkpoint_keep_every=4
    )
    run_job(config)
    assert JobFolder.of(config).saved_steps() == [4, 8, 10, 11]


def test_retention_spares_a_checkpoint_while_it_is_exported(job, tiny, tmp_path):
    def export(*args, **options):
        run_job(tiny(train_num_steps=8, checkpoint_keep_last=1, **SETTINGS))
        assert job.saved_steps() == [6, 8]
        export_checkpoint(*args, **options)

    with mock.patch("maester.hf.export.export_checkpoint", export):
        assert main(["export", str(job.root), str(tmp_path / "out")]) == 0
    (mark := job.checkpoints / ".step-8.of-a-killed-export.held").touch()
    os.utime(mark, (0, 0))
    run_job(tiny(train_num_steps=9, checkpoint_keep_last=1, **SETTINGS))
    assert [path.name for path in job.checkpoints.iterdir()] == ["step-9"]


def test_a_checkpoint_that_goes_while_it_is_read_is_not_called_damaged(job, tmp_path, capsys):
    def removing(folder, *args, **kwargs):
        store.remove_checkpoints([folder])
        return find_damage(folder, *args, **kwargs)

    with mock.patch.object(store, "find_damage", removing):
        assert main(["export", str(job.root), str(tmp_path / "out")]) == 2
    with mock.patch("maester.checkpoint.manifest.find_damage", removing):
        assert main(["verify", str(job.root)]) == 0
    said = capsys.readouterr()
    assert "step-6 was removed while it was being read" in said.err
    assert "damaged" not in (said.out + said.err).replace(str(tmp_path), "").lower()


def _train_as_if_on_many_ranks(world, config):
    store.DCP_INDEX_RANKS = 1
    train_on(world, config)


def test_a_job_of_many_ranks_needs_no_dcp_index(finished, tiny):
    job = JobFolder.of(config := tiny(**SETTINGS))
    for steps in (2, 6):
        run_ranks(2, _train_as_if_on_many_ranks, config.changed(train_num_steps=steps))
    assert not list(job.checkpoints.rglob(".metadata"))
    assert main(["verify", str(job.root), "--write-dcp-index"]) == 0
    assert_all_equal(*(checkpoint_tensors(x.checkpoint(6)) for x in (job, JobFolder.of(finished))))


def _train_on_a_disk_that_lies(world, config):
    commit = store.commit_folder

    def spoil(partial, final):
        flip_a_bit(partial / "__0_0.distcp")
        commit(partial, final)

    store.commit_folder = spoil
    train_on(world, config)


def test_retention_never_removes_the_last_good_checkpoint(job, tiny):
    with pytest.raises(UserError, match="step-8 is damaged"):
        run_ranks(
            2,
            _train_on_a_disk_that_lies,
            tiny(train_num_steps=12, checkpoint_keep_last=1, **SETTINGS),
        )
    assert job.saved_steps() == [2, 4, 6, 8]


def _train_with_one_fast_clock(world, config, steps):
    """On the last rank, an hour passes in each of those steps."""
    hours = []
    saver.time = SimpleNamespace(
        monotonic=lambda: time.monotonic() + 3600 * len(hours), perf_counter=time.perf_counter
    )
    for step in steps if world.rank == world.size - 1 else []:
        before_call("maester.training.trainer:shard_batch", step, lambda: hours.append(1))
    saved, job = [], JobFolder.of(config)
    before_call("maester.training.saver:prune", 0, lambda: saved.append(job.saved_steps()))
    train_on(world, config)
    return saved


def test_all_ranks_save_when_one_clock_says_so_and_such_saves_replace_each_other(tiny):
    config = tiny(train_num_steps=9, checkpoint_interval=4, **layout(shard=2))
    before_pruning = run_ranks(2, _train_with_one_fast_clock, config, [2, 3, 4, 5, 6])[0]
    assert before_pruning[:5] == [[2], [2, 3], [3, 4], [4, 5], [4, 5, 6]]
    assert JobFolder.of(config).saved_steps() == [4, 8, 9]
    assert not list(JobFolder.of(config).checkpoints.glob(".*"))


def test_saves_by_the_clock_do_not_displace_the_last_few(tiny):
    config = tiny(train_num_steps=7, checkpoint_interval=2, checkpoint_keep_last=2)
    (before_pruning,) = run_ranks(1, _train_with_one_fast_clock, config, [5])
    assert before_pruning[2:4] == [[2, 4, 5], [2, 4, 5, 6]]


def test_a_temporary_checkpoint_stays_once_another_job_starts_from_it(tiny, tmp_path):
    run_job(tiny(job_name="trunk", train_num_steps=2))
    trunk = JobFolder.of(tiny(job_name="trunk"))
    trunk.temporary_mark(2).touch()
    branch = write_config(tiny(forced_load_path=trunk.root, site="local"), tmp_path)
    assert main(["submit", str(branch), "--dry-run"]) == 0
    run_job(tiny(job_name="trunk", train_num_steps=3))
    assert trunk.saved_steps() == [2, 3]


def test_kills_in_every_phase_change_nothing(tiny):
    done, _ = campaign(tiny, kills=22)
    assert len({phase for phase, _ in done}) >= 11 and {WORKER, FULL_DISK} <= {x for x, _ in done}
    assert {kind for _, kind in done} == {"async", "sync"}
