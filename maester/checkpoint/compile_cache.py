"""What inductor compiled, kept in the job's folder for a restart on nodes with empty caches."""

from contextlib import suppress
from pathlib import Path

import torch

from maester.config.settings import ParallelSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.world import World
from maester.files import write_bytes
from maester.job.folder import JobFolder
from maester.seeds import derive_seed


class CompileCache:
    """Loads and saves compiled code. That only saves time, so no failure of it is an error."""

    def __init__(
        self, job: JobFolder | None, settings: ParallelSettings, dims: ParallelDims, world: World
    ):
        """`job` is None for a job that never restarts, which needs no cache."""
        uses_inductor = settings.compile and settings.compile_backend == "inductor"
        self._job = job if uses_inductor else None
        # A graph names its GPU's index, and with collectives its rank's groups too. Without
        # those or a pipeline, the first node's ranks have compiled what all nodes need.
        differs_by_rank = dims.tp * dims.cp * dims.ep * dims.pp > 1
        self._writer_rank = world.rank if differs_by_rank else (world.device.index or 0)
        self._writes = self._writer_rank == world.rank

    def load(self) -> None:
        if self._job:
            with suppress(Exception):
                torch.compiler.load_cache_artifacts(self._file(self._job).read_bytes())

    def save(self) -> None:
        if self._job and self._writes:
            with suppress(Exception):
                if saved := torch.compiler.save_cache_artifacts():
                    artifacts, _ = saved
                    self._job.compiled.mkdir(exist_ok=True)
                    write_bytes(self._file(self._job), artifacts)

    def _file(self, job: JobFolder) -> Path:
        """Names the file after the folder's path and inode.

        The file holds code, which must not be run from a copy of someone else's job folder.
        """
        folder_id = derive_seed(str(job.root), job.root.stat().st_ino)
        return job.compiled / f"{folder_id:x}-rank{self._writer_rank}.bin"
