"""`maester verify`"""

from pathlib import Path

from maester.cli.arguments import Parser, checkpoints_at
from maester.errors import printable
from maester.files import writing


def run(words: list[str]) -> int:
    parser = Parser("verify", "Check checkpoints against their checksums. Exits 1 on damage.")
    parser.add_argument(
        "source", type=Path, metavar="JOB_OR_CHECKPOINT", help="of a job, all of them"
    )
    parser.add_argument(
        "--write-dcp-index",
        action="store_true",
        help="add .metadata where it is missing, so that other programs can load them with DCP",
    )
    arguments = parser.parse_args(words)
    checkpoints = checkpoints_at(arguments.source, damaged_too=True)

    from maester.checkpoint.manifest import find_damage

    status = 0
    for checkpoint in checkpoints:
        damage = find_damage(checkpoint)
        if damage and not checkpoint.exists():
            print(printable(f"{checkpoint}: removed meanwhile"), flush=True)
            continue
        lines = [f"{checkpoint}: {'DAMAGED' if damage else 'whole'}", *damage]
        print(printable("\n  ".join(lines)), flush=True)
        if damage:
            status = 1
        elif arguments.write_dcp_index:
            from maester.checkpoint.dcp import DCP_INDEX_FILE, write_dcp_index

            with writing(checkpoint):
                if not (checkpoint / DCP_INDEX_FILE).exists():
                    write_dcp_index(checkpoint)
    return status
