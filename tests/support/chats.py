"""Conversations, tokenizers with chat templates, and what a job makes of them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from maester.config.settings import DatasetSettings
from maester.config.tuning import SftSettings
from maester.data.chat.template import ChatTemplate
from maester.data.formats.base import BadRecord
from maester.data.tokenizer import load_tokenizer
from tests.support.jobs import spec_of

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
TEMPLATES = Path(__file__).with_name("templates")


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def first_record(name):
    return json.loads((INPUTS / name).read_text().splitlines()[0])


def with_template(source, folder, text=None, special=(), ordinary=()):
    """A copy of that tokenizer, with another template and more added tokens."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    if text is not None:
        (folder / "chat_template.jinja").write_text(text)
    if special or ordinary:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.add_tokens(list(ordinary))
        tokenizer.save_pretrained(folder)
    return folder


def of_family(toy, folder, family):
    """As in the real ones, the tags of reasoning and calls are added tokens but no special ones."""
    text = (TEMPLATES / f"{family}.jinja").read_text()
    special = set(re.findall(r"<\|/?\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]", text))
    ordinary = set(re.findall(r"</?(?:think|tool_\w+)>", text))
    if family == "deepseek":
        special, ordinary = set(), special | ordinary
    special, ordinary = sorted(special), sorted(ordinary)
    if family == "phi":
        names = [*special, "<|system|>", "<|user|>"]
        special = [tokenizers.AddedToken(each, rstrip=True, special=True) for each in names]
    return with_template(toy / "tokenizer", folder, text, special, ordinary)


def runs_of(tokenizer, ids, trained):
    runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(trained)) + 1)
    return [tokenizer.decode(ids[run].tolist()) for run in runs if trained[run[0]]]


def template_of(folder, dataset=None, **settings):
    tokenizer = load_tokenizer(str(folder), DatasetSettings(**dataset or {}))
    return tokenizer, ChatTemplate(tokenizer, SftSettings(**settings))


def samples_of(template, record):
    """The ids of each of a record's samples, and whether each is trained on."""
    samples = template.encode(template.render(record).samples)
    for each in samples:
        if isinstance(each, BadRecord):
            raise each
    return samples


def encode_all(folder, record, dataset=None, **settings):
    """The ids of each of a record's samples, and the texts that are trained on."""
    tokenizer, template = template_of(folder, dataset, **settings)
    return [(x.ids.tolist(), runs_of(tokenizer, *x)) for x in samples_of(template, record)]


def encode(folder, record, dataset=None, **settings):
    """The same for a record that has one sample."""
    (sample,) = encode_all(folder, record, dataset, **settings)
    return sample


def theirs(folder, turns, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(turns, return_dict=True, **options)["input_ids"]


def write_records(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def packed(chatty, path, folder=None, sft=None, dataset=None, **settings):
    """A job's conversations in their order, each as its ids and trained texts, and its warnings."""
    own = {"use_packed": False, **({"template": "tokenizer"} if folder else {}), **(sft or {})}
    settings |= {"tokenizer_name": folder, "model": {"vocab_size": 50_000}} if folder else {}
    data = {"data_dirs": [path], **(dataset or {})}
    spec = spec_of(chatty(dataset=data, sft=own, **{"seq_len": 1024} | settings))
    rows = map(spec.data.file.row, range(spec.data.file.header.rows))
    found = [(x.input_ids.tolist(), runs_of(spec.data.tokenizer, *x[:2])) for x in rows]
    return found, [*spec.warnings, *spec.data.summary(0)]
