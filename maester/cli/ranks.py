"""Commands that run as the ranks of a job: under a launcher, alone, or starting them."""

import gc
import os
import pkgutil
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from maester.cli.arguments import CONFIG_HELP, Parser, positive
from maester.cli.spawn import spawn_ranks
from maester.config import Config, load_config
from maester.errors import SharedError, UserError, report
from maester.job.folder import JobFolder
from maester.launcher import Launch

_TIME_TO_SAY_IT_SECONDS = 2
"""A launcher kills the other ranks as soon as one has ended."""


def run_on_ranks(
    command: str, about: str, words: list[str], work: str, needs_config: bool = True
) -> int:
    """`work` names a function of the config and the world. It is imported late, with torch."""
    return run_parsed_on_ranks(rank_parser(command, about, needs_config), words, work)


def rank_parser(command: str, about: str, needs_config: bool = True) -> Parser:
    parser = Parser(command, about, takes_settings=True)
    parser.add_argument(
        "config", nargs=None if needs_config else "?", metavar="CONFIG", help=CONFIG_HELP
    )
    parser.add_argument("--nproc", type=positive, metavar="N", help="start N ranks on this machine")
    return parser


def run_parsed_on_ranks(
    parser: Parser,
    words: list[str],
    work: str,
    prepare: Callable[[Namespace], dict[str, Any]] | None = None,
    load: Callable[[str, dict[str, str]], Config] = load_config,
    on_the_cpu: bool = False,
) -> int:
    """`prepare` runs on each rank before torch is imported, and gives more arguments of `work`."""
    launch = Launch.from_environment()

    @cache
    def read() -> tuple[Config, int]:
        arguments, overrides = parser.parse_with_overrides(words)
        if launch.size > 1 and arguments.nproc not in (None, launch.size):
            raise UserError(
                f"--nproc is {arguments.nproc}, but {launch.size} ranks are running already."
            )
        return load(arguments.config or os.devnull, overrides), arguments.nproc or 1

    if launch.size == 1 and (ranks := read()[1]) > 1:
        return spawn_ranks([parser.prog.removeprefix("maester "), *words], ranks)
    more = prepare(parser.parse_with_overrides(words)[0]) if prepare else {}
    return _as_rank(launch, [parser.prog, *words], lambda: read()[0], work, more, on_the_cpu)


def _as_rank(
    launch: Launch,
    command_line: list[str],
    read_config: Callable[[], Config],
    work: str,
    more: dict[str, Any],
    on_the_cpu: bool,
) -> int:
    """The ranks join even if the config is bad, so that they can say so once."""
    from maester.distributed.handshake import Purpose
    from maester.distributed.world import join

    function = pkgutil.resolve_name(work)
    try:
        own = read_config()
    except UserError:
        own = None
    purpose = Purpose.of(command_line, JobFolder.of(own) if own else None)
    defaults = own or Config.model_construct()
    device = "cpu" if on_the_cpu else defaults.device
    with ExitStack() as joined:
        try:
            world = joined.enter_context(
                join(launch, defaults.init_timeout_seconds, device, purpose)
            )
        except SharedError:  # Each host has a log of its own, and says it once.
            if launch.local_rank:
                time.sleep(_TIME_TO_SAY_IT_SECONDS)
                return 2
            read_config()  # A bad config is the likelier cause.
            raise
        try:
            config = world.from_rank0(read_config)
            world.require_a_device_each()
            return function(config, world, **more)
        except SharedError as error:
            if world.rank == 0:
                report(error)
            world.barrier()  # A launcher kills the other ranks as soon as one has ended.
            return 2
        finally:
            # The loop has frozen the collector. Triton 3.9, which comes with torch 2.15 and 2.16,
            # would report all of its own objects as leaks when each rank exits.
            gc.unfreeze()
