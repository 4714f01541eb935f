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

OUT_OF_MEMORY, TOO_LARGE, REPEATED = "ran out of memory", "is not estimated to fit", "is a repeat"
_SECONDS, _MOST_ROUNDS = 3, 20
_FEW, _MORE = 2, 6


@dataclass(frozen=True)
class Request:
    config: Config
    known_work: frozenset[str] = frozenset()
    """What earlier trials have done."""
    must_fit: bool = False
    """By the estimate."""


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    is_refused: bool = False
    """The failure is a `UserError`'s message."""
    tokens_per_second: float = 0
    peak_gib: float = 0
    work: str = ""
    changes: list[Change] = field(default_factory=list)
    """What is worth trying."""
    warnings: list[str] = field(default_factory=list)


def run_trial(file: Path) -> None:
    """Replaces the `Request` in the file by an `Outcome`, and ends the process."""
    request: Request = pickle.loads(file.read_bytes())
    try:
        config = request.config
        launch, purpose = Launch.from_environment(), Purpose(folders=[Path(config.dump_dir)])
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
    os._exit(int(bool(outcome.failure and not outcome.work)))  # Others may be in a collective.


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
    """The median of some rounds after a first, which compiles. Reading the data is left out."""
    size = trainer.settings.microbatch_size
    count = trainer.settings.global_batch // trainer.mesh.dims.dp // size
    # A step of many microbatches lies on the line through two shorter ones.
    few, more = (each * trainer.mesh.dims.pp for each in (_FEW, _MORE))
    first = min(count, few)
    holds_all = trainer.settings.pipeline_schedule == "gpipe"  # Fewer would hide its memory.
    few, more = (few, more) if count > few + more and not holds_all else (count, count)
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
        seconds_of(first)
        rounds: list[list[float]] = []
        while sum(map(sum, rounds)) < _SECONDS and len(rounds) < _MOST_ROUNDS:
            rounds.append([seconds_of(each) for each in sorted({few, more})])
    short, long = (statistics.median(each[n] for each in rounds) for n in (0, -1))
    return long + max(0, long - short) * (count - more) / max(1, more - few)
