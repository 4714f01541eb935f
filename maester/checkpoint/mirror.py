"""A job's mirror: keeping it up to date, and resuming from it.

The mirror has the layout of the job's folder, and `mirror.json`. An update takes these steps, and
a kill after any request leaves a mirror from which the job resumes rightly:

1. Checkpoints that a rollback has undone are removed, each with its manifest first.
2. The records are uploaded. They may be ahead of the checkpoints, as they are after any kill.
3. A checkpoint is verified and uploaded, with its manifest last.
4. Older checkpoints are removed by the job's own rules, if the job has removed them too.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath

from maester.checkpoint.job_copy import RECORDS, Damaged, JobCopy, download_checkpoint, json_at
from maester.checkpoint.manifest import files_of, find_damage, summary
from maester.checkpoint.store import holding, remove_partial_folders, set_aside, unwanted_among
from maester.config import Config
from maester.config.settings import CheckpointSettings
from maester.errors import UserError
from maester.files import pop_format_version, writing
from maester.job.folder import MANIFEST_FILE, JobFolder
from maester.job.history import History
from maester.job.identity import has_moved, identity_of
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

    def restore(self, lock: Callable[[], None]) -> None:
        """Downloads the mirror's newest checkpoint if the job's folder lacks it, and the records.

        It refuses a mirror that is another job's, or that cannot be written. `lock` is called
        before the job's folder changes.
        """
        job, copy = self._job, JobCopy(self.url)
        owner, undone = self._read_owner(copy)
        saved = (x for x in reversed(job.saved_steps()) if not self._is_incomplete(x))
        own = next(saved, None)
        steps = [step for step in copy.steps() if step not in undone]
        is_ours = owner == identity_of(job).id
        if steps and own is not None and not (is_ours or self._has_same(copy, steps[-1])):
            raise UserError(
                f"checkpoint_mirror: {self.url} has the checkpoints of another job than {job.root}, "
                "or of a copy that has gone on from it. To go on from those, move that folder "
                "away. Otherwise use another job_name or checkpoint_mirror."
            )
        if steps and copy.checkpoint_folder != self._checkpoint_folder:
            raise UserError(
                f"The job in {self.url} has its checkpoints in checkpoint_folder "
                f"{copy.checkpoint_folder!r}. Undo the change, or use another job_name."
            )
        upload(b"", f"{self.url}/{_PROBE_FILE}")
        remove(f"{self.url}/{_PROBE_FILE}")
        if newer := [step for step in steps if own is None or step > own]:
            lock()
            copy.download_records(job.root, replace=not is_ours)
            self._download_newest(copy, newer, may_fail=own is not None)

    def claim(self) -> None:
        """Makes the mirror this job's, and tells it of rollbacks.

        Another job that writes to it stops at its next update.
        """
        copy = JobCopy(self.url)
        for step in reversed(self._read_owner(copy)[1]):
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
        if self._read_owner(JobCopy(self.url))[0] == identity_of(self._job).id:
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
        if self._read_owner(copy)[0] not in (None, self._job.id):
            raise UserError("Another job has taken it over, by resuming from it or by its name.")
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

    def _is_incomplete(self, step: int) -> bool:
        return bool(find_damage(self._job.checkpoint(step), tensors=False))

    def _has_same(self, copy: JobCopy, step: int) -> bool:
        """Says whether the job and its mirror have the very same checkpoint of that step."""
        ours, theirs = self._job.checkpoint(step) / MANIFEST_FILE, copy.checkpoint(step)
        if not (ours.is_file() and f"{theirs}/{MANIFEST_FILE}" in copy.files):
            return False
        return json_at(ours) == json_at(copy.path(f"{theirs}/{MANIFEST_FILE}"))

    def _read_owner(self, copy: JobCopy) -> tuple[str | None, list[int]]:
        """Returns the id of the mirror's job, and the steps there that rollbacks have undone."""
        content = json_at(copy.path(OWNER_FILE)) if OWNER_FILE in copy.files else {}
        if content:
            pop_format_version(content, FORMAT_VERSION, copy.path(OWNER_FILE))
        unknown = History(self._job).rollbacks[content.get("rollbacks", 0) :]
        steps = copy.steps(whole=False)
        return content.get("job_id"), [x for x in steps if any(x > y["step"] for y in unknown)]

    def _download_newest(self, copy: JobCopy, steps: list[int], may_fail: bool) -> None:
        """Passes over damaged checkpoints, which then lose their manifests in the mirror."""
        job = self._job
        remove_partial_folders(job.checkpoints)
        damaged = {}
        for step in reversed(steps):
            url = f"{self.url}/{copy.checkpoint(step)}"
            self._say(f"Downloading {url} to {job.checkpoint(step)}")
            if job.checkpoint(step).exists():
                set_aside(job, step)
            try:
                download_checkpoint(url, job.checkpoint(step))
            except Damaged as error:
                self._say(f"Warning: {error} The job goes on from an earlier one.")
                damaged[url] = error
                continue
            with writing(job.root):
                job.has_saved.touch()
                if copy.temporary_mark(step) in copy.files:
                    job.temporary_mark(step).touch()
            break
        if len(damaged) == len(steps) and not may_fail:
            raise UserError(
                f"No checkpoint in {self.url} is valid. {next(iter(damaged.values()))} To start "
                "over, use another job_name, or remove that and the job's folder."
            )
        for url in damaged:
            remove(f"{url}/{MANIFEST_FILE}")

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
            self._checked[key] = True
            if self._has_same(copy, step):
                return False
            if damage := find_damage(folder):
                self._checked[key] = False
                if folder.exists():
                    self._say(f"Warning: {folder} is damaged, and not mirrored: {summary(damage)}.")
                return False
            del self._checked[key]
            self._remove(copy, step)
            sizes = files_of(folder)
            for_each(lambda name: upload(folder / name, f"{self.url}/{inner}/{name}"), sizes)
            arrived = JobCopy(f"{self.url}/{inner}").files
            if any(name not in arrived or arrived[name].size != x for name, x in sizes.items()):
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
        """Removes old checkpoints, and the remains of uploads. After bad steps the job keeps more
        than its rules say, and so does the mirror."""
        whole = set(copy.steps())
        remains = [
            x for x in copy.steps(whole=False) if x < max(whole, default=0) and x not in whole
        ]
        for step in [*self._unwanted(copy, settings, whole), *remains]:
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


def restore_from_mirror(config: Config, lock: Callable[[], None], say: Say) -> None:
    """Calls `Mirror.restore` if the job has a mirror."""
    if url := mirror_url(config):
        Mirror(url, JobFolder.of(config), say).restore(lock)
