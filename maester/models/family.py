"""What sets one model family apart from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from maester.config.architecture import Architecture

Table = dict[str, Any]


def sizes(dim: int, n_layers: int, n_heads: int, n_kv_heads: int, ffn_dim: int) -> Table:
    """What every flavor has."""
    return dict(locals())


@dataclass(frozen=True)
class Family:
    flavors: Mapping[str, Table]
    """Each flavor's `Sizes`. One without a `vocab_size` takes its tokenizer's."""

    hf_class: str
    hf_model_types: tuple[str, ...]
    """The `model_type`s that can be imported. An export has the first."""
    hf_defaults: Table
    """What transformers assumes for the keys that a config.json leaves out."""
    hf_constants: Table
    """Keys of config.json for which the decoder has only this one value."""
    hf_block_names: Mapping[str, str]
    """transformers' names for a block's modules, where they differ from ours."""
    sizes_from_hf: Callable[[Table], Table] = lambda config: {}
    sizes_to_hf: Callable[[Architecture], Table] = lambda architecture: {}
    """These two convert `own_sizes`."""
    own_sizes: frozenset[str] = field(default_factory=frozenset)
    """The `Sizes` that this family has and some others lack."""

    activation: Literal["silu", "gelu_tanh"] = "silu"
    qk_norm: bool = False
    """Queries and keys are normalized, head by head, before RoPE."""
    sandwich_norms: bool = False
    """Attention and feed-forward have a norm after them as well as before."""
    zero_centered_norms: bool = False
    """A norm's gain is 1 + its weight."""
    scaled_embeddings: bool = False
    """Embeddings are multiplied by the root of `dim`."""
