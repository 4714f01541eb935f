"""A short test of every rank's device, network and disk, which names the nodes that fall out."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

from maester.cluster.preflight import rates
from maester.cluster.site import load_site
from maester.config import Config
from maester.distributed.world import World
from maester.errors import first_line, printable
from maester.hardware.compilers import missing_compiler
from maester.hardware.device import device_name, has_host_memory_only
from maester.job.evidence import Evidence, record
from maester.job.folder import JobFolder
from maester.launcher import SUBMITTED, node_name

_SLOW = {"matmul": 0.7, "link": 0.5, "write": 0.1}
"""A rank is slow below this share of the median. A shared disk varies widely."""
_LEAST_SHARE_OF_THE_NETWORK = 0.25
_USUAL_GBIT = 100
"""A GPU is expected to get this rate between nodes, where the site does not say."""


@dataclass
class Report:
    """Holds what one rank has measured."""

    node: str
    device: str = "?"
    rates: dict[str, float] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    missing_compiler: str | None = None


def check_nodes(
    config: Config, world: World, folder: Path, say: Callable[[str], None]
) -> list[str]:
    """Prints each rank's rates, and returns errors and warnings. All ranks get the same."""
    stated_gbit = world.from_rank0(lambda: _stated_gbit(config))
    own = Report(node_name())
    if config.compile or not has_host_memory_only(world.device):  # FlexAttention always compiles.
        own.missing_compiler = missing_compiler(world.device)

    def measure(name: str, rate: Callable[[], float]) -> None:
        try:
            own.device = device_name(world.device)
            own.rates[name] = rate()
        except (OSError, RuntimeError) as error:
            own.faults.append(f"its {name} failed: {_gist(error)}")

    measure("matmul", lambda: rates.matmul_rate(world.device))
    measure("write", lambda: rates.write_rate(folder))
    reports = world.gather(own)
    if world.size > 1 and not any(each.faults for each in reports):  # Else they might hang.
        say("Every rank's device and disk work. Testing the network.")
        measure("all-reduce", lambda: rates.all_reduce_rate(world))
        measure("all-to-all", lambda: rates.all_to_all_rate(world))
        measure("link", lambda: rates.link_rate(world, [each.node for each in reports]))
        reports = world.gather(own)
    for rank, each in enumerate(reports):
        figures = [f"{name} {_figure(name, rate)}" for name, rate in each.rates.items()]
        say("  ".join([f"rank {rank}", each.node, each.device, *figures]))
    if own.faults and SUBMITTED in os.environ:
        found = Evidence(kind="preflight", node=own.node, rank=world.rank, detail=own.faults[0])
        record(JobFolder.of(config), found, witness=world.rank)
    has_gpus = not has_host_memory_only(world.device)
    return [*_about_nodes(reports), *_about_the_network(reports, stated_gbit, has_gpus)]


def _gist(error: Exception) -> str:
    """Shortens an error. NCCL's begin with a place in torch's source, and end with their cause."""
    lines = str(error).strip().splitlines()
    if isinstance(error, dist.DistBackendError) and lines[1:]:
        return f"{first_line(error)} {printable(lines[-1])}"
    return first_line(error)


def _stated_gbit(config: Config) -> float | None:
    """Returns the network's rate according to the config or the site.

    A submitted job has the site's figure in its config, and may not see the site's file.
    """
    if config.network_gbit or SUBMITTED in os.environ:
        return config.network_gbit
    return load_site(config.site).network_gbit


def _figure(name: str, rate: float) -> str:
    return f"{rate:.3g} {'TFLOP/s' if name == 'matmul' else 'GB/s'}"


def _median(reports: list[Report], name: str) -> float:
    return statistics.median_high(each.rates.get(name, 0) for each in reports)


def _about_nodes(reports: list[Report]) -> list[str]:
    """Returns errors for broken nodes, and warnings for slow ones and those without a compiler."""
    if len({each.node for each in reports}) > 1 and all(each.faults for each in reports):
        return [
            f"Error: all ranks fail, so no single node is to blame. Rank 0: {reports[0].faults[0]}"
        ]
    medians = {name: _median(reports, name) for name in _SLOW}
    notes = []
    for rank, each in enumerate(reports):
        notes += [f"Error: {each.node} is broken at rank {rank}: {fault}" for fault in each.faults]
        notes += [
            f"Warning: {each.node} is slow at rank {rank}: its {name} has {_figure(name, rate)}, "
            f"and the median is {medians[name]:.3g}."
            for name, rate in each.rates.items()
            if name in _SLOW and rate < _SLOW[name] * medians[name]
        ]
    lacking = {each.node: each.missing_compiler for each in reports if each.missing_compiler}
    notes += [f"Warning: {node} cannot compile kernels: {why}." for node, why in lacking.items()]
    return notes


def _about_the_network(reports: list[Report], stated: float | None, has_gpus: bool) -> list[str]:
    """Returns a note if the links between all nodes are far slower than they should be.

    When NCCL falls back to TCP, it does so on all nodes, and none of them stands out.
    """
    found = 8 * _median(reports, "link")
    expected = stated or (_USUAL_GBIT if has_gpus else 0)
    is_one_node = len({each.node for each in reports}) == 1
    if is_one_node or not 0 < found < _LEAST_SHARE_OF_THE_NETWORK * expected:
        return []
    source = "network_gbit says" if stated else "a cluster's fast network usually gives"
    return [
        f"{'Error' if stated else 'Warning'}: a rank gets {found:.3g} Gbit/s between nodes, and "
        f"{source} {expected:g}. The job is probably on TCP: with NCCL_DEBUG=INFO, NCCL says which "
        "network it has found. If the network is no faster, set network_gbit to what it gives."
    ]
