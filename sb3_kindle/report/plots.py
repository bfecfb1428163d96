"""The report's charts and maps as Matplotlib figures."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_kindle.report.charts import Chart, Charts
from sb3_kindle.report.explanation import behaviour_charts, build_return_charts, map_sets, payment_charts
from sb3_kindle.report.maps import Map
from sb3_kindle.report.run import Run

# Users' names are text, even between dollar signs. It has to be in force while a figure is drawn, too.
STYLE: dict[Any, Any] = {"text.parse_math": False, "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
COLUMNS = 3


def _panels(n_panels: int, height: float) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(n_panels / COLUMNS)
    figure = Figure((4.0 * COLUMNS, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, COLUMNS, number + 1) for number in range(n_panels)]


def _chart_figure(run: Run, charts: list[Chart]) -> Figure:
    binned = Charts(run).binned
    charts = [chart for chart in charts if any(len(binned(line.values, chart.log)[0]) for line in chart.lines)]
    figure, panels = _panels(len(charts), 2.5)
    for (title, lines, log), axes in zip(charts, panels, strict=True):
        drawn = []
        for line in lines:
            stages, steps, means, *_ = binned(line.values, log)
            switches = np.flatnonzero(np.diff(stages)) + 1
            drawn += axes.plot(np.insert(steps, switches, np.nan), np.insert(means, switches, np.nan), ".-", ms=2)
        axes.set(title=title, xlabel="Steps", yscale="log" if log else "linear")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if log:  # the usual labels are mathematics
            axes.yaxis.set(major_formatter=ticker.LogFormatter(), minor_formatter=ticker.NullFormatter())
        axes.legend(drawn, [line.label for line in lines], framealpha=0.7, edgecolor="none")
    return figure


def _map_figure(maps: list[Map]) -> Figure:
    figure, panels = _panels(len(maps), 3.2)
    for shown, axes in zip(maps, panels, strict=True):
        norm = colors.Normalize(-shown.limit, shown.limit) if shown.signed else colors.LogNorm(1, shown.limit)
        mesh = axes.pcolormesh(
            *shown.edges, shown.values.T, norm=norm, cmap="coolwarm_r" if shown.signed else "viridis"
        )
        ticks = None if shown.signed else [1, shown.limit]
        figure.colorbar(mesh, ticks=ticks, format="%.3g").minorticks_off()
        axes.set(title=shown.title, xlabel=shown.axes[0], ylabel=shown.axes[1])
    return figure


def figures(run: Run) -> Iterator[tuple[str, Figure]]:
    """Each figure with its name. Call it, and draw them, under ``matplotlib.rc_context(STYLE)``."""
    yield "behaviour", _chart_figure(run, [*build_return_charts(run), *behaviour_charts(run)])
    yield "payments", _chart_figure(run, payment_charts(run))
    for number, (title, maps) in enumerate(map_sets(run).items()):
        figure = _map_figure(maps)
        figure.suptitle(title)
        yield f"maps_{number + 1}" if number else "maps", figure
