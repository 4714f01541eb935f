"""The `[speech]` table."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from maester.config import limits
from maester.config.fields import Fraction, Group, PathText


class SpeechSettings(Group):
    encoder: PathText = "openai/whisper-large-v3"
    """The frozen Whisper that hears the questions: a hub name or a folder."""
    encoder_dim: limits.Width | None = None
    """The width of its features. Unset, that of the `encoder`."""
    downsample: Annotated[int, Field(gt=0, le=1500)] = 5
    """The encoder's frames that are stacked into one input vector."""
    adapter_dim: limits.Width = 2048
    """The adapter's hidden width."""
    max_audio_len: Annotated[int, Field(gt=0, le=1500)] = 500
    """The most encoder frames of a question. A second has 50."""
    codec: PathText = "hubertsiuzdak/snac_24khz"
    """In whose tokens the model answers: this, `kyutai/mimi`, or a folder with either."""
    mimi_codebooks: Annotated[int, Field(gt=0, le=32)] = 8
    """How many of Mimi's codebooks are used. Each adds 12.5 tokens a second."""
    audio_token_offset: limits.Rows = 128266
    """The id of the first audio token."""
    initial_text_ratio: Fraction = 0.9
    """The share of an answer's words that are text at first."""
    decay_steps: PositiveInt = 300
    """That share falls by 0.1 every this many steps."""
    no_decay: bool = False
    """The share stays as it is."""
    dynamic_decay: bool | None = None
    """In place of `decay_steps`, fit the decay to the run. Unset, it is fitted if the run is too
    short for the default `decay_steps`."""
    final_audio_portion: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """With `dynamic_decay`, the last share of the run, which is all audio."""

    def unused(self) -> list[str]:
        """A warning for each setting that was changed and has no effect."""
        needs = {
            "decay_steps": (not (self.no_decay or self.dynamic_decay), "the fixed decay"),
            "final_audio_portion": (self.dynamic_decay is not False, "speech.dynamic_decay = true"),
        }
        return self.without_effect(needs, "speech.")

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.no_decay and self.dynamic_decay:
            raise ValueError("no_decay and dynamic_decay are both true. Choose one")
        return self
