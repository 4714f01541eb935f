"""`maester train`, which is also what `train.py` runs on every rank."""

from collections.abc import Callable

from maester.cli.arguments import CONFIG_HELP, Parser, positive
from maester.cli.spawn import spawn_ranks
from maester.config import Config, load_config
from maester.errors import SharedError, UserError, report
from maester.launcher import Launch


def run(words: list[str]) -> int:
    launch = Launch.from_environment()
    if launch.size > 1:
        return _train(launch, lambda: _read(words, launch)[0])
    config, ranks = _read(words, launch)
    if ranks > 1:
        return spawn_ranks(["train", *words], ranks)
    return _train(launch, lambda: config)


def _read(words: list[str], launch: Launch) -> tuple[Config, int]:
    parser = Parser("train", "Train a job, or resume it from its newest checkpoint.", True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("--nproc", type=positive, metavar="N", help="start N ranks on this machine")
    arguments, overrides = parser.parse_with_overrides(words)
    if launch.size > 1 and arguments.nproc not in (None, launch.size):
        raise UserError(
            f"--nproc is {arguments.nproc}, but {launch.size} ranks are running already."
        )
    return load_config(arguments.config, overrides), arguments.nproc or 1


def _train(launch: Launch, read_config: Callable[[], Config]) -> int:
    """The ranks join even if the config is bad, so that they can say so once."""
    from maester.parallel.world import join
    from maester.run import run_job

    try:
        timeout = read_config().init_timeout_seconds
    except UserError:
        timeout = Config.model_fields["init_timeout_seconds"].default
    with join(launch, timeout) as world:
        try:
            return run_job(world.from_rank0(read_config), world)
        except SharedError as error:
            if world.rank == 0:
                report(error)
            world.barrier()  # A launcher kills the other ranks as soon as one has ended.
            return 2
