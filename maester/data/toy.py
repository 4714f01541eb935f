"""A corpus and a tokenizer made of text that every Python has: its manual and its library."""

import itertools
import json
import re
import shutil
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from maester.data.tokenizer.files import CONFIG_FILE, MAIN_FILE, PLAIN_CLASS
from maester.errors import UserError
from maester.files import commit_folder, is_vacant, write_text
from maester.seeds import permutation

_VOCABULARY = 2048
_BOS, _EOS = "<bos>", "<eos>"
TOY_TASK = "word_order"
_TASK_FILE = f"""task: {TOY_TASK}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {TOY_TASK}.jsonl}}}}
test_split: test
output_type: multiple_choice
doc_to_text: context
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


def build_toy_corpus(folder: Path) -> None:
    """Writes `prose/`, `code/`, `held-out/`, `tokenizer/`, conversations and preferences into the
    folder, unless that is done."""
    if (folder / "tokenizer" / MAIN_FILE).is_file():
        _write_missing_records(folder)
        return
    if not is_vacant(folder):
        raise UserError(f"The demo writes its corpus to {folder}, which holds other files.")
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    modules = [path.read_text(encoding="utf-8", errors="replace") for path in library]
    sources = {
        "prose": [part for name in sorted(topics) for part in _split(topics[name], r"\n\n\n")],
        "code": [part for module in modules for part in _split(module, r"\n\n(?=def |class )")],
    }
    held_out = [text for texts in sources.values() for text in texts[::50]]
    unseen = set(held_out)
    sources = {name: [x for x in texts if x not in unseen] for name, texts in sources.items()}
    for name, texts in (sources | {"held-out": held_out}).items():
        (partial / name).mkdir(parents=True)
        pq.write_table(pa.table({"text": texts}), partial / name / "0.parquet", row_group_size=256)
    _write_missing_records(partial)
    train_tokenizer([*sources["prose"], *sources["code"][::8]], _VOCABULARY, partial / "tokenizer")
    commit_folder(partial, folder)


def _write_missing_records(folder: Path) -> None:
    """Writes the conversations and the preferences, each with 100 held out."""
    chats, pairs = zip(*_orders(), strict=True)
    for name, records in {"orders": chats, "preferences": pairs}.items():
        for prefix, part in {"": records[100:], "held-out-": records[:100]}.items():
            if not (path := folder / f"{prefix}{name}.jsonl").exists():
                write_text(path, "".join(json.dumps(each) + "\n" for each in part))


def write_toy_task(folder: Path) -> Path:
    """Writes a task for lm-eval, which is to pick a held-out line from four orders of its words."""
    texts = pq.read_table(folder / "held-out/0.parquet")["text"].to_pylist()
    cases = [
        ("\n".join(lines[max(0, n - 3) : n]), " ".join(line.split()))
        for lines in map(str.splitlines, texts)
        for n, line in enumerate(lines)
        if n and len(line.split()) > 4 and lines[n - 1].strip()
    ]
    cases = [cases[n] for n in permutation(len(cases), 0)][:200]
    questions = []
    for n, (context, line) in enumerate(cases):
        choices = [" ".join(_scrambled(line.split(), 4 * n + seed)) for seed in range(3)]
        if line not in choices:
            choices.insert(n % 4, line)
            questions.append({"context": context, "choices": choices, "answer": n % 4})
    (tasks := folder / "tasks").mkdir(exist_ok=True)
    write_text(tasks / f"{TOY_TASK}.jsonl", "".join(json.dumps(x) + "\n" for x in questions))
    write_text(tasks / f"{TOY_TASK}.yaml", _TASK_FILE)
    return tasks


def _scrambled(words: list[str], seed: int) -> list[str]:
    return [words[n] for n in permutation(len(words), seed)]


def _orders() -> list[tuple[dict[str, Any], dict[str, str]]]:
    """Returns different orders, each as a conversation and as a pair.

    The conversation writes the order as a line of a ledger. The pair prefers a confirmation that
    has the number as a digit to one that repeats the order's word.
    """
    numbers = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
    towns = ["Oslo", "Turku", "Porto", "Graz", "Lyon", "Cork", "Riga", "Bern"]
    colours = ["red", "green", "blue", "white", "black", "yellow"]
    things = ["cups", "lamps", "chairs", "hats", "boxes", "pens", "shirts", "rugs"]
    asks = [
        "Send {} {} {} to {}.",
        "{3} needs {0} {1} {2}.",
        "Please ship {2} to {3}: {0}, all {1}.",
    ]
    orders = []
    combinations = itertools.product(range(8), colours, things, towns)
    for number, (count, colour, thing, town) in enumerate(combinations):
        question = asks[number % 3].format(numbers[count], colour, thing, town)
        answer = f"{town} | {thing} | {colour} | {count + 2}"
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        pair = {"system": "Confirm each order.", "prompt": question}
        for side, amount in {"chosen": count + 2, "rejected": numbers[count]}.items():
            pair[side] = f"I will send {amount} {colour} {thing} to {town}."
        orders.append(({"messages": turns}, pair))
    return [orders[n] for n in permutation(len(orders), 0)]


def _split(text: str, pattern: str) -> list[str]:
    return [part.strip() for part in re.split(pattern, text) if part.strip()]


def train_tokenizer(texts: list[str], size: int, folder: Path) -> None:
    """Trains a byte-level BPE tokenizer of that size, and writes it into a new folder."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_BOS, _EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A", special_tokens=[(_BOS, tokenizer.token_to_id(_BOS))]
    )
    folder.mkdir()
    tokenizer.save(str(folder / MAIN_FILE))
    config = {"tokenizer_class": PLAIN_CLASS, "bos_token": _BOS, "eos_token": _EOS}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
