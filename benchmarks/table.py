"""Prints the results of studies as the manual gives them: the median over seeds, with the range."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

RUN = ["env", "agent", "seed"]


def spread(values: pd.Series, written: Callable[[float], str]) -> str:
    """A run that never reached its target counts as infinite, and reads "no"."""
    if values.isna().all():
        return ""
    middle, low, high = (
        "no" if np.isinf(value) else written(value) for value in np.r_[values.median(), values.min(), values.max()]
    )
    return middle if low == high else f"{middle} ({low} to {high})"


def steps_to_control(runs: pd.DataFrame, scores: pd.DataFrame, control: str) -> list[float]:
    """For each run, its first point at or above the control's median last score in that env."""
    targets = runs[runs["agent"] == control].groupby("env")["score"].median()
    firsts = scores[scores["score"] >= scores["env"].map(targets)].groupby(RUN)["steps"].min()
    return [firsts.get(tuple(run), np.inf) for run in runs[RUN].values]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="of sb3-kindle compare")
    parser.add_argument("--against", metavar="AGENT", help="count the steps until this agent's last score")
    arguments = parser.parse_args()
    runs, scores = (
        pd.concat(pd.read_csv(folder / name) for folder in arguments.folders) for name in ("runs.csv", "scores.csv")
    )
    runs = runs[runs["error"].isna()]
    if arguments.against:
        runs = runs.assign(steps_to_target=steps_to_control(runs, scores, arguments.against), seconds_to_target=np.nan)
    print("| Env | Agent | Seeds | Steps to the target | Seconds | Last score |\n" + "|---" * 6 + "|")
    for pair, group in runs.groupby(RUN[:2], sort=False):
        steps = spread(group["steps_to_target"], lambda steps: f"{steps / 1000:.{int(steps < 1e5)}f}k")
        seconds = spread(group["seconds_to_target"], "{:.0f}".format).split(" (")[0]
        score = spread(group["score"], lambda score: f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}")
        print("|", " | ".join([*pair, str(len(group)), steps, seconds, score]), "|")


if __name__ == "__main__":
    main()
