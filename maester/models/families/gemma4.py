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
from maester.kernels.gate import geglu
from maester.kernels.norm import normalize
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.hf_rope import local_theta, rope_of, rotary_share
from maester.models.layers.attention import Attention
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.embedding import Embedding
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import Linear, residual_std
from maester.models.layers.moe import MoE, Router, Routing
from maester.models.layers.norm import Norm
from maester.models.layers.rope import Rope, rotate
from maester.models.windows import FULL, SLIDING, periodic_layer_types, window_pattern_of

_OPTIONS: dict[str, Option] = {
    "global_head_dim": 512,
    "num_global_key_value_heads": 0,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


def _int_option(model: Architecture, option: str) -> int:
    value = int(model.options[option])
    if not 0 <= value <= 2**24:
        raise UserError(f"model.options.{option} should be from 0 to {2**24:,}.")
    return value


def _rms_normalize(x: Tensor, eps: float) -> Tensor:
    return normalize(x, None, eps, "rmsnorm")


class Gemma4Attention(Attention):
    """Returns its keys and values beside its result, so that later blocks can reuse them.

    With `reuses_kv` it has no keys and values of its own, and is given an earlier block's. With
    `values_are_keys`, one projection makes both.
    """

    def __init__(self, model: Architecture, reuses_kv: bool, values_are_keys: bool):
        bias = model.attention_bias
        unscaled = model.changed(query_pre_attn_scalar=1)
        super().__init__(unscaled, qk_norm=Norm, bias=bias, output_bias=bias)
        self.eps = model.norm_eps
        assert self.q_norm  # Nothing else scales the scores, so a fresh model's gain does.
        self.q_norm.specs["weight"] = replace(
            self.q_norm.specs["weight"], mean=model.head_dim**-0.5
        )
        if reuses_kv:
            self.projections = ("q_proj",)
            del self.k_proj, self.v_proj
            self.k_norm = None
        elif values_are_keys:
            self.projections = ("q_proj", "k_proj")
            del self.v_proj

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, *reused_kv: Tensor) -> Any:
        q, *own_kv = self.project(x)
        q = rotate(self.heads(q, self.q_norm), cos, sin)
        if reused_kv:
            k, v = reused_kv
        else:
            k = rotate(self.heads(own_kv[0], self.k_norm), cos, sin)
            v = _rms_normalize(self.heads(own_kv[-1], None), self.eps)
        return self.o_proj(self.dot_product(q, k, v, mask).flatten(2)), (k, v)


class Gemma4Router(Router):
    """Normalizes its own input, and multiplies each expert's weight by a learned scale."""

    hf_names: Mapping[str, str] = {"gate": "proj"}

    def __init__(self, model: Architecture):
        super().__init__(model)
        self.eps = model.norm_eps
        self.declare("scale", (model.dim,), "gain")
        self.declare("per_expert_scale", (model.n_experts,), "gain", has_fixed_width=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        normed = _rms_normalize(x, self.eps) * self.value("scale") * x.size(-1) ** -0.5
        weights, routing = super().forward(normed)
        scales = self.value("per_expert_scale").float().expand(*x.shape[:-1], -1)
        return weights * scales.gather(-1, routing.chosen), routing


class Gemma4MoE(MoE):
    """Takes the residual stream before any norm, as the router and the experts have their own.

    transformers stores all experts in one tensor, with `gate_proj` and `up_proj` joined.
    """

    hf_names: Mapping[str, str] = {"norm": "pre_feedforward_layernorm_2"}

    def __init__(self, model: Architecture):
        super().__init__(model, Gemma4Router)
        self.norm = Norm(model, model.dim)
        self.experts.gated = geglu
        self.experts.hf_names = dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")
        for stack in self.experts.children():
            stack.hf_names = {"weight": ""}  # type: ignore[assignment]

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        weights, routing = self.router(x)
        return self.routed(self.norm(x), weights, routing), routing


class Gemma4Block(Block):
    layer_scalar: Tensor

    def __init__(self, model: Architecture, index: int):
        layer_types = _layer_types_of(model)
        layer_type = layer_types[index]
        first_reusing = model.n_layers - _int_option(model, "num_kv_shared_layers")
        if layer_type not in layer_types[: max(0, first_reusing)]:
            raise UserError(
                f"model.options.num_kv_shared_layers leaves block {index} no keys of its kind to "
                "reuse. Lower it."
            )
        reuses_kv = index >= first_reusing
        if layer_type == FULL:
            wider = _global_architecture(model)
            values_are_keys = bool(model.options["attention_k_eq_v"])
            attention = Gemma4Attention(wider, reuses_kv, values_are_keys)
            window = 0
            rope = Rope(
                wider.head_dim, model.rope_theta, model.rope_scaling, model.partial_rotary_factor
            )
        else:
            attention = Gemma4Attention(model, reuses_kv, values_are_keys=False)
            window = model.sliding_window
            rope = Rope(model.head_dim, model.rope_local_theta)
        ffn_dim = model.dense_ffn_dim or model.ffn_dim
        if reuses_kv and model.options["use_double_wide_mlp"]:
            ffn_dim *= 2
        feed_forward = FeedForward(model.changed(ffn_dim=ffn_dim), "gelu_tanh")
        super().__init__(model, attention, feed_forward, post_norms=True, window=window, rope=rope)
        self.declare_buffer("layer_scalar", (1,), 1.0)
        self.reuses_kv = reuses_kv
        self.hf_names = {**self.hf_names, "moe": ""}

        self.moe = Gemma4MoE(model) if model.n_experts else None
        if self.moe:
            self.post_feedforward_layernorm_1 = Norm(model, model.dim)
            self.post_feedforward_layernorm_2 = Norm(model, model.dim)

        # The last block of each type that has keys and values hands them to those that have none.
        kv_names = (f"keys.{layer_type}", f"values.{layer_type}")
        is_last_with_kv = layer_type not in layer_types[index + 1 : first_reusing]
        if reuses_kv:
            self.reads = kv_names
        elif is_last_with_kv and layer_type in layer_types[first_reusing:]:
            self.writes = kv_names

        self.per_layer_dim = _int_option(model, "hidden_size_per_layer_input")
        if self.per_layer_dim:
            self.reads += (f"input.{index}",)
            self.per_layer_input_gate = Linear(
                model.dim, self.per_layer_dim, role="matrix", has_fixed_outputs=True
            )
            self.per_layer_projection = Linear(
                self.per_layer_dim,
                model.dim,
                role="matrix",
                has_fixed_width=True,
                std=residual_std(model),
            )
            self.post_per_layer_input_norm = Norm(model, model.dim)

    @property
    def sublayers(self) -> tuple[Layer, ...]:
        return (*super().sublayers, self.moe) if self.moe else super().sublayers

    def compute(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, *read: Tensor) -> Any:
        """`read` has any reused keys and values, and then any per-layer input."""
        reused_kv = read[:2] if self.reuses_kv else ()
        attended, kv = self.attention(self.attention_norm(x), cos, sin, mask, *reused_kv)
        x = x + self.post_attention_norm(attended)
        result = getattr(self, self.ffn_name)(self.ffn_norm(x))
        routing = None
        if self.moe is not None:
            from_experts, routing = self.moe(x)
            result = self.post_feedforward_layernorm_1(result)
            result = result + self.post_feedforward_layernorm_2(from_experts)
        x = x + self.post_ffn_norm(result)
        if self.per_layer_dim:
            per_layer = self.per_layer_projection(geglu(self.per_layer_input_gate(x), read[-1]))
            x = x + self.post_per_layer_input_norm(per_layer)
        written = kv if self.writes else ()
        return x * self.layer_scalar.to(x.dtype), routing, *written


class PerLayerInputs(Layer):
    """Makes each block's own embedding of the tokens, (batch, length, width), by its name."""

    hf_names: Mapping[str, str] = {
        "tok_embeddings": "embed_tokens_per_layer",
        "projection": "per_layer_model_projection",
        "norm": "per_layer_projection_norm",
    }

    def __init__(self, model: Architecture):
        super().__init__()
        self.width = _int_option(model, "hidden_size_per_layer_input")
        total = model.n_layers * self.width
        table = model.changed(
            vocab_size=_per_layer_vocab_size(model), dim=total, tie_embeddings=False
        )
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


def _per_layer_vocab_size(model: Architecture) -> int:
    return max(model.vocab_size, _int_option(model, "vocab_size_per_layer_input"))


def _global_architecture(model: Architecture) -> Architecture:
    """Returns the architecture with the heads of the blocks that have no window."""
    width = _int_option(model, "global_head_dim") or model.head_dim
    heads = _int_option(model, "num_global_key_value_heads") or model.n_kv_heads
    if width % 2 or model.n_heads % heads:
        raise UserError(
            "model.options: global_head_dim must be even, and num_global_key_value_heads must "
            f"divide n_heads ({model.n_heads})."
        )
    return model.changed(head_dim=width, n_kv_heads=heads)


def _layer_types(layers: int, pattern: int) -> list[str]:
    return [*periodic_layer_types(layers - 1, pattern), FULL]


def _layer_types_of(model: Architecture) -> list[str]:
    if not model.sliding_window:
        raise UserError("gemma4 needs a model.sliding_window.")
    kind = model.rope_scaling.rope_type
    if kind not in ("default", "linear"):
        raise UserError(f"gemma4 takes no rope_scaling of the type {kind!r}. Take 'linear'.")
    return _layer_types(model.n_layers, model.sliding_window_pattern)


def _global_sizes(config: Table, layer_types: list[str]) -> Table:
    """Reads the heads of the blocks without a window, which transformers has spelled two ways."""
    heads = config["num_global_key_value_heads"] if config["attention_k_eq_v"] else None
    wider = {"head_dim": config["global_head_dim"], "num_key_value_heads": heads}
    if config.get("per_layer_config") is not None:
        by_layer = {int(index): table for index, table in config["per_layer_config"].items()}
        base = {key: config[key] for key in wider}
        wider = by_layer.get(len(layer_types) - 1, {})
        for index, layer_type in enumerate(layer_types):
            expected = base | wider if layer_type == FULL else base
            if base | by_layer.get(index, {}) != expected or wider.keys() - base.keys():
                raise UserError("its per_layer_config does more than widen the global heads.")
    heads = wider.get("num_key_value_heads")
    if heads in (None, config["num_key_value_heads"]):
        heads = 0
    return {
        "global_head_dim": wider.get("head_dim") or config["head_dim"],
        "num_global_key_value_heads": heads,
    }


def _from_hf(config: Table) -> Table:
    if config.get("use_bidirectional_attention") == "all":
        raise UserError("it has use_bidirectional_attention = 'all', and Maester's is causal.")
    given = config.get("layer_types")
    # The last block has no window, whatever the list says.
    pattern = window_pattern_of([*given[:-1], FULL] if given else None, 6, _layer_types)
    options = {name: config[name] or default for name, default in _OPTIONS.items()}
    options |= _global_sizes(config, _layer_types(config["num_hidden_layers"], pattern))
    rows, vocab = options["vocab_size_per_layer_input"], config["vocab_size"]
    has_per_layer_inputs = bool(options["hidden_size_per_layer_input"])
    if rows < vocab and has_per_layer_inputs:
        raise UserError("its vocab_size_per_layer_input is smaller than its vocab_size.")
    options["vocab_size_per_layer_input"] = rows if rows > vocab and has_per_layer_inputs else 0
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
    own = _global_architecture(model)
    full = {
        "rope_type": "proportional",
        "rope_theta": model.rope_theta,
        "partial_rotary_factor": model.partial_rotary_factor,
    }
    if model.rope_scaling.factor != 1:
        full["factor"] = model.rope_scaling.factor
    wider = {"head_dim": own.head_dim, "num_key_value_heads": own.n_kv_heads}
    by_layer = {
        str(index): wider for index, kind in enumerate(_layer_types_of(model)) if kind == FULL
    }
    needs_by_layer = own.n_kv_heads != model.n_kv_heads and not model.options["attention_k_eq_v"]
    return {
        **model.options,
        "global_head_dim": own.head_dim,
        "num_global_key_value_heads": own.n_kv_heads,
        **({"per_layer_config": by_layer} if needs_by_layer else {}),
        "vocab_size_per_layer_input": _per_layer_vocab_size(model),
        "sliding_window": model.sliding_window,
        "layer_types": _layer_types_of(model),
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
    """Finds the tensors for audio and vision, and the key and value weights that no block uses.

    The published files have such weights also in the blocks that reuse an earlier block's.
    """
    kv = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", name)
    if kv and int(kv[1]) >= model.n_layers - _int_option(model, "num_kv_shared_layers"):
        return True
    return bool(re.search(r"audio_tower\.|embed_(audio|vision)\.", name))


def _miniature(model: Architecture) -> Table:
    """Adds a reusing block with a window and one without, if the model reuses keys and values."""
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
