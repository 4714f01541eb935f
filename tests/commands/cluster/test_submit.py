"""What `maester submit` checks and writes. None of this needs SLURM."""

import json
import math
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import closing

import pytest

from maester.cli import main
from maester.cluster.entry import PEERS
from maester.cluster.site import site_names
from maester.config import Config, load_config
from maester.job.folder import JobFolder
from maester.job.lock import JobLock
from maester.planning.fit import allocation_warnings
from maester.resolve.plan import planned_estimate, planned_model
from tests.support.jobs import layout, run_job, spec_of
from tests.support.live import write_config

pytestmark = pytest.mark.usefixtures("no_slurm")


@pytest.fixture
def write_job(tiny, tmp_path):
    def write(**settings):
        config = tiny(**settings)
        status = main(["submit", str(write_config(config, tmp_path)), "--dry-run"])
        return JobFolder.of(config).root if status == 0 else None

    return write


@pytest.fixture
def image(tmp_path):
    (path := tmp_path / "my $(image).sif").touch()
    return path


def stand_in(folder, name, log=None, body=""):
    """A program that records its arguments."""
    record = f"print(json.dumps(sys.argv[1:]), file=open({str(log)!r}, 'a'))" if log else ""
    (folder / name).write_text(f"#!{sys.executable}\nimport json, os, sys\n{record}\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize("site", site_names())
def test_every_sites_script_passes_shellcheck(shellcheck, write_job, tiny, tmp_path, image, site):
    settings = {"site": site, "account": "project_1"}
    scripts = [write_job(container=image, enable_preflight=True, **settings) / "slurm.sh"]
    if site != "lumi":
        base = write_config(tiny(job_name="it's $(a)", **settings), tmp_path)
        (tmp_path / "s.toml").write_text(f'load_config = "{base}"\n[sweep]\nseed = [1]')
        assert main(["sweep", str(tmp_path / "s.toml"), "--dry-run"]) == 0
        scripts.append(tmp_path / "jobs" / "it's $(a)" / "slurm.sh")
    result = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("site", "program", "settings"),
    [
        ("cuda", "apptainer", {"job_name": "a 'b' `c` $HOME"}),
        ("lumi", "singularity", {"job_name": "a 'b'", "enable_preflight": True}),
    ],
)
def test_the_containers_command_line(
    write_job, no_slurm, tmp_path, toy, image, site, program, settings
):
    root = write_job(site=site, container=image, account="p", **settings)
    for name in (program, "srun", "module"):
        stand_in(no_slurm, name, tmp_path / f"{name}.log")
    stand_in(no_slurm, "scontrol", body="print('NodeAddr=127.0.0.1')")
    stand_in(no_slurm, "squeue")
    environment = {"PATH": str(no_slurm), "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1"}
    subprocess.run(["bash", root / "slurm.sh"], env=environment, check=True)

    (preflight, srun), (begin, _) = (
        list(map(json.loads, (tmp_path / f"{name}.log").read_text().splitlines()))
        for name in ("srun", program)
    )
    folders = sorted([root.parent, toy / "animals", toy / "numbers", toy / "tokenizer"])
    binds = [word for folder in folders for word in ("--bind", str(folder))]
    before = ["run"] if site == "lumi" else ["exec", "--nv", *binds]
    inside = [*before, str(image), "python", f"{root}/code"]
    assert begin == [*inside, "attempt", "begin", str(root)]
    assert srun[-len(inside) - 2 :] == [*inside, "train", str(root)]
    assert preflight == [*srun[:-2], "preflight", str(root)]
    assert srun[-len(inside) - 3].endswith(program)
    assert any("mask_cpu" in word for word in srun) == (site == "lumi")


@pytest.mark.parametrize(
    ("site", "own", "expected"),
    [
        ("lumi", {}, {"GLOO_SOCKET_IFNAME": "hsn0", "NCCL_SOCKET_IFNAME": "hsn0,hsn1,hsn2,hsn3"}),
        ("lumi", {"NCCL_SOCKET_IFNAME": "a"}, {"NCCL_SOCKET_IFNAME": "a"}),
        ("lumi", {"SLURM_JOB_NUM_NODES": "1"}, {"NCCL_NET": None}),
        (
            "lumi",
            {"SLURM_JOB_NUM_NODES": "2", "NCCL_NET_GDR_LEVEL": "3"},
            {"NCCL_NET": "OFI", "NCCL_NET_GDR_LEVEL": None, "FI_CXI_DISABLE_HOST_REGISTER": "1"},
        ),
        ("cuda", {"SLURMD_NODENAME": "n1"}, {"MASTER_ADDR": "host", PEERS: "host n2"}),
        ("cuda", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}, {"TORCH_FR_BUFFER_SIZE": "9"}),
    ],
)
def test_the_ranks_environment(write_job, no_slurm, image, site, own, expected):
    root = write_job(site=site, container=image, account="p")
    for name in ("apptainer", "module", "squeue"):
        stand_in(no_slurm, name)
    stand_in(no_slurm, "hostname", body="print('host')")
    stand_in(no_slurm, "scontrol", body="print('n1\\nn2') if 'hostnames' in sys.argv else exit(1)")
    stand_in(no_slurm, "srun", body="print(json.dumps(dict(os.environ)))")
    environment = {"PATH": str(no_slurm), "SLURM_JOB_ID": "7", **own}
    output = subprocess.check_output(["bash", root / "slurm.sh"], env=environment, text=True)
    found = json.loads(output.splitlines()[-1])
    assert {name: found.get(name) for name in expected} == expected
    assert found["TORCH_FR_DUMP_TEMP_FILE"] == f"{root}/logs/collectives-rank"


def test_only_variables_that_would_override_the_script_are_hidden(
    write_job, no_slurm, tmp_path, monkeypatch, capsys
):
    (site := tmp_path / "site.toml").write_text(
        'extends = "cuda"\nsbatch = ["-C big", "--mem=99G", "--comment=\'no --qos\'"]'
    )
    kept = {"SBATCH_QOS": "a", "SBATCH_ACCOUNT": "a", "SBATCH_GRES": "nvme:1", "SLURM_CONF": "a"}
    hidden = ["CONSTRAINT", "MEM_PER_GPU", "CPUS_PER_GPU", "GPUS", "JOB_NAME", "WAIT"]
    for name in [*(f"SBATCH_{x}" for x in hidden), "SLURM_JOB_ID", "SRUN_CPUS_PER_TASK"]:
        monkeypatch.setenv(name, "1")
    for name, value in kept.items():
        monkeypatch.setenv(name, value)
    write_job(site=site)
    command = shlex.split(capsys.readouterr().out.rpartition("To submit it: ")[2])
    stand_in(no_slurm, "sbatch", body="print(json.dumps(dict(os.environ)))")
    found = json.loads(subprocess.check_output(["/usr/bin/env", *command[1:]]))
    assert {k: v for k, v in found.items() if re.match("SBATCH|SLURM|SRUN", k)} == kept


def test_when_squeue_fails(write_job, tiny, no_slurm, capsys):
    def maester(*words):
        status = main([*words[:1], str(root), *words[1:]])
        out, err = capsys.readouterr()
        assert "in SLURM's queue, as squeue failed: Unable to contact slurm controller" in err
        return status, out

    root = write_job(site="local")
    stand_in(no_slurm, "squeue", body="sys.exit('Unable to contact slurm controller')")
    status, out = maester("status")
    assert status == 0 and "unknown (squeue has failed)" in out
    assert maester("submit", "--dry-run")[0] == 2  # It would replace a queued job's code.
    with closing(JobLock(job := JobFolder.of(tiny()))) as lock:
        lock.take()
        assert maester("cancel")[0] == 2
    job.stop_file.unlink()
    assert len(run_job(tiny())) == 6
    assert "finished" in maester("status")[1]


def test_the_summary_agrees_with_the_plan_and_warns_of_a_poor_layout(write_job, capsys):
    settings = {"gpu": "H100", "gpus_per_node": 2, "num_nodes": 2, "train_num_steps": 10**12}
    settings |= {"mixed_precision_param": "bfloat16", "train_batch_size": "auto", "time": "1:00:00"}
    root = write_job(**settings)
    out, err = capsys.readouterr()
    assert main(["plan", str(root), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    hours = plan["gpu_hours"] / 4
    assert f"2 node(s) of 2 rank(s), as {plan['layout']}" in out
    assert (
        f"about {plan['peak_memory_gib']:,.1f} GiB a rank, of the {plan['capacity_gib']:.1f}" in out
    )
    assert f"about {hours:,.1f} h" in out and f"in {math.ceil(hours * 1.2):,} attempt(s)" in out
    assert "across nodes" not in err

    # A tiny model waits for the host on any layout.
    settings |= {"model": {"dim": 2048, "ffn_dim": 8192}, "seq_len": 4096}
    settings |= {"gpus_per_node": 1, "tensor_parallel_degree": 2}
    write_job(**settings)
    err = capsys.readouterr().err
    assert "tensor_parallel_degree = 2 reaches across nodes of 1" in err
    advice = re.search(r"times as long as it would with (.*)\. `maester plan`", err)[1]
    better = tomllib.loads(advice.replace(", ", "\n"))
    assert write_job(**settings | better)
    assert "as long as" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"job_name": "a\n#SBATCH --nodes=9"}, r"cannot take the '\\n'"),
        ({"job_name": "100%j"}, "cannot take the '%'"),
        ({"account": 'a" --nodes="9'}, "cannot take the '\"'"),
        ({"container": "/no/image.sif"}, "does not exist"),
        ({"site": "lumi"}, "needs the setting account"),
        ({"site": "lumi", "account": "p", "container": __file__, "job_name": "$(a)"}, "may expand"),
        ({"site": "lumo"}, "not a file, or one of cuda, local, lumi, rocm"),
        (layout(shard=8) | {"num_nodes": 2}, r"number of ranks is 16.*2 node\(s\) of 8"),
        ({"device": "cpu"}, "the site cuda asks for GPUs"),
        ({"device": "xla"}, "A job on xla has one rank"),
        ({"dataset": {"data_dirs": ["gone"]}}, "gone does not exist"),
    ],
)
def test_refusals_write_nothing(write_job, tmp_path, capsys, settings, message):
    assert write_job(**settings) is None
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "jobs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu_per_node = 2", "Did you mean 'gpus_per_node'"),
        ('environment.HF_TOKEN = "hf_x"', "HF_TOKEN would be written"),
        ('setup = ["export WANDB_API_KEY=abc"]', "WANDB_API_KEY would be written"),
        ('sbatch = ["--export=ALL,HF_TOKEN=hf_x"]', "HF_TOKEN would be written"),
        ('environment.https_proxy = "http://me:pw@proxy"', "a password would be written"),
        ('environment."A B" = "1"', "no name for a variable"),
        ('network_interfaces = ["auto", "ib0"]', "a list of names"),
        ('network_interfaces = ["$(x)"]', "a list of names"),
        ('sbatch = ["--qos=a\\nrm x"]', "one line each"),
    ],
)
def test_a_bad_site_is_named(write_job, tmp_path, capsys, text, message):
    (site := tmp_path / "mine.toml").write_text(f'extends = "cuda"\n{text}')
    assert write_job(site=site) is None
    assert re.search(f"mine.toml: .*{message}", capsys.readouterr().err)


def test_a_job_with_no_whole_checkpoint_does_not_reach_the_queue(write_job, tiny, capsys):
    run_job(config := tiny(checkpoint_interval=3))
    for step, is_written in ((6, True), (3, False)):
        next(JobFolder.of(config).checkpoint(step).glob("*.distcp")).write_bytes(b"short")
        assert bool(write_job(gpus_per_node=1)) == is_written
    assert "No checkpoint in" in capsys.readouterr().err


def test_without_sbatch(tiny, tmp_path, capsys):
    assert main(["submit", str(write_config(tiny(), tmp_path))]) == 2
    assert "There is no sbatch here" in capsys.readouterr().err


def test_the_folder_has_its_own_code_and_no_secret(write_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hf_unlikely")
    (tmp_path / ".env").write_text("WANDB_API_KEY=unlikely")
    root = write_job(enable_wandb=True, enable_memory_snapshot=True, compile=True)
    assert not [x for x in root.rglob("*") if x.is_file() and b"unlikely" in x.read_bytes()]
    written = json.loads((root / "config.json").read_text())
    assert written["compile"] and written["enable_memory_snapshot"]  # Though this machine cannot.

    copy = root / "code" / "maester" / "cli" / "__init__.py"
    copy.write_text(copy.read_text().replace("maester COMMAND", "the copy"))
    assert "the copy" in subprocess.check_output(
        [sys.executable, root / "code", "--help"], text=True
    )


def test_the_written_config_is_the_same_job(write_job, tiny):
    settings = {"gpus_per_node": 2, "num_nodes": 2, "global_batch_size": None}
    stored = JobFolder.of(tiny()).saved_config() if write_job(**settings) else None
    assert spec_of(stored, 4).config == spec_of(tiny(**settings), 4).config


@pytest.mark.parametrize(
    ("time", "margin"),
    [("30", 360), ("5:30", 66), ("0:10:00", 120), ("0-0:20", 240), ("2-00", 600)],
)
def test_the_margin_follows_the_time_limit(tiny, time, margin):
    assert tiny(time=time).stop_margin == margin


def test_the_sites_network_reaches_the_jobs_preflight(write_job, image):
    assert load_config(write_job(site="lumi", container=image, account="p")).network_gbit == 100


@pytest.mark.parametrize(
    ("memory", "settings", "needed"),
    [
        ("--mem-per-gpu=48G", {}, None),
        ("--mem-per-gpu=32G", {}, "33.0"),
        ("--mem-per-gpu=32G", {"checkpoint_async": False}, None),
        ("--mem=131072", {}, "33.0"),
        ("--mem-per-cpu=4g", {}, "33.0"),
        ("--mem=0", {}, None),
        ("--mem-per-gpu=44G", {"container": "docker://torch"}, "46.3"),
    ],
)
def test_host_memory_is_held_against_what_the_job_asks_for(
    toy, tmp_path, capsys, monkeypatch, memory, settings, needed
):
    """A container's torch may round each pinned tensor up to a power of two."""
    monkeypatch.setattr("maester.planning.fit.rounds_pinned_memory", lambda: False)
    (site := tmp_path / "site.toml").write_text(f'extends = "cuda"\nsbatch = ["{memory}"]')
    config = Config(
        **{"model_name": "qwen3", "flavor": "14B", "tokenizer_name": toy / "tokenizer"},
        **{"site": site, "gpus_per_node": 4, "dump_dir": tmp_path / "jobs", "seq_len": 64},
        dataset={"data_dirs": [toy / "animals"]},
        **settings,
    )
    status = main(["submit", str(write_config(config, tmp_path)), "--dry-run"])
    assert (status, (tmp_path / "jobs").exists()) == ((2, False) if needed else (0, True))
    said = capsys.readouterr().err
    assert not needed or (f"needs about {needed} GiB" in said and "checkpoint_async" in said)


def test_a_running_job_is_held_against_its_allocation(monkeypatch):
    config = Config(model_name="qwen3", flavor="14B", gpu="H100")
    estimate = planned_estimate(config, planned_model(config)[0], 4, None)
    monkeypatch.setattr("maester.planning.fit.gpu_count", lambda: 4)
    assert not allocation_warnings(estimate)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(256 * 1024))
    assert not allocation_warnings(estimate)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(96 * 1024))
    assert "asks SLURM for 24.0" in allocation_warnings(estimate)[0]
