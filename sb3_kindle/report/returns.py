"""Judges the env's return. Only differences of returns are compared, so the reward's unit and offset have no effect."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sb3_kindle.report.findings import LEAST_ROWS, Check, Finding, Status, UnjudgedError
from sb3_kindle.report.run import HEADS, Run

KEY = "episode_return"
# Returns are averaged in batches of consecutive rollouts. A level is the median of adjacent batch means.
BATCH_COUNT = LEAST_ROWS
BATCHES_PER_LEVEL = 3
# A significant change exceeds this multiple of the standard deviation of a batch mean.
MIN_SIGNAL_TO_NOISE = 4.0
# Fractions of the range between the lowest and the best level.
WATCH_DROP_FRACTION = 1 / 10
UNHEALTHY_DROP_FRACTION = 1 / 3
# The median of |a - b| for two independent standard normal variables.
MEDIAN_NORMAL_DIFFERENCE = 0.954


class EpisodeReturns(NamedTuple):
    """The mean return and the episode count of each rollout in which episodes ended, both of shape ``(n,)``."""

    means: np.ndarray
    counts: np.ndarray


class ReturnLevels(NamedTuple):
    """A summary of a return curve, in the reward's unit.

    :param initial: The mean of the first batch.
    :param min_change: The smallest difference of two levels that noise does not explain.
    """

    initial: float
    lowest: float
    best: float
    final: float
    min_change: float

    @property
    def direction(self) -> int:
        """The sign of the change from the initial to the final level, or 0 if it is not significant."""
        change = self.final - self.initial
        return int(np.sign(change)) if abs(change) > self.min_change else 0

    @property
    def drop_fraction(self) -> float:
        """The drop from the best to the final level as a fraction of the range, or 0 if it is not significant."""
        drop = self.best - self.final
        return drop / (self.best - self.lowest) if drop > self.min_change else 0.0


def get_chosen_head(run: Run) -> str | None:
    """The policy head that the last row names as chosen, or None if it names none."""
    return next((head for index, head in enumerate(HEADS) if run["chosen_head"][-1] == index), None)


def select_returns(run: Run, start: int = 0) -> EpisodeReturns:
    """The chosen head's returns in one env, from row ``start``. A row without per-head keys gives all its episodes."""
    means = run[KEY]
    counts = run["episodes"]
    head = get_chosen_head(run)
    if head is not None:
        has_head = np.isfinite(run[f"episodes_{head}"])
        means = np.where(has_head, run[f"{KEY}_{head}"], means)
        counts = np.where(has_head, run[f"episodes_{head}"], counts)
    rows = np.isfinite(means) & np.isfinite(counts) & (counts > 0)
    rows[:start] = False
    return EpisodeReturns(means[rows], counts[rows])


def _estimate_batch_noise(rollout_means: np.ndarray, batch_means: np.ndarray) -> float:
    """The standard deviation of a batch mean, from successive differences, to which a trend adds little."""
    # The estimate from rollouts covers rare rewards. The one from batches covers correlated rollouts.
    rollout_variance = np.mean(np.diff(rollout_means) ** 2) / 2
    from_rollouts = np.sqrt(rollout_variance * len(batch_means) / len(rollout_means))
    from_batches = np.median(np.abs(np.diff(batch_means))) / MEDIAN_NORMAL_DIFFERENCE
    return float(max(from_rollouts, from_batches))


def compute_levels(returns: EpisodeReturns) -> ReturnLevels:
    """Summarise the returns of at least ``BATCH_COUNT`` rollouts."""
    # Centred, so that rounding cannot give equal returns unequal batch means.
    offset = returns.means[0]
    centered = returns.means - offset
    batches = np.array_split(np.arange(len(centered)), BATCH_COUNT)
    batch_means = np.array([np.average(centered[rows], weights=returns.counts[rows]) for rows in batches])
    levels = np.median(sliding_window_view(batch_means, BATCHES_PER_LEVEL), axis=1)
    return ReturnLevels(
        initial=offset + batch_means[0],
        lowest=offset + min(batch_means[0], levels.min()),
        best=offset + levels.max(),
        final=offset + levels[-1],
        min_change=MIN_SIGNAL_TO_NOISE * _estimate_batch_noise(centered, batch_means),
    )


def compute_direction(run: Run) -> int:
    """1 if the return in one env rose, -1 if it fell, and 0 without a significant change or enough episodes."""
    returns = select_returns(run)
    return compute_levels(returns).direction if len(returns.means) >= BATCH_COUNT else 0


def _infer_reward_enabled(run: Run) -> np.ndarray:
    """For each row, whether the env's reward was learned from, judged by the reward term ``paid_extrinsic``."""
    is_paid = np.nan_to_num(run["paid_extrinsic"]) != 0
    # A sparse reward gives a term of 0 while it is enabled too, but then the returns are 0 as well.
    has_return = np.nan_to_num(run[KEY]) != 0
    last_fifth = run.fifths()[1]
    mostly_nonzero = has_return[last_fifth].sum() > np.isfinite(run[KEY][last_fifth]).sum() / 2
    if not is_paid.any() or (mostly_nonzero and not is_paid[last_fifth].any()):
        return np.zeros(len(run), bool)
    first_paid = is_paid.argmax()
    start = first_paid if has_return[:first_paid].any() else 0
    return np.arange(len(run)) >= start


def _find_training_start(run: Run) -> int | None:
    """The row from which the env's reward was learned from until the end, or None if the last row did not use it."""
    weights = run["extrinsic_weight"]
    is_enabled = np.where(np.isfinite(weights), weights != 0, _infer_reward_enabled(run))
    if not is_enabled[-1]:
        return None
    return int(np.flatnonzero(~is_enabled).max(initial=-1)) + 1


def _judge_levels(levels: ReturnLevels) -> Finding:
    if levels.drop_fraction > WATCH_DROP_FRACTION:
        status = Status.UNHEALTHY if levels.drop_fraction > UNHEALTHY_DROP_FRACTION else Status.WATCH
        drop = f"fell from its best level of {levels.best:.4g} to {levels.final:.4g}"
        return Finding(status, f"{drop}, by {levels.drop_fraction:.0%} of its range")
    change = f"from {levels.initial:.4g} to {levels.final:.4g}"
    if levels.direction > 0:
        return Finding(Status.HEALTHY, f"rose {change}")
    if levels.direction < 0:
        return Finding(Status.WATCH, f"fell {change}")
    return Finding(Status.STEADY, f"no clear change, {change}")


def _check_return(_: str, run: Run) -> Finding:
    start = _find_training_start(run)
    returns = select_returns(run, start or 0)
    head = get_chosen_head(run)
    episodes = f"the {head} head's episodes" if head else "episodes"
    since = f" since the env's reward was enabled at step {run['life_steps'][start - 1]:,.0f}" if start else ""
    if len(returns.means) < BATCH_COUNT:
        raise UnjudgedError(f"{episodes} ended in fewer than {BATCH_COUNT} rollouts{since}")
    status, text = _judge_levels(compute_levels(returns))
    if head or since:
        text += f", in {episodes}{since}"
    if start is None:
        raise UnjudgedError(f"{text}; the log shows no learning from the env's reward at the end")
    return Finding(status, text)


CHECKS: list[tuple[str, str, Check]] = [(KEY, "rising, and near its best level at the end", _check_return)]
