"""Which of a job's own settings may run code, where the user has only named its weights."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maester.config import Config, load_config
from maester.config.stages import stage_configs
from maester.errors import UserError
from maester.job.identity import was_trained_here


def plugins_for_family(model_name: str, job: Path | None) -> list[str]:
    """Returns the plug-ins that a checkpoint's model needs, if they are the user's own.

    A built-in family needs none. Another job's are refused, as the user has not named them.
    """
    from maester.models.registry import BUILT_IN

    if model_name in BUILT_IN or job is None or not (plugins := load_config(job).plugins):
        return []
    if not was_trained_here(job):
        raise UserError(
            f"The model {model_name} needs the plug-ins of {job}, which is not a job that you "
            f"have run there. If you trust them, add --plugins {shlex.quote(','.join(plugins))}."
        )
    return plugins


def without_unnamed_code(
    config: Config, job: Path, typed: Mapping[str, str], scores: bool
) -> Config:
    """Returns the config of a job's folder, less the code that the command line does not name.

    `typed` has the settings that the command line gives. A command that `scores` reads data and
    tasks, and so takes the user's own job as it is.
    """
    is_own = was_trained_here(job)
    changes: dict[str, Any] = {}
    if "plugins" not in typed and config.plugins and not (is_own and scores):
        changes["plugins"] = plugins_for_family(config.model_name, job)
    if scores and not is_own:
        _refuse_unnamed_task_files(config, job, typed)
    return config.changed(**changes)


def _refuse_unnamed_task_files(config: Config, job: Path, typed: Mapping[str, str]) -> None:
    if "evaluation.include_path" in typed or "include_path" in typed.get("evaluation", ""):
        return
    for stage in stage_configs(config):
        if folder := stage.evaluation.include_path:
            raise UserError(
                f"{job} is not a job that you have run there, and its task files can run code. If "
                f"you trust them, add --evaluation.include-path {shlex.quote(folder)}."
            )
