"""`maester report`"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from maester.cli.arguments import Parser, load_with_plugins
from maester.cli.trust import plugins_for_family
from maester.cluster.sweep import Sweep
from maester.config import Config, load_config
from maester.config.loading import is_job_folder
from maester.errors import UserError, printable
from maester.files import write_text, writing
from maester.job.folder import JobFolder
from maester.plugin_loader import load_plugins

if TYPE_CHECKING:
    from maester.monitor.ladder import Ladder, Run


def run(words: list[str]) -> int:
    parser = Parser("report", "Plot jobs' metrics on one HTML page that needs no network.")
    parser.add_argument(
        "jobs", type=Path, nargs="+", metavar="JOB", help="a job's or a sweep's folder"
    )
    parser.add_argument(
        "--out", type=Path, default="report.html", metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--predict",
        metavar="CONFIG",
        help="a larger run's config or folder, whose loss the jobs are to predict as a ladder",
    )
    arguments = parser.parse_args(words)
    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out should be an .html file, but is {arguments.out}.")
    folders = []
    for path in arguments.jobs:
        sweep = Sweep.at(path)
        if sweep.points:
            folders += [sweep.folder(number) for number in range(len(sweep.points))]
        elif is_job_folder(path):
            folders.append(path)
        else:
            raise UserError(f"{path} is neither a job's folder, like jobs/demo, nor a sweep's.")

    from maester.monitor.report import report_page

    folders = list(dict.fromkeys(folders))
    is_a_sweep = len(arguments.jobs) == 1 and not is_job_folder(arguments.jobs[0])
    ladder, target = _scaling(folders, arguments.predict, is_a_sweep)
    page = report_page(folders, ladder, target)
    with writing(arguments.out):
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        write_text(arguments.out, printable(page))
    for line in ladder.summary(target) if ladder else []:
        print(printable(line))
    print(printable(f"Wrote {arguments.out}"))
    return 0


def _scaling(
    folders: list[Path], to_predict: str | None, is_a_sweep: bool
) -> tuple["Ladder | None", "Run | None"]:
    """Returns the ladder that the jobs form, if they do, and the run that it is to predict."""
    from maester.cluster.ladder import ladder_of, may_be_a_ladder, run_to_predict

    if not (to_predict or is_a_sweep):
        return None, None
    configs = [load_config(folder) for folder in folders]
    if to_predict is None:
        with suppress(UserError):  # Most sweeps are no ladder, and their report needs none.
            if may_be_a_ladder(configs):
                return ladder_of(list(map(_with_its_family, configs))), None
        return None, None
    if is_job_folder(Path(to_predict)):
        config = _with_its_family(load_config(to_predict))
    else:
        config = load_with_plugins(to_predict, {})
    # The run must not help to predict itself.
    others = [each for each in configs if JobFolder.of(each).root != JobFolder.of(config).root]
    target = run_to_predict(config)
    return ladder_of(list(map(_with_its_family, others))), target


def _with_its_family(config: Config) -> Config:
    """Loads the plug-ins that a stored job's model needs, if they are the user's own."""
    load_plugins(plugins_for_family(config.model_name, JobFolder.of(config).root))
    return config
