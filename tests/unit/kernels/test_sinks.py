"""Attention with sinks in each of its kernels, against a softmax with one more column."""

import math
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from maester import torch_compat
from maester.hardware.device import device_type
from maester.kernels import attention as kernels
from maester.kernels import varlen
from maester.kernels.attention import attention, block_mask, make_mask
from maester.kernels.inference import KeyValueCache, NextTokens, PrefixTree
from tests.support.compare import assert_all_close, relative_error

SCALE, LENGTH = 0.3, 200
CPU = torch.device("cpu")
PLACES = torch.arange(LENGTH)
POSITIONS = torch.stack([PLACES % 170, PLACES % 33])


def by_definition(q, k, v, sinks, visible):
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), dim=2) for x in (k, v))
    terms = (torch.einsum("bqhd,bkhd->bhqk", q, k) * SCALE).exp() * visible[:, None]
    weights = terms / (terms.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def visible_keys(window, documents):
    ages = PLACES[:, None] - PLACES
    reach = POSITIONS[:, :, None] if documents else PLACES[None, :, None]
    return (ages >= 0) & (ages <= reach) & (ages < (window or LENGTH))


def drawn():
    """Returns q, k and v, and sinks that range from idle ones to some that take nearly all."""
    torch.manual_seed(0)
    inputs = [torch.randn(2, LENGTH, heads, 16).bfloat16().float() for heads in (6, 2, 2)]
    return [*inputs, torch.tensor([-20.0, 0.0, 2.0, 4.0, 6.0, 9.0])]


def assert_is_right(mask, visible, dtype=torch.float32, tolerance=1e-5, device=CPU):
    grad, found = torch.randn(2, LENGTH, 6, 16).bfloat16(), []
    for function, kind in (
        (lambda q, k, v, sinks: attention(q, k, v, mask, SCALE, sinks), dtype),
        (lambda *inputs: by_definition(*inputs, visible.to(device)), torch.float64),
    ):
        inputs = [each.to(device, kind).requires_grad_() for each in drawn()]
        result = function(*inputs)
        found.append(
            dict(enumerate([result, *torch.autograd.grad(result, inputs, grad.to(result))]))
        )
    assert_all_close(*found, tolerance)


@pytest.mark.kernel
@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize(("window", "documents"), [(0, False), (17, False), (130, True)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
@mock.patch("maester.kernels.plain_attention.TILE_SCORES", 2**17)  # Several tiles.
def test_the_devices_kernel(window, documents, plain, dtype, tolerance):
    device = torch.device(device_type())
    options = {"plain": plain, "starts": POSITIONS.numpy() == 0, "has_sinks": True}
    mask = make_mask(POSITIONS.to(device), window, dtype, documents, **options)
    assert_is_right(mask, visible_keys(window, documents), dtype, tolerance, device)


def _flash_scores(q, k, bounds, window, scale):
    starts = torch.cat([torch.full((b - a,), a) for a, b in pairwise(bounds.tolist())])
    places = torch.arange(len(q))
    ages = places[:, None] - places
    visible = (ages >= 0) & (places >= starts[:, None]) & (ages < (window or len(q)))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)) * scale
    return scores.masked_fill(~visible, -math.inf)


def _flash_forward(q, k, v, bounds, longest, window, scale):
    scores = _flash_scores(q, k, bounds, window, scale)
    result = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(3, 1))
    return result, scores.logsumexp(-1)


def _flash_backward(tensors, log_sums, bounds, longest, window, scale):
    """Follows FlashAttention's backward pass, which trusts the log-sums and result that it gets."""
    grad, q, k, v, result = tensors
    weights = (_flash_scores(q, k, bounds, window, scale) - log_sums[..., None]).exp()
    of_weights = torch.einsum("qhd,khd->hqk", grad, v.repeat_interleave(3, 1))
    of_scores = weights * (of_weights - (grad * result).sum(-1).T[..., None]) * scale
    of_q = torch.einsum("hqk,khd->qhd", of_scores, k.repeat_interleave(3, 1))
    of_k, of_v = (torch.einsum("hqk,qhd->khd", *x) for x in ((of_scores, q), (weights, grad)))
    return of_q, *(x.unflatten(1, (2, 3)).sum(2) for x in (of_k, of_v))


@pytest.mark.parametrize("window", [0, 17])
def test_flash_attention_needs_no_backward_pass_of_its_own(monkeypatch, window):
    monkeypatch.setattr(varlen, "DOCUMENTS_AT_ONCE", 4)
    monkeypatch.setattr(torch_compat, "flash_forward", _flash_forward)
    monkeypatch.setattr(torch_compat, "flash_backward", _flash_backward)
    mask = varlen.Documents.of(POSITIONS.numpy() == 0, window, CPU)
    assert_is_right(mask, visible_keys(window, documents=True))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_forward(monkeypatch):
    monkeypatch.setattr(kernels, "_compiled_flex", lambda: flex_attention)
    spans = make_mask(POSITIONS, 17, torch.float32, documents=True)
    q, k, v, sinks = drawn()
    found = attention(q, k, v, block_mask(spans.first, spans.last, LENGTH), SCALE, sinks)
    assert relative_error(found, by_definition(q, k, v, sinks, visible_keys(17, True))) < 1e-5


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("window", [0, 17])
def test_scoring_and_generation(window, plain):
    *inputs, sinks = drawn()
    expected = by_definition(*inputs, sinks, visible_keys(window, documents=False))
    prompt = LENGTH - 1  # Each of the two sequences is a tree of its own.
    depths, rows = np.tile(np.arange(prompt), 2), np.repeat([0, 1], prompt)
    cache, tree = KeyValueCache(2, LENGTH), PrefixTree((rows + 1) * prompt, depths, CPU, plain)
    tree.fill(cache, rows, np.arange(2 * prompt))
    scored = tree.attend(0, *(x[:, :-1].flatten(0, 1) for x in inputs), window, SCALE, sinks)
    step = NextTokens(cache, np.full(2, prompt), CPU, plain)
    last = step.attend(0, *(x[:, -1] for x in inputs), window, SCALE, sinks)
    assert relative_error(scored, expected[:, :-1].flatten(0, 1)) < 1e-5
    assert relative_error(last, expected[:, -1]) < 1e-5
