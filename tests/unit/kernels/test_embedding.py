import torch
import torch.nn.functional as F

from maester.kernels.embedding import look_up
from tests.support.compare import relative_error


def test_a_common_tokens_gradient_is_rounded_once():
    torch.manual_seed(0)
    ids, grad = torch.randint(3, (4, 2048)), (torch.randn(4, 2048, 8) + 1).bfloat16()
    table = torch.randn(5, 8, dtype=torch.bfloat16, requires_grad=True)
    exact = table.detach().double().requires_grad_()
    found, _ = look_up(ids, table, table.dtype)
    assert torch.equal(found, F.embedding(ids, table))
    found.backward(grad)
    F.embedding(ids, exact).backward(grad.double())
    assert relative_error(table.grad, exact.grad) < 2**-8


def test_a_tied_tables_gradient_is_added_into_the_heads():
    ids, table = torch.tensor([[4, 1, 4]]), torch.randn(6, 8, requires_grad=True)
    of_head = torch.randn(6, 8)
    expected = of_head + torch.tensor([0, 1, 0, 0, 2, 0])[:, None]
    rows, lent = look_up(ids, table, torch.bfloat16)
    (found,) = torch.autograd.grad([rows, lent], table, [torch.ones_like(rows), of_head])
    assert torch.equal(found, expected)
    assert found.data_ptr() == of_head.data_ptr()
