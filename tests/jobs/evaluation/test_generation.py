"""Each family's generation and likelihoods, against transformers'."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from maester.evaluation.generation import Prompt, Sampling, choose, generate
from maester.evaluation.likelihood import Continuation, likelihoods, share_out
from maester.evaluation.runner import Runner
from maester.job.folder import JobFolder
from tests.support.commands import outcome, printed
from tests.support.jobs import layout, loaded_trainer, ranks_of, run_job
from tests.support.oracle import FAMILIES, hf_model, load_hf
from tests.support.ranks import run_ranks

# The first two begin alike, and several end beyond a window of 20.
_IDS = np.random.default_rng(0).integers(2, 300, 200).astype(np.int32)
PROMPTS = [
    Prompt(_IDS[start:stop], most)
    for start, stop, most in [(0, 9, 30), (0, 31, 12), (40, 41, 28), (50, 190, 3), (3, 25, 1)]
]


def _generate(world, config, prompts, cache_tokens=None):
    trainer = loaded_trainer(world, config)
    spec = trainer.spec
    runner = Runner(trainer.model, trainer.mesh, world, spec.step, spec.limits)
    with runner.working():
        runner.cache_tokens = cache_tokens or runner.cache_tokens
        own = dict(list(enumerate(prompts))[runner.share :: runner.shares])
        found = generate(own, runner, spec.evaluation.prompter)
    return [x for _, x in sorted({n: x for y in world.gather(found) for n, x in y.items()}.items())]


def _config(tiny, tmp_path, family, **settings):
    model = hf_model(family)
    if model.config.tie_word_embeddings:  # Else it repeats its last token.
        model.get_input_embeddings().weight.data *= 0.05
    if family == "olmo2":  # Else its blocks drown out the tokens, and it repeats a few.
        model.get_input_embeddings().weight.data *= 10
    model.save_pretrained(tmp_path / "model")
    own = {"forced_load_path": tmp_path / "model", "evaluation": {"prompts": ["the"]}}
    return model, tiny(None, **own, **settings)


def _their_greedy_tokens(model, prompt):
    ids = torch.tensor(prompt.ids)[None].long()
    found = model.generate(ids, max_new_tokens=prompt.max_new_tokens, do_sample=False)
    return [token for token in found[0, ids.size(1) :].tolist() if token != 1]


def _their_log_probability(model, request):
    ids = torch.tensor(request.ids).long()
    logits = model(ids[None]).logits[0, -request.length - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids[-request.length :, None]).sum().item()


def _tokens_and_likelihoods(world, config, requests):
    trainer = loaded_trainer(world, config)
    runner = Runner(trainer.model, trainer.mesh, world, trainer.spec.step, trainer.spec.limits)
    with runner.working():
        tokens = generate(dict(enumerate(PROMPTS)), runner, trainer.spec.evaluation.prompter)
        scores = likelihoods(share_out(requests, runner)[0], runner)
    return (
        [tokens[number] for number in range(len(PROMPTS))],
        [scores[number].log_probability for number in range(len(requests))],
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_generation_and_likelihoods_are_transformers(tiny, tmp_path, family):
    model, config = _config(tiny, tmp_path, family)
    model.eval()
    # These are three answers to one question.
    requests = [Continuation(np.r_[_IDS[:30], _IDS[at : at + 7]], 7) for at in (50, 70, 90)]
    tokens, scores = run_ranks(1, _tokens_and_likelihoods, config, requests)[0]

    expected = [_their_greedy_tokens(model, prompt) for prompt in PROMPTS]
    assert len({token for each in expected for token in each}) > 8
    assert tokens == expected
    assert scores == pytest.approx([_their_log_probability(model, x) for x in requests], abs=1e-4)


def test_samples_depend_on_their_seeds_and_not_on_the_layout_or_the_batch(tiny, tmp_path):
    prompts = [replace(x, sampling=Sampling(0.8, 50, 0.9), seed=n) for n, x in enumerate(PROMPTS)]
    prompts.append(replace(prompts[0], seed=99))
    _, config = _config(tiny, tmp_path, "gemma3")
    expected = run_ranks(1, _generate, config, prompts, 1)[0]
    assert expected[0] != expected[-1]
    config = config.changed(**layout(shard=2, tensor=2))
    assert run_ranks(ranks_of(config), _generate, config, prompts)[0] == expected


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 4), Sampling(2.0, 9, 0.6)])
def test_the_draws_have_transformers_distribution(sampling):
    logits = 2 * torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    scores = transformers.TemperatureLogitsWarper(sampling.temperature)(None, logits)
    scores = transformers.TopKLogitsWarper(sampling.top_k or 12)(None, scores)
    scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    tokens = choose(logits.expand(10_000, -1), sampling, torch.arange(10_000) / 10_000)
    shares = tokens.bincount(minlength=12) / 10_000
    torch.testing.assert_close(shares, scores.softmax(1)[0], atol=2e-4, rtol=0)
    assert torch.equal(shares == 0, scores[0].softmax(0) < 1e-4)


@pytest.mark.parametrize("is_chat", [False, True], ids=["text", "chat"])
def test_the_command_prints_what_transformers_makes_of_the_export(tiny, chatty, is_chat):
    """The job has another layout than the command, and the chat model has adapters."""
    settings = {"train_num_steps": 15, "export_dtype": "float32"} | layout(tensor=2)
    job = JobFolder.of(config := chatty(lora={}, **settings) if is_chat else tiny(**settings))
    run_job(config)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(job.export), load_hf(job.export)
    turns = [{"role": "user", "content": "one plus"}]
    text = (
        tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        if is_chat
        else "one plus"
    )
    ids = tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt").input_ids
    new = model.generate(ids, max_new_tokens=9, do_sample=False)[0, ids.size(1) :]
    expected = tokenizer.decode(new, skip_special_tokens=True) + "\n"
    assert len(expected) > 5
    words = "--prompt", "one plus", "--max-new-tokens", 9, "--mixed-precision-param=fp32"
    for source in (job.root, job.export):
        assert outcome("generate", source, *words) == (0, expected, "")
    if not is_chat:
        assert printed("generate", job.root, *words, "--temperature", 5) != expected
        status, _, errors = outcome("generate", job.root, *words, "--max-new-tokens", 9000)
        assert status == 2 and "more than the model's 8,192" in errors


def test_eval_takes_the_checkpoint_that_is_named_with_its_own_stage(tiny, toy):
    stages = [{"from_step": 3, "model": {"rope_theta": 50}, "seq_len": 24}]
    config = tiny(dataset={"eval_dirs": [toy / "held-out"]}, eval_interval=2, stages=stages)
    lines, job = run_job(config.changed(checkpoint_interval=2)), JobFolder.of(config)
    for step, words in {
        2: [job.checkpoint(2)],
        4: [job.root, "--forced-load-path", job.checkpoint(4)],
    }.items():
        found = json.loads(printed("eval", *words))
        assert found["step"] == step
        assert found["eval/held-out/loss"] == pytest.approx(lines[step - 1]["eval/held-out/loss"])
    other = json.loads(printed("eval", job.checkpoint(4), "--model.rope-theta=5"))
    assert other["eval/held-out/loss"] != found["eval/held-out/loss"]
    assert "The steps there are 2, 4, 6" in outcome("eval", job.checkpoint(3))[2]
