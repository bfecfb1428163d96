"""Tells which values of an observation say nothing about the state."""

import numpy as np

from sb3_kindle import config
from sb3_kindle.arrays import zeros_beside
from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.circuit.team import everyone, wide_kernel
from sb3_kindle.jit import Array, compiled
from sb3_kindle.stats import track_mean

# The statistics are taken from this many envs, which is plenty and keeps thousands of them cheap.
WATCHED_ENVS = 8
# How many of the exact numbers that a value has taken are remembered.
RECENT_SLOTS = 32
# A value's statistics: the share of jumps and its count, its new numbers and its steps. Then its first change, and how
# many of its changes have and have not been the same.
JUMPS, PAIRS, NUMBERS, STEPS, TICK, ON_TIME, OFF_TIME = range(7)


@compiled
def _watch_noise(value: float, last: float, first: bool, recent: Array, own: Array) -> float:
    """Take in one number, and return it if it may be noise, or else infinity."""
    matches, oldest = 0, int(own[NUMBERS]) % RECENT_SLOTS
    for slot in range(RECENT_SLOTS):
        matches += 1 if recent[slot] == value else 0
    # Whole numbers may name states, in no order. Those come back, which noise from a wide range does not.
    suspect = matches == 0 and (value != np.floor(value) or own[NUMBERS] > config.NEW_NUMBER_SHARE * own[STEPS])
    if suspect and not first and max(last, recent[oldest]) < np.inf:
        jumped = 1.0 if abs(value - last) > abs(value - recent[oldest]) else 0.0
        track_mean(own[JUMPS : PAIRS + 1], jumped, 1.0, config.JUMP_WINDOW)
    if matches == 0:
        recent[oldest] = value
        own[NUMBERS] += 1
    own[STEPS] += 1
    return value if suspect else np.inf


@compiled
def _may_be_clock(own: Array) -> bool:
    """A clock may wrap round now and then. What has once failed is never one, though a policy may move it steadily."""
    return own[OFF_TIME] <= 1 + own[ON_TIME] / config.LEAST_CLOCK_PERIOD


@compiled
def _watch_clock(value: float, change: float, own: Array) -> None:
    own[TICK] = own[TICK] or change
    rounding = 2.5e-7 * abs(value) if value == np.float32(value) else 0.0  # only of what may have been a float32
    on_time = change != 0 and abs(change - own[TICK]) <= 0.01 * abs(own[TICK]) + rounding
    own[ON_TIME if on_time else OFF_TIME] += 1


@wide_kernel
def _watch(
    values: Array,
    first: Array,
    valid: Array,
    last: Array,
    recent: Array,
    statistics: Array,
    frozen: bool,
    ignored: Array,
) -> None:
    suspects, previous = last[0], last[1]
    for t in range(len(values)):
        for env_index in range(0 if frozen else len(previous)):
            if not valid[t, env_index]:
                continue
            for column in everyone(values.shape[2]):
                value, own = np.float64(values[t, env_index, column]), statistics[column]
                before = previous[env_index, column]
                if _may_be_clock(own) and before < np.inf and not first[t, env_index]:
                    _watch_clock(value, value - before, own)
                if value == before:  # most values of a large observation, most of the time
                    suspects[env_index, column] = np.inf
                    own[STEPS] += 1
                    continue
                suspect = _watch_noise(value, suspects[env_index, column], first[t, env_index], recent[column], own)
                suspects[env_index, column], previous[env_index, column] = suspect, value
        for column in everyone(values.shape[2]):
            own = statistics[column]
            is_noise = own[PAIRS] >= config.LEAST_JUMP_PAIRS and own[JUMPS] > config.MOST_JUMPS
            ignored[t, column] = is_noise or (own[ON_TIME] >= config.LEAST_TICKS and _may_be_clock(own))


class StaticFilter(Stateful):
    """Finds the values of one field that are white noise or clocks, from the past alone.

    Either would give every step a cell of its own, and so be novel for ever. A value counts as noise when it keeps
    taking new numbers, each unrelated to the one before. Flags and small sets of categories never do, since they
    repeat. Only comparisons are counted, so an outlier weighs no more than any other number. A value counts as a clock
    when it has changed by the same amount at each step since birth, whatever the agent did.
    """

    def __init__(self, size: int) -> None:
        #: For each watched env and value, its last number if that may be noise, and its last number.
        self.last = np.zeros((2, 0, size))
        self.recent = np.full((size, RECENT_SLOTS), np.inf)
        self.statistics = np.zeros((size, 7))
        #: False where counts were made without it, in an older file.
        self.enabled = True

    def set_n_envs(self, n_envs: int) -> None:
        if self.last.shape[1] != min(n_envs, WATCHED_ENVS):
            self.last = np.full((2, min(n_envs, WATCHED_ENVS), self.last.shape[2]), np.inf)

    def __call__(self, values: np.ndarray, first: np.ndarray, valid: np.ndarray, frozen: bool) -> np.ndarray:
        """For contiguous values ``(T, N, K)``, whether each is to be ignored at each step; shape ``(T, K)``."""
        ignored = zeros_beside(values, values.shape[::2], bool)
        _watch(values, first, valid, self.last, self.recent, self.statistics, frozen, ignored)
        return ignored if self.enabled else zeros_beside(values, ignored.shape, bool)
