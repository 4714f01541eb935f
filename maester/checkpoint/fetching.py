"""Local copies of weights that are given by a URL: a checkpoint, a job or a Hugging Face folder."""

import posixpath
from pathlib import Path

from maester.checkpoint.job_copy import JobCopy, download_checkpoint, json_at
from maester.checkpoint.manifest import find_damage
from maester.checkpoint.store import partial_folder
from maester.config.loading import CONFIG_FILE
from maester.errors import UserError, tell
from maester.files import commit_folder, write_json, writing
from maester.job.folder import FETCHED_FOLDER, MANIFEST_FILE, STATE_FILE
from maester.storage import catalog
from maester.storage.paths import AnyPath, path_of
from maester.storage.transfers import download, for_each

_VERSIONS_FILE = ".versions.json"
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")


def place_of(url: str, cache: Path) -> Path:
    """Returns where the cache keeps its copy of that folder."""
    scheme, _, path = url.partition("://")
    return cache / scheme / posixpath.normpath(f"/{path}").lstrip("/")


def url_of(path: str) -> str | None:
    """Returns the URL that a path in any such cache is the copy of, or None for another path."""
    scheme, _, rest = path.partition(f"/{FETCHED_FOLDER}/")[2].partition("/")
    return f"{scheme}://{rest}" if rest else None


def checkpoints_under(url: str) -> list[AnyPath]:
    """Lists `url` if it is a checkpoint, or a job's checkpoints from the oldest on."""
    copy = JobCopy(url)
    if not copy.is_a_job:
        return [path_of(url)] if {STATE_FILE, MANIFEST_FILE} & copy.files.keys() else []
    if not (steps := copy.steps()):
        raise UserError(f"The job {url} has no checkpoint.")
    return [copy.path(copy.checkpoint(step)) for step in steps]


def job_around(url: str) -> JobCopy | None:
    """Finds the job that is at `url`, or that has the checkpoint there."""
    parts = url.split("/")
    is_checkpoint = parts[-1].startswith("step-")
    for depth in (2, 3) if is_checkpoint else (0,):
        folder = "/".join(parts[: len(parts) - depth])
        is_there = len(parts) - depth > 2 and catalog.look_up(f"{folder}/{CONFIG_FILE}")
        if is_there and (copy := JobCopy(folder)).is_a_job:
            return copy
    return None


def fetch_records(url: str, cache: Path) -> Path | None:
    """Copies the records of the job around `url`, if there is one, and returns their folder."""
    if not (job := job_around(url)):
        return None
    job.download_records(root := place_of(job.url, cache))
    return root


def fetch_weights(url: str, cache: Path, count: int = 1) -> Path:
    """Returns an up-to-date copy of the weights at `url`, or of a job's newest checkpoint.

    A checkpoint comes with its job's records, and with up to `count` - 1 before it.
    """
    if not (checkpoints := checkpoints_under(url)):
        return _fetch_hf_folder(JobCopy(url), place_of(url, cache))
    fetch_records(url, cache)
    newest = checkpoints[-1]
    if count > 1 and (job := job_around(url)):
        checkpoints = checkpoints_under(job.url)
        checkpoints = checkpoints[: checkpoints.index(newest) + 1] if newest in checkpoints else []
    for each in checkpoints[-count:] or [newest]:
        folder = place_of(str(each), cache)
        is_same = folder.exists() and json_at(each / MANIFEST_FILE) == _manifest_in(folder)
        if not is_same:
            tell(f"Downloading {each} to {folder}")
            download_checkpoint(str(each), folder)
    return place_of(str(newest), cache)


def _manifest_in(folder: Path) -> object:
    """Returns None if files are missing, as after a purge."""
    return None if find_damage(folder, tensors=False) else json_at(folder / MANIFEST_FILE)


def _fetch_hf_folder(source: JobCopy, folder: Path) -> Path:
    if CONFIG_FILE not in source.files:
        what = "not a checkpoint, a job folder or a Hugging Face folder"
        raise UserError(
            f"{source.url} is {what}." if source.files else f"{source.url} does not exist."
        )
    versions = {
        name: list(info)
        for name, info in source.files.items()
        if "/" not in name and not name.endswith(_OTHER_WEIGHTS)
    }
    is_whole = all((folder / name).is_file() for name in [*versions, _VERSIONS_FILE])
    if not (is_whole and json_at(folder / _VERSIONS_FILE) == versions):
        tell(f"Downloading {source.url} to {folder}")
        with partial_folder(folder) as partial, writing(folder):
            for_each(lambda name: download(f"{source.url}/{name}", partial / name), versions)
            write_json(partial / _VERSIONS_FILE, versions)
            commit_folder(partial, folder, replace=True)
    return folder
