"""`maester export`"""

from pathlib import Path

from maester.cli.arguments import Parser
from maester.config.fields import PRECISIONS, precision_name
from maester.errors import UserError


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
    arguments = parser.parse_args(words)

    from maester.checkpoint.hf_export import export_checkpoint
    from maester.checkpoint.store import find_checkpoint

    checkpoint = find_checkpoint(arguments.source)
    if checkpoint is None:
        raise UserError(
            f"{arguments.source} is neither a job folder, like jobs/demo, nor a checkpoint, like "
            "jobs/demo/checkpoints/step-100."
        )
    export_checkpoint(checkpoint, arguments.out, arguments.dtype)
    print(f"Exported {checkpoint} to {arguments.out}")
    return 0
