"""Ties a job's stages together: how each will find the one before it, and the config to store."""

from dataclasses import replace
from typing import Any, get_args

from maester.checkpoint.state import State
from maester.config import Config
from maester.config.fields import Group
from maester.config.loading import flattened
from maester.config.settings import LoadPart, Stage
from maester.config.stages import name_of, stage_configs
from maester.distributed.dims import ParallelDims
from maester.errors import UserError
from maester.parallel.layouts import resolve_dims
from maester.resolve.spec import RunSpec
from maester.resolve.start import Start
from maester.urls import absolute

_PATH_SETTINGS = {
    "dataset": ("data_dirs", "eval_dirs"),
    "sft": ("packed_path",),
    "evaluation": ("include_path",),
}
"""These entries of each table are paths, which the stored config has as absolute ones."""


def start_after(spec: RunSpec, optimizer_classes: dict[str, str]) -> Start:
    """Returns the start that the next stage will have, from the checkpoint that ends `spec`.

    That checkpoint does not exist yet. Foreseeing it lets all stages be checked at the first start.
    """
    tokenizer, start = spec.data.tokenizer, spec.start
    state = State(
        step=spec.span.last,
        tokens=0,
        seq_len=spec.step.seq_len,
        tokenizer_name=spec.config.tokenizer_name,
        bos_token=tokenizer.bos,
        eos_token=tokenizer.eos,
        stop_token=tokenizer.stop,
        data=spec.data.save(spec.position),
        optimizer_classes=optimizer_classes,
        optimizer_values={},
        loss_scale=None,
        step_guard={},
        **spec.model.stored(),
    )
    return replace(
        start,
        architecture=state.architecture if start.name else None,
        state=state,
        parts=get_args(LoadPart),
        resumes=True,
        is_foreseen=True,
    )


def stored_config(config: Config, specs: list[RunSpec]) -> Config:
    """Returns the config for the job's `config.json`, from which the same job can start again.

    Without stages, that is the resolved config. With stages, the resolved config is that of the
    current stage, and so includes what the stages up to it have set. The stored config must
    describe the whole job, so it has the settings of stage 0, and `[[stages]]` on top of them.

    `specs` are those of the stages that are left, beginning with the current one.
    """
    current = specs[0]
    if not config.stages:
        return current.config
    configs = stage_configs(config)
    resolved_batches = {spec.span.number: spec.step.global_batch for spec in specs}
    batches = [
        resolved_batches.get(number) or _unresolved_global_batch(stage_config, current.dims)
        for number, stage_config in enumerate(configs)
    ]
    stages = [
        _stored_stage(stage, configs[number], batches[number], batches[number - 1])
        for number, stage in enumerate(config.stages, start=1)
    ]
    stage_0 = _without_stage_changes(current.config, configs[current.span.number], configs[0])
    tables = {
        name: table.changed(**_absolute_paths(table, name))
        for name in _PATH_SETTINGS
        if (table := getattr(stage_0, name))
    }
    return stage_0.changed(**tables, global_batch_size=batches[0], stages=stages)


def _stored_stage(stage: Stage, config: Config, batch: int, batch_before: int) -> Stage:
    """Returns a `[[stages]]` table that means the same on other ranks and in another folder.

    It has a global batch size in place of the accumulation, and absolute paths. `config` is that
    stage's whole config.
    """
    settings = stage.as_table()
    settings.pop("gradient_accumulation_steps", None)
    for name in _PATH_SETTINGS.keys() & settings.keys():
        paths = _absolute_paths(getattr(config, name), name)
        settings[name] = settings[name] | {
            entry: path for entry, path in paths.items() if entry in settings[name]
        }
    if batch != batch_before:
        settings["global_batch_size"] = batch
    return Stage(**settings)


def _unresolved_global_batch(config: Config, current_dims: ParallelDims) -> int:
    """Returns the global batch size of a stage that is over, or that the job will not reach."""
    try:
        dims = resolve_dims(config, current_dims.world)
    except UserError:  # Its layout need not suit these ranks, as it does not run on them.
        dims = current_dims
    per_rank = config.microbatch_size * config.gradient_accumulation_steps
    return config.global_batch_size or per_rank * dims.dp


def _without_stage_changes(resolved: Config, staged: Config, original: Config) -> Config:
    """Returns `resolved` with the original value of each setting that stages have changed.

    `original` is the user's config of stage 0, and `staged` that of the current stage. `resolved`
    is `staged` with its unset values decided. Where `staged` and `original` differ, a stage has
    made a change, which is undone. All else keeps its resolved value, also within a table.
    """
    restored: dict[str, Any] = {}
    for name, before in _original_values(staged, original).items():
        after = getattr(staged, name)
        if isinstance(before, Group) and isinstance(after, Group):
            restored[name] = getattr(resolved, name).changed(**_original_values(after, before))
        else:
            restored[name] = before
    return resolved.changed(**restored)


def _original_values(staged: Group, original: Group) -> dict[str, Any]:
    """Returns the original value of each setting in which the two differ."""
    return {name: value for name, value in original if value != getattr(staged, name)}


def _absolute_paths(table: Group | None, name: str) -> dict[str, Any]:
    """Returns the path settings that the table called `name` has, made absolute."""
    paths: dict[str, Any] = {}
    for entry in _PATH_SETTINGS[name]:
        value = getattr(table, entry, None)
        if value and isinstance(value, list):
            paths[entry] = list(map(absolute, value))
        elif value:
            paths[entry] = absolute(value)
    return paths


def set_by_stages(config: Config, after: int, until: int) -> set[str]:
    """Returns the dotted names of what the stages numbered `after` + 1 to `until` set."""
    return {name for each in config.stages[after:until] for name in flattened(each.settings)}


def stage_warnings(config: Config, stored: Config, specs: list[RunSpec]) -> list[str]:
    """Warns of a stage that is never reached, and of a change that a begun stage overrides."""
    warnings = []
    last = specs[-1].span
    if last.number < len(config.stages):
        warnings.append(
            f"{name_of(config, last.number + 1)} has no effect: the job ends at step "
            f"{last.last:,}. Raise train_num_steps."
        )
    if before := specs[0].job.saved_config():
        old, new = (flattened(each.model_dump()) for each in (before, stored))
        given = flattened(config.model_dump(exclude_unset=True))
        warnings += [
            f"The change of {name} has no effect, as a begun stage sets it. Change it there."
            for name in sorted(set_by_stages(config, 0, specs[0].span.number))
            if name in given and old.get(name) != new.get(name)
        ]
    return warnings
