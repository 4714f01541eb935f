"""From raw text to a tuned model and a report, by the commands alone, on a real SLURM."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from maester.cli import main
from maester.config import load_config
from maester.job.folder import JobFolder
from maester.monitor.metrics_file import read_lines
from maester.slurm import queued
from tests.support.jobs import checkpoint_tensors
from tests.support.live import wait_until
from tests.support.oracle import load_hf
from tests.support.tasks import write_tasks

SHARED = """
tokenizer_name = "{toy}/chat-tokenizer"
global_batch_size = 4
warmup_steps = 2
log_freq = 1
compile = false
mixed_precision_param = "float32"
"""
PRETRAINING = """
job_name = "pretrained"
model_name = "llama3"
flavor = "debugmodel"
model.n_layers = 1
seq_len = 64
train_num_steps = 100_000
site = "local"
num_nodes = 2
dataset = { data_dirs = ["train.jsonl"], eval_dirs = ["held-out.jsonl"], num_data_workers = 0 }
checkpoint_interval = 2
checkpoint_keep_last = 1000
evaluation = { tasks = ["pick"], include_path = "tasks", interval = 2, limit = 4 }

[[stages]]
from_step = 5
seq_len = 32
"""
TUNING = """
job_name = "tuned"
forced_load_path = "weights"
seq_len = 512
train_num_steps = 4
dataset.data_dirs = ["calls.jsonl"]
sft = {{}}
lora.r = 4
"""
CALLING = {
    "tools": [{"type": "function", "function": {"name": "see"}}],
    "messages": [
        {"role": "user", "content": "a bird"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "see", "arguments": {"a": 1}}}]},
        {"role": "tool", "content": "seven"},
        {"role": "assistant", "content": "the cat"},
    ],
}


def test_the_whole_journey(slurm, toy, tmp_path, monkeypatch, capsys):
    def maester(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    def wait_for_the_queue():
        wait_until(lambda: not queued(job.root))
        return json.loads(maester("status", job.root, "--json"))

    monkeypatch.chdir(tmp_path)
    chance, words = random.Random(0), ["the", "cat", "sees", "a", "small", "bird"]
    for name, count in {"train": 300, "held-out": 20}.items():
        lines = (json.dumps({"text": " ".join(chance.choices(words, k=20))}) for _ in range(count))
        Path(f"{name}.jsonl").write_text("\n".join(lines))
    Path("base.toml").write_text(SHARED.format(toy=toy) + PRETRAINING)
    Path("tuned.toml").write_text((SHARED + TUNING).format(toy=toy))
    Path("calls.jsonl").write_text(f"{json.dumps(CALLING)}\n" * 8)
    write_tasks(Path("tasks"))
    job = JobFolder.of(load_config("base.toml"))

    assert {*re.findall(r"documents +(\d+)", maester("data", "inspect", "base.toml"))} == {
        "300",
        "20",
    }
    assert json.loads(maester("plan", "base.toml", "--gpu", "H100", "--gpus", 2, "--json"))["fits"]
    maester("submit", "base.toml")
    wait_until(lambda: max(job.saved_steps(), default=0) >= 8)
    subprocess.run(["scancel", "--full", "--signal=KILL", "--name=pretrained"], check=True)
    wait_for_the_queue()

    def samples(step):
        lines = maester("data", "dump", job.root, "--first-step", step).splitlines()
        return [json.loads(line)["input_ids"] for line in lines]

    before, past_the_spike = [*read_lines(job.metrics)], [samples(8), samples(10)]
    maester("rollback", job.root, "--to-step", 6, "--skip-steps", 1)
    maester("submit", "base.toml", "--tensor-parallel-degree", 2, "--train-num-steps", 10)
    assert wait_for_the_queue()["state"] == "finished"
    assert [samples(7), samples(9)] == past_the_spike  # The second is from a new checkpoint.
    assert "tensor 2" in job.log(0).read_text()
    metrics = [*read_lines(job.metrics)]
    assert metrics[:6] == before[:6]
    assert [line["step"] for line in metrics] == list(range(1, 11))
    assert [line["step"] for line in metrics if "eval/pick/acc" in line] == [2, 4, 6, 8, 10]
    assert metrics[-1]["tokens"] == 4 * (64 * 4 + 32 * 6)
    scores = json.loads(maester("eval", job.root))
    for name in ("eval/held-out/loss", "eval/pick/acc"):
        assert scores[name] == pytest.approx(metrics[-1][name], rel=1e-5)
    assert scores["eval/held-out/loss"] < metrics[0]["loss"] - 0.5

    maester("verify", job.root)
    maester("export", job.root, "weights", "--average-last", 2, "--dtype", "float32")
    last_two = [checkpoint_tensors(job.checkpoint(x))["model.norm.weight"] for x in (8, 10)]
    torch.testing.assert_close(load_hf("weights").model.norm.weight.data, sum(last_two) / 2)

    trained = json.loads(maester("data", "dump", "tuned.toml", "--text").splitlines()[0])["trained"]
    assert "<tool_call>" in trained[0] and "seven" not in "".join(trained)
    maester("train", "tuned.toml")
    maester("export", "jobs/tuned", "merged", "--dtype", "float32")
    base, tuned = (load_hf(name).state_dict() for name in ("weights", "merged"))
    changed = {name for name in base if not torch.equal(base[name], tuned[name])}
    tables = {"model.embed_tokens.weight", "lm_head.weight"}
    assert changed == {name for name in base if "_proj" in name} | tables
    for name in tables:  # Pretraining has not taught it the turn tokens.
        assert (base[name] != tuned[name]).any(1).nonzero().flatten().tolist() == [300, 301]

    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    asked = tokenizer.apply_chat_template(
        CALLING["messages"][:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    answer = load_hf("merged").generate(**asked, max_new_tokens=5)[0, asked.input_ids.shape[1] :]
    said = maester("generate", "jobs/tuned", "--prompt", "a bird", "--max-new-tokens", 5)
    assert said.strip() == tokenizer.decode(answer, skip_special_tokens=True).strip() != ""

    maester("report", job.root, "jobs/tuned", "--out", "report.html")
    assert all(x in Path("report.html").read_text() for x in ("pretrained", "tuned", "<svg"))
