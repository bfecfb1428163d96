"""Runs families of ``studies/suite.yml``, and prints each env's result and each family's aggregate."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_kindle.experiments.compare import compare
from sb3_kindle.experiments.compare.command import read_file

STUDY = read_file(Path(__file__).parent / "studies" / "suite.yml")
KINDLE_SETTINGS = {"n_envs": 8, "extrinsic_weight": 1}
# An env that is scored in steps has this many times its target steps as its budget.
BUDGET_FACTOR = 3
PEER_FAMILY = "control"


def get_family(env_name: str) -> str:
    return env_name.partition("/")[0]


def run_kindle(family: str, settings: dict[str, Any], **keywords: Any) -> pd.DataFrame:
    """The table of runs. ``settings`` are keywords of ``Kindle``."""
    envs = {name: KINDLE_SETTINGS | entry for name, entry in STUDY["envs"].items() if get_family(name) == family}
    agents = {"Kindle": STUDY["agents"]["Kindle"] | settings}
    return compare(agents, envs, evaluations=STUDY["evaluations"], **keywords).runs


def run_peer(**keywords: Any) -> pd.Series:
    """PPO's median last score in each env of its family, after twice Kindle's steps."""
    entries = {name: entry for name, entry in STUDY["envs"].items() if get_family(name) == PEER_FAMILY}
    envs = {name: entry | {"n_timesteps": 2 * float(entry["n_timesteps"])} for name, entry in entries.items()}
    runs = compare({"PPO": STUDY["agents"]["PPO"]}, envs, evaluations=STUDY["evaluations"], **keywords).runs
    return runs.groupby("env")["score"].median()


def summarize_env(name: str, runs: pd.DataFrame, peer_scores: pd.Series) -> dict[str, Any]:
    """A median that missed its target is counted at the budget, so its ratio is an upper bound."""
    entry = STUDY["envs"][name]
    budget = float(entry["n_timesteps"])
    values = runs["steps_to_target" if entry.get("stop_at_target") else "score"]
    median = values.median()
    if entry.get("stop_at_target"):
        target = budget / BUDGET_FACTOR
        ratio = target / min(median, budget)
    elif name in peer_scores:
        target = peer_scores[name]
        ratio = float(median >= target)
    else:
        target = entry["target"]
        ratio = max(median / target, 0.0)
    seeds = ", ".join(f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}" for value in values)
    milliseconds = 1000 * runs["seconds"].sum() / runs["steps_taken"].sum()
    return {"env": name, "target": target, "median": median, "ratio": ratio, "ms/step": milliseconds, "seeds": seeds}


def format_results(family: str, runs: pd.DataFrame, peer_scores: pd.Series) -> str:
    table = pd.DataFrame([summarize_env(name, group, peer_scores) for name, group in runs.groupby("env", sort=False)])
    if family == PEER_FAMILY:
        aggregate = f"{table['ratio'].sum():.0f} of {len(table)} at PPO's score"
    else:
        aggregate = f"{table['ratio'].prod() ** (1 / len(table)):.2f}, {np.isinf(table['median']).sum()} unsolved"
    return f"{table.to_string(index=False, float_format='{:.6g}'.format)}\n{family}: {aggregate}\n"


def main() -> None:
    names = list(dict.fromkeys(map(get_family, STUDY["envs"])))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=names, help="by default, all but screening")
    parser.add_argument("--seeds", nargs="+", type=int, default=STUDY["seeds"], help="tune on seeds below 200")
    parser.add_argument("--folder", type=Path, default=Path(STUDY["folder"]), help="finished runs are not repeated")
    parser.add_argument("--jobs", type=int, help="by default, one for each core")
    parser.add_argument("--preset", choices=["small", "large"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    families = arguments.families or [name for name in names if name != "screening"]
    keywords = {"seeds": arguments.seeds, "jobs": arguments.jobs}
    settings = {"preset": arguments.preset} if arguments.preset else {}

    for family in families:
        runs = run_kindle(family, settings, folder=arguments.folder / family, device=arguments.device, **keywords)
        peer_scores = run_peer(folder=arguments.folder / "ppo", **keywords) if family == PEER_FAMILY else pd.Series()
        print(format_results(family, runs, peer_scores), flush=True)


if __name__ == "__main__":
    main()
