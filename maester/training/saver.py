"""Decides when a job saves, saves while it trains on, and saves and exports at its end."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from torch import Tensor

from maester.checkpoint.state import State
from maester.checkpoint.store import prune, remove_checkpoints, require_valid, write_checkpoint
from maester.checkpoint.tensors import HostCopy, Shard, parts_of
from maester.config.settings import CheckpointSettings
from maester.data.tokenizer import Tokenizer
from maester.distributed.world import World
from maester.errors import UserError
from maester.files import commit_folder, read_json, sync, writing
from maester.hf.export import export_checkpoint, is_export_of
from maester.job.folder import EXPORT_STAMP, JobFolder
from maester.job.identity import has_moved
from maester.training.trainer import Trainer


class Saver:
    """Writes checkpoints, one at a time. All ranks must call `save` and `wait` together."""

    def __init__(
        self,
        settings: CheckpointSettings,
        job: JobFolder,
        world: World,
        tokenizer: Tokenizer,
        say: Callable[[str], None],
    ):
        self._settings = settings
        self._job = job
        self._tokenizer = tokenizer
        self._source = job.source if world.rank == 0 and job.source.exists() else None
        self._say = say
        self._world = world.for_another_thread()
        self._copy = HostCopy(world.device)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Says whether a save is due by the step or by this rank's clock. The ranks then vote."""
        seconds = self._settings.checkpoint_interval_seconds
        by_clock = seconds is not None and time.monotonic() - self._saved_at >= seconds
        by_step = step % self._settings.checkpoint_interval == 0
        return self._settings.enable_checkpoint and (by_step or by_clock)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def save(
        self,
        state: State,
        tensors: Mapping[str, Tensor],
        keep_older: bool = False,
        is_temporary: bool = False,
    ) -> None:
        """Writes a checkpoint, and returns when it is whole.

        Older checkpoints are then pruned, unless `keep_older` is set or the step was not finite. A
        temporary checkpoint is pruned as soon as there is a newer one.
        """
        self.wait()
        self._write(state, parts_of(tensors), keep_older, is_temporary)
        self._saved_at = time.monotonic()

    def start(
        self, state: State, tensors: Mapping[str, Tensor], is_temporary: bool = False
    ) -> None:
        """Begins a save. With `checkpoint_async` it returns once the tensors are in host memory."""
        if not self._settings.checkpoint_async:
            return self.save(state, tensors, is_temporary=is_temporary)
        self.wait()
        parts = self._copy.take(tensors)

        def write() -> None:
            try:
                self._write(state, parts, keep_older=False, is_temporary=is_temporary)
            except BaseException as error:
                self._error = error

        # A daemon, so that a rank that crashes does not wait for the others for ever.
        self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
        self._thread.start()
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its error if it has failed."""
        self.linger(None)
        if self._error:
            raise self._error

    def linger(self, seconds: float | None) -> None:
        """Gives a save that is under way this long to finish, and ignores its error."""
        if self._thread:
            self._thread.join(seconds)

    def save_the_end(self, trainer: Trainer) -> bool:
        """Saves the last step that the trainer has made, and returns whether an export is due.

        A restart makes up for whatever a kill here prevents.
        """
        settings, job, world = self._settings, self._job, trainer.world
        last = job.checkpoint(trainer.step)
        bad_steps = trainer.guard.failed_steps
        finished = trainer.step == trainer.spec.last_step and not bad_steps
        self.wait()
        saved, exported = world.from_rank0(
            lambda: (last.exists(), is_export_of(last, job.export, settings.export_dtype))
        )
        exports = finished and settings.model_weights_only and not exported
        worth_saving = settings.enable_checkpoint and (trainer.step > 0 or finished)
        if not saved and (worth_saving or exports):
            # After bad steps, an earlier checkpoint may be the one to go back to.
            self.save(*trainer.snapshot(), keep_older=bool(bad_steps) or not worth_saving)
        elif finished and not trainer.guard.streak:
            prune(job, world, settings)
        if exports:
            require_valid(last, world)
        return exports

    def export(self, trainer: Trainer) -> None:
        """Exports the last checkpoint as a Hugging Face model. Only rank 0 calls this."""
        last, out = self._job.checkpoint(trainer.step), self._job.export
        with self._keeping_earlier_export(trainer.step):
            export_checkpoint(last, out, self._settings.export_dtype, replace=True)
        self._say(f"Exported step {trainer.step} to {out}")
        if not self._settings.enable_checkpoint and last != trainer.spec.start.checkpoint:
            remove_checkpoints([last])  # It was only written to be exported.

    @contextmanager
    def _keeping_earlier_export(self, step: int) -> Iterator[None]:
        """Moves aside the export of an extended job's earlier end, and back if the new one
        fails."""
        stamp = self._job.export / EXPORT_STAMP
        if not stamp.is_file() or (earlier := read_json(stamp)["step"]) == step:
            yield
            return
        place = self._job.earlier_export(earlier)
        with writing(place):
            commit_folder(self._job.export, place, replace=True)
        try:
            yield
        except BaseException:
            with suppress(OSError):
                place.rename(self._job.export)
            raise
        self._say(f"The export of step {earlier} is now {place}")

    def _make_checkpoints_folder(self) -> None:
        if has_moved(self._job):
            raise UserError(f"The folder {self._job.root} was moved or removed while the job ran.")
        inner = self._job.checkpoints.relative_to(self._job.root)
        with writing(self._job.checkpoints):  # A claimed folder that moves must not come back.
            for each in reversed([inner, *inner.parents[:-1]]):
                (self._job.root / each).mkdir(parents=self._job.id is None, exist_ok=True)

    def _write(
        self, state: State, parts: dict[str, Shard], keep_older: bool, is_temporary: bool
    ) -> None:
        began, folder = time.perf_counter(), self._job.checkpoint(state.step)
        self._world.from_rank0(self._make_checkpoints_folder)
        if self._world.rank == 0:
            with suppress(OSError):  # A rollback may have left this step's mark behind.
                self._job.temporary_mark(state.step).unlink(missing_ok=True)
            with suppress(OSError):  # A restart will not repeat these steps' lines.
                sync(self._job.metrics)
        job_id, source = self._job.id, self._source
        write_checkpoint(folder, self._world, state, self._tokenizer, parts, job_id, source)
        if self._world.rank == 0 and self._settings.enable_checkpoint:
            with suppress(OSError):
                self._job.has_saved.touch()
                if is_temporary:
                    self._job.temporary_mark(state.step).touch()
        self._say(f"Saved {folder} in {time.perf_counter() - began:.1f} s")
        if not (keep_older or state.step_guard["streak"]):
            prune(self._job, self._world, self._settings)
