"""What planning asks of a layer, and its answer."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Workload(NamedTuple):
    """Describes how a layer will be run."""

    ranks: Mapping[str, float]
    """This is the size of each dimension of the mesh, such as `tensor` and `context`."""
    itemsize: int
    """An element of the activations has this many bytes."""
    is_upcast: bool
    """If true, matmuls work on float32 copies."""
    is_compiled: bool
    needs_result: bool = False
    """If true, what follows the layer saves the layer's result for backward."""
    length: float = 1
    """A context rank has this many of a sequence's tokens."""
    plain_kernels: tuple[str, ...] = ()
    """These kernels take their plain form."""

    @property
    def tensor(self) -> int:
        return int(self.ranks["tensor"])

    @property
    def matmul_itemsize(self) -> int:
        return 4 if self.is_upcast else self.itemsize


class Footprint(NamedTuple):
    """Counts a layer's bytes for each token of a rank's microbatch."""

    saved: float = 0
    """Autograd or the compiler saves this much for backward."""
    saved_selectively: float = 0
    """Selective activation checkpointing saves this much, as it keeps every second matmul."""
    temporary: float = 0
    """These gradients exist at once, at the layer's widest place."""
    sent: Mapping[str, float] = {}
    """One pass sends this much along each dimension of the mesh."""


def combined(parts: Iterable[Footprint]) -> Footprint:
    """Returns the footprint of layers that run one after the other."""
    saved, selectively, temporary, sent = zip(Footprint(), *parts, strict=True)
    total: Counter[str] = Counter()
    for each in sent:
        total.update(each)
    return Footprint(sum(saved), sum(selectively), max(temporary), total)
