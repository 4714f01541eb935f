"""`maester data dump`"""

import json
from collections.abc import Callable
from contextlib import closing
from itertools import groupby
from typing import Any

from maester.cli.arguments import CONFIG_HELP, Parser, positive, warn_once
from maester.config import load_config
from maester.errors import UserError


def run(words: list[str]) -> int:
    parser = Parser("data dump", "Print the samples of some steps, a JSON line each.", True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("--first-step", type=positive, default=1, metavar="A", help="default: 1")
    parser.add_argument("--last-step", type=positive, metavar="B", help="default: A")
    parser.add_argument(
        "--text", action="store_true", help="add the decoded `text`, and what is `trained` on"
    )
    arguments, overrides = parser.parse_with_overrides(words)
    first, last = arguments.first_step, arguments.last_step or arguments.first_step
    if last < first:
        raise UserError(f"--last-step ({last}) is before --first-step ({first}).")
    config = load_config(arguments.config, overrides)

    from maester.prepare.replay import replay_from, view_data

    view, warn = view_data(config), warn_once()
    for warning in view.warnings:
        warn(warning)
    done, position = replay_from(view, first)
    assert view.config.global_batch_size
    with closing(view.data.batches(position, view.config.global_batch_size)) as stream:
        for step, batch in zip(range(done + 1, last + 1), stream, strict=False):
            for row in range(len(batch.labels) if step >= first else 0):
                names = ("input_ids", "labels", "document_ids")
                line = {name: getattr(batch, name)[row].tolist() for name in names}
                if arguments.text:
                    line |= _texts(line, view.data.tokenizer.decode, config.sft is not None)
                print(json.dumps({"step": step, **line}))
    return 0


def _texts(
    line: dict[str, Any], decode: Callable[[list[int]], str], is_chat: bool
) -> dict[str, Any]:
    """Without the padding."""
    ids = line["input_ids"][: sum(document >= 0 for document in line["document_ids"])]
    runs = groupby(line["labels"], key=lambda label: label >= 0)
    trained = {"trained": [decode(list(run)) for is_target, run in runs if is_target]}
    return {"text": decode(ids), **(trained if is_chat else {})}
