"""What was written against the first release keeps working. That release wrote the fixture."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import transformers

from maester.cli import main
from maester.config import load_config
from maester.config.catalog import all_settings
from maester.data.toy import build_toy_corpus
from maester.optimizers import Muon
from tests.support.commands import printed, torchrun_on_two_ranks
from tests.support.jobs import column, metrics_of
from tests.support.paths import ROOT

FIXTURE = ROOT / "tests/fixtures/release-1"
OLD = json.loads((FIXTURE / "names.json").read_text())
CHANGED_DEFAULTS = {
    "enable_preflight": '"first"',
    "warmup_steps": "",
    "scheduler": '"linear_warmup_constant_linear_decay"',
    "cooldown_steps": "",
    "min_lr_ratio": "",
    "checkpoint_interval_seconds": "1800",
    "sft.overlong": '"auto"',
    "sft.template": '"auto"',
    "train_batch_size": '"auto"',
    "ac_mode": '"auto"',
    "fsdp_reshard_after_forward": '"auto"',
    "time": "",
    "sft.seed": "",
}


@pytest.mark.parametrize("command", OLD["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    usage = capsys.readouterr().out.split("\n\n")[0]
    assert usage.startswith(f"usage: maester {command} ")
    assert {*OLD["flags"][command]} <= {*re.findall(r"--[a-z-]+", usage)}


def test_each_setting_keeps_its_name_and_default():
    now = {each.name: each.default for each in all_settings()}
    assert {name: now.get(name) for name in OLD["defaults"]} == OLD["defaults"] | CHANGED_DEFAULTS
    assert all(f"`{name}" in (ROOT / "CHANGELOG.md").read_text() for name in CHANGED_DEFAULTS)


@pytest.mark.parametrize("function", [load_config, Muon])
def test_new_arguments_come_last_and_are_optional(function):
    old = [*OLD["signatures"][function.__name__].items()]
    now = [
        (name, None if each.default is each.empty else repr(each.default))
        for name, each in inspect.signature(function).parameters.items()
    ]
    assert now[: len(old)] == old and all(default for _, default in now[len(old) :])


@pytest.mark.usefixtures("on_the_cpu")
def test_the_commands_of_its_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quicker = {"COMPILE": "false", "MIXED_PRECISION_PARAM": "float32", "SEQ_LEN": "32"}
    for name, value in quicker.items():
        monkeypatch.setenv(f"MAESTER_{name}", value)
    build_toy_corpus(Path("data/toy"))
    shutil.copy(FIXTURE / "first.toml", tmp_path)

    def maester(line):
        return printed(*line.split())

    plan = json.loads(maester("plan first.toml --gpu H100 --gpus 8 --json"))
    assert {*OLD["plan"]} <= plan.keys() and plan["fits"]
    assert "prose" in maester("data inspect first.toml")
    done = torchrun_on_two_ranks(ROOT / "train.py", "first.toml")
    assert done.returncode == 0, done.stderr
    maester("train first.toml --train-num-steps 60")
    metrics = metrics_of(load_config("first.toml"))
    assert {*OLD["metrics"]} <= metrics[-1].keys() and column(metrics, "step")[-2:] == [50, 60]

    assert maester("data dump first.toml --first-step 7 --text")
    loss = json.loads(maester("eval first.toml"))["eval/held-out/loss"]
    assert loss == pytest.approx(metrics[-1]["eval/held-out/loss"], abs=1e-4)
    maester("report jobs/first --out report.html")
    assert "first" in Path("report.html").read_text()
    cluster = "--site cuda --num-nodes 2 --gpus-per-node 4 --time 2:00:00"
    maester(f"submit first.toml --job-name queued {cluster} --dry-run")
    assert "--nodes=2" in Path("jobs/queued/slurm.sh").read_text()
    status = json.loads(maester("status jobs/first --json"))
    assert {*OLD["status"]} <= status.keys() and status["state"] == "finished"
    assert {*OLD["hardware"]} <= json.loads(maester("hardware --json"))[0].keys()
    maester("verify jobs/first")
    maester("export jobs/first/checkpoints/step-50 first-50 --dtype float32")
    generate = transformers.pipeline("text-generation", "first-50", max_new_tokens=3)
    assert generate("def")[0]["generated_text"].startswith("def")
