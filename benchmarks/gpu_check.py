"""On one GPU and with no network: test every kernel, then time Llama 3 1B and Gemma 3 1B."""

import argparse
import re
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.contenders import CONTENDERS, Contender, RunFailed, run_until
from benchmarks.job import Job
from benchmarks.measuring import DEVICE, PRECISION, describe_machine
from benchmarks.workloads import Workload
from maester.hardware.cards import peak_flops
from maester.hardware.detection import card_of
from maester.hardware.device import device_name
from maester.launcher import usable_cores

_BASELINE = Contender("hugging_face:train_by_blocks")
_STEPS = 10
_SHARE_OF_THE_TESTS = 0.35


def lacking(*modules: str) -> str | None:
    missing = [name for name in modules if find_spec(name) is None]
    return f"{' and '.join(missing)} not installed" if missing else None


def test_kernels(seconds: float) -> bool:
    """False if a test failed or did not finish."""
    if why := lacking("pytest", "hypothesis"):
        print(f"Skipped the kernels' tests: {why}.")
        return True
    command = [sys.executable, "-m", "pytest", "-v", "--no-header", "-m", "kernel", "tests/kernels"]
    if not lacking("xdist"):  # Most of their time goes to compiling.
        command += [f"--numprocesses={min(6, usable_cores())}", "--dist=worksteal"]
    output, failure = run_until(command, seconds, {"HF_HUB_OFFLINE": "1"})
    print(
        *(line for line in output.splitlines() if not re.fullmatch(r"(tests/\S+)? ?", line)),
        sep="\n",
    )
    print("Not all of the kernels' tests finished and passed." if failure else "", flush=True)
    return failure is None


def variants(job: Job) -> dict[str, tuple[Contender, Job, str | None]]:
    """Who runs what, or why not."""
    card, ours = card_of(DEVICE), CONTENDERS["maester"]
    has_float8 = card.has_float8 or DEVICE.type == "cpu"
    no_float8 = lacking("torchao") if has_float8 else f"{card.name} has no float8"
    return {
        f"Maester, {job.precision}": (ours, job, None),
        "Maester, float8": (ours, replace(job, overrides=["--enable-float8=true"]), no_float8),
        f"transformers, {job.precision}": (_BASELINE, job, lacking("transformers", "accelerate")),
    }


def time_models(workloads: dict[str, Workload], deadline: float) -> bool:
    """False if one of Maester's runs failed. The two models take turns, in case time runs out."""
    print("| Model | Trainer | Tokens/s | MFU | Peak GiB |\n|---|---|---|---|---|")
    peak, passed = peak_flops(device_name(DEVICE)), True
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            each.write(Path(folder, str(number)), PRECISION, 1, _STEPS)
            for number, each in enumerate(workloads.values())
        ]
        for turn in zip(*(variants(job).items() for job in jobs), strict=True):
            for model, (name, (contender, job, why)) in zip(workloads, turn, strict=True):
                left = deadline - time.monotonic()
                if why:
                    print(f"| {model} | {name} | skipped: {why} | | |")
                    continue
                try:
                    if left < 20:
                        raise RunFailed("no time was left")
                    timing = contender.time(job, left)
                except RunFailed as failure:
                    print(f"| {model} | {name} | failed: {failure} | | |", flush=True)
                    passed &= contender is _BASELINE
                    continue
                speed = timing.tokens_per_second
                mfu = f"{speed * workloads[model].flops_per_token(job) / peak:.1%}" if peak else ""
                row = model, name, f"{speed:,.0f}", mfu, f"{timing.peak_gib:.1f}"
                print(f"| {' | '.join(row)} |", flush=True)
    return passed


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="what does not fit is cut short")
    parser.add_argument("--rehearse", action="store_true", help="with tiny models, on a CPU too")
    options, start = parser.parse_args(words), time.monotonic()
    if DEVICE.type == "cpu" and not options.rehearse:
        print("There is no GPU. ARGS=--rehearse tries this script on a CPU.", file=sys.stderr)
        return 2
    flavor, length = ("debugmodel", 128) if options.rehearse else ("1B", 4096)
    sequences = 2 if card_of(DEVICE).memory_gib > 60 else 1
    workloads = {
        f"{title} {flavor}": Workload(family, flavor, {}, length, sequences)
        for title, family in {"Llama 3": "llama3", "Gemma 3": "gemma3"}.items()
    }
    print(f"{describe_machine()}. A step is {sequences} x {length} tokens.", flush=True)
    seconds = 60 * options.minutes - 20  # For starting, and for ending a run that is late.
    tested = test_kernels(_SHARE_OF_THE_TESTS * seconds)
    return 0 if time_models(workloads, start + seconds) and tested else 1


if __name__ == "__main__":
    sys.exit(main())
