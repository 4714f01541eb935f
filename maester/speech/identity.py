"""Telling one encoder or codec from another, without a download."""

import textwrap
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from maester.config.speech import SpeechSettings
from maester.data.formats.base import file_digest

MODELS = ("encoder", "codec")
"""These settings each name a frozen model."""
_DIGEST_LENGTH = 12


def identity(settings: SpeechSettings) -> dict[str, Any]:
    """Returns what identifies the encoder and the codec.

    A model is known by the last part of its name, so that a local copy counts as the same. Many
    folders are called `final`, so a local one is also known by its weights.
    """
    found = {}
    for model in MODELS:
        name = getattr(settings, model)
        found[model] = Path(name).name
        if checksum := weights_checksum(name):
            found[checksum_key(model)] = checksum
    return found


def checksum_key(model: str) -> str:
    """Returns the key under which an `identity` has the checksum of the encoder or the codec."""
    return f"{model}'s checksum"


def weights_checksum(name: str) -> str:
    """Joins the checksums of a folder's weight files. A hub name or a missing folder gives ""."""
    named = *Path(name).glob("model*.safetensors"), *Path(name).glob("pytorch_model*.bin")
    files = sorted(filter(Path.is_file, named))
    return "".join(_digest(each.absolute(), each.stat().st_mtime_ns) for each in files)


def are_same_weights(one: str, other: str) -> bool:
    """Compares two results of `weights_checksum`.

    A download often has its weights in several formats, and a copy of it only the one that
    transformers loads.
    """
    ours, theirs = (set(textwrap.wrap(each, _DIGEST_LENGTH)) for each in (one, other))
    return ours <= theirs or theirs <= ours


def conflicts(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns both values of each key that both tables have, and on which they differ."""
    checksum_keys = set(map(checksum_key, MODELS))
    return {
        key: (value, theirs[key])
        for key, value in ours.items()
        if theirs.get(key, value) != value
        and not (key in checksum_keys and are_same_weights(value, theirs[key]))
    }


@cache
def _digest(path: Path, modified: int) -> str:
    """Returns a file's checksum. The time it was `modified` is only there to key the cache."""
    return file_digest(str(path), "sha256")[:_DIGEST_LENGTH]
