"""`maester.train`, from a user's own script."""

import json
import os
import signal
import subprocess
import sys

import pytest

import maester
from maester.job.folder import JobFolder
from tests.support.commands import torchrun_on_two_ranks
from tests.support.jobs import column, layout, metrics_of, repeatable, run_job
from tests.support.live import before_call, write_config
from tests.support.ranks import run_alone

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SCRIPT = """
import json, sys
import maester
from maester.config import load_config

def main():
    for steps in (3, 6):
        result = maester.train(load_config(sys.argv[1], {"train_num_steps": steps}))
        exported = json.loads((result.folder / "export/maester.json").read_text())["step"]
        sys.stdout.write(f"result {result.step} {result.finished} {exported}\\n")

"""


def test_under_torchrun_it_trains_and_resumes_in_one_script(tiny, tmp_path):
    config = tiny(scheduler="constant", dataset={"num_data_workers": 1}, **layout(shard=2))
    (script := tmp_path / "mine.py").write_text(SCRIPT + "if __name__ == '__main__':\n    main()")
    done = torchrun_on_two_ranks(script, write_config(config, tmp_path))
    assert done.returncode == 0, done.stderr
    results = sorted(line for line in done.stdout.splitlines() if line.startswith("result"))
    assert results == ["result 3 True 3"] * 2 + ["result 6 True 6"] * 2
    assert repeatable(metrics_of(config)) == repeatable(run_job(config.changed(job_name="other")))


def test_a_script_without_a_main_guard_is_told_so(tiny, tmp_path):
    (script := tmp_path / "mine.py").write_text(SCRIPT + "main()")
    path = write_config(tiny(dataset={"num_data_workers": 1}), tmp_path)
    done = subprocess.run([sys.executable, script, path], capture_output=True, text=True)
    assert done.returncode and 'under `if __name__ == "__main__":`' in done.stderr


def _interrupted_and_resumed(path):
    handler = signal.getsignal(signal.SIGINT)
    before_call("maester.training.trainer:shard_batch", 2, lambda: os.kill(os.getpid(), 2))
    first = maester.train(path)
    return first, signal.getsignal(signal.SIGINT) == handler, maester.train(str(path))


def test_ctrl_c_returns_an_unfinished_result_and_leaves_the_process_as_it_was(tiny, tmp_path):
    stopped, is_restored, ended = run_alone(
        _interrupted_and_resumed, write_config(tiny(), tmp_path)
    )
    assert (stopped.step, stopped.finished, ended.step, ended.finished) == (2, False, 6, True)
    assert is_restored and ended.folder == JobFolder.of(tiny()).root
    assert column(metrics_of(tiny()), "step") == list(range(1, 7))


def test_bad_settings_and_bad_steps_raise(tiny):
    with pytest.raises(maester.UserError, match="not a config file"):
        maester.train("nothing.toml")
    with pytest.raises(maester.UserError, match="number of ranks is 1"):
        run_alone(maester.train, tiny(**layout(shard=2)))
    wild = [{"opt_class": "torch.optim.SGD", "opt_cfg": {"lr": 1e30}}]
    with pytest.raises(RuntimeError, match="not finite in steps"):
        run_alone(maester.train, tiny(optimizer_groups=wild, max_nonfinite_steps=2))
    assert json.loads((JobFolder.of(tiny()).root / "status.json").read_text())["state"] == "failed"
