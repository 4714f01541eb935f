"""A job folder from each stored format must open in every later release. Never rewrite one.

Each fixture has a job that was taken to step 3, its data, and in `unbroken.json` the losses
and the position in the data of the same job when it ran on without a stop.
"""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file

from maester.checkpoint.state import read_state
from maester.cli import main
from maester.config import load_config
from maester.config.settings import DatasetSettings
from maester.data.tokenizer import load_tokenizer
from tests.support.compare import assert_all_equal
from tests.support.corpora import corpus_of, json_line, read, rows, write
from tests.support.jobs import column, first_step, run_job, spec_of
from tests.support.oracle import load_hf

FIXTURES = Path(__file__).parents[1] / "fixtures"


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


def order_of_costly_sources(folder, **version):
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
    corpus = corpus_of([folder / "groups", folder / "streams"], tokenizer, 6, 4096, **version)
    assert not any(source.whole for source in corpus.sources)
    return hashlib.sha256(rows(read(corpus, 100)).astype("<i4").tobytes()).hexdigest()


@pytest.mark.parametrize("version", [1, 2])
def test_row_groups_and_streams_keep_the_order_of_their_version(tmp_path, version):
    orders = json.loads((FIXTURES / "orders.json").read_text())
    assert order_of_costly_sources(tmp_path, version=version) == orders[str(version)]


@pytest.mark.parametrize(
    "name",
    [f"format-1-{x}" for x in ("moe", "lora", "odd-text", "odd-chats")]
    + ["format-2-text", "format-2-chats"],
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


@pytest.mark.parametrize("name", ["format-1-odd-text", "format-1-odd-chats"])
def test_a_job_keeps_the_rules_that_a_new_one_does_not_take(name, tmp_path, monkeypatch, capsys):
    """These have splits, a BOS that is the EOS, tools, switches, and a class that changes ids."""

    def samples(*words):
        capsys.readouterr()
        assert main(["data", "dump", "job", "--first-step=6", "--last-step=12", *words]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    before = samples()
    run_job(config := load_config("job", {"train_num_steps": 5}))
    moved = shutil.copytree("job/checkpoints/step-3/tokenizer", tmp_path / "moved")
    assert samples() == samples(f"--tokenizer-name={moved}") == before
    assert samples(f"--tokenizer-name={moved}", "--job-name=new") != before
    if "text" in name:
        assert "is both trained and validated on" in str(spec_of(config).warnings)
    ours = spec_of(config).data.tokenizer.backend.encode("a  12", add_special_tokens=False)
    theirs = transformers.AutoTokenizer.from_pretrained("job/export")
    assert theirs.encode("a  12", add_special_tokens=False) == ours.ids


@pytest.mark.parametrize("name", ["format-1-odd-chats", "format-2-chats"])
def test_a_new_job_reads_an_old_packed_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    old = spec_of(load_config("job")).data
    own = {"tokenizer_name": "job/checkpoints/step-3/tokenizer", "job_name": "new"}
    new = spec_of(load_config("job", own | {"sft.packed_path": "packed.parquet"})).data
    assert new.file.header.fingerprint == old.file.header.fingerprint
    assert new.tokenizer.fingerprint == old.tokenizer.fingerprint


@pytest.mark.parametrize("name", ["format-1-odd-text", "format-2-text"])
def test_an_old_tokenization_is_finished_as_it_began(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    expected = (part := Path("tokens/texts/part-000000.bin")).read_bytes()
    part.unlink()
    own = ["--tokenizer-name=job/checkpoints/step-3/tokenizer", "--dataset.eval-dirs=[]"]
    assert main(["data", "tokenize", "job", "tokens", "--job-name=new", *own]) == 0
    assert part.read_bytes() == expected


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
