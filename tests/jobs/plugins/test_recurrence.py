"""A recurrent layer that a plug-in adds. Each test loads it in processes of its own."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maester.errors import UserError
from maester.evaluation.generation import Prompt, generate
from maester.evaluation.likelihood import Continuation, likelihoods, share_out
from maester.evaluation.runner import Runner
from maester.parallel.shards import fill
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import first_step, layout, loaded_trainer, nonzero, spec_of
from tests.support.paths import ROOT
from tests.support.ranks import run_alone, run_ranks
from tests.support.tiny import SIZES

EXAMPLE = ROOT / "examples/gated_rnn.py"
FAULTY = ROOT / "tests/support/faulty_recurrences.py"
IDS = np.random.default_rng(0).integers(2, 300, 60).astype(np.int32)
PROMPTS = [
    Prompt(IDS[start:stop], 6, stops=frozenset()) for start, stop in [(0, 9), (0, 21), (30, 31)]
]
REQUESTS = [Continuation(np.r_[IDS[:20], IDS[at : at + 5]], 5) for at in (30, 40, 50)]


@pytest.fixture
def plugged(tiny):
    return partial(
        tiny,
        None,
        plugins=[EXAMPLE],
        model_name="gated_rnn",
        flavor="debugmodel",
        model=SIZES,
        document_masking=True,
    )


def test_packed_documents_on_a_mesh_get_the_gradients_of_one_process(plugged):
    expected = first_step(plugged(train_batch_size=8), adjust=nonzero)
    split = layout(context=2, tensor=2) | {"ac_mode": "selective"}
    found = first_step(plugged(train_batch_size=4, **split), adjust=nonzero)
    assert (expected["samples"]["position_ids"][:, 1:] == 0).any()
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)


@torch.no_grad()
def _compare_with_whole_passes(world, config):
    trainer = loaded_trainer(world, config)
    fill(trainer.parameters, lambda *place: 3 * nonzero(*place))

    def logits(*documents):
        positions = torch.cat([torch.arange(len(each)) for each in documents])
        ids = torch.tensor(np.concatenate(documents)).long()
        return trainer.model(ids[None], positions[None], F.linear)[0]

    assert relative_error(logits(IDS[:25], IDS[25:])[25:], logits(IDS[25:])) < 1e-5
    runner = Runner(trainer.model, trainer.mesh, world, trainer.spec.step, trainer.spec.limits)
    with runner.working():
        tokens = generate(dict(enumerate(PROMPTS)), runner, trainer.spec.evaluation.prompter)
        scores = likelihoods(share_out(REQUESTS, runner)[0], runner)
    assert len({token for each in tokens.values() for token in each}) > 5
    for number, prompt in enumerate(PROMPTS):
        assert logits([*prompt.ids, *tokens[number]])[-7:-1].argmax(1).tolist() == tokens[number]
    for number, request in enumerate(REQUESTS):
        labels = torch.tensor(request.ids[-5:]).long()
        nats = F.cross_entropy(logits(request.ids)[-6:-1], labels, reduction="sum")
        assert scores[number].log_probability == pytest.approx(-nats.item(), abs=1e-4)


@pytest.mark.parametrize("layers", [1, 3], ids=["no attention", "hybrid"])
def test_packing_scoring_and_generation_equal_passes_over_single_documents(plugged, layers):
    config = plugged(model=SIZES | {"n_layers": layers}, evaluation={"prompts": ["the"]})
    run_ranks(1, _compare_with_whole_passes, config)


def _outcomes(configs):
    found = []
    for config in configs:
        try:
            found.append(str(spec_of(config).warnings))
        except UserError as error:
            found.append(str(error))
    return found


def test_a_recurrence_that_breaks_a_rule_is_refused(plugged):
    cases = [
        ("MovingAverage", layout(context=2, tensor=2) | {"model_weights_only": False}, "[]"),
        ("MovingAverage", layout(context=3), "does not divide the heads of MovingAverage"),
        ("MovingAverage", layout(tensor=8), "does not divide the heads of MovingAverage (4)"),
        ("Careless", {}, "mixes tokens outside a DotProduct or a Recurrence"),
        ("Leaky", {}, "does not restart where a position is 0"),
        ("Forgetful", {}, "does not go on rightly from the state"),
        ("Mixing", {}, "mixes its heads"),
        ("Owning", {}, "has parameters"),
        ("Miscounted", {}, "do not have its 8 heads"),
    ]
    configs = [plugged(plugins=[FAULTY], model_name=name, **more) for name, more, _ in cases]
    for (name, _, message), found in zip(cases, run_alone(_outcomes, configs), strict=True):
        assert message in found, name
