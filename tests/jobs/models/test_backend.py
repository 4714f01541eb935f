"""Jobs that train transformers' own modules, against those modules in transformers."""

import json
import shutil
from contextlib import closing
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks import survey
from maester.errors import UserError
from maester.evaluation.generation import Prompt, generate
from maester.evaluation.likelihood import Continuation, likelihoods, share_out
from maester.evaluation.runner import Runner
from maester.hf.files import Stored
from maester.hf.peft import export_adapter
from maester.job.folder import JobFolder
from maester.resolve.plan import plan_report
from tests.support.backend import from_config, module_of, saved, tiny_keys
from tests.support.compare import relative_error
from tests.support.jobs import (
    compilations,
    first_step,
    layout,
    loaded_trainer,
    nonzero,
    ranks_of,
    run_job,
    spec_of,
)
from tests.support.marks import slow
from tests.support.ranks import run_ranks

IDS = torch.randint(300, (2, 30), generator=torch.Generator().manual_seed(0))
ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.02}}]
ONE_STEP = {"train_num_steps": 1, "warmup_steps": 0, "global_batch_size": 2}
ONE_STEP |= {"optimizer_groups": ADAMW, "export_dtype": "float32"}

FAST = "maester attention, packed"
COMMON = {
    "phi": FAST,  # Its lm_head has a bias.
    "gpt2": FAST,  # Its matrices are transposed, and its positions are learnt.
    "cohere2": FAST,  # It has windows, and scales its logits.
    "mixtral": FAST,  # Its files have each expert apart, under other names.
    "gemma2": "eager attention, packed",  # It caps its scores and its logits.
    "lfm2": "sdpa attention, padded",  # Its convolutions know no documents.
}
RARER = {
    "apertus": FAST,  # Its activation has parameters and buffers.
    "smollm3": FAST,
    "deepseek_v2": FAST,  # Its values are narrower than its keys.
    "gemma3n_text": FAST,  # Its blocks share keys through a dict.
    "nemotron_h": "sdpa attention, padded",
    "bloom": "eager attention, padded",
}


@pytest.mark.parametrize("forms", [COMMON, slow(RARER)], ids=["common", "rarer"])
def test_a_dozen_types_train_resume_and_export_as_in_the_survey(tmp_path, forms):
    outcomes = run_ranks(2, survey.survey, tmp_path, list(forms))[0]
    found = {x.model_type: (x.verdict, x.detail.partition(" documents")[0]) for x in outcomes}
    assert found == {name: ("passes", form) for name, form in forms.items()}


def _gradient_errors(world, config):
    trainer = loaded_trainer(world, config)
    with closing(trainer.batches()) as batches:
        trainer.accumulate_gradients(batch := next(batches))
    found, everyone = survey.module_gradients(trainer), world.gather(batch)
    _, expected = survey.reference_gradients(survey.load(config.forced_load_path), everyone)
    return survey.gradient_errors(found, expected), compilations()["traced"]


COMPILED = {"compile": True, "compile_backend": "aot_eager", "ac_mode": "selective"}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phi3", COMPILED | {"document_masking": False}),
        slow("olmoe", COMPILED | layout(shard=2)),
        slow("lfm2", layout(replicate=2, shard=2) | {"ac_mode": "full"}),
        slow("lfm2", layout(shard=2) | {"gradient_accumulation_sync_each_step": True}),
    ],
)
def test_every_gradient_with_accumulation(tiny, tmp_path, model_type, settings):
    settings = {"document_masking": True} | settings
    config = tiny(None, forced_load_path=saved(tmp_path, model_type), **settings)
    errors, graphs = run_ranks(ranks_of(config), _gradient_errors, config)[0]
    assert max(errors.values()) < 1e-4, errors
    assert bool(graphs) == config.compile and spec_of(config).step.ac_mode == config.ac_mode


@slow
def test_fresh_weights_are_the_models_own_and_the_same_in_any_layout(tiny):
    config = tiny(None, **from_config("nemotron_h", initializer_range=0.05), global_batch_size=2)
    alone, sharded = first_step(config), first_step(config.changed(**layout(shard=2)))
    other_seed = first_step(config.changed(seed=1))["weights"]
    assert all(x.equal(sharded["weights"][name]) for name, x in alone["weights"].items())
    weights = {k.removeprefix("layers.0.mixer."): v for k, v in alone["weights"].items()}
    assert weights["in_proj.weight"].std().item() == pytest.approx(0.05, rel=0.05)
    assert weights["A_log"].exp().tolist() == pytest.approx([1, 2, 3, 4])
    steps = torch.nn.functional.softplus(weights["dt_bias"])
    assert ((steps >= 1e-3) & (steps <= 0.1)).all() and len(steps.unique()) == 4
    assert not weights["dt_bias"].equal(other_seed["layers.0.mixer.dt_bias"])


@slow
def test_a_job_from_a_config_file_goes_on_with_other_ranks_and_without_the_file(tiny, tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(tiny_keys("granitemoe")))
    model = {"config": str(file), "options": {"logits_scaling": 4.0}}
    own = {"model_name": "transformers", "model": model, "optimizer_groups": ADAMW}
    config = tiny(None, **own, scheduler="constant", warmup_steps=None, export_dtype="float32")
    unbroken = run_job(config.changed(job_name="unbroken", train_num_steps=4))
    run_job(config.changed(train_num_steps=2, **layout(shard=2)))
    file.unlink()
    job = JobFolder.of(config)
    resumed = run_job(job.saved_config().changed(train_num_steps=4, **layout()))
    assert [x["loss"] for x in resumed] == pytest.approx([x["loss"] for x in unbroken], rel=1e-4)
    exported = survey.load(job.export)
    assert exported.config.logits_scaling == 4 and exported.config.architectures
    theirs = survey.load(job.root.with_name("unbroken") / "export")
    assert relative_error(exported(IDS).logits, theirs(IDS).logits) < 1e-3


def _elements_read(world, config):
    counts, read = [], Stored.read

    def counted(*args):
        counts.append((tensor := read(*args)).numel())
        return tensor

    with mock.patch.object(Stored, "read", counted):
        loaded_trainer(world, config)
    return sum(counts)


def test_a_rank_reads_only_its_shard_also_of_experts_that_are_stored_apart(tiny, tmp_path):
    source = saved(tmp_path, "mixtral")
    stored = load_file(source / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.7.w1.weight" in stored
    counts = run_ranks(2, _elements_read, tiny(None, forced_load_path=source, **layout(shard=2)))
    assert sum(counts) == sum(map(torch.numel, stored.values())) < 2.01 * min(counts)


def _multimodal():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"model_type": "pixtral", "num_attention_heads": 2}
    text = tiny_keys("ministral3")
    both = transformers.Mistral3Config(
        vision, text, image_token_index=304, tie_word_embeddings=False
    )
    return transformers.Mistral3ForConditionalGeneration(both)


@pytest.mark.parametrize(
    "make",
    [_multimodal, slow(lambda: module_of("gpt2").transformer), slow(lambda: module_of("afmoe"))],
    ids=["multimodal", "without a head", "with buffers"],
)
def test_an_export_in_bfloat16_has_the_sources_names_and_bits(tiny, tmp_path, make):
    (model := make().bfloat16()).save_pretrained(source := tmp_path / "source")
    stored = load_file(file := source / "model.safetensors") | {"mtp.norm.weight": torch.rand(3)}
    save_file(stored, file, {"format": "pt"})
    shutil.copytree(source, copy := tmp_path / "copy")
    run_job(config := tiny(None, forced_load_path=source, train_num_steps=0, warmup_steps=0))
    job = JobFolder.of(config)
    assert job.saved_config().model_name == "transformers"
    assert survey.has_same_tensors(copy, job.export)
    before, after = (type(model).from_pretrained(each)(IDS)[0] for each in (copy, job.export))
    assert before.equal(after)


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("gpt2", {}),
        slow("mixtral", {"target_modules": ["experts", "q_proj"]}),
        slow("lfm2", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_gives_the_merged_logits_of_an_adapter(tiny, tmp_path, model_type, lora):
    base = saved(tmp_path, model_type)
    lora = {"r": 2, "alpha": 6, "dropout": 0.1} | lora
    run_job(config := tiny(None, forced_load_path=base, lora=lora, **ONE_STEP))
    job = JobFolder.of(config)
    export_adapter(job.checkpoint(1), tmp_path / "adapter", "float32")
    adapted = peft.PeftModel.from_pretrained(survey.load(base), tmp_path / "adapter")
    merged, before = survey.load(job.export)(IDS).logits, survey.load(base)(IDS).logits
    assert relative_error(adapted(IDS).logits, merged) < 1e-4
    assert relative_error(before, merged) > 3e-3


@slow
@pytest.mark.parametrize("model_type", ["opt", "lfm2"])
def test_loras_dropout_is_the_same_in_any_layout_and_when_checkpointed(tiny, tmp_path, model_type):
    own = {"forced_load_path": saved(tmp_path, model_type), "document_masking": True}
    config = tiny(None, **own, lora={"r": 2, "dropout": 0.3}, global_batch_size=2)
    others = (
        config.changed(ac_mode="full", **layout(shard=2)),
        config.changed(lora=config.lora.changed(dropout=0.0)),
    )
    expected, found, without = (
        first_step(x, adjust=nonzero)["gradients"] for x in (config, *others)
    )
    assert all(relative_error(found[name], each) < 1e-4 for name, each in expected.items())
    assert all(relative_error(without[name], each) > 1e-2 for name, each in expected.items())


@slow
@pytest.mark.parametrize("model_type", ["phi", "lfm2"])
def test_sft_with_new_tokens_validates_as_its_export_scores(chatty, toy, tmp_path, model_type):
    config = chatty(
        None,
        dataset={"eval_dirs": [toy / "held-out-chats.jsonl"]},
        forced_load_path=saved(tmp_path, model_type, vocab_size=300),
        **ONE_STEP | layout(shard=2),
    )
    last, job = run_job(config)[-1], JobFolder.of(config)
    (held_out,) = spec_of(config).held_out
    exported = survey.load(job.export)
    loss, _ = survey.reference_gradients(exported, [held_out.batch(range(held_out.sequences()))])
    assert exported.config.vocab_size == 302
    assert last[f"eval/{held_out.name}/loss"] == pytest.approx(loss, rel=1e-5)


_TOKENS = np.random.default_rng(0).integers(2, 300, 60).astype(np.int32)
PROMPTS = [Prompt(_TOKENS[start:stop], 5) for start, stop in [(0, 9), (0, 17), (40, 41)]]
REQUESTS = [Continuation(np.r_[_TOKENS[:12], _TOKENS[at : at + 4]], 4) for at in (20, 30, 40)]


def _answers(world, config):
    trainer = loaded_trainer(world, config)
    runner = Runner(trainer.model, trainer.mesh, world, trainer.spec.step, trainer.spec.limits)
    with runner.working():
        own = dict(list(enumerate(PROMPTS))[runner.share :: runner.shares])
        tokens = generate(own, runner, trainer.spec.evaluation.prompter)
        scores = likelihoods(share_out(REQUESTS, runner)[runner.share], runner)
    merged = ({k: v for x in world.gather(each) for k, v in x.items()} for each in (tokens, scores))
    return [[each[number] for number in range(3)] for each in merged]


@pytest.mark.parametrize("model_type", ["lfm2", slow("phi"), slow("cohere2"), slow("gemma2")])
def test_greedy_generation_and_likelihoods_are_transformers(tiny, tmp_path, model_type):
    source = saved(tmp_path, model_type, tie_word_embeddings=False, eos_token_id=1)
    config = tiny(None, forced_load_path=source, evaluation={"prompts": ["the"]}, **layout(shard=2))
    tokens, scores = run_ranks(2, _answers, config)[0]
    model = survey.load(source)
    for prompt, found in zip(PROMPTS, tokens, strict=True):
        ids = torch.tensor(prompt.ids)[None].long()
        expected = model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.size(1) :]
        assert found == [token for token in expected.tolist() if token != 1]
    for request, found in zip(REQUESTS, scores, strict=True):
        ids = torch.tensor(request.ids).long()
        expected = model(ids[None]).logits[0, -5:-1].log_softmax(-1).gather(1, ids[-4:, None])
        assert found.log_probability == pytest.approx(expected.sum().item(), abs=1e-4)


@slow
@pytest.mark.parametrize("model_type", ["apertus", "ernie4_5_moe"])
def test_bfloat16_stays_near_float32(tiny, tmp_path, model_type):
    config = tiny(None, forced_load_path=saved(tmp_path, model_type), **layout(shard=2))
    exact, rounded = (
        first_step(config),
        first_step(config.changed(mixed_precision_param="bfloat16")),
    )
    assert 0 < abs(rounded["loss"] / exact["loss"] - 1) < 3e-3
    assert rounded["norm"] == pytest.approx(exact["norm"], rel=3e-2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout(tensor=2), r"tensor_parallel_degree \(2\) does not work with"),
        (layout(context=2), r"context_parallel_degree \(2\) does not work with"),
        (layout(shard=2, expert=2), r"expert_parallel_degree \(2\) does not work with"),
        (layout(pipeline=2), r"pipeline_parallel_degree \(2\) does not work with"),
        ({"enable_float8": True}, "enable_float8 does not work with"),
        ({"qk_clip_threshold": 100}, "qk_clip_threshold does not work with"),
        ({"enable_mup": True}, "enable_mup does not apply"),
        ({"flavor": "8B"}, "flavor does not apply"),
        ({"seq_len": 4098}, "above the 4,096 tokens"),
        ({"model": {"dim": 8}}, "model.dim does not apply"),
        ({"model": {"options": {"hiden_act": "gelu"}}}, "hidden_act"),
        ({"model": {"options": {"hidden_act": 3}}}, "transformers refuses it"),
        ({"model": {"config": "{"}}, "no valid JSON"),
        ({"model": {"config": None}}, "needs a config.json"),
        ({"model_name": "llama3"}, "model.config does not apply to llama3"),
    ],
)
def test_what_it_lacks_is_refused_by_name(tiny, settings, message):
    own = from_config("phi3")
    model = own["model"] | settings.get("model", {})
    with pytest.raises(UserError, match=message):
        spec_of(tiny(None, **own | settings | {"model": model}))


def test_files_that_do_not_fit_the_config_are_refused(tiny, tmp_path):
    source = saved(tmp_path, "phi3")
    stored, name = load_file(file := source / "model.safetensors"), "model.layers.1.mlp.down_proj"
    cases = {
        "no place for": stored | {f"{name}.bias": torch.zeros(192)},
        "no tensor for": {key: x for key, x in stored.items() if key != f"{name}.weight"},
        "gives the shape": stored | {f"{name}.weight": torch.zeros(2, 2)},
    }
    for message, tensors in cases.items():
        save_file({key: each.clone() for key, each in tensors.items()}, tmp_path / "new")
        (tmp_path / "new").replace(file)
        with pytest.raises(UserError, match=f"{message}.* {name}"):
            spec_of(tiny(None, forced_load_path=source))


def test_the_plan_counts_its_parameters_and_advises_only_data_parallelism(tiny):
    report = plan_report(tiny(None, **from_config("mixtral"), gpu="h100"), ranks=8)
    assert report["parameters"] == module_of("mixtral").num_parameters()
    others = [name for name in layout() if not name.startswith("data")]
    assert report["fits"] and {report["recommended"].get(name, 1) for name in others} == {1}
