import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from maester.optimizers import Muon, muon
from maester.optimizers import unsharded as exchange
from maester.parallel.shards import local, own_part
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import layout, loaded_trainer, ranks_of, whole
from tests.support.ranks import run_ranks

SHAPES = [(48, 48), (96, 32), (32, 96), (96, 32), (3, 40), (41, 7)]
OPTIONS = {"lr": 0.1, "momentum": 0.8, "ns_steps": 5}


def random(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def three_steps(optimizer, parameters):
    """The change of each parameter."""
    before = [p.detach().clone() for p in parameters]
    for step in range(3):
        for number, p in enumerate(parameters):
            p.grad = torch.zeros_like(p)
            local(p.grad).copy_(random(p.shape, 1000 * step + number + 1)[own_part(p)])
        optimizer.step()
    return dict(enumerate(p.detach() - old for p, old in zip(parameters, before, strict=True)))


def plain_changes(kind, shapes=SHAPES, **options):
    parameters = [nn.Parameter(random(shape, 0)) for shape in shapes]
    return three_steps(kind(parameters, **OPTIONS, **options), parameters)


def in_precision(dtype):
    return mock.patch.object(muon, "working_dtype", lambda device: dtype)


def test_update_matches_torch():
    with in_precision(torch.bfloat16):
        ours = plain_changes(Muon, wd=0.3)
    with in_precision(torch.float32):
        exact = plain_changes(Muon, wd=0.3)
    theirs = plain_changes(torch.optim.Muon, weight_decay=0.3)
    # torch's iterates in bfloat16, which alone puts it a few percent from the exact update.
    assert_all_close(ours, theirs, 0.046)
    assert_all_close(exact, theirs, 0.046)


@pytest.mark.parametrize("adjust", [None, "original", "match_rms_adamw"])
def test_update_matches_torch_exactly_where_neither_rounds(adjust):
    with (  # torch 2.13 rounds by the method, and 2.16 names the type.
        mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone),
        mock.patch.object(torch, "bfloat16", torch.float32),
    ):
        theirs = plain_changes(torch.optim.Muon, weight_decay=0.3, adjust_lr_fn=adjust)
    with in_precision(torch.float32):
        assert_all_close(plain_changes(Muon, wd=0.3, adjust_lr_fn=adjust), theirs, 1e-5)


def _sharded_changes(world, mesh_shape, placements):
    """Returns the changes with one bucket, and with many."""
    mesh = init_device_mesh(world.device.type, mesh_shape)
    changes = []
    for bucket in (2**28, 1500):
        parameters = [
            nn.Parameter(distribute_tensor(random(shape, 0), mesh, placements[n % len(placements)]))
            for n, shape in enumerate(SHAPES)
        ]
        with in_precision(torch.float32), mock.patch.object(exchange, "BUCKET_ELEMENTS", bucket):
            changes.append(whole(world, three_steps(Muon(parameters, **OPTIONS), parameters)))
    return changes


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        ((4,), [[Shard(0)]]),  # More ranks than the rows of (3, 40).
        ((3,), [[Shard(1)], [Replicate()], [Shard(0)]]),
        ((2, 2), [[Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Replicate()]]),
    ],
)
def test_sharded_update_is_the_whole_matrix_update(mesh_shape, placements):
    with in_precision(torch.float32):
        expected = plain_changes(Muon)
    for found in run_ranks(math.prod(mesh_shape), _sharded_changes, mesh_shape, placements)[0]:
        assert_all_close(found, expected, 1e-5)


def _model_changes(world, config):
    trainer = loaded_trainer(world, config)
    matrices = [p for p in trainer.parameters.values() if p.ndim == 2]
    with in_precision(torch.float32):
        return whole(world, three_steps(Muon(matrices, **OPTIONS, wd=0), matrices))


@pytest.mark.parametrize("degrees", [layout(shard=4, tensor=2), layout(2, 2, tensor=2)], ids=str)
def test_update_of_a_model_split_both_ways_with_empty_shards(tiny, degrees):
    # Two tensor ranks get 9 and 8 rows of 17, and four shard ranks get 3, 3, 3 and 0 of the 9.
    config = tiny("gemma3", model={"ffn_dim": 17}, **degrees)
    found = run_ranks(8, _model_changes, config)[0]
    with in_precision(torch.float32):
        expected = plain_changes(Muon, [change.shape for change in found.values()], wd=0)
    assert_all_close(found, expected, 1e-4)


def _cost_of_a_step(world, config, bucket=2**28):
    """The collectives, the largest buffer of one, and the matrices orthogonalized here."""
    trainer = loaded_trainer(world, config)
    optimizer = trainer.optimizers.optimizers[0]
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.ones_like(p)
    with (
        mock.patch.object(exchange, "BUCKET_ELEMENTS", bucket),
        mock.patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as work,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as traffic,
        CommDebugMode() as collectives,
    ):
        optimizer.step()
    buffers = [tensor.numel() for call in traffic.call_args_list for tensor in call.args[:2]]
    shapes = [sorted(matrix.shape) for call in work.call_args_list for matrix in call.args[0]]
    return collectives.get_total_counts(), max(buffers, default=0), shapes


def costs(config, *args):
    return list(zip(*run_ranks(ranks_of(config), _cost_of_a_step, config, *args), strict=True))


def _collectives_of_steps(world, configs):
    return [_cost_of_a_step(world, config)[0] for config in configs]


@pytest.mark.parametrize(
    ("degrees", "most"), [(layout(shard=4), 2), (layout(2, 2, tensor=2), 6)], ids=str
)
def test_collectives_do_not_grow_with_the_layers(tiny, degrees, most):
    configs = [tiny("gemma3", model={"n_layers": layers}, **degrees) for layers in (4, 16)]
    by_rank = run_ranks(ranks_of(configs[0]), _collectives_of_steps, configs)
    few, many = map(max, zip(*by_rank, strict=True))
    assert 0 < few == many <= most


def test_buffers_stay_within_the_bound(tiny):
    config = tiny(model={"n_layers": 16}, **layout(shard=2))
    assert max(costs(config)[1]) > 50_000
    assert max(costs(config, 10_000)[1]) <= 10_000


def test_each_matrix_is_orthogonalized_once_and_the_work_is_shared(tiny):
    def arithmetic(shapes):
        return sum(short * short * (2 * long + short) for short, long in shapes)

    (everything,) = costs(tiny(model={"n_layers": 8}))[2]
    for degrees in (layout(shard=2), layout(2, 2), layout(2, 2, tensor=2)):
        shares = costs(tiny(model={"n_layers": 8}, **degrees))[2]
        assert sorted(shape for share in shares for shape in share) == sorted(everything)
        assert max(map(arithmetic, shares)) < 1.1 * arithmetic(everything) / len(shares)


def test_an_overflow_changes_nothing_and_a_scale_is_divided_out():
    parameters = [nn.Parameter(random(shape, 0)) for shape in SHAPES]
    optimizer = Muon(parameters, **OPTIONS)
    three_steps(optimizer, parameters)

    def state():
        buffers = [optimizer.state[p]["momentum_buffer"] for p in parameters]
        return dict(enumerate(each.detach().clone() for each in [*parameters, *buffers]))

    before, scaler = state(), torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    scaler.scale(sum(p.sum() for p in parameters) * torch.inf).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_all_equal(state(), before)

    optimizer.zero_grad()
    scaler.scale(sum(p.sum() for p in parameters)).backward()
    scaler.step(optimizer)
    assert relative_error(state()[len(SHAPES)], 0.8 * before[len(SHAPES)] + 0.2) < 1e-6


def test_only_matrices():
    with pytest.raises(ValueError, match="only matrices"):
        Muon([nn.Parameter(torch.zeros(3))])
