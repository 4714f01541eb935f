"""What a job takes of its cluster beside GPUs: host memory, disk and time."""

import math
import os
import re
import shutil
from collections.abc import Sequence

from maester.cluster.site import Site
from maester.config import Config
from maester.config.cluster import slurm_seconds
from maester.errors import UserError
from maester.files import nearest_existing
from maester.planning.estimate import Estimate
from maester.planning.fit import machine_for, slurm_memory_problem
from maester.planning.pace import pace_of
from maester.planning.saves import Saves, disk_gib
from maester.resolve.spec import JobSpec, RunSpec
from maester.slurm import partition_limits

_HOUR = 3600
_USUAL_LIMIT = 24 * _HOUR
"""This is assumed for a partition that states no time limit."""


def estimate_at(spec: RunSpec, site: Site) -> Estimate:
    """Returns the stage's estimate on the site's nodes."""
    config = spec.config.changed(
        gpus_per_node=spec.config.gpus_per_node or site.gpus_per_node,
        container=spec.config.container or site.container,
    )
    return spec.estimate_on(machine_for(config, None))


class PlannedJob:
    """Holds the stages that a job has left, each with its estimate at the site."""

    def __init__(self, job: JobSpec, site: Site):
        self.specs = job.stages
        self.has_stages = bool(job.stored.stages)
        self.config = self.specs[0].config
        self.folder = self.specs[0].job
        self.saves = [
            Saves(each.checkpoints, estimate_at(each, site), each.span.first, each.span.last)
            for each in self.specs
        ]
        self.paces = [
            pace_of(saves.estimate, spec.config)
            for spec, saves in zip(self.specs, self.saves, strict=True)
        ]
        self.disk_gib = disk_gib(self.saves, self.folder.saved_steps())

    @property
    def seconds(self) -> float:
        """Estimates the time of all steps. It is infinite if the GPU's speed is unknown."""
        return sum(
            spec.span.steps * pace.step_seconds if pace else math.inf
            for spec, pace in zip(self.specs, self.paces, strict=True)
        )


def require_host_memory(specs: Sequence[RunSpec], site: Site, gpus_per_node: int) -> None:
    """Raises a `UserError` if a stage needs more host memory than the site asks of SLURM."""
    asked = site.host_gib_per_rank(gpus_per_node)
    if asked is None:
        return
    for spec in specs:
        if problem := slurm_memory_problem(estimate_at(spec, site), asked):
            raise UserError(problem)


def disk_problem(jobs: Sequence[PlannedJob]) -> str | None:
    """Says why the jobs' checkpoints will not fit their file system. It does not show quotas."""
    folder = nearest_existing(jobs[0].folder.checkpoints)
    needed = sum(job.disk_gib for job in jobs)
    free = shutil.disk_usage(folder).free / 2**30
    if needed <= free:
        return None
    return (
        f"The checkpoints and the export need {needed:,.1f} GiB, and {folder} has {free:,.1f} "
        f"free. A checkpoint takes {jobs[0].saves[0].checkpoint_gib:,.1f}. Keep fewer, "
        "with checkpoint_keep_last and checkpoint_keep_every, or give another dump_dir."
    )


def time_limit(jobs: Sequence[PlannedJob], site: Site) -> str:
    """Returns the config's `time`, or else what the longest job needs, within the partition's."""
    config = jobs[0].config
    if config.time:
        return config.time
    limits = partition_limits(_partition(config, site))
    most = min(map(slurm_seconds, limits), default=_USUAL_LIMIT)
    margin = config.stop_margin_seconds or 0
    if margin >= most:
        raise UserError(f"stop_margin_seconds should be less than the time limit of {most:,} s.")
    # The estimate is rough, and a job also has to load, compile, validate and save.
    wanted = 2 * max(job.seconds for job in jobs) + _HOUR + margin
    hours = math.ceil(min(wanted, most) / _HOUR)
    minutes = min(hours * _HOUR, most) // 60
    return f"{minutes // 1440}-{minutes // 60 % 24:02}:{minutes % 60:02}:00"


def _partition(config: Config, site: Site) -> str | None:
    """Returns the job's partition. A site's own options come last in the script, and so win."""
    options = " ".join(site.sbatch_for(config.gpus_per_node or site.gpus_per_node))
    named = re.findall(r"(?:^| )(?:--partition[= ]|-p ?)[\"']?([\w,.-]+)", options)
    own = config.partition or site.partition or os.environ.get("SBATCH_PARTITION")
    return named[-1] if named else own
