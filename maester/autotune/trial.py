"""One short run, in processes of its own, so that running out of memory ends only those."""

import os
import pickle
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from maester.autotune.options import Change, changes_to_try, work_of
from maester.config import Config
from maester.distributed.handshake import Purpose
from maester.distributed.hosts import load_same_code
from maester.distributed.world import World, start_world
from maester.errors import UserError, first_line
from maester.hardware.device import peak_memory_bytes, wait_for_device
from maester.hardware.limits import cap_memory, is_out_of_memory
from maester.launcher import Launch
from maester.planning.memory import fits
from maester.resolve.run import estimate_of, resolve
from maester.training.guards.kernel_check import checked_step
from maester.training.trainer import Trainer

OUT_OF_MEMORY = "ran out of memory"
TOO_LARGE = "is not estimated to fit"
REPEATED = "is a repeat"

_TIMING_SECONDS = 3
_MOST_ROUNDS = 20
_SHORT_STEP, _LONG_STEP = 2, 6
"""A step of many microbatches is timed from steps with these few for each pipeline rank."""


@dataclass(frozen=True)
class Request:
    config: Config
    known_work: frozenset[str] = frozenset()
    """These are the `work_of` keys of earlier trials. A trial with one of them is not timed."""
    must_fit: bool = False
    """If true, the trial is not timed unless the estimate says that it fits in memory."""


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    is_refused: bool = False
    """If true, `failure` is the message of a `UserError`."""
    tokens_per_second: float = 0
    peak_gib: float = 0
    work: str = ""
    """This is the trial's `work_of` key. It is empty if the trial has raised an error."""
    changes: list[Change] = field(default_factory=list)
    """These are worth trying next."""
    warnings: list[str] = field(default_factory=list)


def run_trial(file: Path) -> None:
    """Replaces the `Request` in the file by an `Outcome`, and ends the process."""
    request: Request = pickle.loads(file.read_bytes())
    try:
        config = request.config
        launch = Launch.from_environment()
        purpose = Purpose(folders=[Path(config.dump_dir)])
        world = start_world(launch, config.init_timeout_seconds, config.device, purpose)
        outcome = _measure(request, world)
        world.barrier()
    except UserError as error:
        outcome = Outcome(str(error), is_refused=True)
    except Exception as error:
        outcome = Outcome(
            OUT_OF_MEMORY if is_out_of_memory(error) else f"failed: {first_line(error)}"
        )
    file.write_bytes(pickle.dumps(outcome))
    has_raised = outcome.failure and not outcome.work
    os._exit(1 if has_raised else 0)  # A clean exit could wait for ranks that are in a collective.


def _measure(request: Request, world: World) -> Outcome:
    config, device = request.config, world.device
    load_same_code(world, config.plugins)
    world.require_a_device_each()
    spec = world.from_rank0(partial(resolve, config, world.size, device))
    estimate = estimate_of(spec, device)
    outcome = Outcome(work=work_of(estimate), changes=changes_to_try(estimate, device))
    if outcome.work in request.known_work:
        return replace(outcome, failure=REPEATED)
    if world.from_rank0(lambda: request.must_fit and not fits(estimate)):
        return replace(outcome, failure=TOO_LARGE)
    cap_memory(spec.limits, device)
    said: list[str] = []
    step = checked_step(spec, world, said.append)
    warnings = [line.removeprefix("Warning: ") for line in said if line.startswith("Warning")]
    seconds = _step_seconds(Trainer(spec, world, step), world)
    (peak,) = world.all_reduce_max(peak_memory_bytes(device) / 2**30)
    speed = step.global_batch * step.seq_len / seconds
    return replace(outcome, tokens_per_second=speed, peak_gib=peak, warnings=warnings)


def _step_seconds(trainer: Trainer, world: World) -> float:
    """Returns the median time of a step, without compiling and without reading the data.

    The time of a step of many microbatches is extrapolated from two shorter steps.
    """
    settings, dims = trainer.settings, trainer.mesh.dims
    size = settings.microbatch_size
    whole = settings.global_batch // dims.dp // size
    short, long = _SHORT_STEP * dims.pp, _LONG_STEP * dims.pp
    warm_up = min(whole, short)
    # GPipe holds the activations of all microbatches, so a shorter step would hide its memory.
    if whole <= short + long or settings.pipeline_schedule == "gpipe":
        short = long = whole
    with closing(trainer.batches()) as batches:

        def seconds_of(microbatches: int) -> float:
            batch = next(batches)
            arrays = {name: rows[: microbatches * size] for name, rows in batch.arrays.items()}
            world.barrier()
            began = time.perf_counter()
            trainer.train_step(replace(batch, arrays=arrays))
            wait_for_device(world.device)
            return world.all_reduce_max(time.perf_counter() - began)[0]

        trainer.load()
        seconds_of(warm_up)
        times: dict[int, list[float]] = {short: [], long: []}
        while sum(map(sum, times.values())) < _TIMING_SECONDS and len(times[long]) < _MOST_ROUNDS:
            for microbatches, seconds in times.items():
                seconds.append(seconds_of(microbatches))
    short_seconds, long_seconds = statistics.median(times[short]), statistics.median(times[long])
    per_microbatch = max(0, long_seconds - short_seconds) / max(1, long - short)
    return long_seconds + per_microbatch * (whole - long)
