"""Where each document is from, and what each source and block adds to a step."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.corpora import dataset_of
from maester.cli import main
from maester.config.settings import IGNORED, DatasetSettings
from maester.data.tokenizer import load_tokenizer
from maester.job.folder import JobFolder
from maester.monitor.spikes import SpikeFinder
from tests.support.corpora import as_if_large, corpus_of, read, write, write_bytes
from tests.support.jobs import checkpoint_tensors, first_step, layout, repeatable, run_job
from tests.support.live import write_config
from tests.support.oracle import load_hf

TEXTS = ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "array.json"]


@pytest.fixture(scope="module")
def tokenizer(toy):
    return load_tokenizer(str(toy / "tokenizer"), DatasetSettings())


def _write(path, texts, tokenizer, kind):
    ids = [each.tolist() for each in tokenizer.encode(texts)]
    flat = np.array([x for each in ids for x in each], "<u2")
    if kind == "bin":
        write(path, ids)
    elif kind == "npy":
        np.save(path, flat)
    elif kind == "ds":
        path.write_bytes(flat.tobytes())
        Path(f"{path}.index").write_bytes(np.cumsum([*map(len, ids)], dtype="<u8").tobytes())
    elif kind in ("line", "paragraph"):
        write_bytes(path, ("\ufeff" + "\r\n\r\n".join(texts)).encode())
    else:
        write(path, texts)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("kind", [*TEXTS, "bin", "npy", "ds", "line", "paragraph"])
def test_file_and_row_lead_to_each_documents_text(tmp_path, tokenizer, kind, is_large):
    files, is_text = {}, kind in ("line", "paragraph")
    for number in range(3):
        texts = [f"the cat {number} {row} " * (1 + row % 4) + "sees" for row in range(30)]
        if kind in (*TEXTS, "bin", "ds"):
            texts[5] = ""
        (path := tmp_path / "a" / f"{number}.{'txt' if is_text else kind}").parent.mkdir(
            exist_ok=True
        )
        _write(path, texts, tokenizer, kind)
        files[str(path)] = texts
    with as_if_large() if is_large else nullcontext():
        settings = {"text_documents": kind} if is_text else {}
        data = dataset_of(corpus_of([tmp_path / "a"], tokenizer, 2, 40, **settings))
        batches = read(data.corpus, 40)
        found = [(x, data.provenance(x, range(2))) for x in batches]
    seen = set()
    for batch, samples in found:
        for ids, numbers, documents in zip(
            batch["input_ids"], batch["document_ids"], samples, strict=True
        ):
            assert len(documents) == len(set(numbers))
            for number, (source, file, row) in enumerate(documents):
                whole = tokenizer.encode([files[file][row]])[0].astype("<i8")
                assert source == "a" and ids[numbers == number].tobytes() in whole.tobytes()
                seen.add((file, row))
    assert len(seen) >= 85


def test_rows_count_bad_records_and_not_blank_lines(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('\n{"text": null}\n\n{broken\n{"text": "the cat"}\n')
    write(tmp_path / "b.txt", ["a dog"])
    data = dataset_of(corpus_of([tmp_path], tokenizer, 1, 30, skip_bad_records=True))
    (documents,) = data.provenance(read(data.corpus, 1)[0], [0])
    assert {(Path(x.file).name, x.row) for x in documents} == {("a.jsonl", 2), ("b.txt", 0)}


@pytest.fixture
def two_chats(chatty, toy, tmp_path):
    lines = (toy / "chats.jsonl").read_text().splitlines()
    for name, own in {
        "a/0": lines[:9],
        "a/1": [],
        "a/2": ["{", *lines[9:20]],
        "b/0": lines[20:],
    }.items():
        write_bytes(tmp_path / f"{name}.jsonl", "\n".join(own).encode())
    dataset = {"data_dirs": [tmp_path / "a", tmp_path / "b"], "skip_bad_records": True}
    return lambda **settings: chatty(dataset=dataset, **settings)


def dumped(config, tmp_path, capsys, *words):
    capsys.readouterr()
    assert main(["data", "dump", str(write_config(config, tmp_path)), "--text", *words]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_file_and_row_lead_to_each_conversation(two_chats, tmp_path, capsys):
    lines = dumped(two_chats(), tmp_path, capsys)
    assert {x["source"] for line in lines for x in line["documents"]} == {"a", "b"}
    for line in lines:
        assert len(line["documents"]) == max(line["document_ids"]) + 1
        at = 0
        for each in line["documents"]:
            record = json.loads(Path(each["file"]).read_text().split("\n")[each["row"]])
            assert Path(each["file"]).parent.name == each["source"]
            for turn in record["conversations"]:
                at = line["text"].index(turn["content"], at) + 1
    packed = tmp_path / "packed.parquet"
    assert main(["data", "pack", str(write_config(two_chats(), tmp_path)), str(packed)]) == 0
    assert dumped(two_chats(sft={"packed_path": str(packed)}), tmp_path, capsys) == lines
    assert "documents" not in dumped(two_chats(), tmp_path, capsys, "--no-documents")[0]


def losses_in_transformers(make, tmp_path, capsys):
    """Each source's labels' losses in the first step."""
    run_job(start := make(job_name="start", train_num_steps=0, export_dtype="fp32"))
    model, losses = load_hf(JobFolder.of(start).export), {}
    for line in dumped(make(job_name="new"), tmp_path, capsys):
        ids, labels, numbers = (
            torch.tensor(line[x]) for x in ("input_ids", "labels", "document_ids")
        )
        for number, document in enumerate(line["documents"]):
            own = numbers == number
            found = F.cross_entropy(model(ids[own][None]).logits[0], labels[own], reduction="none")
            losses.setdefault(document["source"], []).extend(found[labels[own] != IGNORED].tolist())
    return losses


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_the_sources_losses_are_those_of_transformers_in_any_layout(
    tiny, two_chats, tmp_path, capsys, kind
):
    make = two_chats if kind == "chats" else lambda **x: tiny(document_masking=True, **x)
    expected = losses_in_transformers(make, tmp_path, capsys)
    assert len(expected) == 2
    variants = [
        layout(shard=2, tensor=2) | {"loss_chunk_tokens": 16},
        layout(context=2, tensor=2) | {"enable_loss_parallel": False, "loss_chunk_tokens": 8},
        layout(replicate=2) | {"enable_cut_cross_entropy": False, "train_batch_size": 2},
    ]
    for number, variant in enumerate(variants):
        (line,) = run_job(make(job_name=f"job{number}", train_num_steps=1, **variant))
        found = {name: line[f"loss/{name}"] for name in expected}
        assert found == pytest.approx({x: np.mean(y) for x, y in expected.items()}, rel=1e-5)
        weighted = np.average([*found.values()], weights=[*map(len, expected.values())])
        assert weighted == pytest.approx(line["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [layout(), layout(shard=2, tensor=2), layout(replicate=2) | {"mixed_precision_param": "fp16"}],
    ids=["one", "sharded", "scaled"],
)
def test_the_blocks_norms_are_those_of_the_whole_tensors(tiny, settings):
    config = tiny(train_num_steps=2, checkpoint_interval=1, max_grad_norm=0.01, **settings)
    start = first_step(config)
    line, _ = metrics = run_job(logged := config.changed(log_layer_norms=True))
    after = checkpoint_tensors(JobFolder.of(logged).checkpoint(1))
    for block in ("layers.0", "layers.1"):
        names = [name for name in start["weights"] if name.startswith(f"{block}.")]
        for kind, tensors in {
            "grad_norm": [start["gradients"][x] / line.get("loss_scale", 1) for x in names],
            "weight_norm": [after[f"model.{x}"] for x in names],
            "update_norm": [after[f"model.{x}"] - start["weights"][x] for x in names],
        }.items():
            expected = torch.cat([each.flatten() for each in tensors]).norm().item()
            assert line[f"{kind}/{block}"] == pytest.approx(expected, rel=1e-4) != 0
    assert repeatable(run_job(config.changed(job_name="plain", log_freq=9))) == repeatable(metrics)


def spikes_in(losses, boundaries=(), **others):
    finder = SpikeFinder(list(boundaries))
    for number, loss in enumerate(losses):
        more = {key.replace("_of_", "/"): values[number] for key, values in others.items()}
        finder.add({"step": 10 * (number + 1), "loss": loss, **more})
    return [(x.after, x.last, x.source, x.block) for x in finder.spikes]


def test_what_counts_as_a_spike():
    noise = (3 + 0.1 * np.random.default_rng(0).standard_normal(2000)).tolist()
    assert spikes_in(noise) == spikes_in(np.geomspace(11, 2, 99)) == []
    flat, risen = [3.0] * 13, [3.0] * 10 + [4, 5, 3]
    norms = {"grad_norm_of_layers.0": [9.0] * 13, "grad_norm_of_layers.1": risen}
    assert spikes_in(flat, loss_of_a=flat, loss_of_b=risen, **norms) == [
        (100, 120, "b", "layers.1")
    ]
    assert spikes_in([3.0, None, 3.0]) == [(10, 20, None, None)]
    assert spikes_in([3.0] * 9 + [5.0] * 90) == [(90, 290, None, None)]
    assert not spikes_in(risen, loss_of_a=flat)
    assert spikes_in(risen) and not spikes_in(risen, boundaries=[100])
