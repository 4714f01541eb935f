"""Commands that run a trained model: a job's, one checkpoint's, or a Hugging Face folder's."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from maester.cli.arguments import Parser, path_or_bucket, positive
from maester.cli.ranks import RankMain, run_on_ranks
from maester.cli.trust import without_unnamed_code
from maester.config import Config, load_config
from maester.config.loading import CONFIG_FILE, is_job_folder, recipes
from maester.divisors import listed
from maester.errors import UserError
from maester.job.folder import fetched_weights, is_checkpoint, job_folder_of, step_folders
from maester.urls import is_url


def weights_parser(command: str, about: str) -> Parser:
    parser = Parser(command, about, takes_settings=True)
    parser.add_argument(
        "config",
        nargs="?",
        type=path_or_bucket,
        metavar="JOB_OR_CHECKPOINT",
        help="a job's folder or config for its newest checkpoint, one checkpoint, or a Hugging "
        "Face folder; for a model on the hub, give --forced-load-path NAME instead",
    )
    parser.add_argument("--nproc", type=positive, metavar="N", help="start N ranks on this machine")
    return parser


def run_on_weights(
    parser: Parser,
    words: list[str],
    import_main: Callable[[dict[str, Any]], RankMain],
    settings: dict[str, Any] | None = None,
) -> int:
    """Finds the config that goes with the named weights, and runs the command on its ranks.

    Args:
        import_main: Takes all overrides of settings, and returns the function that each rank runs.
        settings: These are the overrides that the command's own arguments stand for.
    """
    arguments, typed = parser.parse_with_overrides(words)
    source = arguments.config
    overrides: dict[str, Any] = typed | (settings or {})
    if not (source or typed.get("forced_load_path")):
        parser.error("the following arguments are required: JOB_OR_CHECKPOINT")
    if source and is_url(source):
        source = _job_in_bucket(source, overrides)
    path = Path(source or os.devnull)
    if not path.exists() and source not in recipes():
        if steps := listed(sorted(step_folders(path.parent))):
            raise UserError(f"{path} does not exist. The steps there are {steps}.")
        raise UserError(f"{path} does not exist. A hub name goes in --forced-load-path.")
    is_hf_folder = (path / CONFIG_FILE).is_file() and not is_job_folder(path)
    if is_checkpoint(path) or is_hf_folder:
        if "forced_load_path" in typed:
            raise UserError(f"{path} and --forced-load-path both name weights. Give only one.")
        # A checkpoint takes the settings of the job that it is in.
        source = job_folder_of(path) if is_checkpoint(path) else None
        overrides["forced_load_path"] = path

    def load(*_: object) -> Config:
        config = load_config(source or os.devnull, overrides)
        if source and is_job_folder(Path(source)):
            return without_unnamed_code(
                config, Path(source), typed, scores=parser.command == "eval"
            )
        return config

    return run_on_ranks(parser, words, partial(import_main, overrides), load)


def _job_in_bucket(url: str, overrides: dict[str, Any]) -> str | None:
    """Names the weights in `overrides`, for rank 0 to fetch, and returns a copy of their job."""
    from maester.checkpoint.fetching import fetch_records

    if "forced_load_path" in overrides:
        raise UserError(f"{url} and --forced-load-path both name weights. Give only one.")
    overrides["forced_load_path"] = url
    place = {"dump_dir": overrides["dump_dir"]} if "dump_dir" in overrides else {}
    if not (job := fetch_records(url, fetched_weights(load_config(os.devnull, place)))):
        return None
    overrides.pop("dump_dir", None)  # It has chosen the copy's place, and must not hide that.
    return str(job)
