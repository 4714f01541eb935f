"""`maester data pack`"""

import json
from pathlib import Path

from maester.cli.arguments import (
    CONFIG_HELP,
    Parser,
    load_with_plugins,
    refuse_inside_the_data,
    warn_once,
)
from maester.errors import UserError


def run(words: list[str]) -> int:
    about = "Tokenize and pack the conversations of dataset.data_dirs into a Parquet file."
    parser = Parser("data pack", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("out", nargs="?", metavar="OUT", help="default: sft.packed_path")
    arguments, overrides = parser.parse_with_overrides(words)
    config = load_with_plugins(arguments.config, overrides)
    warn = warn_once()
    if config.sft is None:
        raise UserError("Only conversations are packed, and the config has no [sft] table.")
    name = arguments.out or config.sft.packed_path
    if not name:
        raise UserError("Give the file to write, as OUT or as sft.packed_path.")
    out = Path(name).resolve()
    if out.exists():
        raise UserError(f"{out} exists, and a job may be reading it. Remove it, or give another.")
    refuse_inside_the_data(out, config.dataset)

    from maester.data.chat.conversations import conversation_files
    from maester.data.chat.opening import packer_of
    from maester.data.copies import repeats
    from maester.resolve.data import data_spec_of
    from maester.resolve.start import newest_start
    from maester.resolve.tokenizer import find_model

    _, tokenizer, architecture = find_model(config, newest_start(config))
    spec = data_spec_of(config, tokenizer, architecture.vocab_size, global_batch=1)
    names = config.dataset.pinned().data_dirs
    files, warnings = conversation_files(names, "dataset.data_dirs")
    header = packer_of(spec).pack(files, out, print)
    for warning in [*tokenizer.warnings, *warnings, *repeats(header.files), *header.losses()]:
        warn(warning)
    print(f"{header}.\n\nTo train on them:\n\n[sft]\npacked_path = {json.dumps(str(out))}")
    return 0
