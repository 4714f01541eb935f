import json
import re

import pytest

from maester.cli import main
from maester.config import load_config
from tests.commands.cluster.test_submit import stand_in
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
    assert sweep("optimizer_groups.0.opt_cfg.lr = [0.043]", "--local") == 0
    first = contents(root / "000")
    assert sweep("optimizer_groups.0.opt_cfg.lr = [0.005, 0.043]", "--local") == 0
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
    assert a.split()[:5] == ["000", "0.043", "finished", "6/6", f"{loss:.4f}"]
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
        ("gpus_per_node = [1, 2]", "the same for all points"),
        ("points = [{ job_name = 'a' }]", "the same for all points"),
        ("points = [1]", "each under [[sweep.points]]"),
        ("points = [{}]", "needs a [sweep] table"),
        ("seed = [1]\npoints = [{ seed = 2 }]", "in [sweep] and in [[sweep.points]]"),
        ("points = [{ model = { dimm = 2 } }]", "At the point model.dimm = 2"),
        (f"seed = {list(range(501))}\npoints = [{{ lr = 1 }}, {{ lr = 2 }}]", "over 1000 points"),
        ("sed = [1]", "Did you mean 'seed'"),
        ("train_batch_size = [1, 3]", "At the point train_batch_size = 3"),
    ],
)
def test_a_bad_grid_writes_nothing(sweep, tmp_path, capsys, grid, message):
    assert sweep(grid, "--local") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "jobs").exists()


def test_points_cross_with_the_lists_and_each_gets_its_own_nodes(sweep, no_slurm, tmp_path):
    stand_in(no_slurm, "sbatch", log := tmp_path / "sbatch.log", "print(7)")
    stand_in(no_slurm, "squeue")
    grid = """
        seed = [1, 2]
        [[sweep.points]]
        model = { dim = 48 }
        num_nodes = 2
        time = "0:10:00"
        [[sweep.points]]
        train_num_tokens = "1K"
    """
    assert sweep(grid, "--site=local", "--gpus-per-node=1") == 0
    root = tmp_path / "jobs" / "grid"
    configs = [load_config(root / f"{number:03}") for number in range(4)]
    assert [(x.seed, x.model.dim == 48, x.train_num_tokens, x.num_nodes) for x in configs] == [
        *((seed, True, None, 2) for seed in (1, 2)),
        *((seed, False, 1000, 1) for seed in (1, 2)),
    ]
    large, small = (
        [word for word in json.loads(line) if re.match("--(array|nodes|time|signal)", word)]
        for line in log.read_text().splitlines()
    )
    assert large == ["--array=0,1", "--nodes=2", "--time=0:10:00", "--signal=USR1@120"]
    assert small == ["--array=2,3"]
    script = (root / "slurm.sh").read_text()
    assert "--nodes=1\n" in script and "0:10:00" not in script
