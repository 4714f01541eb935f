"""`maester tune`"""

import os
import re
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
import torch

from maester.autotune.options import FLOAT8, FRUGAL, changes_to_try, work_of
from maester.autotune.search import search
from maester.autotune.supervisor import CUT_SHORT
from maester.autotune.trial import OUT_OF_MEMORY, Outcome, _step_seconds
from maester.cli import main
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.training.trainer import Trainer
from tests.support.commands import outcome
from tests.support.jobs import contents, estimate_for, layout, run_job, spec_of
from tests.support.live import write_config
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("on_the_cpu")

# A microbatch of 1 is slow. With one of 4, rank 1 runs out of memory, and rank 0 waits for it.
PLUGIN = """
import time
import torch.distributed as dist
from maester import plugins
from maester.autotune import options, trial

trial._MOST_ROUNDS = 2
trial.changes_to_try = lambda *args: [
    each for each in options.changes_to_try(*args) if "train_batch_size" in each
]

@plugins.register_objective("picky")
class Picky(plugins.Objective):
    def loss(self, model, microbatch):
        size = len(microbatch["labels"])
        if size == 4 and dist.get_rank() == 1:
            raise MemoryError
        time.sleep(0.5 * (size == 1))
        return model.cross_entropy(microbatch)
"""

# As each rank 0 starts, and before it listens, another program gets its port if that is free.
SQUATTER = """
import os, socket

if os.environ.get("RANK") == "0":
    squatter = socket.socket()
    with open(f"{__file__}.ports", "a") as tried:
        print(os.environ["MASTER_PORT"], file=tried)
    try:
        squatter.bind(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    except OSError:
        pass
"""

AT_THE_IMPORT_OF_TORCH = """
import os, sys
from maester.cli import main

def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(repr(os.environ["CUDA_VISIBLE_DEVICES"]), flush=True)
        os._exit(0)

sys.addaudithook(watch)
main()
"""


def tune(*words):
    command = [sys.executable, "-m", "maester", "tune", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_prints_the_fastest_survives_running_out_and_leaves_the_job_alone(
    tiny, tmp_path, monkeypatch
):
    (plugin := tmp_path / "picky.py").write_text(PLUGIN)
    run_job(config := tiny(**layout(shard=2), train_num_steps=1))
    job = JobFolder.of(config).root
    before = contents(job.parent)
    can_reserve_ports = sys.platform == "linux"
    if can_reserve_ports:  # No other program may get the port of the ranks or of a trial.
        (tmp_path / "sitecustomize.py").write_text(SQUATTER)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = tune(job, "--nproc=2", "--plugins", plugin, "--objective=picky")
    assert done.returncode == 0 and "crashed" not in done.stdout, done.stdout + done.stderr
    if can_reserve_ports:  # The command has a port, and so has each of its three trials.
        assert len((tmp_path / "sitecustomize.py.ports").read_text().split()) == 4
    speeds = dict(x[::-1] for x in re.findall(r"^# +([\d,]+) +[\d.]+  (.*)", done.stdout, re.M))
    assert max(speeds, key=lambda x: int(speeds[x].replace(",", ""))) == "train_batch_size = 2"
    assert "none" in speeds and "train_batch_size = 4: ran out of memory" in done.stdout
    best = tomllib.loads(done.stdout)
    assert best == {"train_batch_size": 2, "global_batch_size": 8, "gradient_accumulation_steps": 2}
    assert contents(job.parent) == before and spec_of(config.changed(**best))


def test_a_bad_config_is_refused_as_in_training(tiny, tmp_path, capsys):
    path = write_config(tiny(dataset={"data_dirs": [tmp_path / "nothing"]}), tmp_path)
    status, _, errors = outcome("tune", path)
    assert status == 2 and "nothing" in errors and "Traceback" not in errors
    status, output, errors = outcome("tune", path, "--device=xla")
    assert status == 2 and "torch-xla" in errors and "Traceback" not in errors
    assert "Tokens/s" in output  # Only the trial has asked for that device.
    for minutes in ("0", "nan", "soon"):
        assert main(["tune", str(path), f"--minutes={minutes}"]) == 2
        assert "--minutes: should be a number above 0" in capsys.readouterr().err


def test_the_gpus_are_hidden_before_torch_is_imported(tiny, tmp_path):
    command = [sys.executable, "-c", AT_THE_IMPORT_OF_TORCH, "tune", write_config(tiny(), tmp_path)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    assert subprocess.check_output(command, env=environment, text=True) == "''\n"


def _timed_by_microbatches(world, config):
    """On a clock by which a microbatch takes 1 s, and the rest of a step 10."""
    trainer, clock = Trainer(spec_of(config), world), [0]

    trainer.train_step = lambda batch: clock.append(clock[-1] + len(batch["labels"]) + 10)
    with mock.patch("time.perf_counter", lambda: clock[-1]):
        return _step_seconds(trainer, world), clock[-1]


@pytest.mark.parametrize(("microbatches", "spent"), [(4, 12 + 14), (64, 12 + 12 + 16)])
def test_a_long_step_is_timed_from_two_short_ones(tiny, microbatches, spent):
    config = tiny(global_batch_size=microbatches)
    assert run_ranks(1, _timed_by_microbatches, config) == [(microbatches + 10, spent)]


def scripted(changes, outcome_of):
    def run(applied, known, must_fit):
        found = outcome_of(applied)
        if isinstance(found, str):
            return Outcome(found)
        return Outcome(tokens_per_second=found, work=str(applied), changes=changes)

    return run


def test_each_change_is_tried_on_the_best_so_far_and_float8_only_reported(tiny):
    changes = [{"ac_mode": "auto"}, {"enable_liger": True}, {"train_batch_size": 2}, FLOAT8]
    gains = {"ac_mode": 2, "enable_liger": -1, "train_batch_size": 3, "enable_float8": 15}
    best, remarks = search(tiny(), scripted(changes, lambda x: 10 + sum(gains[k] for k in x)))
    assert best.changes == {"ac_mode": "auto", "train_batch_size": 2}
    assert remarks == ["# enable_float8 is 2.00 times as fast, but changes the run."]


def test_a_config_that_does_not_fit_starts_from_frugal_settings(tiny):
    def outcome_of(applied):
        return {"full": 5, "selective": 6, "auto": CUT_SHORT}.get(
            applied.get("ac_mode"), OUT_OF_MEMORY
        )

    changes = [{"ac_mode": mode} for mode in ("none", "selective", "auto")]
    best, remarks = search(tiny(), scripted(changes, outcome_of))
    assert tiny().changed(**best.changes) == tiny().changed(**FRUGAL | {"ac_mode": "selective"})
    assert "--minutes" in remarks[0]
    with pytest.raises(UserError, match=r"was cut short\. Raise --minutes"):
        search(tiny(), scripted([], lambda _: CUT_SHORT))


def test_it_tries_only_settings_for_speed_and_knows_a_repeat(tiny):
    config = tiny("qwen3_moe", **layout(shard=2, expert=2))
    changes = changes_to_try(estimate := estimate_for(config), torch.device("cpu"))
    assert {name for change in changes for name in change} - {"enable_liger"} == {
        "ac_mode",
        "fsdp_reshard_after_forward",
        "train_batch_size",
        "gradient_accumulation_sync_each_step",
        "expert_parallel_chunks",
        "loss_chunk_tokens",
    }
    auto, full = (estimate_for(config.changed(ac_mode=mode)) for mode in ("auto", "full"))
    assert work_of(auto) == work_of(estimate) != work_of(full)
