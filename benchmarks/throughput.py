"""Tokens per second of Maester and its peers, in alternating runs of the same jobs."""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import CONTENDERS, RunFailed, Timing
from benchmarks.job import Job
from benchmarks.measuring import DEVICE, PRECISION, describe_machine, matmul_ceiling, spread
from benchmarks.workloads import WORKLOADS

_MOST_SECONDS = 1800


def alternate(job: Job, names: list[str], runs: int) -> tuple[dict[str, list[Timing]], list[float]]:
    """Each trainer's runs, and the ceiling before every run. The first ones end with a profile."""
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    ceilings = []
    for run in range(runs):
        for name in [*timings][:: -1 if run % 2 else 1]:
            ceilings.append(matmul_ceiling(job.precision))
            torch.cuda.empty_cache()
            try:
                timing = CONTENDERS[name].time(
                    replace(job, profiles=job.profiles and run == 0), _MOST_SECONDS
                )
            except RunFailed as failure:
                print(f"{name} failed: {failure}", flush=True)
                del timings[name]
                continue
            timings[name].append(timing)
            print(f"run {run + 1}, {name}: {timing.tokens_per_second:,.0f} tokens/s", flush=True)
    counts = {name: each[0].parameters for name, each in timings.items()}
    if len(set(counts.values())) > 1:
        sys.exit(f"These are not the same model. Their parameters: {counts}")
    return timings, ceilings


def report(timings: dict[str, list[Timing]], ceilings: list[float], flops: float) -> None:
    """A ratio is of two runs of the same round."""
    print(f"Matmul ceiling: {spread((each / 1e9 for each in ceilings), ',.0f')} GFLOP/s")
    headings = "Trainer", "Tokens/s", "Of the ceiling", "Peak GiB", "Maester's speed over it"
    speeds, profiles = Table(*headings, box=box.MARKDOWN), Table("Seconds", box=box.MARKDOWN)
    for name, runs in timings.items():
        rates = [each.tokens_per_second for each in runs]
        pairs = zip(timings.get("maester", []), rates, strict=False)
        ratios = [ours.tokens_per_second / theirs for ours, theirs in pairs if name != "maester"]
        share = statistics.median(rates) * flops / statistics.median(ceilings)
        peak = f"{statistics.median(each.peak_gib for each in runs):.2f}"
        ratio = spread(ratios, ".2f") if ratios else ""
        speeds.add_row(name, spread(rates, ",.0f"), f"{share:.0%}", peak, ratio)
        if profile := runs[0].profile:
            for kind in [] if profiles.rows else profile:
                profiles.add_column(kind)
            profiles.add_row(name, *(f"{seconds:.3g}" for seconds in profile.values()))
    Console(width=120).print(speeds, profiles if profiles.rows else "")


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["A", "B", "C"])
    parser.add_argument("--trainers", nargs="+", choices=CONTENDERS, default=[*CONTENDERS][:4])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="the later half is timed")
    parser.add_argument("--profile", action="store_true", help="say where one more step goes")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default=PRECISION)
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a setting for Maester"
    )
    options, complete = parser.parse_args(words), True
    if options.steps < 3 or min(options.runs, options.ranks) < 1:
        parser.error("--steps must be at least 3, and --runs and --ranks at least 1")
    with tempfile.TemporaryDirectory() as folder:
        for name in dict.fromkeys(options.workloads):
            print(f"Workload {name}: {options.ranks} x {describe_machine(options.precision)}")
            workload = WORKLOADS[name]
            job = workload.write(
                Path(folder, name), options.precision, options.ranks, options.steps
            )
            job = replace(job, profiles=options.profile, overrides=[f"--{x}" for x in options.set])
            able = []
            for trainer in dict.fromkeys(options.trainers):
                if obstacle := CONTENDERS[trainer].obstacle(job):
                    print(f"{trainer} cannot run it: {obstacle}.")
                else:
                    able.append(trainer)
            timings, ceilings = alternate(job, able, options.runs)
            complete &= len(timings) == len(able)
            devices = 1 if DEVICE.type == "cpu" else options.ranks
            if timings:
                report(timings, ceilings, workload.flops_per_token(job) / devices)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
