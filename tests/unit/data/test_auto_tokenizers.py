"""A job's ids are those of `tokenizer.json`, and of its export in transformers 4 and 5."""

import codecs
import json
import os
import random
import subprocess
import sys
from contextlib import closing
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
import transformers

from maester.config.settings import DatasetSettings
from maester.data.dataset import Position
from maester.data.tokenizer import load_tokenizer
from maester.data.tokenizer.files import chat_templates
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS, chat, first_record, packed, with_template, write_records
from tests.support.jobs import run_job, spec_of
from tests.support.oracle import SMOLLM2, downloaded
from tests.support.paths import ROOT

OLD = ROOT / ".venv-transformers-4"
TEXT = "the cat<new>sees  2 birds\n\n1. and [PAD]sleeps"
IN_VERSION_4 = """
import json, sys, transformers

assert transformers.__version__.startswith("4.57")
tokenizer, inputs = transformers.AutoTokenizer.from_pretrained(sys.argv[1]), json.load(sys.stdin)
assert [*tokenizer("a")] == ["input_ids", "attention_mask"]
encode = lambda x: tokenizer.encode(x) if isinstance(x, str) else tokenizer.apply_chat_template(x)
print(json.dumps(list(map(encode, inputs))))
"""


def ids_from(folder, inputs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [
        (
            tokenizer(x)
            if isinstance(x, str)
            else tokenizer.apply_chat_template(x, return_dict=True)
        )["input_ids"]
        for x in inputs
    ]


def assert_the_export_gives(config, inputs, expected):
    run_job(config)
    export = JobFolder.of(config).export
    assert ids_from(export, inputs) == expected
    if not (OLD.exists() or os.environ.get("CI")):
        pytest.skip("`make test` installs transformers 4.57.")
    environment = os.environ | {"PYTHONPATH": str(OLD), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", IN_VERSION_4, export]
    done = subprocess.run(
        command, input=json.dumps(inputs), env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "regex" not in done.stderr, done.stderr
    assert json.loads(done.stdout) == expected
    return export


def varied_conversations(count):
    chance, manual = random.Random(0), "".join(topics[name] for name in sorted(topics))
    odd = ["\n\n1. ", "  42", "\t3.14", " naïve ", "漢字", "🙂", "\r\n", " e\u0301", "I'LL ", "   "]

    def text():
        starts = [chance.randrange(len(manual)) for _ in range(chance.randint(1, 3))]
        return "".join(chance.choice(odd) + manual[x : x + 60] for x in starts) + "."

    return [chat(*(text() for _ in range(2 * chance.randint(1, 2)))) for _ in range(count)]


def test_a_smollm2_export_gives_the_jobs_ids(chatty, tmp_path):
    source = downloaded(f"{SMOLLM2}-Instruct", weights=False)
    chats = [first_record("numbered_list.jsonl")["messages"], *varied_conversations(1000)]
    found, _ = packed(chatty, path := write_records(tmp_path / "a.jsonl", chats), source)
    ids = [each for each, _ in found]
    write = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template
    in_the_file = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    assert ids == [in_the_file.encode(write(each, tokenize=False)).ids for each in chats]
    own = {"tokenizer_name": source, "model": {"vocab_size": 49152}, "train_num_steps": 0}
    config = chatty(
        dataset={"data_dirs": [path]}, sft={"template": "tokenizer"}, seq_len=512, **own
    )
    assert_the_export_gives(config, chats, ids)


def test_the_file_wins_over_a_class_that_splits_text_otherwise(tiny):
    source = downloaded(SMOLLM2, weights=False)
    text = first_record("numbered_list.jsonl")["messages"][-1]["content"]
    in_the_file = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    assert ids_from(source, [text]) != [in_the_file]
    for path in (source, source / "tokenizer.json"):
        ours = load_tokenizer(str(path), DatasetSettings())
        assert (ours.encode([text])[0].tolist(), ours.warnings) == ([*in_the_file, 0], ())
    config = tiny(tokenizer_name=source, model={"vocab_size": 49152}, train_num_steps=0)
    assert_the_export_gives(config, [text], [in_the_file])


def test_a_job_goes_on_splitting_text_as_its_checkpoint_does(tiny, toy, tmp_path):
    def ids(config):
        return spec_of(config).data.tokenizer.encode([TEXT])[0].tolist()

    path = with_template(toy / "tokenizer", tmp_path / "spaced") / "tokenizer.json"
    content = json.loads(path.read_text())
    content["pre_tokenizer"]["add_prefix_space"] = True
    path.write_text(json.dumps(content))
    run_job(begun := tiny(tokenizer_name=path.parent, train_num_steps=1))
    assert ids(tiny()) == ids(begun) != ids(tiny(job_name="new"))


def configured(toy, folder, **keys):
    path = with_template(toy / "tokenizer", folder) / "tokenizer_config.json"
    path.write_bytes(codecs.BOM_UTF8 + json.dumps(json.loads(path.read_text()) | keys).encode())
    return folder


def test_a_config_adds_tokens_and_changes_nothing_else(tiny, toy, tmp_path):
    added = {"300": {"content": "<new>", "special": False, "normalized": False, "rstrip": True}}
    keys = {"added_tokens_decoder": added, "extra_special_tokens": ["<x>"], "pad_token": "<pad>"}
    keys |= {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    config = tiny(tokenizer_name=configured(toy, tmp_path / "a", **keys), train_num_steps=0)
    ids = spec_of(config).data.tokenizer.encode([TEXT])[0].tolist()[:-1]
    expected = tokenizers.Tokenizer.from_file(str(toy / "tokenizer/tokenizer.json"))
    expected.add_tokens([tokenizers.AddedToken("<new>", normalized=False, rstrip=True)])
    assert 300 in ids and ids == expected.encode(TEXT).ids
    export = assert_the_export_gives(config, [TEXT], [ids])
    loaded = transformers.AutoTokenizer.from_pretrained(export)
    assert loaded.pad_token == "<pad>" and "<x>" in loaded.all_special_tokens


def test_a_configs_list_of_added_tokens_takes_none_from_the_file(toy, tmp_path):
    folder = with_template(toy / "chat-tokenizer", tmp_path / "a")
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "GPT2Tokenizer"}
    path.write_text(json.dumps(config | {"added_tokens_decoder": {"302": {"content": "<new>"}}}))
    backend = load_tokenizer(str(folder), DatasetSettings()).backend
    tokens = ["<start_of_turn>", "<end_of_turn>", "<new>"]
    assert list(map(backend.token_to_id, tokens)) == [300, 301, 302]


@pytest.mark.parametrize("bos", [-1, 5])
def test_an_export_opens_a_text_as_the_job_did(tiny, bos):
    run_job(config := tiny(dataset={"bos_token": bos}, train_num_steps=0))
    ids = spec_of(config).data.tokenizer.encode([TEXT])[0].tolist()[:-1]
    assert ids_from(JobFolder.of(config).export, [TEXT]) == [ids] and 0 not in ids


@pytest.mark.parametrize("config", [None, {"tokenizer_class": "LlamaTokenizer", "legacy": False}])
def test_an_export_keeps_a_sentencepiece_model(tiny, tmp_path, config):
    (folder := tmp_path / "a").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assert"].splitlines()),
        model_prefix=folder / ("tokenizer" if config else "mine"),
        **{"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "minloglevel": 2},
    )
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    job = tiny(tokenizer_name=folder, model={"vocab_size": 400}, train_num_steps=0)
    ids = spec_of(job).data.tokenizer.encode([TEXT])[0].tolist()[:-1]
    export = assert_the_export_gives(job, [TEXT], [ids])
    assert (export / "tokenizer.model").read_bytes() == next(folder.glob("*.model")).read_bytes()


def test_the_classes_default_end_token(toy, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(toy / "tokenizer/tokenizer.json"))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = (INPUTS / "class_only_tokenizer_config.json").read_text()
    (tmp_path / "tokenizer_config.json").write_text(config)
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        assert load_tokenizer(str(path), DatasetSettings()).eos == 300
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert load_tokenizer(str(tmp_path), DatasetSettings()).eos == 300


def test_a_class_that_needs_its_own_code_is_not_run(toy, tmp_path, tokenizer):
    keys = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    keys |= {"added_tokens_decoder": {"300": {"content": "<more>", "special": False}}}
    (folder := configured(toy, tmp_path / "a", **keys)).joinpath("mine.py").write_text("1 / 0")
    ours = load_tokenizer(str(folder), DatasetSettings())
    assert ours.encode([TEXT])[0].tolist() == tokenizer.encode([TEXT])[0].tolist()
    assert (ours.encode(["<more>"])[0].tolist(), ours.warnings) == ([0, 300, 1], ())


def test_one_separator_where_bos_is_eos(tiny, toy):
    source = downloaded(SMOLLM2, weights=False)
    data = {"data_dirs": [INPUTS / "two_documents.jsonl"]}
    own = {"tokenizer_name": source, "model": {"vocab_size": 49152}, "global_batch_size": 1}
    data = spec_of(tiny(dataset=data, **own)).data
    with closing(data.batches(Position(), 1)) as batches:
        *documents, _ = data.tokenizer.decode(next(batches)["input_ids"][0].tolist()).split(
            "<|endoftext|>"
        )
    assert set(documents) == {"Owls hunt at night.", "Herons wade by day."}
    # This one puts its BOS before a prompt, so the separator stands there.
    opening = load_tokenizer(str(toy / "tokenizer"), DatasetSettings(eos_token=0))
    assert opening.decode(opening.encode(["the cat"])[0].tolist()) == "<bos>the cat"


def test_a_template_from_notepad(toy, tmp_path):
    text = (INPUTS / "plain.jinja").read_text()
    path = with_template(toy / "tokenizer", tmp_path / "a") / "chat_template.jinja"
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    for as_stored, expected in {True: f"\ufeff{text}", False: text}.items():
        files = load_tokenizer(str(path.parent), DatasetSettings(), as_stored).files
        assert chat_templates(files) == {"default": expected}
