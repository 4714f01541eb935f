"""Maester's layers that hold the weights of transformers' modules, and how those get them back.

A module's parameter becomes a property, which asks the holder for its value. So the module sees it
gathered and cast, and in its own shape, however the holder stores it.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maester.models.decoder import DropoutSeeds
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer, declared, modules_of
from maester.models.layers.block import Block
from maester.models.layers.footprint import Footprint, Workload
from maester.models.layers.linear import Linear


class Holder(Layer):
    """Stands for one of transformers' modules in the tree of layers, under the same name."""

    def __init__(self) -> None:
        Layer.__init__(self)
        self.hf_names: dict[str, str] = {}

    def own_name(self, name: str) -> str:
        """Returns the name that a part has here, which differs only if `Layer` has taken it."""
        is_taken = name in vars(self) or hasattr(type(self), name)
        own = f"{name}_" if is_taken else name
        self.hf_names[own] = name
        return own

    def below(self, path: Iterable[str]) -> "Holder":
        """Returns the holder at the end of a path of transformers' names, and makes any between."""
        holder: Any = self
        for name in path:
            own = holder.own_name(name)
            if own not in holder._modules:
                holder.add_module(own, Holder())
            holder = holder.get_submodule(own)
        return holder


class Precision:
    """Holds the working precision. The decoder and all that it lends share one of these."""

    dtype = torch.float32


class Arrangement(NamedTuple):
    """Says how a module has a tensor that is stored as (outputs, inputs), or in one dimension."""

    shape: tuple[int, ...]
    is_transposed: bool

    def as_in_module(self, stored: Tensor) -> Tensor:
        return stored.mT if self.is_transposed else stored.view(self.shape)

    def as_stored(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor.mT if self.is_transposed else tensor.reshape(shape)


class Held:
    """Says where one of a module's tensors is kept, and gives it back as the module had it."""

    def __init__(
        self,
        holder: nn.Module,
        child: str | None,
        key: str,
        like: Tensor,
        is_transposed: bool = False,
    ):
        """The tensor is the `key` of the holder, or of its `child`, which LoRA may replace."""
        self.holder, self.child, self.key = holder, child, key
        self.arrangement = Arrangement(tuple(like.shape), is_transposed)
        self.is_float32 = False
        self.precision: Precision | None = None
        """If this is set, the tensor is a buffer that is cast to it."""

    @property
    def layer(self) -> Any:
        return self.holder if self.child is None else self.holder._modules[self.child]

    def value(self) -> Tensor:
        layer = self.layer
        value = layer.value(self.key) if self.key in layer.specs else getattr(layer, self.key)
        if self.precision:
            value = value.to(self.precision.dtype)
        return self.arrangement.as_in_module(value.float() if self.is_float32 else value)

    def as_stored(self, tensor: Tensor) -> Tensor:
        spec = self.layer.specs.get(self.key)
        return self.arrangement.as_stored(tensor, spec.shape if spec else (-1,))


class Withheld(Held):
    """Stands for a weight that only its layer may compute with, such as the embedding.

    Modules ask such weights for their type, shape and device. Any use of the values gives NaN.
    """

    def value(self) -> Tensor:
        assert self.precision
        device = getattr(self.layer, self.key).device
        unknown = torch.full((), torch.nan, dtype=self.precision.dtype, device=device)
        return unknown.expand(self.arrangement.shape)


class ProjectionWeight(Withheld):
    """A GPU's fused kernels may read a projection's weight, which is right unless it has LoRA."""

    def value(self) -> Tensor:
        if type(self.layer) is not Linear:
            return super().value()
        return self.arrangement.as_in_module(self.layer.value(self.key))


def lend(module: nn.Module, held: dict[str, Held], base: type | None = None) -> None:
    """Replaces those tensors of the module by properties. `base` overrides its torch base class."""
    for name in held:
        delattr(module, name)
    vars(module)["held"] = held
    module.__class__ = _lending_class(type(module), tuple(held), base)


@cache
def _lending_class(kind: type, names: tuple[str, ...], base: type | None) -> type:
    """Modules of one class get one subclass, so that their blocks share a compiled graph."""

    def lent(name: str) -> property:
        return property(lambda module: module.held[name].value())

    if base is None:
        bases: tuple[type, ...] = (kind,)
    elif issubclass(base, kind):
        bases = (base,)
    else:
        bases = (kind, base) if issubclass(kind, base.__mro__[1]) else (base, kind)
    members = {"__module__": kind.__module__, **{name: lent(name) for name in names}}
    return type(kind.__name__, bases, members)


class LentEmbedding(nn.Embedding):
    """Looks tokens up in the decoder's table. A subclass that scales them still does so."""

    look_up: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        rows = self.look_up(input)
        if self.padding_idx is None:
            return rows
        return torch.where((input == self.padding_idx)[..., None], rows.detach(), rows)


class ReachedHead(Exception):
    """Ends the module's pass before it makes logits. Its argument is the lm_head's input."""


class LentHead(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        raise ReachedHead(input)


class LentProjection(nn.Linear):
    """Calls the `Linear` that has its weight, or whatever LoRA has put in that one's place."""

    held: dict[str, Held]
    dropout_seeds: DropoutSeeds

    def forward(self, input: Tensor) -> Tensor:
        layer, seeds = self.held["weight"].layer, self.dropout_seeds.per_token
        if seeds is None or input.ndim == 3:
            return layer(input)
        return layer(input.unflatten(0, seeds.shape)).flatten(0, 1)


class BlockCall:
    """Carries a block's arguments past FSDP2, which would copy a dict that blocks write to."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_positional: bool):
        self.args, self.kwargs, self.is_positional = args, kwargs, is_positional
        self.dropout_seeds: Tensor | None = None
        """A microbatch that takes several passes has other seeds in each."""


class BackendBlock(Holder, Block):
    """Holds the weights of one of transformers' layers, and runs it when the model calls that."""

    def __init__(self, layer: nn.Module, dim: int, dropout_seeds: DropoutSeeds):
        super().__init__()
        self.dim = dim
        self.window = 0
        self.is_recurrent = False
        self.split_backward = None
        self._wrapped = self.compute
        self.dropout_seeds = dropout_seeds
        self.seeds_of_pass: Tensor | None = None
        self.may_be_unused: list[Held] = []
        self.score_heads = 0
        """Attention of this many heads keeps its whole square of scores."""
        vars(self)["hf_layer"] = layer  # As a submodule it would be a second way to the weights.
        layer.forward = self._called

    @property
    def sublayers(self) -> tuple[Layer, ...]:
        return ()

    def _called(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop("hidden_states")
        call = BlockCall(args[1:], kwargs, is_positional=bool(args))
        call.dropout_seeds = self.seeds_of_pass
        return self(x, call)

    def forward(self, x: Tensor, call: BlockCall) -> Any:  # type: ignore[override]
        """Takes the hidden states, and returns whatever transformers' layer does."""
        return self._wrapped(x, call)

    def compute(self, x: Tensor, call: BlockCall) -> Any:  # type: ignore[override]
        if call.dropout_seeds is not None:
            self.dropout_seeds.per_token = call.dropout_seeds
        x = with_zero_gradients(x, self.may_be_unused)
        layer: Any = self.hf_layer
        if call.is_positional:
            return type(layer).forward(layer, x, *call.args, **call.kwargs)
        return type(layer).forward(layer, hidden_states=x, **call.kwargs)

    def footprint(self, work: Workload) -> Footprint:
        """Estimates from the shapes of the weights, as the layer's code is not known."""
        size = work.matmul_itemsize
        inputs = outputs = widest = 0.0
        for each in declared(self).values():
            if each.spec.role in ("projection", "matrix", "stack") and not each.spec.is_added:
                *experts, rows, columns = each.spec.shape
                copies = each.spec.active_share * (experts[0] if experts else 1)
                # Projections of the residual stream share a norm's result, which is counted below.
                inputs += copies * columns if experts or columns != self.dim else 0
                outputs += copies * rows
                widest = max(widest, copies * (rows + columns))
        norms = self.dim * (3 * work.itemsize if work.is_compiled else 2 * (8 + work.itemsize))
        # Uncompiled, the steps between two matmuls save about as much again as the second does.
        between = inputs if work.is_compiled else 2 * inputs
        scores = self.score_heads * work.length * (4 + size)
        attended = sum(x.heads * x.head_dim for x in modules_of(self, DotProduct))
        return Footprint(
            saved=(between + outputs) * size + norms + scores,
            saved_selectively=(outputs / 2 + self.dim + attended) * size,
            temporary=2 * widest * size + 2 * scores,
        )


def with_zero_gradients(x: Tensor, tensors: list[Held]) -> Tensor:
    """Returns x, in a graph that gives each of the parameters a gradient.

    All ranks must reduce the same gradients, also if a rank's tokens have left an expert unused.
    """
    if not (tensors and torch.is_grad_enabled()):
        return x
    values = [each.layer.value(each.key) for each in tensors]
    nothing = [each[:0].sum().to(x.dtype) for each in values if each.requires_grad]
    return x + torch.stack(nothing).sum() if nothing else x
