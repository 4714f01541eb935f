"""The `[speech]` table."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from maester.config import limits
from maester.config.fields import Fraction, Group, PathText


class SpeechSettings(Group):
    encoder: PathText = "openai/whisper-large-v3"
    """The frozen Whisper model that encodes the spoken questions: a hub name or a folder."""
    encoder_dim: limits.Width | None = None
    """The width of the encoder's features. Unset, it is read from `encoder`."""
    downsample: Annotated[int, Field(gt=0, le=1500)] = 5
    """How many of the encoder's frames are stacked into one input vector."""
    adapter_dim: limits.Width = 2048
    """The hidden width of the adapter between the encoder and the model."""
    max_audio_len: Annotated[int, Field(gt=0, le=1500)] = 500
    """The most encoder frames of a question, at 50 frames a second."""
    codec: PathText = "hubertsiuzdak/snac_24khz"
    """The audio codec in whose tokens the model answers: SNAC, `kyutai/mimi`, or a folder with
    either."""
    mimi_codebooks: Annotated[int, Field(gt=0, le=32)] = 8
    """How many of Mimi's codebooks are used. Each adds 12.5 tokens a second."""
    audio_token_offset: limits.Rows = 128266
    """The id of the first audio token."""
    initial_text_ratio: Fraction = 0.9
    """The share of an answer's words that are text, not audio, at the start of the run."""
    decay_steps: PositiveInt = 300
    """The share of text in the answers falls by 0.1 every this many steps."""
    no_decay: bool = False
    """Keep the share of text at `initial_text_ratio` for the whole run."""
    dynamic_decay: bool | None = None
    """Fit the fall of the text's share to the run's length, in place of `decay_steps`. Unset, it is
    on if the run is too short for the default `decay_steps`."""
    final_audio_portion: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """With `dynamic_decay`, the last share of the run, in which answers are all audio."""

    def unused(self) -> list[str]:
        """Returns a warning for each setting that was changed and has no effect."""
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
