"""Short pretraining runs of small models on real text, for the benchmarks of convergence."""

import argparse
import hashlib
import json
import multiprocessing
import random
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import DEVICE, PRECISION
from maester.cli import main as maester
from maester.config import Config
from maester.config.loading import overridden
from maester.data.toy import train_tokenizer
from maester.distributed.handshake import Purpose
from maester.distributed.world import World, start_world
from maester.launcher import Launch, usable_cores
from maester.resolve.run import resolve
from maester.resolve.spec import RunSpec
from maester.training.trainer import Trainer

Settings = dict[str, Any]

SEQ_LEN, SEQUENCES = 64, 64
VOCABULARY = 384
"""It is this small so that, as in a large model, the blocks have most of the parameters."""
_PACKAGES = ["linux-doc-6.1", "python3.11-doc"]
_DOCUMENT_CHARACTERS = 2000
_HELD_OUT_EVERY = 40


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, help="a folder of .txt files. Default: Debian's Linux and Python docs"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("data/convergence"),
        help="keeps the corpus and each run's loss, so that a second call goes on from the first",
    )
    parser.add_argument("--seeds", type=int, default=3)


def model_of(family: str, width: int) -> Settings:
    heads = max(2, width // 32)
    sizes = {"dim": width, "n_layers": 2, "n_heads": heads}
    sizes["n_kv_heads"] = heads if heads % 2 else heads // 2
    sizes |= {"head_dim": width // heads, "ffn_dim": 3 * width}
    return {"model_name": family} | {f"model.{name}": size for name, size in sizes.items()}


def pool() -> ProcessPoolExecutor:
    workers = usable_cores() if DEVICE.type == "cpu" else 1
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


@dataclass(frozen=True)
class Runs:
    """Trains on the corpus in a folder, and remembers the losses there."""

    folder: Path

    @classmethod
    def prepared(cls, options: argparse.Namespace) -> "Runs":
        runs = cls(options.folder.resolve())
        if not (runs.folder / "tokens").exists():
            _write_corpus(_texts(options.text), runs.folder)
        return runs

    @property
    def text_bytes(self) -> int:
        return sum(len(json.loads(line)["text"].encode()) for line in self._lines("train.jsonl"))

    def shared_settings(self) -> Settings:
        tokens = self.folder / "tokens"
        return {
            "flavor": "debugmodel",
            "tokenizer_name": str(self.folder / "tokenizer"),
            "dump_dir": str(self.folder / "jobs"),
            "seq_len": SEQ_LEN,
            "global_batch_size": SEQUENCES,
            "train_batch_size": SEQUENCES,
            "mixed_precision_param": PRECISION,
            "ac_mode": "none",
            "eval_num_batches": 16,
            "dataset.data_dirs": [str(tokens / "train")],
            "dataset.eval_dirs": [str(tokens / "held-out")],
            "dataset.num_data_workers": 0,
        }

    def resolved(self, settings: Settings) -> RunSpec:
        return resolve(overridden(Config(), self.shared_settings() | settings), 1, _world().device)

    def loss(self, settings: Settings) -> float:
        """Returns the validation loss after a run. It trains only if it has not done so before."""
        spec = self.resolved(settings)
        decided = spec.config.model_dump_json(exclude_defaults=True)
        key = hashlib.sha256(decided.encode()).hexdigest()
        for record in map(json.loads, self._lines("losses.jsonl")):
            if record["key"] == key:
                return float(record["loss"])
        loss = _train(spec)
        with (self.folder / "losses.jsonl").open("a") as file:
            file.write(json.dumps({"key": key, "loss": loss, "settings": settings}) + "\n")
        return loss

    def losses(self, settings: Settings, seeds: int) -> list[float]:
        return [self.loss(settings | {"seed": seed}) for seed in range(seeds)]

    def _lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []


@cache
def _world() -> World:
    torch.set_num_threads(1)
    return start_world(Launch.from_environment(), 300, "auto", Purpose.of(["benchmark"], None))


def _train(spec: RunSpec) -> float:
    """Makes a job's steps without its folder, so that the compiled blocks serve the next too."""
    trainer = Trainer(spec, _world())
    trainer.load()
    with closing(trainer.batches()) as batches:
        for _ in range(spec.last_step):
            trainer.train_step(next(batches))
    return float(trainer.validator.run()["eval/held-out/loss"])


def _texts(folder: Path | None) -> list[str]:
    if folder:
        return [path.read_text() for path in sorted(folder.rglob("*.txt"))]
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(["apt-get", "download", *_PACKAGES], cwd=name, check=True)
        for package in list(Path(name).glob("*.deb")):
            subprocess.run(["dpkg-deb", "--extract", package, name], check=True)
        sources = sorted(Path(name).rglob("*.rst.txt"))
        return [path.read_text() for path in sources if "translations" not in path.parts]


def _write_corpus(texts: Sequence[str], folder: Path) -> None:
    """Holds whole files out, cuts all into documents, and tokenizes them."""
    shutil.rmtree(folder / "tokenizer", ignore_errors=True)  # An earlier call may have failed.
    folder.mkdir(parents=True, exist_ok=True)
    held_out = texts[::_HELD_OUT_EVERY]
    train = [text for number, text in enumerate(texts) if number % _HELD_OUT_EVERY]
    for name, files in {"train": train, "held-out": held_out}.items():
        documents = [document for text in files for document in _documents(text)]
        random.Random(0).shuffle(documents)
        lines = (json.dumps({"text": document}) + "\n" for document in documents)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    train_tokenizer(train[::7], VOCABULARY, folder / "tokenizer")
    sources = [str(folder / "train.jsonl"), str(folder / "held-out.jsonl")]
    config = folder / "corpus.toml"
    config.write_text(f'flavor = "debugmodel"\ndataset.data_dirs = {json.dumps(sources)}')
    tokenizer = f"--tokenizer-name={folder / 'tokenizer'}"
    assert maester(["data", "tokenize", str(config), str(folder / "tokens"), tokenizer]) == 0


def _documents(text: str) -> Iterator[str]:
    document = ""
    for paragraph in text.split("\n\n"):
        document += f"{paragraph}\n\n"
        if len(document) > _DOCUMENT_CHARACTERS:
            yield document
            document = ""
    if document.strip():
        yield document
