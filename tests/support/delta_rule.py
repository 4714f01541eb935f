"""The gated delta rule as its paper writes it, and inputs for it."""

import math
from unittest import mock

import torch
import torch.nn.functional as F

NAMES = "q", "k", "v", "log_decay", "beta"


def by_tokens(q, k, v, log_decay, beta):
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2) for x in (q, k))
    state, results = v.new_zeros(len(v), v.size(2), v.size(3), k.size(3)), []
    identity = torch.eye(k.size(3), dtype=v.dtype, device=v.device)
    for t in range(v.size(1)):
        key, value = k[:, t, :, None], v[:, t, :, :, None]
        alpha, rate = log_decay[:, t, :, None, None].exp(), beta[:, t, :, None, None]
        state = alpha * state @ (identity - rate * key.mT @ key) + rate * value @ key
        results.append((state @ q[:, t, :, :, None])[..., 0])
    return torch.stack(results, 1)


def random_inputs(length, starts=(), seed=0):
    """The four heads forget over about 1,000, 30 and 2 tokens, and at once. Two share each key."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (2, 16), (2, 16), (4, 24), (4,), (4,)
    q, k, v, step, beta = (torch.randn(2, length, *x, generator=generator) for x in shapes)
    log_decay = -torch.tensor([0.001, 0.03, 0.5, 60]) * F.softplus(step)
    log_decay[:, list(starts)] = -math.inf
    return [F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, log_decay, beta.sigmoid()]


def results_and_gradients(rule, inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    results = rule(*inputs)
    grad = torch.randn(results.shape, generator=torch.Generator().manual_seed(2)).to(results)
    gradients = torch.autograd.grad(results, inputs, grad)
    return dict(zip(NAMES, gradients, strict=True)) | {"results": results.detach()}


def untuned_triton():
    """Makes fla-core's kernels take their first tiles, where there is no GPU to time them on."""
    from triton.runtime.autotuner import Autotuner

    return mock.patch.multiple(
        Autotuner,
        _bench=lambda *_, **__: [0.0] * 3,
        check_disk_cache=lambda _, key, configs, tune: tune(),
    )
