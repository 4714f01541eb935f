from collections import defaultdict

import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch.utils._python_dispatch import TorchDispatchMode

from maester.config.settings import IGNORED, LossSettings
from maester.kernels.loss import LinearCrossEntropy, _loss_and_gradient_in_place
from maester.kernels.matmul import add_matmul
from maester.kernels.norm import normalize
from tests.support.compare import assert_all_close


def inputs(tokens, vocab, dim=12):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, dim, requires_grad=True) for n in (tokens, vocab))
    labels = torch.randint(vocab, (tokens,))
    labels[1::3] = IGNORED
    return hidden, weight, labels


@given(
    tokens=st.integers(1, 70),
    chunk=st.sampled_from([None, 1, 16]),
    cut=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.2]),
    z_weight=st.sampled_from([0.0, 0.05]),
)
def test_loss_and_gradients_match_torch(tokens, chunk, cut, smoothing, z_weight):
    hidden, weight, labels = inputs(tokens, 37)

    def results(loss):
        return {"loss": loss, **dict(enumerate(torch.autograd.grad(3 * loss, (hidden, weight))))}

    logits = (hidden @ weight.T).double()
    expected = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    expected = expected + z_weight * logits[labels != IGNORED].logsumexp(1).square().sum()
    settings = LossSettings(
        enable_cut_cross_entropy=cut,
        loss_chunk_tokens=chunk,
        label_smoothing=smoothing,
        z_loss_weight=z_weight,
    )
    found = LinearCrossEntropy(settings)(hidden, weight, labels, torch.tensor(0.25))
    assert_all_close(results(found), results(expected / 4), 1e-5)


@pytest.mark.parametrize("cut", [True, False])
def test_no_labels_add_exactly_zero(cut):
    hidden, weight, labels = inputs(9, 37)
    settings = LossSettings(enable_cut_cross_entropy=cut, label_smoothing=0.1, z_loss_weight=0.1)
    loss = LinearCrossEntropy(settings)(hidden, weight, labels.fill_(IGNORED), torch.tensor(1.0))
    loss.backward()
    assert (loss, hidden.grad.abs().max(), weight.grad.abs().max()) == (0, 0, 0)


class Results(TorchDispatchMode):
    """The number of elements of every operator's result, by its dtype."""

    def __init__(self):
        super().__init__()
        self.sizes = defaultdict(list)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.sizes[result.dtype].append(result.numel())
        return result


def test_the_full_logits_never_exist():
    arguments = inputs(256, 1000)
    with Results() as results:
        LinearCrossEntropy(LossSettings(loss_chunk_tokens=32))(
            *arguments, torch.tensor(1.0)
        ).backward()
    assert max(results.sizes[torch.float32]) == 32 * 1000


@pytest.mark.parametrize("kind", ["compiled_rmsnorm", "rmsnorm", "layernorm", "np_layernorm"])
def test_norms_match_their_formulas(kind):
    torch.manual_seed(0)
    x, gain = torch.randn(5, 16) + 1, None if kind == "np_layernorm" else torch.randn(16)
    centered = x - x.mean(1, keepdim=True) if "layernorm" in kind else x
    expected = centered / (centered.square().mean(1, keepdim=True) + 0.1).sqrt()
    torch.testing.assert_close(
        normalize(x, gain, 0.1, kind), expected * (1 if gain is None else gain)
    )


def test_a_tall_product_is_summed_in_float32_and_in_parts():
    a, b = torch.randint(-3, 4, (2, 9000, 5)).bfloat16(), torch.randint(-3, 4, (2, 5, 6)).bfloat16()
    total, factors = add_matmul(None, a[0] * 1024, b[0]), (a[1], b[1])
    with Results() as results:
        assert add_matmul(total, *factors) is total
    assert max(results.sizes[torch.bfloat16]) < total.numel() / 2
    assert torch.equal(total, 1024 * a[0].float() @ b[0].float() + a[1].float() @ b[1].float())


def test_the_gradient_can_take_the_place_of_the_logits():
    logits = torch.randn(33, 301, generator=torch.Generator().manual_seed(0))
    labels, factor = torch.arange(33) * 9, torch.tensor(0.5)
    expected = F.cross_entropy(leaf := logits.clone().requires_grad_(), labels, reduction="sum") / 2
    found = torch.compile(_loss_and_gradient_in_place)(logits, labels, factor, 0.0, 0.0, 0.0, None)
    torch.testing.assert_close(found.sum(), expected)
    torch.testing.assert_close(logits, *torch.autograd.grad(expected, leaf))
