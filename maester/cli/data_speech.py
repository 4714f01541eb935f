"""`maester data speech`"""

import time
from contextlib import closing
from pathlib import Path

from maester.cli.arguments import CONFIG_HELP, Parser, load_with_plugins, refuse_inside_the_data
from maester.cli.sources import folders_in, print_new_settings, with_all_sources
from maester.config.stages import stage_configs
from maester.errors import UserError

_SECONDS_BETWEEN_LINES = 30


def run(words: list[str]) -> int:
    about = "Write recordings as Whisper's features and a codec's codes. It goes on after a stop."
    parser = Parser("data speech", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("out", type=Path, metavar="OUT", help="gets a folder for each source")
    arguments, overrides = parser.parse_with_overrides(words)
    given = load_with_plugins(arguments.config, overrides)
    out = arguments.out.resolve()
    if given.speech is None:
        raise UserError("The config has no [speech] table, which names the encoder and the codec.")
    config = with_all_sources(given)
    refuse_inside_the_data(out, config.dataset)

    from maester.monitor.console import Console
    from maester.speech.encoding import Encoding
    from maester.speech.preparing import Preparation

    targets = folders_in(out, config)
    encoding = Encoding(config)
    stages = stage_configs(given)
    jobs = []
    for (kind, name), folder in targets:
        readers = [each for each in stages if name in getattr(each.dataset, kind)]
        own = encoding.for_stages(readers)
        jobs.append(Preparation(name, f"dataset.{kind}", folder, config, own))
    done = sum(job.done() for job in jobs)
    total = sum(job.records for job in jobs)
    with closing(Console(None, on_screen=True)) as console:
        for warning in (each for job in jobs for each in job.warnings):
            console.warn(warning)
        if changed := sum(job.changed for job in jobs):
            console.say(f"The recordings of {changed:,} of the finished records have changed")
        console.say(f"{done:,} of {total:,} records are done already. Checking the others")
        for job in jobs:
            job.check()
        said_at = time.monotonic()
        for _ in (each for job in jobs for each in job.run(console.warn)):
            done += 1
            console.show_progress(done, total)
            if done == total or time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                console.say(f"{done:,}/{total:,} records")
                said_at = time.monotonic()
        if bad := sum(job.left_out() for job in jobs):
            console.warn(f"{bad:,} of the records are left out.")
    print_new_settings(given, targets)
    return 0
