"""`maester export`"""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from maester.cli.arguments import (
    Parser,
    checkpoints_at,
    checkpoints_in_bucket,
    path_or_bucket,
    positive,
)
from maester.cli.trust import plugins_for_family
from maester.config.fields import PRECISIONS, precision_name
from maester.config.loading import is_job_folder
from maester.errors import UserError, printable, warn
from maester.files import is_vacant, nearest_existing, writing
from maester.job.folder import job_folder_of
from maester.plugin_loader import load_plugins
from maester.urls import is_url


def run(words: list[str]) -> int:
    parser = Parser("export", "Write a checkpoint as a Hugging Face folder. Needs no GPU.")
    parser.add_argument(
        "source",
        type=path_or_bucket,
        metavar="JOB_OR_CHECKPOINT",
        help="of a job, its newest checkpoint",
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
    parser.add_argument(
        "--average-last",
        type=positive,
        default=1,
        metavar="K",
        help="write the mean of the newest K checkpoints, up to the one that is named",
    )
    parser.add_argument(
        "--plugins",
        nargs="+",
        metavar="NAME",
        help="that add the model's family; default: those of your own job",
    )
    arguments = parser.parse_args(words)
    if arguments.adapter and arguments.average_last > 1:
        raise UserError("The mean of several adapters is no adapter. Leave out --adapter.")
    if is_url(url := arguments.source):
        from maester.checkpoint.fetching import fetch_weights

        shown = str(checkpoints_in_bucket(url)[-1])
        if not is_vacant(arguments.out):  # That need not wait for the download.
            raise UserError(f"{arguments.out} exists, and is not an empty folder. Give another.")
        beside = nearest_existing(arguments.out.absolute().parent)
        with writing(beside):
            scratch = TemporaryDirectory(dir=beside, prefix=".fetched-")
        with scratch as cache:
            copy = fetch_weights(shown, Path(cache), arguments.average_last)
            earlier = _export(copy, copy, arguments)
    else:
        checkpoint = checkpoints_at(source := Path(arguments.source))[-1]
        shown, earlier = str(checkpoint), _export(checkpoint, source, arguments)
    others = f", averaged with {', '.join(x.name for x in earlier)}," if earlier else ""
    print(printable(f"Exported {shown}{others} to {arguments.out}"))
    return 0


def _export(checkpoint: Path, source: Path, arguments: Namespace) -> list[Path]:
    """Exports a checkpoint of `source`, and returns the earlier ones that were averaged with it."""
    from maester.checkpoint.averaging import last_checkpoints
    from maester.checkpoint.state import read_state
    from maester.checkpoint.store import holding, require_valid
    from maester.hf.export import export_checkpoint
    from maester.hf.peft import export_adapter

    with holding(checkpoint), ExitStack() as held:
        require_valid(checkpoint)
        if arguments.plugins:
            load_plugins(name for each in arguments.plugins for name in each.split(","))
        else:
            job = source if is_job_folder(source) else job_folder_of(checkpoint)
            load_plugins(plugins_for_family(read_state(checkpoint).architecture.model_name, job))
        count = arguments.average_last
        earlier = last_checkpoints(checkpoint, count)[:-1] if count > 1 else []
        for each in earlier:
            held.enter_context(holding(each))
        for each in earlier:
            require_valid(each)
        if arguments.adapter:
            export_adapter(checkpoint, arguments.out, arguments.dtype)
        else:
            export_checkpoint(checkpoint, arguments.out, arguments.dtype, earlier=earlier)
        if arguments.adapter and read_state(checkpoint).base_model is None:
            warn(
                "The adapter names no base model, as the job's is not one that transformers has. "
                "The same config with another job_name and train_num_steps = 0 exports it."
            )
    return earlier
