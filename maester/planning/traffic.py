"""What a rank sends in a step, with ring collectives, and about how long a step takes."""

from maester.parallel.activation_checkpointing import Checkpointing
from maester.planning.estimate import Estimate

# Round figures for a present cluster. They only rank layouts against each other.
_IN_NODE, _TO_HOST = 150e9, 10e9
_MFU, _TOKENS_FOR_HALF_SPEED = 0.45, 400


def traffic(estimate: Estimate) -> dict[str, float]:
    """Bytes, by what they are for. In a pipeline, of the rank with the most blocks."""
    estimate = estimate.of_rank(estimate.stages.blocks.index(estimate.layers))
    step, dims = estimate.step, estimate.dims

    def others(ranks: float) -> float:
        return 1 - 1 / ranks

    def sharded(kind: str) -> float:
        stacks = estimate.gathered(kind, "stack")
        rest = (estimate.gathered(kind) - stacks) * others(estimate.sharers)
        return rest + stacks * others(estimate.sharers / dims.ep)

    reductions = estimate.microbatches if step.gradient_accumulation_sync_each_step else 1
    kept = min(1, estimate.gathered_units / (estimate.layers + 1))
    gathers = kept + (1 - kept) * 2 * estimate.microbatches
    sums = estimate.reduce_itemsize * reductions
    all_sums = sums if step.enable_cpu_offload else estimate.reduce_itemsize
    copies = 2 * others(dims.dp_replicate)
    muon = estimate.own("in_muon") / 2  # In 16 bits, to a matrix's owner and back.
    passes = 2 + _share(estimate, "full")
    tokens = passes * estimate.microbatches * estimate.layers * estimate.tokens
    of_layers = {name: tokens * estimate.block.sent[name] for name in dims.spans}
    stream = estimate.tokens * estimate.model.architecture.dim / dims.tp * estimate.itemsize
    handed_on = 2 * len(estimate.segments) * (dims.pp > 1) * estimate.microbatches * stream
    return {
        "shard": gathers * sharded("working")
        + estimate.microbatches * estimate.teacher_bytes[0] * others(estimate.sharers)
        + sums * sharded("trained")
        + 2 * muon * others(estimate.sharers * dims.tp),
        "replicate": copies * (all_sums * estimate.own("trained") + muon),
        **{name: sent for name, sent in of_layers.items() if name not in ("shard", "replicate")},
        "pipeline": handed_on,
    }


def step_seconds(estimate: Estimate) -> float:
    """FSDP2's collectives mostly overlap with computing, and the others do not."""
    step, dims, sent = estimate.step, estimate.dims, traffic(estimate)
    tokens = estimate.tokens * estimate.microbatches / dims.tp / dims.pp
    repeated = 0.4 * _share(estimate, "op") + _share(estimate, "full")
    work = estimate.flops_per_token * (1 + repeated / 3)
    work += estimate.teacher_flops
    rate = (estimate.machine.card.teraflops or 100) * 1e12 * _MFU
    computing = tokens * work / rate * (1 + _TOKENS_FOR_HALF_SPEED * dims.tp / estimate.tokens)
    node, network = estimate.machine.node_size, estimate.machine.network
    # Rings get slower as they grow.
    seconds = {
        name: sent[name] / (_IN_NODE if span <= node else network) * (1 + span / 512)
        for name, span in dims.spans.items()
    }
    overlapping = seconds.pop("shard") + seconds.pop("replicate")
    offloading = (
        step.enable_cpu_offload * 12 * estimate.own("stored") / 4 * estimate.microbatches / _TO_HOST
    )
    busy = max(computing, overlapping) + 0.1 * overlapping + sum(seconds.values())
    return (busy + offloading / dims.pp) / (1 - estimate.bubble)


def _share(estimate: Estimate, mode: Checkpointing) -> float:
    """Of the blocks."""
    return estimate.checkpointing.count(mode) / estimate.layers
