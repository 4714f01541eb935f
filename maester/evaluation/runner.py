"""Forward passes of the live, sharded model, over tokens that each rank chooses for itself."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.settings import MemorySettings, StepSettings
from maester.distributed.collectives import all_gather
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.evaluation.packing import Row
from maester.hardware.device import end_graph, has_host_memory_only, to_device
from maester.hardware.limits import spare_bytes
from maester.kernels import float8
from maester.kernels.inference import Inference, KeyValueCache, NextTokens, Numbers, PrefixTree
from maester.kernels.loss import capped
from maester.kernels.matmul import upcast
from maester.models.decoder import Decoder
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import chunk, declared, modules_of
from maester.models.layers.recurrence import Recurrence
from maester.parallel.fsdp import free_gathered_weights, keeping_gathered
from maester.parallel.pipeline.links import Links

Consumer = Callable[[slice, Tensor], None]
"""It takes a slice of the wanted tokens, and their float32 logits as (tokens, vocabulary)."""

_CACHE_SHARE = 1 / 4
"""The key-value cache may take this share of the spare memory."""
_GATHERED_SHARE = 1 / 2
"""The weights stay gathered between passes if they fit in this share of the spare memory."""


class Interrupted(Exception):
    """All ranks raise it together, with the number of the request to stop."""


class Runner:
    """Runs the model for likelihoods and generation, in whatever layout it has.

    The work is cut into `shares`. Tensor and pipeline ranks run the same share, and context ranks
    take different ones as data ranks do. A pass needs all ranks for their weights, so one that has
    run out of work keeps making empty passes until all have.
    """

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        world: World,
        step: StepSettings,
        limits: MemorySettings,
        should_stop: Callable[[], int] = lambda: 0,
    ):
        """`should_stop` is asked before each pass, and returns a request to stop or 0."""
        self.model = model
        self.world = world
        self.device = mesh.device
        self._mesh = mesh
        self._limits = limits
        self._should_stop = should_stop
        self._links = Links(model, mesh, step)
        self._is_plain = "inference_attention" in step.plain_kernels

        dims, on_cpu = mesh.dims, has_host_memory_only(mesh.device)
        self.shares = dims.dp * dims.cp
        self.share = mesh.data_rank * dims.cp + mesh.context.get_local_rank()
        self.row_tokens = 2048 if on_cpu else 8192
        self._logits_at_once = 2**23 if on_cpu else 2**27
        for_float8 = float8.size_multiple(step.float8_recipe) if step.enable_float8 else 1
        self._token_multiple = math.lcm(dims.tp, for_float8)
        self._fewest_tokens = 2 if dims.ep > 1 else 1  # Tokens travel to experts in two chunks.

        itemsize = getattr(torch, step.mixed_precision_param).itemsize
        key_widths = (each.widths(dims.tp)[1] for each in modules_of(model, DotProduct))
        self._cache_bytes_per_token = max(1, 2 * itemsize * sum(key_widths))
        self._state_bytes = sum(x.state_bytes(dims.tp) for x in modules_of(model, Recurrence))
        shapes = (each.spec.shape_on_rank(dims.tp) for each in declared(model).values())
        self._weight_bytes = itemsize * sum(map(math.prod, shapes))
        self.cache_tokens = 0
        """A key-value cache may hold this many tokens. `working` sets it."""
        self.state_tokens = 0
        """A sequence's recurrent states take as much of the cache as this many tokens."""
        self.input_features: Tensor | None = None
        """Negative ids stand for these speech features, as in the decoder."""

    @contextmanager
    def working(self) -> Iterator[None]:
        """All ranks enter this block, and in it each makes as many passes as it has work for."""
        own_spare = spare_bytes(self._limits, self.device)
        negated, token_bytes, state_bytes = self.world.all_reduce_max(
            -own_spare, self._cache_bytes_per_token, self._state_bytes
        )
        least_spare = -negated
        cache_bytes = 2 ** int(math.log2(max(1, least_spare * _CACHE_SHARE)))
        self.cache_tokens = int(cache_bytes / token_bytes)
        if not self.model.shares_prefixes:  # Each new token takes a pass over all cached ones.
            self.cache_tokens = self.row_tokens
        self.state_tokens = math.ceil(state_bytes / token_bytes)
        gathers_once = self._weight_bytes < least_spare * _GATHERED_SHARE
        gathered = keeping_gathered(self.model) if gathers_once else nullcontext()
        try:
            # The shapes vary from pass to pass, and the training step's graphs stay as they are.
            with gathered, torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
                nothing = np.zeros(0, np.int64)
                while self.agree(is_busy=False):
                    tree = self._tree(nothing, nothing)
                    self._forward(nothing, nothing, tree, nothing, lambda *_: None)
        finally:
            free_gathered_weights(self.model)

    def agree(self, is_busy: bool) -> bool:
        """Says whether any rank is busy. It raises `Interrupted` if any is asked to stop."""
        any_is_busy, request = self.world.all_reduce_max(is_busy, self._should_stop())
        if request:
            raise Interrupted(int(request))
        return bool(any_is_busy)

    def run_row(
        self, row: Row, wanted: Numbers, consume: Consumer, cache: KeyValueCache | None = None
    ) -> None:
        """Runs a packed row, and gives `consume` the logits at its `wanted` indices.

        A `cache` gets the keys and values of each member's tail, in the row of that number.
        """
        tree = self._tree(row.ends, row.depths)
        if cache:
            rows = np.repeat(row.members, list(map(len, row.tails)))
            tree.fill(cache, rows, np.concatenate(row.tails))
        self._run(row.ids, row.depths, tree, wanted, consume)

    def run_next_tokens(
        self, ids: Numbers, positions: Numbers, cache: KeyValueCache, consume: Consumer
    ) -> None:
        """Runs one more token for each of the cache's rows, and adds it to the cache."""
        inference = NextTokens(cache, positions, self.device, self._is_plain)
        self._run(ids, positions, inference, np.arange(len(ids)), consume)

    def _run(
        self,
        ids: Numbers,
        positions: Numbers,
        inference: Inference,
        wanted: Numbers,
        consume: Consumer,
    ) -> None:
        self.agree(is_busy=True)
        self._forward(ids, positions, inference, wanted, consume)
        end_graph(self.device)

    def sent(self, array: np.ndarray) -> Tensor:
        """Copies an array to the model's device."""
        return to_device(torch.from_numpy(array), self.device)

    def _padded(self, numbers: Numbers) -> Numbers:
        multiple = self._token_multiple
        length = math.ceil(max(self._fewest_tokens, len(numbers)) / multiple) * multiple
        return np.pad(numbers, (0, length - len(numbers)))

    def _tree(self, ends: Numbers, depths: Numbers) -> PrefixTree:
        """Describes a row to attention. Each token of padding becomes a tree of its own."""
        ends = self._padded(ends)
        ends = np.maximum(ends, np.arange(1, len(ends) + 1))
        return PrefixTree(ends, self._padded(depths), self.device, self._is_plain)

    def _forward(
        self,
        ids: Numbers,
        positions: Numbers,
        inference: Inference,
        wanted: Numbers,
        consume: Consumer,
    ) -> None:
        """Makes one pass, and gives `consume` the logits of the `wanted` tokens, part by part."""
        tp, vocab = self._mesh.dims.tp, self.model.architecture.vocab_size
        tensor_group = self._mesh.tensor.get_group().group_name
        part_size = max(64, self._logits_at_once // vocab)
        parts = [slice(start, start + part_size) for start in range(0, len(wanted), part_size)]

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            all_hidden = all_gather(hidden, 1, tensor_group) if tp > 1 else hidden
            wanted_hidden = all_hidden[0, self.sent(wanted)]
            weight = upcast(weight.to(hidden.dtype))
            for part in parts:
                logits = upcast(wanted_hidden[part]) @ weight.T
                if tp > 1:  # The last ranks may have less of the vocabulary than the first.
                    logits = F.pad(logits, (0, chunk(vocab, tp, 0).stop - len(weight)))
                    logits = all_gather(logits, 1, tensor_group)[:, :vocab]
                logits = capped(logits.float(), self.model.architecture.logit_softcap)
                consume(part, self._links.from_last(logits.contiguous()))
            return hidden

        result = self._links.forward(
            self.sent(self._padded(ids))[None],
            self.sent(self._padded(positions))[None],
            lm_head,
            inference=inference,
            features=self.input_features if (ids < 0).any() else None,
        )
        if result is None:  # In a pipeline, the rank with the lm_head sends its logits to the rest.
            for part in parts:
                logits = torch.empty(len(wanted[part]), vocab, device=self.device)
                consume(part, self._links.from_last(logits))
