"""`maester preflight`: testing the nodes, and then proving the job's step on them."""

import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from maester.cluster.preflight.miniature import Miniature, miniature_of, write_inputs
from maester.cluster.preflight.nodes import check_nodes
from maester.cluster.preflight.proof import least_limit, prove
from maester.config import Config
from maester.config.settings import StepSettings
from maester.config.stages import name_of, stage_configs
from maester.distributed.dims import ParallelDims
from maester.distributed.hosts import load_same_code
from maester.distributed.world import World
from maester.errors import SharedError, printable
from maester.files import nearest_existing, writing
from maester.job.folder import JobFolder, as_resumed
from maester.models.spec import ModelSpec
from maester.resolve.frozen_model import find_frozen_model
from maester.resolve.plan import planned_estimate, planned_model
from maester.training.guards.kernel_check import checked_kernels
from maester.training.guards.watchdog import Watchdog

Say = Callable[[str], None]

_SCRATCH = ".preflight-"
_LOOSEST_LIMIT = 0.1


def run_preflight(config: Config, world: World) -> int:
    """Runs all checks on all ranks, and returns 1 if there is an error. A slow node only warns."""

    def say(line: str) -> None:
        if world.rank == 0:
            print(printable(line), flush=True)

    load_same_code(world, config.plugins)
    config = world.from_rank0(partial(as_resumed, config))
    root = JobFolder.of(config).root
    folder = world.from_rank0(partial(nearest_existing, root))
    notes = check_nodes(config, world, folder, say)
    for note in notes:
        say(note)
    if not _has_error(notes):
        scratch = world.from_rank0(partial(_make_scratch, folder, is_the_jobs=folder == root))
        try:
            notes += _prove_stages(config, world, scratch, say)
            world.barrier()
        finally:
            if world.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
    if not notes:
        say("All ranks are sound.")
    world.barrier()
    return int(_has_error(notes))


def _has_error(notes: list[str]) -> bool:
    return any(note.startswith("Error") for note in notes)


def _make_scratch(folder: Path, is_the_jobs: bool) -> Path:
    """Makes a folder in or near the job's, so that the miniature saves to the same disk."""
    if is_the_jobs:
        for left_by_a_kill in folder.glob(f"{_SCRATCH}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with writing(folder):
        scratch = Path(tempfile.mkdtemp(dir=folder, prefix=_SCRATCH))
        write_inputs(scratch)
    return scratch


def _prove_stages(config: Config, world: World, scratch: Path, say: Say) -> list[str]:
    """Proves each stage whose miniature differs from those of the earlier ones.

    Prints the errors and warnings, and also returns them.
    """
    notes: list[str] = []
    proved: list[Miniature] = []

    def note(line: str) -> None:
        say(line)
        if line.startswith(("Error", "Warning")):
            notes.append(line)

    stages = world.from_rank0(partial(stage_configs, config))
    for number, stage in enumerate(stages):
        began = time.perf_counter()
        what = f"the step of {name_of(config, number).lower()}" if number else "the step"
        try:
            plan = partial(_plan, stage, stages[:number], world, scratch)
            models, step, dims, miniature = world.from_rank0(plan)
            if miniature in proved:
                continue
            proved.append(miniature)
            spec = miniature.resolve(world)
        except SharedError as error:
            note(f"Warning: {what} cannot be proved here. {error}")
            continue
        try:
            # The job will go without the kernels that fail their check, and so does its miniature.
            with Watchdog(world, spec.job, spec.guards).watching():
                sound = checked_kernels(step, models, dims, world, note, stage.evaluation.is_on)
        except SharedError as error:
            note(f"Error: {error}")
            break
        fallbacks = {name: value for name, value in sound if value != getattr(step, name)}
        miniature = miniature.changed(**fallbacks)
        if fault := prove(miniature, world, say):
            note(f"Error: {what} is wrong: {fault}.")
            break
        seconds = time.perf_counter() - began
        say(f"Proved {what} of {spec.config.model_name} as {dims} in {seconds:.1f} s")
        if (limit := least_limit(spec)) > _LOOSEST_LIMIT:
            note(
                f"Warning: summing so many ranks' gradients in {step.mixed_precision_reduce} may "
                f"be off by {limit:.0%}, so that proves little. Set mixed_precision_reduce = "
                '"float32".'
            )
    return notes


def _plan(
    config: Config, earlier: list[Config], world: World, scratch: Path
) -> tuple[list[ModelSpec], StepSettings, ParallelDims, Miniature]:
    """Returns the job's model and any teacher, its decided step and layout, and its miniature."""
    model, _ = planned_model(config)
    job = planned_estimate(config, model, world.size, world.device, earlier)
    teacher = find_frozen_model(config)
    models = [model, teacher.model] if teacher else [model]
    return models, job.step, job.dims, miniature_of(config, model, job, scratch)
