"""Packed documents through the variable-length interface. On a CPU, a plain form of that
interface stands in for the kernel."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maester import torch_compat
from maester.data.dataset import Batch, Position
from maester.hardware.device import device_type, has_flash_attention
from maester.kernels import varlen
from maester.kernels.attention import attention, make_mask
from tests.support.compare import relative_error

DEVICE = torch.device(device_type())


def _by_the_interface(q, k, v, bounds, longest, window, scale):
    """As FlashAttention documents it: the window counts the keys to the left of the query."""
    left = torch_compat._flash_options(window, scale).get("window_size_left", longest)
    assert bounds.dtype == torch.int32 and (bounds[0], bounds[-1]) == (0, len(q))
    assert bounds.diff().min() > 0 and bounds.diff().max() == longest
    results = []
    for start, stop in pairwise(bounds.tolist()):
        distance = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        inputs = (each[start:stop].transpose(0, 1) for each in (q, k, v))
        visible = (distance >= 0) & (distance <= left)
        results += [F.scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=True)]
    return torch.cat(results, 1).transpose(0, 1)


def _forward(q, *rest):
    return _by_the_interface(q, *rest), q[:, :, 0].T.float().contiguous()


def _backward(tensors, log_sums, *rest):
    grad, q, k, v, result = tensors
    assert torch.equal(log_sums, q[:, :, 0].T.float()) and len(result) == len(q)
    with torch._C._ForceDispatchKeyGuard(*KEYS), torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in (q, k, v)]
        return torch.autograd.grad(_by_the_interface(*inputs, *rest), inputs, grad)


KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


@pytest.mark.kernel
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("at_once", [3, 256])
def test_results_and_gradients_are_those_of_the_plain_form(monkeypatch, window, at_once):
    monkeypatch.setattr(varlen, "DOCUMENTS_AT_ONCE", at_once)
    dtype, tolerance = torch.bfloat16, 2**-6
    if not has_flash_attention(DEVICE, dtype):
        monkeypatch.setattr(torch_compat, "flash_forward", _forward)
        monkeypatch.setattr(torch_compat, "flash_backward", _backward)
        dtype, tolerance = torch.float32, 1e-5
    # The second sequence ends in documents of one token.
    lengths = [7, 1, 22], [18, 9, 1, 1, 1]
    on_host = np.stack([np.concatenate([np.arange(n) for n in row]) for row in lengths])
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(2, 30, n, 16, generator=generator).to(DEVICE, dtype) for n in (4, 4, 2, 2)]

    def run(mask, dtype):
        grad, *inputs = (each.to(dtype).requires_grad_() for each in drawn)
        result = attention(*inputs, mask, 0.3)
        return result, *torch.autograd.grad(result, inputs, grad)

    plain = make_mask(torch.tensor(on_host, device=DEVICE), window, torch.float32, True, plain=True)
    found = run(varlen.Documents.of(on_host == 0, window, DEVICE), dtype)
    for ours, expected in zip(found, run(plain, torch.float32), strict=True):
        assert relative_error(ours, expected) < tolerance


def test_padding_is_one_document_and_documents_of_one_token_stay_apart():
    arrays = {"position_ids": [[0, 1, 0, 0, 0, 0, 0]], "document_ids": [[0, 0, 1, 2, -1, -1, -1]]}
    batch = Batch({name: np.array(rows) for name, rows in arrays.items()}, Position())
    bounds = varlen.Documents.of(batch.document_starts, 0, DEVICE).on_host
    assert bounds.tolist() == [0, 2, 3, 4, 7, 7, 7, 7]
