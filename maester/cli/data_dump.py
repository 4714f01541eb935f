"""`maester data dump`"""

import json
import sys
from contextlib import closing

from maester.cli.arguments import CONFIG_HELP, Parser, positive
from maester.config import load_config
from maester.errors import UserError


def run(words: list[str]) -> int:
    parser = Parser("data dump", "Print the samples of some steps, a JSON line each.", True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("--first-step", type=positive, default=1, metavar="A", help="default: 1")
    parser.add_argument("--last-step", type=positive, metavar="B", help="default: A")
    parser.add_argument("--text", action="store_true", help="add each sample's decoded `text`")
    arguments, overrides = parser.parse_with_overrides(words)
    first, last = arguments.first_step, arguments.last_step or arguments.first_step
    if last < first:
        raise UserError(f"--last-step ({last}) is before --first-step ({first}).")
    config = load_config(arguments.config, overrides)

    from maester.data.stream import BatchStream
    from maester.prepare.replay import replay_from, view_data

    view = view_data(config)
    for warning in view.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    done, position = replay_from(view, first)
    assert view.config.global_batch_size
    stream = BatchStream(
        view.corpus, position, view.config.global_batch_size, config.document_masking
    )
    with closing(stream):
        for step, batch in zip(range(done + 1, last + 1), stream, strict=False):
            for row in range(len(batch.labels) if step >= first else 0):
                names = ("input_ids", "labels", "document_ids")
                line = {name: getattr(batch, name)[row].tolist() for name in names}
                text = (
                    {"text": view.corpus.tokenizer.decode(line["input_ids"])}
                    if arguments.text
                    else {}
                )
                print(json.dumps({"step": step, **line, **text}))
    return 0
