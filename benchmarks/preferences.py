"""DPO on SmolLM2-135M-Instruct: what it learns with the defaults, and its speed beside TRL's."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.measuring import DEVICE, PRECISION, describe_machine, spread
from maester.data.toy import build_toy_corpus
from maester.hardware.device import wait_for_device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = "smollm2_135m_dpo"
HELD_OUT_PAIRS = 20
PAIRS_IN_A_STEP, SEQ_LEN = 4, 768
"""Both trainers get about the same number of useful tokens in a step."""

Pair = dict[str, Any]


def train(job: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The metrics of a job of the recipe."""
    flags = [f"--{name}={value}" for name, value in ({"job_name": job} | settings).items()]
    command = [sys.executable, "-m", "maester", "train", RECIPE, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return list(map(json.loads, Path("jobs", job, "metrics.jsonl").read_text().splitlines()))


def learning(options: argparse.Namespace) -> None:
    build_toy_corpus(Path("data/toy"))
    last = train("tuned", {})[-1]
    prefix = "eval/held-out-preferences/"
    print(
        f"After {last['step']} steps, the held-out loss is {last[prefix + 'loss']:.3f}, the margin "
        f"{last[prefix + 'reward_margin']:.3f} and the accuracy "
        f"{last[prefix + 'reward_accuracy']:.0%}."
    )
    lines = Path("data/toy/held-out-preferences.jsonl").read_text().splitlines()
    pairs = list(map(json.loads, lines[:HELD_OUT_PAIRS]))
    for name in MODEL, "jobs/tuned/export":
        count = _likelier_chosen(name, pairs)
        print(f"{name} finds the chosen answer likelier in {count} of {len(pairs)} pairs.")


@torch.no_grad()
def _likelier_chosen(name: str, pairs: list[Pair]) -> int:
    """Counts, in transformers, the pairs whose chosen conversation is the likelier one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def nats(pair: Pair, side: str) -> float:
        texts = {"system": pair["system"], "user": pair["prompt"], "assistant": pair[side]}
        turns = [{"role": role, "content": text} for role, text in texts.items()]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt", return_dict=True).input_ids
        return model(ids, labels=ids).loss.item() * (ids.size(1) - 1)

    return sum(nats(pair, "chosen") < nats(pair, "rejected") for pair in pairs)


def speed(options: argparse.Namespace) -> None:
    pairs = _pairs(PAIRS_IN_A_STEP * options.steps)
    Path("pairs.json").write_text(json.dumps(pairs))
    print(describe_machine())
    ratios = []
    for run in range(options.runs):
        ours = _maester_speed(f"speed-{run}", options.steps)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            theirs, filled = pool.apply(_trl_speed, (pairs, options.trl_checkpointing))
        ratios.append(ours / theirs)
        print(
            f"Useful tokens/s: Maester {ours:.0f}, TRL {theirs:.0f}, in batches that are "
            f"{filled:.0%} full.",
            flush=True,
        )
    print(f"Maester is {spread(ratios, '.2f')} times as fast.")


def _pairs(count: int) -> list[Pair]:
    """The lengths are log-normal, with a long tail as chat data has it."""
    generator = np.random.default_rng(0)

    def turns(role: str, word: str, median: int) -> list[dict[str, str]]:
        length = int(np.clip(generator.lognormal(np.log(median), 0.8), 2, 6 * median))
        return [{"role": role, "content": " ".join([word] * length)}]

    system = [{"role": "system", "content": "Answer."}]
    return [
        {
            "prompt": system + turns("user", "why", 16),
            "chosen": turns("assistant", "yes", 40),
            "rejected": turns("assistant", "no", 40),
        }
        for _ in range(count)
    ]


def _maester_speed(job: str, steps: int) -> float:
    settings = {
        "seq_len": SEQ_LEN,
        "train_num_steps": steps,
        "log_freq": 1,
        "compile": DEVICE.type != "cpu",
        "mixed_precision_param": PRECISION,
        "enable_checkpoint": False,
        "model_weights_only": False,
        "dataset.data_dirs": "pairs.json",
        "dataset.eval_dirs": "[]",
        "eval_num_batches": "none",
    }
    _, *timed = train(job, settings)
    useful = SEQ_LEN * timed[0]["data/padding_efficiency"] * len(timed)
    return useful / sum(line["step_seconds"] for line in timed)


def _trl_speed(pairs: list[Pair], checkpointing: bool) -> tuple[float, float]:
    """The useful tokens/s of TRL's trainer after its first step, and the useful share of all."""
    import datasets
    import trl

    ends, masks = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            wait_for_device(DEVICE)
            ends.append(time.perf_counter())

    class Trainer(trl.DPOTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
            masks.append(inputs["attention_mask"])
            return super().training_step(model, inputs, *more)

    settings = trl.DPOConfig(
        "trl",
        per_device_train_batch_size=PAIRS_IN_A_STEP,
        num_train_epochs=1,
        gradient_checkpointing=checkpointing,
        bf16=PRECISION == "bfloat16",
        use_cpu=DEVICE.type == "cpu",
        save_strategy="no",
        report_to=[],
    )
    data = datasets.Dataset.from_list(pairs)
    with redirect_stdout(sys.stderr):
        Trainer(MODEL, args=settings, train_dataset=data, callbacks=[Clock()]).train()
    # As for Maester, the share of padding is that of all the data.
    filled = sum(each.sum().item() for each in masks) / sum(each.numel() for each in masks)
    return filled * sum(each.numel() for each in masks[1:]) / (ends[-1] - ends[0]), filled


def main() -> None:
    parts = {each.__name__: each for each in (learning, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--steps", type=int, default=5, help="of speed; the first is not timed")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--trl-checkpointing", action="store_true", help="TRL's default, which is slower"
    )
    options = parser.parse_args()
    for name in options.only or parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            parts[name](options)


if __name__ == "__main__":
    main()
