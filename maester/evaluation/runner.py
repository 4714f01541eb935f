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
from maester.parallel.fsdp import free_gathered_weights, keeping_gathered
from maester.parallel.pipeline.links import Links

Consumer = Callable[[slice, Tensor], None]
"""Takes which of the wanted tokens come next, and their float32 logits."""


class Interrupted(Exception):
    """All ranks raise it together, with the number of the request to stop."""


class Runner:
    """Tensor and pipeline ranks run the same tokens. Context ranks work as data ranks do.

    A pass needs all ranks for their weights, so one that has run out of work keeps
    making empty passes until all have.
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
        """`should_stop` is asked before each pass."""
        self.model, self.world, self.device = model, world, mesh.device
        self._mesh, self._limits, self._should_stop = mesh, limits, should_stop
        self._links = Links(model, mesh, step)
        dims, on_cpu = mesh.dims, has_host_memory_only(mesh.device)
        self.shares = dims.dp * dims.cp
        self.share = mesh.data_rank * dims.cp + mesh.context.get_local_rank()
        self.row_tokens = 2048 if on_cpu else 8192
        self._logits = 2**23 if on_cpu else 2**27
        self._multiple = math.lcm(dims.tp, float8.MULTIPLE if step.enable_float8 else 1)
        self._fewest = 2 if dims.ep > 1 else 1  # Tokens travel to a stack in two chunks.
        itemsize = getattr(torch, step.mixed_precision_param).itemsize
        widths = (each.widths(dims.tp)[1] for each in modules_of(model, DotProduct))
        self._token_bytes = 2 * itemsize * sum(widths)
        shapes = (each.spec.shape_on_rank(dims.tp) for each in declared(model).values())
        self._weight_bytes = itemsize * sum(map(math.prod, shapes))
        self._is_plain = "inference_attention" in step.plain_kernels
        self.cache_tokens = 0
        self.input_features: Tensor | None = None
        """What negative ids stand for, as in the decoder."""

    @contextmanager
    def working(self) -> Iterator[None]:
        """All ranks enter it, and in it each makes as many passes as it has work for. A quarter
        of the spare memory is for the cache, and half may hold the gathered weights."""
        spare = spare_bytes(self._limits, self.device)
        negative, token_bytes = self.world.all_reduce_max(-spare, self._token_bytes)
        self.cache_tokens = int(2 ** int(math.log2(max(1, -negative / 4))) / token_bytes)
        gathers_once = self._weight_bytes < -negative / 2
        kept = keeping_gathered(self.model) if gathers_once else nullcontext()
        try:
            # The shapes vary from pass to pass, and the training step's graphs stay as they are.
            with kept, torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
                nothing = np.zeros(0, np.int64)
                while self.agree(False):
                    tree = self._tree(nothing, nothing)
                    self._forward(nothing, nothing, tree, nothing, lambda *_: None)
        finally:
            free_gathered_weights(self.model)

    def agree(self, is_busy: bool) -> bool:
        """Whether any rank is. Raises `Interrupted`."""
        busy, stops = self.world.all_reduce_max(is_busy, self._should_stop())
        if stops:
            raise Interrupted(int(stops))
        return bool(busy)

    def run_row(
        self, row: Row, wanted: Numbers, consume: Consumer, cache: KeyValueCache | None = None
    ) -> None:
        """`wanted` are places in the row. The `cache` gets each member's tail, by its number."""
        tree = self._tree(row.ends, row.depths)
        if cache:
            rows = np.repeat(row.members, list(map(len, row.tails)))
            tree.fill(cache, rows, np.concatenate(row.tails))
        self.run(row.ids, row.depths, tree, wanted, consume)

    def run_next_tokens(
        self, ids: Numbers, positions: Numbers, cache: KeyValueCache, consume: Consumer
    ) -> None:
        """Run one more token for each of the cache's rows, and add it to the cache."""
        how = NextTokens(cache, positions, self.device, self._is_plain)
        self.run(ids, positions, how, np.arange(len(ids)), consume)

    def run(
        self, ids: Numbers, positions: Numbers, how: Inference, wanted: Numbers, consume: Consumer
    ) -> None:
        self.agree(True)
        self._forward(ids, positions, how, wanted, consume)
        end_graph(self.device)

    def sent(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)

    def _padded(self, numbers: Numbers) -> Numbers:
        length = -(-max(self._fewest, len(numbers)) // self._multiple) * self._multiple
        return np.pad(numbers, (0, length - len(numbers)))

    def _tree(self, ends: Numbers, depths: Numbers) -> PrefixTree:
        """A token of padding is a tree of its own."""
        ends = self._padded(ends)
        ends = np.maximum(ends, np.arange(1, len(ends) + 1))
        return PrefixTree(ends, self._padded(depths), self.device, self._is_plain)

    def _forward(
        self, ids: Numbers, positions: Numbers, how: Inference, wanted: Numbers, consume: Consumer
    ) -> None:
        ranks, vocab = self._mesh.dims.tp, self.model.architecture.vocab_size
        group, size = self._mesh.tensor.get_group().group_name, max(64, self._logits // vocab)
        parts = [slice(start, start + size) for start in range(0, len(wanted), size)]

        def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
            tokens = all_gather(hidden, 1, group) if ranks > 1 else hidden
            tokens, weight = tokens[0, self.sent(wanted)], upcast(weight.to(hidden.dtype))
            for part in parts:
                logits = upcast(tokens[part]) @ weight.T
                if ranks > 1:
                    logits = F.pad(logits, (0, chunk(vocab, ranks, 0).stop - len(weight)))
                    logits = all_gather(logits, 1, group)[:, :vocab]
                logits = capped(logits.float(), self.model.architecture.logit_softcap)
                consume(part, self._links.from_last(logits.contiguous()))
            return hidden

        own_ids, places = (self.sent(self._padded(each))[None] for each in (ids, positions))
        features = self.input_features if (ids < 0).any() else None
        if self._links.forward(own_ids, places, lm_head, inference=how, features=features) is None:
            for part in parts:
                logits = torch.empty(len(wanted[part]), vocab, device=self.device)
                consume(part, self._links.from_last(logits))
