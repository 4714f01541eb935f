"""Running a command as the ranks of a job: under a launcher, alone, or by starting the ranks."""

import gc
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING

from maester.cli.arguments import CONFIG_HELP, Parser, positive
from maester.cli.spawn import spawn_ranks
from maester.config import Config, load_config
from maester.errors import SharedError, UserError, report
from maester.job.folder import JobFolder
from maester.launcher import SUBMITTED, Launch

if TYPE_CHECKING:
    from maester.distributed.world import World

RankMain = Callable[[Config, "World"], int]
"""Each rank calls such a function once all have joined. It returns the exit status."""

_TIME_TO_REPORT_SECONDS = 2
"""A launcher kills all ranks once one has ended, so the others wait for the one that reports."""


def rank_parser(command: str, about: str, needs_config: bool = True) -> Parser:
    """Returns a parser of a config, `--nproc` and overrides of settings."""
    parser = Parser(command, about, takes_settings=True)
    parser.add_argument(
        "config", nargs=None if needs_config else "?", metavar="CONFIG", help=CONFIG_HELP
    )
    parser.add_argument("--nproc", type=positive, metavar="N", help="start N ranks on this machine")
    return parser


def run_on_ranks(
    parser: Parser,
    words: list[str],
    import_main: Callable[[], RankMain],
    load: Callable[[str, dict[str, str]], Config] = load_config,
    on_the_cpu: bool = False,
) -> int:
    """Runs a command as one rank, or starts the ranks that `--nproc` asks for.

    Args:
        import_main: Returns the function that each rank runs. It is called before anything else
            has imported torch, and only in a process that is a rank. A process that was started
            alone has checked its config by then.
        load: Makes the config from its source and the overrides.
        on_the_cpu: The ranks take no accelerator, whatever the config says.
    """
    launch = Launch.from_environment()

    @cache
    def read_config() -> Config:
        arguments, overrides = parser.parse_with_overrides(words)
        if launch.size > 1 and arguments.nproc not in (None, launch.size):
            raise UserError(
                f"--nproc is {arguments.nproc}, but {launch.size} ranks are running already."
            )
        return load(arguments.config or os.devnull, overrides)

    if launch.size == 1:
        read_config()  # A mistake shows at once, before any rank is started.
        arguments, _ = parser.parse_with_overrides(words)
        if arguments.nproc and arguments.nproc > 1:
            return spawn_ranks([parser.command, *words], arguments.nproc)
    return _run_as_rank(import_main(), launch, [parser.prog, *words], read_config, on_the_cpu)


def _run_as_rank(
    main: RankMain,
    launch: Launch,
    command_line: list[str],
    read_config: Callable[[], Config],
    on_the_cpu: bool,
) -> int:
    """Joins the other ranks, and runs `main` with rank 0's config.

    The ranks join even if the config is bad, so that only one of them reports it.
    """
    from maester.distributed.handshake import Purpose
    from maester.distributed.world import join
    from maester.training.guards.crashes import recording_crashes

    try:
        own_config = read_config()
    except UserError:
        own_config = None
    job = JobFolder.of(own_config) if own_config else None
    purpose = Purpose.of(command_line, job)
    settings = own_config or Config.model_construct()
    device = "cpu" if on_the_cpu else settings.device
    with ExitStack() as joined:
        recording = partial(recording_crashes, job if SUBMITTED in os.environ else None, launch)
        try:
            with recording():
                world = joined.enter_context(
                    join(launch, settings.init_timeout_seconds, device, purpose)
                )
        except SharedError:  # Each host has a log of its own, so its first rank reports this.
            if launch.local_rank:
                time.sleep(_TIME_TO_REPORT_SECONDS)
                return 2
            read_config()  # A bad config is the likelier cause.
            raise
        try:
            with recording():
                config = world.from_rank0(read_config)
                world.require_a_device_each()
                return main(config, world)
        except SharedError as error:
            if world.rank == 0:
                report(error)
            world.barrier()  # A launcher kills the other ranks as soon as one has ended.
            return 2
        finally:
            # The loop has frozen the collector. Triton 3.9, which comes with torch 2.15 and 2.16,
            # would report all of its own objects as leaks when each rank exits.
            gc.unfreeze()
