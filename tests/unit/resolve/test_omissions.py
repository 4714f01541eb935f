"""Configs that leave out something for which a default would do harm, and the documented ones."""

import random
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from maester.config import load_config
from maester.data.dataset import Position
from maester.data.listing import list_files
from maester.data.toy import build_toy_corpus
from maester.errors import UserError
from maester.hardware.cards import card_named
from maester.hub import fetch
from maester.planning.estimate import Machine
from maester.planning.fit import with_room_on_the_host
from maester.resolve.data import data_spec_of, open_dataset
from maester.resolve.run import resolve
from tests.support.corpora import write
from tests.support.jobs import run_job, spec_of
from tests.support.oracle import SMOLLM2, hf_model
from tests.support.paths import ROOT


def test_a_published_size_is_not_tuned_from_random_weights(tiny):
    config = tiny(None, model_name="smollm2", flavor="135M", lora={})
    with pytest.raises(UserError, match=r"would tune random weights.*Set forced_load_path"):
        spec_of(config)
    assert spec_of(config.changed(forced_load_path=None)).model.lora


def test_the_default_lengths_are_refused_where_they_would_ruin_the_weights(tiny, tmp_path):
    model = hf_model("llama3")
    model.config.max_position_embeddings = 4096
    model.save_pretrained(base := tmp_path / "base")
    with pytest.raises(UserError, match="Set seq_len = 4096"):
        spec_of(tiny(None, forced_load_path=base, seq_len=None))
    with pytest.raises(UserError, match=r"1,000 steps would read the data \d+ times"):
        spec_of(tiny(None, forced_load_path=base, train_num_steps=None))


def test_a_forgotten_flag_does_not_change_a_job(tiny, toy):
    data = {"data_dirs": [toy / "numbers"], "eval_dirs": [toy / "held-out"]}
    run_job(tiny(model={"rope_theta": 1234.0}, dataset=data, train_num_steps=1))
    forgetful = tiny(dataset={"data_dirs": None}, global_batch_size=None, train_batch_size=None)
    spec = spec_of(forgetful)
    assert (spec.step.global_batch, spec.model.architecture.rope_theta) == (8, 1234)
    assert spec.data.sources == ["numbers"] and spec.held_out and not spec.warnings


def test_two_configs_without_a_name_do_not_become_one_job(tiny, toy):
    run_job(tiny(dataset={"data_dirs": [toy / "numbers"]}, train_num_steps=1))
    other = tiny(dataset={"data_dirs": [toy / "animals"]})
    with pytest.raises(UserError, match=r"no job_name.*holds a job on other data"):
        spec_of(other)
    assert spec_of(other.changed(job_name="default_job")).start.resumes
    assert spec_of(tiny()).start.resumes


@pytest.mark.parametrize("short_files", [0, 7])
def test_a_book_is_not_only_read_at_its_beginning(tiny, tmp_path, short_files):
    chance, words = random.Random(0), ["the", "cat", "sees", "a", "small", "bird"]
    (folder := tmp_path / "texts").mkdir()
    for number, count in enumerate([300] + [1] * short_files):
        paragraphs = (" ".join(chance.choices(words, k=20)) for _ in range(count))
        (folder / f"{number}.txt").write_text("\n\n".join(paragraphs))
    config = tiny(dataset={"data_dirs": [folder]}, train_num_steps=None, num_epochs=1)
    with pytest.raises(UserError, match=r"few and long documents.*text_documents"):
        spec_of(config)
    assert spec_of(config.changed(dataset=config.dataset.changed(text_documents="paragraph")))


def test_ids_of_another_tokenizer_than_the_default_one_are_refused(tiny, tmp_path):
    tokenizer = spec_of(tiny()).data.tokenizer

    def opened(documents):
        config = tiny(dataset={"data_dirs": [write(tmp_path / "ids.jsonl", documents)]})
        spec = data_spec_of(config, tokenizer, 305, 8)
        return open_dataset(replace(spec, has_default_tokenizer=True, progress=(0, 0)), {}, 1)

    assert opened([tokenizer.backend.encode("the cat sees a small bird " * 20).ids] * 100)
    with pytest.raises(UserError, match="not the default tokenizer's"):
        opened(np.random.default_rng(0).integers(2, 300, (100, 100)).tolist())


def test_records_and_masks_are_not_passed_over(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n')
    (tmp_path / "big.json").write_text("[" + ",".join(['{"text": "b"}'] * 9000) + "]")
    with pytest.raises(UserError, match=r"big\.json holds records"):
        list_files(str(tmp_path), "data_dirs")
    (tokens := tmp_path / "tokens.ds").write_bytes(bytes(8))
    (mask := tmp_path / "tokens.ds.loss").write_bytes(b"\1" * 4)
    assert list_files(str(tokens), "data_dirs") == ([str(tokens)], [])
    mask.write_bytes(b"\1\0\1\1")
    with pytest.raises(UserError, match="masks some tokens"):
        list_files(str(tokens), "data_dirs")


def test_the_seed_decides_the_order_of_conversations(chatty):
    def first_batch(**settings):
        with closing(spec_of(chatty(**settings)).data.batches(Position(), 8)) as batches:
            return next(batches)["input_ids"].tolist()

    assert first_batch(seed=1) == first_batch(sft={"seed": 1}) != first_batch(seed=2)


def test_saves_are_synchronous_where_slurm_has_no_room_for_the_copy(tiny, monkeypatch):
    spec = spec_of(tiny(None, model_name="llama3", flavor="1B"))
    estimate = spec.estimate_on(Machine(card_named("H100"), "cuda"))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    for gib, is_async in ((64, True), (8, False)):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(gib * 1024))
        assert with_room_on_the_host(estimate).saves_async == is_async


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    build_toy_corpus((folder := tmp_path_factory.mktemp("demo")) / "data/toy")
    places = {"code": "code", "held-out": "held-out", "chats.jsonl": "orders.jsonl"}
    (folder / "corpus/web").mkdir(parents=True)
    pages = (f'{{"text": "This is page {number} of the web."}}\n' for number in range(5000))
    (folder / "corpus/web/0.jsonl").write_text("".join(pages))
    for name, source in places.items():
        (folder / "corpus" / name).symlink_to(folder / "data/toy" / source)
    return folder


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("README.md", "first"),
        ("README.md", "continued"),
        ("docs/tutorial.md", "tutorial"),
        ("docs/tutorial.md", "chat"),
    ],
)
def test_the_documented_configs_give_no_warning(demo_folder, monkeypatch, page, name):
    monkeypatch.chdir(demo_folder)
    monkeypatch.setenv("SCRATCH", str(demo_folder))
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    Path("job.toml").write_text(text := next(x for x in examples if f'job_name = "{name}"' in x))
    overrides = {"evaluation.tasks": [], "evaluation.interval": "none"}  # They need the hub's data.
    if name != "first":
        try:
            fetch(SMOLLM2, ["*.json", "*.safetensors"], "hub")
        except UserError as error:
            pytest.skip(str(error))
    if name == "chat":
        overrides["forced_load_path"] = SMOLLM2
    config = load_config("job.toml", overrides)
    ranks = config.num_nodes * (config.gpus_per_node or 1)
    spec = resolve(config, ranks, None if config.gpus_per_node else torch.device("cpu"))
    assert "optimizer_groups" not in text and not spec.warnings
