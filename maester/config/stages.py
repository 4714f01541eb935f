"""Works out the settings of each of a job's stages, and the steps that it takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from maester.config.cluster import ClusterSettings
from maester.config.loading import LENGTHS, extended
from maester.config.settings import Config, JobSettings, Stage
from maester.errors import UserError

_WHOLE_JOB_SETTINGS = {
    *JobSettings.model_fields,
    *ClusterSettings.model_fields,
    *("stages", "tokenizer_name", "forced_load_path", "forced_load_parts"),
    *("enable_checkpoint", "checkpoint_folder", "checkpoint_mirror", "num_epochs"),
    "notify_command",
}
"""No stage may set these."""


@dataclass(frozen=True)
class Span:
    """Describes the steps that a stage has left, from `first` to `last` inclusive."""

    number: int
    """This many of the `[[stages]]` apply. The config's own settings are stage 0."""
    config: Config
    first: int
    last: int
    earlier: Sequence[Config] = ()
    """These are the configs of the stages before this one."""

    @property
    def steps(self) -> int:
        return max(0, self.last - self.first + 1)

    def __str__(self) -> str:
        left = f"steps {self.first:,} to {self.last:,}" if self.steps else "no step is left"
        return f"Stage {self.number}: {left}"


def require_one_length(config: Config) -> None:
    """Refuses a config, as a user wrote it, that gives the run's length in two ways."""
    for own in stage_configs(config):
        given = [x for x in LENGTHS if x in own.model_fields_set and getattr(own, x) is not None]
        if len(given) > 1:
            raise UserError(f"{given[1]} and {given[0]} are both set. Remove one of them.")


def stage_configs(config: Config) -> list[Config]:
    """Returns each stage's whole config, indexed by the stage's number. None has `stages`
    itself."""
    if not config.stages:
        return [config]
    if not config.enable_checkpoint:
        raise UserError("A stage begins from a checkpoint. Remove enable_checkpoint = false.")
    if config.num_epochs:
        raise UserError("num_epochs cannot count over stages. Set train_num_steps in its place.")
    configs = [config.changed(stages=[])]
    for number, stage in enumerate(config.stages, start=1):
        with blaming(config, number):
            for earlier in config.stages[: number - 1]:
                if earlier.start[0] == stage.start[0] and earlier.start >= stage.start:
                    raise UserError("It does not begin after the stage before it. Reorder them.")
            if refused := stage.settings.keys() & _WHOLE_JOB_SETTINGS:
                raise UserError(f"{min(refused)} holds for the whole job. Set it above the stages.")
            configs.append(extended(configs[-1], stage.settings))
    if any(each.dataset.max_epochs for each in configs):
        raise UserError(
            "dataset.max_epochs cannot count over stages. Give each stage dataset_weights in its "
            "place: `maester data inspect` shows their epochs."
        )
    return configs


@contextmanager
def blaming(config: Config, number: int) -> Iterator[None]:
    """Puts the stage's name before the message of a `UserError`, unless it is stage 0."""
    try:
        yield
    except UserError as error:
        if not number:
            raise
        raise UserError(f"{name_of(config, number)}: {error}") from None


def name_of(config: Config, number: int) -> str:
    setting, value = config.stages[number - 1].start
    return f"Stage {number} ({setting} = {value})"


def spans_of(
    config: Config, batch_of: Callable[[int, Config], int], done: int = 0, tokens: int = 0
) -> list[Span]:
    """Returns the stages that a job has yet to run, after `done` steps and that many `tokens`.

    The first may have no step left. `batch_of` gives a stage's global batch size from its number
    and its config. A span's config has the `train_num_steps` that any `train_num_tokens` come to.
    """
    configs = stage_configs(config)
    current = _current_stage(config, configs, done, tokens)

    def tokens_per_step(number: int) -> int:
        with blaming(config, number):
            return batch_of(number, configs[number]) * configs[number].seq_len

    for number in range(current, len(configs)):
        if target := configs[number].train_num_tokens:
            last = _step_reaching(target, config.stages, current, tokens_per_step, done, tokens)
            configs[number] = configs[number].changed(train_num_steps=last)

    spans: list[Span] = []
    for number in range(current, len(configs)):
        own = configs[number]
        to_the_end = Span(number, own, done + 1, own.train_num_steps, configs[:number])
        if number == len(config.stages):
            return [*spans, to_the_end]
        step_tokens = tokens_per_step(number)
        boundary, *later_boundaries = (
            _last_step_before(stage, done, tokens, step_tokens) for stage in config.stages[number:]
        )
        for later, later_boundary in enumerate(later_boundaries, start=number + 2):
            if later_boundary <= boundary:
                raise UserError(
                    f"{name_of(config, later)} would begin at step {later_boundary + 1:,}, and so "
                    f"leave stage {number + 1} no step. Let it begin later."
                )
        next_end = configs[number + 1].train_num_steps
        if next_end <= boundary < own.train_num_steps:
            raise UserError(
                f"{name_of(config, number + 1)}: train_num_steps is {next_end:,}, and the stage "
                f"begins at step {boundary + 1:,}. Give the job's last step, not the stage's "
                "length."
            )
        if boundary > own.train_num_steps or next_end <= boundary:  # The job ends in this stage.
            return [*spans, to_the_end]
        spans.append(replace(to_the_end, last=boundary))
        tokens += (boundary - done) * step_tokens
        done = boundary
    raise AssertionError("The last stage returns.")


def _current_stage(config: Config, configs: list[Config], done: int, tokens: int) -> int:
    """Returns the number of the stage of the job's next step, or of its last if none is left."""
    current = 0
    for number, stage in enumerate(config.stages, start=1):
        target = configs[number].train_num_tokens
        goes_on = tokens < target if target else done < configs[number].train_num_steps
        step = done + 1 if goes_on else done
        has_begun = (
            step >= stage.from_step if stage.from_step else tokens >= (stage.from_tokens or 0)
        )
        if has_begun:
            current = number
    return current


def _step_reaching(
    target: int,
    stages: list[Stage],
    number: int,
    tokens_per_step: Callable[[int], int],
    done: int,
    tokens: int,
) -> int:
    """Returns the step at which a job that is in stage `number` has trained on `target` tokens.

    It counts each stage's steps at their own size, so that the schedule runs on over a boundary.
    """
    size = tokens_per_step(number)
    last = done + max(0, -((tokens - target) // size))
    if number == len(stages):
        return last
    boundary = max(done, _last_step_before(stages[number], done, tokens, size))
    if last <= boundary:
        return last
    tokens += (boundary - done) * size
    return _step_reaching(target, stages, number + 1, tokens_per_step, boundary, tokens)


def _last_step_before(stage: Stage, done: int, tokens: int, step_tokens: int) -> int:
    if stage.from_step:
        return stage.from_step - 1
    return done + math.ceil(((stage.from_tokens or 0) - tokens) / step_tokens)


def config_of_stage(config: Config, number: int) -> Config:
    """Returns that stage's config, or the last stage's if the config no longer has so many."""
    configs = stage_configs(config)
    return configs[min(number, len(configs) - 1)]
