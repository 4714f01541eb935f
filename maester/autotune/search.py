"""Trying one change at a time, and keeping each that is quicker."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from maester.autotune.options import FLOAT8, FRUGAL, MXFP8, Change
from maester.autotune.supervisor import CUT_SHORT, supervise
from maester.autotune.trial import OUT_OF_MEMORY, REPEATED, Outcome, Request
from maester.config import Config
from maester.config.stages import config_of_stage
from maester.distributed.world import World
from maester.errors import SharedError, warn
from maester.job.folder import JobFolder, as_resumed
from maester.job.history import History
from maester.parallel.layouts import resolve_dims
from maester.planning.advice import as_toml
from maester.resolve.batch import global_batch
from maester.training.guards.stopping import StopRequests


@dataclass(frozen=True)
class Trial:
    changes: Change
    """These are all the settings in which the trial differs from the config."""
    outcome: Outcome


def _current_stage(config: Config) -> tuple[Config, str]:
    """Returns the config of the stage in which the job last started, and a name for that stage."""
    periods = History(JobFolder.of(config)).periods
    number = min(periods[-1].stage if periods else 0, len(config.stages))
    name = f"stage {number}" if number else "the config"
    return config_of_stage(config, number), name


def tune(config: Config, world: World, minutes: float, environment: dict[str, str]) -> int:
    """Searches for the fastest settings on all ranks, and prints them as TOML.

    This process takes no GPU. The trials run in processes of their own, with `environment`.
    """
    config, name = world.from_rank0(lambda: _current_stage(as_resumed(config)))
    data_ranks = world.from_rank0(lambda: resolve_dims(config, world.size).dp)
    batch_size = world.from_rank0(partial(global_batch, config, data_ranks))
    deadline = time.monotonic() + 60 * minutes
    requests = StopRequests()

    def keeping_the_batch(changes: Change) -> Change:
        """Adds the settings that keep the global batch if the microbatch size changes."""
        if "train_batch_size" not in changes:
            return changes
        steps = batch_size // data_ranks // changes["train_batch_size"]
        return changes | {"global_batch_size": batch_size, "gradient_accumulation_steps": steps}

    def must_stop() -> bool:
        return bool(requests.pending()) or time.monotonic() > deadline

    def run(changes: Change, known: frozenset[str], must_fit: bool) -> Outcome:
        request = Request(config.changed(**keeping_the_batch(changes)), known, must_fit)
        outcome = supervise(request, world, environment, must_stop)
        if world.rank == 0 and outcome.failure != REPEATED:
            print(_row(Trial(changes, outcome)), flush=True)
            for warning in outcome.warnings:
                warn(warning)
        return outcome

    if world.rank == 0:
        print(f"# {'Tokens/s':>12} {'GiB':>6}  Changes", flush=True)
    with requests.listening():
        best, remarks = search(config, run)
    if world.rank == 0:
        if lines := as_toml(keeping_the_batch(best.changes)):
            heading = f"# The fastest. These replace {name}'s own lines:"
        else:
            heading = "# The config is fastest as it is."
        print("\n".join(["", *remarks, heading, *lines]))
    return 0


def search(
    config: Config, run: Callable[[Change, frozenset[str], bool], Outcome]
) -> tuple[Trial, list[str]]:
    """Tries each change on top of the best so far. Returns the fastest trial, and remarks.

    `run(changes, known_work, must_fit)` runs one trial. `Request` explains its arguments.
    """
    best = Trial({}, run({}, frozenset(), False))
    if best.outcome.failure == OUT_OF_MEMORY:
        best = Trial(FRUGAL, run(FRUGAL, frozenset(), False))
    if failure := best.outcome.failure:
        if best.outcome.is_refused:
            raise SharedError(failure)
        fix = " Raise --minutes." if failure == CUT_SHORT else ""
        raise SharedError(f"The first trial {failure}.{fix}")
    known = {best.outcome.work}
    remarks = []
    for change in best.outcome.changes:
        if all(best.changes.get(k, getattr(config, k)) == v for k, v in change.items()):
            continue  # The best trial has these values already.
        changes = {k: v for k, v in (best.changes | change).items() if v != getattr(config, k)}
        outcome = run(changes, frozenset(known), True)
        if outcome.failure == CUT_SHORT:
            return best, ["# Not all was tried. --minutes allows more time."]
        known.add(outcome.work)
        gain = outcome.tokens_per_second / best.outcome.tokens_per_second
        if change in (FLOAT8, MXFP8) and not outcome.failure:
            name = "enable_float8" if change == FLOAT8 else 'enable_float8 with "mxfp8"'
            remarks.append(f"# {name} is {gain:.2f} times as fast, but changes the run.")
        elif gain > 1:
            best = Trial(changes, outcome)
    return best, remarks


def _row(trial: Trial) -> str:
    """Describes a trial in a comment, so that all that the command prints is TOML."""
    outcome = trial.outcome
    changes = ", ".join(as_toml(trial.changes)) or "none"
    if outcome.failure:
        failure = outcome.failure.partition("\n")[0]
        if outcome.is_refused:
            failure = f"is refused: {failure}"
        return f"# {'-':>12} {'-':>6}  {changes}: {failure}"
    return f"# {outcome.tokens_per_second:>12,.0f} {outcome.peak_gib:>6.1f}  {changes}"
