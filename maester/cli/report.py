"""`maester report`"""

from pathlib import Path

from maester.cli.arguments import Parser
from maester.cluster.sweep import Sweep
from maester.config.loading import is_job_folder
from maester.errors import UserError, printable
from maester.files import write_text, writing


def run(words: list[str]) -> int:
    parser = Parser("report", "Plot jobs' metrics on one HTML page that needs no network.")
    parser.add_argument(
        "jobs", type=Path, nargs="+", metavar="JOB", help="a job's or a sweep's folder"
    )
    parser.add_argument(
        "--out", type=Path, default="report.html", metavar="FILE", help="default: report.html"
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

    page = report_page(list(dict.fromkeys(folders)))
    with writing(arguments.out):
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        write_text(arguments.out, printable(page))
    print(printable(f"Wrote {arguments.out}"))
    return 0
