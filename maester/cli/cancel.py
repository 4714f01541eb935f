"""`maester cancel`"""

from maester.cli.arguments import CONFIG_HELP, Parser
from maester.cli.status import jobs_at
from maester.cluster.status import cancel
from maester.errors import printable


def run(words: list[str]) -> int:
    about = "Let a job or a sweep save, and take it out of the queue."
    parser = Parser("cancel", about, takes_settings=True)
    parser.add_argument("job", metavar="JOB", help=f"{CONFIG_HELP}; or a sweep's file or folder")
    parser.add_argument("--now", action="store_true", help="do not wait for the save")
    arguments, overrides = parser.parse_with_overrides(words)
    root, configs = jobs_at(arguments.job, overrides)
    cancel(root, configs, arguments.now, say=lambda line: print(printable(line), flush=True))
    return 0
