"""What sets one model family apart from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from maester.config.architecture import Architecture, Option
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.norm import MakeNorm, Norm

Table = dict[str, Any]


def sizes(dim: int, n_layers: int, n_heads: int, n_kv_heads: int, ffn_dim: int) -> Table:
    """Returns a table of the five sizes that every flavor has."""
    return {
        "dim": dim,
        "n_layers": n_layers,
        "n_heads": n_heads,
        "n_kv_heads": n_kv_heads,
        "ffn_dim": ffn_dim,
    }


@dataclass(frozen=True)
class HfFormat:
    """Describes the family's config.json in transformers. Layers name their own parameters."""

    class_name: str
    model_types: tuple[str, ...]
    """These `model_type`s can be imported. An export has the first."""
    defaults: Table
    """transformers assumes these values for the keys that a config.json leaves out."""
    constants: Table
    """The family has only one value for each of these keys."""
    read_sizes: Callable[[Table], Table] = lambda config: {}
    """This reads the family's `own_sizes` and `options` from a config.json."""
    write_sizes: Callable[[Architecture], Table] = lambda architecture: {}
    """This returns them as keys of a config.json. A key whose value is `...` is left out."""
    is_unused: Callable[[str, Architecture], bool] = lambda name, architecture: False
    """This says whether a tensor of that name in the files is no part of the text model."""
    needs_whole_heads: bool = False
    """If true, transformers refuses a `dim` that `n_heads` does not divide."""
    forced_tokenizer: str | None = None
    """transformers 5 opens the tokenizer with this class, whatever the files say."""


@dataclass(frozen=True)
class Family:
    """A family says how the decoder builds its blocks, and which sizes its flavors have."""

    flavors: Mapping[str, Table]
    """These are each flavor's `Sizes`. One without a `vocab_size` takes its tokenizer's."""
    block: Callable[[Architecture, int], Block]
    """This builds the block with the given index, counted from 0."""
    norm: MakeNorm = Norm
    """This builds the norm after the last block."""
    scaled_embeddings: bool = False
    """If true, embeddings are multiplied by the square root of `dim`."""
    own_sizes: frozenset[str] = field(default_factory=frozenset)
    """These are the fields of `Sizes` that this family has and some others lack."""
    options: Mapping[str, Option] = field(default_factory=dict)
    """These are the keys of `model.options` that the family reads, with their defaults."""
    hf: HfFormat | None = None
    """Without this, the family can be neither imported nor exported."""
    block_inputs: Callable[[Architecture], Layer | None] = lambda architecture: None
    """This builds a layer that makes the tensors in the blocks' `reads` from ids and embeddings."""
    miniature: Callable[[Architecture], Table] = lambda architecture: {}
    """Preflight cuts the model down to a few blocks and a small vocabulary. This gets the result,
    and returns the sizes to change so that it is valid and still has a block of each kind."""
    widened: Callable[[Architecture, float], Table] = lambda architecture, ratio: {}
    """muP makes a model wider by a ratio. This returns the `options` that must grow with it."""
