"""Telling one encoder or codec from another, without a download."""

import textwrap
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from maester.config.speech import SpeechSettings
from maester.data.formats.base import file_digest

MODELS = ("encoder", "codec")
"""The settings that name a frozen model."""
_DIGEST_LENGTH = 12


def identity(settings: SpeechSettings) -> dict[str, Any]:
    """A model is known by the last part of its name, so that a local copy counts as the same.
    Many folders are called `final`, so a local one is also known by its weights."""
    found = {}
    for model in MODELS:
        found[model] = Path(name := getattr(settings, model)).name
        if checksum := weights_checksum(name):
            found[checksum_key(model)] = checksum
    return found


def checksum_key(model: str) -> str:
    """Return the key under which an `identity` has the checksum of the encoder or the codec."""
    return f"{model}'s checksum"


def weights_checksum(name: str) -> str:
    """Join the checksums of a folder's weight files. A hub name or a missing folder gives ""."""
    named = *Path(name).glob("model*.safetensors"), *Path(name).glob("pytorch_model*.bin")
    files = sorted(filter(Path.is_file, named))
    return "".join(_digest(each.absolute(), each.stat().st_mtime_ns) for each in files)


def are_same_weights(one: str, other: str) -> bool:
    """Compare two results of `weights_checksum`.

    A download often has its weights in several formats, and a copy of it only the one that
    transformers loads.
    """
    ours, theirs = (set(textwrap.wrap(each, _DIGEST_LENGTH)) for each in (one, other))
    return ours <= theirs or theirs <= ours


def conflicts(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values, where both have one."""
    checksum_keys = set(map(checksum_key, MODELS))
    return {
        key: (value, theirs[key])
        for key, value in ours.items()
        if theirs.get(key, value) != value
        and not (key in checksum_keys and are_same_weights(value, theirs[key]))
    }


@cache
def _digest(path: Path, modified: int) -> str:
    return file_digest(str(path), "sha256")[:_DIGEST_LENGTH]
