"""Which of torch's kernels scoring and generation reach on a card."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from maester.kernels.inference import KeyValueCache, NextTokens, PrefixTree
from tests.support.ranks import run_alone

AS_ON_AN_H100 = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
"""The stand-in has no cuDNN and so puts it last, which would hide that it is chosen."""


class _Kernels(TorchDispatchMode):
    """This notes each fused attention kernel, and the stride between the heads of its keys."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "scaled_dot_product" in str(operator):
            self.calls.append((str(operator), args[1].stride(1)))
        return operator(*args, **kwargs or {})


def _score_and_generate(heads, kv_heads, width, has_sinks):
    device, tokens = torch.device("cuda", 0), 65
    q, k = (torch.zeros(tokens, n, width, device=device).bfloat16() for n in (heads, kv_heads))
    sinks = q.new_zeros(heads) if has_sinks else None
    cache, nodes = KeyValueCache(1, tokens + 1), np.arange(tokens)
    tree = PrefixTree(np.full(tokens, tokens), nodes, device)
    tree.fill(cache, np.zeros_like(nodes), nodes)
    with sdpa_kernel(AS_ON_AN_H100, set_priority=True):
        x, mask = k.transpose(0, 1)[None], torch.ones(1, 1, tokens, tokens, device=device).bool()
        unguarded = SDPBackend(torch._fused_sdp_choice(x, x, x, mask)).name
        with _Kernels() as kernels:
            tree.attend("layer", q, k, k, 0, 1.0, sinks)
            NextTokens(cache, np.array([tokens]), device).attend("layer", q, k, k, 0, 1.0, sinks)
    return unguarded, kernels.calls


@pytest.mark.parametrize(
    "layer", [(32, 8, 128, False), (4, 1, 256, False), (64, 8, 64, True)], ids=str
)
def test_they_take_the_memory_efficient_kernel_with_unexpanded_keys(layer):
    unguarded, calls = run_alone(_score_and_generate, *layer)
    assert unguarded == "CUDNN_ATTENTION"
    assert len(calls) == 2
    assert all("efficient_attention" in name and stride for name, stride in calls), calls
