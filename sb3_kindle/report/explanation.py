"""The figures that explain an agent. The page and TensorBoard draw the same ones."""

import numpy as np

from sb3_kindle.report.charts import N_COLOURS, Chart, Line
from sb3_kindle.report.maps import Map, maps_of
from sb3_kindle.report.run import HEADS, Run

# These keep the figures few, however many envs, needs and drives a life has had.
MOST_MAPPED = 4
MOST_PAYMENTS = 12
MAX_ENVS = 12


def paying(run: Run) -> list[str]:
    """The ``paid_*`` keys that were ever other than 0."""
    return [key for key in run.starting_with("paid_") if np.nan_to_num(run[key]).any()][:MOST_PAYMENTS]


def build_return_charts(run: Run) -> list[Chart]:
    """A chart for each env, since their returns differ in scale, and one of ``exploration_fraction``."""
    # Rows with per-head returns are drawn by head, and the others as one line.
    columns = {f"episode_return_{head}": run[f"episode_return_{head}"] for head in HEADS}
    has_heads = np.isfinite(list(columns.values())).any(axis=0)
    columns["episode_return"] = np.where(has_heads, np.nan, run["episode_return"])
    charts = []
    for index, name in enumerate(run.envs[:MAX_ENVS]):
        lines = [Line(key, np.where(run.env_of == index, column, np.nan)) for key, column in columns.items()]
        charts.append(Chart(f"Return in {name}", lines))
    fraction = Line("exploration_fraction", run["exploration_fraction"])
    return [*charts, Chart("Fraction played by the exploration head", [fraction])]


def payment_charts(run: Run) -> list[Chart]:
    keys = paying(run)
    stds = [Line(key, run[f"std_{key}"]) for key in keys[:N_COLOURS]]
    return [
        Chart("Standard deviation of each payment", stds, log=True),
        Chart("Total reward", [Line("reward_mean", run["reward_mean"])]),
        *(Chart(f"Paid for a step: {key.removeprefix('paid_')}", [Line(key, run[key])]) for key in keys),
    ]


def behaviour_charts(run: Run) -> list[Chart]:
    needs = list(dict.fromkeys(need for names in run.needs for need in names))[:N_COLOURS]
    ended = run["terminations"] + run["truncations"]
    ended = np.where(ended > 0, ended, np.nan)
    endings = {
        "death": run["deaths"],
        "other termination": run["terminations"] - run["deaths"],
        "time limit": run["truncations"],
    }
    return [
        Chart("Episode length", [Line("episode_length", run["episode_length"])]),
        Chart("How episodes ended", [Line(label, count / ended) for label, count in endings.items()]),
        Chart("Share of time in band", [Line(need, run[f"in_band_{need}"]) for need in needs]),
        Chart("Share of episodes ended by each need", [Line(n, run[f"deaths_{n}"] / ended) for n in needs]),
        Chart("σ of the actions", [Line("policy_std", run["policy_std"])]),
        Chart("Share of steps that changed nothing", [Line("standing_still", run["standing_still"])]),
    ]


def map_sets(run: Run) -> dict[str, list[Map]]:
    """The maps of each env and pair of axes, under a title."""
    histograms = [histogram for histogram in run.histograms if histogram.env in run.envs][:MOST_MAPPED]
    return {f"{one.env} over {' and '.join(one.axes)}": maps_of(one) for one in histograms}
