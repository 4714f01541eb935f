"""What a rank sends in a step, with ring collectives."""

from maester.planning.estimate import Estimate, Measure


def traffic(estimate: Estimate) -> dict[str, float]:
    """Returns the bytes that a rank sends in a step, by the name of the process group.

    In a pipeline, it takes the rank with the most blocks.
    """
    estimate = estimate.of_busiest_rank()
    step, dims, microbatches = estimate.step, estimate.dims, estimate.microbatches

    weights = gathers(estimate) * _sent_by_fsdp(estimate, "working")
    teacher = microbatches * estimate.teacher_bytes.weights * _sent_share(estimate.fsdp_ranks)

    reductions = microbatches if step.gradient_accumulation_sync_each_step else 1
    gradients = estimate.reduce_itemsize * reductions * _sent_by_fsdp(estimate, "trained")
    all_reduces = reductions if step.enable_cpu_offload else 1
    replicated_gradients = estimate.reduce_itemsize * all_reduces * estimate.own("trained")

    # Muon sends each matrix in 16 bits to the rank that orthogonalizes it, and back.
    muon_one_way = estimate.own("in_muon") / 2
    muon = 2 * muon_one_way * _sent_share(estimate.fsdp_ranks * dims.tp)

    # Within a block, activations travel in forward, in backward, in a repeated forward, and in a
    # reference's pass.
    passes = (3 if estimate.has_reference else 2) + estimate.share_of_blocks("full")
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


def gathers(estimate: Estimate) -> float:
    """Returns how often FSDP2 gathers the average weight in a step.

    A unit that stays gathered is sent once, and the others for each forward and backward pass.
    """
    kept_share = min(1, estimate.gathered_units / (estimate.layers + 1))
    passes = 3 if estimate.frozen is estimate.model else 2
    return kept_share + (1 - kept_share) * passes * estimate.microbatches


def experts_share(estimate: Estimate) -> float:
    """Returns how much of the shard ranks' traffic is for the experts, which fewer ranks share."""
    sharers = estimate.fsdp_ranks / estimate.dims.ep
    of_experts = estimate.gathered("working", "experts") * _sent_share(sharers)
    return of_experts / (_sent_by_fsdp(estimate, "working") or 1)


def _sent_share(ranks: float) -> float:
    """Returns the share of a tensor that a rank sends in an all-gather or a reduce-scatter."""
    return 1 - 1 / ranks


def _sent_by_fsdp(estimate: Estimate, measure: Measure) -> float:
    """Returns how much of that measure a rank sends to gather, or to reduce, all weights once."""
    experts = estimate.gathered(measure, "experts")
    others = estimate.gathered(measure) - experts
    expert_sharers = estimate.fsdp_ranks / estimate.dims.ep
    return others * _sent_share(estimate.fsdp_ranks) + experts * _sent_share(expert_sharers)
