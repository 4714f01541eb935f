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
    """It only saves time, so nothing that goes wrong with it is an error."""

    def __init__(
        self, job: JobFolder | None, settings: ParallelSettings, dims: ParallelDims, world: World
    ):
        """A job that never restarts gives no folder."""
        inductor = settings.compile and settings.compile_backend == "inductor"
        self._job = job if inductor else None
        # A graph names its GPU's index, and with collectives its rank's groups too. Without
        # those or a pipeline, the first node's ranks have compiled what all nodes need.
        is_its_own = dims.tp * dims.cp * dims.ep * dims.pp > 1
        self._author = world.rank if is_its_own else world.device.index or 0
        self._writes = self._author == world.rank

    def load(self) -> None:
        if self._job:
            with suppress(Exception):
                torch.compiler.load_cache_artifacts(self._file(self._job).read_bytes())

    def save(self) -> None:
        if self._job and self._writes:
            with suppress(Exception):
                if compiled := torch.compiler.save_cache_artifacts():
                    self._job.compiled.mkdir(exist_ok=True)
                    write_bytes(self._file(self._job), compiled[0])

    def _file(self, job: JobFolder) -> Path:
        """It holds code. Named after this very folder, it is not run from someone else's copy."""
        root = job.root
        place = derive_seed(str(root), root.stat().st_ino)
        return job.compiled / f"{place:x}-rank{self._author}.bin"
