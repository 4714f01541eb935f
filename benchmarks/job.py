"""What a timed trainer is told. The peers' environments import this, and have no Maester."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

MAX_GRAD_NORM = 1.0
ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}


@dataclass(frozen=True)
class Job:
    folder: str
    hf_config: dict[str, Any]
    """The model, as transformers' config.json has it."""
    seq_len: int
    sequences_per_rank: int
    document_masking: bool
    precision: str
    ranks: int
    steps: int
    """Those that the clock sees."""
    profiles: bool = False
    """Whether one more follows, under the profiler."""
    overrides: list[str] = field(default_factory=list)
    """For Maester's command line."""

    @property
    def all_steps(self) -> int:
        return self.steps + self.profiles

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def samples(self) -> list[dict[str, list[int]]]:
        """Those that Maester trains on, as `maester data dump` prints them."""
        return [json.loads(line) for line in self.path("samples.jsonl").read_text().splitlines()]

    def save(self) -> Path:
        self.path("job.json").write_text(json.dumps(asdict(self)))
        return self.path("job.json")

    @classmethod
    def load(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text()))


def positions_of(document_ids: list[int]) -> list[int]:
    starts: dict[int, int] = {}
    return [place - starts.setdefault(each, place) for place, each in enumerate(document_ids)]
