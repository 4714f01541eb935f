"""`maester status`"""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from maester.cli.arguments import CONFIG_HELP, Parser, path_or_bucket
from maester.cluster.status import Status, status_in_bucket, status_of
from maester.cluster.sweep import SWEEP_FILE, Sweep, sweep_root
from maester.config import Config, load_config
from maester.config.loading import is_job_folder
from maester.errors import UserError, printable
from maester.slurm import queued_if_known
from maester.urls import is_url

_WITHOUT_QUEUE = "This is only what its folder says."


def run(words: list[str]) -> int:
    about = "Say how a job stands, or list a sweep's results."
    parser = Parser("status", about, takes_settings=True)
    parser.add_argument(
        "job",
        type=path_or_bucket,
        metavar="JOB",
        help=f"{CONFIG_HELP}, also in a bucket; or a sweep's file or folder",
    )
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    arguments, overrides = parser.parse_with_overrides(words)
    if is_url(root := arguments.job):
        status = status_in_bucket(root)
    else:
        root, configs = jobs_at(arguments.job, overrides)
        if (root / SWEEP_FILE).exists():
            print_results(Sweep.at(root), arguments.json)
            return 0
        status = status_of(configs[0], queued_if_known(root, _WITHOUT_QUEUE))
    if arguments.json:
        print(json.dumps(asdict(status)))
    else:
        lines = [f"{label:<12}{text}" for label, text in _fields(status).items() if text]
        print(printable("\n".join([str(root), *lines])))
    return 0


def jobs_at(name: str, overrides: dict[str, str]) -> tuple[Path, list[Config]]:
    """Returns the folder of a job or a sweep, and the configs that are stored in it."""
    root = sweep_root(name, overrides)
    if (root / SWEEP_FILE).exists():
        return root, Sweep.at(root).configs()
    if not is_job_folder(root):
        raise UserError(f"{root} has not been submitted or started.")
    return root, [load_config(root)]


def print_results(sweep: Sweep, as_json: bool = False) -> None:
    """Prints a table with a row for each point of the sweep, and then the failed points' errors."""
    statuses = sweep.statuses(queued_if_known(sweep.root, _WITHOUT_QUEUE))
    results = list(zip(sweep.points, statuses, strict=True))
    if as_json:
        print(json.dumps([{"point": point, **asdict(status)} for point, status in results]))
        return
    _print_table([_row(sweep.folder(n).name, *result) for n, result in enumerate(results)])
    for number, status in enumerate(statuses):
        if status.state == "failed":
            print(printable(f"{sweep.folder(number).name}: {status.last_error}"))


def _row(job_name: str, point: dict[str, Any], status: Status) -> dict[str, str]:
    row = {
        "job": job_name,
        **{name: str(value) for name, value in point.items()},
        "state": status.state,
        "step": f"{status.step}/{status.steps}",
        "loss": _number(status.loss),
        **{f"eval/{name}": _number(loss) for name, loss in status.validation.items()},
        **{f"eval/{name}": _number(score) for name, score in status.scores.items()},
    }
    if status.scored_tokens:
        row["at tokens"] = f"{status.scored_tokens:,}"
    return row


def _print_table(rows: list[dict[str, str]]) -> None:
    header = {name: name for row in rows for name in row}
    table = [header, *rows]
    widths = {name: max(len(row.get(name, "")) for row in table) for name in header}
    for row in table:
        cells = [row.get(name, "").ljust(width) for name, width in widths.items()]
        print(printable("  ".join(cells).rstrip()))


def _fields(status: Status) -> dict[str, str | None]:
    saved = "" if status.saved_step is None else f", saved at {status.saved_step:,}"
    if status.saved_seconds_ago is not None:
        saved += f" ({_duration(status.saved_seconds_ago)} ago)"
    scores = ", ".join(f"{name} {_number(score)}" for name, score in status.scores.items())
    if status.scored_tokens:
        scores += f", at {status.scored_tokens:,} tokens"
    speed = status.tokens_per_second
    eta = status.eta_seconds
    age = status.logged_seconds_ago
    logged = None if age is None else f"{_duration(age)} ago"
    as_of = f", at the speed of {logged}" if logged else ""
    slowest = None
    if status.slowest_rank_ratio is not None:
        slowest = (
            f"rank {status.slowest_rank} on {status.slowest_node}, at "
            f"{status.slowest_rank_ratio:.2f} times the median rank's time"
        )
    return {
        "state": status.state + (f" ({status.detail})" if status.detail else ""),
        "SLURM job": status.slurm_job,
        "step": f"{status.step:,} of {status.steps:,}{saved}",
        "stage": None if status.stage is None else f"{status.stage}, to step {status.stage_ends:,}",
        "logged": logged and f"{logged}, at step {status.logged_step:,}",
        "loss": _number(status.loss),
        "validation": ", ".join(f"{name} {_number(x)}" for name, x in status.validation.items()),
        "scores": scores,
        "speed": f"{speed:,.0f} tokens/s" if speed else None,
        "slowest": slowest,
        "ETA": None if eta is None else f"{_duration(eta)} of running{as_of}",
        "restarts": str(status.restarts),
        "last error": status.last_error,
        "at fault": status.last_blamed,
        "excluded": ", ".join(f"{node} ({why})" for node, why in status.excluded_nodes.items()),
    }


def _duration(seconds: int) -> str:
    return str(timedelta(seconds=min(seconds, 10**13)))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
