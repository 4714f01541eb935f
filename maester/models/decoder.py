"""The decoder of every family. Parallelism is applied to it from outside."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from maester.config.architecture import Architecture
from maester.kernels.attention import InferenceMask, Mask, PositionMask, make_mask
from maester.kernels.inference import Inference
from maester.models.family import Family
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer, modules_of
from maester.models.layers.block import Block
from maester.models.layers.embedding import Embedding, LMHead, LMHeadFunction

MakeMask = Callable[..., Mask]
"""A mask maker takes the arguments of `kernels.attention.make_mask`."""


class DropoutSeeds:
    """Holds a random number for each token of the microbatch, which seeds LoRA's dropout.

    The decoder and all its dropout layers share one of these, so blocks need no argument for it.
    """

    is_needed = False
    """A layer with dropout sets this, and the trainer then draws the seeds."""
    per_token: Tensor | None = None
    """These are the seeds, (batch, length). They are None outside training."""


class ReferenceSwitch:
    """Says whether LoRA's layers take their starting adapters. They all share one of these."""

    is_on = False


@dataclass(frozen=True)
class Segment:
    """A segment is the run of consecutive blocks that makes one stage of a pipeline.

    The first segment also has the embedding, and the last has the final norm and the lm_head.
    """

    start: int
    stop: int
    is_first: bool = True
    is_last: bool = True

    @property
    def size(self) -> int:
        return self.stop - self.start


class Decoder(Layer):
    """A decoder-only transformer whose blocks come from a `Family`. `ModelSpec.build` makes one."""

    hf_names: Mapping[str, str] = {
        "tok_embeddings": "model.embed_tokens",
        "block_inputs": "model",
        "layers": "model.layers",
        "norm": "model.norm",
        "output": "lm_head",
    }

    def __init__(self, model: Architecture, family: Family, masks_documents: bool):
        super().__init__()
        self.architecture = model
        self.family = family
        self.masks_documents = masks_documents
        self._masks: dict[object, Mask] = {}
        self._whole_sequences: Callable[[Tensor], Tensor] = Tensor.contiguous
        self._tensor_rank, self._tensor_ranks = 0, 1
        self.input_multiplier = self.output_multiplier = 1.0
        self.dropout_seeds = DropoutSeeds()
        self.reference_switch: ReferenceSwitch | None = None
        """A model has one if it holds a copy of its starting adapters."""
        self.tok_embeddings = Embedding(model)
        self.input_adapter: Layer | None = None
        """A speech model has one, which makes input vectors of the encoder's features."""
        self.block_inputs = family.block_inputs(model)
        self.all_blocks = [family.block(model, index) for index in range(model.n_layers)]
        self.blocks = self.all_blocks
        """These are the blocks that this rank holds. In a pipeline they are only some."""
        self.segments = {0: Segment(0, model.n_layers)}
        """These are this rank's segments, by the numbers of their pipeline stages."""
        self.layers = nn.ModuleList(self.blocks)
        self.has_sinks = any(each.has_sinks for each in modules_of(self, DotProduct))
        self.make_mask: MakeMask = partial(
            make_mask, documents=masks_documents, has_sinks=self.has_sinks
        )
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
        """Returns the hidden states, (batch, length, dim), or what `lm_head` makes of them.

        `ids` and `position_ids` are (batch, length). `on_side_output` gets what each block returns
        beside its result, such as an MoE layer's routing.

        `dropout_seeds` turns dropout on, and holds until the next call, as backward may need it.
        With `document_starts`, the host's (batch, length) of booleans, documents can take flash
        attention. `inference` says what each token sees, in place of the causal mask.
        A `segment` runs alone, from the `hidden` states that the one before it has returned.
        With speech `features`, (batch, count, width), the id -1 - n stands for feature n.
        """
        self.dropout_seeds.per_token = dropout_seeds
        segment = segment or self.segments[0]
        if hidden is None:
            x, tied_weight = self.embed(ids, features)
        else:
            x, tied_weight = hidden, None
        shared = self.block_inputs(ids.clamp(min=0), x) if self.block_inputs else {}
        blocks = self.blocks_of(segment)
        x = self.run_blocks(
            blocks, x, shared, position_ids, on_side_output, document_starts, inference
        )
        return self.head(x, tied_weight, lm_head) if segment.is_last else x

    def embed(self, ids: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the input vectors, (batch, length, dim), and the weight of a tied lm_head."""
        x, tied_weight = self.tok_embeddings(ids if features is None else ids.clamp(min=0))
        if self.family.scaled_embeddings:
            # Rounded to the working precision first, as Gemma's published weights were trained.
            x = x * x.new_full((), self.architecture.dim**0.5)
        if self.input_multiplier != 1:
            x = x * self.input_multiplier
        if self.input_adapter and features is not None:
            indices = (-1 - ids).clamp(min=0)[..., None].expand(-1, -1, self.architecture.dim)
            vectors = self.input_adapter(features.to(x.dtype)).gather(1, indices)
            is_speech = self.own_tokens(ids)[..., None] < 0
            x = torch.where(is_speech, self.own_tokens(vectors).to(x.dtype), x)
        return x, tied_weight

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
        """Runs the blocks on x, (batch, length, dim). Each mask and RoPE table is made once.

        `shared` has the tensors that blocks read by name, and gains those that they write.
        """
        masks: dict[int, Mask] = {}
        for window in {block.window for block in blocks}:
            if inference:
                masks[window] = InferenceMask(inference, window)
            else:
                masks[window] = self._mask(positions, window, x.dtype, document_starts)
        rope_tables = {rope: rope.table(positions) for rope in {block.rope for block in blocks}}
        recurrent = set() if inference else {block for block in blocks if block.is_recurrent}
        whole_positions = self._whole_sequences(positions) if recurrent else positions
        for block in blocks:
            cos, sin = rope_tables[block.rope]
            mask = masks[block.window]
            if block in recurrent:
                mask = PositionMask(mask, whole_positions)
            read = [shared[name] for name in block.reads]
            x, side_output, *written = block(x, cos, sin, mask, *read)
            shared |= zip(block.writes, written, strict=True)
            if side_output is not None:
                on_side_output(side_output)
        return x

    def head(
        self, x: Tensor, tied_weight: Tensor | None, function: LMHeadFunction | None
    ) -> Tensor:
        """Applies the final norm, and calls `function` with the result and the lm_head's weight."""
        x = self.norm(x)
        if self.output_multiplier != 1:
            x = x * self.output_multiplier
        if function is None:
            return x
        if self.output:
            return self.output(x, function)
        return function(x, self.tok_embeddings.table() if tied_weight is None else tied_weight)

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Makes a model that holds its starting adapters run with those. Others do not change."""
        switch = self.reference_switch or ReferenceSwitch()
        switch.is_on = True
        try:
            yield
        finally:
            switch.is_on = False

    def use_precision(self, precision: torch.dtype) -> None:
        """Tells the decoder the type that its weights will be cast to."""

    @property
    def shares_prefixes(self) -> bool:
        """Says whether scoring may run a shared beginning once, and generation use a cache."""
        return True

    def use_masks(self, wrapper: Callable[[MakeMask], MakeMask]) -> None:
        """Changes how attention masks are made. `wrapper` gets the present mask maker."""
        self.make_mask = wrapper(self.make_mask)

    def use_whole_sequences(self, gather: Callable[[Tensor], Tensor]) -> None:
        """Context parallelism gives a function that joins its ranks' shares of the positions."""
        self._whole_sequences = gather

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        self._tensor_rank, self._tensor_ranks = rank, ranks

    def own_tokens(self, x: Tensor) -> Tensor:
        """Returns this tensor rank's share of the tokens of x, (batch, length, ...).

        Tensor parallelism splits the sequence between the sublayers.
        """
        return x if self._tensor_ranks == 1 else x.chunk(self._tensor_ranks, 1)[self._tensor_rank]

    def blocks_of(self, segment: Segment) -> list[Block]:
        return self.all_blocks[segment.start : segment.stop]

    def modules_in(self, segment: Segment) -> list[nn.Module]:
        """Lists the modules that a segment runs. A tied embedding is in the first and the last."""
        modules: list[nn.Module] = []
        if segment.is_first:
            modules.append(self.tok_embeddings)
            if self.input_adapter:
                modules.append(self.input_adapter)
        modules.extend(self.blocks_of(segment))
        if segment.is_last:
            modules.extend([self.norm, self.output or self.tok_embeddings])
        return modules

    def keep_only(self, segments: dict[int, Segment]) -> None:
        """Unregisters the modules of other pipeline stages. No parameter's name changes."""
        kept = {module for each in segments.values() for module in self.modules_in(each)}
        self.segments = segments
        self.blocks = [block for block in self.all_blocks if block in kept]
        for name, module in list(self.named_children()):
            if module is not self.layers and module not in kept:
                delattr(self, name)
                # It stays readable. nn.Module's own __setattr__ would register it again.
                object.__setattr__(self, name, module)
        for index, block in enumerate(self.all_blocks):
            self.layers.register_module(str(index), block if block in kept else None)

    @property
    def is_quantized(self) -> bool:
        return not all(each.is_floating_point() for each in self.parameters())

    def holds(self, module: nn.Module) -> bool:
        """Returns whether the module is a direct submodule that `keep_only` has left here."""
        return module in self.children()

    @cached_property
    def block_kinds(self) -> dict[Block, int]:
        """Maps the first block of each set that is built alike to the size of that set."""
        kinds: dict[object, list[Block]] = {}
        for block in self.blocks:
            shapes = tuple((each.shape, each.requires_grad) for each in block.parameters())
            classes = tuple(type(module) for module in block.modules())
            kinds.setdefault((classes, shapes, block.window), []).append(block)
        return {blocks[0]: len(blocks) for blocks in kinds.values()}

    def _mask(
        self, positions: Tensor, window: int, dtype: torch.dtype, starts: NDArray[Any] | None
    ) -> Mask:
        """Returns the attention mask. It is cached unless it depends on the batch's documents."""
        key = window, dtype, positions.shape, positions.device
        if self.masks_documents or key not in self._masks:
            self._masks[key] = self.make_mask(positions, window, dtype, starts=starts)
        return self._masks[key]
