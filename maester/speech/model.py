"""What speech asks of a model: its audio tokens, and the encoder and codec that it is bound to."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from maester.config.speech import SpeechSettings
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.files import absolute_if_local
from maester.speech.identity import (
    MODELS,
    are_same_weights,
    checksum_key,
    conflicts,
    identity,
    weights_checksum,
)
from maester.speech.sizes import encoder_width, layout_of

FIXED_BY_WEIGHTS = ("encoder_dim", "downsample", "adapter_dim", "audio_token_offset")


def pinned(settings: SpeechSettings) -> SpeechSettings:
    """Returns settings that mean the same from any folder, and without the encoder's files."""
    paths = {key: absolute_if_local(getattr(settings, key)) for key in ("encoder", "codec")}
    return settings.changed(**paths, encoder_dim=encoder_width(settings))


def differences(
    ours: SpeechSettings, theirs: SpeechSettings, checksummed: Container[str]
) -> dict[str, Any]:
    """Returns the settings by which two models' speech weights differ, each with both values.

    The models in `checksummed` are left to `verified_checksums`, as their old folders may hold
    other weights by now.
    """
    # Telling two folders apart reads their weights.
    has_same_paths = (ours.encoder, ours.codec) == (theirs.encoder, theirs.codec)

    def of(settings: SpeechSettings) -> dict[str, Any]:
        sizes = {key: getattr(settings, key) for key in (*FIXED_BY_WEIGHTS, "mimi_codebooks")}
        return sizes if has_same_paths else identity(settings) | sizes

    skipped = [checksum_key(model) for model in MODELS if model in checksummed]
    found = conflicts(of(ours), of(theirs))
    return {f"speech.{key}": pair for key, pair in found.items() if key not in skipped}


def verified_checksums(
    settings: SpeechSettings, stored: Mapping[str, str], owner: str, datasets: Iterable[Any] = ()
) -> dict[str, str]:
    """Refuses an encoder or codec with other weights than `owner` was trained with.

    `stored` has the checksums of those weights. The result adds any that the folders give, or else
    the prepared files of `datasets`, since training does not need the folders' weights.
    """
    files = [file for each in datasets for file in each.samples.files]
    found = {}
    for model in MODELS:
        name = getattr(settings, model)
        expected = stored.get(model, "")
        present = weights_checksum(name)
        if not are_same_weights(present, expected):
            raise UserError(
                f"speech.{model}: {name} has other weights than {owner} was trained with. Restore "
                f"them, or set speech.{model} to a folder that has them."
            )
        of_files = {x.checksums[model]: x.file.path for x in files if model in x.checksums}
        for checksum, path in of_files.items():
            if not are_same_weights(checksum, expected):
                raise UserError(
                    f"{path} was made with other weights of speech.{model} than {owner} was "
                    "trained with. Run `maester data speech` with a folder that has those."
                )
        first = next(iter(of_files), "")
        for checksum, path in of_files.items():
            if not are_same_weights(checksum, first):
                raise UserError(
                    f"{path} and {of_files[first]} were made with different weights of "
                    f"speech.{model}. Run `maester data speech` on both with the same."
                )
        if checksum := expected or present or first:
            found[model] = checksum
    return found


def token_ids(settings: SpeechSettings) -> range:
    """Returns the ids of the audio tokens, which the vocabulary must have."""
    layout = layout_of(settings)
    first = settings.audio_token_offset
    return range(first, first + len(layout.order) * layout.codebook_size)


def check_tokenizer(settings: SpeechSettings, tokenizer: Tokenizer) -> None:
    ordinary = max(tokenizer.backend.get_vocab(with_added_tokens=False).values())
    if tokenizer.eos is None:
        raise UserError("[speech] needs a token to end an answer. Set dataset.eos_token.")
    # A tokenizer that was made for audio tokens has them all.
    is_partly_taken = settings.audio_token_offset < tokenizer.size < token_ids(settings).stop
    if ordinary >= settings.audio_token_offset or is_partly_taken:
        raise UserError(
            f"speech.audio_token_offset ({settings.audio_token_offset}) is among the tokenizer's "
            f"own tokens. Set it to {tokenizer.size}."
        )
