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
from itertools import islice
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

Request = tuple[str, tuple[Any, ...]]
"""lm-eval's name for its kind, and its arguments."""


@dataclass(frozen=True)
class Order:
    settings: EvaluationSettings
    templates: Templates | None
    copies: Path
    """The folder for the data sets that have been downloaded."""
    roots: tuple[Path, ...]
    """Where a task file's relative paths may start."""


class Harness:
    def __init__(self, order: Order):
        import datasets

        datasets.load_dataset = partial(_load_dataset, order, datasets.load_dataset)
        self._order, self._manager = order, _manager(order.settings)
        self._loaded: dict[str, Any] = {}
        self._warnings: list[str] = []

    def requests(self, name: str) -> list[Request]:
        """Of a task, a group or a tag."""
        from lm_eval import defaults
        from lm_eval.models.utils import normalize_gen_kwargs

        if name not in (known := self._manager.all_tasks):
            hint = suggest(name, known) or " `lm-eval ls tasks` lists lm-eval's."
            unread = _unread(self._order.settings.include_path, name)
            raise UserError(f"there is no such task.{unread or hint}")
        random.seed(defaults.DEFAULT_RANDOM_SEED)
        np.random.seed(defaults.DEFAULT_OTHER_SEED)
        self._loaded[name] = self._manager.load([name])
        for task in self._loaded[name]["tasks"].values():
            task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
            self._build(task)
        return [
            (x.request_type, (x.args[0], dict(normalize_gen_kwargs(x.args[1]))))
            if x.request_type == "generate_until"
            else (x.request_type, x.args)
            for x in self._instances(name)
        ]

    def scores(self, name: str, answers: list[Any]) -> dict[str, float]:
        """`answers` are in the order of its `requests`."""
        from lm_eval.evaluator import evaluate

        if name not in self._loaded:  # This process has taken the place of one that ended.
            self.requests(name)
        waiting: dict[int, list[Any]] = {}
        for instance, answer in zip(self._instances(name), answers, strict=True):
            instance.resps, instance.filtered_resps = [], {}
            waiting.setdefault(id(instance), []).append(answer)
        model = _Replay(lambda instances: [waiting[id(x)].pop(0) for x in instances])
        limit = self._order.settings.limit
        logging.getLogger("lm_eval").addHandler(heard := BufferingHandler(sys.maxsize))
        try:
            found = evaluate(model, self._loaded[name], limit, bootstrap_iters=0, log_samples=False)
        finally:
            logging.getLogger("lm_eval").removeHandler(heard)
        said = (x.getMessage() for x in heard.buffer if x.levelno >= logging.WARNING)
        self._warnings += [f"lm-eval says of {name}: {x[:200]}" for x in islice(said, 1)]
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
        """Since it was last asked."""
        found, self._warnings = self._warnings, []
        return found

    def names(self, name: str) -> list[str]:
        """Under which its scores are logged."""
        return [*self._loaded[name]["tasks"], *self._loaded[name].get("groups", {})]

    def _build(self, task: Any) -> None:
        settings, templates = self._order.settings, self._order.templates
        for flag, what in (("UNSAFE_CODE", "runs the model's code"), ("MULTIMODAL", "is not text")):
            if getattr(task, flag, False):
                raise UserError(f"{task.task_name} {what}. Run lm-eval on an export instead.")
        own, wished = task.get_config("num_fewshot"), settings.num_fewshot
        if wished and own == 0:
            self._warnings.append(f"num_fewshot has no effect on {task.task_name}, which sets 0.")
        task.set_config("num_fewshot", (own or 0) if wished is None or own == 0 else wished)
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
                yield from [instance] * instance.repeats


class _Replay:
    """A model, as lm-eval sees one, that has already answered."""

    rank, world_size = 0, 1

    def __init__(self, answer: Callable[[list[Any]], list[Any]]):
        self.loglikelihood = self.loglikelihood_rolling = self.generate_until = answer


def _manager(settings: EvaluationSettings) -> Any:
    """Listing lm-eval's own tasks takes seconds, so that is left out where none is needed."""
    from lm_eval.tasks import TaskManager

    folder = settings.include_path
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(settings.tasks) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    return manager


def _unread(folder: str | None, name: str) -> str:
    """Why lm-eval has passed over a file, which it does silently."""
    import yaml

    files = sorted(Path(folder).rglob("*.y*ml")) if folder else []
    for path in sorted(files, key=lambda each: each.stem != name):
        try:
            table = yaml.load(path.read_bytes(), yaml.BaseLoader)
            is_it = name in (table.get("task"), table.get("group"))
        except Exception as error:
            return f" Its file may be {path}, which cannot be read: {' '.join(str(error).split())}"
        if is_it:
            fix = "Check what it includes" if path.suffix == ".yaml" else "Let it end in .yaml"
            return f" lm-eval has passed over {path}. {fix}."
    return ""


def _load_dataset(order: Order, load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A data set from the network is copied, so that a compute node does not need one."""
    import datasets

    given = dict(zip(("path", "name"), args, strict=False)) | options
    is_builder = given["path"] in _BUILDERS
    for name in ("data_files", "data_dir") if is_builder else ("path",):
        given |= {name: _located(given[name], order.roots)} if given.get(name) else {}
    places = _leaves(given.get("data_files") or "") if is_builder else []
    is_remote = (
        any("://" in each for each in places) if is_builder else not Path(given["path"]).is_dir()
    )
    if given.get("streaming") or not is_remote:
        return load(**given)
    key = repr(sorted(given.items())).encode()
    copy = order.copies / hashlib.sha256(key).hexdigest()[:32]
    if not copy.exists():
        found, unfinished = load(**given), copy.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            found.save_to_disk(str(unfinished))
            unfinished.rename(copy)
        except OSError:  # Another job was quicker, or the folder is not ours to write.
            return found
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return datasets.load_from_disk(str(copy), keep_in_memory=True)


def _located(value: Any, roots: tuple[Path, ...]) -> Any:
    if isinstance(value, dict):
        return {key: _located(each, roots) for key, each in value.items()}
    if isinstance(value, list):
        return [_located(each, roots) for each in value]
    if "://" in (name := str(value)) or Path(name).is_absolute():
        return name
    return next((str(root / name) for root in roots if any(root.glob(name))), name)


def _leaves(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for each in parts for leaf in _leaves(each)]
    return [str(value)]


def _reason(error: BaseException) -> str:
    """The data sets' library has the useful part in the cause."""
    if isinstance(error, UserError):
        return str(error)
    cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
    return f"{type(error).__name__}: {first_line(error)}{cause}"


def serve(connection: Connection) -> None:
    """It gets an `Order`, and then the names and arguments of the methods to call."""
    order, harness = connection.recv(), None
    while True:
        method, *arguments = connection.recv()
        try:
            harness = harness or Harness(order)
            connection.send((getattr(harness, method)(*arguments), None))
        except Exception as error:
            connection.send((None, _reason(error)))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)  # With what a task has started.


def main() -> None:
    for number in stop_signals():  # They are meant for the job, which ends this when it has saved.
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
