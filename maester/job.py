"""The job folder: the one place that knows its paths."""

import re
from dataclasses import dataclass
from pathlib import Path

from maester.config import Config, load_config
from maester.config.loading import CONFIG_FILE
from maester.files import read_json

EXPORT_STAMP = "maester.json"


@dataclass(frozen=True)
class JobFolder:
    root: Path
    checkpoints: Path
    tensorboard: Path
    traces: Path
    snapshots: Path

    @classmethod
    def of(cls, config: Config) -> "JobFolder":
        root = Path(config.dump_dir, config.job_name).resolve()
        return cls(
            root,
            checkpoints=root / config.checkpoint_folder,
            tensorboard=root / config.save_tb_folder,
            traces=root / config.traces_folder,
            snapshots=root / config.memory_snapshot_folder,
        )

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def export(self) -> Path:
        return self.root / "export"

    @property
    def wandb_id(self) -> Path:
        return self.root / "wandb" / "run_id"

    def log(self, rank: int) -> Path:
        return self.root / "logs" / f"rank{rank}.log"

    def trace(self, step: int, rank: int) -> Path:
        return self.traces / f"step-{step}" / f"rank{rank}.json"

    def snapshot(self, step: int, rank: int) -> Path:
        return self.snapshots / f"step-{step}" / f"rank{rank}.pickle"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """The steps that have a finished checkpoint, oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def exported(self) -> tuple[int, str] | None:
        """The step and precision of the export, if there is one."""
        path = self.export / EXPORT_STAMP
        if not path.is_file():
            return None
        stamp = read_json(path)
        return stamp["step"], stamp["dtype"]

    def saved_config(self) -> Config | None:
        """The resolved config of the job's latest start."""
        return load_config(self.root) if (self.root / CONFIG_FILE).is_file() else None
