"""The commands as a user runs them."""

import contextlib
import http.server
import json
import os
import pty
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from maester.cli import main
from maester.config import load_config
from maester.hardware.device import gpu_count
from maester.job.folder import JobFolder
from tests.support.commands import outcome, torchrun_on_two_ranks
from tests.support.jobs import column, contents, first_step, layout, metrics_of, run_job
from tests.support.live import LiveJob
from tests.support.oracle import load_hf
from tests.support.paths import ROOT

TRAIN_PY = ROOT / "train.py"
MAESTER = [sys.executable, "-m", "maester"]


@pytest.fixture
def job(toy, tmp_path, monkeypatch):
    """The name of a config in the working directory."""
    monkeypatch.chdir(tmp_path)
    if gpu_count() < 2:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("job.toml").write_text(
        f"""
        model_name = "llama3"
        flavor = "debugmodel"
        tokenizer_name = "{toy}/tokenizer"
        seq_len = 32
        train_num_steps = 3
        log_freq = 1
        compile = false
        dataset.data_dirs = ["{toy}/animals"]
        """
    )
    return "job.toml"


def run(*command, **environment):
    words = list(map(str, command))
    return subprocess.run(
        words, capture_output=True, text=True, env=os.environ | environment, timeout=600
    )


def torchrun(*words):
    return torchrun_on_two_ranks(TRAIN_PY, *words)


def assert_one_message(result, text):
    assert result.returncode == 2
    assert result.stderr.count("Error: ") == 1 and text in result.stderr
    assert "Traceback" not in result.stderr


def test_torchrun_then_one_process_then_export(job):
    result = torchrun(job)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("step 3/3") == 1 and "\x1b" not in result.stdout

    assert outcome("train", "jobs/default_job", "--train-num-steps", 5)[0] == 0
    assert column(metrics_of(load_config(job)), "tokens") == [128 * n for n in range(1, 6)]

    assert main(["export", "jobs/default_job", "out", "--dtype", "fp16"]) == 0
    assert str(load_hf("out", "auto").dtype) == "torch.float16"
    assert main(["export", "jobs/default_job/checkpoints/step-3", "older"]) == 0
    assert [main(["export", "jobs/default_job", "out"]), main(["export", "out", "new"])] == [2, 2]

    before = contents(Path("jobs"))
    refused = run(*MAESTER, "train", job, "--nproc", 2, "--model.n-layers", 1)
    assert_one_message(refused, "another architecture: n_layers is 1 here and 4 there")
    assert contents(Path("jobs")) == before


def test_an_unknown_key_exits_2_with_one_message(job):
    result = run(*MAESTER, "train", job, "--nproc", 2, "--seq-lenn", 3)
    assert_one_message(result, "Did you mean 'seq_len'?")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout(shard=3), "the number of ranks is 2"),
        ({"dataset": {"data_dirs": ["data/none"]}}, "data/none does not exist"),
        ({"model": {"vocab_size": 100}}, "vocabulary only 100"),
        (layout(tensor=2) | {"seq_len": 33}, "use the degrees 1 and 1"),
    ],
)
def test_so_does_a_mistake_that_the_ranks_find(tiny, settings, message):
    with LiveJob(tiny(**settings), count=2) as live:
        assert live.statuses() == [2, 2]
        (line,) = live.output().splitlines()
    assert line.startswith("Error: ") and message in line
    assert not live.folder.root.parent.exists()


def test_broken_toml_is_reported_once_under_torchrun(job):
    Path(job).write_text("seed = 1\nseq_len 5\n")
    result = torchrun(job)
    assert result.stderr.count("job.toml is not valid TOML") == 1 and "line 2" in result.stderr
    assert "exitcode: 2" in result.stderr  # torchrun itself always exits 1.


class GatedHub(http.server.BaseHTTPRequestHandler):
    """As the hub does, it lists a gated repository's files and refuses to send them."""

    def do_GET(self):
        commit, file = (
            "a" * 40,
            {"type": "file", "path": "tokenizer.json", "size": 1, "oid": "b" * 40},
        )
        listing = (
            [file]
            if "/tree/" in self.path
            else {"id": "some/model", "sha": commit, "siblings": [{"rfilename": file["path"]}]}
        )
        is_open = self.path.startswith("/api/models/")
        body = json.dumps(listing).encode() if is_open else b""
        self.send_response(200 if is_open else 401)
        self.send_header("Content-Length", str(len(body)))
        if not is_open:
            self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


class Proxy(GatedHub):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


@pytest.mark.parametrize(
    ("server", "ranks", "message"),
    [
        (GatedHub, 2, "some/model is gated"),
        (Proxy, 1, "the request for some/model was forbidden (403)"),
    ],
)
def test_a_tokenizer_that_the_hub_refuses(job, tmp_path, server, ranks, message):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), server) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        place = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        clean = {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
        words = ["train", job, "--nproc", ranks, "--tokenizer-name", "some/model"]
        result = run(*MAESTER, *words, **place, **clean)
        hub.shutdown()
    assert_one_message(result, f"tokenizer_name: {message}")
    assert "Fetching" not in result.stderr  # The hub's progress bars are for a terminal.


def test_help_and_config_errors_do_not_import_torch(job):
    script = "import sys; from maester.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    for words in (["--help"], ["train", job, "--nope"], ["trian"]):
        loaded = run(sys.executable, "-c", script, *words).stdout.split()
        assert "maester.cli" in loaded and "torch" not in loaded
    assert "--dataset.data-dirs" in run(*MAESTER, "train", "--help").stdout


def test_a_terminal_gets_a_progress_bar(job):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*MAESTER, "train", job], stdout=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while more := os.read(screen, 4096):
                shown += more
    assert process.returncode == 0
    assert "━" in shown.decode() and "ETA" in shown.decode()
    assert "━" not in JobFolder.of(load_config(job)).log(0).read_text()


def test_data_dump_prints_what_the_ranks_train_on(tiny, capsys):
    config = tiny(checkpoint_interval=2, **layout(shard=2))
    trained = first_step(config)["samples"]
    run_job(config)

    def dump(*words):
        capsys.readouterr()
        assert main(["data", "dump", str(JobFolder.of(config).root), *words]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    everything = dump("--first-step", "1", "--last-step", "6")
    assert column(everything, "step") == [step for step in range(1, 7) for _ in range(8)]
    for name in ("input_ids", "labels", "document_ids"):
        assert column(everything[:8], name) == trained[name].tolist()
    assert dump("--first-step", "4", "--last-step", "5") == everything[24:40]  # From a checkpoint.
    assert dump("--text")[0]["text"].startswith("<bos>")
