"""How long a step takes, from the card, the precision, the layout and the network.

Matmuls and attention cost their FLOPs, the other kernels their bytes, and collectives their bytes
over the slowest link that they take. The shares below follow the modelled steps of `make
bench-cuda`, and docs/planning.md says to which published runs they were then fitted.
"""

from maester.hardware.speeds import speeds_of
from maester.planning.estimate import FLOAT32_BYTES, Estimate
from maester.planning.traffic import experts_share, gathers, traffic

_UNKNOWN_CARD_TERAFLOPS = 100
# These four are speeds, as multiples of that of a large matmul in 16 bits.
_FLOAT8_SPEED = 1.67
_GROUPED_SPEED = 0.8
_ATTENTION_SPEED = 0.65
_RECURRENCE_SPEED = 0.04
"""This is that of fla-core's delta rule. The plain form is slower still."""
_TOKENS_FOR_HALF_SPEED = 400
"""With this few tokens of a microbatch for each tensor rank, a card reaches half its speed."""
_SELECTIVELY_REPEATED = 0.4
"""Selective activation checkpointing repeats this share of a block's forward pass."""

_REACHED_BANDWIDTH = 0.8
"""Kernels and collectives reach this share of a memory's or a link's speed."""
_PASSES_OVER_ACTIVATIONS = 4
"""Between the matmuls, compiled kernels move this many times the bytes that a block saves."""
_PASSES_FOR_FLOAT8 = 2
_PASSES_FOR_LORA = 3
_UNCOMPILED_FACTOR = 3
_UPDATE_BYTES = 60
"""Clipping and the optimizers move about this many bytes for each element that a rank updates."""

_HOST_SECONDS = 2e-3
"""The host takes about this long to launch a block's forward and backward pass."""
_HOST_SECONDS_WITH_EXPERTS = 5e-3

_TO_HOST_BYTES_PER_SECOND = 10e9
_OFFLOADED_BYTES_PER_PARAMETER = 12
"""In a microbatch, a float32 weight comes from the host twice, and its gradient goes back."""
_RANKS_FOR_HALF_BANDWIDTH = 512
"""Rings get slower as they grow, and one that spans this many ranks has half the bandwidth."""
_EXPOSED_SHARE = 0.25
"""FSDP2's collectives overlap with computing, but this share of their time is lost anyway."""
_EXPOSED_SHARE_OF_EXPERTS = 0.6
"""Of tokens that travel in two chunks, the first dispatch and the last combine overlap nothing."""


def step_seconds(estimate: Estimate) -> float:
    """Estimates the time of a step. For a card whose peak is unknown, it only ranks settings."""
    step, dims = estimate.step, estimate.dims
    slowdown = 1 + _TOKENS_FOR_HALF_SPEED * dims.tp / estimate.tokens
    memory_speed = speeds_of(estimate.machine.card).memory * 1e9 * _REACHED_BANDWIDTH
    moving = _moved_bytes(estimate.of_busiest_rank()) / memory_speed
    computing = max(_arithmetic_seconds(estimate) * slowdown + moving, _launching_seconds(estimate))

    sending = _sending_seconds(estimate)
    overlapping = sending.pop("shard") + sending.pop("replicate")
    if step.expert_parallel_chunks != 1:
        sending["expert"] *= _EXPOSED_SHARE_OF_EXPERTS
    busy = max(computing + _EXPOSED_SHARE * overlapping, overlapping + _EXPOSED_SHARE * computing)
    busy += sum(sending.values())

    if step.enable_cpu_offload:
        offloaded_bytes = _OFFLOADED_BYTES_PER_PARAMETER * estimate.own("stored") / FLOAT32_BYTES
        busy += offloaded_bytes * estimate.microbatches / _TO_HOST_BYTES_PER_SECOND / dims.pp
    return busy / (1 - estimate.bubble)


def _with_recomputing(estimate: Estimate) -> float:
    """Returns by what factor checkpointing raises the blocks' work, of which forward is a third."""
    repeated = estimate.share_of_blocks("full") + _SELECTIVELY_REPEATED * estimate.share_of_blocks(
        "op"
    )
    return 1 + repeated / 3


def _with_all_passes(estimate: Estimate) -> float:
    """Adds a frozen model's forward pass to that factor, by the size of its blocks."""
    if not estimate.frozen:
        return _with_recomputing(estimate)
    own, frozen = (x.architecture for x in (estimate.model, estimate.frozen))
    return _with_recomputing(estimate) + frozen.n_layers * frozen.dim / (own.n_layers * own.dim) / 3


def _launching_seconds(estimate: Estimate) -> float:
    """Returns the host's time, for which a fast card with little work has to wait."""
    if estimate.machine.is_cpu:
        return 0
    of_a_block = _HOST_SECONDS_WITH_EXPERTS if estimate.flops.experts else _HOST_SECONDS
    return of_a_block * estimate.layers * estimate.microbatches * _with_all_passes(estimate)


def _arithmetic_seconds(estimate: Estimate) -> float:
    """Returns the time of a rank's matmuls and attention."""
    flops, dims, card = estimate.flops, estimate.dims, estimate.machine.card
    float8 = 1 / _FLOAT8_SPEED if estimate.step.enable_float8 else 1
    in_blocks = (
        flops.projections * float8
        + flops.experts / _GROUPED_SPEED * (2 * float8 + 1) / 3  # Their gradients keep 16 bits.
        + flops.attention / _ATTENTION_SPEED
        + flops.recurrences / _RECURRENCE_SPEED
    )
    of_a_token = (
        in_blocks * _with_recomputing(estimate) + flops.other_matrices + estimate.teacher_flops
    )
    tokens = estimate.tokens * estimate.microbatches / dims.tp / dims.pp
    peak = (card.teraflops or _UNKNOWN_CARD_TERAFLOPS) * 1e12
    return tokens * of_a_token / (peak * speeds_of(card).reached_share)


def _moved_bytes(estimate: Estimate) -> float:
    """Counts what the kernels other than matmuls and attention read and write in a step."""
    step, microbatches = estimate.step, estimate.microbatches
    passes = _PASSES_OVER_ACTIVATIONS + (_PASSES_FOR_FLOAT8 if step.enable_float8 else 0)
    if estimate.has_lora:
        passes += _PASSES_FOR_LORA
    in_blocks = passes * estimate.block.saved * estimate.layers * _with_all_passes(estimate)
    # The loss reads and writes each logit.
    in_loss = 2 * estimate.itemsize * estimate.model.architecture.vocab_size / estimate.dims.tp
    of_a_token = (in_blocks + in_loss) * (1 if step.compile else _UNCOMPILED_FACTOR)

    # Each microbatch adds its gradients to float32 ones, and the weights are gathered or cast.
    adding = (estimate.itemsize + 2 * FLOAT32_BYTES) * estimate.gathered("trained")
    if estimate.has_fsdp:
        copying = 2 * estimate.gathered("working") * gathers(estimate)
    else:
        copying = 3 * estimate.gathered("cast") * microbatches
    decoding = 2 * 5 * estimate.gathered("quantized")  # NF4 grows fourfold, in both passes.
    of_a_microbatch = estimate.tokens * of_a_token + adding + decoding
    return microbatches * of_a_microbatch + copying + _UPDATE_BYTES * estimate.own("trained")


def _sending_seconds(estimate: Estimate) -> dict[str, float]:
    """Returns the time of each process group's collectives, if nothing ran beside them."""
    dims, machine = estimate.dims, estimate.machine
    link = speeds_of(machine.card).link * 1e9 * _REACHED_BANDWIDTH

    def per_byte(group: str, ring_stride: int | None = None) -> float:
        """A ring leaves a node through the network cards of all its members there."""
        span, speed = dims.spans[group], link
        if span > machine.node_size:
            members = max(1, machine.node_size / ring_stride) if ring_stride else 1
            speed = min(link, machine.network * members)
        return (1 + span / _RANKS_FOR_HALF_BANDWIDTH) / speed

    of_experts = experts_share(estimate)
    costs = {
        "shard": (1 - of_experts) * per_byte("shard", dims.tp)
        + of_experts * per_byte("shard", dims.spans["expert"]),
        "replicate": per_byte("replicate", dims.spans["shard"]),
        "context": per_byte("context", dims.tp),
        **{group: per_byte(group) for group in ("tensor", "expert", "pipeline")},
    }
    return {group: sent * costs[group] for group, sent in traffic(estimate).items()}
