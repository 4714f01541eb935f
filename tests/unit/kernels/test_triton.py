"""Maester's own Triton kernels against float64. Without a GPU they run in Triton's interpreter.

The interpreter cannot compute in bfloat16, so most of these take float32 and float16.
"""

from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from maester.config import Config
from maester.config.settings import IGNORED, LossSettings
from maester.hardware.device import device_type
from maester.kernels import nf4
from maester.kernels.fused_matmul import joined_grouped_matmul
from maester.kernels.gate import gated_linear
from maester.kernels.grouped import grouped_matmul
from maester.kernels.grouped_float8 import Float8GroupedMatmul
from maester.kernels.loss import LinearCrossEntropy
from maester.kernels.rows import copy_to_rows, sum_of_rows
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import Linear
from maester.models.registry import resolve_architecture
from maester.models.transforms.kernels import can_fuse_gate
from tests.support.compare import assert_all_close, relative_error
from tests.support.interpreter import own_triton_kernels, skip_without_triton

pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore:overflow encountered in exp")]
DEVICE = torch.device(device_type())
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-10}
EACH_PRECISION = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def launched():
    skip_without_triton()
    with own_triton_kernels() as names:
        yield names


def drawn(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def with_gradients(function, inputs, dtype=None):
    leaves = [each.to(dtype or each.dtype, copy=True).requires_grad_() for each in inputs]
    result = function(*leaves)
    grad = torch.randn(result.shape, generator=torch.manual_seed(1)).half().to(result)
    return dict(enumerate([result, *torch.autograd.grad(result, leaves, grad)]))


def compare(ours, exact, inputs, tolerance):
    expected = with_gradients(exact, inputs, torch.float64)
    assert_all_close(with_gradients(ours, inputs), expected, tolerance)


def by_groups(x, stack, counts):
    return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts), stack, strict=True)])


@EACH_PRECISION
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs"),
    [([130, 0, 128, 1, 0], 70, 150), ([0, 0, 257], 8, 3), ([5], 133, 16)],
)
def test_the_grouped_matmul(launched, dtype, counts, inputs, outputs):
    on_device = torch.tensor(counts, device=DEVICE)
    compare(
        lambda x, stack: grouped_matmul(x, stack.mT, on_device),
        lambda x, stack: by_groups(x, stack, counts),
        drawn((sum(counts), inputs), (len(counts), outputs, inputs), dtype=dtype),
        TOLERANCES[dtype],
    )
    assert launched == {"_grouped_matmul", "_grouped_gradient"}


def test_a_rank_without_rows_gives_its_experts_zeros():
    counts = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    found = with_gradients(lambda x, w: grouped_matmul(x, w.mT, counts), drawn((0, 8), (3, 5, 8)))
    assert found[0].shape == (0, 5) and torch.equal(found[2], torch.zeros_like(found[2]))


def test_joined_stacks_give_what_each_gives():
    counts = [9, 0, 30]
    compare(
        lambda x, *stacks: joined_grouped_matmul(x, stacks, torch.tensor(counts, device=DEVICE)),
        lambda x, *stacks: torch.cat([by_groups(x, each, counts) for each in stacks], 1),
        drawn((39, 24), (3, 20, 24), (3, 20, 24)),
        1e-5,
    )


def test_float8_experts_multiply_what_was_rounded_by_rows(launched):
    def rounded(x):
        scales = torch.exp2(torch.log2(448 / x.abs().amax(-1, keepdim=True)).floor())
        return (x * scales).float().to(torch.float8_e4m3fn).double() / scales

    if torch.version.hip:
        pytest.skip("AMD's float8 has another range")
    counts, (x, stack) = [140, 0, 3], drawn((143, 48), (3, 32, 48))
    x *= torch.logspace(-3, 3, len(x), device=DEVICE)[:, None]
    on_device, matmul = torch.tensor(counts, device=DEVICE), Float8GroupedMatmul(False, False)
    found = with_gradients(lambda x, stack: matmul(x, stack.mT, on_device), [x, stack])
    exact = with_gradients(lambda *each: by_groups(*each, counts), [x, stack], torch.float64)
    grad = torch.randn(143, 32, generator=torch.manual_seed(1)).half().to(exact[0])
    expected = exact | {
        0: by_groups(rounded(x.double()), rounded(stack.double()), counts),
        1: by_groups(rounded(grad), rounded(stack.mT.double()), counts),
    }
    assert_all_close(found, expected, 1e-3)
    assert relative_error(found[0], exact[0]) > 0.01 and "_grouped_matmul" in launched


@EACH_PRECISION
@pytest.mark.parametrize(
    ("activation", "function"),
    [("silu", F.silu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_the_gates_gradient_in_the_matmuls_epilogue(launched, dtype, activation, function):
    both, weight = drawn((2, 70, 2 * 150), (72, 150), dtype=dtype)
    compare(
        lambda both, weight: gated_linear(both, weight, activation),
        lambda both, weight: (function(both[..., :150]) * both[..., 150:]) @ weight.T,
        [3 * both, weight],
        TOLERANCES[dtype],
    )
    assert launched == {"_gate_gradient"}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "rows"), [(37, 70, 60), (3, 2100, 9), (5, 4, 0), (0, 4, 0)]
)
def test_dispatch_and_combine(launched, plain, tokens, width, rows):
    shuffled = torch.randperm(3 * tokens, generator=torch.manual_seed(0)).view(tokens, 3)
    places = torch.where(shuffled < rows, shuffled, -1).to(DEVICE)
    owns = (places[..., None] == torch.arange(rows, device=DEVICE)).sum(1).float()
    x, y = drawn((tokens, width), (rows, width))
    assert torch.equal(copy_to_rows(x, places, rows, plain), owns.T @ x)
    torch.testing.assert_close(sum_of_rows(y, places, plain), owns @ y)
    assert launched == (set() if plain else {"_copy_to_rows", "_sum_of_rows"})


@pytest.mark.parametrize("shape", [(2, 96, 200), (1, 7, 9)])
def test_nf4_is_decoded_to_the_same_bits(launched, shape):
    (stack,) = drawn(shape)
    stored = nf4.quantize_stack(stack * torch.logspace(-1, 0, shape[1], device=DEVICE)[:, None])
    expected = nf4.dequantize_stack(stored, *shape[1:], torch.float32)
    assert not launched
    assert torch.equal(nf4.dequantize_stack(stored, *shape[1:], torch.float32, False), expected)
    alone = nf4.dequantize(stored[-1].flatten(), *shape[1:], torch.float16, False)
    assert torch.equal(alone, expected[-1].half()) and launched == {"_decode_nf4"}


@pytest.mark.parametrize(("z_weight", "softcap"), [(0, 0), (0.01, 0), (0.01, 30)])
@pytest.mark.parametrize("size", [1, 40], ids=["usual", "huge"])
def test_the_loss_in_one_pass(launched, z_weight, softcap, size):
    """Huge logits overflow any exponential that is not shifted, and shift a row several times."""
    hidden, weight = drawn((23, 12), (300, 12))
    labels = torch.tensor([0, 299, IGNORED, *range(5, 285, 14)], device=DEVICE)

    def exact(hidden, weight):
        logits = (hidden @ weight.T)[labels != IGNORED]
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        losses = F.cross_entropy(logits, labels[labels != IGNORED], reduction="none")
        return (losses + z_weight * logits.logsumexp(1).square()).sum() / 4

    settings = LossSettings(loss_chunk_tokens=16, z_loss_weight=z_weight)
    loss = LinearCrossEntropy(settings, is_compiled=True, softcap=softcap)
    factor = torch.tensor(0.25, device=DEVICE)
    with mock.patch.object(
        import_module("maester.kernels.triton_kernels.cross_entropy"), "_BLOCK", 64
    ):
        compare(lambda *x: loss(*x, labels, factor), exact, [size * hidden, weight], 2e-5)
    assert launched == {"_cross_entropy"}


def test_a_layer_with_a_bias_or_another_gate_is_not_fused():
    settings, sizes = (
        Config(),
        resolve_architecture(Config(model_name="llama3", flavor="debugmodel"), 64),
    )
    with torch.device("meta"):
        usual, biased, gated_otherwise = (FeedForward(sizes) for _ in range(3))
        biased.up_proj = Linear(sizes.dim, sizes.ffn_dim, "colwise", bias=True)
    gated_otherwise.use_gate(torch.mul)
    fused = [can_fuse_gate(each, settings, DEVICE) for each in (usual, biased, gated_otherwise)]
    assert fused == [True, False, False]
