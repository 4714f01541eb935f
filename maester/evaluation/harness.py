"""lm-eval's side of the tasks: their prompts and their metrics. It runs as a process of its own."""

import hashlib
import logging
import os
import random
import shutil
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from maester.config.evaluation import EvaluationSettings
from maester.data.chat.template_probing import Templates
from maester.errors import UserError, first_line, suggest
from maester.launcher import stop_signals

_BUILDERS = ("json", "csv", "parquet", "arrow", "text", "xml", "pandas")
"""As the `path` of a data set, these name a format, and `data_files` says where the files are."""

Request = tuple[str, tuple[Any, ...]]
"""A request has lm-eval's name for its kind, and its arguments."""


@dataclass(frozen=True)
class HarnessSettings:
    """The job sends these to lm-eval's process, before its first call."""

    evaluation: EvaluationSettings
    templates: Templates | None
    copies: Path
    """This folder keeps the data sets that have been downloaded."""
    roots: tuple[Path, ...]
    """A task file's relative paths may start at any of these folders."""


class Harness:
    """Writes the tasks' requests, and scores their answers. `HarnessProcess` calls its methods."""

    def __init__(self, settings: HarnessSettings):
        import datasets

        datasets.load_dataset = partial(_load_dataset, settings, datasets.load_dataset)
        self._evaluation = settings.evaluation
        self._templates = settings.templates
        self._manager = _task_manager(settings.evaluation)
        self._loaded: dict[str, Any] = {}
        self._warnings: list[str] = []

    def requests(self, name: str) -> list[Request]:
        """Loads a task, a group or a tag, and returns what the model has to answer."""
        from lm_eval import defaults
        from lm_eval.models.utils import normalize_gen_kwargs

        if name not in (known := self._manager.all_tasks):
            hint = suggest(name, known) or " `lm-eval ls tasks` lists lm-eval's."
            reason = _why_passed_over(self._evaluation.include_path, name)
            raise UserError(f"there is no such task.{reason or hint}")
        random.seed(defaults.DEFAULT_RANDOM_SEED)
        np.random.seed(defaults.DEFAULT_OTHER_SEED)
        self._loaded[name] = self._manager.load([name])
        for task in self._loaded[name]["tasks"].values():
            task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
            self._build_requests(task)
        requests = []
        for instance in self._instances(name):
            arguments = instance.args
            if instance.request_type == "generate_until":
                arguments = arguments[0], dict(normalize_gen_kwargs(arguments[1]))
            requests.append((instance.request_type, arguments))
        return requests

    def scores(self, name: str, answers: list[Any]) -> dict[str, float]:
        """Returns a task's metrics, from answers in the order of its `requests`."""
        from lm_eval.evaluator import evaluate

        if name not in self._loaded:  # This process has taken the place of one that ended.
            self.requests(name)
        waiting: dict[int, list[Any]] = {}
        for instance, answer in zip(self._instances(name), answers, strict=True):
            instance.resps, instance.filtered_resps = [], {}
            waiting.setdefault(id(instance), []).append(answer)
        model = _Replay(lambda instances: [waiting[id(x)].pop(0) for x in instances])
        limit = self._evaluation.limit
        log = BufferingHandler(sys.maxsize)
        logging.getLogger("lm_eval").addHandler(log)
        try:
            found = evaluate(model, self._loaded[name], limit, bootstrap_iters=0, log_samples=False)
        finally:
            logging.getLogger("lm_eval").removeHandler(log)
        if warnings := [record for record in log.buffer if record.levelno >= logging.WARNING]:
            self._warnings.append(f"lm-eval says of {name}: {warnings[0].getMessage()[:200]}")
        # A metric's key is "name,filter".
        scores = {
            f"eval/{task}/{key.removesuffix(',none')}": float(value)
            for task, results in found["results"].items()
            for key, value in results.items()
            if "," in key and "_stderr," not in key and isinstance(value, Real | np.bool_)
        }
        if not scores:
            raise UserError("none of its metrics applies to its output_type.")
        return scores

    def warnings(self) -> list[str]:
        """Returns the warnings that have come up since the last call."""
        warnings = self._warnings
        self._warnings = []
        return warnings

    def names(self, name: str) -> list[str]:
        """Lists the tasks and groups under which that one's scores are logged."""
        return [*self._loaded[name]["tasks"], *self._loaded[name].get("groups", {})]

    def _build_requests(self, task: Any) -> None:
        settings, templates = self._evaluation, self._templates
        for flag, what in (("UNSAFE_CODE", "runs the model's code"), ("MULTIMODAL", "is not text")):
            if getattr(task, flag, False):
                raise UserError(f"{task.task_name} {what}. Run lm-eval on an export instead.")
        shots = task.get_config("num_fewshot")
        if shots == 0 and settings.num_fewshot:
            self._warnings.append(f"num_fewshot has no effect on {task.task_name}, which sets 0.")
        if shots != 0 and settings.num_fewshot is not None:
            shots = settings.num_fewshot
        task.set_config("num_fewshot", shots or 0)
        is_generative = task.get_config("output_type") == "generate_until"
        is_chat = bool(templates and (settings.apply_chat_template or is_generative))

        def as_chat(turns: Any, add_generation_prompt: bool = True) -> str:
            assert templates
            return templates.fill(turns, {}, add_generation_prompt, not add_generation_prompt)

        task.build_all_requests(
            limit=settings.limit,
            apply_chat_template=is_chat,
            fewshot_as_multiturn=True,
            chat_template=as_chat if is_chat else None,
        )
        task.build_all_requests = lambda **_: None  # Else each scoring would write them again.

    def _instances(self, name: str) -> Iterator[Any]:
        for task in self._loaded[name]["tasks"].values():
            for instance in task.instances:
                for _ in range(instance.repeats):
                    yield instance


class _Replay:
    """Stands in for a model towards lm-eval, and gives the answers that the job has computed."""

    rank = 0
    world_size = 1

    def __init__(self, answer: Callable[[list[Any]], list[Any]]):
        self.loglikelihood = self.loglikelihood_rolling = self.generate_until = answer


def _task_manager(settings: EvaluationSettings) -> Any:
    """Listing lm-eval's own tasks takes seconds, so that is left out where none is needed."""
    from lm_eval.tasks import TaskManager

    folder = settings.include_path
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(settings.tasks) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    return manager


def _why_passed_over(folder: str | None, name: str) -> str:
    """Says why lm-eval has passed over the task's file, which it does silently, or nothing."""
    import yaml

    files = sorted(Path(folder).rglob("*.y*ml")) if folder else []
    for path in sorted(files, key=lambda each: each.stem != name):
        try:
            table = yaml.load(path.read_bytes(), yaml.BaseLoader)
            defines_it = name in (table.get("task"), table.get("group"))
        except Exception as error:
            return f" Its file may be {path}, which cannot be read: {' '.join(str(error).split())}"
        if defines_it:
            fix = "Check what it includes" if path.suffix == ".yaml" else "Let it end in .yaml"
            return f" lm-eval has passed over {path}. {fix}."
    return ""


def _load_dataset(
    settings: HarnessSettings, load: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """Wraps `datasets.load_dataset`, so that a compute node needs no network.

    A remote data set is copied at its first use, and read from that copy ever after.
    """
    import datasets

    arguments = dict(zip(("path", "name"), args, strict=False)) | options
    is_builder = arguments["path"] in _BUILDERS
    for name in ("data_files", "data_dir") if is_builder else ("path",):
        if arguments.get(name):
            arguments[name] = _located(arguments[name], settings.roots)
    if is_builder:
        is_remote = any("://" in file for file in _leaves(arguments.get("data_files") or ""))
    else:
        is_remote = not Path(arguments["path"]).is_dir()
    if arguments.get("streaming") or not is_remote:
        return load(**arguments)

    key = repr(sorted(arguments.items())).encode()
    copy = settings.copies / hashlib.sha256(key).hexdigest()[:32]
    if not copy.exists():
        dataset = load(**arguments)
        unfinished = copy.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            dataset.save_to_disk(str(unfinished))
            unfinished.rename(copy)
        except OSError:  # Another job was quicker, or the folder is not ours to write.
            return dataset
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return datasets.load_from_disk(str(copy), keep_in_memory=True)


def _located(value: Any, roots: tuple[Path, ...]) -> Any:
    """Makes each relative path or pattern start at the first root under which it exists."""
    if isinstance(value, dict):
        return {key: _located(each, roots) for key, each in value.items()}
    if isinstance(value, list):
        return [_located(each, roots) for each in value]
    name = str(value)
    if "://" in name or Path(name).is_absolute():
        return name
    return next((str(root / name) for root in roots if any(root.glob(name))), name)


def _leaves(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for each in parts for leaf in _leaves(each)]
    return [str(value)]


def _describe(error: BaseException) -> str:
    """Describes an error with its cause, where the data sets' library has the useful part."""
    if isinstance(error, UserError):
        return str(error)
    cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
    return f"{type(error).__name__}: {first_line(error)}{cause}"


def serve(connection: Connection) -> None:
    """Receives the settings, and then calls to `Harness`. Each reply is a result and an error."""
    settings = connection.recv()
    harness = None
    while True:
        method, *arguments = connection.recv()
        try:
            harness = harness or Harness(settings)
            connection.send((getattr(harness, method)(*arguments), None))
        except Exception as error:
            connection.send((None, _describe(error)))


def _end_with_the_job(job_pid: int) -> None:
    while os.getppid() == job_pid:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)  # The group includes what a task has started.


def main() -> None:
    descriptor, job_pid = int(sys.argv[1]), int(sys.argv[2])
    # These signals are meant for the job, which ends this process when it has saved.
    for number in stop_signals():
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
    threading.Thread(target=_end_with_the_job, args=(job_pid,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(descriptor))
