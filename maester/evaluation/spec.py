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
from maester.evaluation.harness import Order
from maester.evaluation.harness_process import HarnessProcess
from maester.evaluation.prompting import Prompter
from maester.evaluation.requests import Requests
from maester.hf.generation import stop_tokens
from maester.job.folder import task_copies
from maester.seeds import derive_seed

_checked: set[object] = set()


@dataclass(frozen=True)
class EvaluationSpec:
    settings: EvaluationSettings
    prompter: Prompter
    copies: Path
    sources: tuple[str, ...]
    """The names of validation's."""
    seed: int
    patience: int
    """The seconds that lm-eval may take to load the tasks, or to score one."""

    def order(self, from_here: bool = True) -> Order:
        """A submitted job does not run `from_here`, but in its own folder."""
        own = Path(self.settings.include_path or "").absolute()
        roots = [*[Path.cwd()] * from_here, *[own, *own.parents] * bool(self.settings.include_path)]
        return Order(self.settings, self.prompter.templates(self.settings), self.copies, (*roots,))

    def prompts(self) -> list[Prompt]:
        settings, prompter, found = self.settings, self.prompter, []
        templates, most = prompter.templates(settings), settings.max_new_tokens
        for number, text in enumerate(settings.prompts):
            try:
                ids = prompter.prompt(text, templates)
            except UserError as error:
                raise UserError(f"The prompt {text[:40]!r} cannot be used: {error}") from None
            if len(ids) + most > prompter.max_length:
                raise UserError(
                    f"The prompt {text[:40]!r} has {len(ids):,} tokens. With max_new_tokens "
                    f"({most:,}) that is more than the model's {prompter.max_length:,}. Lower "
                    "that, or raise evaluation.max_length."
                )
            seed = derive_seed(self.seed, "sample", number)
            found.append(Prompt(ids, most, Sampling(settings.temperature), seed=seed))
        return found

    def check(self, from_here: bool) -> None:
        """Fetch and tokenize all, and refuse what cannot run."""
        self.prompts()
        if not self.settings.tasks:
            return
        order, prompter = self.order(from_here), self.prompter
        key = repr((order, self.sources, prompter.max_length)), *prompter.files.values()
        if key not in _checked:  # Stages and a sweep's points ask again.
            with closing(HarnessProcess(order)) as harness:
                refuse(self.load(harness)[1])
            _checked.add(key)

    def load(self, harness: HarnessProcess) -> tuple[Requests, dict[str, str]]:
        """Also returns why tasks have failed."""
        requests, failures = Requests(self.prompter), {}
        for name in dict.fromkeys(self.settings.tasks):
            try:
                found = harness.call("requests", name)
                for shared in {*harness.call("names", name)} & {*self.sources}:
                    raise UserError(f"a validation source is named {shared} too. Rename that.")
                requests.add(name, found)
            except UserError as error:
                failures[name] = str(error)
        return requests, failures


def refuse(failures: dict[str, str]) -> None:
    for name, reason in failures.items():
        raise UserError(f"evaluation.tasks: cannot run {name}: {reason}")


def evaluation_of(
    config: Config,
    tokenizer: Tokenizer,
    model: Architecture,
    generation: dict[str, Any],
    sources: list[str],
) -> EvaluationSpec:
    """Of a model that is trained with that config and tokenizer."""
    settings = config.evaluation
    if settings.include_path:
        settings = settings.changed(include_path=str(Path(settings.include_path).absolute()))
        if settings.tasks and not Path(str(settings.include_path)).is_dir():
            raise UserError(f"evaluation.include_path: {settings.include_path} is not a folder.")
    prompter = Prompter(
        tokenizer.exported(),
        frozenset(stop_tokens(generation, tokenizer.stop, tokenizer.eos, model.vocab_size)),
        is_chat_model=tokenizer.stop is not None,
        vocab_size=model.vocab_size,
        max_length=settings.max_length or model.context_length(config.seq_len),
    )
    return EvaluationSpec(
        settings,
        prompter,
        task_copies(config),
        tuple(sources),
        config.seed,
        config.slow_timeout_seconds,
    )
