"""A job folder from each stored format must open in every later release. Never rewrite one.

Each fixture has a job that was taken to step 3, its data, and in `unbroken.json` the losses
and the position in the data of the same job when it ran on without a stop.
"""

import gzip
import hashlib
import json
import math
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks import corpora
from maester.checkpoint.migrations import migrated_position
from maester.checkpoint.state import StoredWeights, read_state
from maester.cli import main
from maester.config import load_config
from maester.config.settings import DatasetSettings
from maester.data.dataset import Position
from maester.data.text.chunks import Cursor
from maester.data.tokenizer import load_tokenizer
from maester.errors import UserError
from tests.support.compare import assert_all_equal
from tests.support.corpora import as_if_large, corpus_of, json_line, read, rows, write
from tests.support.jobs import column, first_step, job_of, run_job, spec_of
from tests.support.oracle import load_hf
from tests.support.paths import FIXTURES


@pytest.mark.parametrize("name", ["format-1"])
def test_an_old_job_verifies_exports_and_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    assert main(["verify", "job"]) == 0
    assert main(["export", "job", "out"]) == 0
    assert_all_equal(load_file("out/model.safetensors"), load_file("job/export/model.safetensors"))
    assert load_hf("out").config.hidden_size == 8

    unbroken = json.loads(Path("unbroken.json").read_text())
    metrics = run_job(load_config("job", {"train_num_steps": 30}))
    assert column(metrics, "loss")[:6] == pytest.approx(unbroken["losses"], rel=1e-4)
    sources = read_state(Path("job/checkpoints/step-30")).data["sources"]
    assert [[*each["cursors"].values()] for each in sources] == unbroken["data_at_step_30"]


def test_an_old_qlora_job_on_packed_conversations_goes_on_with_its_dropout(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-tuning", tmp_path / "copy"))
    assert main(["export", "job", "out"]) == 0
    losses = column(run_job(load_config("job", {"train_num_steps": 12})), "loss")
    assert losses == pytest.approx(
        json.loads(Path("unbroken.json").read_text())["losses"], rel=1e-5
    )


def order_of_large_sources(folder):
    """Cursors in large sources mean something only while they are cut and shuffled as before."""
    documents = [[2 + n % 299, 2 + n // 299] * (1 + n % 400) for n in range(22_000)]
    paths = [write(folder / "a.bin", documents), write(folder / "b.jsonl", documents)]
    tokenizer = load_tokenizer(str(FIXTURES / "format-1/job/export"), DatasetSettings())
    corpus = corpus_of(paths, tokenizer, lanes=3, seq_len=4096)
    assert not any(source.whole for source in corpus.sources)
    return hashlib.sha256(rows(read(corpus, 200)).astype("<i4").tobytes()).hexdigest()


def test_large_sources_keep_their_order(tmp_path):
    unbroken = json.loads((FIXTURES / "format-1" / "unbroken.json").read_text())
    assert order_of_large_sources(tmp_path) == unbroken["order_of_large_sources"]


def order_of_costly_sources(folder, in_runs):
    """Of row groups and streams. These are not compressed, so no library decides their sizes."""
    documents = [[2 + n % 299, 2 + n // 299] * (1 + n % 400) for n in range(15_000)]
    table = pa.table({"text": pa.array(documents, pa.list_(pa.int64()))})
    for name, rows_in_a_group in {"a": 40, "b": 3000, "c": 15_000}.items():
        (path := folder / "groups" / f"{name}.parquet").parent.mkdir(exist_ok=True)
        pq.write_table(table[:5000], path, row_group_size=rows_in_a_group, use_dictionary=False)
    write(folder / "streams" / "plain.jsonl", documents[:500])
    for number, count in enumerate([4000, 30, 900, 1]):
        content = b"".join(map(json_line, documents[number:][:count]))
        (folder / "streams" / f"{number}.jsonl.gz").write_bytes(gzip.compress(content, 0))
    tokenizer = load_tokenizer(str(FIXTURES / "format-1/job/export"), DatasetSettings())
    corpus = corpus_of([folder / "groups", folder / "streams"], tokenizer, 6, 4096, in_runs=in_runs)
    assert not any(source.whole for source in corpus.sources)
    return hashlib.sha256(rows(read(corpus, 100)).astype("<i4").tobytes()).hexdigest()


@pytest.mark.parametrize("name", ["2", "in runs"])
def test_row_groups_and_streams_keep_their_order(tmp_path, name):
    orders = json.loads((FIXTURES / "orders.json").read_text())
    assert order_of_costly_sources(tmp_path, name == "in runs") == orders[name]


# Today's rules make the same samples of the data of these two jobs of version 1.
@pytest.mark.parametrize(
    "name", ["format-1-moe", "format-1-lora", "format-2-text", "format-2-chats"]
)
def test_an_old_job_goes_on_with_the_same_samples_and_losses(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    unbroken = json.loads(Path("unbroken.json").read_text())
    assert main(["data", "dump", "job", "--first-step=4", "--last-step=12"]) == 0
    samples = [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()]
    digest = hashlib.sha256(json.dumps(samples).encode()).hexdigest()
    assert digest == unbroken["samples_of_steps_4_to_12"]
    metrics = run_job(load_config("job", {"train_num_steps": 12}))
    # The LoRA job's high rate multiplies a CPU's own rounding in each step, in its own release too.
    steps = 6 if name.endswith("lora") else 12
    assert column(metrics, "loss")[:steps] == pytest.approx(unbroken["losses"][:steps], rel=1e-5)
    assert metrics[-1].get("expert_load") == unbroken.get("expert_load")
    if "moe" in name:  # transformers has no place for its router bias.
        run_job(load_config("job", {"train_num_steps": 13, "model.router_bias_rate": 0}))
    assert main(["export", "job" if "moe" in name else "job/checkpoints/step-3", "out"]) == 0
    assert load_hf("out")(torch.tensor([samples[0][:9]])).logits.isfinite().all()


@pytest.mark.parametrize("way", ["", ".toml"], ids=["folder", "toml"])
@pytest.mark.parametrize(
    ("fixture", "name"),
    [("format-2-defaults", "fresh"), ("format-2-defaults", "tuned"), ("format-3", "fresh")],
)
def test_an_old_job_goes_on_with_the_defaults_of_its_time(
    fixture, name, way, tmp_path, monkeypatch, capsys
):
    """Their configs leave out the optimizers, warmup, microbatch, shares and template."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / fixture, tmp_path / "copy"))
    unbroken = json.loads(Path("unbroken.json").read_text())[name]
    assert main(["data", "dump", name + way, "--first-step=4", "--last-step=9"]) == 0
    samples = [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()]
    digest = hashlib.sha256(json.dumps(samples).encode()).hexdigest()
    assert digest == unbroken["samples_of_steps_4_to_9"]
    losses = column(run_job(load_config(name + way)), "loss")
    assert losses == pytest.approx(unbroken["losses"], rel=1e-5)


def of_the_rules(warnings):
    return [each for each in warnings if "rules for reading data" in each or "their start" in each]


def epochs_in(metrics):
    return {key: value for key, value in metrics.items() if key.endswith("/epochs")}


@pytest.mark.parametrize("name", ["format-1-odd-text", "format-1-odd-chats"])
def test_a_job_of_version_1_goes_on_at_the_same_share(name, tmp_path, monkeypatch, capsys):
    """These have splits, a BOS that is the EOS, tools and switches, which today's rules read
    otherwise. The shares to match are those that their own release logged."""

    def samples(*words):
        capsys.readouterr()
        assert main(["data", "dump", "job", "--first-step=6", "--last-step=12", *words]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    checkpoint = Path("job/checkpoints/step-3")
    assert main(["verify", "job"]) == 0
    assert main(["export", "job", "out"]) == 0
    exported = load_file("out/model.safetensors")["model.embed_tokens.weight"]
    stored = StoredWeights(checkpoint).read("tok_embeddings.weight", exported.shape)
    assert torch.equal(exported, stored.to(exported.dtype))

    logged = epochs_in(json.loads(Path("job/metrics.jsonl").read_text().splitlines()[-1]))
    job = job_of(config := load_config("job", {"train_num_steps": 5}))
    data, position = job.current.data, job.current.position
    assert len(of_the_rules(job.warnings)) == 1 and "from its start" not in str(job.warnings)
    assert epochs_in(data.metrics(position, list)) == pytest.approx(logged, abs=0.01)
    assert data.save(position) != read_state(checkpoint).data

    before = samples()
    assert column(run_job(config), "step") == [1, 2, 3, 4, 5]
    assert read_state(Path("job/checkpoints/step-5")).data["version"] == 3
    assert not of_the_rules(job_of(config).warnings)
    moved = shutil.copytree(checkpoint / "tokenizer", tmp_path / "moved")
    assert samples() == samples(f"--tokenizer-name={moved}") == before
    ours = data.tokenizer.backend.encode("a  12", add_special_tokens=False)
    theirs = transformers.AutoTokenizer.from_pretrained("job/export")
    assert theirs.encode("a  12", add_special_tokens=False) == ours.ids


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "small.jsonl"])
@pytest.mark.parametrize("epochs", [0.3, 1.6])
def test_an_old_position_leaves_as_much_of_its_epoch_to_read(tmp_path, suffix, epochs):
    """Counts the tokens that each lane really reads before its epoch ends."""
    lanes, seq_len, documents = 4, 64, [[100 + n % 200] * 30 for n in range(1200)]
    for number in range(3):
        write(tmp_path / f"{number}.{suffix}", documents[number::3], rows_in_a_group=100)
    tokenizer = load_tokenizer(str(FIXTURES / "format-1/job/export"), DatasetSettings())
    total = 32 * len(documents)
    with nullcontext() if "small" in suffix else as_if_large(400):
        data = corpora.dataset_of(corpus_of([tmp_path], tokenizer, lanes, seq_len))
        saved = data.save(Position(samples=8))
        del saved["version"]
        cursor = Cursor(slice=999, tokens=round(epochs * total / lanes))
        cursors = {str(lane): cursor for lane in range(lanes)}
        saved["sources"] = [{"name": str(tmp_path), "fingerprint": "old", "cursors": cursors}]
        saved["sources"].append({"name": "/gone", "fingerprint": "gone", "cursors": cursors})
        migrated, warnings = migrated_position(saved, data, None, 2)
        position, _ = data.restore(migrated)
        batches = read(data.corpus, total // (lanes * seq_len), position)
    assert len(warnings) == 1 and position.samples == 8 and position.retired[0]["version"] == 1
    end = math.ceil(epochs) * data.corpus.sources[0].epoch_slices / lanes
    left = [x.slice < end for batch in batches for x in batch.after.cursors.values()]
    assert np.sum(left) * seq_len / total == pytest.approx(1 - epochs % 1, abs=0.04)


def test_an_old_tokenization_is_finished_as_it_began(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2-text", tmp_path / "copy"))
    expected = (part := Path("tokens/texts/part-000000.bin")).read_bytes()
    part.unlink()
    own = ["--tokenizer-name=job/checkpoints/step-3/tokenizer", "--dataset.eval-dirs=[]"]
    assert main(["data", "tokenize", "job", "tokens", "--job-name=new", *own]) == 0
    assert part.read_bytes() == expected


def test_a_new_job_trains_on_a_tokenized_folder_of_version_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-odd-text", tmp_path / "copy"))
    own = {"tokenizer_name": "job/checkpoints/step-3/tokenizer", "job_name": "new"}
    own |= {"dataset.data_dirs": ["tokens/texts"], "dataset.eval_dirs": [], "train_num_steps": 2}
    config = load_config("job", own)
    data = spec_of(config).data
    found = [data.tokenizer.decode(x.tolist()) for x in data.corpus.sources[0].whole.documents]
    lines = [x for path in Path("texts").glob("*.jsonl") for x in path.read_text().splitlines()]
    assert sorted(found) == sorted(json.loads(line)["text"] for line in lines)
    assert np.isfinite(column(run_job(config), "loss")).all()


@pytest.mark.parametrize("name", ["format-1-odd-chats", "format-2-chats"])
def test_a_new_job_reads_an_old_packed_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    old = read_state(Path("job/checkpoints/step-3")).data
    own = {"tokenizer_name": "job/checkpoints/step-3/tokenizer", "job_name": "new"}
    own |= {"sft.packed_path": "packed.parquet", "train_num_steps": 2}
    new = spec_of(config := load_config("job", own)).data
    assert new.file.header.fingerprint == old["conversations"]
    assert new.tokenizer.fingerprint == spec_of(load_config("job")).data.tokenizer.fingerprint
    assert np.isfinite(column(run_job(config), "loss")).all()
    if name.startswith("format-1"):
        swapped = {"sft.im_start_token": "<end_of_turn>", "sft.im_end_token": "<start_of_turn>"}
        with pytest.raises(UserError, match="another chat template"):
            spec_of(load_config("job", own | swapped | {"job_name": "other"}))


@pytest.mark.parametrize(
    "old",
    json.loads((FIXTURES / "format-1/fresh.json").read_text()),
    ids=lambda old: ",".join(map(str, [old["settings"]["model_name"], *[*old["settings"]][1:2]])),
)
def test_a_fresh_job_starts_as_it_did(tiny, old):
    data = {"data_dirs": [FIXTURES / "format-1-moe/animals"]}
    tokenizer = FIXTURES / "format-1-moe/job/checkpoints/step-3/tokenizer"
    common = {"flavor": "debugmodel", "seed": 7, "seq_len": 32, "global_batch_size": 2}
    found = first_step(tiny(None, data, tokenizer_name=tokenizer, **common, **old["settings"]))
    digest = hashlib.sha256()
    for name, weight in found["weights"].items():
        digest.update(name.encode() + (weight + 0).numpy().tobytes())  # That makes -0 into 0.
    assert digest.hexdigest() == old["weights"]
    assert (found["loss"], found["norm"]) == pytest.approx(
        (old["loss"], old["grad_norm"]), rel=1e-5
    )


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_job_whose_conversations_now_pack_otherwise_goes_on_at_the_same_share(
    has_cache, tmp_path, monkeypatch
):
    """Its template drops earlier reasoning, and version 2 made one sample of each conversation."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2-reasoning", tmp_path / "copy"))
    if has_cache:
        Path("cache").rename(".packed")
    logged = json.loads(Path("job/metrics.jsonl").read_text().splitlines()[-1])["data/epochs"]
    job = job_of(config := load_config("job", {"train_num_steps": 4}))
    header = job.current.data.file.header
    assert header.conversations == 2 * header.split == 24
    assert job.current.position.samples == round(logged * header.rows) != 6
    assert len(of_the_rules(job.warnings)) == 1
    assert any("cannot tell whether" in each for each in job.warnings) != has_cache
    with pytest.raises(UserError, match="have changed"):
        spec_of(load_config("job", {"sft.mask_strategy": "last_assistant"}))
    if has_cache:  # That tells new rules from new data.
        content = Path("chats.jsonl").read_text()
        Path("chats.jsonl").write_text(content.replace("cat", "dog"))
        with pytest.raises(UserError, match="have changed"):
            spec_of(config)
        Path("chats.jsonl").write_text(content)
    assert column(run_job(config), "step") == [1, 2, 3, 4]
    assert not of_the_rules(job_of(config).warnings)


def test_a_job_that_mixes_conversations_goes_on_with_the_same_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-3-mixed-chats", tmp_path / "copy"))
    losses = column(run_job(load_config("job", {"train_num_steps": 9})), "loss")
    unbroken = json.loads(Path("unbroken.json").read_text())
    assert losses == pytest.approx(unbroken["losses"], rel=1e-5)


def test_other_conversations_are_not_taken_for_an_old_jobs_own(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-odd-chats", tmp_path / "copy"))
    other = {"dataset.data_dirs": [toy / "chats.jsonl"], "dataset.eval_dirs": []}
    with pytest.raises(UserError, match="cannot go on where step 3 left the data"):
        spec_of(load_config("job", other))
    restarted = spec_of(load_config("job", other | {"dataset.restart_changed_sources": True}))
    assert restarted.position.samples == 0
