"""The position in the data as a checkpoint stores it, with what it is a position in."""

from typing import Any

from maester.data.lanes import Corpus, Cursor, Cursors
from maester.data.stream import Position
from maester.errors import UserError


def save_position(corpus: Corpus, position: Position) -> dict[str, Any]:
    def cursors(source: int) -> list[Cursor]:
        return [position.cursors.get((source, lane), Cursor()) for lane in range(corpus.lanes)]

    return {
        "samples": position.samples,
        "lanes": corpus.lanes,
        "seed": corpus.seed,
        "tokenizer": corpus.tokenizer.fingerprint,
        "sources": [
            {"name": source.name, "fingerprint": source.fingerprint, "cursors": cursors(number)}
            for number, source in enumerate(corpus.sources)
        ],
    }


def restore_position(corpus: Corpus, saved: dict[str, Any]) -> Position:
    """Refuses a corpus in which the saved cursors would mean something else."""
    if corpus.seed != saved["seed"]:
        raise UserError(f"seed is {corpus.seed}, but was {saved['seed']}.")
    if corpus.lanes != saved["lanes"]:
        raise UserError(f"dataset.num_lanes is {corpus.lanes}, but was {saved['lanes']}.")
    if corpus.tokenizer.fingerprint != saved["tokenizer"]:
        raise UserError("The tokenizer, dataset.bos_token or dataset.eos_token has changed.")
    cursors: Cursors = {}
    for number, was in enumerate(saved["sources"]):
        if number >= len(corpus.sources):
            raise UserError(
                f"dataset.data_dirs no longer has {was['name']}. A weight of 0 retires a source."
            )
        if corpus.sources[number].fingerprint != was["fingerprint"]:
            raise UserError(
                f"dataset.data_dirs: {corpus.sources[number].name} does not have the files and "
                f"column that were read from {was['name']}. New data can join at the list's end."
            )
        cursors |= {(number, lane): Cursor(*each) for lane, each in enumerate(was["cursors"])}
    return Position(saved["samples"], cursors)
