"""Jobs' metrics as one HTML page that needs nothing else. Names go into no plot: only into text."""

import io
import json
import math
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from maester.config import load_config
from maester.job import JobFolder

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
    "data/(.*)/share": ("Data mix", r"Share of \1 so far"),
    "data/(.*)/epochs": ("Data mix", r"Epochs of \1"),
    "data/epochs": ("Data mix", "Epochs"),
    "coord/(.*)": ("Coordinate check", r"Mean size of \1"),
}
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 1300px; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.3em 0 .4em }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: .6em }
figure { margin: 0 } figcaption { margin-left: 2.5em } svg { width: 100%; height: auto }
table { border-collapse: collapse } p { color: #555 }
th, td { padding: .25em .9em .25em 0; border-bottom: 1px solid #ddd; text-align: left }
td { overflow-wrap: anywhere }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em }
"""


@dataclass(frozen=True)
class _Job:
    name: str
    colour: str
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    state: str
    restarts: list[int]

    @property
    def label(self) -> str:
        return f'<i style="background:{self.colour}"></i>{escape(self.name)}'

    def series(self, key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in self.lines if line.get(key) is not None]


def report_page(folders: list[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    count = len(folders)
    colours = [
        colormaps["tab10"](n) if count <= 10 else colormaps["turbo"](n / count)
        for n in range(count)
    ]
    jobs = list(map(_read, folders, names, map(to_hex, colours)))
    keys = dict.fromkeys(key for job in jobs for line in job.lines for key in line)
    sections: dict[str, list[str]] = {}
    for pattern, (section, title) in _CHARTS.items():
        for match in filter(None, (re.fullmatch(pattern, key) for key in keys)):
            chart = _chart(jobs, match[0], is_log=match[0].startswith(("coord/", "grad_norm")))
            caption = f"<figcaption>{escape(match.expand(title))}</figcaption>"
            sections.setdefault(section, []).append(f"<figure>{caption}{chart}</figure>")
    if len({job.settings["model.dim"] for job in jobs if job.series("coord/logits")}) > 1:
        sections["Coordinate check"] += [
            _by_width(jobs, key) for key in keys if key.startswith("coord/")
        ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>Maester report</title>',
            f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
            "<h1>Maester report</h1>",
            _summary(jobs, [key for key in keys if re.fullmatch("eval/.*/loss", key)]),
            "<p>Charts are by step. A dotted line marks a restart.</p>",
            *(
                f"<h2>{name}</h2><section>{''.join(each)}</section>"
                for name, each in sections.items()
            ),
            _differences(jobs),
            "</html>\n",
        ]
    )


def _read(folder: Path, name: str, colour: str) -> _Job:
    config = load_config(folder)
    job = JobFolder.of(config)
    lines = job.read_metrics()
    for line in lines:
        tokens = {key: n for key, n in line.items() if re.fullmatch("data/.*/tokens", key)}
        line |= {f"{key[:-7]}/share": n / (sum(tokens.values()) or 1) for key, n in tokens.items()}
    status = job.read_status() or {}
    settings = dict(_flat(config.model_dump(exclude={"job_name", "dump_dir"}), ""))
    return _Job(
        name,
        colour,
        settings,
        lines,
        status.get("state", "not started"),
        status.get("starts", [])[1:],
    )


def _flat(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return [(name[1:], value)]
    return [pair for key, inner in value.items() for pair in _flat(inner, f"{name}.{key}")]


def _chart(jobs: list[_Job], key: str, is_log: bool) -> str:
    figure, axes = _figure()
    for job in (each for each in jobs if each.series(key)):
        points = _thinned(job.series(key))
        axes.plot(
            *zip(*points, strict=True),
            color=job.colour,
            lw=1.2,
            marker="." if len(points) < 15 else "",
        )
        for step in job.restarts:
            axes.axvline(step, color=job.colour, lw=0.8, ls=":")
    values = [value for job in jobs for _, value in job.series(key)]
    if is_log and values and 0 < min(values) < max(values) / 10:
        axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return _svg(figure)


def _by_width(jobs: list[_Job], key: str) -> str:
    figure, axes = _figure()
    for job in (each for each in jobs if each.series(key)):
        axes.plot(job.settings["model.dim"], job.series(key)[-1][1], "o", color=job.colour)
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    caption = f"The last {escape(key.removeprefix('coord/'))}, by width"
    return f"<figure><figcaption>{caption}</figcaption>{_svg(figure)}</figure>"


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The lowest and highest of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted(
        {pick(each, key=lambda point: point[1]) for each in stretches for pick in (min, max)}
    )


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


def _summary(jobs: list[_Job], validations: list[str]) -> str:
    def last(job: _Job, key: str, form: str) -> str:
        return format(found[-1][1], form) if (found := job.series(key)) else ""

    columns = {
        "step": ",",
        "tokens": ",",
        "loss": ".4f",
        **dict.fromkeys(validations, ".4f"),
        "tokens_per_second": ",.0f",
    }
    rows = [
        [
            job.label,
            escape(job.state),
            *(last(job, *each) for each in columns.items()),
            str(len(job.restarts)),
        ]
        for job in jobs
    ]
    return _table(["job", "state", *map(escape, columns), "restarts"], rows)


def _differences(jobs: list[_Job]) -> str:
    shown = [
        {key: json.dumps(x, ensure_ascii=False) for key, x in job.settings.items()} for job in jobs
    ]
    keys = dict.fromkeys(key for each in shown for key in each)
    differing = [key for key in keys if len({each.get(key) for each in shown}) > 1]
    rows = [[escape(key), *(escape(each.get(key, "")) for each in shown)] for key in differing]
    table = [["setting", *(job.label for job in jobs)], *rows]
    if len(jobs) > len(differing):  # As in a sweep.
        table = [list(row) for row in zip(*table, strict=True)]
        table[0][0] = "job"
    return f"<h2>Settings that differ</h2>{_table(table[0], table[1:])}" if differing else ""


def _table(heads: list[str], rows: list[list[str]]) -> str:
    """Its cells are HTML already."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>{body}</table>"
