"""Installed outside the checkout, with this environment's packages but for the extras."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest

from tests.support.live import write_config
from tests.support.paths import ROOT

PACKAGED = ["maester", "configs", "slurm", "pyproject.toml", "README.md"]


def run(*command, cwd, status=0, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment with the wheel, and a folder into which pip has put the git repository."""
    folder = tmp_path_factory.mktemp("install")
    (source := folder / "source").mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "*.py", "*.toml", "*.j2", "*.md"], ["commit", "-m", "All"]):
        run(*git, *words, cwd=source)

    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    left_out = ["maester", r"^av\b", "liger", "lm_eval", "snac", "soundfile", "soxr"]
    if not any("triton" in each for each in requires("torch")):  # A build for GPUs brings it.
        left_out.append("triton")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(re.search(each, package.name) for each in left_out):
            (packages / package.name).symlink_to(package)
    pip, offline = [folder / "venv/bin/python", "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    run(*pip, "wheel", *offline, "./source", cwd=folder)
    run(*pip, "install", *offline, *folder.glob("*.whl"), cwd=folder)
    run(*pip, "install", *offline, "--target=from-git", f"git+{source.as_uri()}", cwd=folder)
    shutil.rmtree(source)
    return folder


def test_the_wheel_and_a_git_url_install_the_same_files_with_recipes_and_sites(installed):
    def files(package):
        found = (x for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc")
        return {str(path.relative_to(package)): path.read_bytes() for path in found}

    from_wheel = files(*installed.glob("venv/lib/*/site-packages/maester"))
    assert from_wheel == files(installed / "from-git/maester")
    for ours, theirs in {"configs": "recipes", "slurm": "sites"}.items():
        assert {f"{theirs}/{path.name}" for path in (ROOT / ours).iterdir()} <= from_wheel.keys()


def test_the_demo_runs_quietly_and_a_job_can_be_submitted(installed, tmp_path):
    maester = installed / "venv/bin/maester"
    short = ["--train-num-steps=30", "--warmup-steps=5", "--compile=false", "--seq-len=64"]
    demo = run(maester, "demo", *short, cwd=tmp_path)
    assert "def __init__(self" in demo.stdout and "pip install 'lm-eval" in demo.stdout
    assert demo.stderr == ""
    losses = [
        float(x.split(" loss ")[1].split()[0]) for x in demo.stdout.split("\n") if " grad " in x
    ]
    assert losses[-1] < losses[0] - 0.8

    lumi = ["--site=lumi", "--account=project", "--container=docker://image", "--gpus-per-node=2"]
    run(maester, "submit", "demo", "--job-name=other", *lumi, "--dry-run", cwd=tmp_path)
    assert "standard-g" in (tmp_path / "jobs/other/slurm.sh").read_text()


@pytest.mark.parametrize("extra", ["eval", "liger", "speech"])
def test_a_missing_extra_names_the_command(installed, tiny, spoken, tmp_path, extra):
    (tmp_path / "heard.jsonl").write_text('{"question_audio": "q.wav", "answer_text": "Yes"}')
    config, words, status = {
        "eval": (tiny(evaluation={"tasks": ["piqa"]}), "train job.json", 2),
        "liger": (tiny(enable_liger=True, train_num_steps=2), "train job.json", 0),
        "speech": (spoken(), "data speech job.json out --dataset.data-dirs heard.jsonl", 2),
    }[extra]
    write_config(config, tmp_path)
    maester = installed / "venv/bin/maester"
    done = run(maester, *words.split(), cwd=tmp_path, status=status, TRITON_INTERPRET="1")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["optional-dependencies"][extra]
    assert shlex.join(["pip", "install", *needed]) in done.stdout + done.stderr
