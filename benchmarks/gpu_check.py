"""On one GPU and with no network: prove the step, train, resume, test the kernels, and time. The
most important checks come first, and each result is written at once."""

import argparse
import json
import math
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.contenders import OUT_OF_TIME, Contender, RunFailed, run_until
from benchmarks.job import Job
from benchmarks.measuring import DEVICE, PRECISION, describe_machine
from benchmarks.workloads import Workload
from maester.config import load_config
from maester.config.settings import OptimizerSettings
from maester.hardware.detection import card_of
from maester.job.folder import JobFolder
from maester.launcher import usable_cores

_OURS = Contender("ours:train_from_weights_drawn_on_the_device")
_THEIRS = Contender("hugging_face:train_by_blocks")
_STEPS, _LEAST_SECONDS, _LARGEST_SHARE = 10, 20, 0.4
_LAST_LINES = 25
_MUON = json.dumps(OptimizerSettings().model_dump()["optimizer_groups"])
# That setting makes even one rank use FSDP2.
_AS_THE_RECIPES = [f"--optimizer-groups={_MUON}", "--fsdp-reshard-after-forward=always"]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Path, float], str]
    """Gets a new folder and a number of seconds. Says what it found, or raises `RunFailed`."""
    obstacle: str | None = None


def lacking(*modules: str) -> str | None:
    missing = [name for name in modules if find_spec(name) is None]
    return f"{' and '.join(missing)} not installed" if missing else None


def checks(is_dry_run: bool) -> list[Check]:
    card = card_of(DEVICE)
    is_large = card.memory_gib > 60

    def workload(family: str, flavor: str, length: int = 4096, **sizes: Any) -> Workload:
        if is_dry_run:
            return Workload(family, "debugmodel", {"n_layers": 2}, 128)
        if not is_large:  # Six of Gemma's blocks have both kinds of attention.
            sizes |= {"n_layers": 1 if sizes else 6, "vocab_size": 32_768}
        return Workload(family, flavor, sizes, length, 8192 // length if is_large else 1)

    blocks = workload("llama3", "8B", 8192, n_layers=4)
    experts = workload("qwen3_moe", "30B-A3B", n_layers=2)
    small = workload("llama3", "1B", 1024, n_layers=2, vocab_size=32_768)
    llama, gemma = workload("llama3", "1B"), workload("gemma3", "1B")
    no_peer = lacking("transformers", "accelerate")
    on_gpu, no_float8 = DEVICE.type != "cpu", f"{card.name} has no float8"
    return [
        Check("Preflight of Llama 3 8B's step", partial(_preflight, blocks)),
        Check("Llama 3 8B's blocks, FSDP2, Muon", partial(_train, blocks, _AS_THE_RECIPES)),
        Check("Save, resume and export", partial(_resume, small)),
        Check("Gemma 3 1B, AdamW", partial(_train, gemma, [])),
        Check("Qwen3-MoE's blocks, FSDP2, Muon", partial(_train, experts, _AS_THE_RECIPES)),
        Check("Preflight of Gemma 3 1B's step", partial(_preflight, gemma)),
        Check("Preflight of Qwen3-MoE's step", partial(_preflight, experts)),
        Check("The kernels' tests", _test_kernels, lacking("pytest", "hypothesis")),
        Check(
            "Llama 3 8B's blocks in float8",
            partial(_train, blocks, [*_AS_THE_RECIPES, "--enable-float8=true"]),
            no_float8 if on_gpu and not card.has_float8 else lacking("torchao"),
        ),
        Check("Llama 3 1B, AdamW", partial(_train, llama, [])),
        Check("Gemma 3 1B in transformers", partial(_time_the_peer, gemma), no_peer),
        Check("Llama 3 1B in transformers", partial(_time_the_peer, llama), no_peer),
    ]


def _preflight(workload: Workload, folder: Path, seconds: float) -> str:
    job = workload.write(folder, PRECISION, 1, 1)
    command = [sys.executable, "-m", "maester", "preflight", str(job.path("maester.toml"))]
    output, failure = run_until([*command, *_AS_THE_RECIPES], seconds, {})
    if failure == OUT_OF_TIME:
        raise RunFailed(failure, output)
    if failure or "All ranks are sound" not in output:
        raise RunFailed("preflight does not call it sound", output)
    return "\n".join(x for x in output.splitlines() if x.startswith(("rank 0", "Proved")))


def _train(workload: Workload, overrides: list[str], folder: Path, seconds: float) -> str:
    job = workload.write(folder, PRECISION, 1, _STEPS)
    speed = _time(
        _OURS, workload, replace(job, overrides=[*overrides, "--warmup-steps=10"]), seconds
    )
    losses, warnings = _outcome(job)
    if faults := [line for line in warnings if "kernel fails" in line or "compile stays" in line]:
        raise RunFailed("\n".join(faults))
    fall = f"loss {losses[0]:.2f} to {losses[-1]:.2f}"
    if not losses[-1] <= 0.99 * losses[0]:
        raise RunFailed(f"it does not learn: {fall}")
    return "\n".join([f"{speed}, {fall}", *warnings])


def _time_the_peer(workload: Workload, folder: Path, seconds: float) -> str:
    try:
        return _time(_THEIRS, workload, workload.write(folder, PRECISION, 1, _STEPS), seconds)
    except RunFailed as failure:  # That says nothing against the card or Maester.
        return f"no figure: {failure}"


def _time(contender: Contender, workload: Workload, job: Job, seconds: float) -> str:
    timing, peak = contender.time(job, seconds), card_of(DEVICE).teraflops
    speed = timing.tokens_per_second
    mfu = f", MFU {speed * workload.flops_per_token(job) / peak / 1e12:.1%}" if peak else ""
    return f"{speed:,.0f} tokens/s{mfu}, {timing.peak_gib:.1f} GiB"


def _resume(workload: Workload, folder: Path, seconds: float) -> str:
    """Steps 4 to 6 run twice: after an async save, and from it."""
    job, runs = workload.write(folder, PRECISION, 1, 6), list[list[float]]()
    command = [sys.executable, "train.py", str(job.path("maester.toml")), *_AS_THE_RECIPES]
    command += ["--train-num-steps=6", "--warmup-steps=10", "--log-freq=1", "--compile=false"]
    command += ["--enable-checkpoint=true", "--checkpoint-interval=3", "--model-weights-only=true"]
    for _ in range(2):
        output, failure = run_until(command, seconds / 2, {})
        if failure or bool(runs) != ("Resuming from" in output):
            raise RunFailed(failure or "it did not resume", output)
        runs.append(_outcome(job)[0])
        shutil.rmtree(_folder_of(job).checkpoint(6))
        shutil.rmtree(_folder_of(job).export)
    # A GPU's attention sums its gradients in no fixed order.
    differences = [abs(a - b) for a, b in zip(*runs, strict=True)]
    found = f"the resumed job's losses differ by at most {max(differences):.1e}"
    if not all(each < 0.01 for each in differences):
        raise RunFailed(found)
    return found


def _folder_of(job: Job) -> JobFolder:
    return JobFolder.of(load_config(job.path("maester.toml")))


def _outcome(job: Job) -> tuple[list[float], list[str]]:
    """The logged losses, and the warnings."""
    folder = _folder_of(job)
    logged = (json.loads(line)["loss"] for line in folder.metrics.read_text().splitlines())
    losses = [math.nan if each is None else each for each in logged]
    return losses, [line for line in folder.log(0).read_text().splitlines() if "Warning" in line]


def _test_kernels(folder: Path, seconds: float) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "kernel"]
    command += ["tests/unit/kernels", "tests/jobs/kernels"]
    if not lacking("xdist"):  # Most of their time goes to compiling.
        command += [f"--numprocesses={min(6, usable_cores())}", "--dist=worksteal"]
    output, failure = run_until(command, seconds, {"HF_HUB_OFFLINE": "1"})
    if failure:
        raise RunFailed(failure, output)
    return output.splitlines()[-1]


def run_checks(wanted: list[Check], seconds: float, write: Callable[[str], None]) -> int:
    """1 if one failed, else 3 if there was not time for all, and else 0."""
    deadline, verdicts = time.monotonic() + seconds, set()
    with tempfile.TemporaryDirectory() as folder:
        for number, check in enumerate(wanted, start=1):
            began = time.monotonic()
            allowed = min(deadline - began, _LARGEST_SHARE * seconds)
            verdict, found = _attempt(check, Path(folder, str(number)), allowed)
            verdicts.add(verdict)
            write(f"{check.name}: {verdict} ({time.monotonic() - began:.0f} s)")
            write("".join(f"    {line}\n" for line in found.splitlines()))
    return 1 if "FAILED" in verdicts else 3 * ("unfinished" in verdicts)


def _attempt(check: Check, folder: Path, seconds: float) -> tuple[str, str]:
    if check.obstacle:
        return "skipped", check.obstacle
    if seconds < _LEAST_SECONDS:
        return "unfinished", "no time was left"
    try:
        return "done", check.run(folder, seconds)
    except RunFailed as failure:
        verdict = "unfinished" if str(failure) == OUT_OF_TIME else "FAILED"
        return verdict, "\n".join([str(failure), *failure.output.splitlines()[-_LAST_LINES:]])
    except Exception:  # The other checks may still work.
        return "FAILED", traceback.format_exc()


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="what does not fit is left out")
    parser.add_argument("--only", default="", help="a part of the checks' names")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"), help="is appended to")
    parser.add_argument(
        "--dry-run", "--rehearse", action="store_true", help="with tiny models, on a CPU too"
    )
    options = parser.parse_args(words)
    if DEVICE.type == "cpu" and not options.dry_run:
        print("There is no GPU. ARGS=--dry-run tries this script on a CPU.", file=sys.stderr)
        return 2
    known = checks(options.dry_run)
    if not (wanted := [each for each in known if options.only.lower() in each.name.lower()]):
        parser.error(f"--only matches none of: {'; '.join(each.name for each in known)}")

    def write(text: str) -> None:
        with options.out.open("a") as file:
            print(text, file=file)
        print(text, flush=True)

    write(f"{describe_machine()}\n")
    # The rest is for starting, and for ending a run that is late.
    return run_checks(wanted, 60 * options.minutes - 30, write)


if __name__ == "__main__":
    sys.exit(main())
