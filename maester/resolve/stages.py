"""What ties a job's stages together: how each would find the last, and the config to store."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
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

_PATHS = {
    "dataset": ("data_dirs", "eval_dirs"),
    "sft": ("packed_path",),
    "evaluation": ("include_path",),
}


def start_after(spec: RunSpec, optimizer_classes: dict[str, str]) -> Start:
    """As if from the checkpoint that will end that stage, so that the next can be checked now."""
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
    architecture = state.architecture if start.name else None
    parts = get_args(LoadPart)
    return replace(
        start, architecture=architecture, state=state, parts=parts, resumes=True, is_foreseen=True
    )


def stored_config(config: Config, specs: list[RunSpec]) -> Config:
    """The settings that the first of these stages has decided, less what stages have set."""
    now = specs[0]
    if not config.stages:
        return now.config
    configs, decided = stage_configs(config), {x.span.number: x.step.global_batch for x in specs}
    batches = [decided.get(n) or _batch_of(each, now.dims) for n, each in enumerate(configs)]
    stages = []
    for number, stage in enumerate(config.stages, start=1):
        table = stage.as_table()
        table.pop("gradient_accumulation_steps", None)
        for name in _PATHS.keys() & table.keys():
            paths = _absolute(getattr(configs[number], name), name)
            table[name] = table[name] | {x: paths[x] for x in paths if x in table[name]}
        if batches[number] != batches[number - 1]:
            table["global_batch_size"] = batches[number]
        stages.append(Stage(**table))
    base = _reverted(now.config, configs[now.span.number], configs[0])
    paths = {x: y.changed(**_absolute(y, x)) for x in _PATHS if (y := getattr(base, x))}
    return base.changed(**paths, global_batch_size=batches[0], stages=stages)


def _batch_of(config: Config, now: ParallelDims) -> int:
    """Of a stage that does not run now, and whose layout may not suit these ranks."""
    with suppress(UserError):
        now = resolve_dims(config, now.world)
    per_rank = config.microbatch_size * config.gradient_accumulation_steps
    return config.global_batch_size or per_rank * now.dp


def _reverted(decided: Any, staged: Group, base: Group) -> Any:
    changes = {}
    for name, value in base:
        if value != (other := getattr(staged, name)):
            is_table = isinstance(value, Group) and isinstance(other, Group)
            is_table &= isinstance(decided, Config)
            changes[name] = _reverted(getattr(decided, name), other, value) if is_table else value
    return decided.changed(**changes)


def _absolute(table: Group | None, name: str) -> dict[str, Any]:
    def absolute(value: Any) -> Any:
        return (
            list(map(absolute, value)) if isinstance(value, list) else str(Path(value).absolute())
        )

    return {x: absolute(paths) for x in _PATHS[name] if (paths := getattr(table, x, None))}


def set_by_stages(config: Config, after: int, until: int) -> set[str]:
    """The dotted names of what the stages with those numbers set."""
    return {name for each in config.stages[after:until] for name in flattened(each.settings)}


def stage_warnings(config: Config, stored: Config, specs: list[RunSpec]) -> list[str]:
    warnings, last = [], specs[-1].span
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
