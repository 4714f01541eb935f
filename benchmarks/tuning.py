"""Packing, QLoRA's memory, LoRA's speed beside PEFT, and a task learned from start to end."""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from maester.config import load_config
from maester.config.settings import ModelSettings
from maester.data.chat.packing import pack_tokens
from maester.data.toy import build_toy_corpus
from maester.hardware.device import device_type, has_bfloat16, select_device
from maester.models.registry import resolve_architecture
from maester.models.spec import parameter_shapes
from maester.resolve.model import model_spec_of

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECIPE = "smollm2_135m_sft"
SEQ_LEN, PADDED_BATCH, CONVERSATIONS = 1024, 4, 32
PACKED_CONVERSATIONS, RUNS = 10**6, 3
PRECISION = "bfloat16" if has_bfloat16(torch.device(device_type())) else "float32"


def lengths(count: int, median: int, most: int) -> Any:
    """Log-normal, with a long tail as chat data has it."""
    return np.random.default_rng(0).lognormal(np.log(median), 0.8, count).clip(24, most).astype(int)


def train(job: str, settings: dict[str, Any]) -> Path:
    """The folder of a job of the recipe. It starts from the model that it is compared with."""
    settings = {"job_name": job, "forced_load_path": MODEL} | settings
    flags = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "maester", "train", RECIPE, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return Path("jobs", job)


def packing() -> None:
    sizes = lengths(PACKED_CONVERSATIONS, 350, 4096)
    tokens = np.random.default_rng(0).integers(-49_152, 49_152, sizes.sum(), np.int32)
    began, how = time.perf_counter(), {"seq_len": 4096, "sft.use_packed": True}
    header = pack_tokens(
        tokens,
        sizes,
        np.arange(len(sizes)),
        how,
        dict.fromkeys(["truncated", "dropped", "bad"], 0),
        Path("packed.parquet"),
    )
    print(
        f"Packed and wrote {header.conversations:,} conversations of {header.tokens:,} tokens in "
        f"{time.perf_counter() - began:.0f} s. The sequences are {header.efficiency:.2%} full."
    )


def memory() -> None:
    for flavor in ("8B", "70B"):
        sizes = resolve_architecture(ModelSettings(model_name="llama3", flavor=flavor), 0)
        model = model_spec_of(sizes, load_config("llama3_8b_qlora")).build()
        plain = {name: 2 * int(np.prod(shape)) for name, shape in parameter_shapes(sizes).items()}
        ours = {name: model.get_parameter(name).nbytes for name in plain}
        blocks, whole = (
            sum(ours[name] for name in names) / sum(plain[name] for name in names)
            for names in ([name for name in ours if name.startswith("layers.")], list(ours))
        )
        print(
            f"Llama 3 {flavor} in NF4: its blocks have {blocks:.1%} of bfloat16's bytes, "
            f"and with embedding and head {whole:.1%}."
        )


def speed() -> None:
    chats = []
    for length in lengths(CONVERSATIONS, 200, SEQ_LEN) - 12:  # Less the template's tokens.
        texts = {"user": " word" * (length // 3), "assistant": " word" * (length - length // 3)}
        chats.append([{"role": role, "content": text} for role, text in texts.items()])
    Path("chats.json").write_text(json.dumps(chats))
    ratios = []
    for run in range(RUNS):
        ours = _maester_speed(f"speed-{run}")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            theirs, filled = pool.apply(_peft_speed, (MODEL, chats))
        ratios.append(ours / theirs)
        print(
            f"Useful tokens/s in {PRECISION}: Maester {ours:.0f}, PEFT {theirs:.0f}, "
            f"in batches that are {filled:.0%} full.",
            flush=True,
        )
    print(
        f"Maester is {statistics.median(ratios):.2f} times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


def _maester_speed(job: str) -> float:
    settings = {
        "lora": "{}",
        "seq_len": SEQ_LEN,
        "sft.overlong": "truncate",
        "global_batch_size": 1,
        "train_num_steps": 5,
        "log_freq": 1,
        "compile": True,
        "mixed_precision_param": PRECISION,
        "enable_checkpoint": False,
        "model_weights_only": False,
        "dataset.data_dirs": "chats.json",
        "dataset.eval_dirs": "[]",
    }
    lines = list(map(json.loads, (train(job, settings) / "metrics.jsonl").read_text().splitlines()))
    return statistics.median(
        x["tokens_per_second"] * x["data/padding_efficiency"] for x in lines[2:]
    )


def _peft_speed(name: str, chats: list[Any]) -> tuple[float, float]:
    """A plain loop, with each batch padded to its longest conversation."""
    import peft

    device, lora = select_device(0), load_config("llama3_8b_qlora").lora
    assert lora
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{name}-Instruct")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, PRECISION))
    options = {"lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "r": lora.r}
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=lora.target_modules, **options)
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    texts = [
        "".join(f"<|im_start|>{x['role']}\n{x['content']}<|im_end|>\n" for x in y) for y in chats
    ]
    batches = [
        tokenizer(texts[start : start + PADDED_BATCH], padding=True, return_tensors="pt").to(device)
        for start in range(0, len(texts), PADDED_BATCH)
    ]
    seconds = []
    for batch in batches[:4]:
        began, labels = (
            time.perf_counter(),
            batch["input_ids"].where(batch.attention_mask == 1, -100),
        )
        model(**batch, labels=labels, use_cache=False).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()
        seconds.append((time.perf_counter() - began) / labels.numel())
    masks = torch.cat([batch.attention_mask.flatten() for batch in batches])
    filled = masks.float().mean().item()
    return filled / statistics.median(seconds[1:]), filled


def task() -> None:
    build_toy_corpus(Path("data/toy"))
    export = str(train("tuned", {}) / "export")
    lines = Path("data/toy/held-out-orders.jsonl").read_text()
    chats = [json.loads(line)["messages"] for line in lines.splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer.apply_chat_template(
        [chat[:1] for chat in chats],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        return_dict=True,
    )
    for name in (MODEL, export):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        made = model.generate(**prompts, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)
        answers = tokenizer.batch_decode(
            made[:, prompts.input_ids.size(1) :], skip_special_tokens=True
        )
        right = sum(x == chat[1]["content"] for x, chat in zip(answers, chats, strict=True))
        print(f"{name} answers {right} of {len(chats)} held-out orders exactly.")


def main() -> None:
    parts: dict[str, Any] = {each.__name__: each for each in (packing, memory, speed, task)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    for name in parser.parse_args().only or parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            parts[name]()


if __name__ == "__main__":
    main()
