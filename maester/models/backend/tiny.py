"""A tiny copy of a model, on which a CPU can try things in a moment.

It has all the layers, so its parameters have the same names, and it keeps the width of a head, with
which RoPE's settings must agree. Windows shrink so that a few tokens show their effect. The keys of
a config are each model's own, so the rules here go by the names that transformers has used so far.
"""

import re
from typing import Any

import torch

from maester.errors import UserError, first_line
from maester.models.backend.modules import Module, new_module, parsed, quietly
from maester.models.family import Table
from maester.seeds import derive_seed

VOCABULARY = 96
WINDOW = 6
EXPERTS = 8
_MOST_PARAMETERS = 250_000_000

_WIDTHS = (
    "hidden_size|n_embd|d_model|embedding_dim|emb_dim|word_embed_proj_dim|lru_width|"
    "attention_hidden_size|ple_embed_dim|hidden_size_global"
)
HEADS = r"(\w+_)?(num_attention_heads|attention_heads|n_heads?|num_heads|num_query_groups)"
KEY_HEADS = r"(\w+_)?(num_key_value_heads|num_kv_heads|kv_n_heads|num_(global_)?key_value_heads)"
EXPERT_COUNTS = "num_experts|num_local_experts|n_routed_experts|moe_num_experts"
ACTIVE_EXPERTS = "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
_LIMITS = {
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size)": 32,
    "dff|dim_ff|d_inner|n_inner|block_ff_dim": 32,
    r"\w*lora_rank|\w*_lowrank|adapter_rank|laurel_rank|hidden_size_per_layer_input": 16,
    r"router_hidden_size|block_multiple_of|linear_(key_|value_)?head_dim": 16,
    "ffn_round_up_to_multiple_of": 16,
    r"\w*state_size|mamba_d_state|(mamba_)?chunk_size|block_size|time_step_rank|mamba_dt_rank": 8,
    r"\w+_vocab|ngram_vocab_size_base": VOCABULARY,
    r"make_ngram_vocab_size_divisible_by|split_ngram_parts|zero_expert_num": 2,
    r"\w*window(_size|_len)?|attention_chunk_size|floor_scale|log_scaling_n_floor": WINDOW,
    "local_attention": 2 * WINDOW,
    EXPERT_COUNTS: EXPERTS,
    ACTIVE_EXPERTS: 2,
    r"n_groups?|num_expert_group|mamba_n_?groups|o_groups|linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "topk_group": 1,
}
"""A key whose whole name matches has at most this value."""
_MAMBA_HEADS = {
    "mamba_n_heads": "mamba_d_head",
    "n_mamba_heads": "mamba_headdim",
    "mamba_num_heads": "mamba_head_dim",
    "num_heads": "head_dim",
}
"""In a state-space model, the product of such a pair must be the mixer's width."""


def tiny_copy(config: Table) -> tuple[Table, Module]:
    """Returns the config of a tiny copy that runs, and that copy with its initial weights.

    Raises:
        UserError: No tiny copy runs on a CPU.
    """
    whole = parsed(config).to_dict()
    problems = []
    for heads in (2, 4, 8):  # Some models deal their heads out in twos or fours.
        tiny = shrunk(whole, heads)
        try:
            with torch.device("meta"):
                count = new_module(tiny).num_parameters()
            if count > _MOST_PARAMETERS:
                raise UserError(f"It would still have {count:,} parameters")
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                module = new_module(tiny)
            with quietly(), torch.no_grad():
                module(input_ids=torch.arange(2 * WINDOW).view(2, -1), use_cache=False)
        except Exception as error:
            problems.append(first_line(error).rstrip("."))
        else:
            return tiny, module
    raise UserError(f"it cannot be checked, as no tiny copy of it runs on a CPU. {problems[0]}.")


def add_noise(module: Module) -> None:
    """Gives the module weights that let every part of it show in the logits.

    Its own initial weights would not: many are zero, and small matrices make attention uniform.
    """
    tables = {id(x.weight) for x in module.modules() if isinstance(x, torch.nn.Embedding)}
    for name, weight in module.named_parameters():
        if weight.is_floating_point():
            generator = torch.Generator().manual_seed(derive_seed(name))
            is_matrix = weight.ndim > 1 and id(weight) not in tables
            std = 0.5 * max(weight.shape[-2:]) ** -0.5 if is_matrix else 0.05
            weight.data.add_(torch.randn(weight.shape, generator=generator), alpha=std)


def shrunk(config: Table, heads: int) -> Table:
    """Returns a config with narrow layers of about that many heads. It has all of its keys."""
    old_heads = value_of(config, HEADS) or 0
    old_width = value_of(config, _WIDTHS) or 1
    if (
        "state_size" in config or "xlstm" in config["model_type"] or not old_heads
    ):  # It has no attention.
        width = 16 * heads
    elif old_width % old_heads:
        width = 32 * heads
    else:
        width = old_width // old_heads * heads
    width = min(width, old_width)
    return _shrunk_table(config, heads, width, old_width)


def _shrunk_table(config: Table, heads: int, width: int, old_width: int) -> Table:
    old_heads = value_of(config, HEADS) or 0

    def of_value(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrunk_table(value, heads, width, old_width)
        if isinstance(value, list):
            return [of_value(key.removesuffix("_per_layer"), each) for each in value]
        if type(value) is not int:
            return value
        if re.search("token_(id|index)$", key):
            return min(value, VOCABULARY - 9)
        if re.fullmatch(r"\w*vocab_size(_per_layer_input)?", key):  # Padding must still show.
            rows = config.get("vocab_size", value)
            return VOCABULARY + 8 * ((value > rows) - (value < rows))
        if key == "original_max_position_embeddings" and config.get("rope_type") == "yarn":
            return WINDOW  # Some models scale their queries beyond it.
        if re.fullmatch(_WIDTHS, key):
            return value * width // old_width
        if re.fullmatch(KEY_HEADS, key):
            return min(value, heads if value >= old_heads > 0 else heads // 2)
        if re.fullmatch(HEADS, key):
            return min(value, heads)
        return min([value, *(most for name, most in _LIMITS.items() if re.fullmatch(name, key))])

    tiny = {key: of_value(str(key), value) for key, value in config.items()}
    expand = config.get("mamba_expand") or config.get("expand")
    for count, size in _MAMBA_HEADS.items():
        if expand and type(config.get(count)) is int and size in config:
            tiny[count] = min(config[count], 4)
            tiny[size] = int(expand * width) // tiny[count]
            if config.get("mamba_d_ssm"):
                tiny["mamba_d_ssm"] = int(expand * width)
    return tiny


def value_of(config: Table, pattern: str) -> int | None:
    """Returns the whole number under the shortest key that matches, also in an inner table."""
    tables = [config, *(each for each in config.values() if isinstance(each, dict))]
    for table in tables:
        keys = [k for k, x in table.items() if re.fullmatch(pattern, str(k)) and type(x) is int]
        if keys:
            return table[min(keys, key=lambda key: (key != "num_attention_heads", len(key)))]
    return None
