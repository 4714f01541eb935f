"""What a layer declares of each parameter. The rest of the trainer goes by this, not by names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Role = Literal["embedding", "lm_head", "projection", "matrix", "stack", "gain", "bias", "vector"]
"""A `projection` is a linear layer's weight, to which LoRA, NF4 and float8 apply. A `matrix` is any
other one in a block. A `stack` has a matrix for each expert, (experts, outputs, inputs). A
`vector` is anything in one dimension that is neither a gain nor a bias, such as a rate of decay."""
Split = Literal["replicate", "colwise", "rowwise", "vocab"]
"""Tensor parallelism splits the outputs for `colwise` and `vocab`, and the inputs for `rowwise`."""

DIMENSIONS: dict[Role, int] = {
    "embedding": 2,
    "lm_head": 2,
    "projection": 2,
    "matrix": 2,
    "stack": 3,
    "gain": 1,
    "bias": 1,
    "vector": 1,
}
HIDDEN_ROLES = ("projection", "matrix", "stack")
INIT_STD = 0.02


@dataclass(frozen=True)
class ParameterSpec:
    shape: tuple[int, ...]
    """This is the whole shape, neither sharded nor quantized."""
    role: Role
    split: Split = "replicate"
    mean: float = 0.0
    std: float = 0.0
    """The parameter starts from a normal distribution with this `mean` and `std`."""
    draw: Callable[[int], Tensor] | None = None
    """If this is set, it makes the whole initial value from the job's seed instead."""
    heads: int = 0
    """Its outputs are this many heads. If there are more tensor ranks, several share each head."""
    experts: int = 0
    """A bias has a vector for each of this many experts, one after another. It is kept flat so that
    no optimizer takes it for a matrix, and transformers stores it as (experts, outputs)."""
    offset: float = 0.0
    """The layer computes with this plus the parameter."""
    multiplier: float = 1.0
    """The model applies this muP factor elsewhere, and an export folds it into the parameter."""
    active_share: float = 1.0
    """Each token is multiplied with this share of it, which is below 1 for experts."""
    is_added: bool = False
    """If true, LoRA or speech has added it, so starting weights and exports do not have it."""
    has_fixed_width: bool = False
    """If true, it does not grow with the model's width, and muP leaves it alone."""
    has_fixed_outputs: bool = False
    """If true, a wider model gives it more inputs but as many outputs."""
    width_ratio: float | None = None
    """Under muP, it is this many times as wide as where its learning rate was tuned."""
    hf_name: str = ""
    """This is its name in transformers, which `parameter_specs` fills in. A stack's name has a {}
    for the expert's number, if the experts are stored apart. Parameters with the same name are
    stored as one tensor, with their outputs one after another."""
    hf_is_interleaved: bool = False
    """If true, those parameters' outputs take turns instead."""
    hf_is_transposed: bool = False
    """If true, transformers stores a matrix as (inputs, outputs)."""
    hf_sections: tuple[int, ...] = ()
    """Its outputs are groups, each with sections of these lengths. transformers has all groups'
    first sections, then all their second ones, and so on."""
    hf_shape: tuple[int, ...] = ()
    """transformers stores a vector's elements in this shape."""

    @property
    def split_dim(self) -> int | None:
        """Returns the dimension that tensor parallelism splits, if there is one."""
        if self.split == "replicate":
            return None
        return max(0, len(self.shape) - (1 if self.split == "rowwise" else 2))

    def shares_heads(self, tensor_ranks: int) -> bool:
        return 0 < self.heads < tensor_ranks

    def shape_on_rank(self, tensor_ranks: int) -> tuple[float, ...]:
        """Returns the shape that one of that many tensor ranks computes with, on average."""
        pieces = self.heads if self.shares_heads(tensor_ranks) else tensor_ranks
        return tuple(n / pieces if dim == self.split_dim else n for dim, n in enumerate(self.shape))
