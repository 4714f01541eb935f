"""The trainers of the benchmark: installing one, and timing it on a job."""

import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from benchmarks.job import Job
from benchmarks.timed import ON_GPU
from maester.launcher import reserved_port, usable_cores

ROOT = Path(__file__).parents[1]
# Maester sets the like of these for itself, so the others get them too. glibc would otherwise map
# and unmap every large tensor, which nearly halves any trainer's speed on a CPU.
_ALLOCATORS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
OUT_OF_TIME = "it ran out of time"


class RunFailed(Exception):
    def __init__(self, reason: str, output: str = ""):
        """`output` is kept where the `reason` does not quote it."""
        super().__init__(reason)
        self.output = "" if output.endswith(reason) else output


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    """Of all ranks, in the median step of the later half."""
    peak_gib: float
    """Rank 0's."""
    parameters: int
    profile: dict[str, float] | None


@dataclass(frozen=True)
class Contender:
    function: str
    """In `benchmarks.trainers`."""
    packages: list[str] = field(default_factory=list)
    """For an environment of its own. Without any, it runs in this one."""
    obstacle: Callable[[Job], str | None] = lambda job: None

    def python(self) -> Path:
        """Installs it, with this environment's torch, unless that is done."""
        if not self.packages:
            return Path(sys.executable)
        folder = ROOT / ".venv-peers" / self.packages[0].partition("=")[0]
        wanted = [f"torch=={version('torch')}", *self.packages]
        python, stamp = folder / "bin/python", folder / ".installed"
        if not stamp.exists() or stamp.read_text().split() != wanted:
            print(f"Installing {' '.join(wanted)} in {folder}", flush=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            if subprocess.run([python, "-m", "pip", "install", "-qq", *wanted]).returncode:
                raise RunFailed(
                    "pip could not install it. If this build of torch is not on the package "
                    "index, name the index that has it in PIP_EXTRA_INDEX_URL"
                )
            stamp.write_text(" ".join(wanted))
        return python

    def time(self, job: Job, timeout: float | None = None) -> Timing:
        shutil.rmtree(job.path("jobs"), ignore_errors=True)
        command = [str(self.python()), "-m", "torch.distributed.run"]
        command += [f"--nproc-per-node={job.ranks}", "--master-addr=127.0.0.1"]
        script = ["-m", "benchmarks.timed", f"benchmarks.trainers.{self.function}", str(job.save())]
        own = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // job.ranks)),
            "HF_DATASETS_CACHE": str(job.path("cache")),
        }
        with reserved_port() as port:
            command += [f"--master-port={port}", *script]
            output, failure = run_until(command, timeout, _ALLOCATORS | _OFFLINE | own)
        if failure:
            raise RunFailed(failure, output)
        result = json.loads(job.path("timing.json").read_text())
        ends = result["ends"][max(3, job.steps // 2) - 2 :]
        seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
        tokens = job.ranks * job.sequences_per_rank * job.seq_len
        peak = result["peak_bytes"] / 2**30
        return Timing(tokens / seconds, peak, result["parameters"], result.get("profile"))


def run_until(
    command: list[str], timeout: float | None, environment: dict[str, str]
) -> tuple[str, str | None]:
    """Its output, and why it failed if it did."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # So that it ends its own children.
            try:
                output = process.communicate(timeout=10)[0]
            except subprocess.TimeoutExpired as late:
                process.kill()
                output = (late.output or b"").decode(errors="replace")
            return output, OUT_OF_TIME
    if "SIGKILL" in output or "out of memory" in output:
        return output, "it ran out of memory" if process.returncode else None
    return output, output[-6000:] if process.returncode else None


def _stops_torchtitan(job: Job) -> str | None:
    if job.hf_config["model_type"] != "llama":
        return "it has no Gemma 3" if "layer_types" in job.hf_config else "only Llama is set up"
    if job.document_masking and not ON_GPU:
        return "its document mask needs FlexAttention or varlen, which have no CPU backward"
    return None


def _stops_litgpt(job: Job) -> str | None:
    if job.hf_config["model_type"] == "qwen3_moe":
        return "only Llama and Gemma 3 are set up"
    return "it has no document mask" if job.document_masking else None


_TRANSFORMERS = ["transformers==5.27.1", "accelerate==1.16.0"]
CONTENDERS = {
    "maester": Contender("ours:train"),
    "torchtitan": Contender(
        "titan:train", ["torchtitan==0.3.0", "tokenizers==0.23.3"], _stops_torchtitan
    ),
    "litgpt": Contender("lit_gpt:train", ["litgpt==0.5.13"], _stops_litgpt),
    "hugging-face": Contender("hugging_face:train", _TRANSFORMERS),
    "hugging-face-eager": Contender("hugging_face:train_eagerly", _TRANSFORMERS),
}
