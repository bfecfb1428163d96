"""A comparison's results as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sb3_kindle.checkpoint.state import replacing
from sb3_kindle.experiments.compare.folder import RESULT, read_json
from sb3_kindle.experiments.compare.plan import Run
from sb3_kindle.experiments.compare.statistics import iqm_with_interval
from sb3_kindle.integrations.extras import require

pd = require("pandas", "zoo")

INTERVAL = ["iqm", "low", "high"]
TO_TARGET = ["reached", "steps_to_target", "seconds_to_target"]
# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Comparison:
    """Five pandas tables, each of which is also a CSV file of that name in the comparison's folder.

    :param runs: A row for each run: its last score or its error, and its folder.
    :param scores: A row for each evaluation of each finished run.
    :param curves: For each agent, env and evaluation: the interquartile mean over seeds, and its 95% interval.
    :param summary: The same for the last evaluation alone, with the plain mean, the number of failed runs, and the
        median effort until the target.
    :param overall: For each agent with results in every env: the same over all envs, each scaled to [0, 1].
    """

    runs: Any
    scores: Any
    curves: Any
    summary: Any
    overall: Any

    @property
    def failed(self) -> Any:
        """The rows of ``runs`` that have an error."""
        return self.runs[self.runs["error"].notna()]

    def write(self, folder: Path) -> None:
        for name, table in vars(self).items():
            with replacing(folder / f"{name}.csv") as file:
                table.map(_as_text).to_csv(file, index=False)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell


def _overall(scores: Mapping[tuple[str, str], np.ndarray], agents: Sequence[str], envs: Sequence[str]) -> list[Any]:
    """An env's scale runs from the lowest score of any run at any evaluation to the highest."""
    finals = {}
    for (agent, env), own in scores.items():
        seen = np.concatenate([each.ravel() for (_, other), each in scores.items() if other == env])
        seen = seen[np.isfinite(seen)]
        if np.isfinite(own[-1]).all():
            finals[agent, env] = (own[-1:] - seen.min()) / (np.ptp(seen) or 1.0)
    complete = [agent for agent in agents if all((agent, env) in finals for env in envs)]
    return [(agent, len(envs), *iqm_with_interval([finals[agent, env] for env in envs])[:, 0]) for agent in complete]


def _to_target(run: Run, result: Mapping[str, Any]) -> tuple[float, ...]:
    """The columns ``TO_TARGET``. A run that never got there took infinitely long, so that a median counts it."""
    if run.entry["target"] is None:
        return np.nan, np.nan, np.nan
    return (1, *result["reached"]) if result["reached"] else (0, np.inf, np.inf)


def tabulate(folder: Path, runs: Sequence[Run], errors: Mapping[str, str]) -> Comparison:
    """The tables, from the results on disk.

    :param errors: Of each run that has no result, by its place.
    """
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.agent, run.env), []).append(run)
    rows: dict[str, list[Any]] = {"runs": [], "scores": [], "curves": [], "summary": []}
    scores = {}
    for pair, group in groups.items():
        steps, entry, finished, efforts = group[0].steps, group[0].entry, [], []
        for run in group:
            ending: tuple[Any, ...] = (np.nan, None, *[np.nan] * 4)
            if run.place not in errors:
                result = read_json(folder / run.place / RESULT)
                finished.append(result["scores"])
                rows["scores"] += [(*pair, run.seed, *point) for point in zip(steps, finished[-1], strict=True)]
                efforts.append(_to_target(run, result))
                ending = (finished[-1][-1], result["steps_taken"], result["seconds"], *efforts[-1])
            rows["runs"].append((*pair, run.seed, *ending, errors.get(run.place), run.place))
        last, effort = [np.nan] * 4, [np.nan] * 3
        if finished:
            scores[pair] = np.transpose(finished)  # (points, seeds)
            curve = iqm_with_interval([scores[pair]])
            rows["curves"] += [(*pair, *point) for point in zip(steps, *curve, strict=True)]
            last = [*curve[:, -1], scores[pair][-1].mean()]
            effort = [np.sum(efforts, 0)[0], *np.median(efforts, 0)[1:]]
        counts = (len(finished), len(group) - len(finished))
        rows["summary"].append((*pair, entry["score"], steps[-1], *counts, *last, entry["target"], *effort))
    columns = {
        "runs": ["seed", "score", "steps_taken", "seconds", *TO_TARGET, "error", "folder"],
        "scores": ["seed", "steps", "score"],
        "curves": ["steps", *INTERVAL],
        "summary": ["measure", "steps", "seeds", "failed", *INTERVAL, "mean", "target", *TO_TARGET],
    }
    tables = {name: pd.DataFrame(rows[name], columns=["agent", "env", *own]) for name, own in columns.items()}
    agents, envs = (list(dict.fromkeys(names)) for names in zip(*groups, strict=True))
    overall = pd.DataFrame(_overall(scores, agents, envs), columns=["agent", "envs", *INTERVAL])
    return Comparison(**tables, overall=overall)
