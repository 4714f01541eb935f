"""Whether token files were made with the job's tokenizer."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path

from maester.config.settings import DatasetSettings
from maester.data.file_cache import cached_map
from maester.data.formats.base import Rules, reading
from maester.data.formats.flat import METADATA, FlatReader, named_tokenizer
from maester.data.text.lanes import Corpus
from maester.data.text.slices import SliceReader, kind_of
from maester.data.tokenizer import Tokenizer, load_tokenizer
from maester.data.tokenizer.comparison import IF_MEANT, have_same_ids
from maester.errors import UserError

_SAMPLE_TOKENS, _PASSAGE_TOKENS = 2**14, 64


def check_named_tokenizers(files: list[str], rules: Rules, tokenizer: Tokenizer) -> None:
    """Refuses files whose metadata names a tokenizer that is not the job's under another name."""
    checked: set[str] = set()
    if not (flat := [each for each in files if kind_of(each) == "flat"]):
        return
    names = cached_map(_named_by, flat, ("tokenizers", flat[0]), beside=METADATA)
    for path, name in zip(flat, names, strict=True):
        if name is None or name in checked:
            continue
        with reading(path):
            if not (ids := FlatReader(rules).first_ids(path, _SAMPLE_TOKENS)):
                continue
        theirs = _local_tokenizer(name)
        if theirs:
            is_same = have_same_ids(theirs.backend, tokenizer.backend)
        else:
            is_same = _could_have_made(tokenizer, ids)
        if not is_same:
            raise UserError(
                f"{path} was made with the tokenizer {name}, and its ids mean something else to "
                f"the job's. Set tokenizer_name to that one, or tokenize the text again. {IF_MEANT}"
            )
        checked.add(name)


def _named_by(path: str) -> str | None:
    with reading(path):
        return named_tokenizer(path)


def check_unnamed_tokenizer(corpus: Corpus) -> None:
    """Refuses ids that the default tokenizer cannot have made, as the config names no other."""
    for source in corpus.sources:
        documents = (source.whole or SliceReader(corpus.rules).read(source, 0)).documents
        of_ids = (each[:_SAMPLE_TOKENS].tolist() for each in documents if not isinstance(each, str))
        ids = [*islice(chain.from_iterable(of_ids), _SAMPLE_TOKENS)]
        if len(ids) > _SAMPLE_TOKENS // 4 and not _could_have_made(corpus.tokenizer, ids):
            raise UserError(
                f"{source.name} has token ids that are not the default tokenizer's. Set "
                "tokenizer_name to the one that made them."
            )


def _local_tokenizer(name: str) -> Tokenizer | None:
    """Loads a tokenizer if it is on this machine. A name in a data file is never downloaded."""
    with suppress(UserError, OSError, ValueError):
        if Path(name).exists():
            return load_tokenizer(name, DatasetSettings(eos_token=-1))
    return None


def _could_have_made(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """Tells whether the tokenizer gives most of these ids back from the text that they decode to.

    Another tokenizer's ids decode to a jumble of word pieces, which this one splits otherwise.
    """
    if not 0 <= min(ids) <= max(ids) < tokenizer.size:
        return False
    same = total = 0
    for passage in _passages(tokenizer, ids):
        again = tokenizer.backend.encode(tokenizer.decode(passage), add_special_tokens=False).ids
        margin = len(passage) // 8  # Its ends may cut a word or a character in two.
        middle = passage[margin : len(passage) - margin]
        if any(again[start : start + len(middle)] == middle for start in range(len(again))):
            same += len(passage)
        total += len(passage)
    return 4 * same >= 3 * total


def _passages(tokenizer: Tokenizer, ids: list[int]) -> Iterator[list[int]]:
    """Cuts the ids into short runs without special tokens, which no text would give back."""
    added = tokenizer.backend.get_added_tokens_decoder()
    special = {number for number, token in added.items() if token.special}
    for is_special, group in groupby(ids, special.__contains__):
        run = [] if is_special else list(group)
        for start in range(0, len(run), _PASSAGE_TOKENS):
            yield run[start : start + _PASSAGE_TOKENS]
