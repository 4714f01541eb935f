"""Each kernel as training calls it, in bfloat16 and at a real head's width, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from maester.config.settings import IGNORED, LossSettings
from maester.hardware.device import device_type, to_device
from maester.kernels.attention import attention, make_mask
from maester.kernels.embedding import look_up
from maester.kernels.grouped import grouped_matmul
from maester.kernels.loss import LinearCrossEntropy
from maester.kernels.nf4 import dequantize, nf4_matmul, quantize
from maester.kernels.orthogonalize import orthogonalize
from maester.optimizers import Muon
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import first_step

pytestmark = pytest.mark.kernel
DEVICE = torch.device(device_type())
ON_GPU = DEVICE.type != "cpu"
ROUNDING = 2**-8


def compiled(function):
    """A CPU's compiled kernels have tests of their own."""
    return torch.compile(function, fullgraph=True, dynamic=False) if ON_GPU else function


def compare(ours, exact, shapes, roundings):
    """The result and every gradient."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=DEVICE).bfloat16() for shape in shapes]
    grad, results = None, []
    for function, dtype in ((ours, torch.bfloat16), (exact, torch.float64)):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(*leaves)
        grad = torch.randn_like(output).bfloat16() if grad is None else grad
        gradients = torch.autograd.grad(output, leaves, grad.to(output.dtype))
        results.append(dict(enumerate([output, *gradients])))
    assert_all_close(*results, roundings * ROUNDING)


@pytest.mark.parametrize(
    ("width", "window", "document"), [(64, 0, 0), (256, 0, 0), (256, 130, 0), (128, 0, 170)]
)
def test_attention(width, window, document):
    places = torch.arange(400, device=DEVICE)
    positions, distance = places % (document or 400), places[:, None] - places
    visible = (distance >= 0) & (distance <= positions[:, None]) & (distance < (window or 400))
    mask = make_mask(positions.expand(2, -1), window, torch.bfloat16, bool(document))

    def exact(q, k, v):
        k, v = k.repeat_interleave(2, dim=2), v.repeat_interleave(2, dim=2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * width**-0.5
        return torch.einsum("bhqk,bkhd->bqhd", scores.where(visible, -math.inf).softmax(-1), v)

    shapes = [(2, 400, heads, width) for heads in (4, 2, 2)]
    compare(compiled(lambda *x: attention(*x, mask, width**-0.5)), exact, shapes, 4)


def test_lookup_and_tied_loss():
    ids, labels = torch.randint(50, (2, 256), generator=torch.manual_seed(0)).to(DEVICE)
    labels[::5] = IGNORED
    loss = LinearCrossEntropy(LossSettings(loss_chunk_tokens=64), compiled)

    def ours(table):
        rows, head = look_up(ids, table / 8, torch.bfloat16)
        return loss(rows, head, labels, torch.ones((), device=DEVICE))

    def exact(table):
        return F.cross_entropy(table[ids] @ table.T / 64, labels, reduction="sum")

    compare(ours, exact, [(1008, 64)], 2)


def test_experts():
    counts = [40, 0, 7, 81]

    def exact(x, matrices):
        return torch.cat([a @ b.T for a, b in zip(x.split(counts), matrices, strict=True)])

    on_device = torch.tensor(counts, device=DEVICE)
    ours = compiled(lambda x, matrices: grouped_matmul(x, matrices.mT, on_device))
    compare(ours, exact, [(128, 64), (4, 96, 64)], 1)


def test_nf4():
    pytest.importorskip("torchao")
    stored = quantize(torch.randn(128, 256, generator=torch.manual_seed(0)))
    matrix, stored = dequantize(stored, 128, 256, torch.float64).to(DEVICE), stored.to(DEVICE)
    ours = compiled(lambda x: nf4_matmul(x, stored, 128, True, False))
    compare(ours, lambda x: x @ matrix.T, [(32, 256)], 2)


@pytest.mark.parametrize("shape", [(96, 128), (512, 96)])
@pytest.mark.parametrize("decay", [0, 1], ids=["flat", "steep"])
def test_orthogonalizing_rounds_little_or_about_as_torchs(shape, decay):
    """The exact result applies the polynomial to the singular values."""
    from torch.optim._muon import _zeropower_via_newtonschulz as theirs

    noise = torch.randn(shape, generator=torch.manual_seed(0), dtype=torch.float64)
    u, values, v = torch.linalg.svd(noise, full_matrices=False)
    matrix = (u * (values / torch.arange(1, 97) ** decay) @ v).bfloat16()
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values, (a, b, c) = values / values.norm(), (3.4445, -4.7750, 2.0315)
    for _ in range(5):
        values = a * values + b * values**3 + c * values**5
    exact, matrix = u * values @ v, matrix.to(DEVICE)
    allowed = max(0.025, 1.25 * relative_error(theirs(matrix.clone(), (a, b, c), 5, 1e-7), exact))
    assert relative_error(orthogonalize(matrix[None], 5)[0], exact) < allowed


def test_inputs_arrive_whole_beside_queued_work():
    busy, copies = torch.ones(2048 if ON_GPU else 8, 2048, device=DEVICE), []
    for number in range(20):
        busy.T @ busy
        copies.append(to_device(torch.full((100_000,), number), DEVICE).sum())
    assert torch.stack(copies).tolist() == [100_000 * number for number in range(20)]


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_a_step_in_bfloat16_has_the_gradients_of_a_cpu_in_float32(tiny, family, monkeypatch):
    sizes = {"model": {"dim": 64, "head_dim": 16, "ffn_dim": 96}, "train_batch_size": 4}
    found = first_step(tiny(family, **sizes, mixed_precision_param="bfloat16", compile=ON_GPU))
    for kind in ("CUDA", "HIP"):
        monkeypatch.setenv(f"{kind}_VISIBLE_DEVICES", "")
    exact = first_step(tiny(family, **sizes))["gradients"]
    assert_all_close(found["gradients"], exact, 0.05)
    assert max(relative_error(found["gradients"][name], exact[name]) for name in exact) > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("skip", [0.0, 1.0])
def test_muons_fused_updates_are_those_of_torch_unless_skipped(dtype, skip):
    start, gradient = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    # Transposed, so that it is not contiguous, and small, so that 16 bits show the update.
    ours, theirs = (torch.nn.Parameter((start.T * 0.01).to(x)) for x in (dtype, torch.float32))
    before, version = ours.detach().clone(), ours._version
    ours.grad, theirs.grad = gradient.T.to(dtype) / (1 - skip), gradient.T
    vars(optimizer := Muon([ours]))["found_inf"] = torch.tensor(skip, device=DEVICE)
    optimizer.step()
    torch.optim.Muon([theirs], lr=0.02, weight_decay=0.01).step()
    if skip:
        assert torch.equal(ours, before) and not optimizer.state[ours]["momentum_buffer"].any()
    else:
        assert relative_error(ours - before, theirs - start.T * 0.01) < 0.046
        assert ours._version > version
