"""The report's charts of a scaling ladder, and of a run against its prediction."""

import numpy as np
from matplotlib.ticker import EngFormatter

from maester.monitor.charts import as_svg, new_figure, thinned
from maester.monitor.ladder import PARTS, Ladder, Run
from maester.monitor.scaling_law import Prediction

_LADDER, _TARGET = "C0", "C3"


def ladder_charts(ladder: Ladder, target: Run | None) -> list[tuple[str, str]]:
    """Returns the caption and the SVG of each chart."""
    charts = [("Final loss, by FLOPs", _by_compute(ladder, target))]
    if target and (predicted := ladder.predicted_curve(target)):
        caption = f"Training loss of {target.config.job_name}, by tokens"
        charts.append((caption, _against_the_prediction(target, predicted)))
    return charts


def _by_compute(ladder: Ladder, target: Run | None) -> str:
    figure, axes = new_figure()
    sizes = [run.flops for run in ladder.runs] + ([target.flops] if target else [])
    flops = np.geomspace(min(sizes), max(sizes), 50)
    loss, low, high = np.array([ladder.law.predict(each) for each in flops]).T
    axes.fill_between(flops, low, high, color=_LADDER, alpha=0.15, lw=0)
    axes.plot(flops, loss, color=_LADDER, lw=1)
    for run in ladder.runs:
        axes.plot(run.flops, run.final_loss(ladder.sources), ".", color=_LADDER)
    if target:
        predicted = ladder.law.predict(target.flops).loss
        axes.plot(target.flops, predicted, "o", color=_LADDER, mfc="white", label="predicted")
        if (actual := target.final_loss(ladder.sources)) is not None:
            axes.plot(target.flops, actual, "x", color=_TARGET, label="measured")
        axes.legend(frameon=False)
    axes.set_xscale("log")
    return as_svg(figure)


def _against_the_prediction(target: Run, predicted: dict[int, Prediction]) -> str:
    figure, axes = new_figure()

    def middles(parts: list[int]) -> list[float]:
        return [(part - 0.5) / PARTS * target.tokens for part in parts]

    loss, low, high = np.array(list(predicted.values())).T
    axes.fill_between(middles(list(predicted)), low, high, color=_LADDER, alpha=0.15, lw=0)
    axes.plot(middles(list(predicted)), loss, color=_LADDER, lw=1, label="predicted")
    if ended := [part for part in target.curve if part in predicted]:
        means = [target.curve[part] for part in ended]
        axes.plot(middles(ended), means, "x", color=_TARGET, label="measured")
    if target.training_losses:
        bottom, top = axes.get_ylim()  # The first steps' losses would flatten all else.
        axes.plot(*zip(*thinned(target.training_losses), strict=True), _TARGET, lw=0.6, alpha=0.4)
        latest = target.training_losses[-1][1]
        axes.set_ylim(min(bottom, 0.98 * latest), max(top, 1.02 * latest))
    axes.set_xlim(0, target.tokens)
    axes.xaxis.get_major_locator().set_params(nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)
    return as_svg(figure)
