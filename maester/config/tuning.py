"""The `[sft]`, `[lora]` and `[distillation]` tables. A table turns its feature on by being
there."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from maester.config import limits
from maester.config.fields import Fraction, Group, PathOrBucket, PathText
from maester.config.speech import SpeechSettings

_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class SftSettings(Group):
    template: Literal["auto", "chatml", "tokenizer"] = "auto"
    """How turns are written. `tokenizer` uses the tokenizer's chat template. `chatml` writes start
    token, role, newline, content, end token, newline. `auto` is `tokenizer`, unless that has no
    template or the config names other turn tokens."""
    im_start_token: str = "<start_of_turn>"
    """The token that begins a `chatml` turn. If the tokenizer lacks the default start and end
    tokens, the job takes ChatML's or Llama's, or adds ChatML's."""
    im_end_token: str = "<end_of_turn>"
    """The token that ends a `chatml` turn."""
    mask_strategy: Literal["assistant_only", "last_assistant", "all"] = "assistant_only"
    """Which tokens are trained on: every answer with its end token (`assistant_only`), the last
    answer (`last_assistant`), or `all`."""
    conversation_column: str = "conversations"
    """The column or JSON key with the turns. `messages` is found too, and so are `prompt` with
    `completion`, and `instruction` with `output`."""
    overlong: Literal["auto", "truncate", "drop", "refuse"] = "auto"
    """Whether to `truncate`, `drop` or `refuse` a conversation that is longer than `seq_len`.
    `auto` truncates, but refuses the job if that would lose more than 1% of the trained tokens. A
    pair is never truncated, and `auto` takes it for a bad record."""
    use_packed: bool = True
    """Put several conversations into a sequence. When false, each is padded to `seq_len`."""
    packed_path: PathText | None = None
    """A file from `maester data pack`. Unset, `dataset.data_dirs` is packed at the start."""
    seed: NonNegativeInt | None = None
    """Decides the order of the sequences in each epoch. Unset, the job's `seed`."""

    @property
    def changed_turn_tokens(self) -> list[str]:
        """Lists which of `im_start_token` and `im_end_token` differ from their defaults."""
        return [*self.model_dump(include={"im_start_token", "im_end_token"}, exclude_defaults=True)]

    def unused(self) -> list[str]:
        """Returns a warning for each setting that was changed and has no effect."""
        names = self.changed_turn_tokens if self.template == "tokenizer" else []
        return [f'sft.{name} has no effect with sft.template = "tokenizer".' for name in names]


class LoraSettings(Group):
    r: limits.Width = 16
    """The adapters' rank."""
    alpha: PositiveFloat = 32
    """The adapters' output is multiplied by `alpha / r`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of the adapters' inputs that is dropped in training. With DPO the default is 0."""
    target_modules: list[str] = Field(default=_PROJECTIONS, min_length=1)
    """The linear layers that get an adapter, by the ends of their names in transformers. Unset, all
    of the blocks' projections. For routed experts, add `experts`, or a name such as
    `experts.up_proj`."""
    load_in_4bit: bool = False
    """QLoRA: keep the blocks' frozen matrices in NF4, with double quantization."""
    first_new_token: NonNegativeInt | None = None
    """Also train the embedding's and the lm_head's rows from this token id on. Unset, the rows that
    the starting weights lack."""
    trained_tokens: list[NonNegativeInt] | None = None
    """Also train the embedding's and the lm_head's rows of these ids; `[]` for none. Unset, the
    rows that the starting weights have but never learnt, such as a base model's turn tokens."""


class DistillationSettings(Group):
    teacher: PathOrBucket
    """The model to learn from, named as in `forced_load_path`. It must have the student's
    vocabulary."""
    weight: Fraction = 1.0
    """The share of the loss that is the divergence from the teacher. The rest is cross-entropy."""
    temperature: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """Both models' logits are divided by this, and the divergence is multiplied by its square."""


class TuningSettings(Group):
    """Fine-tuning"""

    sft: SftSettings | None = None
    """The table `[sft]`: train on conversations. `{}` turns it on, and `none` off."""
    lora: LoraSettings | None = None
    """The table `[lora]`: freeze the model and train low-rank adapters. `{}` turns it on, and
    `none` off."""
    distillation: DistillationSettings | None = None
    """The table `[distillation]`: learn from a frozen teacher. `none` turns it off."""
    speech: SpeechSettings | None = None
    """The table `[speech]`: hear questions, and answer aloud. `{}` turns it on, and `none` off."""

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        if self.speech and (self.sft or self.distillation):
            other = "sft" if self.sft else "distillation"
            raise ValueError(f"[speech] does not combine with [{other}]. Remove one of them")
        return self

    @property
    def is_tuning(self) -> bool:
        return bool(self.sft or self.lora or self.speech)
