"""The verdicts in unpaired preference data (KTO), where a record may hold an answer to avoid."""

from collections.abc import Callable
from typing import Any

from maester.errors import UserError

VERDICT_KEYS = ("label", "kto_tag")
"""TRL, Axolotl, ms-swift and OpenRLHF use the first, and LLaMA-Factory both."""
_WORDS = dict.fromkeys(["true", "chosen", "desirable"], True)
_WORDS |= dict.fromkeys(["false", "rejected", "undesirable"], False)
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False, "-1.0": False}


class Verdicts:
    """Reads the verdicts of one file's records.

    `keep_rejected` is the setting `dataset.keep_rejected_answers`. A `label` that is a number may
    be a verdict or a class, such as a review's sentiment, and only that setting can tell.
    Only the `keys` hold verdicts.
    """

    def __init__(self, keep_rejected: bool | None, keys: tuple[str, ...]):
        self._keys = keys
        self._keep_rejected = keep_rejected
        self._first_unclear: str | None = None
        self._has_classes = False

    def without_verdict(self, record: Any, location: Callable[[], str]) -> tuple[Any, bool]:
        """Returns the record without its verdict, and whether it is to be left out."""
        if not isinstance(record, dict):
            return record, False
        given = {key: record[key] for key in self._keys if record.get(key) is not None}
        verdicts = {key: self._verdict(key, value, location) for key, value in given.items()}
        verdicts |= _switches(record)
        rest = {key: value for key, value in record.items() if verdicts.get(key) is None}
        return rest, False in verdicts.values() and not self._keep_rejected

    def require_clear(self) -> None:
        """Refuses a file that may have rejected answers. Call this after its last record."""
        if self._first_unclear and not self._has_classes:
            raise UserError(
                f"{self._first_unclear}, which may mark a rejected answer or may be a class. Set "
                "dataset.keep_rejected_answers to false to leave such conversations out, or to "
                "true to train on them."
            )

    def _verdict(self, key: str, value: Any, location: Callable[[], str]) -> bool | None:
        text = str(value).strip().lower()
        if text in _WORDS:
            return _WORDS[text]
        if text not in _NUMBERS:
            self._has_classes |= text not in ("", "nan")  # Those two stand for a missing value.
        elif key != "label" or self._keep_rejected is not None:
            return _NUMBERS[text]
        elif not (_NUMBERS[text] or self._first_unclear):
            self._first_unclear = f"{location()}: 'label' is {value!r}"
        return None


def _switches(record: dict[str, Any]) -> dict[str, bool]:
    """Reads the keys by which a record as a whole is switched off, as a turn can be."""
    found = {"train": record["train"]} if isinstance(record.get("train"), bool) else {}
    if isinstance(record.get("rejected"), bool):
        found["rejected"] = not record["rejected"]
    if record.get("weight") in (0, 1):
        found["weight"] = bool(record["weight"])
    return found
