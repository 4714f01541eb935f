"""Whether a healthy job keeps its nodes on a noisy machine, and what watching them costs."""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from maester.config import Config
from maester.config.settings import GuardSettings
from maester.data.dataset import Batch, Position
from maester.distributed.activity import doing
from maester.distributed.dims import ParallelDims
from maester.distributed.tree import FAN_OUT, Tree
from maester.distributed.world import World
from maester.job.folder import JobFolder
from maester.training.guards.replicas import odd_replicas, replica_set
from maester.training.guards.slow_nodes import Load, SlowNodes
from maester.training.guards.stopping import StopRequests
from maester.training.guards.stragglers import Stragglers
from tests.support.jobs import layout, metrics_of
from tests.support.nodes import train_as_a_node
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config, write_toy

CPU = torch.device("cpu")
LARGE = ParallelDims(dp_replicate=8, dp_shard=64, tp=8)
LATENCY_SECONDS, BYTES_PER_SECOND = 2e-4, 2e8
"""These are assumed for a message between hosts, with its signature."""


def _train_and_keep_loads(world: World, config: Config) -> list[tuple[Any, ...]]:
    with mock.patch.object(SlowNodes, "add", autospec=True, side_effect=SlowNodes.add) as add:
        assert train_as_a_node(world, config) == 0
    return [call.args[1:] for call in add.call_args_list]


def healthy(steps: int) -> None:
    """Each rank counts as a node. With one sequence each and two experts, their work is uneven."""
    with tempfile.TemporaryDirectory() as name:
        config = tiny_config(
            write_toy(Path(name)),
            Path(name, "jobs"),
            "qwen3_moe",
            model={
                "n_layers": 1,
                "n_active_experts": 1,
                "router_aux_loss_coef": 0.0,
                "tie_embeddings": True,
            },
            optimizer_groups=[
                {"opt_cfg": {"lr": 3e-4, "fused": True}, "opt_class": "torch.optim.AdamW"}
            ],
            document_masking=True,
            global_batch_size=2,
            train_num_steps=steps,
            log_freq=10,
            gc_freq=100,
            fsdp_reshard_after_forward="never",
            model_weights_only=False,
            **layout(shard=2, expert=2),
        )
        with mock.patch("tests.support.ranks._TIMEOUT_SECONDS", None):
            lines, _ = run_ranks(2, _train_and_keep_loads, config)
        metrics, log = metrics_of(config), JobFolder.of(config).log(0).read_text()
    ratios = [line["slowest_rank_ratio"] for line in metrics]
    above = sum(ratio > config.slow_node_ratio for ratio in ratios)
    print(f"{metrics[-1]['step']:,} steps took {sum(seconds for _, seconds in lines):.0f} s.")
    print(f"slowest_rank_ratio was above slow_node_ratio in {above} of {len(ratios)} lines,")
    print(f"  with a median of {statistics.median(ratios):.2f} and at most {max(ratios):.2f}.")
    for work in ("attended_keys", "expert_rows"):
        own = np.array([loads[:, Load._fields.index(work)] for loads, _ in lines])
        print(f"The ranks' {work} differed by up to {(own.max(1) / own.min(1)).max():.2f} times.")
    for words in ("A node is slow", "computes wrong numbers", "in a replay too"):
        print(f"The log says {words!r} {log.count(words)} time(s).")
    for seconds in (config.slow_node_seconds, 60, 0):
        judge = SlowNodes(ParallelDims(dp_shard=2), ["a", "b"], config.slow_node_ratio, seconds)
        verdicts = sum(len(judge.add(*line)) for line in lines)
        print(f"With slow_node_seconds = {seconds:g}, these lines give {verdicts} verdict(s).")


class _Wire:
    """Stands for the link between a rank and its parent, and keeps the message on its way up."""

    message = b""

    def send(self, message: bytes, channel: int) -> None:
        self.message = message

    def receive(self, channel: int) -> bytes:
        return self.message


def seconds_to_rank0(prepare: Callable[[World], Callable[[], object]], size: int) -> float:
    """Runs each rank's part of a gather in turn, and returns the length of the longest path.

    That has each rank's CPU time, and the assumed time of each message.
    """
    nodes = [f"node{rank // 8}" for rank in range(size)]
    wires: list[Any] = [_Wire() for _ in range(size)]
    ends = Counter[int]()
    for rank in reversed(range(size)):
        children = range(rank * FAN_OUT + 1, min(size, (rank + 1) * FAN_OUT + 1))
        links = {child: wires[child] for child in children}
        if rank:
            links[(rank - 1) // FAN_OUT] = wires[rank]
        work = prepare(World(rank, size, CPU, Tree(rank, links), nodes=nodes))
        began = time.process_time()
        work()
        own = time.process_time() - began
        traffic = sum(LATENCY_SECONDS + len(wires[x].message) / BYTES_PER_SECOND for x in children)
        ends[rank] = max((ends[child] for child in children), default=0) + traffic + own
    return ends[0]


def _a_line(world: World) -> Callable[[], object]:
    """The line ends a window, so that rank 0 also judges."""
    spec: Any = SimpleNamespace(dims=LARGE, guards=GuardSettings(slow_node_seconds=0))
    stragglers = Stragglers(spec, world, StopRequests(), print)
    stragglers._is_first_line = False
    if judge := stragglers._slow_nodes:
        for _ in range(4):
            judge.add(np.ones((world.size, len(Load._fields))), 1)
    tokens = np.arange(8)[None]
    batch = Batch({"position_ids": tokens, "labels": tokens}, Position())
    with stragglers.timing(batch, 0, is_logged=True), doing("passes"):
        pass
    return lambda: stragglers.measure(1)


def _replicas(world: World) -> Callable[[], object]:
    return lambda: odd_replicas(world.gather_on_rank0((replica_set(world.rank, LARGE, CPU), 2**63)))


def many_ranks() -> None:
    print(f"With {LARGE.world:,} simulated ranks, as {LARGE}, in medians of 3:")
    for name, prepare in [("The times of a logged step", _a_line), ("The checksums", _replicas)]:
        seconds = statistics.median(seconds_to_rank0(prepare, LARGE.world) for _ in range(3))
        print(f"  {name} reach rank 0 and are judged in {1000 * seconds:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["healthy", "ranks"])
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    if options.only != "ranks":
        healthy(options.steps)
    if options.only != "healthy":
        many_ranks()


if __name__ == "__main__":
    main()
