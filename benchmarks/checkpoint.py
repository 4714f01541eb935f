"""How long a save holds training up, and what its checksums cost."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks.workloads import WORKLOADS, Workload
from maester.checkpoint.manifest import find_damage
from maester.checkpoint.store import remove_checkpoints
from maester.config import load_config
from maester.data.toy import build_toy_corpus
from maester.distributed.world import World, join
from maester.launcher import Launch
from maester.resolve.run import resolve
from maester.training.saver import Saver
from maester.training.trainer import Trainer

_NO_HASH = SimpleNamespace(update=lambda data: None, hexdigest=str)


def stepped_trainer(workload: Workload, folder: Path, world: World) -> Trainer:
    """The workload's model after one short step, which gives it optimizer state."""
    build_toy_corpus(folder / "toy")
    settings = {
        **workload.model_settings,
        "seq_len": 64,
        "compile": False,
        "tokenizer_name": folder / "toy" / "tokenizer",
        "dataset.data_dirs": [folder / "toy" / "code"],
        "dump_dir": folder,
    }
    config = load_config(os.devnull, settings)
    trainer = Trainer(resolve(config, world.size, world.device), world)
    trainer.load()
    with closing(trainer.batches()) as batches:
        trainer.train_step(next(batches))
    trainer.guard.catch_up(print)
    return trainer


def measure(trainer: Trainer, runs: int) -> None:
    spec, job = trainer.spec, trainer.spec.job
    saver = Saver(spec.checkpoints, job, trainer.world, spec.data.tokenizer, lambda _: None)
    checkpoint = job.checkpoint(trainer.step)
    seconds: dict[str, list[float]] = {}

    def timed(name: str, work: Callable[[], object]) -> None:
        began = time.perf_counter()
        work()
        seconds.setdefault(name, []).append(time.perf_counter() - began)

    for _ in range(runs):
        timed("synchronous save", lambda: saver.save(*trainer.snapshot()))
        timed("verifying, from the page cache", lambda: find_damage(checkpoint))
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
        remove_checkpoints([checkpoint])
        with mock.patch("xxhash.xxh3_128", lambda: _NO_HASH):
            timed("the same without checksums", lambda: saver.save(*trainer.snapshot()))
        remove_checkpoints([checkpoint])
        timed("stall of an async save", lambda: saver.start(*trainer.snapshot()))
        saver.wait()
        remove_checkpoints([checkpoint])

    print(f"A checkpoint of {size / 1e9:.2f} GB. Seconds, as the median of {runs} and their range:")
    median = {name: statistics.median(each) for name, each in seconds.items()}
    for name, each in seconds.items():
        print(f"  {name:<32}{median[name]:7.3f}   {min(each):.3f} to {max(each):.3f}")
    stall = median["stall of an async save"] / median["synchronous save"]
    added = median["synchronous save"] / median["the same without checksums"] - 1
    print(f"An async save stalls for {stall:.0%} of a save.", _verdict(stall, 0.25))
    print(f"Checksums add {added:.0%} to a save.", _verdict(added, 0.15))


def _verdict(share: float, target: float) -> str:
    return f"The target of at most {target:.0%} is {'met' if share <= target else 'MISSED'}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    parser.add_argument("--workload", choices=WORKLOADS, default="A", help="whose model to take")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, join(Launch(), 300) as world:
        measure(stepped_trainer(WORKLOADS[options.workload], Path(folder), world), options.runs)


if __name__ == "__main__":
    main()
