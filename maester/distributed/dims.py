"""How many ranks each kind of parallelism takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelDims:
    """The ranks form a grid of pp x dp_replicate x dp_shard x cp x tp, with tp innermost."""

    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    """The expert ranks are no further dimension. They are taken from dp_shard x cp."""
    pp: int = 1

    @property
    def dp(self) -> int:
        """Counts the ranks that get different samples."""
        return self.dp_replicate * self.dp_shard

    @property
    def ranks_per_stage(self) -> int:
        """Counts the ranks that have the same blocks."""
        return self.dp * self.cp * self.tp

    @property
    def world(self) -> int:
        return self.ranks_per_stage * self.pp

    @property
    def degrees(self) -> dict[str, int]:
        """Gives each degree by the name of its process group."""
        return {
            "replicate": self.dp_replicate,
            "shard": self.dp_shard,
            "context": self.cp,
            "tensor": self.tp,
            "expert": self.ep,
            "pipeline": self.pp,
        }

    @property
    def spans(self) -> dict[str, int]:
        """Says over how many neighbouring ranks each group's collectives reach."""
        return {
            "tensor": self.tp,
            "context": self.tp * self.cp,
            "expert": self.tp * self.ep,
            "shard": self.tp * self.cp * self.dp_shard,
            "replicate": self.ranks_per_stage,
            "pipeline": self.world,
        }

    def __str__(self) -> str:
        names = ["replicate", "shard", "context", "tensor"]
        if self.pp > 1:
            names.insert(0, "pipeline")
        grid = " x ".join(f"{name} {self.degrees[name]}" for name in names)
        return f"{grid}, with experts over {self.ep}" if self.ep > 1 else grid
