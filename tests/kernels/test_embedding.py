import torch
import torch.nn.functional as F

from maester.kernels.embedding import look_up
from tests.support.compare import relative_error


def test_a_common_tokens_gradient_is_rounded_once():
    torch.manual_seed(0)
    ids, grad = torch.randint(3, (4, 2048)), (torch.randn(4, 2048, 8) + 1).bfloat16()
    table = torch.randn(5, 8, dtype=torch.bfloat16, requires_grad=True)
    exact = table.detach().double().requires_grad_()
    found = look_up(ids, table)
    assert torch.equal(found, F.embedding(ids, table))
    found.backward(grad)
    F.embedding(ids, exact).backward(grad.double())
    assert relative_error(table.grad, exact.grad) < 2**-8
