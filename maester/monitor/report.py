"""Jobs' metrics as one HTML page that needs no other file.

Names from a job's config go only into the page's text, where they are escaped, and into no plot.
"""

import json
import re
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import EngFormatter

from maester.config import load_config
from maester.config.loading import flattened
from maester.job.attempts_file import Attempt, read_attempts
from maester.job.folder import JobFolder
from maester.job.history import Event, History
from maester.monitor.charts import MOST_POINTS, as_svg, new_figure, thinned
from maester.monitor.goodput import USES, seconds_by_use
from maester.monitor.ladder import Ladder, Run
from maester.monitor.ladder_charts import ladder_charts
from maester.monitor.metrics_file import (
    change_since,
    last_line,
    of_named_tasks,
    read_lines,
    scores_among,
    starting_scores,
)
from maester.monitor.slowest import Straggler, StragglerFinder
from maester.monitor.spikes import Spike, SpikeFinder

# Each metric that matches a pattern gets a chart, with this section and title.
_CHARTS = {
    "loss": ("Training", "Loss"),
    "lr": ("Training", "Learning rate"),
    r"lr_group_(\d+)": ("Training", r"Learning rate of group \1"),
    "grad_norm": ("Training", "Gradient norm"),
    "max_expert_load": ("Training", "The busiest expert's load"),
    "eval/(.*)/loss": ("Training", r"Loss on \1"),
    "reward_(chosen|rejected)": ("Preferences", r"Reward of the \1 answers"),
    "reward_(margin|accuracy)": ("Preferences", r"Reward \1"),
    "eval/(.*)/reward_(margin|accuracy)": ("Preferences", r"Reward \2 on \1"),
    "tokens_per_second": ("Training", "Tokens per second"),
    "mfu": ("Training", "MFU"),
    "slowest_rank_ratio": ("Training", "The slowest rank's time over the median's"),
    "peak_memory_gib": ("Training", "Peak memory, GiB"),
    "loss/(.*)": ("Sources", r"Loss of \1"),
    "data/(.*)/share": ("Data mix", r"Share of \1 so far"),
    "data/(.*)/epochs": ("Data mix", r"Epochs of \1"),
    "data/epochs": ("Data mix", "Epochs"),
    "coord/(.*)": ("Coordinate check", r"Mean size of \1"),
}
_BY_BLOCK = {"grad_norm": "Gradient", "weight_norm": "Weight", "update_norm": "Update"}
_MOST_SPIKES = 20
_MOST_STRAGGLERS = 5
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
)


@dataclass(frozen=True)
class _Job:
    name: str
    colour: str
    settings: dict[str, Any]
    points: dict[str, list[tuple[int, float]]]
    """Each metric that is shown has enough (step, value) points to draw it, and its last."""
    state: str
    restarts: list[int]
    boundaries: list[int]
    rollbacks: list[int]
    skips: list[int]
    """These are the logged steps at which the count of skipped steps had grown."""
    spikes: list[Spike]
    """These are only the largest spikes, in the order of their steps."""
    changes: list[Event]
    root: Path
    scores: dict[str, list[tuple[int, float]]]
    """Each task score has (tokens trained on, value) points."""
    samples: dict[str, Any]
    """This is the last line of samples.jsonl."""
    starting_scores: dict[str, Any]
    seconds_by_use: dict[str, float]
    stragglers: list[Straggler]
    attempts: list[Attempt]

    def series(self, key: str) -> list[tuple[int, float]]:
        return self.points.get(key, [])


def report_page(
    folders: list[Path], ladder: Ladder | None = None, target: Run | None = None
) -> str:
    """Returns the HTML page that compares the jobs in those folders.

    If they form a `ladder`, it has their scaling law, and its prediction for the `target`.
    """
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    jobs = list(map(_read, folders, names, _colours(len(folders))))
    keys = list(dict.fromkeys(key for job in jobs for key in job.points))
    scores = list(dict.fromkeys(key for job in jobs for key in job.scores))
    validations = [key for key in keys if re.fullmatch("eval/.*/loss", key)]
    tasks = {task for job in jobs for task in job.settings["evaluation.tasks"]}
    return _TEMPLATES.get_template("report.html.j2").render(
        summary=_summary(jobs, validations, of_named_tasks(scores, tasks)),
        scaling=ladder.summary(target) if ladder else [],
        scaling_charts=ladder_charts(ladder, target) if ladder else [],
        samples=_samples(jobs),
        sections=_sections(jobs, keys, scores),
        spikes=_spikes(jobs),
        goodput=_goodput(jobs),
        stragglers=_stragglers(jobs),
        faults=_faults(jobs),
        history=_history(jobs),
        differences=_differences(jobs),
    )


def _colours(count: int) -> list[str]:
    if count <= 10:
        return [to_hex(colormaps["tab10"](number)) for number in range(count)]
    return [to_hex(colormaps["turbo"](number / count)) for number in range(count)]


def _sections(
    jobs: list[_Job], keys: list[str], scores: list[str]
) -> dict[str, list[tuple[str, str]]]:
    """Returns the caption and the SVG of each chart, by the heading of its section."""
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in scores:
        sections["Task scores, by tokens"].append(
            (key.removeprefix("eval/"), _by_tokens(jobs, key))
        )
    for pattern, (section, title) in _CHARTS.items():
        for key in keys:
            if match := re.fullmatch(pattern, key):
                chart = _by_step(jobs, key, may_be_log=key.startswith(("coord/", "grad_norm")))
                sections[section].append((match.expand(title), chart))
    for job, (kind, title) in product(jobs, _BY_BLOCK.items()):
        if blocks := [key for key in job.points if key.startswith(f"{kind}/")]:
            where = f", in {job.name}" if len(jobs) > 1 else ""
            sections["Blocks"].append((f"{title} norm by block{where}", _by_block(job, blocks)))
    widths = {job.settings["model.dim"] for job in jobs if job.series("coord/logits")}
    if len(widths) > 1:
        sections["Coordinate check"] += [
            (f"The last {key.removeprefix('coord/')}, by width", _by_width(jobs, key))
            for key in keys
            if key.startswith("coord/")
        ]
    return dict(sections)


def _read(folder: Path, name: str, colour: str) -> _Job:
    """Gathers all that the page shows of a job, in one pass over its metrics."""
    config = load_config(folder)
    job = JobFolder.of(config)
    status = job.read_status() or {}
    history = History(job)
    finder = SpikeFinder(history.boundaries)
    stragglers = StragglerFinder()
    skips = {0: 0}  # Each count of skipped steps maps to the step at which it first shows.
    scores = defaultdict(list)

    def watched() -> Iterator[dict[str, Any]]:
        for line in read_lines(job.metrics):
            finder.add(line)
            stragglers.add(line)
            skips.setdefault(line.get("skipped_steps", 0), line["step"])
            if "eval_seconds" in line and "tokens" in line:
                for key in scores_among(line):
                    if line[key] is not None:
                        scores[key].append((line["tokens"], line[key]))
            yield line

    points = _points(watched())
    largest = sorted(finder.spikes, key=lambda each: -each.excess)[:_MOST_SPIKES]
    return _Job(
        name=name,
        colour=colour,
        settings=flattened(config.model_dump(mode="json", exclude={"job_name", "dump_dir"})),
        points=points,
        state=status.get("state", "not started"),
        restarts=status.get("starts", [])[1:],
        boundaries=history.boundaries,
        rollbacks=[step - 1 for step in history.skips],
        skips=list(skips.values())[1:],
        spikes=sorted(largest, key=lambda each: each.first),
        changes=[each for each in history.events if each["event"] != "start"],
        root=folder,
        scores={key: thinned(each) for key, each in scores.items()},
        samples=last_line(job.samples),
        starting_scores=starting_scores(job.metrics),
        seconds_by_use=seconds_by_use(job),
        stragglers=stragglers.worst(_MOST_STRAGGLERS),
        attempts=read_attempts(job),
    )


def _points(lines: Iterable[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Returns the thinned (step, value) points of each metric that is shown.

    The file can take gigabytes, so only those metrics are held, and as packed numbers.
    """
    patterns = ["step", "tokens", *_CHARTS, *(f"{kind}/.*" for kind in _BY_BLOCK)]
    is_shown = cache(re.compile("|".join(patterns)).fullmatch)
    is_count = cache(re.compile("data/.*/tokens").fullmatch)
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for line in lines:
        tokens = {key: n for key, n in line.items() if is_count(key)}
        total = sum(tokens.values()) or 1
        line |= {f"{key.removesuffix('/tokens')}/share": n / total for key, n in tokens.items()}
        for key, value in line.items():
            if is_shown(key) and value is not None:
                steps[key].append(line["step"])
                values[key].append(value)
    return {key: thinned(list(zip(steps[key], values[key], strict=True))) for key in steps}


def _by_step(jobs: list[_Job], key: str, may_be_log: bool) -> str:
    figure, axes = new_figure()
    for job in (each for each in jobs if each.series(key)):
        points = job.series(key)
        axes.plot(
            *zip(*points, strict=True),
            color=job.colour,
            lw=1.2,
            marker="." if len(points) < 15 else "",
        )
        _mark(axes, job, job.colour, with_spikes=key.startswith("loss"))
    values = [value for job in jobs for _, value in job.series(key)]
    if may_be_log and values and 0 < min(values) < max(values) / 10:
        axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return as_svg(figure)


def _by_tokens(jobs: list[_Job], key: str) -> str:
    figure, axes = new_figure()
    for job in (each for each in jobs if key in each.scores):
        axes.plot(*zip(*job.scores[key], strict=True), color=job.colour, lw=1.2, marker=".")
    axes.xaxis.get_major_locator().set_params(nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return as_svg(figure)


def _by_block(job: _Job, keys: list[str]) -> str:
    figure, axes = new_figure()
    for number, key in enumerate(keys):
        colour = colormaps["viridis"](0.9 * number / max(1, len(keys) - 1))
        axes.plot(*zip(*job.series(key), strict=True), color=colour, lw=0.7)
    _mark(axes, job, "grey", with_spikes=True)
    if all(value > 0 for key in keys for _, value in job.series(key)):
        axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    return as_svg(figure)


def _mark(axes: Any, job: _Job, colour: str, with_spikes: bool) -> None:
    """Marks the job's restarts, stages, rollbacks, skipped steps and spikes on a chart."""
    last = job.series("step")[-1][0]
    for steps, style in ((job.restarts, ":"), (job.boundaries, "-"), (job.rollbacks, "--")):
        # A restart beyond the last step has been rolled back.
        for step in {each for each in steps if each <= last}:
            axes.axvline(step, color=colour, lw=0.8, ls=style)
    peaks = [each.peak for each in job.spikes] if with_spikes else []
    for steps, height, marker in ((job.skips, 0.03, "x"), (peaks, 0.97, "v")):
        shown = steps[:: len(steps) // MOST_POINTS + 1]
        axes.plot(
            shown, [height] * len(shown), marker, color=colour, transform=axes.get_xaxis_transform()
        )


def _by_width(jobs: list[_Job], key: str) -> str:
    figure, axes = new_figure()
    for job in (each for each in jobs if each.series(key)):
        axes.plot(job.settings["model.dim"], job.series(key)[-1][1], "o", color=job.colour)
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    return as_svg(figure)


def _summary(jobs: list[_Job], validations: list[str], scores: list[str]) -> list[list[Any]]:
    def last(job: _Job, key: str, form: str) -> str:
        points = job.scores.get(key) or job.series(key)
        if not points:
            return ""
        _, value = points[-1]
        before = job.starting_scores.get(key) if key in validations else None
        return format(value, form) + change_since(before, value)

    columns = {
        "step": ",.0f",
        "tokens": ",.0f",
        "loss": ".4f",
        **dict.fromkeys([*validations, *scores], ".4f"),
        "tokens_per_second": ",.0f",
    }
    rows = [
        [job, job.state, *(last(job, *each) for each in columns.items()), len(job.restarts)]
        for job in jobs
    ]
    return [["job", "state", *columns, "restarts"], *rows]


def _samples(jobs: list[_Job]) -> list[list[Any]]:
    rows = [
        [job, f"{job.samples['step']:,}", each["prompt"], each["text"]]
        for job in jobs
        for each in job.samples.get("samples", [])
    ]
    return [["job", "step", "prompt", "sample"], *rows] if rows else []


def _spikes(jobs: list[_Job]) -> list[list[Any]]:
    def row(job: _Job, spike: Spike) -> list[Any]:
        steps = ["--first-step", str(spike.after + 1), "--last-step", str(spike.last)]
        source = ["--source", spike.source] if spike.source else []
        command = shlex.join(["maester", "data", "dump", str(job.root), *steps, *source, "--text"])
        return [job, f"{spike.peak:,}", spike.source or "", spike.block or "", command]

    rows = [row(job, spike) for job in jobs for spike in job.spikes]
    return [["job", "step", "source", "block", "its samples"], *rows] if rows else []


def _goodput(jobs: list[_Job]) -> list[list[Any]]:
    def row(job: _Job, total: float) -> list[Any]:
        shares = [f"{job.seconds_by_use[use] / total:.1%}" for use in USES]
        return [job, timedelta(seconds=round(min(total, 1e13))), *shares]

    totals = [(job, sum(job.seconds_by_use.values())) for job in jobs]
    rows = [row(job, total) for job, total in totals if total > 0]
    return [["job", "wall time", *USES], *rows] if rows else []


def _stragglers(jobs: list[_Job]) -> list[list[Any]]:
    def row(job: _Job, each: Straggler) -> list[Any]:
        steps = f"{each.first_step:,} to {each.last_step:,}"
        return [job, each.rank, each.node, f"{each.mean_ratio:.2f}", f"{each.lines:,}", steps]

    rows = [row(job, each) for job in jobs for each in job.stragglers]
    header = ["job", "rank", "node", "time over the median's", "logged lines", "steps"]
    return [header, *rows] if rows else []


def _faults(jobs: list[_Job]) -> list[list[Any]]:
    rows = [
        [job, number, node, why.kind, why.detail, "yes" if node in attempt.excluded else "no"]
        for job in jobs
        for number, attempt in enumerate(job.attempts, start=1)
        for node in attempt.blamed
        for why in [attempt.evidence_against(node)]
    ]
    return [["job", "attempt", "node", "fault", "evidence", "excluded"], *rows] if rows else []


def _history(jobs: list[_Job]) -> list[list[Any]]:
    def what(event: Event) -> str:
        if event["event"] == "change":
            old, new = (json.dumps(event[x], ensure_ascii=False) for x in ("old", "new"))
            return f"{event['setting']} from {old} to {new}, by {event['by']}"
        if event["event"] == "stage":
            return f"Stage {event['stage']} begins"
        return f"Rollback, leaving out the data of {event['skip_steps']:,} step(s)"

    rows: list[list[Any]] = [
        [job, f"{each['step']:,}", what(each)] for job in jobs for each in job.changes
    ]
    return [["job", "step", "event"], *rows] if rows else []


def _differences(jobs: list[_Job]) -> list[list[Any]]:
    """Returns a table of the settings in which the jobs differ."""
    shown = [
        {key: json.dumps(x, ensure_ascii=False) for key, x in job.settings.items()} for job in jobs
    ]
    keys = dict.fromkeys(key for each in shown for key in each)
    differing = [key for key in keys if len({each.get(key) for each in shown}) > 1]
    rows = [[key, *(each.get(key, "") for each in shown)] for key in differing]
    table: list[list[Any]] = [["setting", *jobs], *rows]
    if len(jobs) > len(differing):  # A sweep has many jobs, which then get the rows.
        table = [list(row) for row in zip(*table, strict=True)]
        table[0][0] = "job"
    return table if differing else []
