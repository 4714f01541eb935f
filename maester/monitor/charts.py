"""What the report's charts share: their size and style, and how they get into the page."""

import io
import math
import re
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

MOST_POINTS = 600


def thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Keeps the last point, and the extremes of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / (MOST_POINTS - 2))
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = {pick(each, key=lambda point: point[1]) for each in stretches for pick in (min, max)}
    return sorted(kept | {points[-1]})


def new_figure() -> tuple[Figure, Any]:
    figure = Figure(figsize=(4, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    document = text.getvalue()
    element = document[document.index("<svg") :]  # HTML needs no XML header or namespaces.
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", element)
