"""FlexAttention's kernels fit each card's shared memory, and spill little."""

import os

import pytest
import torch

from maester.kernels.attention import attention, make_mask
from tests.cuda.ahead_of_time import SHARED_BYTES, assert_all_fit, recording_kernels
from tests.support.marks import slow
from tests.support.ranks import run_alone


def _flex_kernels(width, dtype, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    positions = torch.arange(4096, device="cuda").repeat(2, 1)
    shapes = ((2, 4096, heads, width) for heads in (8, 2, 2))
    inputs = [torch.ones(x, dtype=dtype, device="cuda", requires_grad=True) for x in shapes]
    with recording_kernels() as kernels:
        attention(*inputs, make_mask(positions, 1024, dtype, documents=True), 1.0).sum().backward()
    return [kernel for kernel in kernels if kernel.is_flex]


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        slow(64, torch.bfloat16),
        (128, torch.bfloat16),
        (256, torch.bfloat16),
        slow(256, torch.float32),
    ],
    ids=str,
)
def test_forward_and_backward_fit_every_card(tmp_path, width, dtype):
    kernels = run_alone(_flex_kernels, width, dtype, tmp_path)
    assert len(kernels) == 2
    assert_all_fit(kernels, SHARED_BYTES)
