import pytest
import torch
from safetensors.torch import load_file

from maester.cli import main
from maester.job.folder import JobFolder
from tests.support.jobs import layout, run_job


def _export(source, out, *words):
    assert main(["export", str(source), str(out), *words]) == 0
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize("settings", [layout(shard=2), {"lora": {}}], ids=["full", "lora"])
def test_it_is_the_mean_of_the_exports_rounded_once(tiny, tmp_path, settings):
    run_job(config := tiny("qwen3_moe", checkpoint_interval=1, train_num_steps=5, **settings))
    job = JobFolder.of(config)
    each = {n: _export(job.checkpoint(n), tmp_path / f"{n}", "--dtype=fp32") for n in (2, 3, 4, 5)}
    for source, steps in {job.root: (3, 4, 5), job.checkpoint(3): (2, 3)}.items():
        found = _export(source, tmp_path / source.name, f"--average-last={len(steps)}")
        means = {key: sum(each[n][key] for n in steps) / len(steps) for key in each[2]}
        torch.testing.assert_close(
            found, {k: v.bfloat16() for k, v in means.items()}, atol=0, rtol=0
        )
        assert any(not torch.equal(found[k], v.bfloat16()) for k, v in each[steps[-1]].items())


def test_what_cannot_be_averaged_is_refused(tiny, tmp_path, capsys):
    stages = [{"from_step": 3, "model": {"rope_theta": 50}}]
    run_job(config := tiny(checkpoint_interval=1, train_num_steps=4, stages=stages))
    job = JobFolder.of(config)
    (job.checkpoint(3) / "index.safetensors").write_bytes(b"")
    for words, message in {
        "--average-last=5": "only 4 checkpoint(s)",
        "--average-last=3": "Lower --average-last to 2",
        "--average-last=2": "step-3 is damaged",
        "--average-last=2 --adapter": "Leave out --adapter",
    }.items():
        assert main(["export", str(job.root), str(tmp_path / "out"), *words.split()]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
