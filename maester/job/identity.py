"""Which job a folder is, so that a job and its copy never take each other's checkpoints.

A folder that is renamed stays the same job. A copy becomes a job of its own at its first start, and
inherits the checkpoints that were copied with it.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from maester.config.loading import CONFIG_FILE, is_job_folder, load_config
from maester.errors import UserError
from maester.files import read_json, read_stored, write_stored, writing
from maester.job.folder import JOB_ID_FILE, JobFolder, job_folder_of

FORMAT_VERSION = 1
_IDENTITY_FILE = ".identity.json"
"""This file is in the job's folder, and in its checkpoints' folder if a link leads there."""


class Identity(BaseModel):
    id: str
    root: Path
    inode: int
    """This is the folder's inode. A renamed folder keeps it, and a copy has another."""
    inherited: dict[str, int] = {}
    """This maps each job that this one was copied from to the last step that came with the copy."""


def identity_of(job: JobFolder) -> Identity:
    """Returns the identity that the job has, or that `claim` would give it. Writes nothing."""
    inode = job.root.stat().st_ino if job.root.exists() else 0
    if (stored := _read(job.root)) and _is_same_job(stored, job.root):
        return stored.model_copy(update={"root": job.root, "inode": inode})
    owners = {step: _owner_of(job.checkpoint(step)) for step in job.saved_steps()}
    inherited = {owner: step for step, owner in owners.items() if owner}
    return Identity(id=job.id or uuid.uuid4().hex, root=job.root, inode=inode, inherited=inherited)


def claim(job: JobFolder) -> None:
    """Stores the job's identity, under `job.id` if it is a new one. The job must be locked."""
    identity, stored = identity_of(job), _read(job.root)
    is_copy = stored.id != identity.id if stored else _earlier_place(job) is not None
    with writing(job.root):
        if is_copy:
            job.wandb_id.unlink(missing_ok=True)
        for folder in [job.root, *_linked_checkpoints(job)]:
            if _read(folder) != identity:
                folder.mkdir(parents=True, exist_ok=True)
                content = identity.model_dump(mode="json")
                write_stored(folder / _IDENTITY_FILE, FORMAT_VERSION, content)


def inherit(job: JobFolder, owner: str, step: int) -> None:
    """Lets a job that has an identity take that step's checkpoint of the job `owner` as its own."""
    stored = _read(job.root)
    if stored and owner != stored.id and stored.inherited.get(owner, -1) < step:
        content = stored.model_dump(mode="json") | {"inherited": stored.inherited | {owner: step}}
        with writing(job.root):
            write_stored(job.root / _IDENTITY_FILE, FORMAT_VERSION, content)


def require_own_folder(job: JobFolder) -> None:
    """Refuses a job whose checkpoints' folder is a link to that of another job."""
    for target in _linked_checkpoints(job):
        if mark := _read(target):
            is_ours = mark.id == identity_of(job).id or mark.root == job.root
            renamed = _renamed_original(mark) if mark.root == job.root else None
            owner = renamed or (None if is_ours else mark.root)
        else:
            owner = _other_user_of(target, job)
        if owner:
            take_over = f" If that job is gone, delete {target / _IDENTITY_FILE}." if mark else ""
            raise UserError(
                f"{job.checkpoints} leads to {target}, which has the checkpoints of the job "
                f"{owner}. Replace the link with a copy of them, or with a link to a copy without "
                f"its {_IDENTITY_FILE}.{take_over}"
            )


def is_own_checkpoint(job: JobFolder, step: int, identity: Identity) -> bool:
    """Says whether the job saved or inherited that checkpoint. One that names no job counts."""
    owner = _owner_of(job.checkpoint(step))
    return owner in (None, identity.id) or step <= identity.inherited.get(str(owner), -1)


def was_trained_here(folder: Path) -> bool:
    """Says whether this user has started the job in this very folder, so that it is no download."""
    stored, status = _read(folder), folder.stat()
    return bool(stored and stored.inode == status.st_ino and status.st_uid == os.geteuid())


def has_moved(job: JobFolder) -> bool:
    """Says whether the folder of a running job is no longer at its path."""
    if job.id is None:
        return False
    if stored := _read(job.root):
        return stored.id != job.id
    try:
        job.history.stat()  # A purge of old files may have taken the identity alone.
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def find_moved(job: JobFolder) -> JobFolder | None:
    """Looks for a running job's folder beside its old path, and where its lock now is."""
    locks = (Path(each.path) for each in psutil.Process().open_files())
    for file in [*job.root.parent.glob(f"*/{_IDENTITY_FILE}"), *locks]:
        if _is_folder_of(job.id, file.parent):
            return job.moved_to(file.parent)
    return None


def _is_same_job(stored: Identity, root: Path) -> bool:
    """Says whether the folder at `root` is the job of that identity, perhaps renamed, and no
    copy."""
    if stored.root == root:
        return _renamed_original(stored) is None
    is_still_there = _is_folder_of(stored.id, stored.root) and not stored.root.samefile(root)
    return _has_inode(stored, root) and not is_still_there


def _renamed_original(identity: Identity) -> Path | None:
    """Finds the job beside its old path, if it has been renamed and is no longer there."""
    if identity.root.exists() and _has_inode(identity, identity.root):
        return None
    siblings = (each.parent for each in identity.root.parent.glob(f"*/{_IDENTITY_FILE}"))
    return next((each for each in siblings if _is_folder_of(identity.id, each)), None)


def _is_folder_of(job_id: str | None, folder: Path) -> bool:
    """Says whether a folder is that job's. An unstarted copy has its id, but another inode."""
    found = _read(folder)
    return bool(found and found.id == job_id and _has_inode(found, folder))


def _has_inode(identity: Identity, folder: Path) -> bool:
    return identity.inode == folder.stat().st_ino


def _linked_checkpoints(job: JobFolder) -> list[Path]:
    """Returns the checkpoints' real folder if a link leads out of the job's, and else nothing."""
    target = job.checkpoints.resolve()
    return [] if target.is_relative_to(job.root) else [target]


def _other_user_of(target: Path, job: JobFolder) -> Path | None:
    """Finds the job that uses an unmarked checkpoints' folder: that around it, or our original."""
    for folder in filter(None, [job_folder_of(target / "step"), _earlier_place(job)]):
        if JobFolder.of(load_config(folder)).checkpoints.resolve() == target:
            return folder
    return None


def _earlier_place(job: JobFolder) -> Path | None:
    """Returns the folder that the job's config was written in, if another job is still there."""
    with suppress(UserError, KeyError, OSError):
        config = read_json(job.root / CONFIG_FILE)
        place = Path(config["dump_dir"], config["job_name"])
        if is_job_folder(place) and not place.samefile(job.root):
            return place
    return None


def _owner_of(checkpoint: Path) -> str | None:
    with suppress(OSError, ValueError):
        return (checkpoint / JOB_ID_FILE).read_text().strip()
    return None


def _read(folder: Path) -> Identity | None:
    with suppress(UserError, ValidationError):
        return Identity(**read_stored(folder / _IDENTITY_FILE, FORMAT_VERSION))
    return None
