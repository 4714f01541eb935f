"""The collectives' gradients, and why most of them are not left to torch."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from maester.distributed import collectives
from tests.support.ranks import run_ranks

RANKS = 2
# These give each rank's result from all ranks' inputs, in one process.
DEFINITIONS = {
    "all_gather": lambda inputs: [torch.cat(inputs)] * RANKS,
    "reduce_scatter": lambda inputs: sum(inputs).chunk(RANKS),
    "all_reduce": lambda inputs: [sum(inputs)] * RANKS,
    "all_to_all": lambda inputs: [
        torch.cat([each[:1] for each in inputs]),
        torch.cat([each[1:] for each in inputs]),
    ],
}


def _random(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _is_right(collective, name, rank, is_contiguous):
    inputs = [_random((4, 3), seed).requires_grad_() for seed in range(RANKS)]
    results = DEFINITIONS[name](inputs)
    grads = [_random(each.shape[::-1], RANKS + seed).T for seed, each in enumerate(results)]
    if is_contiguous:
        grads = [each.contiguous() for each in grads]
    expected = torch.autograd.grad(results, inputs, grads)[rank]
    result = collective(inputs[rank] * 1)
    (found,) = torch.autograd.grad(result, inputs[rank], grads[rank])
    return torch.allclose(result, results[rank]) and torch.allclose(found, expected)


def _wrong_ones_of_ours(world):
    group = dist.group.WORLD.group_name
    arriving = [[1, 1], [3, 3]][world.rank]
    ours = {
        "all_gather": lambda x: collectives.all_gather(x, 0, group),
        "reduce_scatter": lambda x: collectives.reduce_scatter(x, 0, group),
        "all_reduce": lambda x: collectives.all_reduce(x, group),
        "all_to_all": lambda x: collectives.all_to_all(x, arriving, [1, 3], group),
    }
    warnings.filterwarnings("error", ".*an autograd kernel was not registered")
    wrong = []
    for name, eager in ours.items():
        compiled = torch.compile(eager, backend="aot_eager", fullgraph=True)
        for collective, is_contiguous in [(eager, True), (eager, False), (compiled, False)]:
            if not _is_right(collective, name, world.rank, is_contiguous):
                wrong.append((name, collective is compiled, is_contiguous))
    return wrong


def test_each_has_the_gradient_of_its_definition(on_the_cpu):
    assert run_ranks(RANKS, _wrong_ones_of_ours) == [[]] * RANKS


def _faults_of_torchs(world):
    group = dist.group.WORLD.group_name
    theirs = {
        "all_gather": lambda x: functional.all_gather_tensor_autograd(x, 0, group).wait(),
        "reduce_scatter": lambda x: functional.reduce_scatter_tensor_autograd(
            x, "sum", 0, group
        ).wait(),
        "all_reduce": lambda x: functional.all_reduce(x, "sum", group).wait(),
    }
    warnings.simplefilter("ignore")
    faults = set()
    for name, collective in theirs.items():
        for is_contiguous in (True, False):
            try:
                if not _is_right(collective, name, world.rank, is_contiguous):
                    faults.add((name, "wrong values"))
            except RuntimeError as error:
                assert "is_contiguous" in str(error)
                faults.add((name, "needs a contiguous gradient"))
    return faults


def test_torchs_own_gradients_are_wrong_only_in_the_oldest_version(on_the_cpu):
    """Once that version is dropped, these collectives need no autograd functions of ours."""
    expected = set()
    if torch.__version__ < "2.11":
        expected = {
            ("all_gather", "needs a contiguous gradient"),
            ("reduce_scatter", "wrong values"),
            ("all_reduce", "wrong values"),
        }
    assert set().union(*run_ranks(RANKS, _faults_of_torchs)) == expected
