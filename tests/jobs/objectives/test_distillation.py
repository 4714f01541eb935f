"""Distillation, against a plain computation on transformers' logits."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from maester.config import load_config
from maester.data.toy import train_tokenizer
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.planning.memory import estimate_memory
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    estimate_for,
    first_step,
    layout,
    repeatable,
    run_job,
    spec_of,
)
from tests.support.oracle import by_our_names, hf_model

TRACED = {"compile": True, "compile_backend": "aot_eager"}
ZERO_BUBBLE = {"pipeline_schedule": "zbv", "global_batch_size": 4}


@pytest.mark.parametrize(
    ("student", "teacher", "weight", "settings"),
    [
        ("llama3", "gemma4", 1.0, {"enable_cut_cross_entropy": False}),
        ("gemma4", "llama3", 0.3, layout(shard=2, tensor=2) | {"label_smoothing": 0.1}),
        ("llama3", "glm4_moe", 0.6, layout(tensor=2) | {"enable_loss_parallel": False}),
        (
            "llama3",
            "gemma3",
            0.6,
            layout(context=2) | {"fsdp_reshard_after_forward": "always"} | TRACED,
        ),
        ("llama3", "gemma3", 0.6, layout(pipeline=2, tensor=2)),
        ("gemma3", "llama3", 1.0, layout(pipeline=2, shard=2) | ZERO_BUBBLE),
    ],
)
def test_the_loss_and_every_gradient(tiny, tmp_path, student, teacher, weight, settings):
    models = hf_model(student), hf_model(teacher)
    for model, name in zip(models, ("student", "teacher"), strict=True):
        model.save_pretrained(tmp_path / name)
    table = {"teacher": tmp_path / "teacher", "weight": weight, "temperature": 2}
    settings = {"global_batch_size": 2, "loss_chunk_tokens": 16, "distillation": table} | settings
    config = tiny(None, forced_load_path=tmp_path / "student", **settings)
    found = first_step(
        config,
        mask=torch.rand(config.global_batch, 48).numpy()
        < [[0.3], [0.9]] * (config.global_batch // 2),
    )

    ids, labels = (torch.tensor(found["samples"][x]).long() for x in ("input_ids", "labels"))
    ours, theirs = (model(ids).logits[labels >= 0] for model in models)
    logs = [(each / 2).log_softmax(1) for each in (ours, theirs.detach())]
    divergence = F.kl_div(*logs, log_target=True, reduction="batchmean")
    plain = F.cross_entropy(ours, labels[labels >= 0], label_smoothing=config.label_smoothing)
    (loss := (1 - weight) * plain + weight * 4 * divergence).backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = by_our_names(models[0], spec_of(config).model.architecture, lambda x: x.grad)
    assert_all_close(found["gradients"], expected, 1e-4)


def test_a_job_learns_from_another_job_and_resumes_as_the_same_run(tiny):
    run_job(first := tiny("qwen3_moe", job_name="teacher"))
    table, sizes = {"teacher": JobFolder.of(first).root}, {"n_layers": 1}
    settings = layout(shard=2) | {"mixed_precision_param": "bf16", "checkpoint_interval": 3}
    config = tiny(model=sizes, distillation=table, train_batch_size=4, **settings)
    unbroken, job = run_job(config), JobFolder.of(config)
    assert unbroken[-1]["loss"] < unbroken[0]["loss"] < 1
    assert job.saved_config().distillation.teacher == str(JobFolder.of(first).checkpoint(6))
    expected = checkpoint_tensors(job.checkpoint(6))
    assert not [name for name in expected if "moe" in name]
    shutil.rmtree(job.checkpoint(6))
    assert repeatable(run_job(config)) == repeatable(unbroken)
    assert_all_equal(checkpoint_tensors(job.checkpoint(6)), expected)
    planned = (
        estimate_memory(estimate_for(config.changed(distillation=x)))
        for x in (config.distillation, None)
    )
    assert next(planned).weights > next(planned).weights


def test_a_teacher_that_does_not_fit_is_refused(tiny, tmp_path):
    hf_model("llama3").save_pretrained(folder := tmp_path / "teacher")

    def refused(message, teacher=folder, **settings):
        with pytest.raises(UserError, match=f"^distillation.teacher: .*{message}"):
            spec_of(tiny(distillation={"teacher": teacher}, **settings))

    refused("does not exist", tmp_path / "gone")
    refused(r"vocabulary of 305, and the student one of 301\. Set model", model={"vocab_size": 301})
    refused("n_heads", model={"n_heads": 8}, **layout(tensor=8))
    train_tokenizer([f"{n * 7919:x} word" for n in range(999)], 300, tmp_path / "other")
    shutil.copy(tmp_path / "other/tokenizer.json", folder)
    refused("another vocabulary")


@pytest.mark.parametrize("in_a_stage", [False, True])
def test_a_teacher_that_trains_on_stays_the_checkpoint_that_it_was(tiny, in_a_stage):
    run_job(teacher := tiny(job_name="teacher", train_num_steps=1))
    table = {"distillation": {"teacher": str((theirs := JobFolder.of(teacher)).root)}}
    settings = {"stages": [{"from_step": 1, **table}]} if in_a_stage else table
    run_job(student := tiny(train_num_steps=2, **settings))
    run_job(teacher.changed(train_num_steps=2))
    for config in student, JobFolder.of(student).saved_config():
        assert spec_of(config.changed(train_num_steps=3)).frozen.start.state.step == 1
    newer = tiny(distillation={"teacher": theirs.checkpoint(2)})
    assert spec_of(newer).frozen.start.state.step == 2


def test_settings_that_do_nothing_or_are_missing_are_named(tiny, tmp_path):
    hf_model("llama3").save_pretrained(tmp_path / "teacher")
    for weight, count in (1, 1), (0.5, 0):
        table = {"teacher": tmp_path / "teacher", "weight": weight}
        warnings = spec_of(tiny(distillation=table, label_smoothing=0.1)).warnings
        assert sum("label_smoothing has no effect" in each for each in warnings) == count
    (path := tmp_path / "job.toml").write_text("[distillation]\nweight = 0.5")
    with pytest.raises(UserError, match=r"job\.toml: distillation\.teacher: is required"):
        load_config(path)
