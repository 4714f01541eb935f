"""Telling one encoder or codec from another, without a download."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from maester.config.speech import SpeechSettings
from maester.data.formats.base import file_digest


def identity(settings: SpeechSettings) -> dict[str, Any]:
    """A model is known by the last part of its name, so that a local copy counts as the same.
    Many folders are called `final`, so a local one is also known by its weights."""
    found = {}
    for key in ("encoder", "codec"):
        found[key] = (folder := Path(getattr(settings, key))).name
        named = *folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")
        if files := sorted(filter(Path.is_file, named)):
            digests = (_digest(each.absolute(), each.stat().st_mtime_ns) for each in files)
            found[f"{key}'s checksum"] = "".join(digests)
    return found


def conflicts(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values, where both have one."""
    return {key: (x, theirs[key]) for key, x in ours.items() if theirs.get(key, x) != x}


@cache
def _digest(path: Path, modified: int) -> str:
    return file_digest(str(path), "sha256")[:12]
