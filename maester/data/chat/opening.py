"""From a job's settings to its packed conversations and their validation sets."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from maester.data.chat.conversations import conversation_files
from maester.data.chat.dataset import ChatDataset, HeldOutChats
from maester.data.chat.mixing import mixture_of
from maester.data.chat.packed_file import PackedFile
from maester.data.chat.packing import Packer, has_left_out_rejected
from maester.data.chat.pair_packing import PairPacker
from maester.data.copies import DataFile, check_held_out, repeats
from maester.data.dataset import Dataset, HeldOut
from maester.data.spec import DatasetKind, DataSpec, text_only_warnings
from maester.errors import UserError, tell


def packer_of(spec: DataSpec) -> Packer:
    assert spec.sft
    kind = PairPacker if spec.has_pairs else Packer
    return kind.of(spec.sft, spec.seq_len, spec.tokenizer, spec.rules)


def open_conversations(
    spec: DataSpec, saved: dict[str, Any], data_ranks: int | None
) -> tuple[Dataset, list[str]]:
    """Packs the conversations, or finds those that the job's checkpoint has begun to read."""
    sft = spec.sft
    assert sft
    settings = spec.settings
    packer = packer_of(spec)
    if "taken" in saved:  # Its sources stay apart, even if they no longer have weights.
        packer = replace(packer, by_source=True)
    warnings = text_only_warnings(settings, "sft") + sft.unused()
    if sft.packed_path:
        file = packer.given(Path(sft.packed_path).absolute())
        files = [DataFile(*each) for each in file.header.files]
        origin_files = [(source, path) for source, path in file.header.places]
        if not origin_files:  # An older file knows no origins, and so stands for them itself.
            origin_files = [(str(file.path), str(file.path))]
    else:
        begun = saved.get("conversations")
        found = _pack_as_begun(packer, spec.cache, begun) if begun else None
        packer, file, files, notes = found or _pack(packer, spec.cache)
        warnings += notes
        origin_files = [(each.source, each.path) for each in files]
        files = _not_empty(files, file)
    keeps_rejected = packer.rules.settings.keep_rejected_answers
    if keeps_rejected and not settings.keep_rejected_answers:
        warnings.append(
            "The job began with all its conversations, also any with rejected answers, and goes on "
            "so. It stores dataset.keep_rejected_answers = true."
        )
    stops = file.header.stop_tokens
    if stops is None:
        stops = [packer.template.call_stop_token]
    other_stops = tuple(each for each in stops if each != packer.tokenizer.stop)
    chats = ChatDataset(
        file,
        replace(packer.tokenizer, other_stops=other_stops),
        mixture_of(file, spec, saved) if packer.by_source else None,
        seed=spec.seed if sft.seed is None else sft.seed,
        may_restart=settings.restart_changed_sources,
        files=files,
        origin_files=origin_files,
        keeps_rejected=keeps_rejected,
    )
    return chats, [*warnings, *repeats(files), *file.header.losses()]


class _Packed(NamedTuple):
    packer: Packer
    file: PackedFile
    inputs: list[DataFile]
    warnings: list[str]


def _pack(packer: Packer, cache: Path) -> _Packed:
    files, warnings = _list_files(packer, as_begun=False)
    return _Packed(packer, packer.cached(files, cache, tell), files, warnings)


def _pack_as_begun(packer: Packer, cache: Path, fingerprint: str) -> _Packed | None:
    """Finds the conversations of a checkpoint, even if some are held out or rejected."""
    for as_begun in (False, True):
        with suppress(UserError):  # Then these are not the conversations that the job has read.
            files, warnings = _list_files(packer, as_begun)
            for each, file in _packings(packer, files, cache):
                if file.header.fingerprint == fingerprint:
                    return _Packed(each, file, files, warnings)
    return None


def _packings(
    packer: Packer, files: list[DataFile], cache: Path
) -> Iterator[tuple[Packer, PackedFile]]:
    """Packs the files as the config says, and then with rejected answers if it leaves that open."""
    may_have_rejected = True
    with suppress(UserError):  # The verdicts may be unclear, or leave nothing to train on.
        file = packer.cached(files, cache, tell)
        may_have_rejected = has_left_out_rejected(file.header)
        yield packer, file
    if packer.rules.settings.keep_rejected_answers is None:
        keeping = packer.keeping_rejected()
        if may_have_rejected or keeping.cache_path(files, cache).exists():
            yield keeping, keeping.cached(files, cache, tell)


def _list_files(packer: Packer, as_begun: bool) -> tuple[list[DataFile], list[str]]:
    return conversation_files(packer.rules.settings.data_dirs, "dataset.data_dirs", as_begun)


def hold_out_conversations(
    spec: DataSpec, short: str, name: str, most: int, trained: list[DataFile]
) -> tuple[HeldOut, list[str]]:
    """Returns at most `most` tokens of the source `name` under its `short` name, and warnings."""
    files, warnings = conversation_files([name], "dataset.eval_dirs")
    packer = packer_of(spec).for_validation()
    file = packer.cached(files, spec.cache, tell)
    check_held_out(_not_empty(files, file), trained)
    warnings += [f"In {name}, {loss}" for loss in file.header.losses()]
    return HeldOutChats.of(short, file, spec.tokenizer, most), warnings


def _not_empty(files: list[DataFile], packed: PackedFile) -> list[DataFile]:
    """Drops the empty files, which would count as copies, if the packed file names them."""
    filled = {digest for _, digest, *_ in packed.header.files}
    return [each for each in files if each.digest in filled or not filled]


CONVERSATIONS = DatasetKind(
    open_conversations, hold_out_conversations, "`maester data pack` tokenizes conversations."
)
