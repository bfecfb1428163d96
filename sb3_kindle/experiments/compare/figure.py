"""The learning curves as a picture."""

import math
from pathlib import Path

from sb3_kindle.checkpoint.state import replacing
from sb3_kindle.experiments.compare.tables import Comparison
from sb3_kindle.integrations.extras import require

matplotlib, figures, lines = (require(f"matplotlib{part}", "zoo") for part in ("", ".figure", ".lines"))

# Users' names are text, even between dollar signs.
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
DASHES = ("-", "--", ":", "-.")


def draw_curves(comparison: Comparison, path: Path) -> None:
    """A panel for each env, in which each agent's interquartile mean lies in the band of its interval."""
    summary, curves = comparison.summary, comparison.curves
    measures = dict(zip(summary["env"], summary["measure"], strict=True))
    agents = summary["agent"].unique()
    looks = {agent: {"color": f"C{n % 10}", "linestyle": DASHES[n // 10 % 4]} for n, agent in enumerate(agents)}
    columns = min(len(measures), 3)
    rows = math.ceil(len(measures) / columns)
    with matplotlib.rc_context(STYLE):
        figure = figures.Figure((4.5 * columns, 3.4 * rows), layout="constrained")
        for number, (env, measure) in enumerate(measures.items(), 1):
            axes = figure.add_subplot(rows, columns, number, title=env, xlabel="Steps", ylabel=measure)
            axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
            if (own := curves[curves["env"] == env]).empty:
                axes.set(xticks=[], yticks=[])
                axes.text(0.5, 0.5, "No run finished", ha="center")
            for agent, curve in own.groupby("agent", sort=False):
                axes.plot("steps", "iqm", data=curve, **looks[agent])
                axes.fill_between("steps", "low", "high", data=curve, color=looks[agent]["color"], alpha=0.2, lw=0)
        handles = [lines.Line2D([], [], **look) for look in looks.values()]
        beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "alignment": "left"}
        figure.legend(handles, list(looks), title="Interquartile mean,\n95% interval", **beside)
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=150, bbox_inches="tight")
