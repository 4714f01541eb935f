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
from tests.support.jobs import column, exported, run_job, train_on
from tests.support.live import wait_until
from tests.support.ranks import run_ranks


def wandb_records(path):
    """Yields the records of a run's log: protocol buffers in LevelDB's blocks of 32 KiB."""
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


def _train_with_broken_wandb(world, config):
    with mock.patch("wandb.init", **{"return_value.log.side_effect": OSError("no route")}):
        train_on(world, config)


def test_a_job_outlives_a_wandb_failure(tiny):
    config = tiny(enable_wandb=True, wandb_mode="offline")
    run_ranks(1, _train_with_broken_wandb, config)
    assert exported(JobFolder.of(config)) == (6, "bfloat16")
    assert JobFolder.of(config).log(0).read_text().count("no route") == 1


@pytest.mark.parametrize(
    "broken", ["side_effect", "return_value.log.side_effect", "return_value.finish.side_effect"]
)
def test_a_failure_of_any_call_is_one_warning(tmp_path, broken):
    warnings = []
    with mock.patch("wandb.init", **{broken: OSError("no route")}):
        sink = open_sinks(stored(tmp_path), 0, warnings.append)[-1]
        for step in (1, 2):
            sink.write(step, {"loss": 1.0})
        sink.close(failed=False)
    assert warnings == ["Training goes on without W&B, which failed: no route"]


def stored(tmp_path, **settings):
    """Returns the config as a submitted job reads it, with all the defaults written out."""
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


def test_samples_are_a_table(tmp_path):
    with mock.patch("wandb.init") as init:
        for sink in open_sinks(stored(tmp_path), 0, pytest.fail):
            if hasattr(sink, "write_samples"):
                sink.write_samples(7, [("Once", " upon \x1b")])
            sink.close(failed=False)
    (row,) = init.return_value.log.call_args.args
    assert (row["step"], row["samples"].data) == (7, [[7, "Once", " upon \\x1b"]])
