"""Formats, objectives and sinks that plug-ins add, and how the plug-ins travel with a job."""

import contextlib
import csv
import io
import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from maester.cli import main
from maester.config import load_config
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.monitor.metrics_file import read_lines
from maester.plugin_loader import load_plugins
from tests.support.compare import assert_all_close
from tests.support.corpora import as_if_large, documents_of, write
from tests.support.jobs import (
    column,
    first_step,
    layout,
    loaded_trainer,
    repeatable,
    run_job,
    spec_of,
    uneven_mask,
)
from tests.support.live import write_config
from tests.support.oracle import by_our_names, hf_model
from tests.support.paths import ROOT
from tests.support.ranks import run_alone, run_ranks

ASSORTED = ROOT / "tests/support/assorted_plugins.py"
CHANCE = random.Random(0)
TEXTS = [
    f"{n}, " + " ".join(CHANCE.choices(["the", "cat\n", '"sees"'], k=CHANCE.randint(1, 30)))
    for n in range(300)
]


def write_csv(path):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TEXTS)])
    return path


def test_a_format_gives_the_run_of_its_documents_also_in_workers(tiny, tmp_path):
    own = {"data_dirs": [write_csv(tmp_path / "a.csv")], "num_data_workers": 1}
    plain = tiny(dataset={"data_dirs": [write(tmp_path / "a.jsonl", TEXTS)]}, job_name="plain")
    assert repeatable(run_job(tiny(dataset=own, plugins=[ASSORTED]))) == repeatable(run_job(plain))


def _documents_when_large(path):
    load_plugins([str(ASSORTED)])
    with as_if_large():
        return documents_of(path, lanes=3)


def test_a_large_file_is_read_once_in_slices(tmp_path):
    assert Counter(run_alone(_documents_when_large, write_csv(tmp_path / "a.csv"))) == Counter(
        TEXTS
    )


PADDED = """
from maester import plugins

@plugins.register_format(".ids")
def read(path):
    with open(path) as file:
        yield from ([2 + n % 290] * (1 + n % 900) for n in range(int(file.readline())))
"""


def test_workers_and_the_tokenize_command_read_a_large_source(tiny, tmp_path):
    (plugin := tmp_path / "ids.py").write_text(PADDED)
    (source := tmp_path / "a.ids").write_text("2000\n" + " " * 2**24)

    def job(workers, **settings):
        data = {"data_dirs": [source], "num_data_workers": workers, "num_lanes": 2}
        return tiny(dataset=data, plugins=[plugin], scheduler="constant", **settings)

    run_job(job(1, train_num_steps=3))
    assert repeatable(run_job(job(1))) == repeatable(run_job(job(0, job_name="unbroken")))
    words = ["data", "tokenize", str(write_config(job(0), tmp_path)), str(tmp_path / "out")]
    assert run_alone(main, words) == 0
    assert len(documents_of(tmp_path / "out" / "a")) == 2000


def _refusal(config):
    with pytest.raises(UserError) as caught:
        spec_of(config)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("x = 1\nimport nothing_at_all", {}, "mine.py, line 2: ModuleNotFoundError"),
        ("def broken(:", {}, "mine.py: SyntaxError"),
        (None, {}, "mine.py is neither a Python file nor"),
        ("", {"plugins": ["no_such_package"]}, "cannot import no_such_package"),
        ("plugins.register_format('.jsonl')", {}, "'.jsonl' is one of Maester's own"),
        ("plugins.register_format('csv')", {}, "such as .csv"),
        ("plugins.register_family('llama3', None)", {}, "'llama3' is one of Maester's own"),
        ("", {"objective": "focal"}, "objective 'focal' is unknown"),
        ("", {"objective_cfg": {"gamma": 1}}, "objective_cfg does not suit next_token"),
    ],
)
def test_mistakes_are_named(tiny, tmp_path, text, settings, message):
    if text is not None:
        (tmp_path / "mine.py").write_text(
            "from maester import plugins; " * ("plugins." in text) + text
        )
    assert message in run_alone(_refusal, tiny(**{"plugins": [tmp_path / "mine.py"]} | settings))


def test_a_readers_error_names_the_file(tiny, tmp_path):
    (path := tmp_path / "a.csv").write_text("body\nthe cat\n")
    message = run_alone(_refusal, tiny(plugins=[ASSORTED], dataset={"data_dirs": [path]}))
    assert f"fails on {path}. KeyError: 'text'" in message


@pytest.mark.parametrize("settings", [{}, layout(pipeline=2, context=2, tensor=2)], ids=["1", "8"])
def test_an_objective_has_the_gradients_of_its_formula(tiny, tmp_path, settings):
    (model := hf_model("gemma3")).save_pretrained(tmp_path / "base")
    config = tiny(None, forced_load_path=tmp_path / "base", **settings)
    focal = {"plugins": [str(ASSORTED)], "objective": "focal", "objective_cfg": {"gamma": 30}}
    found = first_step(config.changed(**focal))
    ids, labels = (torch.from_numpy(found["samples"][name]) for name in ("input_ids", "labels"))
    nats = F.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten(), reduction="none")
    (loss := (nats * (1 - (-nats).exp()) ** 30).mean()).backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5) and loss < 0.99 * nats.mean()
    expected = by_our_names(model, spec_of(config).model.architecture, lambda each: each.grad)
    assert_all_close(found["gradients"], expected, 1e-4)


@pytest.mark.parametrize(
    "settings", [layout(shard=2), layout(pipeline=2, context=2, tensor=2)], ids=["2", "8"]
)
def test_an_objective_may_see_whole_sequences_and_a_frozen_model(tiny, tmp_path, settings):
    models = {"base": hf_model("gemma3"), "reference": hf_model("llama3")}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    own = {"objective": "close to", "objective_cfg": {"reference": str(tmp_path / "reference")}}
    own |= {"plugins": [ASSORTED], "loss_chunk_tokens": 7, "train_batch_size": 2}
    config = tiny(None, forced_load_path=tmp_path / "base", **own, **settings)
    found = first_step(config, mask=uneven_mask())
    ids, labels = (torch.from_numpy(found["samples"][name]) for name in ("input_ids", "labels"))
    ours, theirs = (
        -F.cross_entropy(each(ids).logits.mT, labels, reduction="none") for each in models.values()
    )
    gaps = (ours - theirs.detach()) * (labels % 3)
    (loss := gaps.cumsum(1).square().mean(1).sum() / (labels >= 0).sum()).backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = by_our_names(models["base"], spec_of(config).model.architecture, lambda x: x.grad)
    assert_all_close(found["gradients"], expected, 1e-4)


def test_a_pipeline_reports_its_last_stages_state_and_refuses_other_inputs(tiny, tmp_path):
    hf_model("llama3").save_pretrained(tmp_path / "reference")
    config = tiny(plugins=[ASSORTED], train_num_steps=2, **layout(pipeline=2))
    own = config.changed(
        objective="close to", objective_cfg={"reference": str(tmp_path / "reference")}
    )
    run_job(own)
    first, second, third = column(run_job(own.changed(train_num_steps=3)), "sequences")
    assert first >= 8 and second - first == 8 and third - second >= 8
    with pytest.raises(UserError, match="one forward pass on the microbatch's own inputs"):
        run_job(config.changed(objective="changes its inputs", job_name="other"))


def test_an_objectives_state_is_resumed_and_a_failing_sink_only_warns(tiny):
    run_job(config := tiny(plugins=[ASSORTED], objective="focal"))
    job, metrics = JobFolder.of(config), run_job(config.changed(train_num_steps=9))
    assert column(metrics, "focal/steps") == list(range(1, 10))
    notes = [json.dumps([line["step"], line["loss"]]) for line in metrics]
    expected = ["from 0", *notes[:6], "from 6", notes[6]]
    assert (job.root / "notes.txt").read_text().splitlines() == expected
    assert job.log(0).read_text().count("without notes, which failed: the server is gone") == 1


def _state_and_loss(world, config):
    trainer = loaded_trainer(world, config)
    state, _ = trainer.snapshot()
    trainer.objectives["objective.careless"].counts["steps"] += 1
    with pytest.raises(UserError, match='Use reduction="none"'):
        trainer.train_step(next(trainer.batches()))
    return state.model_dump()["objective.careless"]


def test_a_saved_state_stays_as_it_was_and_an_objectives_mistakes_are_named(tiny):
    config = tiny(plugins=[ASSORTED], objective="careless")
    assert run_ranks(1, _state_and_loss, config) == [{"steps": 0}]
    with_a_tensor = config.changed(objective_cfg={"keeps_a_tensor": True})
    assert "state of Careless must be JSON" in run_alone(_refusal, with_a_tensor)


def _in(folder, *words):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        sys.path.append(str(Path(folder, "lib")))
        return main(list(map(str, words)))


def test_a_submitted_job_runs_its_own_copies_wherever_its_folder_is(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # Without SLURM's commands.
    for package in ("mine/near", "mine/lib/far"):
        (tmp_path / package).mkdir(parents=True)
        name = Path(package).name
        (tmp_path / package / "__init__.py").write_text(f"import {name}.inner")
        (tmp_path / package / "inner.py").write_text(f"print('{name} is loaded')")
        (tmp_path / package / ".env").write_text("KEY=unlikely")
    shutil.copy(ASSORTED, tmp_path / "mine/json.py")
    config = tiny(plugins=["json.py", "near", "far"], objective="focal", train_num_steps=2)
    words = "submit", write_config(config, tmp_path), "--dry-run", "--gpus-per-node=1"
    assert run_alone(_in, tmp_path / "mine", *words) == 0
    shutil.rmtree(tmp_path / "mine")
    root = JobFolder.of(config).root.rename(tmp_path / "moved")
    assert not list(root.rglob(".env"))

    command = [sys.executable, root / "code", "train", root]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "near is loaded" in done.stdout and "far is loaded" in done.stdout
    assert [*read_lines(JobFolder.of(load_config(root)).metrics)][-1]["focal/steps"] == 2


def test_the_points_of_a_sweep_share_one_copy(tiny, tmp_path):
    base = write_config(tiny(plugins=[ASSORTED], objective="focal"), tmp_path)
    (tmp_path / "s.toml").write_text(
        f'load_config = "{base}"\n[sweep]\nobjective_cfg.gamma = [1, 2]'
    )
    assert run_alone(_in, tmp_path, "sweep", "s.toml", "--dry-run") == 0
    root = JobFolder.of(tiny()).root
    (copy,) = root.glob("code/*/assorted_plugins.py")
    points = [load_config(root / name) for name in ("000", "001")]
    assert [(x.plugins, x.objective_cfg["gamma"]) for x in points] == [
        ([str(copy)], n) for n in (1, 2)
    ]


def test_the_manuals_examples_work_together(tiny, tmp_path, on_the_cpu):
    page = (ROOT / "docs/extending.md").read_text()
    *parts, script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (settings,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(parts))
    (tmp_path / "script.py").write_text(script)
    base = write_config(tiny(dataset={"data_dirs": [write_csv(tmp_path / "a.csv")]}), tmp_path)
    (tmp_path / "first.toml").write_text(f'load_config = "{base}"\n{settings}')
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    job = JobFolder.of(tiny())
    assert f"at step 6: {[*read_lines(job.metrics)][-1]['loss']:.3f}" in done.stdout
    assert f"{job.root} 6 True" in done.stdout and load_config(job.root).objective == "focal"
