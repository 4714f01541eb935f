"""What `slurm.sh` has learned from SLURM about the nodes. A container has no SLURM commands."""

import os
from dataclasses import dataclass

ALLOCATION = "ALLOCATION_OF_MAESTER"
"""`slurm.sh` sets this variable to the first four fields of an `Allocation`, between bars."""


@dataclass(frozen=True)
class Allocation:
    nodes: tuple[str, ...] = ()
    """These are the job's nodes, in the order of their ranks."""
    avoided: tuple[str, ...] = ()
    """SLURM keeps the job off these nodes, at the wish of its owner or of an earlier attempt."""
    usable_nodes: int | None = None
    """The job could run on this many nodes, with its own. A cluster may keep that to itself."""
    queued: int | None = None
    """This is when the job was submitted or requeued."""
    ranks_per_node: int = 1

    @classmethod
    def from_environment(cls) -> "Allocation":
        nodes, avoided, usable, queued, *_ = [*os.environ.get(ALLOCATION, "").split("|"), *[""] * 3]
        return cls(
            nodes=tuple(nodes.split()),
            avoided=tuple(avoided.split()),
            usable_nodes=_number(usable),
            queued=_number(queued),
            ranks_per_node=_number(os.environ.get("SLURM_NTASKS_PER_NODE", "")) or 1,
        )

    @property
    def spare_nodes(self) -> int | None:
        return None if self.usable_nodes is None else max(0, self.usable_nodes - len(self.nodes))


def _number(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() else None
