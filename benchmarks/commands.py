"""How long the commands take, as a user runs them, on a small and a large input."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from maester.data.toy import build_toy_corpus

SIZES = {
    "small": {"megabytes": 2, "conversations": 1000, "steps": 1000, "dim": 128, "layers": 2},
    "large": {"megabytes": 40, "conversations": 50_000, "steps": 100_000, "dim": 1024, "layers": 8},
}


def seconds_of(folder: Path, *words: object) -> float:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    command = [sys.executable, "-m", "maester", *map(str, words)]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def write_inputs(folder: Path, size: dict[str, int]) -> None:
    """Writes the standard library as text, copies of the toy's conversations, and configs."""
    build_toy_corpus(folder / "toy")
    texts = [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    with (folder / "text.jsonl").open("w") as file:
        for text in cycle(texts):
            if file.tell() > size["megabytes"] * 1e6:
                break
            print(json.dumps({"text": text}), file=file)
    chats = (folder / "toy/orders.jsonl").read_text().splitlines()
    (folder / "chats.jsonl").write_text("\n".join(islice(cycle(chats), size["conversations"])))
    common = (
        'job_name = "job"\nmodel_name = "llama3"\nflavor = "debugmodel"\nseq_len = 128\n'
        'tokenizer_name = "toy/tokenizer"\ntrain_num_steps = 1\nglobal_batch_size = 1\n'
        "model_weights_only = false\n"
        f"[model]\ndim = {size['dim']}\nffn_dim = {4 * size['dim']}\nn_layers = {size['layers']}\n"
    )
    (folder / "text.toml").write_text(f'{common}[dataset]\ndata_dirs = ["text.jsonl"]\n')
    sft = '[sft]\nim_start_token = "<bos>"\nim_end_token = "<eos>"\n'
    (folder / "chat.toml").write_text(f'{common}[dataset]\ndata_dirs = ["chats.jsonl"]\n{sft}')


def timings(folder: Path, size: dict[str, int]) -> Iterator[tuple[str, float]]:
    write_inputs(folder, size)
    yield "One step and a save, cold caches", seconds_of(folder, "train", "text.toml")
    yield "The same, warm caches", seconds_of(folder, "train", "text.toml", "--job-name=again")
    yield "export", seconds_of(folder, "export", "jobs/job", "exported")
    yield "data tokenize", seconds_of(folder, "data", "tokenize", "text.toml", "tokens")
    yield "data pack", seconds_of(folder, "data", "pack", "chat.toml", "packed.parquet")
    yield "data dump", seconds_of(folder, "data", "dump", "jobs/job")
    metrics = folder / "jobs/job/metrics.jsonl"
    line = json.loads(metrics.read_text().splitlines()[-1])
    lines = (line | {"step": n, "tokens": 128 * n} for n in range(1, size["steps"] + 1))
    metrics.write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    yield "report", seconds_of(folder, "report", "jobs/job")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    for name in parser.parse_args().sizes:
        print(f"{name}: {SIZES[name]}")
        with tempfile.TemporaryDirectory() as folder:
            for what, seconds in timings(Path(folder), SIZES[name]):
                print(f"  {what:<36}{seconds:7.1f} s", flush=True)


if __name__ == "__main__":
    main()
