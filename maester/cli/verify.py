"""`maester verify`"""

from collections.abc import Sequence
from pathlib import Path

from maester.cli.arguments import Parser, checkpoints_at, checkpoints_in_bucket, path_or_bucket
from maester.errors import UserError, printable
from maester.files import writing
from maester.storage.paths import AnyPath
from maester.urls import is_url


def run(words: list[str]) -> int:
    parser = Parser("verify", "Check checkpoints against their checksums. Exits 1 on damage.")
    parser.add_argument(
        "source", type=path_or_bucket, metavar="JOB_OR_CHECKPOINT", help="of a job, all of them"
    )
    parser.add_argument(
        "--write-dcp-index",
        action="store_true",
        help="add .metadata where it is missing, so that other programs can load them with DCP",
    )
    arguments = parser.parse_args(words)
    checkpoints: Sequence[AnyPath]
    if not is_url(arguments.source):
        checkpoints = checkpoints_at(Path(arguments.source), damaged_too=True)
    elif arguments.write_dcp_index:
        raise UserError("--write-dcp-index needs a checkpoint on a disk. Download it first.")
    else:
        checkpoints = checkpoints_in_bucket(arguments.source)

    from maester.checkpoint.manifest import find_damage

    status = 0
    for checkpoint in checkpoints:
        damage = find_damage(checkpoint)
        if damage and isinstance(checkpoint, Path) and not checkpoint.exists():
            print(printable(f"{checkpoint}: removed meanwhile"), flush=True)
            continue
        lines = [f"{checkpoint}: {'DAMAGED' if damage else 'whole'}", *damage]
        print(printable("\n  ".join(lines)), flush=True)
        if damage:
            status = 1
        elif arguments.write_dcp_index and isinstance(checkpoint, Path):
            from maester.checkpoint.dcp import DCP_INDEX_FILE, write_dcp_index

            with writing(checkpoint):
                if not (checkpoint / DCP_INDEX_FILE).exists():
                    write_dcp_index(checkpoint)
    return status
