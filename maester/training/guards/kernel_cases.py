"""Each kernel that a job will use, with small inputs of the job's own widths.

A case's inputs are in float32, and exact in 16 bits.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.settings import IGNORED, Kernel, StepSettings
from maester.distributed.dims import ParallelDims
from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_host_memory_only
from maester.kernels import nf4
from maester.kernels.attention import InferenceMask
from maester.kernels.gate import gated_linear
from maester.kernels.grouped import grouped_matmul
from maester.kernels.inference import Inference, KeyValueCache, NextTokens, Numbers, PrefixTree
from maester.kernels.loss import VocabularyPart
from maester.kernels.matmul import linear_into_float32
from maester.kernels.norm import normalize
from maester.kernels.rows import copy_to_rows, sum_of_rows
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer, modules_of
from maester.models.layers.deltanet import DeltaRule
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import GroupedLinear
from maester.models.layers.moe import Gate
from maester.models.layers.norm import Norm
from maester.models.spec import ModelSpec
from maester.models.transforms.float8 import expert_stacks, projections
from maester.models.transforms.kernels import can_fuse_gate, choose_kernels
from maester.parallel.compiling import compiled
from maester.parallel.model import label_logits_of, loss_chunk, loss_maker

# FlexAttention's blocks have 128 tokens. Four of them can be full, cut and empty under one mask.
_BLOCK = 128
_TOKENS = 512
_WINDOW = 300
_DOCUMENT = 330
_ROWS_OF_GROUPS = [90, 0, 7, 159]
# Each leaves one token for the last of a kernel's blocks of 64 or 128, or of a tree's tiles.
_TREE_TOKENS = (65, 129, 1025)
_TREE_WINDOW = 24
_REFERENCE = {
    "plain_kernels": list(get_args(Kernel)),
    "compile": False,
    "enable_cut_cross_entropy": True,
    "loss_chunk_tokens": 128,  # So that it needs less memory than the job's own loss.
}


class KernelCase(NamedTuple):
    """Holds one call of a kernel, whose result and gradients are compared with a reference."""

    function: Callable[..., Tensor]
    inputs: list[Tensor]
    has_backward: bool = True


class _TwoPrompts:
    """A tree of this many tokens has a shared beginning, and then a short and a long branch."""

    def __init__(self, tokens: int):
        self.tokens = tokens
        self._fork = tokens // 2
        self._second_branch = tokens * 5 // 8

    def paths(self) -> list[Numbers]:
        """Returns the places of each prompt's tokens in the tree."""
        return [
            np.arange(self._second_branch),
            np.r_[: self._fork, self._second_branch : self.tokens],
        ]

    def ends(self) -> Numbers:
        ends = np.full(self.tokens, self.tokens)
        ends[self._fork : self._second_branch] = self._second_branch
        return ends

    def depths(self) -> Numbers:
        depths = np.arange(self.tokens)
        depths[self._second_branch :] -= self._second_branch - self._fork
        return depths


class KernelCases:
    """Makes the cases for each kernel that a job with these settings uses.

    With `is_reference`, the same inputs go to the plain forms, uncompiled, on the `host`. If the
    job `infers`, there are also cases for the attention that scores and generates.
    """

    def __init__(
        self,
        step: StepSettings,
        model: ModelSpec,
        dims: ParallelDims,
        device: torch.device,
        infers: bool = False,
        is_reference: bool = False,
        host: torch.device | None = None,
    ):
        self._is_tuned = abilities_of(device).tuned_kernels
        self.step = step
        self._dims = dims
        self._device = host or device
        self._infers = infers
        self._is_reference = is_reference
        self.dtype: torch.dtype = getattr(torch, step.mixed_precision_param)
        self._settings = step.changed(**_REFERENCE) if is_reference else step
        self._decoder = ModelSpec(model.architecture, masks_documents=model.masks_documents).build()
        self._lora = model.lora
        self._has_reference = model.has_reference
        self._has_fused_gate = (
            model.lora is None and not model.is_frozen and self._gate_can_fuse(step, device)
        )
        choose_kernels(self._decoder, self._settings, self._device)

    def kernels(self) -> list[Kernel]:
        """Lists the kernels that the job uses.

        The norm is first, so that if the compiler is at fault, the others are checked without it.
        """
        step, decoder = self.step, self._decoder
        kernels: list[Kernel] = ["norm"]
        if modules_of(decoder, DotProduct):
            kernels.append("attention")
            if self._infers:
                kernels.append("inference_attention")
        if modules_of(decoder, DeltaRule):
            kernels.append("delta_rule")
        if self._has_fused_gate or (step.enable_liger and modules_of(decoder, FeedForward)):
            kernels.append("gate")
        if modules_of(decoder, Gate) and self.dtype != torch.float32:
            kernels.append("router")
        if modules_of(decoder, GroupedLinear):
            kernels.append("grouped_matmul")
        if self._dims.ep > 1 and modules_of(decoder, Gate):  # A teacher may have no experts.
            kernels.append("expert_dispatch")
        if step.enable_float8 and (projections(decoder) or expert_stacks(decoder)):
            kernels.append("float8_matmul")
        if self._lora and self._lora.load_in_4bit:
            kernels.append("nf4")
        return [*kernels, "loss"]

    def of(self, kernel: Kernel) -> Iterator[KernelCase]:
        """Yields a kernel's cases one by one, so that their inputs do not all exist at once."""
        makers: dict[Kernel, Callable[[], Iterator[KernelCase]]] = {
            "norm": self._norm,
            "attention": self._attention,
            "inference_attention": self._inference_attention,
            "delta_rule": self._delta_rule,
            "gate": self._gate,
            "router": self._router,
            "grouped_matmul": self._grouped_matmul,
            "expert_dispatch": self._expert_dispatch,
            "float8_matmul": self._float8_matmul,
            "nf4": self._nf4,
            "loss": self._loss,
        }
        return makers[kernel]()

    def group_shape(self) -> tuple[int, int]:
        """Returns the outputs and the inputs of one expert's matrix on a rank."""
        return self._weight_shape(modules_of(self._decoder, GroupedLinear)[0])

    def _norm(self) -> Iterator[KernelCase]:
        for dim, norm in {each.dim: each for each in modules_of(self._decoder, Norm)}.items():
            function = self._compiled(partial(_normalize, eps=norm.eps, kind=norm.kind))
            x, gain = self._random_inputs((2, _BLOCK, dim), (dim,))
            yield KernelCase(function, [x, gain] if norm.has_gain else [x])

    def _attention(self) -> Iterator[KernelCase]:
        kinds = {
            (0 < block.window < self.step.seq_len, layer.head_dim, layer.kv_heads): layer
            for block in self._decoder.block_kinds
            for layer in modules_of(block, DotProduct)
        }
        for (is_windowed, _, _), layer in sorted(kinds.items()):
            yield self._attention_of(layer, is_windowed)

    def _attention_of(self, layer: DotProduct, is_windowed: bool) -> KernelCase:
        step, dims = self.step, self._dims
        length = step.seq_len // dims.cp
        rows = min(2, step.microbatch_size)
        queries = keys = min(length, _TOKENS + length % _BLOCK)
        places = torch.arange(queries)
        split = {}
        if dims.cp > 1:  # The queries are a piece from each end of a longer sequence.
            keys = 2 * queries
            places = torch.where(places < queries // 2, places, places + queries)
            split = {"places": places.to(self._device), "keys": keys}
        on_host = places.repeat(rows, 1)
        if self._decoder.masks_documents:
            on_host %= 1 + keys * _DOCUMENT // _TOKENS
        positions = on_host.to(self._device)
        heads, kv_heads = self._heads(layer)
        kv_shape = rows, keys, kv_heads, layer.head_dim
        inputs = self._random_inputs((rows, queries, heads, layer.head_dim), kv_shape, kv_shape)
        inputs += self._sinks(layer)
        window = max(1, keys * _WINDOW // _TOKENS) if is_windowed else 0
        starts = on_host.numpy() == 0
        mask = self._decoder.make_mask(positions, window, self.dtype, starts=starts, **split)
        return KernelCase(partial(self._compiled(_without_weights(layer)), mask=mask), inputs)

    def _sinks(self, layer: DotProduct) -> list[Tensor]:
        """Returns any sinks of the case's heads, some of which outweigh a few hundred keys."""
        if not layer.has_sinks:
            return []
        return [4 * self._random_inputs((self._heads(layer)[0],))[0].abs()]

    def _heads(self, layer: DotProduct) -> tuple[int, int]:
        """Returns the numbers of query heads and key heads in at most two of a rank's groups."""
        kv_heads = max(1, layer.kv_heads // self._dims.tp)
        group = layer.heads // self._dims.tp // kv_heads
        return group * min(2, kv_heads), min(2, kv_heads)

    def _inference_attention(self) -> Iterator[KernelCase]:
        """Yields cases with every window, as a request may be longer than `seq_len`."""
        kinds = {
            (block.window > 0, layer.head_dim, layer.kv_heads): layer
            for block in self._decoder.block_kinds
            for layer in modules_of(block, DotProduct)
        }
        attend = self._attend_one_by_one if self._is_reference else self._attend_as_generation_does
        for (is_windowed, width, _), layer in kinds.items():
            heads, kv_heads = self._heads(layer)
            window = _TREE_WINDOW if is_windowed else 0
            for tokens in _TREE_TOKENS:
                shapes = ((tokens + 3, count, width) for count in (heads, kv_heads, kv_heads))
                function = partial(attend, layer, window, _TwoPrompts(tokens))
                inputs = self._random_inputs(*shapes) + self._sinks(layer)
                yield KernelCase(function, inputs, has_backward=False)

    def _attend_as_generation_does(
        self, layer: DotProduct, window: int, prompts: _TwoPrompts, *inputs: Tensor
    ) -> Tensor:
        """Runs the tree into a cache, extends both sequences, drops one, and extends the other.

        The inputs are q, k and v, which like the result are (tokens, heads, dim), and any sinks.
        """
        device = self._device
        plain = self._is_plain("inference_attention")

        def attend(inference: Inference, start: int, stop: int) -> Tensor:
            own = (each[None, start:stop] for each in inputs[:3])
            mask = InferenceMask(inference, window)
            return _without_weights(layer)(*own, *inputs[3:], mask=mask)[0]

        paths, tokens = prompts.paths(), prompts.tokens
        lengths = np.array([len(path) for path in paths])
        cache = KeyValueCache(2, int(lengths.max()) + 2)
        tree = PrefixTree(prompts.ends(), prompts.depths(), device, plain)
        tree.fill(cache, np.repeat([0, 1], lengths), np.concatenate(paths))
        results = [attend(tree, 0, tokens)]
        results.append(attend(NextTokens(cache, lengths, device, plain), tokens, tokens + 2))
        cache.keep([1])
        last = NextTokens(cache, lengths[1:] + 1, device, plain)
        return torch.cat([*results, attend(last, tokens + 2, tokens + 3)])

    def _attend_one_by_one(
        self, layer: DotProduct, window: int, prompts: _TwoPrompts, *inputs: Tensor
    ) -> Tensor:
        """Computes generation's results by training's plain attention, without a tree or cache."""
        result = torch.empty_like(inputs[0])
        tokens = prompts.tokens
        for path, new in zip(prompts.paths(), ([tokens], [tokens + 1, tokens + 2]), strict=True):
            sequence = torch.tensor([*path.tolist(), *new], device=self._device)
            positions = torch.arange(len(sequence), device=self._device)[None]
            mask = self._decoder.make_mask(positions, window, torch.float32)
            own = (each[sequence][None] for each in inputs[:3])
            result[sequence] = _without_weights(layer)(*own, *inputs[3:], mask=mask)[0]
        return result

    def _delta_rule(self) -> Iterator[KernelCase]:
        """Yields a case with the job's own heads, as fla-core tunes its kernels for their number.

        The heads' memories range from a token to several chunks.
        """
        layer = modules_of(self._decoder, DeltaRule)[0]
        sizes, kernel, length = layer.sizes, layer.kernel, self.step.seq_len
        key_heads = sizes.key_heads // (self._dims.tp * self._dims.cp)
        heads = key_heads * sizes.group
        tokens = min(2, self.step.microbatch_size), min(length, _TOKENS + length % _BLOCK)
        positions = torch.arange(tokens[1], device=self._device)[:, None]
        if self._decoder.masks_documents:
            positions = positions % (1 + tokens[1] * _DOCUMENT // _TOKENS)
        rates = 2.0 ** (torch.arange(heads, device=self._device) % 3 * 4 - 8)

        def rule(q: Tensor, k: Tensor, v: Tensor, step: Tensor, beta: Tensor) -> Tensor:
            log_decay = (-rates * F.softplus(step.float())).masked_fill(positions == 0, -math.inf)
            q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
            return kernel(q, k, v, log_decay, beta.float().sigmoid())

        keys, gates = (*tokens, key_heads, sizes.key_dim), (*tokens, heads)
        inputs = self._random_inputs(keys, keys, (*gates, sizes.value_dim), gates, gates)
        yield KernelCase(self._compiled(rule), inputs)

    def _gate_can_fuse(self, step: StepSettings, device: torch.device) -> bool:
        """This takes no notice of `plain_kernels`, so that a fallback has the same cases."""
        fast = step.changed(plain_kernels=[])
        layers = modules_of(self._decoder, FeedForward)
        is_swapped = step.enable_liger or step.enable_float8
        return not is_swapped and any(can_fuse_gate(each, fast, device) for each in layers)

    def _gate(self) -> Iterator[KernelCase]:
        layer = modules_of(self._decoder, FeedForward)[0]
        features, dim = self._weight_shape(layer.gate_proj)
        if not self._has_fused_gate:
            shape = (2, _BLOCK, features)
            yield KernelCase(self._compiled(layer.gated), self._random_inputs(shape, shape))
            return

        def apart(gate_and_up: Tensor, weight: Tensor) -> Tensor:
            return layer.gated(*gate_and_up.chunk(2, dim=-1)) @ weight.T

        fused = partial(gated_linear, activation=layer.activation)
        function = self._compiled(apart if self._is_plain("gate") else fused)
        inputs = self._random_inputs((sum(_ROWS_OF_GROUPS) + 1, 2 * features), (dim, features))
        yield KernelCase(function, inputs)

    def _router(self) -> Iterator[KernelCase]:
        shape = self._weight_shape(modules_of(self._decoder, Gate)[0])
        function = self._compiled(partial(linear_into_float32, plain=self._is_plain("router")))
        yield KernelCase(function, self._random_inputs((2, _BLOCK, shape[1]), shape))

    def _grouped_matmul(self) -> Iterator[KernelCase]:
        matmul = partial(grouped_matmul, plain=self._is_plain("grouped_matmul"))
        outputs, inputs = self.group_shape()
        yield self._of_groups(matmul, (outputs, inputs))
        if self._lora and self._lora.r % 8:  # torch's kernel then leaves the adapters to Triton's.
            yield self._of_groups(matmul, (self._lora.r, inputs))

    def _of_groups(
        self, matmul: Callable[[Tensor, Tensor, Tensor], Tensor], shape: tuple[int, int]
    ) -> KernelCase:
        counts = torch.tensor(_ROWS_OF_GROUPS, device=self._device)
        inputs = self._random_inputs((sum(_ROWS_OF_GROUPS), shape[1]), (len(counts), *shape))
        return KernelCase(self._compiled(lambda x, stack: matmul(x, stack.mT, counts)), inputs)

    def _expert_dispatch(self) -> Iterator[KernelCase]:
        """Yields both directions, each of which is the other's backward pass."""
        model, plain = self._decoder.architecture, self._is_plain("expert_dispatch")
        shuffled = torch.randperm(
            _BLOCK * model.n_active_experts, generator=torch.Generator().manual_seed(0)
        )
        rows = len(shuffled) // 2
        places = torch.where(shuffled < rows, shuffled, -1).view(_BLOCK, -1).to(self._device)
        copy = partial(copy_to_rows, places=places, rows=rows, plain=plain)
        yield KernelCase(copy, self._random_inputs((_BLOCK, model.dim)), has_backward=False)
        add = partial(sum_of_rows, places=places, plain=plain)
        yield KernelCase(add, self._random_inputs((rows, model.dim)), has_backward=False)

    def _float8_matmul(self) -> Iterator[KernelCase]:
        if layer := next(iter(projections(self._decoder).values()), None):
            matmul, shape = layer.matmul, self._weight_shape(layer)
            inputs = self._random_inputs((2, _BLOCK, shape[1]), shape)
            yield KernelCase(self._compiled(lambda x, weight: matmul(x, weight.t())), inputs)
        if stack := next(iter(expert_stacks(self._decoder).values()), None):
            yield self._of_groups(stack.matmul, self.group_shape())

    def _nf4(self) -> Iterator[KernelCase]:
        dim = self._decoder.architecture.dim
        x, matrix = self._random_inputs((_BLOCK, dim), (2 * _BLOCK + 1, dim))
        stored, plain = nf4.quantize(matrix), self._is_plain("nf4")
        yield KernelCase(lambda x: nf4.nf4_matmul(x, stored, len(matrix), True, plain), [x])

    def _loss(self) -> Iterator[KernelCase]:
        """Yields a case with the job's own chunks, whose compiled kernel the job then finds ready.

        It has two chunks if the job has several, so that one is added to the other's gradient.
        """
        vocab, tokens, part = self._loss_shape()
        # With signs alone the logits are exact, and far enough apart for the softmax to count.
        hidden, weight = (each.sign() for each in self._random_inputs((tokens, 64), (vocab, 64)))
        places = torch.arange(tokens, device=self._device)
        labels = torch.where(places % 5 == 4, IGNORED, places * 7919 % vocab)
        factor = torch.full((), 16.0, device=self._device)  # In place of float16's loss scale.
        architecture = self._decoder.architecture
        loss = loss_maker(self._settings, architecture.logit_softcap)(part=part)
        yield KernelCase(partial(loss, labels=labels, factor=factor), [hidden / 2, weight])
        if self._has_reference:  # The objective compares the labels' log-probabilities.
            kernel = label_logits_of(architecture, self._dims, self._settings, self._device)
            yield KernelCase(
                lambda x, head: kernel(x, head, labels).log_probs, [hidden / 2, weight]
            )

    def _loss_shape(self) -> tuple[int, int, VocabularyPart | None]:
        """Returns a rank's size of the vocabulary, the case's tokens, and the vocabulary's part."""
        step, tp = self.step, self._dims.tp
        vocab = self._decoder.architecture.vocab_size
        chunk = loss_chunk(step, self._dims, vocab, has_host_memory_only(self._device))
        tokens = step.microbatch_size * step.seq_len // self._dims.cp // tp
        part = None
        if tp > 1 and step.enable_loss_parallel:
            vocab = -(-vocab // tp)
            tokens *= tp
            part = VocabularyPart(0, vocab, torch.clone)
        return vocab, min(tokens, 2 * chunk if self._is_tuned else _TOKENS), part

    def _is_plain(self, kernel: Kernel) -> bool:
        return kernel in self._settings.plain_kernels

    def _weight_shape(self, layer: Layer) -> tuple[int, int]:
        *_, outputs, inputs = layer.specs["weight"].shape_on_rank(self._dims.tp)
        return math.ceil(outputs), math.ceil(inputs)

    def _compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return compiled(function, self._settings)

    def _random_inputs(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        source = self._device if self._is_tuned else torch.device("cpu")
        generator = torch.Generator(source).manual_seed(0)
        drawn = (torch.randn(shape, generator=generator, device=source) for shape in shapes)
        return [each.to(self.dtype).float().to(self._device) for each in drawn]


def _without_weights(layer: DotProduct) -> Callable[..., Tensor]:
    """Returns the layer's attention as a function that takes any sinks after q, k and v."""
    return layer.attend if layer.has_sinks else layer.forward


def _normalize(x: Tensor, gain: Tensor | None = None, **options: Any) -> Tensor:
    return normalize(x, None if gain is None else gain.float(), **options)
