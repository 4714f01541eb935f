"""`maester export`"""

from pathlib import Path

from maester.cli.arguments import Parser, checkpoints_at
from maester.config.fields import PRECISIONS, precision_name


def run(words: list[str]) -> int:
    parser = Parser("export", "Write a checkpoint as a Hugging Face folder. Needs no GPU.")
    parser.add_argument(
        "source", type=Path, metavar="JOB_OR_CHECKPOINT", help="of a job, its newest checkpoint"
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        type=precision_name,
        choices=PRECISIONS,
        default="bfloat16",
        help="default: bfloat16",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write LoRA's adapter for PEFT, and do not merge it"
    )
    arguments = parser.parse_args(words)
    checkpoint = checkpoints_at(arguments.source)[-1]

    from maester.checkpoint.hf_export import export_adapter, export_checkpoint
    from maester.checkpoint.store import require_whole

    require_whole(checkpoint)
    export = export_adapter if arguments.adapter else export_checkpoint
    export(checkpoint, arguments.out, arguments.dtype)
    print(f"Exported {checkpoint} to {arguments.out}")
    return 0
