"""Moves the tensors of transformers' module into Maester's layers, each with its role."""

import re
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from maester.models.backend import starting_weights
from maester.models.backend.anatomy import Anatomy, is_transposed_linear
from maester.models.backend.holders import (
    BackendBlock,
    Held,
    Holder,
    LentEmbedding,
    LentHead,
    LentProjection,
    ProjectionWeight,
    Withheld,
    lend,
)
from maester.models.backend.interfaces import OURS, stacks_of
from maester.models.backend.modules import float32_tensors, named_tensors, owner_of
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Declared
from maester.models.layers.embedding import Embedding, LMHead
from maester.models.layers.linear import GroupedLinear, Linear
from maester.models.layers.parameters import Role

if TYPE_CHECKING:
    from maester.models.backend.decoder import BackendDecoder

_IN_A_LIST = re.compile(r"experts?\.(\w+_)?\d+\.")


class Adoption:
    """Gives a decoder that has no layers yet the tensors of its module."""

    def __init__(self, decoder: "BackendDecoder", anatomy: Anatomy):
        self._decoder = decoder
        self._module = decoder.module
        self._anatomy = anatomy
        self._blocks = dict(zip(anatomy.blocks, decoder.backend_blocks, strict=True))
        self._tensors = named_tensors(self._module)
        self._uses = Counter(map(id, self._tensors.values()))
        self._in_float32 = float32_tensors(decoder.config)
        self._distributions = starting_weights.distributions(decoder.config)
        self._held: dict[int, Held] = {}
        self._bases: dict[nn.Module, type] = {}

    def run(self) -> None:
        self._adopt_tables()
        self._adopt_attention()
        stored = self._module.state_dict().keys()
        lent: dict[nn.Module, dict[str, Held]] = {}
        for name, tensor in self._tensors.items():
            owner, key = owner_of(self._module, name)
            if name not in stored:
                if tensor.is_floating_point() and name not in self._in_float32:
                    self._decoder.cast_buffers.append((owner, key))
                continue
            if id(tensor) not in self._held:
                self._held[id(tensor)] = self._adopt(name, tensor)
            self._decoder.held[name] = lent.setdefault(owner, {})[key] = self._held[id(tensor)]
        for owner, held in lent.items():
            lend(owner, held, self._bases.get(owner))

    def _adopt_tables(self) -> None:
        """The embedding and the lm_head become those that every decoder has."""
        decoder, module = self._decoder, self._module
        table, head = module.get_input_embeddings(), module.get_output_embeddings()
        paths = {each: path for path, each in module.named_modules()}
        layers = {"tok_embeddings": (table, Embedding)}
        if head.weight is not table.weight:
            layers["output"] = (head, LMHead)
        for own_name, (layer, kind) in layers.items():
            rows, width = layer.weight.shape
            decoder.add_module(
                own_name, kind(decoder.architecture.changed(vocab_size=rows, dim=width))
            )
            decoder.hf_names[own_name] = paths[layer]
            held = self._held[id(layer.weight)] = Withheld(
                decoder, own_name, "weight", layer.weight
            )
            held.precision = decoder.precision
            first_name = next(x for x, each in self._tensors.items() if each is layer.weight)
            self._set_start(first_name, held)
        for each in paths:
            if isinstance(each, nn.Embedding) and each.weight is table.weight:
                self._bases[each] = LentEmbedding
                vars(each)["look_up"] = decoder.look_up
        self._bases[head] = LentHead

    def _adopt_attention(self) -> None:
        """Gives each attention a `DotProduct`, which counts its FLOPs even if it is unused."""
        decoder, sizes = self._decoder, self._decoder.architecture
        for path, call in self._anatomy.attention.items():
            kv_heads = sizes.n_kv_heads if call.shares_heads else sizes.n_heads
            layer = DotProduct(sizes.changed(head_dim=call.head_dim, n_kv_heads=kv_heads))
            layer.scale = call.scale
            block, holder = self._holder_of(path)
            holder.dot_product = vars(self._module.get_submodule(path))["dot_product_layer"] = layer
            if block and call.is_windowed:
                block.window = sizes.sliding_window
        if decoder.form.attention == "eager":
            for block in self._blocks.values():
                block.score_heads = sizes.n_heads

    def _holder_of(self, path: str, is_shared: bool = False) -> tuple[BackendBlock | None, Holder]:
        """Returns the block that a module is in, if any, and the module's holder.

        What several modules share is held outside the blocks, and so stays gathered for them all.
        """
        for name, block in self._blocks.items():
            if not is_shared and f"{path}.".startswith(f"{name}."):
                return block, block.below(filter(None, path.removeprefix(name).split(".")))
        return None, self._decoder.rest.below(filter(None, path.split(".")))

    def _adopt(self, name: str, tensor: Tensor) -> Held:
        path, _, key = name.rpartition(".")
        if not tensor.requires_grad:
            return self._adopt_buffer(name, tensor)
        like = self._anatomy.in_tiny_copy(name)
        is_shared = self._uses[id(tensor)] > 1
        if (
            like.rpartition(".")[0] in self._anatomy.projections
            and not (is_shared or _IN_A_LIST.search(name))
            and f"{path}.weight" not in self._in_float32
        ):
            held = self._adopt_projection(path, key)
            block = None
        else:
            block, holder = self._holder_of(path, is_shared)
            held = self._adopt_parameter(name, tensor, holder)
        self._set_start(name, held)
        if like in self._anatomy.idle or _IN_A_LIST.search(name):
            if block:
                block.may_be_unused.append(held)
            else:  # Such as a vision tower, which weight decay must leave alone.
                Declared(held.layer, held.key).parameter.requires_grad_(False)
        return held

    def _adopt_buffer(self, name: str, tensor: Tensor) -> Held:
        """Keeps what has no gradient, such as a router's bias, whole on every rank."""
        path, _, key = name.rpartition(".")
        _, holder = self._holder_of(path, self._uses[id(tensor)] > 1)
        own = holder.own_name(key)
        start: Any = tensor.flatten()
        if tensor.is_meta or tensor.isnan().any():
            mean, std = self._anatomy.constants[self._anatomy.in_tiny_copy(name)]
            start = self._drawn(name)(0).flatten() if std and tensor.is_meta else mean
        holder.declare_buffer(own, (tensor.numel(),), start)
        held = Held(holder, None, own, tensor)
        if not tensor.is_floating_point():
            holder.register_buffer(own, holder.get_buffer(own).to(tensor.dtype))
        elif name not in self._in_float32:
            held.precision = self._decoder.precision
        return held

    def _adopt_projection(self, path: str, key: str) -> Held:
        parent, _, last = path.rpartition(".")
        _, holder = self._holder_of(parent)
        own = holder.own_name(last)
        module: Any = self._module.get_submodule(path)
        is_transposed = is_transposed_linear(module)
        if key == "bias":
            return Held(holder, own, key, module.bias)
        outputs, inputs = module.weight.mT.shape if is_transposed else module.weight.shape
        holder.add_module(own, Linear(inputs, outputs, bias=module.bias is not None))
        self._bases[module] = LentProjection
        module.dropout_seeds = self._decoder.dropout_seeds
        held = ProjectionWeight(holder, own, key, module.weight, is_transposed)
        held.precision = self._decoder.precision
        return held

    def _adopt_parameter(self, name: str, tensor: Tensor, holder: Holder) -> Held:
        """Stores matrices as (outputs, inputs), and all else in one dimension, away from Muon."""
        owner, key = owner_of(self._module, name)
        sizes, own = self._decoder.architecture, holder.own_name(key)
        is_stack = key in stacks_of(owner)
        is_transposed = bool(owner.is_transposed) if is_stack else is_transposed_linear(owner)
        is_transposed &= tensor.ndim > 1
        shape = tuple((tensor.mT if is_transposed else tensor).shape)
        is_matrix = is_stack or self._anatomy.in_tiny_copy(name) in self._anatomy.matrices
        is_routed = (tensor.ndim == 3 and shape[0] == sizes.n_experts) or _IN_A_LIST.search(name)
        share = sizes.n_active_experts / sizes.n_experts if is_routed and sizes.n_experts else 1.0
        if is_stack and self._decoder.form.experts == OURS:
            layer = GroupedLinear(shape[0], shape[2], shape[1], "replicate", active_share=share)
            layer.hf_names = {"weight": ""}
            holder.add_module(own, layer)
            held = Held(holder, own, "weight", tensor, is_transposed)
        else:
            role: Role
            if isinstance(owner, nn.Embedding) and key == "weight":
                role = "embedding"
            elif is_matrix and tensor.ndim in (2, 3):
                role = "matrix" if tensor.ndim == 2 else "stack"
            else:
                is_gain = key == "weight" and tensor.ndim == 1
                role = "gain" if is_gain else "bias" if key == "bias" else "vector"
                shape = (tensor.numel(),)
            holder.declare(own, shape, role, active_share=share)
            held = Held(holder, None, own, tensor, is_transposed)
        held.is_float32 = name in self._in_float32
        return held

    def _set_start(self, name: str, held: Held) -> None:
        parameter = Declared(held.layer, held.key)
        unset = self._anatomy.constants[self._anatomy.in_tiny_copy(name)]
        distribution = self._distributions.get(name, unset)
        mean, std = distribution or unset
        parameter.change(mean=mean, std=std)
        if distribution is None:
            drawn = self._drawn(name)
            parameter.change(draw=lambda seed: held.as_stored(drawn(seed)))

    def _drawn(self, name: str) -> Any:
        unset = self._anatomy.constants[self._anatomy.in_tiny_copy(name)]
        return partial(starting_weights.draw, self._decoder.config, name, unset)
