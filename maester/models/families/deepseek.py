"""DeepSeek-V3: latent attention, and after some dense blocks, shared and routed experts."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.kernels.attention import Mask
from maester.models.families.llama import LLAMA_HF
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.linear import Linear, residual_std, saved_input
from maester.models.layers.moe import GroupRouter, MoE
from maester.models.layers.norm import Norm
from maester.models.layers.rope import Rope, rotate


class LatentAttention(Layer):
    """Multi-head latent attention, which makes keys and values from one low-rank latent.

    A head of queries or keys has `qk_nope_head_dim` elements without RoPE, and then
    `qk_rope_head_dim` with it. All heads' keys share the second part.
    """

    def __init__(self, model: Architecture):
        super().__init__()
        _check(model)
        self.dim = model.dim
        self.q_lora_rank = int(model.options["q_lora_rank"])
        self.kv_lora_rank = int(model.options["kv_lora_rank"])
        self.qk_rope_head_dim = int(model.options["qk_rope_head_dim"])
        self.qk_nope_head_dim = model.head_dim - self.qk_rope_head_dim
        self.v_head_dim = int(model.options["v_head_dim"])
        self.is_interleaved = model.options["rope_interleave"]
        heads, bias = model.n_heads, model.attention_bias

        # The kernels take one width for keys and values, so the narrower are padded with zeros.
        self.dot_product = DotProduct(model.changed(head_dim=max(model.head_dim, self.v_head_dim)))
        self.dot_product.scale = model.head_dim**-0.5 * model.rope_scaling.softmax_factor

        of_latents = model.changed(norm_eps=1e-6)
        queries = heads * model.head_dim
        if self.q_lora_rank:
            self.q_a_proj = Linear(model.dim, self.q_lora_rank, bias=bias, has_fixed_outputs=True)
            self.q_a_layernorm = Norm(of_latents, self.q_lora_rank, has_fixed_width=True)
            self.q_b_proj = Linear(self.q_lora_rank, queries, "colwise", has_fixed_width=True)
        else:
            self.q_proj = Linear(model.dim, queries, "colwise")
        self.kv_a_proj_with_mqa = Linear(
            model.dim, self.kv_lora_rank + self.qk_rope_head_dim, bias=bias, has_fixed_outputs=True
        )
        self.kv_a_layernorm = Norm(of_latents, self.kv_lora_rank, has_fixed_width=True)
        keys_and_values = heads * (self.qk_nope_head_dim + self.v_head_dim)
        self.kv_b_proj = Linear(self.kv_lora_rank, keys_and_values, "colwise", has_fixed_width=True)
        self.o_proj = Linear(
            heads * self.v_head_dim, model.dim, "rowwise", bias, std=residual_std(model)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask) -> Tensor:
        """Takes and returns (batch, length, dim)."""
        nope_dim, rope_dim = self.qk_nope_head_dim, self.qk_rope_head_dim
        if self.q_lora_rank:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            q = self.q_proj(x)
        q = q.unflatten(-1, (-1, nope_dim + rope_dim))
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, rope_dim], -1)
        kv = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (q.size(2), -1))
        k_nope, v = kv.split([nope_dim, self.v_head_dim], -1)
        q = torch.cat([q[..., :nope_dim], self._rotate(q[..., nope_dim:], cos, sin)], -1)
        k_rope = self._rotate(k_rope[:, :, None], cos, sin).expand(*k_nope.shape[:3], -1)
        k = torch.cat([k_nope, k_rope], -1)
        width = self.dot_product.head_dim
        q, k, v = (F.pad(each, (0, width - each.size(-1))) for each in (q, k, v))
        return self.o_proj(self.dot_product(q, k, v, mask)[..., : self.v_head_dim].flatten(2))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Applies RoPE, after it has sorted interleaved pairs into the halves of a head."""
        halves = x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.is_interleaved else x
        return rotate(halves, cos, sin)

    def logit_powers(self) -> dict[str, list[float]]:
        # All heads share the keys' RoPE part, so there the queries take the whole factor.
        nope = [0.5] * self.qk_nope_head_dim
        return {
            "q_b_proj" if self.q_lora_rank else "q_proj": nope + [1] * self.qk_rope_head_dim,
            "kv_b_proj": nope + [0] * self.v_head_dim,
        }

    def footprint(self, work: Workload) -> Footprint:
        queries, _ = self.dot_product.widths(work.tensor)
        latents = ((self.q_lora_rank or self.dim) + self.kv_lora_rank) * 2 * work.matmul_itemsize
        values = self.o_proj.specs["weight"].shape_on_rank(work.tensor)[1]
        inputs = self.dim * saved_input(work, self.kv_a_proj_with_mqa)
        results = values * saved_input(work, self.o_proj)
        own = Footprint(
            saved=inputs + latents + results + queries * work.itemsize,
            saved_selectively=(queries + latents / 4) * work.matmul_itemsize,
            temporary=(4 * queries + 2 * self.dim) * work.matmul_itemsize,
        )
        return combined([own, self.dot_product.footprint(work)])


def _check(model: Architecture) -> None:
    if model.n_kv_heads != model.n_heads:
        raise UserError("Latent attention has a key for each head. Set model.n_kv_heads = n_heads.")
    options = {name: int(value) for name, value in model.options.items()}
    rope_dim = options["qk_rope_head_dim"]
    is_valid = (
        rope_dim % 2 == 0
        and 0 < rope_dim <= model.head_dim
        and options["q_lora_rank"] >= 0
        and options["kv_lora_rank"] > 0
        and options["v_head_dim"] > 0
    )
    if not is_valid:
        raise UserError(
            f"model.options: qk_rope_head_dim must be even and from 2 to head_dim "
            f"({model.head_dim}), kv_lora_rank and v_head_dim above 0, and q_lora_rank at least 0."
        )


def moe_block(model: Architecture, index: int, attention: Layer, rope: Rope) -> Block:
    """Builds a block with experts, or a dense one if it is among the first `n_dense_layers`."""
    if index < model.n_dense_layers:
        dense = FeedForward(model.changed(ffn_dim=model.dense_ffn_dim or model.ffn_dim))
        return Block(model, attention, dense, rope=rope)
    if not model.n_shared_experts:
        raise UserError(f"{model.model_name} needs model.n_shared_experts above 0.")
    return Block(model, attention, MoE(model, GroupRouter), ffn_name="moe", rope=rope)


def _block(model: Architecture, index: int) -> Block:
    rope = Rope(int(model.options["qk_rope_head_dim"]), model.rope_theta, model.rope_scaling)
    return moe_block(model, index, LatentAttention(model), rope)


_MOE_HF_KEYS = {
    "ffn_dim": "moe_intermediate_size",
    "dense_ffn_dim": "intermediate_size",
    "n_dense_layers": "first_k_dense_replace",
    "n_experts": "n_routed_experts",
    "n_active_experts": "num_experts_per_tok",
    "n_shared_experts": "n_shared_experts",
    "n_expert_groups": "n_group",
    "n_active_groups": "topk_group",
    "norm_topk_prob": "norm_topk_prob",
    "routed_scaling_factor": "routed_scaling_factor",
    "attention_bias": "attention_bias",
}
OWN_SIZES = frozenset({*_MOE_HF_KEYS, "router_aux_loss_coef", "router_bias_rate"} - {"ffn_dim"})
_HF_CONSTANTS = {
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
_OPTIONS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
}


def moe_sizes(
    n_experts: int, n_active: int, *, dense_layers: int, dense_dim: int, scaling: float
) -> Table:
    """Returns the sizes of a flavor's experts, and of the dense blocks before them."""
    return {
        "n_experts": n_experts,
        "n_active_experts": n_active,
        "n_shared_experts": 1,
        "n_dense_layers": dense_layers,
        "dense_ffn_dim": dense_dim,
        "routed_scaling_factor": scaling,
        "router_bias_rate": 0.001,
    }


def moe_hf_defaults(flavor: Table) -> Table:
    """Returns transformers' defaults for the experts, which are a published flavor's sizes."""
    full = {"n_expert_groups": 1, "n_active_groups": 1, "norm_topk_prob": True} | flavor
    return {theirs: full.get(ours, False) for ours, theirs in _MOE_HF_KEYS.items()}


def read_moe_sizes(config: Table) -> Table:
    found = {ours: config[theirs] for ours, theirs in _MOE_HF_KEYS.items()}
    return found | {"n_experts": config.get("num_local_experts", found["n_experts"])}


def write_moe_sizes(model: Architecture) -> Table:
    own = {theirs: getattr(model, ours) for ours, theirs in _MOE_HF_KEYS.items()}
    dense = {"intermediate_size": model.dense_ffn_dim or model.ffn_dim}
    return own | dense | {"num_nextn_predict_layers": 0}


def is_mtp_tensor(name: str, model: Architecture) -> bool:
    """Returns whether a tensor is in the files' extra block for multi-token prediction."""
    found = re.match(r"model\.layers\.(\d+)\.", name)
    return bool(found and int(found[1]) == model.n_layers)


def _from_hf(config: Table) -> Table:
    # A null, as for a model without q_lora_rank, becomes 0 or false.
    options = {name: config[name] or type(default)() for name, default in _OPTIONS.items()}
    head_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    return read_moe_sizes(config) | {"head_dim": head_dim, "options": options}


def _to_hf(model: Architecture) -> Table:
    qk_rope_head_dim = int(model.options["qk_rope_head_dim"])
    return {
        **write_moe_sizes(model),
        **model.options,
        "head_dim": qk_rope_head_dim,  # transformers builds its RoPE table from this key.
        "qk_nope_head_dim": model.head_dim - qk_rope_head_dim,
        "q_lora_rank": model.options["q_lora_rank"] or None,
    }


_YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_671B = (
    sizes(7168, 61, 128, 128, 2048)
    | moe_sizes(256, 8, dense_layers=3, dense_dim=18_432, scaling=2.5)
    | {"n_expert_groups": 8, "n_active_groups": 4, "head_dim": 192, "norm_eps": 1e-6}
    | {"vocab_size": 129_280, "max_position_embeddings": 163_840}
    | {"rope_scaling": _YARN | {"mscale": 1, "mscale_all_dim": 1}}
)
_MOONLIGHT = {"vocab_size": 163_840, "rope_theta": 50_000, "options": {"q_lora_rank": 0}}
_DEBUG = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}

DEEPSEEK_V3 = Family(
    flavors={
        "debugmodel": {"dim": 128, "n_layers": 4, "n_heads": 4, "ffn_dim": 96, "options": _DEBUG}
        | moe_sizes(8, 2, dense_layers=1, dense_dim=384, scaling=2.5),
        "16B-A3B": sizes(2048, 27, 16, 16, 1408)
        | moe_sizes(64, 6, dense_layers=1, dense_dim=11_264, scaling=2.446)
        | {"n_shared_experts": 2, "head_dim": 192}
        | _MOONLIGHT,
        "671B": _671B,
    },
    block=_block,
    own_sizes=OWN_SIZES,
    options=_OPTIONS,
    hf=HfFormat(
        class_name="DeepseekV3ForCausalLM",
        model_types=("deepseek_v3",),
        defaults=LLAMA_HF.defaults
        | moe_hf_defaults(_671B)
        | _OPTIONS
        | {"qk_nope_head_dim": 128, "max_position_embeddings": 4096},
        constants=_HF_CONSTANTS,
        read_sizes=_from_hf,
        write_sizes=_to_hf,
        is_unused=is_mtp_tensor,
    ),
)

FAMILIES = {"deepseek_v3": DEEPSEEK_V3}
