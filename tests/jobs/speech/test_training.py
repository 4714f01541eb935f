"""Speech in the trainer, against transformers and PEFT, and against one process."""

import json
import os
import shutil
import signal
from contextlib import closing
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from maester.config import load_config
from maester.data.dataset import Position
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.commands import printed
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    estimate_for,
    first_step,
    layout,
    nonzero,
    repeatable,
    run_job,
    spec_of,
)
from tests.support.live import LiveJob, before_call, write_config
from tests.support.oracle import hf_model, hf_names, load_hf
from tests.support.paths import FIXTURES
from tests.support.speech import ADAMW, prepared_records, write_records

ADAPTER_ALONE = [ADAMW[0] | {"include_names": ["input_adapter"]}, {"opt_class": "frozen"}]


def weights_at(config, step):
    tensors = checkpoint_tensors(JobFolder.of(config).checkpoint(step))
    return {k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")}


def test_the_loss_and_gradients_match_transformers_and_peft(spoken, tmp_path):
    (plain := hf_model("llama3")).resize_token_embeddings(417, mean_resizing=False)
    plain.save_pretrained(base := tmp_path / "base")
    lora = {"r": 3, "alpha": 5, "dropout": 0, "first_new_token": 416}
    settings = {"forced_load_path": base, "lora": lora, "label_smoothing": 0.1}
    config = spoken(None, {"initial_text_ratio": 0.5}, **settings)
    found, spec = first_step(config, adjust=_nonzero_but_for_rows), spec_of(config)

    targets = peft.LoraConfig(r=3, lora_alpha=5, target_modules=config.lora.target_modules)
    model, names = peft.get_peft_model(load_hf(base), targets), hf_names(spec.model)
    theirs = {k.replace(".default", ""): p for k, p in model.named_parameters() if p.requires_grad}
    expected = {k: theirs.pop(f"base_model.model.{names[k]}") for k in names if ".lora_" in k}
    up, down = torch.nn.Linear(18, 10), torch.nn.Linear(10, 48)
    expected |= dict(up.named_parameters("input_adapter.up_proj"))
    expected |= dict(down.named_parameters("input_adapter.down_proj"))
    for name, weight in expected.items():
        weight.data = found["weights"][name]

    with closing(spec.data.batches(Position(), 8)) as batches:
        batch = next(batches)
    records, total, count = prepared_records(20), 0, 0
    for (row,), labels in zip(batch.origins, torch.tensor(batch["labels"]), strict=True):
        frames = torch.tensor(records[row]["question_features"]).half().float()
        question = down(F.gelu(up(F.pad(frames, (0, 0, 0, -len(frames) % 3)).view(-1, 18))))
        answer = labels[labels >= 0]
        inputs = torch.cat([question, model.get_input_embeddings()(answer[:-1])])
        logits = model(inputs_embeds=inputs[None]).logits[0, len(question) - 1 :]
        total += F.cross_entropy(logits, answer, reduction="sum", label_smoothing=0.1)
        count += len(answer)
        assert answer[-1] == spec.data.tokenizer.eos
    (total / count).backward()
    assert not theirs and found["loss"] == pytest.approx(total.item() / count, rel=1e-5)
    ours = {name: x for name, x in found["gradients"].items() if "new_rows" not in name}
    assert_all_close(ours, {name: weight.grad for name, weight in expected.items()}, 1e-4)


def _nonzero_but_for_rows(name, shape, part):
    return nonzero(name, shape, part) * ("new_rows" not in name)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", layout(shard=2)),
        ("llama3", layout(tensor=2)),
        ("llama3", layout(pipeline=2, context=2, tensor=2)),
    ],
    ids=["shard", "tensor", "pipeline-context-tensor"],
)
def test_no_layout_changes_it(spoken, family, settings):
    make = partial(spoken, family, {"initial_text_ratio": 0.5}, lora={"r": 2, "dropout": 0.2})
    expected = first_step(make(train_batch_size=8), adjust=nonzero)
    found = first_step(make(train_batch_size=2, **settings), adjust=nonzero)
    assert (found["samples"]["labels"] == expected["samples"]["labels"]).all()
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)


def test_stage_1_trains_the_adapter_and_stage_2_goes_on_from_it_or_its_export(spoken, tmp_path):
    hf_model("llama3").save_pretrained(base := tmp_path / "base")
    settings = {"train_num_steps": 2, "checkpoint_interval": 1, "export_dtype": "float32"}
    first = spoken(
        None, {"no_decay": True}, forced_load_path=base, optimizer_groups=ADAPTER_ALONE, **settings
    )
    assert column(run_job(first), "text_ratio") == [0.9, 0.9]
    before, after = weights_at(first, 1), weights_at(first, 2)
    assert len(after["tok_embeddings.weight"]) == 305 + 7 * 16
    moved = {name for name in after if not torch.equal(before[name], after[name])}
    assert moved == {name for name in after if name.startswith("input_adapter.")} != set()

    export, losses = JobFolder.of(first).export, []
    adapter = load_file(export / "speech_adapter.safetensors")
    assert_all_equal(
        {f"input_adapter.{k}": v for k, v in adapter.items()}, {x: after[x] for x in moved}
    )
    assert json.loads((export / "speech.json").read_text())["downsample"] == 3
    assert load_hf(export).config.vocab_size == 417
    for source in (JobFolder.of(first).root, export):
        second = spoken(
            None, forced_load_path=source, lora={}, job_name=f"of-{source.name}", **settings
        )
        start = first_step(second)["weights"]
        assert_all_equal({name: start[name] for name in after}, after)
        losses.append(column(run_job(second), "loss"))
    assert losses[0] == losses[1]
    end = weights_at(second, 2)
    moved = {name for name in end if not torch.equal(start[name], end[name])}
    assert moved == {x for x in end if any(y in x for y in ("input_adapter", "lora_", "new_rows"))}
    assert len(end["tok_embeddings.new_rows"]) == 7 * 16

    with pytest.raises(UserError, match=r"another input adapter: speech\.downsample"):
        spec_of(spoken(None, {"downsample": 2}, forced_load_path=export, job_name="other"))


def test_lora_also_trains_the_audio_rows_that_a_padded_table_had(spoken, tmp_path):
    hf_model("llama3").save_pretrained(base := tmp_path / "base")  # 305 rows, for 300 tokens.
    config = spoken(None, {"audio_token_offset": 300}, forced_load_path=base, lora={})
    assert spec_of(config).model.lora.first_new_token == 300


def test_a_plan_knows_of_the_new_rows(spoken, tmp_path):
    hf_model("llama3").save_pretrained(base := tmp_path / "base")
    groups = [ADAMW[0] | {"include_names": ["new_rows"]}, *ADAMW]
    config = spoken(None, forced_load_path=base, lora={}, optimizer_groups=groups)
    plan = json.loads(printed("plan", write_config(config, tmp_path), "--json"))
    assert plan["trained_parameters"] == estimate_for(config).trained_parameters


def test_a_fitted_decay_ends_at_zero_after_a_change_of_the_batch(spoken):
    make = partial(
        spoken, speech={"dynamic_decay": True}, train_num_steps=None, checkpoint_interval=1
    )
    run_job(first := make(num_epochs=2, global_batch_size=10))
    for step in (3, 4):
        shutil.rmtree(JobFolder.of(first).checkpoint(step))
    ratios = column(run_job(make(num_epochs=2, global_batch_size=2)), "text_ratio")
    assert len(ratios) == 12 and ratios[-3] > 0 and ratios[-2:] == [0, 0]
    assert "rises from 0 to" in "".join(spec_of(make(num_epochs=9, global_batch_size=2)).warnings)


def _kill_in_step_6(rank, pids):
    if rank == 1:
        kill = partial(os.kill, os.getpid(), signal.SIGKILL)
        before_call("maester.training.trainer:unscale_and_clip", 6, kill)


def test_a_kill_in_mid_decay_changes_nothing(spoken, tmp_path):
    held_out = write_records(tmp_path / "held-out" / "0.parquet", prepared_records(5, seed=1))
    settings = {"train_num_steps": 8, "checkpoint_interval": 4, "checkpoint_async": False}
    settings |= {"dataset": {"eval_dirs": [held_out.parent]}, "mup_log_coord_check": True}
    make = partial(
        spoken, speech={"initial_text_ratio": 0.4, "decay_steps": 2}, lora={}, **settings
    )
    with LiveJob(config := make(**layout(shard=2)), _kill_in_step_6) as live:
        assert live.statuses() == [1, -signal.SIGKILL]
    found, expected = run_job(config), run_job(unbroken := make(job_name="a", **layout(shard=2)))
    assert repeatable(found) == repeatable(expected)
    assert_all_equal(weights_at(config, 8), weights_at(unbroken, 8))
    assert column(found, "text_ratio") == [0.4, 0.3, 0.3, 0.2, 0.2, 0.1, 0.1, 0]
    assert found[0]["loss/text"] != found[0]["loss/audio"] and "loss/text" not in found[-1]
    assert found[-1]["loss/audio"] == pytest.approx(found[-1]["loss"])

    alone = run_job(make(job_name="alone"))
    for name in ("loss", "eval/held-out/loss"):
        assert alone[-1][name] == pytest.approx(found[-1][name], rel=1e-4)
    dumped = printed("data", "dump", live.folder.root, "--first-step=8", "--text").splitlines()
    assert "vectors][0." in json.loads(dumped[0])["text"]


def test_a_job_of_the_first_format_goes_on_with_the_same_spans(tmp_path, monkeypatch):
    fixture = FIXTURES / "speech-1"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    branch = {"job_name": "b", "forced_load_path": "job/export", "tokenizer_name": "job/export"}
    assert spec_of(load_config("job", branch)).start.exported_speech.adapter_dim == 4
    losses = column(run_job(load_config("job", {"train_num_steps": 8})), "loss")
    assert losses == pytest.approx(json.loads(Path("unbroken.json").read_text()), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"speech": {"audio_token_offset": 200}},
            "among the tokenizer's own tokens. Set it to 300",
        ),
        ({"model": {"vocab_size": 305}}, "has tokens up to 417"),
        ({"speech": {"mimi_codebooks": 4}}, "does not apply to SNAC"),
        ({"speech": {"encoder_dim": 8}}, r"0\.parquet, row \d+: question_features has the shape"),
        ({"speech": {"max_audio_len": 5}}, r"0\.parquet, row \d+: the question has"),
        ({"seq_len": 16}, r"0\.parquet, row \d+: .* and seq_len is 16"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(spoken, settings, message):
    with pytest.raises(UserError, match=message):
        spec_of(spoken(**settings))


def test_a_dump_of_the_text_leaves_out_answers_that_are_all_audio(spoken, tmp_path):
    config = write_config(spoken(speech={"initial_text_ratio": 0}), tmp_path)
    found = {x: printed("data", "dump", config, f"--source={x}") for x in ("text", "audio")}
    assert not found["text"] and len(found["audio"].splitlines()) == 8
