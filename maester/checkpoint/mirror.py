"""A job's mirror: keeping it up to date, and resuming from it.

The mirror has the layout of the job's folder, and `mirror.json`. An update takes these steps, and
a kill after any request leaves a mirror from which the job resumes rightly:

1. Checkpoints that a rollback has undone are removed, each with its manifest first.
2. The records are uploaded. They may be ahead of the checkpoints, as they are after any kill.
3. A checkpoint is verified and uploaded, with its manifest last.
4. Older checkpoints are removed by the job's own rules, if the job has removed them too.
"""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from maester.checkpoint.job_copy import RECORDS, Damaged, JobCopy, download_checkpoint, json_at
from maester.checkpoint.manifest import files_of, find_damage, summary
from maester.checkpoint.store import holding, remove_partial_folders, set_aside, unwanted_among
from maester.config import Config
from maester.config.settings import CheckpointSettings
from maester.errors import UserError
from maester.files import pop_format_version, writing
from maester.job.folder import JOB_ID_FILE, MANIFEST_FILE, STATE_FILE, JobFolder
from maester.job.history import History
from maester.job.identity import has_moved, identity_of, inherit
from maester.job.lock import is_locked
from maester.storage.transfers import for_each, remove, upload
from maester.urls import absolute, is_url

FORMAT_VERSION = 1
OWNER_FILE = "mirror.json"
"""This names the job that writes to the mirror, and counts its rollbacks that have got there."""
HOLDER = "mirror"
_PROBE_FILE = ".probe"

Say = Callable[[str], None]


def mirror_url(config: Config) -> str | None:
    """Returns the job's own folder in its mirror, if it has one."""
    if not (config.checkpoint_mirror and config.enable_checkpoint):
        return None
    url = f"{absolute(config.checkpoint_mirror)}/{PurePath(config.job_name)}"
    root = JobFolder.of(config).root
    if not is_url(url) and Path(url).resolve().is_relative_to(root):
        raise UserError(f"checkpoint_mirror leads into the job's own folder, {root}. Give another.")
    return url


def stored_mirror(config: Config) -> str | None:
    """Returns the `checkpoint_mirror` of a stored config, whose `job_name` has no folders."""
    if not config.checkpoint_mirror:
        return None
    return "/".join([absolute(config.checkpoint_mirror), *PurePath(config.job_name).parts[:-1]])


class Mirror:
    """Writes to a job's mirror. One thread of rank 0 does so at a time."""

    def __init__(self, url: str, job: JobFolder, say: Say):
        self.url = url
        self._job = job
        self._say = say
        self._sent_records: dict[str, int] = {}
        """This has the time of writing of each record that is in the mirror as it is here."""
        self._checked: dict[tuple[int, int], bool] = {}
        """This says by its step and time of writing whether a checkpoint is there or damaged."""

    def restore(self, lock: Callable[[], None], tensors: bool = False) -> None:
        """Downloads the mirror's newest checkpoint if the job's folder lacks it, and the records.

        It refuses a mirror that is another job's, or that cannot be written.

        Args:
            lock: This is called before the job's folder changes.
            tensors: The job's own checkpoints count only if their tensors have the right checksums.
        """
        job, copy = self._job, JobCopy(self.url)
        saved = reversed(job.saved_steps())
        own = next((x for x in saved if not find_damage(job.checkpoint(x), tensors=tensors)), None)
        is_ours = self._is_ours(copy)
        self._refuse_if_taken(copy, is_another_job=own is not None and not is_ours)
        upload(b"", f"{self.url}/{_PROBE_FILE}")
        remove(f"{self.url}/{_PROBE_FILE}")
        undone = self._undone(copy) if is_ours else []
        newer = [x for x in copy.steps() if x not in undone and (own is None or x > own)]
        if newer or (is_ours and not job.history.exists()):  # A purge may take that alone.
            lock()
            copy.download_records(job.root, replace=not is_ours)
        if newer:
            self._download_newest(copy, newer, may_fail=own is not None)

    def fetch(self, step: int) -> None:
        """Downloads that step if the mirror is this job's and has it. The job must be locked."""
        copy = JobCopy(self.url)
        if step in copy.steps() and self._is_ours(copy) and step not in self._undone(copy):
            self._download(copy, step)

    def claim(self) -> None:
        """Makes the mirror this job's, and tells it of rollbacks.

        Another job that writes to it stops at its next update.
        """
        copy = JobCopy(self.url)
        for step in reversed(self._undone(copy)):
            self._remove(copy, step)
        # The count must never be ahead of the history there, which a restored job counts on from.
        self._send_records(copy)
        content = {
            "format_version": FORMAT_VERSION,
            "job_id": identity_of(self._job).id,
            "rollbacks": len(History(self._job).rollbacks),
        }
        upload(json.dumps(content).encode(), f"{self.url}/{OWNER_FILE}")

    def follow_rollback(self) -> None:
        """Tells the mirror of a rollback at once, if it is this job's."""
        if self._owner(JobCopy(self.url)).get("job_id") == identity_of(self._job).id:
            self.claim()

    def update(self, settings: CheckpointSettings) -> None:
        """Uploads what the mirror lacks, the newest checkpoint first, and removes what must go."""
        while self._update_once(settings):
            pass

    def _update_once(self, settings: CheckpointSettings) -> bool:
        """Uploads at most one checkpoint, as there may be a newer then. Says whether it has."""
        if has_moved(self._job):  # Its records would seem to have been deleted.
            raise UserError(f"The folder {self._job.root} has moved.")
        copy = JobCopy(self.url)
        self._require_still_ours(copy)
        saved = self._job.saved_steps()  # The records that follow are at least as new as these.
        self._send_records(copy)
        copy.checkpoint_folder = self._checkpoint_folder
        self._send_marks(copy, saved)
        unwanted = self._unwanted(copy, settings, {*copy.steps(), *saved})
        for step in reversed(saved):
            if step not in unwanted and self._send_checkpoint(copy, step):
                self._prune(JobCopy(self.url), settings)
                return True
        self._prune(copy, settings)
        return False

    @property
    def _checkpoint_folder(self) -> str:
        return str(self._job.checkpoints.relative_to(self._job.root))

    def _is_ours(self, copy: JobCopy) -> bool:
        """Says whether the job has claimed the mirror, or has had its newest checkpoint.

        A job that has been restored, or moved to another disk, has a new id.
        """
        job = self._job
        if self._owner(copy).get("job_id") == identity_of(job).id:
            return True
        set_back = [job.rolled_back(n + 1)[0] for n in range(len(History(job).rollbacks))]
        return any(
            self._has_same(copy, step, folder / job.checkpoint(step).name)
            for step in copy.steps()[-1:]
            for folder in [job.checkpoints, *set_back]
        )

    def _refuse_if_taken(self, copy: JobCopy, is_another_job: bool) -> None:
        job = self._job
        if copy.is_a_job and copy.origin != job.root and is_locked(job.moved_to(copy.origin)):
            raise UserError(
                f"checkpoint_mirror: the job {copy.origin} is running, and writes to {self.url}. "
                "Stop it, or use another job_name or checkpoint_mirror."
            )
        if copy.steps() and is_another_job:
            raise UserError(
                f"checkpoint_mirror: {self.url} has the checkpoints of another job than "
                f"{job.root}, or of a copy that has gone on from it. To go on from those, move "
                "that folder away. Otherwise use another job_name or checkpoint_mirror."
            )
        if copy.steps() and copy.checkpoint_folder != self._checkpoint_folder:
            raise UserError(
                f"The job in {self.url} has its checkpoints in checkpoint_folder "
                f"{copy.checkpoint_folder!r}. Undo the change, or use another job_name."
            )

    def _require_still_ours(self, copy: JobCopy) -> None:
        if self._owner(copy).get("job_id") not in (None, self._job.id):
            raise UserError("Another job has taken it over, by resuming from it or by its name.")

    def _has_same(self, copy: JobCopy, step: int, folder: Path) -> bool:
        """Says whether the mirror's checkpoint of that step is the very one in `folder`."""
        ours, theirs = folder / MANIFEST_FILE, f"{copy.checkpoint(step)}/{MANIFEST_FILE}"
        if not (ours.is_file() and theirs in copy.files):
            return False
        return json_at(ours) == json_at(copy.path(theirs))

    def _owner(self, copy: JobCopy) -> dict[str, Any]:
        """Returns the content of `mirror.json`, which a folder that was copied by hand lacks."""
        content = json_at(copy.path(OWNER_FILE)) if OWNER_FILE in copy.files else {}
        if content:
            pop_format_version(content, FORMAT_VERSION, copy.path(OWNER_FILE))
        return content

    def _undone(self, copy: JobCopy) -> list[int]:
        """Returns the mirror's steps that the job has rolled back without its knowing."""
        owner = self._owner(copy)
        known = owner["rollbacks"] if owner else copy.count_rollbacks()
        unknown = History(self._job).rollbacks[known:]
        return [x for x in copy.steps(whole=False) if any(x > y["step"] for y in unknown)]

    def _download_newest(self, copy: JobCopy, steps: list[int], may_fail: bool) -> None:
        """Passes over damaged checkpoints, which then lose their manifests in the mirror."""
        damaged = {}
        for step in reversed(steps):
            try:
                self._download(copy, step)
                break
            except Damaged as error:
                self._say(f"Warning: {error} The job goes on from an earlier one.")
                damaged[step] = error
        if len(damaged) == len(steps) and not may_fail:
            raise UserError(
                f"No checkpoint in {self.url} is valid. {next(iter(damaged.values()))} To start "
                "over, use another job_name, or remove that and the job's folder."
            )
        for step in damaged:
            remove(f"{self.url}/{copy.checkpoint(step)}/{MANIFEST_FILE}")

    def _download(self, copy: JobCopy, step: int) -> None:
        job, inner = self._job, copy.checkpoint(step)
        self._say(f"Downloading {self.url}/{inner} to {job.checkpoint(step)}")
        remove_partial_folders(job.checkpoints)
        if job.checkpoint(step).exists():
            set_aside(job, step)
        if (name := f"{inner}/{JOB_ID_FILE}") in copy.files:
            inherit(job, copy.path(name).read_bytes().decode(errors="replace").strip(), step)
        download_checkpoint(f"{self.url}/{inner}", job.checkpoint(step))
        with writing(job.root):
            job.has_saved.touch()
            if copy.temporary_mark(step) in copy.files:
                job.temporary_mark(step).touch()

    def _send_records(self, copy: JobCopy) -> None:
        for name in RECORDS:
            path = self._job.root / name
            try:
                written = path.stat().st_mtime_ns
                if name not in copy.files or self._sent_records.get(name) != written:
                    upload(path.read_bytes(), f"{self.url}/{name}")
                    self._sent_records[name] = written
            except FileNotFoundError:
                # Only this record is ever removed. A purge may have taken any other.
                if name in copy.files and path == self._job.owed_evaluation:
                    remove(f"{self.url}/{name}")

    def _send_marks(self, copy: JobCopy, saved: list[int]) -> None:
        for step in saved:
            mark = copy.temporary_mark(step)
            is_temporary = self._job.temporary_mark(step).exists()
            if is_temporary and mark not in copy.files and step in copy.steps():
                upload(b"", f"{self.url}/{mark}")
            elif mark in copy.files and not is_temporary and self._job.checkpoint(step).exists():
                remove(f"{self.url}/{mark}")

    def _send_checkpoint(self, copy: JobCopy, step: int) -> bool:
        """Uploads a checkpoint unless it is there already, damaged or gone. Says whether it has."""
        folder, inner = self._job.checkpoint(step), copy.checkpoint(step)
        with holding(folder, HOLDER), suppress(FileNotFoundError):
            key = step, (folder / MANIFEST_FILE).stat().st_mtime_ns
            if key in self._checked and (step in copy.steps() or not self._checked[key]):
                return False
            if self._has_same(copy, step, folder):
                self._checked[key] = True
                return False
            if damage := find_damage(folder):
                self._checked[key] = False
                if folder.exists():
                    self._say(f"Warning: {folder} is damaged, and not mirrored: {summary(damage)}.")
                return False
            self._checked.pop(key, None)
            self._remove(copy, step)
            sizes = files_of(folder)
            for_each(lambda name: upload(folder / name, f"{self.url}/{inner}/{name}"), sizes)
            self._require_still_ours(now := JobCopy(self.url))  # An upload can take hours.
            arrived = {name: info.size for name, info in now.files.items()}
            if any(arrived.get(f"{inner}/{name}") != size for name, size in sizes.items()):
                raise UserError(f"Not all of {folder} has arrived there.")
            if self._job.temporary_mark(step).exists():
                upload(b"", f"{self.url}/{copy.temporary_mark(step)}")
            upload(folder / MANIFEST_FILE, f"{self.url}/{inner}/{MANIFEST_FILE}")
            self._checked[key] = True
            self._say(f"Mirrored step {step} to {self.url}")
            return True
        return False

    def _unwanted(self, copy: JobCopy, settings: CheckpointSettings, steps: set[int]) -> list[int]:
        job = self._job
        temporary = {
            step
            for step in steps
            if copy.temporary_mark(step) in copy.files or job.temporary_mark(step).exists()
        }
        return unwanted_among(sorted(steps), temporary, job, settings)

    def _prune(self, copy: JobCopy, settings: CheckpointSettings) -> None:
        """Removes old checkpoints that the job lacks too, and the remains of uploads."""
        whole = set(copy.steps())
        unwanted = self._unwanted(copy, settings, whole)
        # As in the job's folder, a checkpoint from the midst of bad steps replaces no other.
        if unwanted and _follows_bad_steps(copy, max(whole)):
            unwanted = []
        remains = [
            x for x in copy.steps(whole=False) if x < max(whole, default=0) and x not in whole
        ]
        for step in [*unwanted, *remains]:
            if not self._job.checkpoint(step).exists():
                self._remove(copy, step)

    def _remove(self, copy: JobCopy, step: int) -> None:
        inner = f"{copy.checkpoint(step)}/"
        if inner + MANIFEST_FILE in copy.files:
            remove(f"{self.url}/{inner}{MANIFEST_FILE}")
        if copy.temporary_mark(step) in copy.files:
            remove(f"{self.url}/{copy.temporary_mark(step)}")
        names = [x for x in copy.files if x.startswith(inner) and x != inner + MANIFEST_FILE]
        for_each(lambda name: remove(f"{self.url}/{name}"), names)
        if not is_url(self.url):  # Unlike a bucket's, its folders do not go with their last file.
            shutil.rmtree(Path(self.url, inner), ignore_errors=True)


def _follows_bad_steps(copy: JobCopy, step: int) -> bool:
    state = json_at(copy.path(f"{copy.checkpoint(step)}/{STATE_FILE}"))
    return bool(state.get("step_guard", {}).get("streak"))


def restore_from_mirror(
    config: Config, lock: Callable[[], None], say: Say, tensors: bool = False
) -> None:
    """Calls `Mirror.restore` if the job has a mirror."""
    if url := mirror_url(config):
        Mirror(url, JobFolder.of(config), say).restore(lock, tensors)
