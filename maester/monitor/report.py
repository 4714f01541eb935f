"""Jobs' metrics as one HTML page that needs nothing else. Names go into no plot: only into text."""

import io
import json
import math
import re
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from maester.config import load_config
from maester.config.loading import flattened
from maester.job.folder import JobFolder
from maester.job.history import Event, History
from maester.monitor.metrics_file import (
    change_since,
    last_line,
    of_named_tasks,
    read_lines,
    scores_among,
    starting_scores,
)
from maester.monitor.spikes import Spike, SpikeFinder

_MOST_POINTS = 600
# A pattern of metrics' names, and its charts' section and title.
_CHARTS = {
    "loss": ("Training", "Loss"),
    "lr": ("Training", "Learning rate"),
    r"lr_group_(\d+)": ("Training", r"Learning rate of group \1"),
    "grad_norm": ("Training", "Gradient norm"),
    "max_expert_load": ("Training", "The busiest expert's load"),
    "eval/(.*)/loss": ("Training", r"Loss on \1"),
    "tokens_per_second": ("Training", "Tokens per second"),
    "mfu": ("Training", "MFU"),
    "peak_memory_gib": ("Training", "Peak memory, GiB"),
    "loss/(.*)": ("Sources", r"Loss of \1"),
    "data/(.*)/share": ("Data mix", r"Share of \1 so far"),
    "data/(.*)/epochs": ("Data mix", r"Epochs of \1"),
    "data/epochs": ("Data mix", "Epochs"),
    "coord/(.*)": ("Coordinate check", r"Mean size of \1"),
}
_BY_BLOCK = {"grad_norm": "Gradient", "weight_norm": "Weight", "update_norm": "Update"}
_MOST_SPIKES = 20
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
)


@dataclass(frozen=True)
class _Job:
    name: str
    colour: str
    settings: dict[str, Any]
    points: dict[str, list[tuple[int, float]]]
    """Of each metric that is shown: enough to draw it, and its last."""
    state: str
    restarts: list[int]
    boundaries: list[int]
    rollbacks: list[int]
    skips: list[int]
    """The logged steps by which more had been skipped."""
    spikes: list[Spike]
    """The largest."""
    changes: list[Event]
    root: Path
    scores: dict[str, list[tuple[int, float]]]
    """The tasks', by the tokens that had been trained on."""
    samples: dict[str, Any]
    """The last line of samples.jsonl."""
    starting_scores: dict[str, Any]

    def series(self, key: str) -> list[tuple[int, float]]:
        return self.points.get(key, [])


def report_page(folders: list[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    count = len(folders)
    colours = [
        colormaps["tab10"](n) if count <= 10 else colormaps["turbo"](n / count)
        for n in range(count)
    ]
    jobs = list(map(_read, folders, names, map(to_hex, colours)))
    keys = dict.fromkeys(key for job in jobs for key in job.points)
    scores = list(dict.fromkeys(key for job in jobs for key in job.scores))
    named = {task for job in jobs for task in job.settings["evaluation.tasks"]}
    sections: dict[str, list[tuple[str, str]]] = {}
    for key in scores:
        title, chart = key.removeprefix("eval/"), _by_tokens(jobs, key)
        sections.setdefault("Task scores, by tokens", []).append((title, chart))
    validations = [key for key in keys if re.fullmatch("eval/.*/loss", key)]
    for pattern, (section, title) in _CHARTS.items():
        for match in filter(None, (re.fullmatch(pattern, key) for key in keys)):
            chart = _chart(jobs, match[0], is_log=match[0].startswith(("coord/", "grad_norm")))
            sections.setdefault(section, []).append((match.expand(title), chart))
    for job, (kind, title) in product(jobs, _BY_BLOCK.items()):
        if blocks := [key for key in job.points if key.startswith(f"{kind}/")]:
            title = f"{title} norm by block{f', in {job.name}' * (count > 1)}"
            sections.setdefault("Blocks", []).append((title, _by_block(job, blocks)))
    if len({job.settings["model.dim"] for job in jobs if job.series("coord/logits")}) > 1:
        sections["Coordinate check"] += [
            (f"The last {key.removeprefix('coord/')}, by width", _by_width(jobs, key))
            for key in keys
            if key.startswith("coord/")
        ]
    return _TEMPLATES.get_template("report.html.j2").render(
        summary=_summary(jobs, validations, of_named_tasks(scores, named)),
        samples=_samples(jobs),
        sections=sections,
        spikes=_spikes(jobs),
        history=_history(jobs),
        differences=_differences(jobs),
    )


def _read(folder: Path, name: str, colour: str) -> _Job:
    config = load_config(folder)
    job = JobFolder.of(config)
    status = job.read_status() or {}
    history, skips = History(job), {0: 0}
    finder, scores = SpikeFinder(history.boundaries), defaultdict(list)

    def watched() -> Iterator[dict[str, Any]]:
        for line in read_lines(job.metrics):
            finder.add(line)
            skips.setdefault(line.get("skipped_steps", 0), line["step"])
            for key in scores_among(line) if "eval_seconds" in line else []:
                if line[key] is not None and "tokens" in line:
                    scores[key].append((line["tokens"], line[key]))
            yield line

    points = _points(watched())
    largest = sorted(finder.spikes, key=lambda each: -each.excess)[:_MOST_SPIKES]
    return _Job(
        name,
        colour,
        flattened(config.model_dump(mode="json", exclude={"job_name", "dump_dir"})),
        points,
        state=status.get("state", "not started"),
        restarts=status.get("starts", [])[1:],
        boundaries=history.boundaries,
        rollbacks=[step - 1 for step in history.skips],
        skips=list(skips.values())[1:],
        spikes=sorted(largest, key=lambda each: each.first),
        changes=[each for each in history.events if each["event"] != "start"],
        root=folder,
        scores={key: _thinned(each) for key, each in scores.items()},
        samples=last_line(job.samples),
        starting_scores=starting_scores(job.metrics),
    )


def _points(lines: Iterable[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Only what is shown is held, as packed numbers, and only for one job at a time."""
    is_shown = cache(
        re.compile(
            "|".join(["step", "tokens", *_CHARTS, *(f"{x}/.*" for x in _BY_BLOCK)])
        ).fullmatch
    )
    is_count = cache(re.compile("data/.*/tokens").fullmatch)
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for line in lines:
        tokens = {key: n for key, n in line.items() if is_count(key)}
        total = sum(tokens.values()) or 1
        line |= {f"{key[:-7]}/share": n / total for key, n in tokens.items()}
        for key, value in line.items():
            if is_shown(key) and value is not None:
                steps[key].append(line["step"])
                values[key].append(value)
    return {key: _thinned(list(zip(steps[key], values[key], strict=True))) for key in steps}


def _chart(jobs: list[_Job], key: str, is_log: bool) -> str:
    figure, axes = _figure()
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
    if is_log and values and 0 < min(values) < max(values) / 10:
        axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return _svg(figure)


def _by_tokens(jobs: list[_Job], key: str) -> str:
    figure, axes = _figure()
    for job in (each for each in jobs if key in each.scores):
        axes.plot(*zip(*job.scores[key], strict=True), color=job.colour, lw=1.2, marker=".")
    axes.xaxis.get_major_locator().set_params(nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)


def _by_block(job: _Job, keys: list[str]) -> str:
    figure, axes = _figure()
    for number, key in enumerate(keys):
        colour = colormaps["viridis"](0.9 * number / max(1, len(keys) - 1))
        axes.plot(*zip(*job.series(key), strict=True), color=colour, lw=0.7)
    _mark(axes, job, "grey", with_spikes=True)
    if all(value > 0 for key in keys for _, value in job.series(key)):
        axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    return _svg(figure)


def _mark(axes: Any, job: _Job, colour: str, with_spikes: bool) -> None:
    """A restart beyond the last step has been rolled back."""
    last = job.series("step")[-1][0]
    for steps, style in ((job.restarts, ":"), (job.boundaries, "-"), (job.rollbacks, "--")):
        for step in {each for each in steps if each <= last}:
            axes.axvline(step, color=colour, lw=0.8, ls=style)
    peaks = [each.peak for each in job.spikes] * with_spikes
    for steps, height, marker in ((job.skips, 0.03, "x"), (peaks, 0.97, "v")):
        shown = steps[:: len(steps) // _MOST_POINTS + 1]
        axes.plot(
            shown, [height] * len(shown), marker, color=colour, transform=axes.get_xaxis_transform()
        )


def _by_width(jobs: list[_Job], key: str) -> str:
    figure, axes = _figure()
    for job in (each for each in jobs if each.series(key)):
        axes.plot(job.settings["model.dim"], job.series(key)[-1][1], "o", color=job.colour)
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    return _svg(figure)


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The lowest and highest of each stretch, so that no spike is lost, and the last."""
    size = math.ceil(2 * len(points) / (_MOST_POINTS - 2))
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = {pick(each, key=lambda point: point[1]) for each in stretches for pick in (min, max)}
    return sorted(kept | {points[-1]})


def _figure() -> tuple[Figure, Any]:
    figure = Figure(figsize=(4, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", text.getvalue()[text.getvalue().index("<svg") :])


def _summary(jobs: list[_Job], validations: list[str], scores: list[str]) -> list[list[Any]]:
    def last(job: _Job, key: str, form: str) -> str:
        if not (found := job.scores.get(key) or job.series(key)):
            return ""
        value = found[-1][1]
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
    shown = [
        {key: json.dumps(x, ensure_ascii=False) for key, x in job.settings.items()} for job in jobs
    ]
    keys = dict.fromkeys(key for each in shown for key in each)
    differing = [key for key in keys if len({each.get(key) for each in shown}) > 1]
    rows = [[key, *(each.get(key, "") for each in shown)] for key in differing]
    table: list[list[Any]] = [["setting", *jobs], *rows]
    if len(jobs) > len(differing):  # As in a sweep.
        table = [list(row) for row in zip(*table, strict=True)]
        table[0][0] = "job"
    return table if differing else []
