"""A job's data, for looking at and not for training."""

import glob
import json
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from maester.checkpoint.migrations import is_old_position, migrated_position
from maester.checkpoint.state import read_state
from maester.config import Config
from maester.config.loading import restored
from maester.config.settings import StepSettings
from maester.config.stages import spans_of, stage_configs
from maester.data.dataset import Batch, Dataset, Position
from maester.data.feed import Feed
from maester.errors import UserError, Warn
from maester.job.folder import JobFolder
from maester.job.history import History, Period
from maester.resolve.batch import guess_global_batch
from maester.resolve.data import data_spec_of, open_dataset, samples_settings
from maester.resolve.inheritance import skips_of_the_trunk
from maester.resolve.start import Start, find_start, newest_start
from maester.resolve.tokenizer import find_model
from maester.urls import is_url


@dataclass(frozen=True)
class DataView:
    step: StepSettings
    """Its `global_batch_size` is always set."""
    data: Dataset
    start: Start
    warnings: list[str]


def view_data(config: Config, stage: int = 0, saved: dict[str, Any] | None = None) -> DataView:
    """Opens the data of a config with that stage's settings. `saved` is an earlier position."""
    batch, warnings = guess_global_batch(config, stage)
    start = newest_start(config)
    _, tokenizer, architecture = find_model(config, start)
    spec = data_spec_of(config, tokenizer, architecture.vocab_size, batch)
    data, notes = open_dataset(spec, start.saved_data or saved or {}, None)
    step = config.part(StepSettings).changed(global_batch_size=batch)
    return DataView(step, data, start, [*warnings, *notes])


def batch_of_stage(stage: int, config: Config) -> int:
    return guess_global_batch(config, stage)[0]


def replay(
    config: Config, first: int, last: int, warn: Warn
) -> Iterator[tuple[int, Dataset, Batch]]:
    """Yields the global batches of steps `first` to `last`, each with its step and its dataset.

    They are as the job has trained on them, or for later steps as the config will.
    """
    job = JobFolder.of(config)
    history = History(job)
    start = _start_before(config, history, first)
    done, tokens = start.progress
    saved = start.saved_data
    if done >= first:
        raise UserError(f"The job's first step is {done + 1}. Give that or a later --first-step.")
    skips = history.skips if history.events else skips_of_the_trunk(start, job)
    reached = job.last_step()
    period = history.period_of(first)
    restarts = len((job.read_status() or {}).get("starts", [])) > 1
    if first <= reached and (period.is_inferred if period else restarts):
        warn(
            f"The job's history begins after step {first}, so its settings then may have differed."
        )

    later = [step for step in job.saved_steps() if step >= first]
    if later and is_old_position(read_state(job.checkpoint(later[0])).data):
        warn(f"The job read step {first} by an older Maester's rules, and these are today's.")

    def views() -> Iterator[tuple[DataView, float]]:
        """Yields the data of each stretch of steps, with the stretch's last step."""
        for each, until in _stretches(history, reached):
            if until > done:
                yield _as_it_was(each, history, config), until
        spans = spans_of(config, batch_of_stage, done, tokens)
        for span in spans:
            end = math.inf if span is spans[-1] else span.last
            yield view_data(span.config, span.number, saved), end

    for view, end in views():
        for warning in view.warnings:
            warn(warning)
        data, size = view.data, view.step.global_batch
        saved, _ = migrated_position(saved, data, start.checkpoint, done)
        position = _position_in(data, saved, done)
        with closing(data.batches(position, size)) as stream:
            feed = Feed(stream, skips, size * view.step.seq_len)
            while done < min(end, last):
                done += 1
                feed.advance(done)
                if feed.error:
                    raise feed.error
                position = feed.batch.after
                tokens += size * view.step.seq_len
                if done >= first:
                    yield done, data, feed.batch
        if done == last:
            return
        saved = data.save(position)


def _start_before(config: Config, history: History, step: int) -> Start:
    """Returns the job's newest checkpoint before that step, or else where the job began."""
    job = JobFolder.of(config)
    if earlier := [each for each in job.saved_steps() if each < step]:
        return find_start(config, job.checkpoint(earlier[-1]))
    if history.periods and job.last_step():
        began = history.periods[0].settings
        config = config.changed(**{x: began[x] for x in ("forced_load_path", "forced_load_parts")})
    is_branch = {"data", "scheduler"} & set(config.forced_load_parts)
    return find_start(config, None) if is_branch else Start()


def _position_in(data: Dataset, saved: dict[str, Any], done: int) -> Position:
    try:
        return data.restore(saved)[0] if saved else Position()
    except UserError as error:
        raise UserError(f"The job cannot go on from its data of step {done}. {error}") from None


def _stretches(history: History, reached: int) -> Iterator[tuple[Period, int]]:
    """Yields the last period of each run of periods with the same samples, and its last step."""

    def samples_of(pair: tuple[Period, int]) -> str:
        return json.dumps([samples_settings(pair[0].settings), pair[0].fingerprints])

    periods = [each for each in history.periods if each.step <= reached]
    ends = [*(each.step - 1 for each in periods[1:]), reached]
    for _, alike in groupby(zip(periods, ends, strict=False), samples_of):
        yield [*alike][-1]


def _as_it_was(period: Period, history: History, config: Config) -> DataView:
    """Opens the data of a past period. A source that has moved is sought by its content or name."""
    newest = {mark: x for each in history.periods for x, mark in each.fingerprints.items()}
    named = {Path(x).name: x for each in stage_configs(config) for x in each.dataset.data_dirs}

    def found(name: str) -> str:
        others = newest.get(period.fingerprints.get(name, "")), named.get(Path(name).name)
        return next((x for x in (name, *others) if x and _exists(x)), name)

    then = restored(period.settings, str(JobFolder.of(config).history))
    dataset = then.dataset.changed(data_dirs=list(map(found, then.dataset.data_dirs)))
    # A history without this setting was written when sources without weights had equal shares.
    if "max_epochs" not in period.settings["dataset"] and not (then.sft or then.speech):
        equal = [1.0] * len(dataset.data_dirs)
        dataset = dataset.changed(dataset_weights=dataset.dataset_weights or equal)
    own = {x: getattr(config, x) for x in ("dump_dir", "job_name", "checkpoint_folder")}
    if then.train_num_tokens:
        own["train_num_steps"] = period.settings["train_num_steps"]
    view = view_data(then.changed(dataset=dataset, **own))
    marks = view.data.fingerprints.values()
    for name, mark in period.fingerprints.items():
        if mark not in marks:
            raise UserError(f"The job trained on {name} as it was then, and it has changed since.")
    return view


def _exists(source: str) -> bool:
    if is_url(source):  # Only opening it tells.
        return True
    return Path(source).exists() or next(glob.iglob(source, recursive=True), None) is not None  # noqa: PTH207
