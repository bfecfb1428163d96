"""Compares a run with the healthy range of each diagnostic, and gathers all verdicts."""

from collections import Counter

import numpy as np

from sb3_kindle.report import conduct, returns
from sb3_kindle.report.findings import (
    LEAST_ROWS,
    Check,
    Finding,
    Status,
    UnjudgedError,
    Verdict,
    falling,
    fifths,
    late_mean,
    measured,
    rising,
    trend,
)
from sb3_kindle.report.run import PARTS, Run

SMALL_POLICY_LOSS = 0.05
REPLAY_FACTOR = 10.0
# In units of the variables' scales.
NEAR_ZERO = 0.1
GRADIENT_GROWTH = 100.0
# Gradients under this norm are harmless however much they have grown.
SMALL_GRADIENT = 1.0
MEMORY_GROWTH = 1.2
SLOW_DOWN = 0.7
LOSS_GROWTH = 10.0
MOST_HEADLINES = 8


def _world_model(key: str, run: Run) -> Finding:
    status, text = falling(key, run)
    # The loss also falls if z shrinks, and rises if z spreads out. Its ratio to this baseline does neither.
    share = late_mean(run[key]) / late_mean(run["loss_no_change"])
    if share >= 1:
        status = Status.WATCH
    return Finding(status, f"{text}; now {share:.2g}× the error of predicting no change")


def _policy(key: str, run: Run) -> Finding:
    status, text = falling(key, run)
    # A clipped loss climbs back to 0 as the policy runs out of things to improve.
    settling = status is Status.WATCH and late_mean(run[key]) < SMALL_POLICY_LOSS
    return Finding(Status.STEADY if settling else status, text)


def _replay(key: str, run: Run) -> Finding:
    factor = late_mean(run[key]) / late_mean(run["loss_world_model"])
    return Finding(Status.HEALTHY if factor <= REPLAY_FACTOR else Status.UNHEALTHY, f"{factor:.2g}× the world model's")


def _bounded_loss(key: str, run: Run) -> Finding:
    """Its targets move with the policy, so it need not fall. It is standardised, so a loss under 1 is small."""
    found = trend(run[key])
    return Finding(Status.UNHEALTHY if found.late > LOSS_GROWTH * max(found.early, 1) else Status.HEALTHY, str(found))


def _reward(key: str, run: Run) -> Finding:
    status, text = rising(key, run)
    if conduct.mostly_dies(run):
        return Finding(Status.WATCH, f"{text}, and most episodes end in a death")
    return Finding(status, text)


def _homeostasis(key: str, run: Run) -> Finding:
    if not run.needs[0]:
        raise UnjudgedError("no homeostatic variables")
    if not np.nan_to_num(run[key]).any():
        raise UnjudgedError("always 0: either never outside the bands, or switched off")
    late = late_mean(run[key])
    # A sudden death is a few bad steps in many, which a mean hides.
    if conduct.mostly_dies(run):
        return Finding(Status.WATCH, f"{late:.3g} at the end, but most episodes end in a death")
    return Finding(Status.HEALTHY if late >= -NEAR_ZERO else Status.WATCH, f"{late:.3g} at the end")


def _order(key: str, run: Run) -> Finding:
    late = late_mean(run[key])
    return Finding(Status.HEALTHY if late > 0 else Status.WATCH, f"{late:.3g} at the end")


def _credit(key: str, run: Run) -> Finding:
    lag = f"mean lag {late_mean(run[key]):.3g} steps"
    if not (fifths(run["credit_trust"])[1] > 0).any():
        return Finding(Status.STEADY, f"{lag}; no credit moves at the end, as is right if rewards are immediate")
    reach = trend(run["credit_reach"])
    return Finding(Status.HEALTHY if reach.direction > 0 else Status.STEADY, f"{lag}; reach {reach}")


def _limit(broken: np.ndarray, held: str, otherwise: str) -> Finding:
    """The agent corrects a breach of these limits by itself, so only one that lasts is unhealthy."""
    if not broken.any():
        return Finding(Status.HEALTHY, held)
    at_end = fifths(broken)[1].mean()
    status = Status.UNHEALTHY if at_end > 0.5 else Status.WATCH
    how_often = f"{broken.sum():,} of {len(broken):,} rollouts, {at_end:.0%} of the last fifth"
    return Finding(status, f"{otherwise} in {how_often}")


def _entropy(key: str, run: Run) -> Finding:
    entropy, floor = run[key], run["entropy_floor"]
    held = f"lowest {measured(entropy).min():.3g}, floor {floor[-1]:.3g}"
    # A continuous policy may rest exactly on its floor, up to rounding.
    return _limit(entropy < floor - 1e-4 * np.abs(floor), held, "under the floor")


# The encoder starts from random weights, so z has to move far in a run's first steps.
INITIAL_STEPS = 10_000


def _drift(key: str, run: Run) -> Finding:
    drift, threshold = run[key], run["drift_threshold"]
    held = f"highest {measured(drift).max():.3g}, threshold {threshold[-1]:.3g}"
    status, text = _limit(drift > threshold, held, "over the threshold")
    if status is Status.UNHEALTHY and run["life_steps"][-1] <= INITIAL_STEPS:
        return Finding(Status.WATCH, f"{text}, as is usual so early in a life")
    return Finding(status, text)


def _buffer(key: str, run: Run) -> Finding:
    length, capacity = run[key], run["buffer_capacity"]
    status = Status.UNHEALTHY if (length > capacity).any() else Status.HEALTHY
    return Finding(status, f"{measured(length)[-1]:,.0f} of {capacity[-1]:,.0f} steps")


def _gradients(_: str, run: Run) -> Finding:
    peaks = {}
    for key in run.starting_with("grad_norm_"):
        if len(norms := run[key][run[key] > 0]):
            usual = max(float(np.median(fifths(norms)[0])), SMALL_GRADIENT)
            peaks[key] = (norms.max() / usual, np.median(fifths(norms)[1]) / usual, norms.max())
    if not peaks:
        raise UnjudgedError("not measured yet")
    worst = max(peaks, key=peaks.__getitem__)
    status = Status.WATCH if peaks[worst][0] > GRADIENT_GROWTH else Status.HEALTHY
    if any(lasting > GRADIENT_GROWTH for _, lasting, _ in peaks.values()):
        status = Status.UNHEALTHY
    return Finding(status, f"peak of {peaks[worst][2]:.3g} in {worst}")


def _finite(_: str, run: Run) -> Finding:
    broken = [key for key, column in run.columns.items() if np.isinf(column).any()]
    if not broken:
        return Finding(Status.HEALTHY, "no NaN or infinity")
    return Finding(Status.UNHEALTHY, f"NaN or infinity in {', '.join(broken[:5])}")


def _settled(column: np.ndarray) -> tuple[float, float]:
    """The medians of the second and the last fifth. In the first, buffers fill and the update is compiled."""
    values = measured(column, LEAST_ROWS)
    size = len(values) // PARTS
    return float(np.median(values[size : 2 * size])), float(np.median(values[-size:]))


def _throughput(key: str, run: Run) -> Finding:
    early, late = _settled(run[key])
    status = Status.HEALTHY if late >= SLOW_DOWN * early else Status.WATCH
    return Finding(status, f"from {early:,.0f} to {late:,.0f} steps a second")


def _memory(key: str, run: Run) -> Finding:
    early, late = _settled(run[key])
    status = Status.HEALTHY if late <= MEMORY_GROWTH * early else Status.WATCH
    return Finding(status, f"from {early:,.0f} to {late:,.0f} MiB")


# Levels differ between envs, so a switch would pass for a trend.
IN_EACH_ENV: list[tuple[str, str, Check]] = [
    ("loss_world_model", "falling, and under that of predicting no change", _world_model),
    ("loss_policy", "noisy, drifting down or near 0", _policy),
    ("loss_credit", "slowly falling", falling),
    ("loss_replay", f"within {REPLAY_FACTOR:g}× of the world model's", _replay),
    ("loss_outcome", "bounded", _bounded_loss),
    ("loss_q", "bounded", _bounded_loss),
    ("reward_mean", "rising", _reward),
    ("reward_surprise", "falling", falling),
    ("reward_novelty", "falling", falling),
    ("reward_homeo", "near 0", _homeostasis),
    ("reward_order", "positive while concentrating", _order),
    ("h_eff", "the credit's reach grows towards the task's delay", _credit),
    ("policy_entropy", "above the floor", _entropy),
    ("policy_std", "falling", falling),
    ("grad_norm_*", "bounded", _gradients),
    ("steps_per_second", "flat", _throughput),
]
OVER_THE_LIFE: list[tuple[str, str, Check]] = [
    ("repr_drift", "under its threshold", _drift),
    ("buffer_len", "up to capacity", _buffer),
    ("memory_mib", "flat", _memory),
    ("every value", "finite", _finite),
]


def _find(check: Check, key: str, run: Run) -> Finding:
    try:
        return check(key, run)
    except UnjudgedError as reason:
        return Finding(Status.NOT_JUDGED, str(reason))


def judge(run: Run) -> list[Verdict]:
    """A verdict on the env's return, one on each side of the behaviour, and then one for each healthy range."""
    envs = {name: run.within(number) for number, name in enumerate(run.envs)}
    env_checks = [*returns.CHECKS, *conduct.CHECKS, *IN_EACH_ENV]
    return [
        Verdict(key, healthy, {name: _find(check, key, part) for name, part in parts.items()})
        for checks, parts in ((env_checks, envs), (OVER_THE_LIFE, {"": run}))
        for key, healthy, check in checks
    ]


def headline(verdicts: list[Verdict]) -> list[tuple[str, Finding]]:
    """What to read first, with its key and env.

    The worst finding on the return leads, whatever its status. Then come returns and behaviour to watch, and all that
    is unhealthy.
    """
    watched_keys = (returns.KEY, *conduct.KEYS)
    found = []
    for verdict in verdicts:
        min_status = Status.WATCH if verdict.key in watched_keys else Status.UNHEALTHY
        worst_first = sorted(verdict.findings.items(), key=lambda item: -item[1].status)
        for index, (env, finding) in enumerate(worst_first):
            if finding.status >= min_status or (verdict.key == returns.KEY and index == 0):
                found.append((f"{verdict.key} in {env}" if env else verdict.key, finding))
    # judge() lists the return first.
    leading, *others = found
    return [leading, *sorted(others, key=lambda item: -item[1].status)][:MOST_HEADLINES]


def tally(verdicts: list[Verdict]) -> str:
    """How many verdicts have each status, the worst first."""
    counts = Counter(verdict.status for verdict in verdicts)
    return ", ".join(f"{counts[status]} {status.label}" for status in sorted(counts, reverse=True))
