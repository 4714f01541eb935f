"""What a rank sends in a step, with ring collectives, and about how long a step takes."""

from maester.parallel.activation_checkpointing import Checkpointing
from maester.planning.estimate import FLOAT32_BYTES, Estimate, Measure

# These are round figures for a present cluster. They only rank layouts against each other.
_IN_NODE_BYTES_PER_SECOND = 150e9
_TO_HOST_BYTES_PER_SECOND = 10e9
_MFU = 0.45
_UNKNOWN_CARD_TERAFLOPS = 100
_TOKENS_FOR_HALF_SPEED = 400
"""With this few tokens of a microbatch for each tensor rank, a card reaches half its speed."""
_RANKS_FOR_HALF_BANDWIDTH = 512
"""Rings get slower as they grow, and one that spans this many ranks has half the bandwidth."""
_SELECTIVELY_REPEATED = 0.4
"""Selective activation checkpointing repeats this share of a block's forward pass."""
_EXPOSED_SHARE = 0.1
"""FSDP2's collectives overlap with computing, but this share of their time is lost anyway."""
_OFFLOADED_BYTES_PER_PARAMETER = 12
"""In a microbatch, a float32 weight comes from the host twice, and its gradient goes back."""


def traffic(estimate: Estimate) -> dict[str, float]:
    """Returns the bytes that a rank sends in a step, by the name of the process group.

    In a pipeline, it takes the rank with the most blocks.
    """
    estimate = estimate.of_rank(estimate.stages.blocks.index(estimate.layers))
    step, dims, microbatches = estimate.step, estimate.dims, estimate.microbatches

    # A unit that stays gathered is sent once, and the others for each forward and backward pass.
    kept_share = min(1, estimate.gathered_units / (estimate.layers + 1))
    gathers = kept_share + (1 - kept_share) * 2 * microbatches
    weights = gathers * _sent_by_fsdp(estimate, "working")
    teacher = microbatches * estimate.teacher_bytes.weights * _sent_share(estimate.fsdp_ranks)

    reductions = microbatches if step.gradient_accumulation_sync_each_step else 1
    gradients = estimate.reduce_itemsize * reductions * _sent_by_fsdp(estimate, "trained")
    all_reduces = reductions if step.enable_cpu_offload else 1
    replicated_gradients = estimate.reduce_itemsize * all_reduces * estimate.own("trained")

    # Muon sends each matrix in 16 bits to the rank that orthogonalizes it, and back.
    muon_one_way = estimate.own("in_muon") / 2
    muon = 2 * muon_one_way * _sent_share(estimate.fsdp_ranks * dims.tp)

    # Within a block, activations travel in forward, in backward, and in a repeated forward.
    passes = 2 + _share_of_blocks(estimate, "full")
    token_passes = passes * microbatches * estimate.layers * estimate.tokens
    within_blocks = {
        group: token_passes * estimate.block.sent[group]
        for group in ("tensor", "context", "expert")
    }

    # Each stage sends hidden states forward, and their gradients back.
    handovers = 2 * len(estimate.segments) * microbatches if dims.pp > 1 else 0
    return {
        "shard": weights + teacher + gradients + muon,
        # An all-reduce sends its data twice.
        "replicate": 2 * _sent_share(dims.dp_replicate) * (replicated_gradients + muon_one_way),
        **within_blocks,
        "pipeline": handovers * estimate.stage_output_bytes,
    }


def step_seconds(estimate: Estimate) -> float:
    """Returns a rough time for a step, by which to compare layouts and settings."""
    dims, machine = estimate.dims, estimate.machine
    sent = traffic(estimate)
    seconds_by_group = {}
    for group, span in dims.spans.items():
        bandwidth = _IN_NODE_BYTES_PER_SECOND if span <= machine.node_size else machine.network
        seconds_by_group[group] = sent[group] / bandwidth * (1 + span / _RANKS_FOR_HALF_BANDWIDTH)
    overlapping = seconds_by_group.pop("shard") + seconds_by_group.pop("replicate")
    blocking = sum(seconds_by_group.values())

    offloading = 0.0
    if estimate.step.enable_cpu_offload:
        offloaded_bytes = _OFFLOADED_BYTES_PER_PARAMETER * estimate.own("stored") / FLOAT32_BYTES
        offloading = offloaded_bytes * estimate.microbatches / _TO_HOST_BYTES_PER_SECOND / dims.pp

    busy = max(_computing_seconds(estimate), overlapping) + _EXPOSED_SHARE * overlapping + blocking
    return (busy + offloading) / (1 - estimate.bubble)


def _computing_seconds(estimate: Estimate) -> float:
    dims = estimate.dims
    tokens_per_rank = estimate.tokens * estimate.microbatches / dims.tp / dims.pp
    repeated_forwards = _SELECTIVELY_REPEATED * _share_of_blocks(estimate, "op")
    repeated_forwards += _share_of_blocks(estimate, "full")
    # A forward pass is a third of a token's FLOPs.
    token_flops = estimate.flops_per_token * (1 + repeated_forwards / 3) + estimate.teacher_flops
    flops_per_second = (estimate.machine.card.teraflops or _UNKNOWN_CARD_TERAFLOPS) * 1e12 * _MFU
    slowdown = 1 + _TOKENS_FOR_HALF_SPEED * dims.tp / estimate.tokens
    return tokens_per_rank * token_flops / flops_per_second * slowdown


def _sent_share(ranks: float) -> float:
    """Returns the share of a tensor that a rank sends in an all-gather or a reduce-scatter."""
    return 1 - 1 / ranks


def _sent_by_fsdp(estimate: Estimate, measure: Measure) -> float:
    """Returns how much of that measure a rank sends to gather, or to reduce, all weights once."""
    experts = estimate.gathered(measure, "experts")
    others = estimate.gathered(measure) - experts
    expert_sharers = estimate.fsdp_ranks / estimate.dims.ep
    return others * _sent_share(estimate.fsdp_ranks) + experts * _sent_share(expert_sharers)


def _share_of_blocks(estimate: Estimate, mode: Checkpointing) -> float:
    return estimate.checkpointing.count(mode) / estimate.layers
