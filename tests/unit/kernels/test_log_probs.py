"""The labels' log-probabilities, against plain torch in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from maester.config.settings import IGNORED
from maester.kernels.log_probs import LabelLogits
from tests.support.compare import assert_all_close

TOKENS, DIM, VOCAB = 300, 16, 77


def inputs(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, TOKENS // 2, DIM, generator=generator).to(dtype).requires_grad_()
    weight = torch.randn(VOCAB, DIM, generator=generator).to(dtype).float().requires_grad_()
    labels = torch.randint(VOCAB, hidden.shape[:2], generator=generator)
    labels[torch.rand(labels.shape, generator=generator) < 0.7] = IGNORED
    return hidden, weight, labels


def results(log_probs, hidden, weight):
    weights = torch.linspace(-1, 2, TOKENS).view_as(log_probs)
    gradients = torch.autograd.grad((log_probs * weights).sum(), (hidden, weight))
    return dict(zip(("log_probs", "hidden", "weight"), (log_probs, *gradients), strict=True))


@pytest.mark.parametrize("overwrites", [False, True])
@pytest.mark.parametrize(("softcap", "knows_count"), [(0, True), (3, False)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_the_values_and_both_gradients(dtype, tolerance, softcap, knows_count, overwrites):
    hidden, weight, labels = inputs(dtype)
    most = int((labels != IGNORED).sum()) if knows_count else None
    found = LabelLogits(50, softcap, overwrites_logits=overwrites)(hidden, weight, labels, most)
    logits = hidden.double() @ weight.double().T
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    expected = -F.cross_entropy(logits.mT, labels, reduction="none")
    ours, theirs = (results(each, hidden, weight) for each in (found.log_probs, expected))
    assert_all_close(ours, theirs, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("overwrites", [False, True])
def test_inductor_computes_the_same(overwrites):
    hidden, weight, labels = inputs()
    compiled = partial(torch.compile, dynamic=True, fullgraph=True)
    kernels = LabelLogits(192, 3.0, compiled, overwrites), LabelLogits(192, 3.0)
    ours, plain = (results(x(hidden, weight, labels).log_probs, hidden, weight) for x in kernels)
    assert_all_close(ours, plain, 1e-5)


def test_only_labelled_tokens_get_logits_and_none_are_kept():
    hidden, weight, labels = inputs()
    saved = []
    with (
        FlopCounterMode(display=False) as counter,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        terms = LabelLogits(128)(hidden, weight, labels, int((labels != IGNORED).sum()))
        terms.log_probs.sum().backward()
    assert 64 < (labels != IGNORED).sum() <= 128
    assert counter.get_total_flops() == 4 * 2 * 128 * DIM * VOCAB
    assert max(each.numel() for each in saved) == 128 * DIM


def test_any_number_of_labels_takes_the_same_graphs():
    graphs = []

    def compiled(function):
        def backend(graph, _):
            graphs.append(graph)
            return graph

        return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)

    hidden, weight, labels = inputs()
    label_logits = LabelLogits(192, compiled=compiled)
    for most in 100, 150, 250, None:
        label_logits(hidden, weight, labels, most).log_probs.sum().backward()
    assert len(graphs) == 2
