import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from maester.cluster.sweep import write_sweep
from maester.config import Config, load_config
from maester.config.loading import save_config
from maester.job.folder import JobFolder
from maester.monitor import wandb as wandb_sink
from maester.monitor.sinks import open_sinks
from maester.monitor.wandb_files import mend
from tests.monitor.test_full_disk import room_for
from tests.support.jobs import column, exported, run_job, train_on
from tests.support.live import wait_until
from tests.support.ranks import run_alone, run_ranks


def wandb_records(path):
    """A run's transaction log: protocol buffers in LevelDB's blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 < 7:
            place += -place % 32768
        _, length, kind = struct.unpack_from("<IHB", data, place)
        record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(record)
            record = b""
    assert place == len(data) and not record, "It is torn, and a sync would stop here."


def wandb_run(path):
    return next(record.run for record in wandb_records(path) if record.HasField("run"))


def wandb_history(path):
    rows = filter(None, (record.history.item for record in wandb_records(path)))
    return [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in row} for row in rows]


def test_the_wandb_client_records_one_run_across_a_restart(tiny):
    names = {"wandb_entity": "team", "wandb_project": "toys"}
    config = tiny(enable_wandb=True, wandb_mode="offline", checkpoint_interval=4, **names)
    run_job(config)
    shutil.rmtree(JobFolder.of(config).checkpoint(6))
    losses = column(run_job(config), "loss")
    files = sorted(JobFolder.of(config).root.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    for run in map(wandb_run, files):  # Without `resume`, a sync would drop the second's rows.
        assert (run.entity, run.project, run.run_group, run.resume) == ("team", "toys", "", True)
    rows = [row for path in files for row in wandb_history(path)]
    assert column(rows, "step") == [1, 2, 3, 4, 5, 6, 5, 6]
    assert column(rows, "loss") == losses + losses[4:]


def _train_with_broken_wandb(world, config, broken):
    failure = {broken: OSError("no route")}
    with mock.patch("wandb.init", **failure):
        train_on(world, config)


@pytest.mark.parametrize(
    "broken", ["side_effect", "return_value.log.side_effect", "return_value.finish.side_effect"]
)
def test_a_wandb_failure_is_one_warning(tiny, broken):
    config = tiny(enable_wandb=True, wandb_mode="offline")
    run_ranks(1, _train_with_broken_wandb, config, broken)
    assert exported(JobFolder.of(config)) == (6, "bfloat16")
    assert JobFolder.of(config).log(0).read_text().count("no route") == 1


def stored(tmp_path, **settings):
    """As a submitted job reads its settings: with all the defaults written out."""
    (folder := tmp_path / "job").mkdir()
    save_config(Config(dump_dir=tmp_path, job_name="job", enable_wandb=True, **settings), folder)
    return load_config(folder)


def given_to_init(config):
    with mock.patch("wandb.init") as init:
        for sink in open_sinks(config, 0, pytest.fail):
            sink.close(failed=False)
    return init.call_args and init.call_args.kwargs


@pytest.mark.parametrize(
    ("settings", "variables", "expected"),
    [
        ({}, {}, (None, "default-project")),
        ({}, {"WANDB_MODE": "offline", "WANDB_PROJECT": "a"}, ("offline", "a")),
        (
            {"wandb_mode": "offline", "wandb_project": "b"},
            {"WANDB_MODE": "disabled", "WANDB_PROJECT": "a"},
            ("offline", "b"),
        ),
        ({}, {"WANDB_MODE": "disabled"}, None),
    ],
)
def test_variables_beat_defaults_but_not_settings(
    tmp_path, monkeypatch, settings, variables, expected
):
    monkeypatch.delenv("WANDB_MODE")
    with mock.patch.dict(os.environ, variables):
        given = given_to_init(stored(tmp_path, **settings))
    assert (given and (given["mode"], given["project"])) == expected


def test_a_sweeps_points_are_one_group(tiny, tmp_path, monkeypatch):
    (path := tmp_path / "grid.toml").write_text("[sweep]\nseed = [1, 2]")
    settings = tiny(job_name="seeds", enable_wandb=True).model_dump(exclude_unset=True)
    configs = write_sweep(str(path), settings, 1, None, print, print)[0].configs()
    given = list(map(given_to_init, configs))
    assert [(x["group"], x["name"]) for x in given] == [("seeds", "000"), ("seeds", "001")]
    assert given[0]["id"] != given[1]["id"]
    monkeypatch.setenv("WANDB_RUN_GROUP", "mine")
    assert given_to_init(configs[0])["group"] == "mine"


@pytest.mark.parametrize(
    "stuck", ["side_effect", "return_value.log.side_effect", "return_value.finish.side_effect"]
)
def test_a_client_that_never_answers_is_left_behind(tmp_path, stuck):
    warnings, over, before = [], threading.Event(), set(threading.enumerate())
    limits = ["_LOGIN_SECONDS", "_INIT_SECONDS", "_FINISH_SECONDS", "_GRACE_SECONDS"]
    with (
        mock.patch("wandb.init", **{stuck: lambda *_, **__: over.wait(30)}),
        mock.patch.multiple(wandb_sink, **dict.fromkeys(limits, 0.1)),
    ):
        sink = open_sinks(stored(tmp_path), 0, warnings.append)[-1]
        sink.write(1, {"loss": 1.0})
        sink.close(failed=False)
        over.set()
        # Else its thread might yet reach the real client.
        wait_until(lambda: "wandb" not in {each.name for each in {*threading.enumerate()} - before})
    assert len(warnings) == 1 and "did not finish" in warnings[0]


_WITH_A_FROZEN_SERVICE = """
import os, pathlib, signal, sys
from maester.config import load_config
from maester.monitor import wandb

sink = wandb.WandB(load_config(sys.argv[1]), print)
threads = pathlib.Path("/proc/self/task").glob("*/children")
(service,) = (pid for each in threads for pid in each.read_text().split())
pathlib.Path(sys.argv[1], "pid").write_text(service)
os.kill(int(service), signal.SIGSTOP)
wandb._FINISH_SECONDS, wandb._GRACE_SECONDS = 0, 1
sink.close(failed=False)
"""


@pytest.mark.skipif(not list(Path("/proc/self/task").glob("*/children")), reason="Needs Linux")
def test_python_exits_though_the_clients_service_is_frozen(tmp_path):
    root = JobFolder.of(stored(tmp_path, wandb_mode="offline")).root
    with (tmp_path / "out").open("w") as out:
        try:
            command = [sys.executable, "-c", _WITH_A_FROZEN_SERVICE, root]
            subprocess.run(command, stdout=out, stderr=out, timeout=60, check=True)
        finally:
            os.kill(int((root / "pid").read_text()), signal.SIGKILL)
    assert "did not finish" in (tmp_path / "out").read_text()


def _log_around_a_full_disk(config):
    warnings = []
    sink = wandb_sink.WandB(config, warnings.append)
    with room_for(50_000):
        sink.write(1, {"loss": 1.0})
        wait_until(lambda: warnings)
    sink.write(2, {"loss": 2.0})
    sink.close(failed=False)
    return warnings


def test_an_offline_run_goes_on_in_a_new_file_after_a_full_disk(tmp_path):
    config = stored(tmp_path, wandb_mode="offline")
    (warning,) = run_alone(_log_around_a_full_disk, config)
    files = sorted(JobFolder.of(config).root.glob("wandb/offline-run-*/*.wandb"))
    assert "File too large" in warning and files[0].name == files[1].name
    assert [column(wandb_history(path), "step") for path in files] == [[], [2]]


def _log_rows(config, sizes):
    sink = wandb_sink.WandB(config, pytest.fail)
    for step, size in enumerate(sizes, 1):
        sink.write(step, {f"metric_{number}": 0.5 for number in range(size)})
    sink.close(failed=False)


def test_a_restart_mends_the_file_that_a_kill_has_torn(tmp_path):
    config = stored(tmp_path, wandb_mode="offline")
    run_alone(_log_rows, config, [10, 4000, 10])  # The second row spans blocks.
    (path,) = JobFolder.of(config).root.glob("wandb/offline-run-*/*.wandb")
    whole, records = path.read_bytes(), list(wandb_records(path))
    counts = set()
    for size in [0, 3, 7, *range(50, len(whole), 1999), *range(2**15 - 8, 2**15 + 8), len(whole)]:
        path.write_bytes(whole[:size])
        mend(path)
        kept = list(wandb_records(path)) if path.exists() else []
        assert kept == records[: len(kept)] and path.exists() == any(
            x.HasField("run") for x in kept
        )
        counts.add(len(kept))
    assert {0, len(records)} < counts and path.read_bytes() == whole

    path.write_bytes(whole[:-1])
    run_alone(_log_rows, config, [])
    assert list(wandb_records(path)) == records[:-1]


def test_samples_are_a_table(tmp_path):
    with mock.patch("wandb.init") as init:
        for sink in open_sinks(stored(tmp_path), 0, pytest.fail):
            if hasattr(sink, "write_samples"):
                sink.write_samples(7, [("Once", " upon \x1b")])
            sink.close(failed=False)
    (row,) = init.return_value.log.call_args.args
    assert (row["step"], row["samples"].data) == (7, [[7, "Once", " upon \\x1b"]])
