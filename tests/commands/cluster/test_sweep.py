import json

import pytest

from maester.cli import main
from maester.config import load_config
from tests.support.jobs import contents, metrics_of, run_job
from tests.support.live import write_config

pytestmark = pytest.mark.usefixtures("no_slurm")


@pytest.fixture
def sweep(tiny, toy, tmp_path):
    base = write_config(tiny(job_name="grid", dataset={"eval_dirs": [toy / "held-out"]}), tmp_path)

    def run(grid, *words):
        (tmp_path / "s.toml").write_text(f'load_config = "{base}"\n[sweep]\n{grid}')
        return main(["sweep", str(tmp_path / "s.toml"), *words])

    return run


def test_a_local_sweep_runs_in_turn_and_can_grow(sweep, tiny, tmp_path, capsys):
    root = tmp_path / "jobs" / "grid"
    assert sweep("optimizer_groups.0.opt_cfg.lr = [0.02]", "--local") == 0
    first = contents(root / "000")
    assert sweep("optimizer_groups.0.opt_cfg.lr = [0.005, 0.02]", "--local") == 0
    assert contents(root / "000") == first

    *_, header, a, b = capsys.readouterr().out.splitlines()
    assert header.split() == [
        "job",
        "optimizer_groups.0.opt_cfg.lr",
        "state",
        "step",
        "loss",
        "eval/held-out",
    ]
    loss = run_job(tiny())[-1]["loss"]
    assert a.split()[:5] == ["000", "0.02", "finished", "6/6", f"{loss:.4f}"]
    assert b.split()[:2] == ["001", "0.005"] and b.split()[4] != a.split()[4]

    assert main(["status", str(root / "001"), "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["loss"]
        == metrics_of(load_config(root / "001"))[-1]["loss"]
    )


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("", "needs a [sweep] table"),
        ("seed = 1", "should be a list"),
        ("num_nodes = [1, 2]", "the same for all points"),
        ("sed = [1]", "Did you mean 'seed'"),
        ("train_batch_size = [1, 3]", "At the point train_batch_size = 3"),
    ],
)
def test_a_bad_grid_writes_nothing(sweep, tmp_path, capsys, grid, message):
    assert sweep(grid, "--local") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "jobs").exists()
