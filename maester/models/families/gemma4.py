"""Gemma 4's text model.

Its blocks without a window have wider heads. The small sizes give each block an embedding of its
own, and let their last blocks reuse earlier keys and values. The sparse size has experts beside
each dense feed-forward layer.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from maester.config.architecture import Architecture, Option
from maester.errors import UserError
from maester.kernels.attention import Mask
from maester.kernels.norm import normalize
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.hf_rope import local_theta, rope_of, rotary_share
from maester.models.layers.attention import Attention
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.embedding import Embedding
from maester.models.layers.feed_forward import FeedForward, geglu
from maester.models.layers.linear import Linear, residual_std
from maester.models.layers.moe import MoE, Router, Routing
from maester.models.layers.norm import Norm
from maester.models.layers.rope import Rope, rotate
from maester.models.windows import FULL, SLIDING, but_every_nth, number_behind

_OPTIONS: dict[str, Option] = {
    "global_head_dim": 512,
    "num_global_key_value_heads": 0,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


def _number(model: Architecture, option: str) -> int:
    if not 0 <= (value := int(model.options[option])) <= 2**24:
        raise UserError(f"model.options.{option} should be from 0 to {2**24:,}.")
    return value


def _unit(x: Tensor, eps: float) -> Tensor:
    return normalize(x, None, eps, "rmsnorm")


class Gemma4Attention(Attention):
    """Also returns its keys and values, and takes another's if it `reuses`."""

    def __init__(self, model: Architecture, reuses: bool, values_are_keys: bool):
        bias = model.attention_bias
        super().__init__(model.changed(query_pre_attn_scalar=1), Norm, bias, bias)
        self.eps = model.norm_eps
        assert self.q_norm  # Nothing else scales the scores, so a fresh model's gain does.
        self.q_norm.specs["weight"] = replace(
            self.q_norm.specs["weight"], mean=model.head_dim**-0.5
        )
        self.projections = self.projections[: 1 if reuses else 2 if values_are_keys else 3]
        for name in {"k_proj", "v_proj"} - {*self.projections}:
            delattr(self, name)
        if reuses:
            self.k_norm = None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, *given: Tensor) -> Any:
        q, *own = self.project(x)
        q = rotate(self.heads(q, self.q_norm), cos, sin)
        k, v = given or (
            rotate(self.heads(own[0], self.k_norm), cos, sin),
            _unit(self.heads(own[-1], None), self.eps),
        )
        return self.o_proj(self.dot_product(q, k, v, mask).flatten(2)), (k, v)


class Gemma4Router(Router):
    hf_names: Mapping[str, str] = {"gate": "proj"}

    def __init__(self, model: Architecture):
        super().__init__(model)
        self.eps = model.norm_eps
        self.declare("scale", (model.dim,), "gain")
        self.declare("per_expert_scale", (model.n_experts,), "gain", has_fixed_width=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        normed = _unit(x, self.eps) * self.value("scale") * x.size(-1) ** -0.5
        weights, routing = super().forward(normed)
        scales = self.value("per_expert_scale").float().expand(*x.shape[:-1], -1)
        return weights * scales.gather(-1, routing.chosen), routing


class Gemma4MoE(MoE):
    """It takes the residual stream as it is. transformers stores its stacks whole, two as one."""

    hf_names: Mapping[str, str] = {"norm": "pre_feedforward_layernorm_2"}

    def __init__(self, model: Architecture):
        super().__init__(model, Gemma4Router)
        self.norm, self.experts.gated = Norm(model, model.dim), geglu
        self.experts.hf_names = dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")
        for stack in self.experts.children():
            stack.hf_names = {"weight": ""}  # type: ignore[assignment]

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        weights, routing = self.router(x)
        return self.routed(self.norm(x), weights, routing), routing


class Gemma4Block(Block):
    layer_scalar: Tensor

    def __init__(self, model: Architecture, index: int):
        kinds, owners = _kinds(model), model.n_layers - _number(model, "num_kv_shared_layers")
        kind, reuses = kinds[index], index >= owners
        if kind not in kinds[: max(0, owners)]:
            raise UserError(
                f"model.options.num_kv_shared_layers leaves block {index} no keys of its kind to "
                "reuse. Lower it."
            )
        is_full, wide = kind == FULL, 1 + (reuses and bool(model.options["use_double_wide_mlp"]))
        own = _global(model) if is_full else model
        rope = Rope(own.head_dim, model.rope_theta, model.rope_scaling, model.partial_rotary_factor)
        dense = model.changed(ffn_dim=wide * (model.dense_ffn_dim or model.ffn_dim))
        super().__init__(
            model,
            Gemma4Attention(own, reuses, is_full and bool(model.options["attention_k_eq_v"])),
            FeedForward(dense, "gelu_tanh"),
            post_norms=True,
            window=0 if is_full else model.sliding_window,
            rope=rope if is_full else Rope(model.head_dim, model.rope_local_theta),
        )
        self.declare_buffer("layer_scalar", (1,), 1.0)
        self.reuses, self.hf_names = reuses, {**self.hf_names, "moe": ""}
        self.moe = Gemma4MoE(model) if model.n_experts else None
        if self.moe:
            self.post_feedforward_layernorm_1 = Norm(model, model.dim)
            self.post_feedforward_layernorm_2 = Norm(model, model.dim)
        self.own_width = width = _number(model, "hidden_size_per_layer_input")
        if width:
            fixed: Any = {"role": "matrix", "has_fixed_width": True, "std": residual_std(model)}
            self.per_layer_input_gate = Linear(
                model.dim, width, role="matrix", has_fixed_outputs=True
            )
            self.per_layer_projection = Linear(width, model.dim, **fixed)
            self.post_per_layer_input_norm = Norm(model, model.dim)
        shared = (f"keys.{kind}", f"values.{kind}")
        is_last_owner = not self.reuses and kind not in kinds[index + 1 : owners]
        self.reads = shared * self.reuses + (f"input.{index}",) * bool(width)
        self.writes = shared * (is_last_owner and kind in kinds[owners:])

    @property
    def sublayers(self) -> tuple[Layer, ...]:
        return *super().sublayers, *([self.moe] if self.moe else [])

    def compute(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, *read: Tensor) -> Any:
        given, routing = read[: 2 * self.reuses], None
        attended, shared = self.attention(self.attention_norm(x), cos, sin, mask, *given)
        x = x + self.post_attention_norm(attended)
        result = getattr(self, self.ffn_name)(self.ffn_norm(x))
        if self.moe is not None:
            sparse, routing = self.moe(x)
            result = self.post_feedforward_layernorm_1(result)
            result = result + self.post_feedforward_layernorm_2(sparse)
        x = x + self.post_ffn_norm(result)
        if self.own_width:
            own = self.per_layer_projection(geglu(self.per_layer_input_gate(x), read[-1]))
            x = x + self.post_per_layer_input_norm(own)
        return x * self.layer_scalar.to(x.dtype), routing, *shared[: len(self.writes)]


class PerLayerInputs(Layer):
    hf_names: Mapping[str, str] = {
        "tok_embeddings": "embed_tokens_per_layer",
        "projection": "per_layer_model_projection",
        "norm": "per_layer_projection_norm",
    }

    def __init__(self, model: Architecture):
        super().__init__()
        self.width = _number(model, "hidden_size_per_layer_input")
        total = model.n_layers * self.width
        table = model.changed(vocab_size=_rows(model), dim=total, tie_embeddings=False)
        self.tok_embeddings = Embedding(table)
        self.projection = Linear(model.dim, total, role="matrix", has_fixed_outputs=True)
        self.norm = Norm(model, self.width, has_fixed_width=True)

    def forward(self, ids: Tensor, x: Tensor) -> dict[str, Tensor]:
        rows = self.tok_embeddings(ids)[0] * x.new_full((), self.width**0.5)
        projected = (self.projection(x) * x.size(-1) ** -0.5).unflatten(-1, (-1, self.width))
        both = (self.norm(projected) + rows.view(projected.shape)) * 0.5**0.5
        pieces = both.movedim(2, 0).contiguous().unbind()
        # The compiler would make a graph for each offset into a shared tensor.
        return {f"input.{index}": each.clone() for index, each in enumerate(pieces)}


def _rows(model: Architecture) -> int:
    return max(model.vocab_size, _number(model, "vocab_size_per_layer_input"))


def _global(model: Architecture) -> Architecture:
    """As the blocks without a window have it."""
    width = _number(model, "global_head_dim") or model.head_dim
    heads = _number(model, "num_global_key_value_heads") or model.n_kv_heads
    if width % 2 or model.n_heads % heads:
        raise UserError(
            "model.options: global_head_dim must be even, and num_global_key_value_heads must "
            f"divide n_heads ({model.n_heads})."
        )
    return model.changed(head_dim=width, n_kv_heads=heads)


def _layer_types(layers: int, pattern: int) -> list[str]:
    return [*but_every_nth(layers - 1, pattern), FULL]


def _kinds(model: Architecture) -> list[str]:
    if not model.sliding_window:
        raise UserError("gemma4 needs a model.sliding_window.")
    if (kind := model.rope_scaling.rope_type) not in ("default", "linear"):
        raise UserError(f"gemma4 takes no rope_scaling of the type {kind!r}. Take 'linear'.")
    return _layer_types(model.n_layers, model.sliding_window_pattern)


def _global_sizes(config: Table, kinds: list[str]) -> Table:
    """transformers has spelled them in two ways."""
    heads = config["num_global_key_value_heads"] if config["attention_k_eq_v"] else None
    own = {"head_dim": config["global_head_dim"], "num_key_value_heads": heads}
    if (by_layer := config.get("per_layer_config")) is not None:
        tables = {int(index): table for index, table in by_layer.items()}
        usual, own = {key: config[key] for key in own}, tables.get(len(kinds) - 1, {})
        for index, kind in enumerate(kinds):
            is_like = usual | tables.get(index, {}) == usual | (own if kind == FULL else {})
            if not (is_like and own.keys() <= usual.keys()):
                raise UserError("its per_layer_config does more than widen the global heads.")
    heads = own.get("num_key_value_heads")
    return {
        "global_head_dim": own.get("head_dim") or config["head_dim"],
        "num_global_key_value_heads": 0
        if heads in (None, config["num_key_value_heads"])
        else heads,
    }


def _from_hf(config: Table) -> Table:
    if config.get("use_bidirectional_attention") == "all":
        raise UserError("it has use_bidirectional_attention = 'all', and Maester's is causal.")
    given = config.get("layer_types")
    pattern = number_behind(given and [*given[:-1], FULL], 6, _layer_types)
    options = {name: config[name] or usual for name, usual in _OPTIONS.items()}
    options |= _global_sizes(config, _layer_types(config["num_hidden_layers"], pattern))
    rows, vocab = options["vocab_size_per_layer_input"], config["vocab_size"]
    if rows < vocab and options["hidden_size_per_layer_input"]:
        raise UserError("its vocab_size_per_layer_input is smaller than its vocab_size.")
    is_own = rows > vocab and options["hidden_size_per_layer_input"]
    options["vocab_size_per_layer_input"] = rows if is_own else 0
    rope = rope_of(config)
    if rope["rope_type"] != "proportional" and rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("it has a partial_rotary_factor, and its rope_type is not 'proportional'.")
    if rope["rope_type"] == "proportional":
        factor = rope.get("factor", 1)
        rope = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
    experts = {
        "n_experts": config["num_experts"],
        "n_active_experts": config["top_k_experts"],
        "ffn_dim": config["moe_intermediate_size"],
        "dense_ffn_dim": config["intermediate_size"],
    }
    return (experts if config["enable_moe_block"] else {}) | {
        "sliding_window": config["sliding_window"],
        "sliding_window_pattern": pattern,
        "rope_local_theta": local_theta(config, 10_000),
        "rope_scaling": {
            key: rope[key] for key in rope.keys() - {"rope_theta", "partial_rotary_factor"}
        },
        "partial_rotary_factor": rotary_share(config, 1.0),
        "logit_softcap": config["final_logit_softcapping"] or 0,
        "attention_bias": config["attention_bias"],
        "options": options,
    }


def _to_hf(model: Architecture) -> Table:
    if model.router_bias_rate:
        raise UserError("transformers' Gemma 4 has no router bias. Set router_bias_rate = 0.")
    own, full = _global(model), {"rope_type": "proportional", "rope_theta": model.rope_theta}
    full |= {"partial_rotary_factor": model.partial_rotary_factor}
    full |= {"factor": model.rope_scaling.factor} if model.rope_scaling.factor != 1 else {}
    wider = {"head_dim": own.head_dim, "num_key_value_heads": own.n_kv_heads}
    by_layer = {str(index): wider for index, kind in enumerate(_kinds(model)) if kind == FULL}
    needs_by_layer = own.n_kv_heads != model.n_kv_heads and not model.options["attention_k_eq_v"]
    return {
        **model.options,
        "global_head_dim": own.head_dim,
        "num_global_key_value_heads": own.n_kv_heads,
        **({"per_layer_config": by_layer} if needs_by_layer else {}),
        "vocab_size_per_layer_input": _rows(model),
        "sliding_window": model.sliding_window,
        "layer_types": _kinds(model),
        "rope_scaling": ...,
        "rope_theta": ...,
        "rope_parameters": {
            FULL: full,
            SLIDING: {"rope_type": "default", "rope_theta": model.rope_local_theta},
        },
        "final_logit_softcapping": model.logit_softcap or None,
        "attention_bias": model.attention_bias,
        "intermediate_size": model.dense_ffn_dim or model.ffn_dim,
        "enable_moe_block": bool(model.n_experts),
        "num_experts": model.n_experts or None,
        "top_k_experts": model.n_active_experts or None,
        "moe_intermediate_size": model.ffn_dim if model.n_experts else None,
    }


def _is_unused(name: str, model: Architecture) -> bool:
    """The published files have keys' and values' weights also in the blocks that reuse others'."""
    found = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", name)
    is_spare = found and int(found[1]) >= model.n_layers - _number(model, "num_kv_shared_layers")
    return bool(is_spare or re.search(r"audio_tower\.|embed_(audio|vision)\.", name))


def _miniature(model: Architecture) -> Table:
    """If blocks reuse keys and values, two more do so: one with a window, and one without."""
    reusing = 2 if model.options["num_kv_shared_layers"] else 0
    options = {"num_kv_shared_layers": reusing, "vocab_size_per_layer_input": 0}
    return {"n_layers": model.n_layers + reusing, "options": model.options | options}


def _sizes(shape: Table, window: int, length: int, **options: Option) -> Table:
    return shape | {
        "head_dim": 256,
        "vocab_size": 262_144,
        "tie_embeddings": True,
        "norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "partial_rotary_factor": 0.25,
        "logit_softcap": 30,
        "sliding_window": window,
        "max_position_embeddings": length,
        "options": options,
    }


def _small(shape: Table, reusing: int, **options: Option) -> Table:
    own = {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": reusing}
    return _sizes(shape, 512, 131_072, **own | options)


def _large(shape: Table, heads: int) -> Table:
    return _sizes(shape, 1024, 262_144, attention_k_eq_v=True, num_global_key_value_heads=heads)


_DEBUG = _sizes(
    sizes(128, 4, 4, 2, 384), 64, 8192, global_head_dim=64, hidden_size_per_layer_input=16
)
del _DEBUG["vocab_size"]
_DEFAULTS: Table = _OPTIONS | {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "enable_moe_block": False,
    "per_layer_config": None,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    },
    **dict.fromkeys(["final_logit_softcapping", "num_experts", "top_k_experts"], 0),
    "moe_intermediate_size": 0,
}

GEMMA4 = Family(
    flavors={
        "debugmodel": _DEBUG | {"head_dim": 32, "sliding_window_pattern": 2},
        "E2B": _small(sizes(1536, 35, 8, 1, 6144), 20, use_double_wide_mlp=True)
        | {"sliding_window_pattern": 5},
        "E4B": _small(sizes(2560, 42, 8, 2, 10_240), 18),
        "26B-A4B": _large(sizes(2816, 30, 16, 8, 704), 2)
        | {"dense_ffn_dim": 2112, "n_experts": 128, "n_active_experts": 8}
        | {"router_aux_loss_coef": 0.001},
        "31B": _large(sizes(5376, 60, 32, 16, 21_504), 4),
    },
    block=Gemma4Block,
    block_inputs=lambda model: (
        PerLayerInputs(model) if model.options["hidden_size_per_layer_input"] else None
    ),
    miniature=_miniature,
    scaled_embeddings=True,
    own_sizes=frozenset(
        {"sliding_window", "sliding_window_pattern", "rope_local_theta", "partial_rotary_factor"}
        | {"attention_bias", "logit_softcap", "dense_ffn_dim", "n_experts", "n_active_experts"}
        | {"router_aux_loss_coef", "router_bias_rate"}
    ),
    options=_OPTIONS,
    hf=HfFormat(
        class_name="Gemma4ForCausalLM",
        model_types=("gemma4_text", "gemma4"),
        defaults=_DEFAULTS,
        constants={"hidden_activation": "gelu_pytorch_tanh"},
        read_sizes=_from_hf,
        write_sizes=_to_hf,
        is_unused=_is_unused,
    ),
)

FAMILIES = {"gemma4": GEMMA4}
