"""Exports in transformers 4.57, which `make test` installs beside the environment's version 5."""

import os
import subprocess
import sys

import pytest
import torch
import transformers

from maester.job.folder import JobFolder
from tests.support.compare import relative_error
from tests.support.jobs import run_job
from tests.support.live import write_config
from tests.support.oracle import load_hf
from tests.support.paths import ROOT

OLD = ROOT / ".venv-transformers-4"
TEXT = "the cat sees a small bird and sleeps seven plus two is twelve " * 5
LINEAR = {"rope_type": "linear", "factor": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 32}
YARN = LLAMA3 | {"rope_type": "yarn"}

# It also trains a job itself, since Maester allows that version.
PROGRAM = """
import sys, torch, transformers
from maester.cli import main

assert transformers.__version__.startswith("4.57")
text, config, *folders = sys.argv[1:]
assert main(["train", config]) == 0
for folder in folders:
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    torch.save((ids, model(ids).logits.detach()), f"{folder}/answer.pt")
"""


@pytest.mark.skipif(
    not (OLD.exists() or os.environ.get("CI")), reason="`make test` installs transformers 4.57."
)
def test_both_versions_get_the_same_tokens_and_logits(tiny, tmp_path):
    sizes = {
        "llama3": {"rope_scaling": LLAMA3, "rope_theta": 300},
        "gemma3": {"rope_scaling": LINEAR, "rope_local_theta": 30, "sliding_window_pattern": 2},
        "qwen3_moe": {"rope_theta": 300, "ffn_dim": 56},
    }
    configs = [tiny(name, model=model, job_name=name) for name, model in sizes.items()]
    shared = {"rope_scaling": YARN, "rope_theta": 300, "n_layers": 2, "dim": 64}
    for name in ("mistral", "olmo3", "deepseek_v3", "glm4_moe"):
        own = {"model_name": name, "flavor": "debugmodel", "job_name": name, "train_num_steps": 1}
        configs.append(tiny(None, model=shared, train_batch_size=8, **own))
    configs.append(tiny(None, model_name="qwen3", flavor="debugmodel", train_num_steps=2))
    for config in configs[:-1]:
        run_job(config)
    exports = [JobFolder.of(config).export for config in configs]
    command = [sys.executable, "-c", PROGRAM, TEXT, write_config(configs[-1], tmp_path), *exports]
    environment = os.environ | {"PYTHONPATH": f"{OLD}:{ROOT}", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    for export in exports:
        ids, logits = torch.load(export / "answer.pt")
        assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(export)(TEXT).input_ids
        assert ids.numel() > 32
        assert relative_error(logits, load_hf(export)(ids).logits) < 1e-5, export
