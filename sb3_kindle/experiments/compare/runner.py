"""A comparison from top to bottom: plan, check, train what is missing, and write the results."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from sb3_kindle import checks
from sb3_kindle.experiments.compare.figure import draw_curves
from sb3_kindle.experiments.compare.folder import LOG, MANIFEST, PROGRESS, RESULT, claimed, read_json, refuse_foreign
from sb3_kindle.experiments.compare.plan import Entries, Run, plan_runs
from sb3_kindle.experiments.compare.tables import Comparison, tabulate
from sb3_kindle.experiments.compare.workers import Workers, open_workers, outcome_of

SECONDS_BETWEEN_LOOKS = 2.0


def _resolve(runs: Sequence[Run], workers: Workers, device: str, progress: bool) -> list[Run]:
    """Have each agent built once in each env, and refuse all of them if one cannot be."""
    checking = {(run.agent, run.env): workers.submit("check", run, device) for run in runs if run.seed == runs[0].seed}
    waiting = tqdm(checking.items(), "Checking", unit=" entries", leave=False, disable=not progress)
    outcomes = {pair: outcome_of(future) for pair, future in waiting}
    if faults := [
        f"{agent!r} in {env!r}: {one.error}" for (agent, env), one in outcomes.items() if one.error is not None
    ]:
        raise ValueError("\n".join(["Nothing was trained.", *faults]))
    return [replace(run, entry=outcomes[run.agent, run.env].value) for run in runs]


def _steps_so_far(folder: Path) -> int:
    with suppress(OSError):
        return read_json(folder / PROGRESS)
    return 0


def _train(runs: Sequence[Run], folder: Path, workers: Workers, device: str, progress: bool) -> dict[str, str]:
    """Train the runs that have no result. Returns the error of each that failed, by its place."""
    missing = [run for run in runs if not (folder / run.place / RESULT).exists()]
    for run in missing:
        (folder / run.place / PROGRESS).unlink(missing_ok=True)
    running = {workers.submit("train", run, folder / run.place, device): run for run in missing}
    errors, total = {}, sum(run.steps[-1] for run in missing)
    with tqdm(total=total, unit=" steps", unit_scale=True, smoothing=0, disable=not (progress and missing)) as bar:
        while running:
            bar.set_description(f"{len(runs) - len(running)} of {len(runs)} runs", refresh=False)
            for future in wait(running, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done:
                run = running.pop(future)
                if (error := outcome_of(future).error) is not None:
                    errors[run.place] = error
                    tqdm.write(f"Failed: {run}. {error}\n  See {folder / run.place / LOG}", sys.stderr)
            left = sum(run.steps[-1] - _steps_so_far(folder / run.place) for run in running.values())
            if change := total - left - bar.n:
                bar.update(change)
        bar.set_description(f"{len(runs)} of {len(runs)} runs", refresh=False)
    return errors


def compare(
    agents: Entries,
    envs: Entries,
    n_timesteps: float | None = None,
    seeds: int | Sequence[int] = 5,
    folder: str | os.PathLike[str] = "comparison",
    *,
    score: str = "return",
    evaluations: int = 20,
    episodes: int = 10,
    window: int | None = None,
    target: float | None = None,
    stop_at_target: bool = False,
    jobs: int | None = None,
    ray_address: str | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Comparison:
    """Train each agent in each env from each seed, and write tables and curves. Called again, it goes on.

    The runs have processes of their own, so a script must call this under ``if __name__ == "__main__":``.

    :param agents: Names such as ``"kindle"``, ``"ppo"`` and ``"ppo+wrapper"``, or a mapping from any names to entries
        as in RL Zoo's files, with the further keys ``algo``, ``conf_file``, ``wrapper`` and ``envs``.
    :param envs: Ids, or a mapping from names to entries for all agents, with the further keys ``id``, ``score``,
        ``aggregate``, ``window`` and ``target``.
    :param n_timesteps: Of each run, unless an entry has its own.
    :param seeds: How many, counted from 0, or a list of them.
    :param score: ``"return"``, ``"length"``, ``"terminated"``, or a key of an episode's last ``info``.
    :param evaluations: In each run, besides one before it has learned.
    :param episodes: In each evaluation.
    :param window: Score this many of the latest training episodes, and play no evaluations.
    :param target: A score. The tables then give the steps and seconds that each run took to reach it.
    :param stop_at_target: End a run there. Its curve goes on at its last score.
    :param jobs: Local processes, of one thread each; by default one for each core.
    :param ray_address: Of a running Ray cluster, or ``"auto"``, to use in place of local processes.
    :raises ValueError: For bad input, before any training. A run that fails later is listed in the result.
    """
    shared = {"n_timesteps": n_timesteps, "score": score, "evaluations": evaluations, "episodes": episodes}
    shared |= {"window": window, "target": target, "stop_at_target": stop_at_target}
    runs, folder = plan_runs(agents, envs, seeds, shared), Path(folder).expanduser().absolute()
    if jobs is not None and ray_address is not None:
        raise ValueError("jobs counts local processes, and Ray starts a run for each of its CPUs. Leave one out.")
    # A batch system may grant a few cores of a large machine. Python 3.12 cannot tell.
    cores = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    jobs = checks.integer("jobs", cores if jobs is None else jobs, 1)
    refuse_foreign(folder)
    with open_workers(min(jobs, len(runs)), ray_address, device) as workers:
        runs = _resolve(runs, workers, device, progress)
        with claimed(folder, runs):
            workers.require_shared(folder / MANIFEST)
            comparison = tabulate(folder, runs, _train(runs, folder, workers, device, progress))
            comparison.write(folder)
            draw_curves(comparison, folder / "curves.png")
    return comparison
