"""Tokens per second of Maester and the Hugging Face Trainer, in alternating runs of one job."""

import argparse
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import workload
from benchmarks.timed import TRAINERS
from maester.data.toy import build_toy_corpus
from maester.hardware.device import device_name, device_type, has_bfloat16


def measure(
    trainer: str, model: str, ranks: int, precision: str, folder: Path
) -> tuple[float, float]:
    """Tokens per second of all ranks in the median step, and rank 0's peak memory in GiB."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = str(max(1, torch.get_num_threads() // ranks))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", "benchmarks.timed", trainer, model, precision, str(folder)]
    environment = os.environ | workload.ALLOCATOR | {"OMP_NUM_THREADS": threads}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{trainer} failed:\n{run.stderr}")
    timing = json.loads((folder / "timing.json").read_text())
    # Counted from the end: Maester first tries its optimizer on tiny parameters.
    ends = timing["ends"][workload.FIRST_TIMED_STEP - workload.STEPS - 2 :]
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    tokens = ranks * workload.SEQUENCES_PER_RANK * workload.SEQ_LEN
    return tokens / seconds, timing["peak_bytes"] / 2**30


def main() -> None:
    device = torch.device(device_type())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=workload.MODELS, default="llama")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--precision",
        choices=["bfloat16", "float32"],
        default="bfloat16" if has_bfloat16(device) else "float32",
        help="default: bfloat16 where the hardware has it, as emulating it measures little",
    )
    options = parser.parse_args()
    print(
        f"{options.ranks} x {device_name(device)}, {options.precision}, torch {torch.__version__}"
    )

    results: dict[str, list[tuple[float, float]]] = {trainer: [] for trainer in TRAINERS}
    with tempfile.TemporaryDirectory() as folder:
        build_toy_corpus(Path(folder, "toy"))
        for run, trainer in itertools.product(range(options.runs), TRAINERS):
            results[trainer].append(
                measure(trainer, options.model, options.ranks, options.precision, Path(folder))
            )
            print(f"run {run + 1}, {trainer}: {results[trainer][-1][0]:,.0f} tokens/s", flush=True)

    print(f"\n{'':<20}{'tokens/s':>9}{'range':>17}{'peak GiB':>10}")
    medians = {}
    for trainer, runs in results.items():
        speeds, peaks = zip(*runs, strict=True)
        medians[trainer] = statistics.median(speeds)
        spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
        print(f"{trainer:<20}{medians[trainer]:>9,.0f}{spread:>17}{max(peaks):>10.2f}")
    ours = medians.pop("maester")
    print(
        f"\nMaester is {ours / max(medians.values()):.2f} times as fast as the best of the others."
    )


if __name__ == "__main__":
    main()
