"""The `[evaluation]` table."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt, StringConstraints, model_validator

from maester.config import limits
from maester.config.fields import Group, PathText, parse_literal

Text = Annotated[str, StringConstraints(min_length=1)]


class EvaluationSettings(Group):
    tasks: list[Text] = Field(default=[])
    """lm-eval's tasks, groups or tags, or those in `include_path`. They need the `eval` extra."""
    include_path: PathText | None = None
    """A folder of your own task files."""
    num_fewshot: Annotated[int, Field(ge=0, le=10_000)] | None = None
    """Solved examples in each task's prompt. Unset, each task's own number."""
    limit: limits.Sequences | None = None
    """Score only this many documents of each task."""
    max_length: limits.SequenceLength | None = None
    """The most tokens that the model sees at once. Unset, the length that its export declares."""
    interval: PositiveInt | None = None
    """Steps between evaluations. The last step always has one."""
    prompts: list[Text] = Field(default=[], max_length=1000)
    """Texts to sample a continuation of, or an answer to."""
    max_new_tokens: limits.SequenceLength = 64
    """The most tokens that are generated for each of the `prompts`."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature for the `prompts`. 0 is greedy."""
    apply_chat_template: bool | None = None
    """Apply the chat template to the `prompts` and to all tasks. Unset, prompts and generative
    tasks get it if the model was trained with it."""

    @model_validator(mode="before")
    @classmethod
    def _keep_commas(cls, table: Any) -> Any:
        """Takes a plain text as one prompt. Other list settings would split it at commas."""
        text = table.get("prompts") if isinstance(table, dict) else None
        if isinstance(text, str) and text and not isinstance(parse_literal(text), list):
            return table | {"prompts": [text]}
        return table

    @property
    def is_on(self) -> bool:
        return bool(self.tasks or self.prompts)

    def unused(self) -> list[str]:
        """Returns a warning for each setting that was changed and has no effect."""
        needs = {
            "include_path num_fewshot limit": (self.tasks, "evaluation.tasks"),
            "max_new_tokens temperature": (self.prompts, "evaluation.prompts"),
            "interval max_length apply_chat_template": (self.is_on, "tasks or prompts"),
        }
        return self.without_effect(needs, "evaluation.")
