"""The splits of a dataset whose files lie side by side, as on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from itertools import dropwhile
from pathlib import PurePath

from maester.errors import UserError
from maester.files import read_json
from maester.storage.paths import path_of

_SPLITS = dict.fromkeys(["train", "trainset"], "train")
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev", "valset", "devset"], "validation")
_SPLITS |= dict.fromkeys(["test", "eval", "testset"], "test")
_ALONE = _SPLITS | {"training": "train", "testing": "test", "evaluation": "test"}
"""Among other words, these more often name a topic."""
_FILLERS = re.compile("of|(nd)?jsonl?|txt|gz|zstd?|parquet|pq|arrow|bin|npy|ds")
_WORD = re.compile(r"[^-._ 0-9]+")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}\b")
"""This matches the hub's names for files, which allow a split of any name."""
_HELD_OUT = {word: split for word, split in _SPLITS.items() if split != "train"}
_HELD_OUT |= dict.fromkeys(["holdout", "heldout"], "holdout")
_HELD_OUT_ALONE = _HELD_OUT | {"testing": "test", "evaluation": "test"}
_GENERIC_WORDS = {"data", "dataset", "set", "split", "part", "shard", "chunk"}


def of_one_split(
    name: str, files: set[str], for_validation: bool, as_begun: bool = False
) -> tuple[set[str], list[str]]:
    """Chooses a source's files for training or for validation, and warns of those left out.

    With `as_begun`, only a split named `train` rules out others. A caller uses that to find the
    files of a checkpoint that has more of them than a new job would take.
    """
    splits = _splits_of(files)
    has_train = "train" in splits.values()
    named = {path: split for path, split in splits.items() if split and split != "train"}
    held_out = _held_out_by_name(name, files)
    if has_train:
        held_out = {path: split for path, split in held_out.items() if not splits[path]} | named
    elif held_out and held_out.keys() | named.keys() == files:
        held_out |= named  # No file stands for the training data.
    if not held_out:
        why = "as the name seems to be a topic. If it is a split, choose the others with a glob"
        return files, [] if for_validation else _read_anyway(name, splits, why)

    present = sorted(set(held_out.values()))
    if held_out.keys() == files and (for_validation or len(present) == 1):
        is_expected = for_validation and len(present) == 1
        return files, [] if is_expected else _read_anyway(name, held_out, "as it has no others")
    if as_begun and (begun := files - named.keys() if has_train else files) & held_out.keys():
        kept_splits = {path: held_out.get(path) for path in begun}
        return begun, _read_anyway(name, kept_splits, "as the job began so")
    if held_out.keys() == files:
        raise UserError(
            f"dataset.data_dirs: {name} has only the held-out splits {' and '.join(present)}. To "
            f"train on one of them, give its own file, folder or glob, such as {min(files)}."
        )

    wanted = "train"
    if for_validation:
        wanted = next((each for each in ("validation", "test") if each in present), present[0])
    kept = {path for path in files if held_out.get(path, "train") == wanted}
    left = sorted({"train", *present} - {wanted})
    advice = "" if for_validation else " To train on such a file, list it as a source of its own."
    return kept, [
        f"{name} has several splits. Its {wanted} split is read, and not the "
        f"{len(files - kept):,} file(s) of {' and '.join(left)}, such as {min(files - kept)}."
        f"{advice}"
    ]


def _read_anyway(name: str, splits: Mapping[str, str | None], why: str) -> list[str]:
    """Returns a warning if any of the files that are read is named like a held-out split."""
    paths = [path for path, split in splits.items() if split not in (None, "train")]
    if not paths:
        return []
    path = min(paths)
    return [
        f"{name} has files named like the split {splits[path]}, such as {path}. They are read, "
        f"{why}."
    ]


def _held_out_by_name(source: str, files: set[str]) -> dict[str, str]:
    """Finds the files whose own names mark them as held out, each with its split.

    A split that the source's glob spells out has been asked for, and does not count.
    """
    pattern = dropwhile(lambda part: not glob.has_magic(part), PurePath(source).parts)
    asked = {_HELD_OUT_ALONE.get(word) for part in pattern for word in _words(part)}
    common = len(PurePath(os.path.commonpath(list(files))).parts)
    parts = {path: [_words(part) for part in PurePath(path).parts[common:]] for path in files}
    names = {words for each in parts.values() for words in each}
    split_of = {words: _held_out_split(words, names) for words in names}
    found = {path: next(filter(None, map(split_of.get, x)), None) for path, x in parts.items()}
    return {path: split for path, split in found.items() if split and split not in asked}


def _held_out_split(words: tuple[str, ...], other_names: set[tuple[str, ...]]) -> str | None:
    """Tells a split, such as `wiki_test` or `test_hard`, from a topic like `unit-test-guide`."""
    if len(words) == 1:
        return _HELD_OUT_ALONE.get(words[0])
    for at, word in enumerate(words):
        is_at_an_end = at == len(words) - 1 or len(words) == 2
        has_counterpart = (*words[:at], *words[at + 1 :]) in other_names
        # `web-dev` and `dev-docs` are topics, but `wiki-dev` beside `wiki` is a split.
        if word in _HELD_OUT and (has_counterpart or (is_at_an_end and word != "dev")):
            return _HELD_OUT[word]
    return None


def _words(name: str) -> tuple[str, ...]:
    """Splits a file's or folder's name into the words that say what it holds."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(held|hold)[-_ ]out", r"\1out", name.lower()))
    return tuple(x for x in words if not (_FILLERS.fullmatch(x) or x in _GENERIC_WORDS))


def _splits_of(files: set[str]) -> dict[str, str | None]:
    """Returns each file's split, if any, by the part of its path that the others do not share."""
    common = len(PurePath(os.path.commonpath(list(files))).parts)
    folders = {path: path.rpartition(os.sep)[0] for path in files}
    saved = {folder: _saved_split(folder, common) for folder in set(folders.values())}
    shards = {
        path: found[1] for path in files if (found := _SHARD.match(path.rpartition(os.sep)[2]))
    }
    on_the_hub = {folders[path] for path, split in shards.items() if split == "train"}
    return {
        path: saved[folder]
        or _named(PurePath(path).parts[common:])
        or (shards.get(path) if folder in on_the_hub else None)
        for path, folder in folders.items()
    }


def _named(parts: Iterable[str]) -> str | None:
    """Returns the split that the parts of a path name, if any.

    A part that is a split's name and no more beats one that has it among other words. Where two
    such parts disagree, the file is not trained on.
    """
    named = [
        [x for x in _WORD.findall(part.lower()) if not _FILLERS.fullmatch(x)] for part in parts
    ]
    alone = [_ALONE[words[0]] for words in named if len(words) == 1 and words[0] in _ALONE]
    inside = [[_SPLITS[word] for word in words if word in _SPLITS] for words in named]
    found = alone or [splits[-1] for splits in inside if splits]
    return min(found, key=lambda split: split == "train", default=None)


def _saved_split(name: str, common: int) -> str | None:
    """Returns a folder's split if `datasets.save_to_disk` wrote it, with a folder for each."""
    folder = path_of(name)
    listing = folder.parent / "dataset_dict.json"
    if len(PurePath(name).parts) <= common or not listing.exists():
        return None
    names = read_json(listing).get("splits", [])
    if len(names) > 1 and "train" not in (_named([each]) for each in names):
        raise UserError(f"{folder.parent} has the splits {', '.join(names)}. Give one's folder.")
    return _named([folder.name]) or (folder.name if len(names) > 1 else None)
