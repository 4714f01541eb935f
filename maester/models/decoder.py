"""The decoder of every family. Parallelism is applied to it from outside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from maester.config.architecture import Architecture
from maester.kernels.attention import Inferring, Mask, make_mask
from maester.kernels.inference import Inference
from maester.models.family import Family
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.embedding import Embedding, LMHead, LMHeadFunction

MakeMask = Callable[..., Mask]
"""Takes the arguments of `kernels.attention.make_mask`."""


class DropoutSeeds:
    """A random number for each token of the microbatch, from which dropout follows."""

    is_needed = False
    keys: Tensor | None = None
    """(batch, length). None outside training."""


@dataclass(frozen=True)
class Segment:
    """Consecutive blocks. The first segment also has the embedding, and the last the lm_head."""

    start: int
    stop: int
    is_first: bool = True
    is_last: bool = True

    @property
    def size(self) -> int:
        return self.stop - self.start


class Decoder(Layer):
    """`ModelSpec.build` makes one."""

    hf_names: Mapping[str, str] = {
        "tok_embeddings": "model.embed_tokens",
        "block_inputs": "model",
        "layers": "model.layers",
        "norm": "model.norm",
        "output": "lm_head",
    }

    def __init__(self, model: Architecture, family: Family, masks_documents: bool):
        super().__init__()
        self.architecture, self.family, self.masks_documents = model, family, masks_documents
        self._masks: dict[object, Mask] = {}
        self.make_mask: MakeMask = partial(make_mask, documents=masks_documents)
        self._tensor_rank, self._tensor_ranks = 0, 1
        self.input_multiplier = self.output_multiplier = 1.0
        self.dropout_seeds = DropoutSeeds()
        self.tok_embeddings = Embedding(model)
        self.input_adapter: Layer | None = None
        """A speech model has one, which makes input vectors of the encoder's features."""
        self.block_inputs = family.block_inputs(model)
        self.all_blocks = [family.block(model, index) for index in range(model.n_layers)]
        self.blocks, self.segments = self.all_blocks, {0: Segment(0, model.n_layers)}
        """Those that it holds."""
        self.layers = nn.ModuleList(self.blocks)
        self.norm = family.norm(model, model.dim)
        # A tied lm_head is no parameter of its own, so nothing can untie it.
        self.output = None if model.tie_embeddings else LMHead(model)

    def forward(
        self,
        ids: Tensor,
        position_ids: Tensor,
        lm_head: LMHeadFunction | None = None,
        dropout_seeds: Tensor | None = None,
        on_side_output: Callable[[Any], None] = lambda output: None,
        document_starts: NDArray[Any] | None = None,
        inference: Inference | None = None,
        segment: Segment | None = None,
        hidden: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        """Hidden states, (batch, length, dim), or what `lm_head` makes of them.

        `dropout_seeds` turns dropout on, and holds until the next call, as backward may need it.
        With `document_starts`, the host's (batch, length) of booleans, documents can take flash
        attention. `inference` says what each token sees, in place of the causal mask.
        A `segment` runs alone, from the `hidden` states that the one before it has returned.
        With `features`, (batch, count, width), id -1 - n is the adapter's vector for number n.
        """
        self.dropout_seeds.keys = dropout_seeds
        segment = segment or self.segments[0]
        x, tied = self.embed(ids, features) if hidden is None else (hidden, None)
        shared = self.block_inputs(ids.clamp(min=0), x) if self.block_inputs else {}
        how = position_ids, on_side_output, document_starts, inference
        x = self.run_blocks(self.blocks_of(segment), x, shared, *how)
        return self.head(x, tied, lm_head) if segment.is_last else x

    def embed(self, ids: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Also returns the weight of a tied lm_head."""
        x, tied = self.tok_embeddings(ids if features is None else ids.clamp(min=0))
        if self.family.scaled_embeddings:
            # Rounded to the working precision first, as Gemma's published weights were trained.
            x = x * x.new_full((), self.architecture.dim**0.5)
        if self.input_multiplier != 1:
            x = x * self.input_multiplier
        if self.input_adapter and features is not None:
            numbers = (-1 - ids).clamp(min=0)[..., None].expand(-1, -1, self.architecture.dim)
            vectors = self.input_adapter(features.to(x.dtype)).gather(1, numbers)
            is_given = self.own_tokens(ids)[..., None] < 0
            x = torch.where(is_given, self.own_tokens(vectors).to(x.dtype), x)
        return x, tied

    def run_blocks(
        self,
        blocks: list[Block],
        x: Tensor,
        shared: dict[str, Tensor],
        positions: Tensor,
        on_side_output: Callable[[Any], None],
        document_starts: NDArray[Any] | None,
        inference: Inference | None,
    ) -> Tensor:
        masks = {
            window: Inferring(inference, window)
            if inference
            else self._mask(positions, window, x.dtype, document_starts)
            for window in {block.window for block in blocks}
        }
        tables = {rope: rope.table(positions) for rope in {x.rope for x in blocks}}
        for block in blocks:
            read = (shared[name] for name in block.reads)
            x, side_output, *written = block(x, *tables[block.rope], masks[block.window], *read)
            shared |= zip(block.writes, written, strict=True)
            if side_output is not None:
                on_side_output(side_output)
        return x

    def head(self, x: Tensor, tied: Tensor | None, function: LMHeadFunction | None) -> Tensor:
        x = self.norm(x)
        if self.output_multiplier != 1:
            x = x * self.output_multiplier
        if function is None:
            return x
        if self.output:
            return self.output(x, function)
        return function(x, self.tok_embeddings.table() if tied is None else tied)

    def use_masks(self, wrapper: Callable[[MakeMask], MakeMask]) -> None:
        """Changes how attention masks are made. `wrapper` gets the function that did so far."""
        self.make_mask = wrapper(self.make_mask)

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        self._tensor_rank, self._tensor_ranks = rank, ranks

    def own_tokens(self, x: Tensor) -> Tensor:
        """Of (batch, length, ...), returns the tokens that the rank has between the sublayers."""
        return x if self._tensor_ranks == 1 else x.chunk(self._tensor_ranks, 1)[self._tensor_rank]

    def blocks_of(self, segment: Segment) -> list[Block]:
        return self.all_blocks[segment.start : segment.stop]

    def modules_in(self, segment: Segment) -> list[nn.Module]:
        """A tied embedding is in the first and in the last."""
        last = [self.norm, self.output or self.tok_embeddings] * segment.is_last
        first = [self.tok_embeddings, *filter(None, [self.input_adapter])] * segment.is_first
        return [*first, *self.blocks_of(segment), *last]

    def keep_only(self, segments: dict[int, Segment]) -> None:
        """The others' modules no longer count as its submodules. Names do not change."""
        kept = {module for each in segments.values() for module in self.modules_in(each)}
        self.segments, self.blocks = segments, [x for x in self.all_blocks if x in kept]
        for name, module in list(self.named_children()):
            if module is not self.layers and module not in kept:
                delattr(self, name)
                vars(self)[name] = module
        for index, block in enumerate(self.all_blocks):
            self.layers.register_module(str(index), block if block in kept else None)

    @property
    def is_quantized(self) -> bool:
        return not all(each.is_floating_point() for each in self.parameters())

    def holds(self, module: nn.Module) -> bool:
        return module in self.children()

    @cached_property
    def block_kinds(self) -> dict[Block, int]:
        """One of each set of blocks that are built alike, and how many there are."""
        kinds: dict[object, list[Block]] = {}
        for block in self.blocks:
            shapes = tuple((each.shape, each.requires_grad) for each in block.parameters())
            kinds.setdefault((*map(type, block.modules()), shapes, block.window), []).append(block)
        return {blocks[0]: len(blocks) for blocks in kinds.values()}

    def _mask(
        self, positions: Tensor, window: int, dtype: torch.dtype, starts: NDArray[Any] | None
    ) -> Mask:
        """Only a mask of documents depends on the batch. The others are made once."""
        key = window, dtype, positions.shape, positions.device
        if self.masks_documents or key not in self._masks:
            self._masks[key] = self.make_mask(positions, window, dtype, starts=starts)
        return self._masks[key]
