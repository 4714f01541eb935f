"""On a real SLURM."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from maester.cli import main
from maester.cluster.attempts import read_attempts
from maester.errors import UserError
from maester.hardware.device import gpu_count
from maester.job.folder import JobFolder, slurm_log
from maester.slurm import queued
from tests.support.corpora import write
from tests.support.jobs import exported, layout, metrics_of, repeatable, run_job
from tests.support.live import wait_until, write_config

QUICK = {"site": "local", "enable_preflight": False}
TWO_NODES = QUICK | {"num_nodes": 2, "train_batch_size": 4}

# An optimizer that the test can hold up at a step, by a file. Rank 0 writes its process id there.
GATE = """
import functools, os, pathlib, signal, time, torch

def show(handler, gate, number, frame):
    handler(number, frame)
    gate.with_name(signal.Signals(number).name).touch()

class Gated(torch.optim.AdamW):
    def step(self):
        steps = max([int(each["step"]) for each in self.state.values()], default=0)
        gate = pathlib.Path(__file__).with_name(f"gate-{steps + 1}")
        if "SLURM_PROCID" in os.environ and gate.exists():
            if os.environ["SLURM_PROCID"] == "0":
                gate.write_text(str(os.getpid()))
            handler = signal.getsignal(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, functools.partial(show, handler, gate))
            while gate.exists():
                time.sleep(0.05)
        super().step()
"""


@pytest.fixture
def gated(tmp_path, monkeypatch):
    (tmp_path / "gated.py").write_text(GATE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return {"optimizer_groups": [{"opt_class": "gated.Gated"}]}


def pid_at(gate):
    wait_until(gate.read_text)
    return int(gate.read_text())


def slurm_state(job):
    command = ["squeue", "-h", "-t", "all", "-o", "%T", "-j", read_attempts(job)[-1].slurm_job]
    return subprocess.check_output(command, text=True).strip()


def status(capsys, folder):
    capsys.readouterr()
    assert main(["status", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def outcomes(job):
    return [(each.outcome, each.last_step) for each in read_attempts(job)]


def test_a_job_outlives_its_time_limit_a_killed_task_and_preemption(
    slurm, tiny, gated, tmp_path, capsys
):
    settings = TWO_NODES | gated | {"train_num_steps": 12, "checkpoint_interval": 4}
    name = "it's $(touch x) #1"
    config = tiny(
        job_name=name, time="10:00", stop_margin_seconds=120, checkpoint_async=False, **settings
    )
    job, gates = JobFolder.of(config), {step: tmp_path / f"gate-{step}" for step in (2, 6, 10)}
    for gate in gates.values():
        gate.touch()
    path = write_config(config, tmp_path)
    assert main(["submit", str(path)]) == 0
    assert main(["submit", str(path)]) == main(["submit", str(path), "--dry-run"]) == 2
    assert "already, as SLURM job" in capsys.readouterr().err

    pid_at(gates[2])
    (entry,) = queued(job.root)
    # The limit is now within the margin, so SLURM sends its own warning at its next check.
    subprocess.run(["scontrol", "update", f"JobId={entry.id}", "TimeLimit=2"], check=True)
    wait_until(gates[2].with_name("SIGUSR1").exists)
    subprocess.run(["scontrol", "update", f"JobId={entry.id}", "TimeLimit=10"], check=True)
    gates[2].unlink()

    os.kill(pid_at(gates[6]), signal.SIGKILL)
    gates[6].unlink()

    pid_at(gates[10])
    assert status(capsys, job.root)["state"] == "running"
    urgent = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    subprocess.run([*urgent, "--wrap=true"], check=True)
    wait_until(lambda: len(read_attempts(job)) == 4)  # The ranks were too slow, and were killed.
    gates[10].unlink()

    wait_until(lambda: not queued(job.root))
    assert [kind for kind, _ in outcomes(job)] == ["time limit", "crashed", "preempted", "finished"]
    assert (slurm_state(job), exported(job)) == ("COMPLETED", (12, "bfloat16"))
    unbroken = tiny(job_name="unbroken", **settings, **layout(shard=2))
    assert repeatable(metrics_of(config)) == repeatable(run_job(unbroken))
    found = status(capsys, path)
    assert (found["state"], found["step"], found["restarts"]) == ("finished", 12, 3)
    assert "Killed" in found["last_error"]
    assert not list(tmp_path.rglob("x"))


def hide_the_nodes(cluster, folder, monkeypatch):
    """PrivateData hides nothing from the user who has started the cluster, so another asks. Only
    root can arrange that. For others, this gives the same answer."""
    real = shutil.which("scontrol")
    cluster.parent.chmod(0o711)
    ask = f'setpriv --reuid=65534 --regid=65534 --clear-groups {real} "$@"'
    ask = "false" if os.getuid() else ask
    (folder := folder / "bin").mkdir()
    programs = {
        "scontrol": f'echo "$*" >>{folder}/calls\n[ "$2" != node ] || exec {ask}\nexec {real} "$@"',
        "hostname": "echo 127.0.0.1",
    }
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    answer = subprocess.run(["scontrol", "show", "node", "node1"], capture_output=True, text=True)
    assert os.getuid() or "permission denied" in answer.stderr
    return folder / "calls"


def test_a_job_copes_with_a_clusters_quirks(slurm, cluster, tiny, gated, tmp_path, monkeypatch):
    """It is submitted from inside another job, by a user with defaults for sbatch, to hidden nodes
    on which SLURM itself requeues what it preempts."""
    calls = hide_the_nodes(cluster, tmp_path, monkeypatch)
    outer = ["srun", "--mem-per-cpu=100", "--gpus-per-task=1", "--ntasks=1", "env", "-0"]
    lines = subprocess.check_output(outer, text=True).split("\0")
    defaults = {
        "EXPORT": "NONE",
        "NO_REQUEUE": "1",
        "SIGNAL": "KILL@3600",
        "OUTPUT": "/dev/null",
        "ERROR": "/dev/null",
        "OPEN_MODE": "truncate",
        "GPUS_PER_NODE": "9",
        "GRES": "gpu:9",
        "MEM_PER_CPU": "1T",
        "ARRAY_INX": "0-1",
        "TIMELIMIT": "1",
        "PARTITION": "requeuing",  # The script names neither of these two.
        "ACCOUNT": "mine",
    }
    (site := tmp_path / "site.toml").write_text(
        'extends = "local"\nsbatch = ["--gpus-per-node=2", "--mem=1G"]'
    )
    config = tiny(**TWO_NODES | gated | {"site": site})
    job, gate = JobFolder.of(config), tmp_path / "gate-2"
    gate.touch()
    with monkeypatch.context() as patch:
        for name, _, value in (x.partition("=") for x in lines if x.startswith("SLURM")):
            patch.setenv(name, value)
        for name, value in defaults.items():
            patch.setenv(f"SBATCH_{name}", value)
        assert main(["submit", str(write_config(config, tmp_path))]) == 0

    (entry,) = queued(job.root)
    rank = Path(f"/proc/{pid_at(gate)}/environ").read_text()
    assert "MASTER_ADDR=127.0.0.1" in rank and "SLURM_GPUS_PER_TASK" not in rank
    urgent = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    subprocess.run([*urgent, "--wrap=true"], check=True)
    wait_until(lambda: outcomes(job)[0][0] != "running")
    gate.unlink()
    wait_until(lambda: not queued(job.root))

    assert [kind for kind, _ in outcomes(job)] == ["preempted", "finished"]
    assert "requeue" not in calls.read_text()
    shown = subprocess.check_output(["scontrol", "show", "job", entry.id], text=True).split()
    assert {"Restarts=1", "Account=mine", "Partition=requeuing", "TimeLimit=1-00:00:00"} <= {*shown}
    log = slurm_log(job.root, entry.id).read_text()
    assert re.findall(r"Attempt (\d) begins", log) == ["1", "2"] and "DUE TO PREEMPTION" in log


# The first preflight finds rank 1's disk broken, the first training crashes, and rank 0 of the
# second outlives the other by more than slurm.conf's WaitTime.
MISHAPS = """
import atexit, os, pathlib, sys, time

def is_first(what):
    mark = pathlib.Path(FOLDER, what)
    return not mark.exists() and not mark.touch()

def fail(*_):
    raise OSError("Input/output error")

rank = os.environ.get("SLURM_PROCID")
if rank == "1" and "preflight" in sys.argv and is_first("preflight"):
    os.fsync = fail
elif rank == "1" and "train" in sys.argv and is_first("train"):
    os._exit(1)
elif rank == "0" and "train" in sys.argv:
    atexit.register(lambda: time.sleep(4) or is_first("outlived"))
"""


def test_attempts_begin_with_preflight_until_it_has_passed(slurm, tiny, tmp_path):
    (plugin := tmp_path / "mishaps.py").write_text(f"FOLDER = {str(tmp_path)!r}\n{MISHAPS}")
    config = tiny(site="local", num_nodes=2, train_batch_size=4, plugins=[plugin])
    assert main(["submit", str(write_config(config, tmp_path))]) == 0
    job = JobFolder.of(config)
    wait_until(lambda: len(read_attempts(job)) == 3)
    (tmp_path / "outlived").unlink(missing_ok=True)
    wait_until(lambda: not queued(job.root))
    assert [kind for kind, _ in outcomes(job)] == ["crashed", "crashed", "finished"]
    assert "is broken at rank 1: its write failed" in read_attempts(job)[0].error
    _, *logs = next(job.root.glob("logs/slurm-*")).read_text().split(" begins after step ")
    assert [each.count("Proved the step") for each in logs] == [0, 1, 0]
    assert (tmp_path / "outlived").exists()


def test_a_job_that_always_fails_stops_and_slurm_shows_it(slurm, tiny, tmp_path, capsys):
    data = write(tmp_path / "data" / "a.jsonl", ["the cat"] * 99)
    config = tiny(**QUICK, max_retries_without_progress=1, dataset={"data_dirs": [data]})
    assert main(["submit", str(write_config(config, tmp_path)), "--dry-run"]) == 0
    job = JobFolder.of(config)
    assert not queued(job.root)
    data.unlink()
    subprocess.run(["sbatch", job.root / "slurm.sh"], cwd="/", check=True)
    wait_until(lambda: not queued(job.root))
    assert (outcomes(job), slurm_state(job)) == ([("crashed", 0), ("failed", 0)], "FAILED")
    found = status(capsys, job.root)
    assert found["state"] == "failed" and "a.jsonl does not exist" in found["last_error"]


@pytest.mark.parametrize("how", ["maester cancel", "scancel"])
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tiny, tmp_path, capsys, how):
    config = tiny(**QUICK, train_num_steps=10**6)
    assert main(["submit", str(write_config(config, tmp_path))]) == 0
    job = JobFolder.of(config)
    wait_until(lambda: job.metrics.exists() and job.metrics.read_text())
    if how == "scancel":
        subprocess.run(["scancel", queued(job.root)[0].id], check=True)
    else:
        assert main(["cancel", str(job.root)]) == 0
    wait_until(lambda: not queued(job.root))
    assert (slurm_state(job), status(capsys, job.root)["state"]) == ("CANCELLED", "cancelled")
    assert job.saved_steps() == [metrics_of(config)[-1]["step"]]
    assert "Proved the step" not in next(job.root.glob("logs/slurm-*")).read_text()


def test_a_waiting_job_can_be_cancelled_and_a_rejected_one_is_explained(
    slurm, tiny, tmp_path, capsys
):
    (site := tmp_path / "site.toml").write_text('extends = "local"\nsbatch = ["--hold"]')
    path, job = str(write_config(tiny(), tmp_path)), JobFolder.of(tiny())
    assert main(["submit", path, "--site", str(site), "--partition", "nope"]) == 2
    assert "invalid partition specified: nope" in capsys.readouterr().err
    assert main(["submit", path, "--site", str(site)]) == 0
    assert status(capsys, job.root)["state"] == "pending"
    with pytest.raises(UserError, match="pending already, as SLURM job"):
        run_job(tiny())
    other = subprocess.check_output(
        ["sbatch", "--parsable", "--hold", "--wrap=true"], cwd=job.root, text=True
    )
    assert main(["cancel", path]) == 0
    assert (
        subprocess.check_output(["squeue", "-h", "-o", "%i", "-t", "pending"], text=True) == other
    )
    assert not queued(job.root)
    assert status(capsys, job.root)["state"] == "cancelled"


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ('extends = "cuda"\nsbatch = []', "node1 has no GPU"),
        ('extends = "local"\npython = "./gone"', "No such file"),
    ],
    ids=["no GPU", "no Python"],
)
def test_a_job_that_cannot_start_fails_and_says_why(slurm, tiny, tmp_path, capsys, site, message):
    if "cuda" in site and gpu_count():
        pytest.skip("This machine has a GPU.")
    (path := tmp_path / "site.toml").write_text(site)
    config = tiny(site=path, gpus_per_node=1, max_retries_without_progress=0)
    assert main(["submit", str(write_config(config, tmp_path))]) == 0
    assert ("cannot run Maester" in capsys.readouterr().err) == ("gone" in site)
    wait_until(lambda: not queued(JobFolder.of(config).root))
    found = status(capsys, JobFolder.of(config).root)
    assert found["state"] == "failed" and message in found["last_error"]


def test_the_ranks_start_whatever_a_plain_sbatch_inherits(slurm, tiny, tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$2 with $MASTER_ADDR."')
    python.chmod(0o755)
    (site := tmp_path / "site.toml").write_text('extends = "local"\npython = "./python"')
    config = tiny(**TWO_NODES | {"site": site})
    assert main(["submit", str(write_config(config, tmp_path)), "--dry-run"]) == 0
    root = JobFolder.of(config).root
    # The first makes SLURM log in as the user, which takes root. The second is what it leads to.
    inherited = {"SLURM_EXPORT_ENV" if os.getuid() else "SBATCH_EXPORT": "NONE"}
    inherited |= {"SLURM_MEM_PER_CPU": "100", "SLURM_MEM_PER_NODE": "100"}
    subprocess.run(["sbatch", root / "slurm.sh"], env=os.environ | inherited, check=True)
    wait_until(lambda: not queued(root))
    assert next(root.glob("logs/slurm-*")).read_text().count("train with 127.0.0.1.") == 2


def test_a_sweep_is_an_array_whose_failed_points_can_be_retried(slurm, tiny, tmp_path, capsys):
    a, b = (write(tmp_path / f"{name}.jsonl", ["the cat"] * 99) for name in "ab")
    base = write_config(tiny(**QUICK, max_retries_without_progress=0), tmp_path)
    (path := tmp_path / "sweep.toml").write_text(
        f'load_config = "{base}"\njob_name = "grid"\n[sweep]\ndataset.data_dirs = ["{a}", "{b}"]'
    )
    root = tmp_path / "jobs" / "grid"
    assert main(["sweep", str(path), "--dry-run"]) == 0
    assert capsys.readouterr().out.count("1 node(s) of 1 rank(s)") == 1
    b.rename(tmp_path / "away")
    subprocess.run(["sbatch", root / "slurm.sh"], check=True)
    assert main(["sweep", str(path)]) == 2
    wait_until(lambda: not queued(root))
    assert [each["state"] for each in status(capsys, root)] == ["finished", "failed"]

    Path(tmp_path / "away").rename(b)
    assert main(["sweep", str(path), "--retry"]) == 0
    assert [each.folder.name for each in queued(root)] == ["001"]
    wait_until(lambda: not queued(root))
    assert [each["state"] for each in status(capsys, path)] == ["finished", "finished"]
