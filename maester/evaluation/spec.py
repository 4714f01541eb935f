"""What a job evaluates, and checking that before it starts."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.evaluation import EvaluationSettings
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.evaluation.generation import Prompt, Sampling
from maester.evaluation.harness import HarnessSettings
from maester.evaluation.harness_process import HarnessProcess
from maester.evaluation.prompting import Prompter
from maester.evaluation.requests import Requests
from maester.hf.generation import stop_tokens, with_trained_stops
from maester.job.folder import task_copies
from maester.seeds import derive_seed

_checked: set[object] = set()
"""These tasks have passed `check`, for which a job's stages and a sweep's points ask again."""


@dataclass(frozen=True)
class EvaluationSpec:
    settings: EvaluationSettings
    prompter: Prompter
    generation: dict[str, Any]
    """These are the model's generation settings, which tasks follow as they do under lm-eval."""
    copies: Path
    """This folder keeps the data sets that tasks have downloaded."""
    sources: tuple[str, ...]
    """These are the names of the validation sources, which no task may have too."""
    seed: int
    timeout_seconds: int
    """lm-eval may take this long to load the tasks, or to score one."""

    def harness_settings(self, from_here: bool = True) -> HarnessSettings:
        """`from_here` is false for a job that is submitted, as that will run in its own folder."""
        roots = [Path.cwd()] if from_here else []
        if self.settings.include_path:
            folder = Path(self.settings.include_path).absolute()
            roots += [folder, *folder.parents]
        templates = self.prompter.templates(self.settings)
        return HarnessSettings(self.settings, templates, self.copies, tuple(roots))

    def prompts(self) -> list[Prompt]:
        """Encodes `evaluation.prompts`, and refuses any that the model cannot continue."""
        settings, prompter = self.settings, self.prompter
        templates = prompter.templates(settings)
        new_tokens = settings.max_new_tokens
        prompts = []
        for number, text in enumerate(settings.prompts):
            try:
                ids = prompter.prompt(text, templates)
            except UserError as error:
                raise UserError(f"The prompt {text[:40]!r} cannot be used: {error}") from None
            if len(ids) + new_tokens > prompter.max_length:
                raise UserError(
                    f"The prompt {text[:40]!r} has {len(ids):,} tokens. With max_new_tokens "
                    f"({new_tokens:,}) that is more than the model's {prompter.max_length:,}. "
                    "Lower that, or raise evaluation.max_length."
                )
            seed = derive_seed(self.seed, "sample", number)
            prompts.append(Prompt(ids, new_tokens, Sampling(settings.temperature), seed=seed))
        return prompts

    def check(self, from_here: bool) -> None:
        """Fetches and tokenizes all prompts and tasks, and refuses what cannot run."""
        self.prompts()
        if not self.settings.tasks:
            return
        settings, prompter = self.harness_settings(from_here), self.prompter
        described = repr((settings, self.sources, prompter.max_length, self.generation))
        key = described, *prompter.files.values()
        if key not in _checked:
            with closing(HarnessProcess(settings)) as harness:
                _, failures = self.load(harness)
            refuse(failures)
            _checked.add(key)

    def load(self, harness: HarnessProcess) -> tuple[Requests, dict[str, str]]:
        """Returns the tasks' requests, and the reason for each task that has failed to load."""
        requests = Requests(self.prompter, self.generation)
        failures = {}
        for task in dict.fromkeys(self.settings.tasks):
            try:
                of_task = harness.call("requests", task)
                if taken := set(harness.call("names", task)) & set(self.sources):
                    raise UserError(f"a validation source is named {min(taken)} too. Rename that.")
                requests.add(task, of_task)
            except UserError as error:
                failures[task] = str(error)
        return requests, failures


def refuse(failures: dict[str, str]) -> None:
    """Raises `UserError` for the first of the tasks that have failed to load, if any has."""
    if failures:
        task, reason = next(iter(failures.items()))
        raise UserError(f"evaluation.tasks: cannot run {task}: {reason}")


def evaluation_of(
    config: Config,
    tokenizer: Tokenizer,
    model: Architecture,
    generation: dict[str, Any],
    sources: list[str],
) -> EvaluationSpec:
    """Describes the evaluation of a model that is trained with that config and tokenizer."""
    settings = config.evaluation
    if settings.include_path:
        settings = settings.changed(include_path=str(Path(settings.include_path).absolute()))
        if settings.tasks and not Path(str(settings.include_path)).is_dir():
            raise UserError(f"evaluation.include_path: {settings.include_path} is not a folder.")
    trained = with_trained_stops(generation, tokenizer)
    prompter = Prompter(
        tokenizer.exported(),
        frozenset(stop_tokens(trained, tokenizer.stop, tokenizer.eos, model.vocab_size)),
        is_chat_model=tokenizer.stop is not None,
        vocab_size=model.vocab_size,
        max_length=settings.max_length or model.context_length(config.seq_len),
    )
    return EvaluationSpec(
        settings=settings,
        prompter=prompter,
        generation=generation,
        copies=task_copies(config),
        sources=tuple(sources),
        seed=config.seed,
        timeout_seconds=config.slow_timeout_seconds,
    )
