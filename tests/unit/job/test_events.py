"""`notify_command`, as a real shell command."""

import json
import shlex
import time

import psutil
import pytest

from maester.job import events
from maester.job.events import finish_notifying, notify
from maester.job.folder import JobFolder
from tests.support.live import wait_until


@pytest.fixture
def send(tiny):
    def run(command, message="It spiked."):
        config = tiny(notify_command=command)
        (job := JobFolder.of(config)).root.mkdir(parents=True, exist_ok=True)
        notify(job, config, "spike", message, step=7, node="n1")
        return job

    return run


def test_the_event_arrives_as_one_line_of_json_and_its_text_is_not_run(send, tmp_path):
    message = f"$(touch {tmp_path}/run) \x1b[2J\n" * 3000  # That is more than a pipe holds.
    job = send(f"cat >{shlex.quote(str(tmp_path / 'heard'))}", message)
    finish_notifying()
    (line,) = (tmp_path / "heard").read_text().splitlines()
    event = json.loads(line)
    assert event.pop("time") == pytest.approx(time.time(), abs=60)
    assert event == {
        **{"event": "spike", "message": message, "job": job.root.name, "folder": str(job.root)},
        **{"step": 7, "node": "n1", "rank": None, "slurm_job": None},
    }
    assert not (tmp_path / "run").exists()


def test_a_job_that_has_lost_its_folder_can_still_tell(tiny, tmp_path):
    config = tiny(notify_command=f"cat >{shlex.quote(str(tmp_path / 'heard'))}")
    notify(job := JobFolder.of(config), config, "failure", "It is gone.")
    finish_notifying()
    assert "It is gone." in (tmp_path / "heard").read_text() and not job.root.exists()


@pytest.mark.parametrize(
    ("command", "warning"), [("no-such-program", "exited with 127"), ("a\0b", "cannot be started")]
)
def test_a_command_that_fails_is_a_warning(send, capsys, command, warning):
    job = send(command)
    finish_notifying()
    assert f"Warning: notify_command {warning}" in capsys.readouterr().err
    assert "\0" in command or "no-such-program" in job.notify_log.read_text()


@pytest.mark.parametrize("ended_by", ["its timeout", "the job's end"])
def test_a_command_that_hangs_is_killed_with_its_children(send, monkeypatch, capsys, ended_by):
    if ended_by == "its timeout":
        monkeypatch.setattr(events, "_TIMEOUT_SECONDS", 1)
    job = send("trap '' TERM; sleep 600 & echo $!; wait")
    wait_until(job.notify_log.read_text)
    child = int(job.notify_log.read_text())
    finish_notifying(100 if ended_by == "its timeout" else 0)
    wait_until(lambda: not is_alive(child))
    assert "notify_command was killed" in capsys.readouterr().err


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
