"""Decides what is added to an architecture: LoRA's adapters, and speech's adapter and tokens."""

from collections.abc import Sequence
from typing import Any

from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.settings import OptimizerSettings
from maester.config.speech import SpeechSettings
from maester.config.tuning import LoraSettings
from maester.errors import UserError
from maester.models.spec import ModelSpec
from maester.models.transforms.lora import with_default_targets
from maester.objectives.registry import needs_of
from maester.speech import model as speech_model


def model_spec_of(
    architecture: Architecture,
    config: Config,
    source: ModelSpec | None = None,
    tokenizer_size: int | None = None,
    unlearnt_tokens: Sequence[int] = (),
) -> ModelSpec:
    """Returns the job's model. `source` is that of the weights from which the job starts."""
    speech = speech_model.pinned(config.speech) if config.speech else None
    lora, has_reference = config.lora, needs_of(config).reference
    if lora and has_reference and "dropout" not in lora.model_fields_set:
        lora = lora.changed(dropout=0.0)  # The reference has none, so it would count as a reward.
    if lora and source and source.lora:
        lora = _with_unset_from(lora, source.lora)
    elif lora:
        if "target_modules" not in lora.model_fields_set:
            lora = with_default_targets(ModelSpec(architecture).build(), lora)
        if source and lora.first_new_token is None:
            first = _first_new_token(architecture, source.architecture, speech, tokenizer_size)
            lora = lora.changed(first_new_token=first)
        if source and lora.trained_tokens is None:
            lora = lora.changed(trained_tokens=list(unlearnt_tokens) or None)
    return ModelSpec(
        architecture,
        lora=lora,
        masks_documents=config.masks_documents,
        precision=config.mixed_precision_param,
        optimizers=config.part(OptimizerSettings),
        speech=speech,
        has_reference=has_reference,
    )


def _with_unset_from(lora: LoraSettings, earlier: LoraSettings) -> LoraSettings:
    """Fills in unset LoRA settings, so that a checkpoint's adapters keep their layers and rows."""
    unset = [name for name in ("first_new_token", "trained_tokens") if getattr(lora, name) is None]
    if "target_modules" not in lora.model_fields_set:
        unset.append("target_modules")
    return lora.changed(**{name: getattr(earlier, name) for name in unset})


def _first_new_token(
    model: Architecture,
    source: Architecture,
    speech: SpeechSettings | None,
    tokenizer_size: int | None,
) -> int | None:
    """Finds the first id that the starting weights lack, or else the first audio token."""
    candidates = [source.vocab_size] if source.vocab_size != model.vocab_size else []
    # A padded table has rows for some of the audio tokens, and has never trained them.
    if speech and tokenizer_size and speech.audio_token_offset >= tokenizer_size:
        candidates.append(speech.audio_token_offset)
    return min(candidates, default=None)


def with_speech_tokens(model: Architecture, config: Config) -> Architecture:
    """Adds rows for the audio tokens, unless the config sets the vocabulary's size."""
    needed = speech_model.token_ids(config.speech).stop if config.speech else 0
    if needed <= model.vocab_size:
        return model
    if config.model.vocab_size:
        raise UserError(
            f"model.vocab_size is {model.vocab_size:,}, and [speech] has tokens up to {needed:,}. "
            "Remove it."
        )
    return model.changed(vocab_size=needed)


def speech_differences(ours: ModelSpec, theirs: ModelSpec) -> dict[str, Any]:
    """Lists what keeps one model's speech adapter from being the other's, with both values."""
    if ours.speech and theirs.speech:
        return speech_model.differences(ours.speech, theirs.speech, theirs.speech_checksums)
    if ours.speech or theirs.speech:
        return {"[speech]": ["on" if each.speech else "off" for each in (ours, theirs)]}
    return {}
