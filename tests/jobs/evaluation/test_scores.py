"""Task scores, against lm-eval's own transformers back end on the export."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maester.evaluation import evaluator, packing
from maester.evaluation.runner import Runner
from maester.job.folder import JobFolder
from tests.support.commands import printed
from tests.support.jobs import contents, layout, loaded_trainer, ranks_of, run_job
from tests.support.marks import slow
from tests.support.ranks import run_ranks
from tests.support.tasks import their_results
from tests.support.tiny import tiny_config

NAMES = ["both", "say", "read"]
KINDS = {"say": "generate_until", "read": "loglikelihood_rolling"}


@pytest.fixture(scope="module", params=["gemma3", slow("qwen3_moe")])
def scored(request, toy, tasks, tmp_path_factory):
    """Its 56 positions are too few for some requests."""
    config = tiny_config(
        toy,
        tmp_path_factory.mktemp("jobs"),
        request.param,
        model={"max_position_embeddings": 56, "ffn_dim": 56},
        train_num_steps=20,
        export_dtype="float32",
        evaluation={"tasks": NAMES, "include_path": tasks, "num_fewshot": 2},
        **layout(shard=2, expert=1 + (request.param == "qwen3_moe")),
    )
    last, job = run_job(config)[-1], JobFolder.of(config)
    return job, last, their_results(job.export, tasks, NAMES, num_fewshot=2)


class _Recorded:
    """In place of lm-eval's process. Its "scores" are the answers."""

    is_alive = True

    def __init__(self, requests):
        self._requests = requests

    def call(self, method, name=None, answers=None):
        if method == "requests":
            return [(KINDS.get(name, "loglikelihood"), x) for x, _ in self._requests[name]]
        return {name: answers} if method == "scores" else []


def _answers(world, config, requests):
    from maester.evaluation.spec import evaluation_of

    trainer = loaded_trainer(world, config)
    spec, asked = trainer.spec, config.evaluation.changed(tasks=list(requests))
    model = spec.model.architecture
    evaluation = evaluation_of(config.changed(evaluation=asked), spec.data.tokenizer, model, {}, [])
    runner = Runner(trainer.model, trainer.mesh, world, spec.step, spec.limits)
    runner.row_tokens = 300
    runner._logits_at_once = 0
    with mock.patch.object(evaluator, "HarnessProcess", lambda _: _Recorded(requests)):
        return evaluator.Evaluator(evaluation, runner, print).scores()


def test_the_scores_are_lm_evals_in_the_job_and_of_each_kind_of_weights(scored, tasks):
    job, last, (expected, _) = scored
    assert {"eval/pick/acc_norm", "eval/both/acc", "eval/say/exact_match,first"} <= expected.keys()
    assert {k: v for k, v in last.items() if "eval/" in k} == pytest.approx(expected, rel=1e-6)
    if job.saved_config().model_name != "gemma3":
        return
    before = contents(job.root) | {job.checkpoints: mock.ANY}  # It is marked while it is read.
    found = json.loads(printed("eval", job.checkpoint(20)))
    assert (found.pop("weights"), found.pop("step")) == (str(job.checkpoint(20)), 20)
    assert found == pytest.approx(expected, rel=1e-6)
    assert contents(job.root) == before
    table = {"tasks": NAMES, "include_path": str(tasks), "num_fewshot": 2}
    own = "--evaluation", json.dumps(table), "--mixed-precision-param=fp32"
    found = json.loads(printed("eval", job.export, *own))
    assert found.pop("weights") == str(job.export)
    assert found == pytest.approx(expected, rel=1e-6)


def test_each_answer_is_lm_evals_on_every_layout(scored, tiny):
    job, _, (_, expected) = scored
    layouts = [
        layout(),
        layout(shard=4),
        layout(context=2, tensor=2),
        layout(replicate=2, tensor=2),
    ]
    if job.saved_config().model_name == "qwen3_moe":
        two = {"expert_parallel_chunks": 2}
        layouts = [layout(shard=2, context=2, expert=4) | two, layout(shard=2, tensor=2, expert=2)]
    assert len({answer for _, answer in expected["say"]}) > 3
    # One request leaves the other ranks with none.
    for requests, each in [*((expected, x) for x in layouts), (_first(expected), layouts[1])]:
        config = tiny(None, forced_load_path=job.root, **each)
        found = run_ranks(ranks_of(config), _answers, config, requests)[0]
        assert found.keys() == requests.keys()
        assert found.pop("say") == [answer for _, answer in requests["say"]]
        for name, answers in found.items():
            wanted = np.array([answer for _, answer in requests[name]], float)
            np.testing.assert_allclose(np.array(answers, float), wanted, atol=1e-4, rtol=0)


def _first(requests):
    return {"pick": requests["pick"][:1], "say": requests["say"][:1]}


def test_a_chat_model_gets_its_template_in_generative_tasks_or_in_all(chatty, tasks):
    evaluation = {"tasks": ["pick", "say"], "include_path": tasks, "num_fewshot": 1, "limit": 9}
    config = chatty(train_num_steps=12, export_dtype="float32", evaluation=evaluation)
    last, job = run_job(config)[-1], JobFolder.of(config)
    plain, chat = _plain_and_as_chat(job.export, tasks)
    assert plain[1]["say"] != chat[1]["say"]
    for key in chat[0]:
        assert last[key] == (chat if "say" in key else plain)[0][key]
    asked = run_ranks(
        1, _requests, config.changed(evaluation=config.evaluation.changed(apply_chat_template=True))
    )
    assert asked[0] == {name: [x[0] for x, _ in each] for name, each in chat[1].items()}


def _plain_and_as_chat(export, tasks):
    options = {"num_fewshot": 1, "limit": 9}
    return [
        their_results(export, tasks, ["pick", "say"], apply_chat_template=x, **options)
        for x in (False, True)
    ]


def _requests(world, config):
    from maester.evaluation.harness import Harness

    with mock.patch("maester.evaluation.spec.EvaluationSpec.check"):
        harness = Harness(loaded_trainer(world, config).spec.evaluation.harness_settings())
    return {name: [x[0] for _, x in harness.requests(name)] for name in ("pick", "say")}


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9), min_size=1),
    st.integers(2, 30),
    st.integers(1, 5),
)
def test_each_token_of_a_packed_sequence_sees_its_own_beginning(sequences, size, ranks):
    arrays = [np.array(each, np.int32) for each in sequences]
    rows = packing.pack(arrays, [len(each) for each in sequences], size, ranks)
    assert sorted(n for row in rows for n in row.members) == list(range(len(sequences)))
    for row in rows:
        own = [sequences[n] for n in row.members]
        assert len(row.ids) == len({tuple(x[: n + 1]) for x in own for n in range(len(x))})
        assert len(row.ids) <= size * 1.5 + 9
        for sequence, places in zip(own, row.tails, strict=True):
            for depth, place in enumerate(places):
                seen = [n for n in range(place + 1) if place < row.ends[n]]
                assert (row.ids[seen].tolist(), row.depths[place]) == (sequence[: depth + 1], depth)
