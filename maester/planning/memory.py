"""The peak of a rank's tensors in a step.

It comes at one of a few moments: in or just after the loss, in the backward pass of the last block,
the first or the embedding, or in the optimizer. `make bench-plan` compares this with real runs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from maester.kernels.plain_attention import TILE_SCORES
from maester.optimizers.muon import BATCH_ELEMENTS
from maester.optimizers.unsharded import BUCKET_ELEMENTS
from maester.parallel.model import has_compiled_loss, loss_chunk
from maester.planning.estimate import Estimate
from maester.planning.in_flight import in_flight

_GIB, _MIB = 2**30, 2**20
_LAYERS = ("rest", "stack")


@dataclass(frozen=True)
class Memory:
    """In GiB. Each kind is at its largest, and they are not all so at once."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float
    """Gathered or cast weights, logits, and what collectives and optimizers work in."""
    peak: float


class _Moment(NamedTuple):
    gradients: float
    activations: float
    buffers: float


def estimate_memory(estimate: Estimate) -> Memory:
    """Of the rank that needs the most."""
    return max(map(_of_a_rank, estimate.of_ranks()), key=lambda each: each.peak)


def _of_a_rank(estimate: Estimate) -> Memory:
    is_resident = estimate.machine.is_cpu or not estimate.step.enable_cpu_offload
    weights, optimizer = (estimate.own(kind) * is_resident for kind in ("stored", "optimizer"))
    of_teacher, block, head = estimate.teacher_bytes  # Its last block and lm_head stay gathered.
    weights += of_teacher / estimate.sharers * is_resident + estimate.has_fsdp * (block + head)
    moments = _moments(estimate, final=4 * estimate.own("trained") * is_resident)
    gradients, activations, buffers = map(max, zip(*moments, strict=True))
    peak = weights + optimizer + max(map(sum, moments)) + _workspaces(estimate)
    kinds = weights, gradients, optimizer, activations, buffers + _workspaces(estimate), peak
    return Memory(*(each / _GIB for each in kinds))


def _moments(estimate: Estimate, final: float) -> list[_Moment]:
    """`final` is the size of the gradients that the optimizers get."""
    size, is_tied = estimate.itemsize, estimate.model.architecture.tie_embeddings
    # What earlier microbatches have left. It stays unsharded until it is reduced.
    defers = estimate.has_fsdp and not estimate.step.gradient_accumulation_sync_each_step
    earlier = estimate.reduce_itemsize * estimate.gathered("trained") if defers else final
    earlier *= estimate.microbatches > 1

    kept, others, repeated = _activations(estimate)
    has_head = any(each.is_last for each in estimate.segments.values())
    passing = estimate.tokens * estimate.block.temporary + _plain_attention(estimate)
    block = estimate.gathered("trained", *_LAYERS) / estimate.layers
    head, embedding = (
        estimate.gathered("trained", part) for part in (_head(estimate), "embedding")
    )
    # A tied lm_head, and its gradient, stay until backward has reached the embedding.
    lent, of_an_end = estimate.has_fsdp * _lent_lm_head(estimate), size if estimate.has_fsdp else 4
    keeps = defers and estimate.step.fsdp_reshard_after_forward != "always"
    stays = (keeps or estimate.gathered_units > 0) and estimate.microbatches > 1
    tied = (is_tied or stays) * lent + is_tied * of_an_end * head
    of_head = 0 if is_tied or earlier else 4 * head / estimate.sharers
    # For each element. FSDP2 holds a reduction's input until the next one begins.
    reducing = estimate.reduce_itemsize * estimate.has_fsdp

    in_loss = _Moment(
        earlier,
        kept,
        _lent_lm_head(estimate) + _gathered_blocks(estimate, 1) + has_head * _loss(estimate),
    )
    after_loss = _Moment(
        earlier,
        kept,
        lent + _gathered_blocks(estimate, 1) + (of_an_end + reducing * (not is_tied)) * head,
    )
    last_block = _Moment(
        earlier + of_head,
        kept + repeated + passing,
        tied + _gathered_blocks(estimate, 3) + reducing * (block if is_tied else head),
    )
    first_block = _Moment(
        max(earlier, final - 4 * embedding / estimate.sharers),
        others + estimate.tokens * estimate.block.saved + passing,
        tied + _gathered_blocks(estimate, 1 + stays) + (reducing + size) * block,
    )
    in_embedding = _Moment(
        max(earlier, final),
        others,
        (is_tied or stays) * lent
        + stays * _gathered_blocks(estimate, 1)
        + reducing * (block + embedding)
        # The table's gradient, unless that is already the one that is stored.
        + of_an_end * embedding * (estimate.has_fsdp or bool(earlier)),
    )
    table = estimate.gathered("trained", "table")
    in_table = _Moment(max(earlier, final), 0, tied + (reducing + of_an_end) * table)
    in_teacher = _Moment(earlier, 0, 3 * estimate.teacher_bytes[1] * estimate.has_fsdp)
    return [
        in_teacher,
        in_table if table else in_teacher,
        in_loss,
        after_loss,
        last_block,
        first_block,
        in_embedding,
        _Moment(final, 0, max(_muon(estimate), _unfused(estimate)) + final * estimate.logs_updates),
    ]


def host_gib(estimate: Estimate) -> float:
    """What a rank keeps in host memory besides: offloaded state, and an async checkpoint's copy."""
    return max(map(_host_gib_of_a_rank, estimate.of_ranks()))


def _host_gib_of_a_rank(estimate: Estimate) -> float:
    weights, moments = estimate.own("stored"), estimate.own("optimizer")
    pinned = _pinned_per_byte(estimate)
    if estimate.machine.is_cpu or not estimate.step.enable_cpu_offload:
        return pinned * (weights + moments) * estimate.saves_async / _GIB
    # FSDP2 pins the weights and their gradients. The moments, and a checkpoint's copy, are not.
    offloaded = pinned * (weights + 4 * estimate.own("trained")) + moments
    return (offloaded + (weights + moments) * estimate.saves_async) / _GIB


def _pinned_per_byte(estimate: Estimate) -> float:
    if not estimate.machine.rounds_pinned_memory:
        return 1
    ranks = estimate.sharers * estimate.dims.tp
    parts = [(size / ranks, count) for size, count in estimate.tensor_sizes.items() if size]
    rounded = sum(count * 2 ** math.ceil(math.log2(size)) for size, count in parts)
    return rounded / sum(count * size for size, count in parts)


def host_has_room(estimate: Estimate) -> bool:
    """Of a GPU's host, only `ram_limit_gb` is known."""
    return estimate.machine.is_cpu or host_gib(estimate) <= (
        estimate.limits.ram_limit_gb or math.inf
    )


def fits(estimate: Estimate, share: float = 1.0) -> bool:
    def has_room(rank: Estimate) -> bool:
        needed = _of_a_rank(rank).peak + host_gib(rank) * estimate.machine.is_cpu
        return host_has_room(rank) and needed <= share * estimate.capacity_gib

    return all(map(has_room, estimate.of_ranks()))


def _workspaces(estimate: Estimate) -> float:
    """On an H100: cuBLAS's for forward and backward, and what Inductor times its kernels with."""
    return 0 if estimate.machine.is_cpu else (2 * 32 + 50 * estimate.step.compile) * _MIB


def _plain_attention(estimate: Estimate) -> float:
    """In float32: a tile's scores, weights and their gradients, and the same of keys and values."""
    if "attention" not in estimate.step.plain_kernels:
        return 0
    model, length, tensor = estimate.model.architecture, estimate.step.seq_len, estimate.dims.tp
    scores = min(TILE_SCORES, estimate.tokens * length * model.n_heads / tensor)
    keys = (
        estimate.step.microbatch_size * length * max(1, model.n_kv_heads / tensor) * model.head_dim
    )
    return 4 * (4 * scores + 6 * keys)


def _head(estimate: Estimate) -> str:
    return "embedding" if estimate.model.architecture.tie_embeddings else "lm_head"


def _activations(estimate: Estimate) -> tuple[float, float, float]:
    """The most that forward passes have saved, what of that outlasts a backward pass, and what
    running a checkpointed block again adds."""
    step, model, saved = estimate.step, estimate.model.architecture, estimate.block.saved
    stream, layers = model.dim / estimate.dims.tp, estimate.layers
    # Weights that were cast for a matmul are saved as its other input is.
    if estimate.is_upcast and not estimate.gathered("quantized"):
        saved += 2 * estimate.gathered("working", *_LAYERS) / layers / estimate.tokens
    elif not estimate.has_fsdp:
        saved += estimate.gathered("cast", *_LAYERS) / layers / estimate.tokens
    left = {
        "none": saved,
        "op": estimate.block.saved_selectively,
        "full": stream * estimate.itemsize,
    }
    modes = estimate.checkpointing
    last_norm = stream * (estimate.itemsize if step.compile else 8) + model.dim * estimate.itemsize
    repeated = estimate.tokens * (saved - min(left[x] for x in {*modes}))
    blocks = [estimate.tokens * left[mode] for mode in modes]
    return *in_flight(estimate, blocks, estimate.tokens * last_norm), repeated


def _lent_lm_head(estimate: Estimate) -> float:
    """The lm_head, as the loss has it."""
    return estimate.gathered("working" if estimate.has_fsdp else "cast", _head(estimate))


def _gathered_blocks(estimate: Estimate, blocks: int) -> float:
    """FSDP2 has the block at work, and in backward the next one in two buffers."""
    layers, units = estimate.layers, estimate.gathered_units
    count = min(layers, units - 1 + blocks) if units else blocks
    keeps_table = units > layers and not estimate.model.architecture.tie_embeddings
    table = keeps_table * estimate.gathered("working", "embedding")
    return estimate.has_fsdp * count * estimate.gathered("working", *_LAYERS) / layers + table


def _loss(estimate: Estimate) -> float:
    chunk: float
    step, model, size = (
        estimate.step,
        estimate.model.architecture,
        4 if estimate.is_upcast else estimate.itemsize,
    )
    is_cpu, is_taught = estimate.machine.is_cpu, estimate.teacher is not None
    vocab, tokens = model.vocab_size, estimate.tokens / estimate.dims.tp
    if step.enable_loss_parallel:
        vocab, tokens = vocab // estimate.dims.tp, estimate.tokens
    chunk = loss_chunk(step, estimate.dims, model.vocab_size, is_cpu, is_taught)
    chunk = min(chunk, tokens) if step.enable_cut_cross_entropy else tokens
    # The logits and their gradient; uncompiled, with the float32 steps between them.
    is_compiled = step.compile and "loss" not in step.plain_kernels
    is_in_place = has_compiled_loss(step) and step.enable_cut_cross_entropy and not is_cpu
    logits = chunk * vocab * ((2 - is_in_place) * size if is_compiled else 13 + size * (size < 4))
    logits += is_taught * chunk * vocab * (2 * size if is_compiled else 20)
    head = vocab * model.dim * bool(estimate.weights[_head(estimate)].trained)
    summed = 4 * head * (chunk < tokens)
    upcast = estimate.is_upcast * 4 * (vocab + tokens) * model.dim
    rounded = size * (size < 4 and estimate.has_fsdp)
    matmul = chunk * vocab * size + head * (rounded + 4 * (chunk < tokens or not rounded))
    return tokens * model.dim * size + upcast + max(summed + logits, matmul)


def _muon(estimate: Estimate) -> float:
    size = 2 if estimate.machine.card.has_bfloat16 else 4
    bucket = min(BUCKET_ELEMENTS, estimate.own("in_muon") / 4)
    if not bucket:
        return 0
    largest = max(  # A matrix, or a rank's share of a stack.
        math.prod(shape[-2:]) * max(1, math.prod(shape[:-2]) / estimate.sharers)
        for shape in estimate.shapes["in_muon"]
    )
    # Replicas share the matrices out, too.
    owned, travels = (
        max(largest, bucket / estimate.dims.dp_replicate),
        estimate.dims.ranks_per_stage > 1,
    )
    batch, bucket = max(largest, min(BATCH_ELEMENTS, 0.5 * owned)), max(bucket, largest)
    return size * max(
        2 * bucket + 2 * owned * travels, bucket + owned * (0.5 + travels) + 2.3 * batch
    )


def _unfused(estimate: Estimate) -> float:
    """torch's optimizers then work on all tensors at once on a GPU, and one by one on a CPU."""
    elements = max(map(math.prod, estimate.shapes["unfused"]), default=0)
    largest = 4 * elements / estimate.sharers / estimate.dims.tp
    return min(
        estimate.own("unfused") * (1 + estimate.machine.is_cpu),
        2 * largest if estimate.machine.is_cpu else math.inf,
    )
