"""A model's and a task's generation settings, against lm-eval's transformers back end."""

import json
import shutil
from unittest import mock

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from maester.errors import UserError
from maester.evaluation.generation import choose, generate
from maester.evaluation.requests import Requests, Results
from maester.evaluation.runner import Runner
from maester.hf.generation import read_generation
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS
from tests.support.jobs import loaded_trainer, run_job, spec_of
from tests.support.oracle import hf_model
from tests.support.ranks import run_ranks
from tests.support.tasks import their_results, write_task
from tests.support.tiny import tiny_config

PENALTY = json.loads((INPUTS / "penalty_generation_config.json").read_text())
CONTEXTS = ["the cat sees a small bird and", "one plus two is three minus one plus", "dog"]
TASK = {"until": ["twelve"], "max_gen_toks": 12}


@pytest.fixture(scope="module")
def source(toy, tmp_path_factory):
    """Its model soon repeats itself, so that penalties matter."""
    folder = shutil.copytree(toy / "tokenizer", tmp_path_factory.mktemp("model") / "in")
    model = hf_model("mistral")
    model.get_input_embeddings().weight.data *= 3
    model.save_pretrained(folder)
    return folder


def with_settings(source, folder, settings):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | settings))
    return folder


def their_answers(folder, task):
    model = HFLM(str(folder), device="cpu", dtype="float32", batch_size=1)
    asked = [Instance("generate_until", {}, (text, TASK | task), 0) for text in CONTEXTS]
    return model.generate_until(asked, disable_tqdm=True)


def requests_of(prompter, generation, task):
    requests, options = Requests(prompter, generation), dict(normalize_gen_kwargs(TASK | task))
    requests.add("a", [("generate_until", (text, options)) for text in CONTEXTS])
    return requests


def _our_answers(world, config, cases):
    trainer = loaded_trainer(world, config)
    spec, found = trainer.spec, []
    runner = Runner(trainer.model, trainer.mesh, world, spec.step, spec.limits)
    with runner.working():
        for generation, task in cases:
            requests = requests_of(spec.evaluation.prompter, generation, task)
            generated = generate(dict(enumerate(requests.prompts)), runner, requests.prompter)
            found.append([answer(Results({}, generated)) for answer in requests.answers["a"]])
    return found


@pytest.fixture(scope="module")
def config(toy, source, tmp_path_factory):
    own = {"forced_load_path": source, "evaluation": {"prompts": ["the"]}}
    return tiny_config(toy, tmp_path_factory.mktemp("jobs"), None, **own)


def test_greedy_answers_are_lm_evals(source, config, tmp_path):
    theirs = HFLM(str(source), device="cpu", dtype="float32")
    ids = torch.tensor([theirs.tok_encode(CONTEXTS[0])])
    first, second = theirs.model.generate(ids, max_new_tokens=2)[0, -2:].tolist()
    to_the_end = {"sequence_bias": [[[1], 50.0]]}
    changing = [
        ({"repetition_penalty": 3.0, "do_sample": True, "temperature": 0.7, "top_k": 20}, {}),
        ({"repetition_penalty": 1.01}, {"repetition_penalty": 2.0}),
        ({"encoder_repetition_penalty": 0.3}, {}),
        ({"no_repeat_ngram_size": 2}, {}),
        ({}, {"encoder_no_repeat_ngram_size": 1}),
        ({"bad_words_ids": [[first, second]]}, {}),
        ({"suppress_tokens": [second]}, {}),
        ({"begin_suppress_tokens": [first]}, {}),
        (to_the_end | {"min_length": 8}, {}),
        (to_the_end | {"min_length": 30}, {"min_new_tokens": 3}),
        ({"forced_eos_token_id": 1}, {}),
        ({"exponential_decay_length_penalty": [2, 3.0]}, {}),
        ({"max_new_tokens": 17}, {}),
        ({}, {"max_length": 26}),
        ({}, {"eos_token_id": [second]}),
    ]
    neutral = [
        ({"repetition_penalty": 3.0, "num_beams": 4}, {"repetition_penalty": None, "num_beams": 1}),
        ({"max_length": 20, "length_penalty": 2.0, "chat_format": "chatml"}, {"top_p": 0.1}),
    ]
    cases, expected = [], []
    for number, (settings, task) in enumerate([({}, {}), *neutral, *changing]):
        folder = with_settings(source, tmp_path / str(number), settings)
        cases.append((read_generation(folder), task))
        expected.append(their_answers(folder, task))
    assert [x == expected[0] for x in expected[1:]] == [True] * 2 + [False] * len(changing)
    assert run_ranks(1, _our_answers, config, cases)[0] == expected


@pytest.mark.parametrize(
    ("settings", "task"),
    [
        ({}, {}),
        ({"top_k": 20, "top_p": 0.8, "temperature": 0.1}, {}),
        ({"top_k": 20, "min_p": 0.2}, {"top_k": 0}),
        ({"typical_p": 0.5}, {"top_p": 0.9}),
        ({"epsilon_cutoff": 0.02, "eta_cutoff": 0.5}, {}),
    ],
)
def test_samples_have_lm_evals_distribution(source, config, tmp_path, settings, task):
    task = task | {"do_sample": True, "temperature": 4.0, "max_gen_toks": 1}
    folder = with_settings(source, tmp_path / "a", settings)
    theirs = HFLM(str(folder), device="cpu", dtype="float32")
    logits = theirs.model(torch.tensor([theirs.tok_encode(CONTEXTS[0])])).logits[:, -1].detach()
    with mock.patch("torch.multinomial", wraps=torch.multinomial) as drawing:
        theirs.generate_until([Instance("generate_until", {}, (CONTEXTS[0], TASK | task), 0)])

    prompter = spec_of(config).evaluation.prompter
    sampling = requests_of(prompter, read_generation(folder), task).prompts[0].sampling
    tokens = choose(logits.expand(2000, -1), sampling, torch.arange(2000) / 2000)
    shares = tokens.bincount(minlength=logits.size(1)) / 2000
    torch.testing.assert_close(shares, drawing.call_args.args[0][0], atol=1e-3, rtol=0)


def test_what_cannot_be_followed_is_refused_by_name(config):
    prompter = spec_of(config).evaluation.prompter
    for settings, task, reason in [
        ({"num_beams": 4}, {}, "generation_config.json has num_beams = 4, which Maester lacks"),
        ({"guidance_scale": 2.0}, {}, "has guidance_scale"),
        ({"stop_strings": ["a"]}, {}, "has stop_strings"),
        ({"repetition_penalty": -1.0}, {}, "repetition_penalty = -1.0, which is invalid"),
        ({"bad_words_ids": [[999]]}, {}, "bad_words_ids .* is invalid"),
        ({"max_new_tokens": "many"}, {}, "max_new_tokens .* no count"),
        ({}, {"presence_penalty": 1.5}, "generation_kwargs have presence_penalty"),
        ({}, {"do_sample": True}, "do_sample without a temperature"),
        ({}, {"temperature": 1.0, "min_p": 7}, "min_p = 7, which is invalid"),
        ({}, {"max_length": 3}, "max_length of 3 leaves no room"),
    ]:
        with pytest.raises(UserError, match=reason):
            requests_of(prompter, settings, task)


def test_a_jobs_score_follows_the_models_penalty(tiny, source, tmp_path):
    """The right answers are those that lm-eval gets with the penalty."""
    folder = with_settings(source, tmp_path / "in", PENALTY)
    answers = their_answers(folder, {})
    assert answers != their_answers(source, {})
    lines = [json.dumps({"question": x, "text": y}) for x, y in zip(CONTEXTS, answers, strict=True)]
    (own := tmp_path / "tasks").mkdir()
    for name in ("items.jsonl", "shots.jsonl"):
        (own / name).write_text("\n".join(lines))
    keys = {"output_type": "generate_until", "doc_to_target": "text", "generation_kwargs": TASK}
    write_task(own, "echo", **keys)
    evaluation = {"tasks": ["echo"], "include_path": own}
    frozen = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 1e-12}}]
    settings = {"train_num_steps": 1, "optimizer_groups": frozen, "export_dtype": "float32"}
    config = tiny(None, forced_load_path=folder, evaluation=evaluation, **settings)
    score = run_job(config)[-1]["eval/echo/exact_match"]
    assert their_results(JobFolder.of(config).export, own, ["echo"])[0] == {
        "eval/echo/exact_match": score
    }
    assert score == 1
