"""Bringing what earlier format versions stored into today's form, as it is read."""

from typing import Any


def migrated_state(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a `state.json` of any version as the newest has it."""
    for source in content.get("data", {}).get("sources", []):
        # Up to version 2, every lane had a cursor, also if it had never read from the source.
        if isinstance(cursors := source["cursors"], list):
            source["cursors"] = {str(lane): each for lane, each in enumerate(cursors) if any(each)}
    for old, new in {"modality": "speech", "modality_checksums": "speech_checksums"}.items():
        if old in content:
            content[new] = content.pop(old)
    return content
