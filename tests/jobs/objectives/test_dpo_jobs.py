"""Whole DPO jobs: their reference, metrics, resumes, defaults and refusals."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from maester.cli import main
from maester.config import load_config
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.monitor.report import report_page
from maester.planning.memory import estimate_memory
from maester.planning.traffic import traffic
from maester.resolve.plan import plan_report
from maester.resolve.replay import replay
from maester.training.guards.kernel_check import checked_step
from tests.support.commands import outcome, printed
from tests.support.compare import assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    estimate_for,
    layout,
    repeatable,
    run_job,
    spec_of,
)
from tests.support.marks import slow
from tests.support.oracle import load_hf
from tests.support.pairs import dpo_by_formula, pairs_in, write_pairs
from tests.support.paths import FIXTURES
from tests.support.ranks import run_ranks

BRIEF = {"train_num_steps": 4, "checkpoint_interval": 2, "export_dtype": "float32", "lr": 3e-3}


@pytest.fixture
def held_out(tmp_path):
    return {"eval_dirs": [write_pairs(tmp_path / "unseen.jsonl", 9, seed=1)]}


def by_formula(model, reference, samples, config):
    found = dpo_by_formula(model, reference, pairs_in(samples), **config.objective_cfg)
    return {name: value.item() for name, value in found.items()}


def assert_validated_by_formula(line, config, reference):
    (held_out,) = spec_of(config).held_out
    samples = held_out.batch(range(held_out.sequences())).arrays
    expected = by_formula(load_hf(JobFolder.of(config).export), reference, samples, config)
    expected["perplexity"] = math.exp(expected["chosen_loss"])
    assert {x: line[f"eval/unseen/{x}"] for x in expected} == pytest.approx(expected, rel=1e-4)
    assert expected["reward_margin"] > 0.01


def assert_resumes_exactly(config, unbroken):
    job = JobFolder.of(config)
    expected = checkpoint_tensors(job.checkpoint(4))
    for folder in job.checkpoint(4), job.export:
        shutil.rmtree(folder)
    resumed = run_job(config)
    assert repeatable(resumed) == repeatable(unbroken)
    assert column(resumed[1:], "reward_margin") == column(unbroken[1:], "reward_margin")
    assert_all_equal(checkpoint_tensors(job.checkpoint(4)), expected)
    return expected


def assert_eval_repeats(line, config):
    found = json.loads(printed("eval", JobFolder.of(config).root))
    expected = {name: value for name, value in line.items() if name.startswith("eval/")}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", layout(pipeline=2, shard=2) | {"objective_cfg": {"sft_weight": 0.2}}),
        slow("glm4_moe", layout(tensor=2, context=2) | {"model": {"router_aux_loss_coef": 0}}),
    ],
)
def test_a_job_keeps_its_reference_and_reports_the_formulas_metrics(
    preferring, held_out, tmp_path, family, settings
):
    config = preferring(family, held_out, **BRIEF, **settings)
    reference, job = load_hf(config.forced_load_path), JobFolder.of(config)
    start, *steps = unbroken = run_job(config)
    assert start["eval/unseen/reward_margin"] == 0
    # Only a pass with gradients joins the experts' two matmuls, which then round differently.
    assert steps[0]["reward_margin"] == pytest.approx(0, abs=1e-6)
    assert_validated_by_formula(steps[-1], config, reference)

    assert main(["export", str(job.checkpoint(2)), str(tmp_path / "2"), "--dtype=float32"]) == 0
    ((_, _, batch),) = replay(config, 3, 3, print)
    expected = by_formula(load_hf(tmp_path / "2"), reference, batch.arrays, config)
    expected |= {"loss/pairs": expected["loss"], "pairs": len(pairs_in(batch.arrays))}
    assert {name: steps[2][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "Reward margin on unseen" in report_page([job.root])

    shutil.rmtree(config.forced_load_path)
    assert_resumes_exactly(config, unbroken)
    assert_eval_repeats(steps[-1], config)  # That reads the reference in another layout.
    _, output, errors = outcome("eval", job.root, "--forced-load-path", job.export)
    assert "holds no reference" in errors and json.loads(output)["eval/unseen/reward_margin"] == 0


@pytest.mark.parametrize(
    "settings", [layout(shard=2), slow(layout(pipeline=2, shard=2) | {"ac_mode": "full"})]
)
def test_lora_has_the_adapters_that_it_starts_from_as_its_reference(
    preferring, chatty, held_out, tmp_path, settings
):
    lora = {"lora": {"r": 3, "dropout": 0.1}}
    base = preferring().forced_load_path
    run_job(tuned := chatty(None, forced_load_path=base, job_name="sft", **BRIEF, **lora))
    theirs = JobFolder.of(tuned)
    config = preferring(dataset=held_out, forced_load_path=theirs.root, **BRIEF, **lora, **settings)
    unbroken = run_job(config)
    assert_validated_by_formula(unbroken[-1], config, load_hf(theirs.export))
    start = checkpoint_tensors(theirs.checkpoint(4))

    shutil.rmtree(theirs.checkpoint(4))
    saved = assert_resumes_exactly(config, unbroken)
    assert_eval_repeats(unbroken[-1], config)
    added = {name.removesuffix("_at_start"): saved[name] for name in saved.keys() - start.keys()}
    assert added and all("lora_" in name or "new_rows" in name for name in added)
    assert_all_equal(added, {name: start[name] for name in added})
    assert main(["export", str(JobFolder.of(config).root), str(tmp_path / "a"), "--adapter"]) == 0
    assert b"_at_start" not in (tmp_path / "a/adapter_model.safetensors").read_bytes()


def test_a_stored_job_goes_on_with_the_same_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-4-pairs", tmp_path / "copy"))
    for name, expected in json.loads(Path("unbroken.json").read_text()).items():
        losses = column(run_job(load_config(name, {"train_num_steps": 6})), "loss")
        assert losses == pytest.approx(expected, rel=1e-5)


def _said_in_the_check(world, config):
    said = []
    checked_step(spec_of(config), world, said.append)
    return said


def test_the_kernels_are_not_checked_again_for_the_reference(preferring):
    ((line,),) = run_ranks(1, _said_in_the_check, preferring(kernel_check=True))
    assert line.startswith("Checked the kernels")


def test_the_default_rates_are_a_twentieth_of_those_of_sft(preferring):
    rates = [
        spec_of(preferring(**settings)).optimizers.optimizer_groups[0].opt_cfg["lr"]
        for settings in ({}, {"lora": {}}, {"lr": 0.5})
    ]
    assert rates == [5e-6, 1e-5, 0.5]


def test_the_plan_has_a_second_model_only_without_lora(preferring, chatty):
    def ratio(**settings):
        base = preferring().forced_load_path
        configs = preferring(**settings), chatty(None, forced_load_path=base, **settings)
        dpo, sft = (estimate_memory(estimate_for(each)).weights for each in configs)
        return dpo / sft

    assert ratio() == pytest.approx(2)
    assert ratio(mixed_precision_param="bf16") == pytest.approx(1.5)
    assert 1 < ratio(lora={"r": 1}) < 1.05


@pytest.mark.parametrize("lora", [None, {}])
def test_the_plan_sends_the_references_activations(preferring, lora):
    dpo = estimate_for(preferring(lora=lora, ac_mode="none", **layout(tensor=2)))
    sft = replace(dpo, teacher=None, has_reference=False, _cache={})
    assert traffic(dpo)["tensor"] == 1.5 * traffic(sft)["tensor"] > 0


def test_adapters_that_are_only_run_are_rounded_as_their_reference_is(preferring):
    model = spec_of(preferring(lora={"trained_tokens": [3]}, mixed_precision_param="bf16")).model
    weights = dict(replace(model, is_frozen=True).build().named_parameters())
    assert "tok_embeddings.new_rows_at_start" in weights
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize(("lora", "more_flops"), [(None, 4 / 3), ({}, 3 / 2)])
def test_the_plan_counts_the_references_pass_and_its_place_in_a_checkpoint(
    preferring, lora, more_flops
):
    config = preferring(lora=lora, mixed_precision_param="bf16", gpu="H100", train_num_steps=1)
    dpo, sft = (plan_report(config.changed(objective=x), 1, 0.4) for x in ("dpo", "next_token"))
    assert dpo["gpu_hours"] / sft["gpu_hours"] == pytest.approx(more_flops, rel=0.15)
    run_job(config)
    saved = checkpoint_tensors(JobFolder.of(config).checkpoint(1))
    assert dpo["checkpoint_gib"] * 2**30 == sum(x.nbytes for x in saved.values() if x.ndim)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sft": None}, r"Add the table \[sft\]"),
        ({"objective_cfg": {"beta": 0}}, "beta should be a number above 0, not 0"),
        ({"objective_cfg": {"beta": "high"}}, "beta should be a number"),
        ({"objective_cfg": {"sft_weight": -1}}, "sft_weight should be a number of 0 or more"),
        ({"objective_cfg": {"length_normalized": 1}}, "should be true or false"),
        ({"objective_cfg": {"loss_type": "ipo"}}, "does not suit dpo: .*loss_type"),
        ({"distillation": {"teacher": "other"}}, r"\[distillation\] is an objective"),
        ({"sft": {"overlong": "truncate"}}, "does not apply to pairs"),
        ({"objective": None}, 'pairs.jsonl, line 1: this is a pair .* objective = "dpo"'),
    ],
)
def test_mistakes_are_named(preferring, settings, message):
    with pytest.raises(UserError, match=message):
        spec_of(preferring(**settings))


def test_a_stage_cannot_turn_to_dpo_as_it_has_no_reference(preferring, chatty):
    pairs = {"data_dirs": preferring().dataset.data_dirs, "restart_changed_sources": True}
    stage = {"from_step": 3, "objective": "dpo", "seq_len": 256, "dataset": pairs}
    with pytest.raises(UserError, match=r"Stage 1 .* from step 2\. Start a new job_name"):
        spec_of(chatty(stages=[stage]))
    assert spec_of(preferring(stages=[{"from_step": 3, "objective_cfg": {"beta": 0.2}}])).frozen


def test_the_settings_of_the_cross_entropy_have_no_effect(preferring):
    warnings = spec_of(preferring(label_smoothing=0.1, loss_chunk_tokens=8)).warnings
    assert [x.split()[0] for x in warnings if "has no effect" in x] == ["label_smoothing"]
