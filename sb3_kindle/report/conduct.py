"""Judges what the agent does in one env. Every loss can fall while it dies in each episode."""

import numpy as np

from sb3_kindle.report.findings import LEAST_ROWS, Check, Finding, Status, UnjudgedError, fifths, trend
from sb3_kindle.report.maps import busiest_share
from sb3_kindle.report.returns import compute_direction
from sb3_kindle.report.run import Run

# Shares of the episodes that ended in the last fifth. Fewer episodes than the least make nothing unhealthy.
MOST_EPISODES = 0.5
FEW_EPISODES = 0.1
LEAST_EPISODES = 5
# Shares of the steps.
WELL_KEPT = 0.8
BADLY_KEPT = 0.5
STUCK = 0.9


def _late_endings(run: Run) -> tuple[int, int, int]:
    """In the last fifth: all episodes that ended, the terminations among them, and the deaths among those."""
    timeouts, terminations, deaths = (
        int(np.nansum(run[key][run.fifths()[1]])) for key in ("truncations", "terminations", "deaths")
    )
    return timeouts + terminations, terminations, deaths


def mostly_dies(run: Run) -> bool:
    episodes, _, deaths = _late_endings(run)
    return deaths >= LEAST_EPISODES and deaths > MOST_EPISODES * episodes


def _logged(column: np.ndarray) -> np.ndarray:
    if not len(values := column[np.isfinite(column)]):
        raise UnjudgedError("not in this log")
    return values


def _endings(_: str, run: Run) -> Finding:
    _logged(run["terminations"])
    episodes, terminations, deaths = _late_endings(run)
    if not episodes:
        return Finding(Status.STEADY, "no episode ended in the last fifth")
    of_all = f"of the last {episodes:,} episodes"
    if deaths > FEW_EPISODES * episodes:
        cause = max(run.needs[0], key=lambda need: np.nansum(run[f"deaths_{need}"][run.fifths()[1]]), default="a need")
        status = Status.UNHEALTHY if mostly_dies(run) else Status.WATCH
        return Finding(status, f"died in {deaths:,} {of_all}, most often with {cause} outside its band")
    if terminations - deaths > MOST_EPISODES * episodes:
        # Gymnasium does not say whether a termination is good, so only the env's own reward can.
        text = f"{terminations - deaths:,} {of_all} terminated with no need outside its band"
        if compute_direction(run) > 0:
            return Finding(Status.STEADY, f"{text}, and the return rose")
        return Finding(Status.WATCH, f"{text}: a goal, or else a death that no need warns of")
    return Finding(Status.HEALTHY, f"{episodes - terminations:,} {of_all} reached the time limit")


def _length(key: str, run: Run) -> Finding:
    if len(_logged(run[key])) < LEAST_ROWS:
        raise UnjudgedError(f"episodes ended in fewer than {LEAST_ROWS} rollouts")
    found = trend(run[key])
    if not found.direction:
        return Finding(Status.STEADY, str(found))
    # Where a goal ends the episode, shorter is better. The env's return tells, unless the agent is dying.
    returns = 0 if mostly_dies(run) else compute_direction(run)
    text = f"{found}, and the return {'rose' if returns > 0 else 'fell'}" if returns else str(found)
    return Finding(Status.HEALTHY if (returns or found.direction) > 0 else Status.WATCH, text)


def _in_band(_: str, run: Run) -> Finding:
    if not run.needs[0]:
        raise UnjudgedError("no homeostatic variables")
    shares = {need: fifths(_logged(run[f"in_band_{need}"])) for need in run.needs[0]}
    worst = min(shares, key=lambda need: shares[need][1].mean())
    early, late = (part.mean() for part in shares[worst])
    status = Status.HEALTHY if late >= WELL_KEPT else Status.WATCH if late >= BADLY_KEPT else Status.UNHEALTHY
    text = f"{worst} was in its band for {late:.0%} of the last fifth, and {early:.0%} of the first"
    if status is Status.HEALTHY and mostly_dies(run):
        return Finding(Status.WATCH, f"{text}, but most episodes end in a death")
    return Finding(status, text)


def _movement(_: str, run: Run) -> Finding:
    shares = {"left the observation as it was": fifths(_logged(run["standing_still"]))[1].mean()}
    shares |= {f"were in one cell of {' and '.join(one.axes)}": busiest_share(one) for one in run.histograms}
    what = max(shares, key=shares.__getitem__)
    return Finding(Status.WATCH if shares[what] > STUCK else Status.HEALTHY, f"{shares[what]:.0%} of late steps {what}")


CHECKS: list[tuple[str, str, Check]] = [
    ("endings", "few episodes end with a need outside its band", _endings),
    ("episode_length", "rising, or falling as the return rises", _length),
    ("in_band_*", f"each need for {WELL_KEPT:.0%} of the time", _in_band),
    ("movement", "not stuck in one place", _movement),
]
KEYS = [key for key, _, _ in CHECKS]
