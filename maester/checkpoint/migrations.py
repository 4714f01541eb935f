"""Bringing what earlier releases stored into today's form, as it is read.

Version 1 of a position in the data was taken under other rules: they read all splits of a folder,
cut row groups and compressed files into other slices, and took fewer kinds of conversation. Such a
job goes on at about the same share of its data under today's rules, and then saves the newest.

Up to version 2, each conversation was one sample, and its loss mask was found in another way. A job
whose conversations now pack otherwise goes on at the same share of its epoch.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from maester.config import Config, load_config
from maester.config.stages import stage_configs
from maester.data.chat.dataset import ChatDataset
from maester.data.chat.packed_file import Header, PackedFile
from maester.data.dataset import Dataset
from maester.data.formats.base import Access
from maester.data.text.chunks import Cursor
from maester.data.text.dataset import TextDataset
from maester.data.text.lanes import Corpus
from maester.data.text.source import Source
from maester.data.text.survey import estimated_tokens
from maester.errors import UserError
from maester.job.folder import job_folder_of

_RENAMED_KEYS = {"modality": "speech", "modality_checksums": "speech_checksums"}
_NEW_RULES = (
    "The job began under an older Maester's rules for reading data. It goes on at about the same "
    "share of {} under today's rules, so it may repeat some samples and miss others in this epoch."
)
_UNVERIFIED = (
    "Without the file that the job packed, Maester cannot tell whether its conversations or chat "
    "template have changed too. If so, set dataset.restart_changed_sources to read them anew."
)


def migrated_state(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a `state.json` of any version as the newest has it."""
    for source in content.get("data", {}).get("sources", []):
        # Up to version 2, every lane had a cursor, also if it had never read from the source.
        cursors = source["cursors"]
        if isinstance(cursors, list):
            source["cursors"] = {str(lane): each for lane, each in enumerate(cursors) if any(each)}
    for old, new in _RENAMED_KEYS.items():
        if old in content:
            content[new] = content.pop(old)
    return content


def is_old_position(saved: dict[str, Any]) -> bool:
    """Tells whether a position in the data is of version 1, which did not store its number."""
    return bool(saved) and saved.get("version", 1) == 1


def migrated_position(
    saved: dict[str, Any], data: Dataset, checkpoint: Path | None, step: int
) -> tuple[dict[str, Any], list[str]]:
    """Returns a saved position as `data.restore` takes it, and a warning if it was an old one.

    `checkpoint` and `step` say where it was saved.
    """
    if isinstance(data, TextDataset) and "sources" in saved:
        return _migrated_text(saved, data, checkpoint, step)
    if isinstance(data, ChatDataset) and "conversations" in saved and saved.get("version", 1) < 3:
        return _migrated_chats(saved, data, checkpoint, step)
    return saved, []


def _migrated_chats(
    saved: dict[str, Any], data: ChatDataset, checkpoint: Path | None, step: int
) -> tuple[dict[str, Any], list[str]]:
    header = data.file.header
    warnings = [_NEW_RULES.format("its epoch")]
    if saved["conversations"] == header.fingerprint:
        return saved, warnings if is_old_position(saved) else []
    samples = saved["samples"]
    if not is_old_position(saved) and (old := _cached_header(data, saved["conversations"])):
        is_same = old.made_with == header.made_with and _digests(old) == _digests(header)
        samples = round(samples / old.rows * header.rows)
    else:
        is_same = not data.may_restart and _had_these_sources(checkpoint, data)
        warnings.append(_UNVERIFIED)
        if logged := _last_logged("data/epochs", checkpoint, step):
            samples = round(logged["data/epochs"] * step / logged["step"] * header.rows)
    if not is_same or data.mixture:
        return saved, []  # The conversations or their settings have changed, not only the rules.
    return saved | {"conversations": header.fingerprint, "samples": samples}, warnings


def _cached_header(data: ChatDataset, fingerprint: str) -> Header | None:
    """Finds what a job has read, if the cache that has today's packed file still has that too."""
    for path in sorted(data.file.path.parent.glob("*.parquet")):
        with suppress(UserError):
            if (header := PackedFile(path).header).fingerprint == fingerprint:
                return header
    return None


def _digests(header: Header) -> list[str]:
    return [digest for _, digest, *_ in header.files]


def reads_an_old_packed_file(config: Config) -> bool:
    """Tells whether `sft.packed_path` is of version 1, which took `tokenizer.json` as it was."""
    if not (config.sft and config.sft.packed_path):
        return False
    path = Path(config.sft.packed_path).absolute()
    return path.is_file() and PackedFile(path).header.format_version == 1


def _had_these_sources(checkpoint: Path | None, data: ChatDataset) -> bool:
    """Tells whether the checkpoint's job packed its conversations alike, from the same paths."""
    job = job_folder_of(checkpoint) if checkpoint else None
    if job is None:
        return False
    sources = {Path(source).absolute() for source, _ in data.origin_files}
    made_with = data.file.header.made_with
    return any(
        {Path(name).absolute() for name in stage.dataset.data_dirs} == sources
        and stage.seq_len == made_with["seq_len"]
        and stage.sft.mask_strategy == made_with["sft.mask_strategy"]
        and stage.sft.use_packed == made_with["sft.use_packed"]
        for stage in stage_configs(load_config(job))
        if stage.sft and not stage.sft.packed_path
    )


def _migrated_text(
    saved: dict[str, Any], data: TextDataset, checkpoint: Path | None, step: int
) -> tuple[dict[str, Any], list[str]]:
    """Migrates each old source. One that the config lacks is marked as old, for its return."""
    corpus = data.corpus
    mark = {"version": 1} if is_old_position(saved) else {}
    entries = [entry | mark for entry in saved["sources"]]
    warnings = []
    for number, (name, source) in enumerate(zip(data.sources, corpus.sources, strict=True)):
        entry = _old_entry_of(source, corpus, entries)
        if entry is None:
            continue
        del entry["version"]
        warnings = [_NEW_RULES.format("each source")]
        if entry["fingerprint"] == source.fingerprint and _has_its_old_slices(source):
            continue
        old = {int(lane): Cursor(*fields) for lane, fields in entry["cursors"].items()}
        tokens = sum(cursor.tokens for cursor in old.values())
        logged = _last_logged(f"data/{name}/epochs", checkpoint, step)
        if logged.get(f"data/{name}/tokens"):
            epochs = logged[f"data/{name}/epochs"] * tokens / logged[f"data/{name}/tokens"]
        else:
            epochs = tokens / estimated_tokens(source, corpus.rules, corpus.tokenizer)
        entry["fingerprint"] = source.fingerprint
        entry["cursors"] = {
            str(lane): _moved(old.get(lane, Cursor()), epochs, corpus, number, lane)
            for lane in range(corpus.lanes)
        }
    return saved | {"sources": entries}, warnings


def _old_entry_of(
    source: Source, corpus: Corpus, entries: list[dict[str, Any]]
) -> dict[str, Any] | None:
    """Finds a source's entry by its fingerprint, or by its path if today's rules give another."""
    fingerprints = {each.fingerprint for each in corpus.sources}
    old = [entry for entry in entries if entry.get("version") == 1]
    by_content = [entry for entry in old if entry["fingerprint"] == source.fingerprint]
    is_migrated = any(x not in old and x["name"] == source.name for x in entries)
    if by_content or is_migrated or corpus.rules.settings.restart_changed_sources:
        return next(iter(by_content), None)
    by_path = [
        entry
        for entry in old
        if entry["fingerprint"] not in fingerprints
        and Path(entry["name"]).absolute() == Path(source.name)
    ]
    return next(iter(by_path), None)


def _has_its_old_slices(source: Source) -> bool:
    """Tells whether both versions cut the source alike, so that its cursors can stay."""
    return bool(source.whole) or bool((source.access == Access.FREE).all())


def _moved(old: Cursor, epochs: float, corpus: Corpus, number: int, lane: int) -> Cursor:
    """Returns about where a lane is after that many epochs of a source, with its old counts."""
    source = corpus.sources[number]
    progress = epochs * source.epoch_slices / corpus.lanes
    finished, share = int(progress), progress % 1
    cursor = Cursor(finished, tokens=old.tokens, empty=old.empty, bad=old.bad, progress=progress)
    _, index = source.slice_at(lane, finished, corpus.seed_of(number))
    if source.whole:
        return cursor._replace(document=round(share * len(source.dealt[index])))
    if source.stripes and index < source.stripes.count:
        return cursor._replace(chunk=source.stripes.chunk_at(index, share))
    # Other slices are small. So many lanes skip theirs that the total is right.
    if share > (lane + 0.5) / corpus.lanes:
        finished += 1
    return cursor._replace(slice=finished, progress=finished)


def _last_logged(key: str, checkpoint: Path | None, step: int) -> dict[str, Any]:
    """Returns the last metrics up to that step which have the key, if the job has any.

    Only the metrics say how long an epoch was under the old rules.
    """
    found: dict[str, Any] = {}
    job = job_folder_of(checkpoint) if checkpoint else None
    if job is None:
        return found
    with suppress(OSError), (job / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # A kill may have cut a line short.
                record = json.loads(line)
                if key in record and 0 < record["step"] <= step:
                    found = record
    return found
