"""Reading a copy of a job's folder that lies in a bucket, or in a mirror's folder.

A bucket cannot rename a folder, so there a checkpoint counts once it has its manifest.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from maester.checkpoint.manifest import files_of, find_damage, summary
from maester.checkpoint.store import partial_folder
from maester.config.loading import CONFIG_FILE, GIVEN_CONFIG_FILE
from maester.errors import UserError
from maester.files import commit_folder, writing
from maester.job.folder import MANIFEST_FILE
from maester.storage import catalog
from maester.storage.paths import AnyPath, path_of
from maester.storage.ranges import Changed
from maester.storage.transfers import download, for_each

_HISTORY = "history.jsonl"
RECORDS = (
    *(_HISTORY, GIVEN_CONFIG_FILE, CONFIG_FILE, "metrics.jsonl", "samples.jsonl"),
    *(".evaluation.json", "wandb/run_id", "logs/rank0.log", "timeline.jsonl", "status.json"),
)
"""These files of a job's folder are copied beside its checkpoints."""


class JobCopy:
    """Holds one listing of the folder at `url`, which need not exist, or be a job's."""

    def __init__(self, url: str):
        self.url = url
        self.files = {name[len(url) + 1 :]: x for name, x in catalog.listing(url).items()}
        """This has each file's size and version, by its path in the folder."""
        config = json_at(self.path(CONFIG_FILE)) if CONFIG_FILE in self.files else {}
        self.is_a_job = "job_name" in config
        self.origin = Path(config.get("dump_dir", ""), config.get("job_name", ""))
        """This is the folder that the job was last started in."""
        self.checkpoint_folder = str(Path(config.get("checkpoint_folder", "checkpoints")))

    def path(self, name: str) -> AnyPath:
        return path_of(f"{self.url}/{name}")

    def checkpoint(self, step: int) -> str:
        """Returns the path of that step's folder within the copy."""
        return f"{self.checkpoint_folder}/step-{step}"

    def temporary_mark(self, step: int) -> str:
        return f"{self.checkpoint_folder}/.step-{step}.temporary"

    def steps(self, whole: bool = True) -> list[int]:
        """Returns the steps that have a manifest, or else those with any file, oldest first."""
        inner = re.escape(MANIFEST_FILE) if whole else ".+"
        pattern = re.compile(rf"{re.escape(self.checkpoint_folder)}/step-(\d+)/{inner}")
        return sorted({int(found[1]) for name in self.files if (found := pattern.fullmatch(name))})

    def count_rollbacks(self) -> int:
        """Counts the rollbacks in the copy's history."""
        lines = self.path(_HISTORY).read_bytes().splitlines() if _HISTORY in self.files else []
        return sum(_object_in(line).get("event") == "rollback" for line in lines)

    def download_records(self, root: Path, replace: bool = True) -> None:
        """Writes the records into a job's folder. Without `replace`, those that are there stay."""
        for name in RECORDS:
            if name in self.files and (replace or not (root / name).exists()):
                download(f"{self.url}/{name}", root / name)


class Damaged(UserError):
    """A checkpoint has been downloaded, and does not match its manifest."""


def download_checkpoint(url: str, folder: Path) -> None:
    """Writes a checkpoint whole and verified, or not at all. Its files must have been listed."""
    source = path_of(url)
    if damage := find_damage(source, tensors=False):
        raise Damaged(f"The checkpoint {url} is damaged: {summary(damage)}.")
    with partial_folder(folder) as partial:
        names = [*files_of(source), MANIFEST_FILE]
        for_each(lambda name: download(f"{url}/{name}", partial / name), names)
        if damage := find_damage(partial):
            raise Damaged(f"The checkpoint {url} is damaged: {summary(damage)}.")
        with writing(folder):
            commit_folder(partial, folder, replace=True)


def json_at(path: AnyPath) -> dict[str, Any]:
    """Returns a JSON object that a running job may be replacing, or nothing if it is no such."""
    with suppress(Changed):
        return _object_in(path.read_bytes())
    return _object_in(path.read_bytes())


def _object_in(content: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(content), dict):
            return found
    return {}
