"""Mirrors: what they hold at every moment, and what can be done with one."""

import json
import os
import shutil
import signal
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch

from maester.checkpoint import mirror as mirrors
from maester.checkpoint.manifest import find_damage
from maester.checkpoint.mirror import Mirror, restore_from_mirror
from maester.checkpoint.store import require_own_checkpoints
from maester.config import load_config
from maester.config.loading import save_config
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.job.history import History
from maester.job.identity import claim, identity_of
from maester.job.lock import JobLock
from maester.training.rollback import roll_back
from tests.support.commands import outcome, printed
from tests.support.jobs import checkpoint_tensors, layout, metrics_of, repeatable, run_job
from tests.support.live import LiveJob, wait_until, write_config
from tests.support.paths import ROOT
from tests.support.tiny import tiny_config


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    config = tiny_config(toy, tmp_path_factory.mktemp("unbroken"), checkpoint_interval=2)
    run_job(config)
    return config


def steps_in(folder):
    return sorted(int(x.parent.name[5:]) for x in folder.glob("checkpoints/*/manifest.json"))


def assert_same_end(config, unbroken):
    ours, theirs = (checkpoint_tensors(JobFolder.of(x).checkpoint(6)) for x in (config, unbroken))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[x], theirs[x]) for x in ours)
    assert repeatable(metrics_of(config)) == repeatable(metrics_of(unbroken))


def test_a_job_killed_in_uploads_and_purged_ends_as_an_undisturbed_one(store, tiny, unbroken):
    """Each start is killed at one request, which arrives all the same, and loses its folder."""
    mirror = f"s3://{store.bucket}/runs"
    config = tiny(checkpoint_mirror=mirror, checkpoint_interval=2, job_name="team/job")
    mirrored, root = store.folder / "runs/team/job", JobFolder.of(config).root
    for step, name, expected in [(2, "distcp", []), (2, "manifest", [2]), (4, "state.json", [2])]:
        with LiveJob(config, _wait_for_each_upload) as job:

            def kill(method, target, job=job, step=step, name=name):
                if method == "PUT" and f"step-{step}/" in target and name in target:
                    with suppress(ProcessLookupError):
                        os.kill(job.pids[0], signal.SIGKILL)

            store.fault = kill
            assert job.statuses() == [-signal.SIGKILL], job.output()
        wait_until(lambda expected=expected: steps_in(mirrored) == expected)
        shutil.rmtree(root)
    store.reset()
    run_job(config)
    assert_same_end(config, unbroken)
    assert [x["step"] for x in History(JobFolder.of(config)).events if "ranks" in x][-1] == 3
    assert steps_in(mirrored) == [2, 4, 6]
    assert mirrors.mirror_url(load_config(root)) == f"{mirror}/team/job"


def _wait_for_each_upload(rank, pids):
    """Holds each save until the one before is in the mirror, as a real run's long steps would."""
    from maester.training.saver import Saver

    done, start, send = set(), Saver.start, Mirror._send_checkpoint

    def sending(mirror, copy, step):
        result = send(mirror, copy, step)
        done.add(step)
        return result

    def starting(saver, *arguments, **options):
        saver.wait()
        wait_until(lambda: done >= set(saver._job.saved_steps()))
        start(saver, *arguments, **options)

    Saver.start, Mirror._send_checkpoint = starting, sending


class _Killed(Exception):
    pass


def test_no_cut_in_an_update_leaves_a_mirror_that_resumes_wrongly(unbroken, tmp_path):
    """After a rollback from step 6 to 2, the job has saved another step 4, and keeps only that."""
    config = load_config(shutil.copytree(JobFolder.of(unbroken).root, tmp_path / "jobs/job"))
    run_job(config.changed(checkpoint_mirror=str(tmp_path / "before")))
    roll_back(config, 2, 1)
    config = config.changed(train_num_steps=4, checkpoint_keep_last=1)
    run_job(config)
    job = replace(JobFolder.of(config), id=identity_of(JobFolder.of(config)).id)
    new = (job.checkpoint(4) / "manifest.json").read_bytes()
    found = []
    for allowed in count():
        place, calls = tmp_path / f"cut-{allowed}", count()
        shutil.copytree(tmp_path / "before", place / "mirror")

        def limited(write, calls=calls, allowed=allowed):
            def call(*arguments):
                if next(calls) >= allowed:
                    raise _Killed
                write(*arguments)

            return call

        writes = {name: limited(getattr(mirrors, name)) for name in ("upload", "remove")}
        with mock.patch.multiple(mirrors, **writes), suppress(_Killed):
            mirror = Mirror(str(place / "mirror/job"), job, print)
            mirror.claim()
            mirror.update(config)
        fresh = config.changed(dump_dir=str(place), checkpoint_mirror=str(place / "mirror"))
        restore_from_mirror(fresh, lambda: None, print)
        (step,) = (restored := JobFolder.of(fresh)).saved_steps()
        assert not find_damage(restored.checkpoint(step))
        is_new = (restored.checkpoint(step) / "manifest.json").read_bytes() == new
        assert step == 2 or is_new == bool(History(restored).rollbacks)
        found.append((step, is_new))
        if next(calls) <= allowed:
            break
    assert list(dict.fromkeys(found)) == [(6, False), (4, False), (2, False), (4, True)]
    assert os.listdir(place / "mirror/job/checkpoints") == ["step-4"]  # noqa: PTH208


@pytest.mark.parametrize("scheme", ["gs", "folder"])
def test_retention_holds_there_and_a_damaged_checkpoint_is_passed_over_on_another_layout(
    store, tiny, unbroken, scheme
):
    mirror = f"gs://{store.bucket}" if scheme == "gs" else store.folder
    keep = {"checkpoint_interval": 1, "checkpoint_keep_last": 2, "checkpoint_keep_every": 3}
    config = tiny(checkpoint_mirror=mirror, **keep)
    run_job(config)
    job, mirrored = JobFolder.of(config), store.folder / "default_job"
    assert steps_in(mirrored) == job.saved_steps() == [3, 5, 6]
    assert json.loads((mirrored / "status.json").read_text())["state"] == "finished"

    shutil.rmtree(job.root)
    weights = mirrored / "checkpoints/step-6/__0_0.distcp"
    weights.write_bytes(weights.read_bytes()[::-1])
    metrics = run_job(tiny(checkpoint_mirror=mirror, **keep, **layout(shard=2)))
    expected = [line["loss"] for line in metrics_of(unbroken)]
    assert [line["loss"] for line in metrics] == pytest.approx(expected, rel=1e-5)
    assert History(job).events[-1]["step"] == 6
    assert steps_in(mirrored) == [3, 5, 6] and not find_damage(weights.parent)


def test_a_mirror_is_one_jobs_and_gets_no_damaged_checkpoint(unbroken, tiny, tmp_path):
    config = load_config(shutil.copytree(JobFolder.of(unbroken).root, tmp_path / "a/default_job"))
    config = config.changed(checkpoint_mirror=str(tmp_path / "mirror"))
    job = JobFolder.of(config)
    (job.checkpoint(4) / "__0_0.distcp").write_bytes(b"")
    run_job(config)
    assert steps_in(tmp_path / "mirror/default_job") == [2, 6]

    run_job(other := tiny(seed=1, train_num_steps=2))
    with pytest.raises(UserError, match="has the checkpoints of another job"):
        restore_from_mirror(other.changed(checkpoint_mirror=config.checkpoint_mirror), print, print)
    run_job(config.changed(dump_dir=str(tmp_path / "b"), train_num_steps=7))
    first = Mirror(mirrors.mirror_url(config), replace(job, id=identity_of(job).id), print)
    with pytest.raises(UserError, match="Another job has taken it over"):
        first.update(config)
    with pytest.raises(UserError, match="leads into the job's own folder"):
        mirrors.mirror_url(config.changed(checkpoint_mirror=config.dump_dir))


@pytest.fixture
def mirrored(unbroken, tmp_path):
    """Returns the config of a copy of the unbroken job, which has filled its mirror."""
    config = load_config(shutil.copytree(JobFolder.of(unbroken).root, tmp_path / "a/job"))
    config = config.changed(checkpoint_mirror=str(tmp_path / "mirror"))
    claim(JobFolder.of(config))
    mirror_of(config).claim()
    mirror_of(config).update(config)
    return config


def mirror_of(config):
    job = JobFolder.of(config)
    return Mirror(mirrors.mirror_url(config), replace(job, id=identity_of(job).id), print)


def restore(config):
    restore_from_mirror(config, lambda: None, print)
    return JobFolder.of(config)


def test_another_jobs_rollback_undoes_nothing_in_the_mirror(mirrored, tmp_path):
    other = load_config(shutil.copytree(tmp_path / "a/job", tmp_path / "b/job"))
    shutil.rmtree(JobFolder.of(other).checkpoint(6))  # It was copied before that step.
    roll_back(other, 2, 0)
    with pytest.raises(UserError, match="has the checkpoints of another job"):
        restore(other.changed(checkpoint_mirror=mirrored.checkpoint_mirror))
    assert steps_in(tmp_path / "mirror/job") == [2, 4, 6]


def test_a_restored_job_rolls_back_to_a_step_that_only_the_mirror_has(mirrored, tmp_path):
    shutil.rmtree(tmp_path / "a")
    assert restore(mirrored).saved_steps() == [6]
    roll_back(mirrored, 2, 1)
    assert restore(mirrored).saved_steps() == [2]
    mirror_of(mirrored).claim()
    assert steps_in(tmp_path / "mirror/job") == [2]


def test_a_folder_that_was_copied_by_hand_keeps_what_followed_its_rollbacks(mirrored, tmp_path):
    job = JobFolder.of(mirrored)
    History(job).record_rollback(2, 0, 0, 3)
    shutil.copy(job.history, tmp_path / "mirror/job")
    (tmp_path / "mirror/job/mirror.json").unlink()
    mirror_of(mirrored).claim()
    assert steps_in(tmp_path / "mirror/job") == [2, 4, 6]


def test_what_a_purge_or_a_flipped_bit_has_taken_comes_back(mirrored, unbroken):
    job = JobFolder.of(mirrored)
    history = History(job).events
    job.history.unlink()
    for step in (2, 4):
        shutil.rmtree(job.checkpoint(step))
    weights = job.checkpoint(6) / "__0_0.distcp"
    weights.write_bytes(weights.read_bytes()[::-1])
    run_job(mirrored)
    assert_same_end(mirrored, unbroken)
    assert History(job).events[: len(history)] == history
    assert History(job).periods[-1].step == 7


def test_a_folder_that_kept_only_its_identity_takes_the_checkpoint_as_its_own(mirrored, tmp_path):
    elsewhere = mirrored.changed(dump_dir=str(tmp_path / "b"))
    (tmp_path / "b/job").mkdir(parents=True)
    claim(JobFolder.of(elsewhere))
    require_own_checkpoints(job := restore(elsewhere))
    assert job.saved_steps() == [6]


def test_a_running_job_keeps_its_mirror_and_one_that_has_lost_it_commits_nothing(
    mirrored, tmp_path
):
    job, elsewhere = JobFolder.of(mirrored), mirrored.changed(dump_dir=str(tmp_path / "b"))
    save_config(mirrored, tmp_path / "mirror/job")
    with closing(JobLock(job)) as lock:
        lock.take()
        with pytest.raises(UserError, match=r"a/job is running, and writes to"):
            restore(elsewhere)

    shutil.rmtree(tmp_path / "mirror/job/checkpoints/step-6")
    restore(elsewhere)
    send = mirrors.for_each

    def taken_over_meanwhile(*arguments):
        send(*arguments)
        mirror_of(elsewhere).claim()

    with (
        mock.patch.object(mirrors, "for_each", taken_over_meanwhile),
        pytest.raises(UserError, match="Another job has taken it over"),
    ):
        mirror_of(mirrored).update(mirrored)
    assert steps_in(tmp_path / "mirror/job") == [2, 4]


def test_a_checkpoint_from_the_midst_of_bad_steps_replaces_none_in_the_mirror(mirrored, tmp_path):
    for step in (2, 4):
        shutil.rmtree(JobFolder.of(mirrored).checkpoint(step))
    path = tmp_path / "mirror/job/checkpoints/step-6/state.json"
    state = json.loads(path.read_text())
    for streak, expected in [(1, [2, 4, 6]), (0, [6])]:
        state["step_guard"]["streak"] = streak
        path.write_text(json.dumps(state))
        mirror_of(mirrored).update(mirrored.changed(checkpoint_keep_last=1))
        assert steps_in(tmp_path / "mirror/job") == expected


def test_the_check_of_access_keeps_the_users_folder_and_names_a_missing_bucket(
    store, tiny, tmp_path
):
    (tmp_path / "mirror").mkdir()
    restore(tiny(checkpoint_mirror=tmp_path / "mirror"))
    assert (tmp_path / "mirror").exists()
    with pytest.raises(UserError, match="its bucket does not exist"):
        restore(tiny(checkpoint_mirror="s3://misspelt"))


def test_a_job_that_is_killed_in_its_last_upload_has_not_finished(store, tiny):
    config = tiny(checkpoint_mirror=f"s3://{store.bucket}", train_num_steps=1)
    with LiveJob(config) as job:

        def kill(method, target):
            if method == "PUT" and "distcp" in target:
                wait_until(lambda: job.folder.read_status()["step"] == 1)
                os.kill(job.pids[0], signal.SIGKILL)

        store.fault = kill
        assert job.statuses() == [-signal.SIGKILL], job.output()
    assert job.folder.read_status()["state"] == "running"


def test_a_restored_job_keeps_the_teacher_and_the_start_that_it_had_by_a_url(
    store, unbroken, tiny, tmp_path
):
    theirs = shutil.copytree(JobFolder.of(unbroken).root, store.folder / "job") / "checkpoints"
    (theirs / "step-6").rename(tmp_path / "step-6")
    url = f"s3://{store.bucket}/job"
    settings = {"forced_load_path": url, "distillation": {"teacher": url}, "train_num_steps": 1}
    run_job(config := tiny(None, checkpoint_mirror=tmp_path / "mirror", **settings))
    (tmp_path / "step-6").rename(theirs / "step-6")
    run_job(config := config.changed(dump_dir=str(tmp_path / "elsewhere"), train_num_steps=2))
    teacher = JobFolder.of(config).saved_config().distillation.teacher
    assert teacher.startswith(config.dump_dir) and teacher.endswith("step-4")


def test_a_failing_mirror_stops_no_step_and_the_job_is_finished_only_with_it(store, tiny):
    config = tiny(checkpoint_mirror=f"s3://{store.bucket}", checkpoint_interval=2)
    store.fault = lambda method, target: 403 if "step-" in target else None
    with pytest.raises(UserError, match=r"has made its last step, but s3://.* is not up to date"):
        run_job(config)
    job = JobFolder.of(config)
    assert job.saved_steps() == [2, 4, 6] and job.read_status()["state"] == "stopped"
    store.reset()
    run_job(config)
    assert steps_in(store.folder / "default_job") == [2, 4, 6]
    assert job.read_status()["state"] == "finished"


def test_commands_and_starting_weights_take_a_url(store, unbroken, tiny, toy, tmp_path):
    local = JobFolder.of(unbroken).root
    shutil.copytree(local, store.folder / "job")
    (store.folder / "job/checkpoints/step-8").mkdir()  # An upload is under way.
    (store.folder / "job/checkpoints/step-8/state.json").write_text("{}")
    url = f"s3://{store.bucket}/job"
    theirs, ours = (json.loads(printed("status", each, "--json")) for each in (url, local))
    assert theirs.pop("logged_seconds_ago") <= ours.pop("logged_seconds_ago")
    assert theirs == ours | {"saved_seconds_ago": None}
    assert printed("verify", url).count(": whole") == 3
    scoring = [f"--dataset.eval-dirs={toy / 'held-out'}"]
    scores = [
        json.loads(printed("eval", *words, *scoring))["eval/held-out/loss"]
        for words in ([url, f"--dump-dir={tmp_path / 'jobs'}"], [local])
    ]
    assert scores[0] == scores[1]
    for source, out in [(url, "remote"), (local, "local")]:
        printed("export", f"{source}/checkpoints/step-4", tmp_path / out, "--average-last=2")
    exports = [(tmp_path / out / "model.safetensors").read_bytes() for out in ("remote", "local")]
    assert exports[0] == exports[1] and not list(tmp_path.glob(".fetched*"))

    for number, inner in enumerate(["", "/export"]):
        configs = [
            tiny(None, forced_load_path=f"{x}{inner}", job_name=f"{number}{y}", train_num_steps=1)
            for x, y in [(url, "remote"), (local, "local")]
        ]
        assert repeatable(run_job(configs[0])) == repeatable(run_job(configs[1]))
    store.reset()
    assert len(run_job(configs[0].changed(train_num_steps=2))) == 2 and not store.requests

    (store.folder / "job/checkpoints/step-2/state.json").write_text("{}")
    status, output, _ = outcome("verify", f"{url}/checkpoints/step-2")
    assert status == 1 and "DAMAGED" in output


@pytest.mark.slow
def test_a_sweep_whose_folder_is_gone_keeps_its_points_numbers(tiny, tmp_path):
    base = write_config(tiny(train_num_steps=1, checkpoint_mirror=tmp_path / "mirror"), tmp_path)

    def sweep(seeds):
        (tmp_path / "s.toml").write_text(f'load_config = "{base}"\n[sweep]\nseed = {seeds}')
        printed("sweep", tmp_path / "s.toml", "--local", "--nproc=1")

    sweep([2])
    shutil.rmtree(tmp_path / "jobs")
    sweep([1, 2])
    mirrored = tmp_path / "mirror/default_job"
    assert [load_config(mirrored / name).seed for name in ("000", "001")] == [2, 1]
    assert steps_in(mirrored / "000") == steps_in(mirrored / "001") == [1]


def test_a_mirror_of_version_1_is_restored(tiny, tmp_path):
    mirrored = shutil.copytree(ROOT / "tests/fixtures/format-3/fresh", tmp_path / "default_job")
    shutil.copy(ROOT / "tests/fixtures/mirror-1.json", mirrored / "mirror.json")
    restore_from_mirror(tiny(checkpoint_mirror=tmp_path), lambda: None, print)
    assert JobFolder.of(tiny()).saved_steps() == [3]
