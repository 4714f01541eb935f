"""gpt-oss: attention with sinks and a window in every second block, and experts with biases."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.kernels.gate import clamped_swiglu
from maester.kernels.grouped import add_grouped_bias
from maester.kernels.matmul import matmul
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.layers.attention import Attention
from maester.models.layers.base import Declared, chunk
from maester.models.layers.block import Block
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.moe import Experts, Gate, MoE, Router, Routing
from maester.models.windows import periodic_layer_types, window_of, window_pattern_of

_OPTIONS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}


class BiasedRouter(Router):
    """Adds a trained bias to the logits, which sways both the choice and the weights."""

    hf_names: Mapping[str, str] = {"gate": ""}

    def __init__(self, model: Architecture):
        super().__init__(model)
        self.gate = Gate(
            model.dim, model.n_experts, bias=True, role="matrix", has_fixed_outputs=True
        )


class ClampedExperts(Experts):
    """Adds a bias to the gate and to `up_proj`, and clamps both.

    transformers stores each stack as (experts, inputs, outputs), and interleaves those two.
    """

    hf_names: Mapping[str, str] = {
        **dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj"),
        **dict.fromkeys(["gate_bias", "up_bias"], "gate_up_proj_bias"),
    }

    def __init__(self, model: Architecture):
        super().__init__(model)
        limit, alpha = (float(model.options[name]) for name in _OPTIONS)
        if not limit > 0:
            raise UserError("model.options.swiglu_limit must be above 0.")
        self.gated = partial(clamped_swiglu, limit=limit, alpha=alpha)
        self.features = model.ffn_dim
        self.own_features = slice(0, model.ffn_dim)
        for stack in self.gate_proj, self.up_proj, self.down_proj:
            stack.hf_names = {"weight": ""}
            is_joined = stack is not self.down_proj
            Declared(stack, "weight").change(hf_is_transposed=True, hf_is_interleaved=is_joined)
        for name in "gate_bias", "up_bias":
            shape = (model.n_experts * model.ffn_dim,)
            self.declare(name, shape, "bias", experts=model.n_experts, hf_is_interleaved=True)

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        """A flat bias cannot be split within each expert, so every tensor rank has all of it."""
        self.own_features = chunk(self.features, ranks, rank)

    def add_biases(self, x: Tensor, counts: Tensor, *names: str) -> Tensor:
        biases = [self.value(f"{name}_bias").view(-1, self.features) for name in names]
        return add_grouped_bias(x, torch.cat([b[:, self.own_features] for b in biases], 1), counts)


class BiasedMoE(MoE):
    """Also has a bias after each expert's `down_proj`.

    A token's weighted sum of those does not depend on the experts' results. So one small matmul
    on the token's own rank makes it, and the experts' rows need no further pass.
    """

    hf_names: Mapping[str, str] = {"down_bias": "experts.down_proj_bias"}

    def __init__(self, model: Architecture):
        super().__init__(model, BiasedRouter)
        self.experts = ClampedExperts(model)
        self.declare("down_bias", (model.n_experts * model.dim,), "bias", experts=model.n_experts)
        self._bias_share = 1.0

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        self._bias_share = 1 / ranks  # The ranks' results are summed.

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        weights, routing = self.router(x)
        result = self.routed(x, weights, routing)
        of_all = torch.zeros_like(routing.probabilities).scatter(-1, routing.chosen, weights)
        biases = self.value("down_bias").view(self.n_experts, self.dim)
        return result + matmul((of_all * self._bias_share).to(x.dtype), biases), routing

    def footprint(self, work: Workload) -> Footprint:
        """Uncompiled, the gate also saves its two clamped inputs, a sigmoid and its result."""
        features = self.experts.gate_proj.specs["weight"].shape_on_rank(work.tensor)[1]
        more = 0 if work.is_compiled else 4 * self.router.active * features * work.itemsize
        return combined([Footprint(more), super().footprint(work)])


def _block(model: Architecture, index: int) -> Block:
    bias = model.attention_bias
    attention = Attention(model, bias=bias, output_bias=bias, sinks=True)
    return Block(model, attention, BiasedMoE(model), ffn_name="moe", window=window_of(model, index))


def _from_hf(config: Table) -> Table:
    # The published configs have a coefficient of 0.9, which transformers applies only if asked.
    is_balanced = config.get("output_router_logits")
    window = config["sliding_window"] or 0
    found = {
        "n_experts": config.get("num_experts") or config["num_local_experts"],
        "n_active_experts": config["num_experts_per_tok"],
        "router_aux_loss_coef": config["router_aux_loss_coef"] if is_balanced else 0,
        "attention_bias": config["attention_bias"],
        "sliding_window": window,
        "sliding_window_pattern": window_pattern_of(config.get("layer_types"), 2),
        "options": {name: float(config[name]) for name in _OPTIONS},
    }
    has_rope = config.get("rope_scaling") or config.get("rope_parameters")
    return found if has_rope else found | {"rope_scaling": _YARN}


def _to_hf(model: Architecture) -> Table:
    pattern = model.sliding_window_pattern if model.sliding_window else 1
    return {
        "num_local_experts": model.n_experts,
        "num_experts_per_tok": model.n_active_experts,
        "router_aux_loss_coef": model.router_aux_loss_coef,
        "attention_bias": model.attention_bias,
        "sliding_window": model.sliding_window or model.max_position_embeddings,
        "layer_types": periodic_layer_types(model.n_layers, pattern),
        "rope_scaling": model.rope_scaling.in_use(),  # Without a table, transformers assumes YaRN.
        **model.options,
    }


_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}
_COMMON = {"rope_theta": 150_000, "attention_bias": True, "sliding_window_pattern": 2}
_PUBLISHED = _COMMON | {
    "head_dim": 64,
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "rope_scaling": _YARN,
    "sliding_window": 128,
    "n_active_experts": 4,
    "router_aux_loss_coef": 0.001,
}
_DEBUG = {"n_experts": 8, "n_active_experts": 2, "router_aux_loss_coef": 0.05, "sliding_window": 64}

GPT_OSS = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 128) | _COMMON | _DEBUG,
        "20B": sizes(2880, 24, 64, 8, 2880) | _PUBLISHED | {"n_experts": 32},
        "120B": sizes(2880, 36, 64, 8, 2880) | _PUBLISHED | {"n_experts": 128},
    },
    block=_block,
    own_sizes=frozenset({*_COMMON, *_DEBUG} - {"rope_theta"}),
    options=_OPTIONS,
    hf=HfFormat(
        class_name="GptOssForCausalLM",
        model_types=("gpt_oss",),
        defaults={
            "vocab_size": 201_088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "router_aux_loss_coef": 0.001,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "rope_theta": 150_000,
            "sliding_window": 128,
            "attention_bias": True,
            **_OPTIONS,
        },
        constants={},
        read_sizes=_from_hf,
        write_sizes=_to_hf,
    ),
)

FAMILIES = {"gpt_oss": GPT_OSS}
