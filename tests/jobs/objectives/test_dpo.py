"""DPO's loss and gradients, against its formula on transformers' logits and against TRL."""

import copy
import math
from contextlib import closing

import datasets
import peft
import pytest
import torch
import transformers

from maester.job.folder import JobFolder
from maester.kernels.nf4 import dequantize
from maester.parallel.shards import fill
from tests.support.chats import with_template, write_records
from tests.support.compare import assert_all_close
from tests.support.jobs import first_step, layout, loaded_trainer, nonzero, run_job, spec_of
from tests.support.marks import slow
from tests.support.oracle import by_our_names, hf_names, load_hf
from tests.support.pairs import dpo_by_formula, pairs_in, random_pairs
from tests.support.ranks import run_ranks

TRACED = {"compile": True, "compile_backend": "aot_eager"}
ZERO_BUBBLE = {"pipeline_schedule": "zbv"}
OPTIONS = {"objective_cfg": {"length_normalized": True, "beta": 2, "sft_weight": 0.3}}
LORA = {"r": 3, "alpha": 5, "dropout": 0, "trained_tokens": []}


def moved(name, shape, part):
    """Makes weights for `adjust` that differ from the start's. Else every reward would be 0."""
    return nonzero(name, shape, part) + ("norm" in name)


def with_weights(model, architecture, weights):
    model = copy.deepcopy(model)
    with torch.no_grad():
        for name, weight in by_our_names(model, architecture, lambda x: x).items():
            weight.copy_(weights[name])
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4", {"train_batch_size": 4} | OPTIONS),
        ("llama3", layout(shard=2) | {"fsdp_reshard_after_forward": "always", "ac_mode": "full"}),
        ("gemma3", layout(tensor=2, context=2) | OPTIONS),
        ("llama3", layout(tensor=2) | {"enable_loss_parallel": False, "train_batch_size": 2}),
        ("gemma3", layout(pipeline=2) | OPTIONS),
        slow("llama3", layout(pipeline=2, shard=2, tensor=2) | ZERO_BUBBLE | OPTIONS),
        slow("llama3", layout(replicate=2, tensor=2) | TRACED),
        slow("qwen3_moe", layout(shard=2, expert=2) | {"model": {"router_aux_loss_coef": 0}}),
    ],
)
def test_the_loss_and_every_gradient(preferring, family, settings):
    config = preferring(family, loss_chunk_tokens=48, **settings)
    found, architecture = first_step(config, adjust=moved), spec_of(config).model.architecture
    reference = load_hf(config.forced_load_path)
    model = with_weights(reference, architecture, found["weights"])
    pairs = pairs_in(found["samples"])
    assert len(pairs) > config.global_batch
    expected = dpo_by_formula(model, reference, pairs, **config.objective_cfg)
    expected["loss"].backward()
    assert found["loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert_all_close(found["gradients"], by_our_names(model, architecture, lambda x: x.grad), 1e-4)


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("llama3", {"load_in_4bit": True}, {}),
        ("gemma3", {}, layout(tensor=2) | {"ac_mode": "full"} | OPTIONS),
        slow(
            "llama3", {}, layout(pipeline=2, context=2) | {"fsdp_reshard_after_forward": "always"}
        ),
        slow("llama3", {}, layout(shard=2) | TRACED | {"ac_mode": "selective"}),
    ],
)
def test_lora_has_pefts_gradients(preferring, family, lora, settings):
    config = preferring(family, lora=LORA | lora, **settings)
    found, spec = first_step(config, adjust=nonzero), spec_of(config)
    assert spec.frozen is None
    reference = load_hf(config.forced_load_path)
    for name, weight in by_our_names(reference, spec.model.architecture).items():
        if found["weights"][name].dtype == torch.uint8:
            weight.data = dequantize(found["weights"][name], *weight.shape, torch.float32)
    adapters = peft.LoraConfig(r=3, lora_alpha=5, target_modules=config.lora.target_modules)
    model = peft.get_peft_model(copy.deepcopy(reference), adapters)
    theirs = {k.replace(".default", ""): x for k, x in model.named_parameters() if x.requires_grad}
    names = hf_names(spec.model)
    trained = {name: theirs.pop(f"base_model.model.{names[name]}") for name in found["gradients"]}
    assert not theirs
    for name, weight in trained.items():
        weight.data = found["weights"][name]
    expected = dpo_by_formula(model, reference, pairs_in(found["samples"]), **config.objective_cfg)
    expected["loss"].backward()
    assert found["loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert_all_close(found["gradients"], {name: x.grad for name, x in trained.items()}, 1e-4)


def _first_metrics(world, config):
    trainer = loaded_trainer(world, config)
    with closing(trainer.batches()) as batches:
        loss = trainer.train_step(next(batches)).loss.item()
    return trainer.counts() | {"loss": loss}


@pytest.mark.parametrize(
    "settings",
    [
        {"mixed_precision_param": "bf16", "enable_float8": True},
        {"mixed_precision_param": "bf16", "lora": {}},
    ],
    ids=["float8", "lora"],
)
def test_the_reference_computes_as_the_model_does_at_the_start(preferring, settings):
    (metrics,) = run_ranks(1, _first_metrics, preferring("llama3", **settings))
    assert (metrics["reward_chosen"], metrics["reward_rejected"]) == (0, 0)
    assert metrics["loss"] == pytest.approx(math.log(2))


def test_trained_adapters_have_no_dropout_that_their_reference_lacks(preferring, chatty):
    base = preferring().forced_load_path
    tuned = chatty(None, forced_load_path=base, job_name="sft", train_num_steps=2, lr=0.1, lora={})
    run_job(tuned)
    config = preferring(forced_load_path=JobFolder.of(tuned).root, lora={})
    (metrics,) = run_ranks(1, _first_metrics, config)
    assert (metrics["reward_chosen"], metrics["reward_rejected"]) == (0, 0)
    assert spec_of(preferring(lora={"dropout": 0.05})).model.lora.dropout == 0.05


def _validation_of_moved_weights(world, config):
    trainer = loaded_trainer(world, config)
    fill(trainer.parameters, moved)
    return trainer.validator.run()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            OPTIONS["objective_cfg"],
            {"beta": 2, "loss_type": ["sigmoid_norm", "sft"], "loss_weights": [1, 0.3]},
        ),
    ],
    ids=["plain", "options"],
)
def test_the_loss_and_the_rewards_are_trls(preferring, tmp_path, ours, theirs):
    """TRL tokenizes the records itself. It also trains on what a template writes after the last
    end token, so this template writes nothing there."""
    trl = pytest.importorskip("trl")
    template = (
        "{% for x in messages %}<start_of_turn>{{ x.role }}\n{{ x.content }}<end_of_turn>"
        "{% endfor %}{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    )
    folder = with_template(preferring().tokenizer_name, tmp_path / "tokenizer", template)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    records = [
        {key: [{"role": role, "content": pair[key]}] for key, role in roles.items()}
        for pair in random_pairs(4, seed=5)
    ]
    data = {"data_dirs": [write_records(tmp_path / "four.jsonl", records)]}
    own = {"tokenizer_name": folder, "objective_cfg": ours, "sft": {"use_packed": False}}
    config = preferring(dataset=data, **own)
    found = first_step(config, adjust=moved)
    held_out = {"eval_dirs": data["data_dirs"]}
    (validated,) = run_ranks(1, _validation_of_moved_weights, preferring(dataset=held_out, **own))

    reference = load_hf(config.forced_load_path)
    model = with_weights(reference, spec_of(config).model.architecture, found["weights"])
    options = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 4}
    pairs = datasets.Dataset.from_list(records)
    expected = trl.DPOTrainer(
        model,
        reference,
        trl.DPOConfig(str(tmp_path / "trl"), **options, **theirs),
        train_dataset=pairs,
        eval_dataset=pairs,
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    ).evaluate()
    assert found["loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    names = {"loss": "loss", "reward_chosen": "rewards/chosen", "reward_margin": "rewards/margins"}
    names |= {"reward_rejected": "rewards/rejected", "reward_accuracy": "rewards/accuracies"}
    if ours:  # TRL normalizes the rewards in its loss, but not those that it logs.
        names = {"loss": "loss"}
    assert {x: validated[f"eval/four/{x}"] for x in names} == pytest.approx(
        {x: expected[f"eval_{theirs}"] for x, theirs in names.items()}, rel=1e-4
    )
