"""A step of Muon beside `torch.optim.Muon`, on the matrices of workload A under FSDP2."""

import argparse
from contextlib import nullcontext
from unittest import mock

import torch

from benchmarks.measuring import PRECISION, describe_machine, on_ranks, seconds_of, spread
from benchmarks.workloads import WORKLOADS
from maester.config.architecture import Architecture
from maester.config.settings import StepSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.models.spec import ModelSpec
from maester.optimizers import Muon
from maester.parallel.parallelize import build_model
from maester.parallel.shards import local


def alternate(world: World, architecture: Architecture, runs: int) -> list[list[float]]:
    """The seconds of ours and of theirs, in each round."""
    mesh = Mesh.build(ParallelDims(dp_shard=world.size), world.device)
    model = build_model(ModelSpec(architecture), mesh, StepSettings(compile=False))
    matrices = [each for each in model.layers.parameters() if each.ndim == 2]
    for matrix in matrices:
        matrix.grad = torch.zeros_like(matrix)
        local(matrix).detach().normal_()
        local(matrix.grad).normal_()
    ours, theirs = Muon(matrices), torch.optim.Muon(matrices, lr=0.02, weight_decay=0.01)

    def timed(optimizer: torch.optim.Optimizer) -> float:
        world.barrier()
        return world.all_reduce_max(seconds_of(optimizer.step))[0]

    # torch's always iterates in bfloat16, which would put it many times behind where that is
    # emulated. Both get the same precision.
    in_float32 = mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
    with in_float32 if PRECISION == "float32" else nullcontext():
        return [[timed(ours), timed(theirs)] for _ in range(runs + 1)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--workload", choices=WORKLOADS, default="A", help="whose model to take")
    options = parser.parse_args()
    print(f"{options.ranks} x {describe_machine()}")
    rounds = on_ranks(
        options.ranks, alternate, WORKLOADS[options.workload].architecture, options.runs
    )
    print(f"maester.optimizers.Muon: {spread((ours for ours, _ in rounds), '.3g')} s")
    print(f"torch.optim.Muon: {spread((theirs for _, theirs in rounds), '.3g')} s")
    print(f"Ratio: {spread((theirs / ours for ours, theirs in rounds), '.2f')}")


if __name__ == "__main__":
    main()
