"""The sizes that the rest of Maester knows a model by, read from any config of transformers."""

import json

from maester.config.architecture import BACKEND, Architecture
from maester.models.backend.anatomy import Anatomy
from maester.models.backend.modules import parsed, skeleton
from maester.models.backend.tiny import ACTIVE_EXPERTS, EXPERT_COUNTS, HEADS, KEY_HEADS, value_of
from maester.models.family import Table

_CONTEXT = "max_position_embeddings|n_positions|max_seq_len|context_length"


def config_of(model: Architecture) -> Table:
    """Returns the text model's config.json, with the rows of any new tokens."""
    config = json.loads(model.config)
    if parsed(config).vocab_size == model.vocab_size:
        return config
    return config | {"vocab_size": model.vocab_size}


def context_of(config: Table) -> int | None:
    """Returns the most tokens that the model says it takes, if it says so."""
    context = value_of(parsed(config).to_dict(), _CONTEXT)
    return context if context and context > 0 else None


def architecture_of(config: Table, anatomy: Anatomy) -> Architecture:
    """Returns the model's sizes, for plans and reports. Only `config` decides what it computes."""
    module = skeleton(config)
    whole = module.config.to_dict()
    table, head = module.get_input_embeddings().weight, module.get_output_embeddings().weight
    dim = getattr(module.config, "hidden_size", head.size(1))
    heads = value_of(whole, HEADS) or 1
    kv_heads = value_of(whole, KEY_HEADS) or heads
    head_dim = max((each.head_dim for each in anatomy.attention.values()), default=dim // heads)
    is_windowed = any(each.is_windowed for each in anatomy.attention.values())
    experts = value_of(whole, EXPERT_COUNTS) or 0
    active = min(experts, value_of(whole, ACTIVE_EXPERTS) or 1)
    sizes: Table = {"max_position_embeddings": context} if (context := context_of(config)) else {}
    return Architecture(
        model_name=BACKEND,
        config=json.dumps(config, sort_keys=True),
        dim=dim,
        n_layers=len(anatomy.blocks),
        n_heads=heads,
        n_kv_heads=heads if heads % kv_heads else kv_heads,
        head_dim=head_dim + head_dim % 2,
        ffn_dim=value_of(whole, "intermediate_size|ffn_dim") or 4 * dim,
        vocab_size=module.config.vocab_size,
        tie_embeddings=head is table,
        sliding_window=getattr(module.config, "sliding_window", 0) or 0 if is_windowed else 0,
        n_experts=experts,
        n_active_experts=active,
        norm_topk_prob=False,
        logit_softcap=anatomy.logits.softcap,
        **sizes,
    )
