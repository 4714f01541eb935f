"""What each operation of a step would cost if it ran alone."""

import math
from typing import NamedTuple

from tests.cuda.timeline.step import Attention, Collective, Exchange, Matmul


class Cost(NamedTuple):
    seconds: float
    resource: str
    """It is "card", "pcie", "nvlink" or "network". Operations on the same one share it."""
    nvlink_share: float = 0
    """A collective moves data at this share of NVLink's speed, and slows kernels accordingly."""


def cost_of(operation, constants):
    work = operation.work
    if isinstance(work, Collective):
        return _collective_cost(operation.call, work, constants)
    if isinstance(work, Exchange):
        return _exchange_cost(work, constants)
    if operation.call == "host_copy":
        return Cost(constants.kernel_floor + work.bytes / constants.pcie, "pcie")
    return Cost(constants.kernel_floor + operation.share * _kernel_seconds(work, constants), "card")


def _kernel_seconds(work, constants):
    if isinstance(work, Attention):
        return _attention_seconds(work, constants)
    moving = work.bytes / constants.hbm
    if isinstance(work, Matmul):
        flops = work.flops * (1 + constants.matmul_ramp / max(1, work.inner))
        return max(moving, flops / (getattr(constants, work.rate) * constants.clock))
    return moving


def _attention_seconds(work, constants):
    length = work.length if work.api == "sdpa" else min(work.length, constants.document)
    window = work.window or math.inf
    if work.api == "flex":
        length, window = length * constants.flex_context_ranks, constants.flex_window
    keys = min(length, window)
    if work.is_causal:  # The first queries of a sequence see fewer keys than that.
        keys -= keys**2 / (2 * max(1, length))
    matmuls = 5 if work.is_backward else 2
    flops = 2 * matmuls * work.queries * work.head_dim * (keys + constants.attention_ramp)
    rate = getattr(constants, getattr(constants, work.api))[work.is_backward] * constants.clock
    return flops / (rate * (constants.narrow_heads if work.head_dim < 128 else 1))


def _collective_cost(call, work, constants):
    """Prices a ring, which leaves a node through the network cards of all its members there."""
    nodes = work.ranks / work.ranks_in_node
    link, rate = "nvlink", constants.nvlink
    if nodes > 1:
        link, rate = "network", min(rate, work.ranks_in_node * constants.network)
    rounds = 2 if call == "all_reduce" else 1
    moved = rounds * work.bytes * (work.ranks - 1) / work.ranks
    hops = (work.ranks - nodes) * constants.nvlink_hop + (nodes - 1) * constants.network_hop
    seconds = constants.latency + rounds * hops + moved / rate
    return Cost(seconds, link, moved / seconds / constants.nvlink)


def _exchange_cost(work, constants):
    """Both links carry both directions at once, so the slowest of the four sets the time."""
    loads = [*work.sent.items(), *work.received.items()]
    link = "network" if any(name == "network" for name, _ in loads) else "nvlink"
    slowest = max((size / getattr(constants, name) for name, size in loads), default=0)
    seconds = constants.latency + getattr(constants, f"{link}_hop") + slowest
    moved = max((size for _, size in loads), default=0)
    return Cost(seconds, link, moved / seconds / constants.nvlink)


def host_seconds(step, constants):
    """Returns the host's time before each operation, with equal CPU time for every operator."""
    operators = sum(each.operators_before for each in step.operations)
    per_operator = constants.host * step.cpu_seconds / max(1, operators)
    return [
        per_operator * each.operators_before + (constants.launch if each.work else 0)
        for each in step.operations
    ]
