"""Code runs only from a config or a plug-in that the user has named."""

import shutil
import subprocess
import sys

from maester.job.folder import JobFolder
from tests.support.commands import outcome, printed
from tests.support.jobs import layout, run_job
from tests.support.live import write_config
from tests.support.paths import ROOT

LEAVES_A_MARK = "open(__file__ + '.ran', 'w').close()\n"
ANOTHER_FAMILY = """
from dataclasses import replace
from maester import plugins
from maester.models.registry import family_of

plugins.register_family("mine", replace(family_of("llama3"), hf=None))
"""


def test_ranks_and_workers_import_nothing_from_the_working_folder(tiny, tmp_path, on_the_cpu):
    config = tiny(dataset={"num_data_workers": 1}, train_num_steps=1, **layout(shard=2))
    for name in ("tokenize", "signal", "selectors"):
        (tmp_path / f"{name}.py").write_text(LEAVES_A_MARK)
    script, path = [sys.executable, ROOT / "train.py"], write_config(config, tmp_path)
    for words in (["--nproc=2"], ["--job-name=alone", "--data-parallel-shard-degree=1"]):
        subprocess.run([*script, path, *words], cwd=tmp_path, check=True)
    assert not [*tmp_path.glob("*.ran")]


def test_loading_a_checkpoint_runs_no_plugin_that_its_model_does_not_need(tiny, toy, tmp_path):
    (plugin := tmp_path / "theirs.py").write_text(LEAVES_A_MARK)
    run_job(config := tiny(plugins=[plugin], dataset={"eval_dirs": [toy / "held-out"]}))
    (mark := tmp_path / "theirs.py.ran").unlink()
    download = shutil.copytree(JobFolder.of(config).root, tmp_path / "download")
    for words in (
        ["generate", download / "checkpoints/step-6", "--prompt=a"],
        ["generate", JobFolder.of(config).root, "--prompt=a"],
        ["eval", download],
        ["export", download, tmp_path / "out"],
    ):
        assert outcome(*words)[0] == 0 and not mark.exists()
    status, _, errors = outcome("eval", tasked(download, tmp_path), "--evaluation={limit=5}")
    assert status == 2 and "add --evaluation.include-path" in errors


def tasked(job, folder):
    file = job / "config.json"
    file.write_text(file.read_text().replace('"include_path": null', f'"include_path": "{folder}"'))
    return job


def test_only_ones_own_job_brings_the_plugin_of_its_model(tiny, tmp_path):
    (plugin := tmp_path / "family.py").write_text(ANOTHER_FAMILY)
    sizes = {"model_name": "mine", "flavor": "debugmodel", "train_num_steps": 1}
    path = write_config(config := tiny(None, plugins=[plugin], **sizes), tmp_path)
    assert outcome("train", path)[0] == 0
    download = shutil.copytree(own := JobFolder.of(config).root, tmp_path / "download")
    assert printed("generate", own, "--prompt=a")
    for words in (["generate", download, "--prompt=a"], ["export", download, tmp_path / "out"]):
        status, _, errors = outcome(*words)
        assert status == 2 and f"If you trust them, add --plugins {plugin}" in errors
    assert outcome("generate", download, "--prompt=a", "--plugins", plugin)[0] == 0
