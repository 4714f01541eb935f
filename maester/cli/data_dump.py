"""`maester data dump`"""

import json
from typing import TYPE_CHECKING, Any

from maester.cli.arguments import CONFIG_HELP, Parser, load_with_plugins, positive, warn_once
from maester.config.settings import IGNORED, SIDE_IDS
from maester.errors import UserError

if TYPE_CHECKING:
    from maester.data.dataset import Batch, Dataset


def run(words: list[str]) -> int:
    parser = Parser(
        "data dump", "Print the samples of some steps, a JSON line each.", takes_settings=True
    )
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("--first-step", type=positive, default=1, metavar="A", help="default: 1")
    parser.add_argument("--last-step", type=positive, metavar="B", help="default: A")
    parser.add_argument(
        "--text", action="store_true", help="add the decoded `text`, and what is `trained` on"
    )
    parser.add_argument("--source", metavar="NAME", help="only the samples with that source's text")
    parser.add_argument(
        "--no-documents",
        action="store_true",
        help="leave out the `documents`, whose rows may take a pass over their files",
    )
    arguments, overrides = parser.parse_with_overrides(words)
    first = arguments.first_step
    last = arguments.last_step or first
    if last < first:
        raise UserError(f"--last-step ({last}) is before --first-step ({first}).")
    config = load_with_plugins(arguments.config, overrides)

    from maester.resolve.replay import replay

    source_names: dict[str, None] = {}
    for step, data, batch in replay(config, first, last, warn_once()):
        rows = _rows_with(arguments.source, data, batch)
        provenance = [] if arguments.no_documents else data.provenance(batch, rows)
        source_names |= dict.fromkeys(data.sources)
        for number, row in enumerate(rows):
            names = ("input_ids", "labels", "document_ids", SIDE_IDS)
            line: dict[str, Any] = {x: batch[x][row].tolist() for x in names if x in batch.arrays}
            if arguments.text:
                line |= data.decoded(line)
            if provenance:
                line["documents"] = [each._asdict() for each in provenance[number]]
            print(json.dumps({"step": step, **line}))
    if arguments.source not in (None, *source_names):
        raise UserError(
            f"--source: those steps have {', '.join(source_names)}, and no {arguments.source}."
        )
    return 0


def _rows_with(source: str | None, data: "Dataset", batch: "Batch") -> list[int]:
    """Returns the batch's rows that have a label from that source, or all if none is named."""
    rows = range(len(batch["labels"]))
    if source is None or batch.sources is None:
        return list(rows)
    number = data.sources.index(source) if source in data.sources else -1
    return [row for row in rows if number in batch.sources[row][batch["labels"][row] != IGNORED]]
