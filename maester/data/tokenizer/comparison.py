"""Whether two tokenizers give their ids the same meaning."""

from typing import Any

IF_MEANT = "If the mismatch is meant, set dataset.allow_tokenizer_mismatch = true."


def vocabularies(first: Any, second: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Returns both backends' ids by their tokens.

    A special token that only one of them has is left out, because reserved ones get renamed.
    """
    added = (x for each in (first, second) for x in each.get_added_tokens_decoder().values())
    special = {each.content for each in added if each.special}
    one, other = first.get_vocab(), second.get_vocab()
    for token in special - (one.keys() & other.keys()):
        one.pop(token, None)
        other.pop(token, None)
    return one, other


def have_same_ids(original: Any, backend: Any) -> bool:
    """Tells whether `backend` is the `original`, but for more tokens or fewer added ones."""
    theirs, ours = vocabularies(original, backend)
    taken = set(ours.values())
    for number, token in original.get_added_tokens_decoder().items():
        if token.content not in ours and number not in taken:
            theirs.pop(token.content, None)
    return theirs.items() <= ours.items()
