"""SFT, LoRA and QLoRA in the trainer, against transformers, PEFT and torchao."""

import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torchao.quantization import to_nf4

from maester.checkpoint.state import read_state
from maester.cli import main
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.kernels.nf4 import dequantize, quantize
from maester.models.decoder import DropoutSeeds
from maester.models.transforms.lora import Dropout
from maester.resolve.weights import resolve_weights
from maester.seeds import derive_seed, odd_numbers
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import (
    checkpoint_tensors,
    first_step,
    layout,
    nonzero,
    repeatable,
    run_job,
    spec_of,
)
from tests.support.oracle import by_our_names, hf_model, hf_names, load_hf
from tests.support.tiny import write_chats

ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.01}}]
LORA = {"r": 3, "alpha": 5}
TRACED = {"compile": True, "compile_backend": "aot_eager"}


def skip_without_sharded_bytes(four_bits):
    if four_bits and torch.__version__ < "2.13":
        pytest.skip("QLoRA under FSDP2 is refused before torch 2.13")


@pytest.fixture
def tuned(chatty, tmp_path):
    def config(family="llama3", **settings):
        if not (base := tmp_path / family).exists():
            hf_model(family).save_pretrained(base)
        defaults = {"forced_load_path": base, "optimizer_groups": ADAMW, "global_batch_size": 4}
        return chatty(None, **defaults | settings)

    return config


def one_by_one(model, samples):
    """The mean loss of the batch's conversations, each run alone. Leaves its gradients."""
    total = 0
    for ids, labels, of in zip(
        *map(samples.get, ("input_ids", "labels", "document_ids")), strict=True
    ):
        for own in (of == n for n in range(of.max() + 1)):
            logits = model(torch.tensor(ids[own])[None]).logits[0]
            total += F.cross_entropy(logits, torch.tensor(labels[own]), reduction="sum")
    (loss := total / (samples["labels"] >= 0).sum()).backward()
    return loss.item()


@pytest.mark.parametrize(
    ("family", "degrees"), [("llama3", layout()), ("gemma3", layout(shard=2, context=2))]
)
def test_a_packed_batch_equals_its_conversations_one_by_one(tuned, family, degrees):
    config = tuned(family, loss_chunk_tokens=16, **degrees)
    found, model = first_step(config), load_hf(config.forced_load_path)
    assert found["samples"]["document_ids"].max() > 0 > found["samples"]["document_ids"].min()
    assert found["loss"] == pytest.approx(one_by_one(model, found["samples"]), rel=1e-5)
    expected = by_our_names(model, spec_of(config).model.architecture)
    assert_all_close(found["gradients"], {k: p.grad for k, p in expected.items()}, 1e-4)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gemma3", {}),
        ("llama3", {"target_modules": ["v_proj", "layers.1.mlp.down_proj"], "load_in_4bit": True}),
    ],
)
def test_gradients_match_peft(tuned, family, lora):
    config = tuned(family, lora=LORA | lora | {"dropout": 0, "trained_tokens": []})
    found, architecture = first_step(config, adjust=nonzero), spec_of(config).model.architecture
    base = load_hf(config.forced_load_path)
    for name, weight in by_our_names(base, architecture).items():
        if found["weights"][name].dtype == torch.uint8:
            rounded = dequantize(found["weights"][name], *weight.shape, torch.float32)
            assert 0.05 < relative_error(rounded, weight) < 0.12
            weight.data = rounded
    targets = config.lora.target_modules
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    theirs = {k.replace(".default", ""): p for k, p in model.named_parameters() if p.requires_grad}
    expected = {
        k: theirs.pop(f"base_model.model.{hf_names(spec_of(config).model)[k]}")
        for k in found["gradients"]
    }
    assert not theirs
    for name, weight in expected.items():
        weight.data = found["weights"][name]
    assert found["loss"] == pytest.approx(one_by_one(model, found["samples"]), rel=1e-5)
    assert_all_close(found["gradients"], {k: p.grad for k, p in expected.items()}, 1e-4)


@pytest.mark.parametrize(
    ("family", "four_bits", "settings"),
    [
        ("gemma3", False, layout(context=2, tensor=2) | {"ac_mode": "full"}),
        ("llama3", False, layout(tensor=2) | TRACED | {"ac_mode": "selective"}),
        (
            "llama3",
            True,
            layout(shard=2) | TRACED | {"ac_mode": "full", "enable_cpu_offload": True},
        ),
    ],
)
def test_no_layout_changes_lora_or_its_dropout(chatty, family, four_bits, settings):
    skip_without_sharded_bytes(four_bits)

    def step(dropout, **settings):
        lora = LORA | {"dropout": dropout, "load_in_4bit": four_bits}
        config = chatty(family, lora=lora, global_batch_size=4, loss_chunk_tokens=32, **settings)
        return first_step(config, adjust=nonzero)

    expected, found = step(0.3, train_batch_size=4), step(0.3, **settings)
    assert_all_equal(found["weights"], expected["weights"])
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)
    assert step(0)["norm"] != pytest.approx(expected["norm"], rel=1e-3)


def test_dropout_drops_its_share_of_every_token_and_feature_independently():
    seeds, x = DropoutSeeds(), torch.ones(1, 2000, 2000)
    dropout = Dropout(0.25, seeds, torch.from_numpy(odd_numbers(range(2000), 1)))
    assert dropout(x) is x
    seeds.per_token = torch.from_numpy(odd_numbers([range(2000)], derive_seed(2)))
    kept = dropout(x)[0]
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.75])
    for each in (kept, kept.T):  # Six standard deviations of independent draws.
        assert (each.mean(1) - 1).abs().max() < 6 * (1 / 3 / 2000) ** 0.5
        assert each[:200].corrcoef().triu(1).abs().max() < 6 * 2000**-0.5


def test_nf4_is_torchaos():
    matrix = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    stored = quantize(matrix)
    assert torch.equal(
        dequantize(stored, 256, 512, torch.float32), to_nf4(matrix).get_original_weight()
    )
    assert stored.nbytes < 0.26 * matrix.bfloat16().nbytes


@pytest.mark.parametrize("four_bits", [False, True])
def test_resume_is_exact_and_frozen_weights_have_no_state(tuned, toy, four_bits):
    skip_without_sharded_bytes(four_bits)

    def config(name, steps):
        lora = LORA | {"dropout": 0.3, "load_in_4bit": four_bits}
        settings = {"scheduler": "constant", "mixed_precision_param": "bf16", **layout(shard=2)}
        dataset = {"eval_dirs": [toy / "held-out-chats.jsonl"]}
        return tuned(
            job_name=name,
            train_num_steps=steps,
            lora=lora,
            dataset=dataset,
            eval_num_batches=1,
            model_weights_only=False,
            **settings,
        )

    run_job(config("stopped", 3))
    metrics = [run_job(config(name, 8)) for name in ("stopped", "unbroken")]
    assert repeatable(metrics[0]) == repeatable(metrics[1])
    assert metrics[0][-1]["data/epochs"] > 1 > metrics[0][-1]["data/padding_efficiency"] > 0.8
    assert metrics[0][-1]["eval/held-out-chats/loss"] < metrics[0][3]["eval/held-out-chats/loss"]
    early, late, unbroken = (
        checkpoint_tensors(JobFolder.of(config(name, 8)).checkpoint(step))
        for name, step in [("stopped", 3), ("stopped", 8), ("unbroken", 8)]
    )
    assert_all_equal(late, unbroken)
    for name, value in late.items():
        is_trained = ".lora_" in name or ".new_rows" in name
        assert is_trained == (value.dtype == torch.float32) != torch.equal(value, early[name])
        assert is_trained or name.startswith("model.")


def test_exports_agree_and_carry_the_template(tuned, toy, tmp_path, capsys):
    dataset = {"eval_dirs": [toy / "held-out-chats.jsonl"]}
    config = tuned("gemma3", lora=LORA, export_dtype="fp32", dataset=dataset)
    metrics, job = run_job(config), JobFolder.of(config)
    assert main(["export", str(job.root), str(tmp_path / "a"), "--adapter", "--dtype=fp32"]) == 0
    elsewhere = config.dataset.model_copy(update={"data_dirs": ["nowhere"]})
    assert resolve_weights(
        config.model_copy(update={"dataset": elsewhere}), {}, 1, torch.device("cpu")
    ).held_out
    ids, merged = torch.arange(40)[None], load_hf(job.export)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a")
    assert relative_error(merged(ids).logits, adapted(ids).logits) < 1e-5
    assert relative_error(merged(ids).logits, load_hf(config.forced_load_path)(ids).logits) > 0.05

    tokenizer, spec = transformers.AutoTokenizer.from_pretrained(job.export), spec_of(config)
    assert tokenizer.convert_ids_to_tokens(merged.generation_config.eos_token_id) == [
        "<end_of_turn>",
        "<eos>",
    ]
    (held_out,) = spec.held_out
    batch = held_out.batch(range(len(held_out.rows)))
    assert metrics[-1]["eval/held-out-chats/loss"] == pytest.approx(
        one_by_one(merged, batch.arrays), rel=1e-5
    )
    trained = [
        x.tolist()
        for row in held_out.rows
        for x in np.split(row.input_ids, row.lengths.cumsum()[:-1])
    ]
    chats = [json.loads(x)["conversations"] for x in (toy / "chats.jsonl").read_text().splitlines()]
    assert sorted(trained) == sorted(
        tokenizer.apply_chat_template(chats, return_dict=True)["input_ids"]
    )


def test_qlora_starts_from_a_checkpoint_and_merges_what_it_trained(tuned, toy):
    run_job(base := tuned(job_name="base", train_num_steps=1, model_weights_only=False))
    start = {"forced_load_path": JobFolder.of(base).root, "export_dtype": "fp32"}
    config = tuned(
        lora=LORA | {"load_in_4bit": True},
        dataset={"eval_dirs": [toy / "held-out-chats.jsonl"]},
        **start,
    )
    metrics, job = run_job(config), JobFolder.of(config)
    (held_out,) = spec_of(config).held_out
    loss = one_by_one(load_hf(job.export), held_out.batch(range(len(held_out.rows))).arrays)
    assert metrics[-1]["eval/held-out-chats/loss"] == pytest.approx(loss, rel=1e-5)
    name = "model.layers.1.feed_forward.up_proj.weight"
    before = checkpoint_tensors(JobFolder.of(base).checkpoint(1))[name]
    assert torch.equal(checkpoint_tensors(job.checkpoint(6))[name], quantize(before))
    with pytest.raises(UserError, match=r"other adapters: \[lora\] is off here.*its export"):
        spec_of(tuned(job_name="next", forced_load_path=job.root))
    with pytest.raises(UserError, match=r"other adapters: lora\.alpha is 32"):
        spec_of(tuned(lora={"r": 3, "alpha": 32, "load_in_4bit": True}, **start))
    assert main(["export", str(JobFolder.of(base).root), str(job.root / "x"), "--adapter"]) == 2


def test_groups_freeze_by_name(tiny):
    frozen = {"opt_class": "frozen", "include_names": ["tok_embeddings", "layers.0."]}
    config = tiny("gemma3", optimizer_groups=[frozen, *ADAMW], **layout(shard=2, tensor=2))
    start, everything = first_step(config), first_step(tiny("gemma3"))["gradients"]
    trained = {k: v for k, v in everything.items() if k.startswith(("layers.1.", "norm"))}
    assert_all_close(start["gradients"], trained, 1e-4)
    assert run_job(config)[1]["lr"] == 0.01
    saved = checkpoint_tensors(checkpoint := JobFolder.of(config).checkpoint(6))
    for name, weight in start["weights"].items():
        assert torch.equal(saved[f"model.{name}"], weight) != (name in trained)
        assert (f"optimizer.{name}.exp_avg" in saved) == (name in trained)
    assert read_state(checkpoint).optimizer_classes["tok_embeddings.weight"] == "frozen"
    with pytest.raises(UserError, match="has its state for frozen"):
        spec_of(tiny("gemma3", optimizer_groups=ADAMW))


def test_changed_conversations_are_noticed_at_a_resume(chatty, toy, tmp_path):
    chatty = partial(chatty, job_name="chats")  # A job without a name refuses other data sooner.
    run_job(chatty(train_num_steps=1, model_weights_only=False))
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    other = {"data_dirs": [write_chats(tmp_path / "a.jsonl", [turns])]}
    for message, settings in {
        "have changed": {"dataset": other},
        "sft.seed is 1, but was 42": {"sft": {"seed": 1}},
        "was fine-tuning": {"sft": None, "dataset": {"data_dirs": [toy / "animals"]}},
    }.items():
        with pytest.raises(UserError, match=message):
            spec_of(chatty(**settings))
    assert spec_of(chatty(), ranks=4).position.samples == 8
    assert (
        spec_of(
            chatty(
                dataset=other | {"restart_changed_sources": True},
                num_epochs=8,
                train_num_steps=None,
            )
        ).config.train_num_steps
        == 2
    )


def test_mistakes(chatty):
    frozen = {"opt_class": "frozen"}
    for message, settings in {
        "'qproj' matches no linear layer.*Did you mean 'q_proj'": {
            "lora": {"target_modules": ["qproj"]}
        },
        "tensor_parallel_degree .* quantized blocks": {
            "lora": {"load_in_4bit": True},
            **layout(tensor=2),
        },
        "leave no parameter to train": {"optimizer_groups": [frozen]},
        "no parameter has 'embed_tokens'": {
            "optimizer_groups": [frozen | {"include_names": ["norm", "embed_tokens"]}, *ADAMW]
        },
    }.items():
        with pytest.raises(UserError, match=message):
            spec_of(chatty(**settings))
    warnings = " ".join(spec_of(chatty(lora={}, dataset={"text_column": "x"})).warnings)
    for part in ("random weights", "optimizer_groups.1 has no effect", "text_column has no effect"):
        assert part in warnings
