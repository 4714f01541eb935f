"""The peak of a rank's tensors in a step. `make bench-plan` compares it with real runs.

Weights and optimizer state are always there. Gradients, activations and buffers come and go, and
their sum peaks at one of a few moments: in or just after the loss, in the backward pass of the last
block, the first block or the embedding, or in the optimizer. `_moments` says what is alive then.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from maester.kernels.plain_attention import TILE_SCORES
from maester.optimizers.muon import BATCH_ELEMENTS
from maester.optimizers.unsharded import BUCKET_ELEMENTS
from maester.parallel.model import has_compiled_loss, loss_chunk
from maester.planning.estimate import FLOAT32_BYTES, GIB, Estimate, Measure
from maester.planning.in_flight import in_flight

# These two are as measured on an H100.
_CUBLAS_WORKSPACE_BYTES = 32 * 2**20
"""The forward and the backward pass have one each."""
_INDUCTOR_WORKSPACE_BYTES = 50 * 2**20
"""Inductor times its kernels with this."""

_EAGER_BYTES_PER_LOGIT = 13
"""Uncompiled, the loss holds the logits, their gradient and the float32 steps between them."""
_EAGER_BYTES_PER_TEACHER_LOGIT = 20
_NEWTON_SCHULZ_COPIES = 2.3
"""Muon's iteration holds a batch of matrices this many times over."""


@dataclass(frozen=True)
class Memory:
    """Gives each kind of tensor in GiB, at its largest. They are not all at their largest at once,
    so `peak` is less than their sum."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float
    """These are gathered or cast weights, logits, and what collectives and optimizers work in."""
    peak: float


class _Moment(NamedTuple):
    """Gives the bytes that are alive at one moment of a step, beside weights and moments."""

    gradients: float
    activations: float
    buffers: float


class _Activations(NamedTuple):
    saved: float
    """This is the most that forward passes have saved for backward."""
    of_other_microbatches: float
    """In a pipeline, this much of that is still there when one backward pass has ended."""
    recomputed: float
    """Running a checkpointed block again adds this."""


def estimate_memory(estimate: Estimate) -> Memory:
    """Returns the device memory of the rank that needs the most."""
    return max(map(_memory_of_rank, estimate.of_ranks()), key=lambda memory: memory.peak)


def host_gib(estimate: Estimate) -> float:
    """Returns what a rank keeps on the host: offloaded state, and an async checkpoint's copy."""
    return max(map(_host_bytes_of_rank, estimate.of_ranks())) / GIB


def host_has_room(estimate: Estimate) -> bool:
    """Checks a GPU's host against `ram_limit_gb`, which is all that is known of its memory."""
    limit_gib = estimate.limits.ram_limit_gb or math.inf
    return estimate.machine.is_cpu or host_gib(estimate) <= limit_gib


def fits(estimate: Estimate, share: float = 1.0) -> bool:
    """Says whether every rank fits its host, and that share of its device's capacity."""

    def has_room(rank: Estimate) -> bool:
        needed_gib = _memory_of_rank(rank).peak
        if estimate.machine.is_cpu:  # The host's memory is the device's.
            needed_gib += host_gib(rank)
        return host_has_room(rank) and needed_gib <= share * estimate.capacity_gib

    return all(map(has_room, estimate.of_ranks()))


def _memory_of_rank(estimate: Estimate) -> Memory:
    teacher = estimate.teacher_bytes
    weights = optimizer = final_gradients = 0.0
    if not _is_offloaded(estimate):
        weights = estimate.own("stored") + teacher.weights / estimate.fsdp_ranks
        optimizer = estimate.own("optimizer")
        final_gradients = FLOAT32_BYTES * estimate.own("trained")
    if estimate.has_fsdp:  # A frozen model's last block and lm_head stay gathered.
        weights += teacher.largest_block + teacher.lm_head

    moments = _moments(estimate, final_gradients)
    workspaces = _workspace_bytes(estimate)
    return Memory(
        weights=weights / GIB,
        gradients=max(moment.gradients for moment in moments) / GIB,
        optimizer=optimizer / GIB,
        activations=max(moment.activations for moment in moments) / GIB,
        buffers=(max(moment.buffers for moment in moments) + workspaces) / GIB,
        peak=(weights + optimizer + max(map(sum, moments)) + workspaces) / GIB,
    )


def _moments(estimate: Estimate, final_gradients: float) -> list[_Moment]:
    """Lists the moments at which memory may peak, in the order in which they come.

    `final_gradients` is the size of the sharded float32 gradients that the optimizers get.
    """
    step, has_fsdp = estimate.step, estimate.has_fsdp
    is_tied = estimate.model.architecture.tie_embeddings
    defers_reduction = has_fsdp and not step.gradient_accumulation_sync_each_step

    # These are the gradients that earlier microbatches have left.
    if estimate.microbatches == 1:
        accumulated = 0.0
    elif defers_reduction:  # They stay unsharded until they are reduced.
        accumulated = estimate.reduce_itemsize * estimate.gathered("trained")
    else:
        accumulated = final_gradients

    # These count the elements of each FSDP unit's unsharded gradient.
    block_elements = _per_block(estimate, "trained")
    head_elements = estimate.gathered("trained", estimate.head_role)
    embedding_elements = estimate.gathered("trained", "embedding")
    table_elements = estimate.gathered("trained", "table")
    # An element takes this many bytes as backward computes it, and as the input of a reduction.
    # FSDP2 holds that input until the next reduction begins.
    computed_itemsize = estimate.itemsize if has_fsdp else FLOAT32_BYTES
    reduced_itemsize = estimate.reduce_itemsize if has_fsdp else 0

    # The loss uses a gathered lm_head, or without FSDP a cast one, which it frees itself.
    head_in_loss = estimate.gathered("working" if has_fsdp else "cast", estimate.head_role)
    gathered_head = head_in_loss if has_fsdp else 0
    # FSDP2 may keep the lm_head and the last block gathered from one microbatch to the next.
    skips_resharding = defers_reduction and step.fsdp_reshard_after_forward != "always"
    end_stays = (skips_resharding or estimate.gathered_units > 0) and estimate.microbatches > 1
    # A tied lm_head, and its gradient, stay until backward has reached the embedding.
    lingering_head = gathered_head if is_tied or end_stays else 0
    tied_gradient = computed_itemsize * head_elements if is_tied else 0
    # The gradient of any other is reduced at once.
    head_reduction = 0 if is_tied else reduced_itemsize * head_elements
    head_shard = (
        0 if is_tied or accumulated else FLOAT32_BYTES * head_elements / estimate.fsdp_ranks
    )

    activations = _activations(estimate)
    one_blocks_activations = estimate.tokens * estimate.block.saved
    temporaries = estimate.tokens * estimate.block.temporary + _plain_attention_bytes(estimate)
    one_gathered_block = _gathered_block_bytes(estimate, 1)
    has_loss = any(segment.is_last for segment in estimate.segments.values())

    # The frozen model has the block at work, and the next one in two buffers.
    in_teacher = _Moment(
        gradients=accumulated,
        activations=0,
        buffers=3 * estimate.teacher_bytes.largest_block if has_fsdp else 0,
    )
    in_loss = _Moment(
        gradients=accumulated,
        activations=activations.saved,
        buffers=head_in_loss + one_gathered_block + (_loss_bytes(estimate) if has_loss else 0),
    )
    head_gradient = computed_itemsize * head_elements
    after_loss = _Moment(
        gradients=accumulated,
        activations=activations.saved,
        buffers=gathered_head + one_gathered_block + head_gradient + head_reduction,
    )
    last_reduction = reduced_itemsize * block_elements if is_tied else head_reduction
    in_last_block = _Moment(
        gradients=accumulated + head_shard,
        activations=activations.saved + activations.recomputed + temporaries,
        buffers=lingering_head
        + tied_gradient
        + _gathered_block_bytes(estimate, 3)
        + last_reduction,
    )
    embedding_shard = FLOAT32_BYTES * embedding_elements / estimate.fsdp_ranks
    in_first_block = _Moment(
        gradients=max(accumulated, final_gradients - embedding_shard),
        activations=activations.of_other_microbatches + one_blocks_activations + temporaries,
        buffers=lingering_head
        + tied_gradient
        + _gathered_block_bytes(estimate, 2 if end_stays else 1)
        + (reduced_itemsize + estimate.itemsize) * block_elements,
    )
    # Without FSDP, the embedding's first gradient is the one that is stored, and no buffer.
    embedding_gradient = computed_itemsize * embedding_elements if has_fsdp or accumulated else 0
    in_embedding = _Moment(
        gradients=max(accumulated, final_gradients),
        activations=activations.of_other_microbatches,
        buffers=lingering_head
        + (one_gathered_block if end_stays else 0)
        + reduced_itemsize * (block_elements + embedding_elements)
        + embedding_gradient,
    )
    in_table = _Moment(
        gradients=max(accumulated, final_gradients),
        activations=0,
        buffers=lingering_head
        + tied_gradient
        + (reduced_itemsize + computed_itemsize) * table_elements,
    )
    old_weights = final_gradients if estimate.logs_updates else 0  # They have the same size.
    in_optimizer = _Moment(
        gradients=final_gradients,
        activations=0,
        buffers=max(_muon_bytes(estimate), _unfused_optimizer_bytes(estimate)) + old_weights,
    )
    moments = [in_teacher, in_loss, after_loss, in_last_block, in_first_block, in_embedding]
    if table_elements:
        moments.append(in_table)
    return [*moments, in_optimizer]


def _is_offloaded(estimate: Estimate) -> bool:
    return estimate.step.enable_cpu_offload and not estimate.machine.is_cpu


def _per_block(estimate: Estimate, measure: Measure) -> float:
    """Returns that measure of the average block's gathered weights."""
    return estimate.gathered(measure, "dense", "experts") / estimate.layers


def _activations(estimate: Estimate) -> _Activations:
    dim, itemsize, tokens = estimate.model.architecture.dim, estimate.itemsize, estimate.tokens
    residual_width = dim / estimate.dims.tp

    # A weight that was cast for a matmul is saved for backward, as the matmul's other input is.
    if estimate.is_upcast and not estimate.gathered("quantized"):
        saved_casts = 2 * _per_block(estimate, "working")
    elif not estimate.has_fsdp:
        saved_casts = _per_block(estimate, "cast")
    else:
        saved_casts = 0
    saved_per_token = {
        "none": estimate.block.saved + saved_casts / tokens,
        "op": estimate.block.saved_selectively,
        "full": residual_width * itemsize,
    }
    # Uncompiled, the last norm saves two float32 tensors. Its output is gathered for the loss.
    norm_itemsize = itemsize if estimate.step.compile else 2 * FLOAT32_BYTES
    last_norm_per_token = residual_width * norm_itemsize + dim * itemsize

    block_bytes = [tokens * saved_per_token[mode] for mode in estimate.checkpointing]
    saved, of_other_microbatches = in_flight(estimate, block_bytes, tokens * last_norm_per_token)
    least_saved = min(saved_per_token[mode] for mode in set(estimate.checkpointing))
    recomputed = tokens * (saved_per_token["none"] - least_saved)
    return _Activations(saved, of_other_microbatches, recomputed)


def _gathered_block_bytes(estimate: Estimate, blocks_in_use: int) -> float:
    """Returns the size of the blocks that FSDP2 has gathered, with those that always stay so.

    One block is in use in forward. In backward there are three, as the next comes in two buffers.
    """
    if not estimate.has_fsdp:
        return 0
    layers, kept_units = estimate.layers, estimate.gathered_units
    blocks = min(layers, kept_units - 1 + blocks_in_use) if kept_units else blocks_in_use
    total = blocks * _per_block(estimate, "working")
    if kept_units > layers and not estimate.model.architecture.tie_embeddings:
        total += estimate.gathered("working", "embedding")
    return total


def _plain_attention_bytes(estimate: Estimate) -> float:
    """Returns what the plain attention kernel works in, which is all float32.

    That is a tile's scores and weights with their gradients, and six tensors of the keys' size.
    """
    step, model, tp = estimate.step, estimate.model.architecture, estimate.dims.tp
    if "attention" not in step.plain_kernels:
        return 0
    score_elements = min(TILE_SCORES, estimate.tokens * step.seq_len * model.n_heads / tp)
    kv_heads = max(1, model.n_kv_heads / tp)
    key_elements = step.microbatch_size * step.seq_len * kv_heads * model.head_dim
    return FLOAT32_BYTES * (4 * score_elements + 6 * key_elements)


def _loss_bytes(estimate: Estimate) -> float:
    """Returns what the fused lm_head and cross-entropy work in, for one chunk of tokens.

    The peak comes either in the softmax, or in the matmul that gives the lm_head's gradient.
    """
    step, model, dims = estimate.step, estimate.model.architecture, estimate.dims
    itemsize = FLOAT32_BYTES if estimate.is_upcast else estimate.itemsize
    # Tensor ranks split either the vocabulary or the tokens.
    if step.enable_loss_parallel:
        vocab, tokens = model.vocab_size // dims.tp, estimate.tokens
    else:
        vocab, tokens = model.vocab_size, estimate.tokens / dims.tp
    chunk_tokens = tokens
    if step.enable_cut_cross_entropy:
        is_cpu, has_teacher = estimate.machine.is_cpu, estimate.has_teacher_logits
        chunk_tokens = min(loss_chunk(step, dims, model.vocab_size, is_cpu, has_teacher), tokens)
    logits = chunk_tokens * vocab
    head_elements = vocab * model.dim if estimate.weights[estimate.head_role].trained else 0

    # The chunks' gradients of the lm_head are summed in float32. FSDP2 takes the sum rounded.
    has_chunks = chunk_tokens < tokens
    is_rounded = itemsize < FLOAT32_BYTES and estimate.has_fsdp
    float32_gradient = FLOAT32_BYTES * head_elements
    in_softmax = logits * _bytes_per_logit(estimate, itemsize)
    if has_chunks:
        in_softmax += float32_gradient
    in_matmul = logits * itemsize
    if is_rounded:
        in_matmul += itemsize * head_elements
    if has_chunks or not is_rounded:
        in_matmul += float32_gradient

    hidden_gradient = tokens * model.dim * itemsize
    upcast_inputs = FLOAT32_BYTES * (vocab + tokens) * model.dim if estimate.is_upcast else 0
    return hidden_gradient + upcast_inputs + max(in_softmax, in_matmul)


def _bytes_per_logit(estimate: Estimate, itemsize: int) -> int:
    step = estimate.step
    if step.compile and "loss" not in step.plain_kernels:
        is_fused = has_compiled_loss(step) and step.enable_cut_cross_entropy
        gradient_overwrites_logits = is_fused and not estimate.machine.is_cpu
        student = itemsize if gradient_overwrites_logits else 2 * itemsize
        teacher = 2 * itemsize
    else:
        student = _EAGER_BYTES_PER_LOGIT + (itemsize if itemsize < FLOAT32_BYTES else 0)
        teacher = _EAGER_BYTES_PER_TEACHER_LOGIT
    return student + teacher if estimate.has_teacher_logits else student


def _muon_bytes(estimate: Estimate) -> float:
    """Returns what Muon works in, as it takes the updates bucket by bucket.

    A bucket's shards are sent to the ranks that own the whole matrices, which orthogonalize them
    in batches. The peak comes either in that exchange, or in the iteration.
    """
    bucket_elements = min(BUCKET_ELEMENTS, estimate.own("in_muon") / FLOAT32_BYTES)
    if not bucket_elements:
        return 0
    # A matrix, or a rank's share of a layer's experts, is never split.
    largest_elements = max(
        math.prod(shape[-2:]) * max(1, math.prod(shape[:-2]) / estimate.fsdp_ranks)
        for shape in estimate.shapes["in_muon"]
    )
    # Replicas share the matrices out among themselves, too.
    owned_elements = max(largest_elements, bucket_elements / estimate.dims.dp_replicate)
    received_elements = owned_elements if estimate.dims.ranks_per_stage > 1 else 0
    batch_elements = max(largest_elements, min(BATCH_ELEMENTS, 0.5 * owned_elements))
    bucket_elements = max(bucket_elements, largest_elements)

    in_exchange = 2 * bucket_elements + 2 * received_elements
    in_iteration = (
        bucket_elements
        + received_elements
        + 0.5 * owned_elements
        + _NEWTON_SCHULZ_COPIES * batch_elements
    )
    itemsize = 2 if estimate.machine.card.has_bfloat16 else FLOAT32_BYTES
    return itemsize * max(in_exchange, in_iteration)


def _unfused_optimizer_bytes(estimate: Estimate) -> float:
    """Returns the temporaries of torch's optimizers where they are not fused.

    On a GPU they make one for all tensors at once. On a CPU they make two, tensor by tensor.
    """
    if not estimate.machine.is_cpu:
        return estimate.own("unfused")
    largest_elements = max(map(math.prod, estimate.shapes["unfused"]), default=0)
    largest_shard = FLOAT32_BYTES * largest_elements / estimate.fsdp_ranks / estimate.dims.tp
    return 2 * min(estimate.own("unfused"), largest_shard)


def _workspace_bytes(estimate: Estimate) -> float:
    if estimate.machine.is_cpu:
        return 0
    return 2 * _CUBLAS_WORKSPACE_BYTES + (_INDUCTOR_WORKSPACE_BYTES if estimate.step.compile else 0)


def _host_bytes_of_rank(estimate: Estimate) -> float:
    weights, moments = estimate.own("stored"), estimate.own("optimizer")
    reference = (
        estimate.teacher_bytes.weights / estimate.fsdp_ranks if estimate.has_reference else 0
    )
    checkpoint_copy = weights + moments + reference if estimate.saves_async else 0
    pinning_factor = _pinning_factor(estimate)
    if not _is_offloaded(estimate):
        return pinning_factor * checkpoint_copy
    # FSDP2 pins the weights and their gradients. The moments, and a checkpoint's copy, are not.
    gradients = FLOAT32_BYTES * estimate.own("trained")
    return pinning_factor * (weights + gradients) + moments + checkpoint_copy


def _pinning_factor(estimate: Estimate) -> float:
    """Returns by how much pinned tensors grow, where each is rounded up to a power of two."""
    if not estimate.machine.rounds_pinned_memory:
        return 1
    ranks = estimate.fsdp_ranks * estimate.dims.tp
    shards = [(size / ranks, count) for size, count in estimate.tensor_sizes.items() if size]
    rounded = sum(count * 2 ** math.ceil(math.log2(size)) for size, count in shards)
    return rounded / sum(count * size for size, count in shards)
