"""A job's checkpoints: writing one whole or not at all, finding a good one, and retention."""

import operator
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maester.checkpoint.dcp import write_dcp_index
from maester.checkpoint.manifest import (
    Entries,
    copy_checked,
    entries_of,
    find_damage,
    require_present,
    summary,
    write_manifest,
)
from maester.checkpoint.state import SOURCE_FOLDER, TOKENIZER_FOLDER, State, read_state, write_state
from maester.checkpoint.tensors import Shard, agree_on_index, write_parts
from maester.config.settings import CheckpointSettings
from maester.data.tokenizer import Tokenizer
from maester.distributed.hosts import require_same_files, sees_the_same
from maester.distributed.world import World
from maester.errors import SharedError, UserError
from maester.files import commit_folder, writing
from maester.job.folder import JOB_ID_FILE, MANIFEST_FILE, JobFolder
from maester.job.history import History
from maester.job.identity import identity_of, is_own_checkpoint, require_own_folder

DCP_INDEX_RANKS = 64
"""A job of more ranks would take long to write DCP's index, which only other programs need."""
_HOLD_SECONDS = 6 * 3600
"""After that, a reader's mark is taken for that of one that was killed."""


def write_checkpoint(
    folder: Path,
    world: World,
    state: State,
    tokenizer: Tokenizer,
    parts: dict[str, Shard],
    job_id: str | None = None,
    source: Path | None = None,
) -> None:
    """Saves a checkpoint whole or not at all. All ranks call it together.

    Each writes its parts into a hidden folder. Rank 0 then adds the state, the index and the
    manifest, and gives the folder its name. If rank 0 gives a `source` folder, which has a manifest
    of its own, all ranks share the copying of it. A link would share a fault between checkpoints.
    """

    def begin() -> tuple[Path, Path | None, Entries]:
        with writing(folder):
            remove_partial_folders(folder.parent)
            partial = _partial_name(folder)
            partial.mkdir()
        return partial, source, entries_of(source) if source else {}

    def commit() -> None:
        with writing(folder):
            tokenizer.save(partial / TOKENIZER_FOLDER)
            write_state(partial, state)
            if job_id:
                (partial / JOB_ID_FILE).write_text(f"{job_id}\n")
            index.write(partial)
            require_present(partial, written)
            if world.size <= DCP_INDEX_RANKS:
                write_dcp_index(partial)
            write_manifest(partial, written)
            commit_folder(partial, folder)

    try:
        partial, original, of_source = world.from_rank0(begin)
        index = agree_on_index(parts, world)
        with world.agreeing():
            own = write_parts(parts, index, partial, world.rank)
            for name in list(of_source)[world.rank :: world.size]:
                assert original
                copy = f"{SOURCE_FOLDER}/{name}"
                own[copy] = copy_checked(original / name, partial / copy, of_source[name])
        written = world.tree.reduce(own, operator.or_)
        world.from_rank0(commit)
    except SharedError as error:
        world.from_rank0(lambda: remove_partial_folders(folder.parent))  # The disk may be full.
        raise SharedError(
            f"{folder} was not saved. {error} Earlier checkpoints are valid: make room, or mend "
            "the cause, and start the job again."
        ) from None


def damage_of(folder: Path, world: World | None = None, tensors: bool = True) -> str | None:
    """Says what is wrong with the checkpoint, if anything. A world's ranks share the reading."""
    if world is None:
        found = find_damage(folder, tensors=tensors)
    else:
        if not sees_the_same(world, folder / MANIFEST_FILE):  # Each rank verifies only a share.
            files = {str(each): each for each in folder.rglob("*") if each.is_file()}
            fix = "Copy the checkpoint to that host again, or keep it on a shared file system."
            require_same_files(world, files, fix)
        with world.agreeing():
            own = find_damage(folder, world.rank, world.size, tensors)
        found = list(dict.fromkeys(world.all_reduce(own, operator.add)))
    return summary(found) if found else None


def require_valid(folder: Path, world: World | None = None, tensors: bool = True) -> None:
    if damage := damage_of(folder, world, tensors):
        error_type = SharedError if world else UserError
        raise error_type(f"The checkpoint {folder} is damaged: {damage}. Use an earlier one.")


def damaged_newest(job: JobFolder, world: World | None = None) -> dict[int, str]:
    """Returns the saved steps after the job's newest good checkpoint, each with its damage.

    It changes nothing, and refuses a job that has checkpoints but no good one. Without a world, as
    on a login node, the tensors' files are only measured.
    """

    def listing() -> tuple[list[int], list[Path]]:
        return job.saved_steps(), job.set_aside()

    steps, aside = world.from_rank0(listing) if world else listing()
    damaged: dict[int, str] = {}
    for step in reversed(steps):
        damage = damage_of(job.checkpoint(step), world, tensors=world is not None)
        if damage is None:
            return damaged
        damaged[step] = damage
    if damaged or aside:
        reasons = [f"step-{step}: {damage}" for step, damage in damaged.items()]
        reasons += [f"{path.name} was set aside" for path in aside]
        error_type = SharedError if world else UserError
        raise error_type(
            f"No checkpoint in {job.checkpoints} is valid ({'; '.join(reasons)}). Restore one from "
            "a backup. To start over, use another job_name or remove that folder."
        )
    return damaged


def require_own_checkpoints(job: JobFolder) -> None:
    """Refuses a folder in which the job would resume from, or remove, what is not its own."""
    job.require_ours()
    require_own_folder(job)
    identity = identity_of(job)
    for step in job.saved_steps():
        folder = job.checkpoint(step)
        if not (is_own_checkpoint(job, step, identity) or damage_of(folder, tensors=False)):
            raise UserError(
                f"{folder} was saved by another job. Move it out of there. To go on from it, give "
                "it as the forced_load_path of a new job, with all four forced_load_parts."
            )


def set_aside(job: JobFolder, step: int) -> Path:
    """Renames a damaged checkpoint, so that the job can save that step anew. Returns its path."""
    with writing(job.checkpoints):
        return job.checkpoint(step).rename(job.place_aside(step))


def prune(job: JobFolder, world: World, settings: CheckpointSettings) -> None:
    """Removes the checkpoints that are no longer wanted, after reading the newest one back."""
    if world.rank == 0:  # A job that was killed in its last removal saves no more.
        remove_partial_folders(job.checkpoints)
    newest, unwanted = world.from_rank0(lambda: _unwanted(job, settings))
    if unwanted:
        require_valid(job.checkpoint(newest), world)
        world.from_rank0(lambda: _remove_steps(job, unwanted))


def _unwanted(job: JobFolder, settings: CheckpointSettings) -> tuple[int, list[int]]:
    """Returns the newest step, and the older ones that may go."""
    identity = identity_of(job)
    steps = [step for step in job.saved_steps() if is_own_checkpoint(job, step, identity)]
    temporary = {step for step in steps if job.temporary_mark(step).exists()}
    return max(steps, default=0), unwanted_among(steps, temporary, job, settings)


def unwanted_among(
    steps: list[int], temporary: set[int], job: JobFolder, settings: CheckpointSettings
) -> list[int]:
    """Returns the steps before the last that are temporary or not among the last few.

    Temporary checkpoints do not count towards those, and the end of a stage always stays.
    """
    keep_last, keep_every = settings.checkpoint_keep_last, settings.checkpoint_keep_every
    lasting = [step for step in steps if step not in temporary]
    kept = set(lasting[-keep_last:] if keep_last else lasting)
    if keep_every:
        kept |= {step for step in steps if step % keep_every == 0}
    older = [step for step in steps[:-1] if step not in kept]
    boundaries = History(job).boundaries if older else []
    return [step for step in older if step not in boundaries]


def remove_unwanted(job: JobFolder, settings: CheckpointSettings) -> bool:
    """Removes what `prune` had to leave to a reader. Says whether there was any such checkpoint."""
    newest, unwanted = _unwanted(job, settings)
    if not unwanted or read_state(job.checkpoint(newest)).step_guard["streak"]:
        return False
    require_valid(job.checkpoint(newest))
    _remove_steps(job, unwanted)
    return True


def _remove_steps(job: JobFolder, steps: list[int]) -> None:
    remove_checkpoints(_unheld(map(job.checkpoint, steps)))
    for step in steps:
        if not job.checkpoint(step).exists():
            with suppress(OSError):
                job.temporary_mark(step).unlink(missing_ok=True)


@contextmanager
def holding(folder: Path, holder: str | None = None) -> Iterator[None]:
    """Keeps a running job from removing a checkpoint while it is read, by a mark beside it.

    A reader that may not write there goes without, and gets a clear error if the checkpoint goes.
    """
    real = folder.resolve()
    mark = real.with_name(f".{real.name}.{holder or uuid.uuid4().hex[:8]}.held")
    with suppress(OSError):
        mark.touch()
    try:
        yield
    except UserError:
        if folder.exists():
            raise
        raise UserError(
            f"{folder} was removed while it was being read, as a job's older ones are. "
            "Take a newer one, or one that checkpoint_keep_every keeps."
        ) from None
    finally:
        with suppress(OSError):
            mark.unlink()


def release_holds(job: JobFolder, holder: str) -> None:
    for mark in job.checkpoints.glob(f".step-*.{holder}.held"):
        with suppress(OSError):
            mark.unlink()


def _unheld(folders: Iterable[Path]) -> list[Path]:
    """Returns the checkpoints that no reader holds, and removes the marks that have expired."""

    def holds(mark: Path) -> bool:
        with suppress(OSError):
            if time.time() - mark.stat().st_mtime < _HOLD_SECONDS:
                return True
            mark.unlink()
        return False

    return [x for x in folders if not any(map(holds, x.parent.glob(f".{x.name}.*.held")))]


def remove_checkpoints(folders: list[Path]) -> None:
    for folder in folders:
        with writing(folder):  # Renamed first, so that a kill leaves no half of it in sight.
            shutil.rmtree(folder.rename(_partial_name(folder)), ignore_errors=True)


@contextmanager
def partial_folder(folder: Path) -> Iterator[Path]:
    """Yields a new hidden folder to fill and commit as `folder`, and removes it if that fails."""
    partial = _partial_name(folder)
    with writing(folder):
        partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial_name(folder: Path) -> Path:
    """Returns a new hidden name, as a rank of a killed job may still write under the last one."""
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_partial_folders(parent: Path) -> None:
    for leftover in parent.glob(".step-*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
