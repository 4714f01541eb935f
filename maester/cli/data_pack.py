"""`maester data pack`"""

import json
from pathlib import Path

from maester.cli.arguments import CONFIG_HELP, Parser, refuse_inside_the_data, warn_once
from maester.config import load_config
from maester.errors import UserError


def run(words: list[str]) -> int:
    about = "Tokenize and pack the conversations of dataset.data_dirs into a Parquet file."
    parser = Parser("data pack", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("out", nargs="?", metavar="OUT", help="default: sft.packed_path")
    arguments, overrides = parser.parse_with_overrides(words)
    config, warn = load_config(arguments.config, overrides), warn_once()
    if config.sft is None:
        raise UserError("Only conversations are packed, and the config has no [sft] table.")
    if not (name := arguments.out or config.sft.packed_path):
        raise UserError("Give the file to write, as OUT or as sft.packed_path.")
    if (out := Path(name).resolve()).exists():
        raise UserError(f"{out} exists, and a job may be reading it. Remove it, or give another.")
    refuse_inside_the_data(out, config.dataset)

    from maester.prepare.chats import conversation_files, make_packer
    from maester.prepare.start import find_model, newest_start

    _, tokenizer, architecture = find_model(config, newest_start(config))
    files, warnings = conversation_files(config.dataset.data_dirs, "dataset.data_dirs")
    header = make_packer(config, tokenizer, architecture.vocab_size).pack(files, out, print)
    for warning in [*warnings, *header.losses()]:
        warn(warning)
    print(f"{header}.\n\nTo train on them:\n\n[sft]\npacked_path = {json.dumps(str(out))}")
    return 0
