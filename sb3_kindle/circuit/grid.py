"""Cuts each value of an observation into bins, whose width comes from the values seen."""

from typing import NamedTuple

import numpy as np

from sb3_kindle import config
from sb3_kindle.arrays import zeros_beside
from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.circuit.team import everyone, members, teams, wide_kernel
from sb3_kindle.jit import Array, compiled

# The rows of a grid's state. ``LEAST`` and ``REACH`` are the least and the largest distance from the origin so far.
ORIGIN, HALF_WIDTH, EXACT, LOGARITHMIC, LEAST, REACH, MOVES = range(7)
#: Levels in a half-width, for a value that is counted exactly and for one that is not.
EXACT_LEVELS, SMOOTH_LEVELS = 2.5, 20.0
#: A value is counted exactly while its reach is at most this many of its least distances.
MOST_EXACT_STEPS = 32
#: Levels that are this far apart are taken for the same. One 32-bit word can then mark any set of them.
N_LEVELS = 32


class Cuts(NamedTuple):
    """A grid as it stood at each of ``T`` steps, for ``K`` values.

    Each array has shape ``(T, K)``, but ``logarithmic`` is ``(K,)``.

    :param half_widths: The distance from the origin that counts as 1.
    :param gains: The levels in a distance of 1.
    :param exact: Whether the value takes only a few numbers, each of which has a level of its own.
    """

    origins: np.ndarray
    half_widths: np.ndarray
    gains: np.ndarray
    exact: np.ndarray
    logarithmic: np.ndarray


@compiled
def _off_level(distance: float, least: float) -> float:
    """How far a distance is from a whole number of least ones; 0 if that may be rounding."""
    rest = abs(distance - least * np.floor(distance / least + 0.5))
    return rest if rest > 0.1 * least else 0.0


@compiled
def _follow(own: Array, values: Array, valid: Array) -> None:
    """Fit one value's bins to its numbers in one step, of which the first is valid."""
    if own[MOVES] < 0:
        own[ORIGIN], own[LEAST], own[REACH], own[MOVES] = values[0], np.inf, 0.0, 0.0
    origin, is_exact, least, furthest = own[ORIGIN], own[EXACT] != 0, own[LEAST], 0.0
    for env_index in range(len(values)):
        distance = abs(values[env_index] - origin)
        if valid[env_index] and distance > 0:
            least, furthest = min(least, distance), max(furthest, distance)
            rest = _off_level(distance, least) if is_exact else 0.0
            least = rest if rest > 0 else least
    if furthest > 0:
        # It at most doubles in a step, so that an outlier does not blur all else for life.
        own[REACH] = max(own[REACH], min(furthest, 2 * max(own[REACH], least)))
        own[LEAST], own[EXACT] = least, 1.0 if own[REACH] <= MOST_EXACT_STEPS * least else 0.0
        own[HALF_WIDTH] = EXACT_LEVELS * least if own[EXACT] else 2 * own[REACH]
        own[MOVES] += 1


@compiled
def _check(own: Array, value: float) -> None:
    """Open fixed bins again if they keep failing: if a value that seemed at rest moves, or takes numbers between."""
    distance = abs(value - own[ORIGIN])
    is_far = distance > config.FAR_REACHES * own[REACH]
    if is_far or (own[EXACT] != 0 and _off_level(distance, own[LEAST]) > 0):
        own[MOVES] += 1
        if own[MOVES] >= config.CALIBRATION_STEPS + config.MISFIT_STEPS:
            own[MOVES] = -1 if is_far else 0


@wide_kernel
def _calibrate(
    values: Array, valid: Array, varies: Array, state: Array, frozen: bool, lines: Array, exact: Array
) -> None:
    """``varies (T, K)`` says whether a value differs between the envs. ``lines`` are the first three of ``Cuts``."""
    for t in range(len(values)):
        lead = 0
        while lead < valid.shape[1] and not valid[t, lead]:
            lead += 1
        for column in everyone(values.shape[2] if lead < valid.shape[1] and not frozen else 0):
            own, value = state[:, column], np.float64(values[t, lead, column])
            if not (varies[t, column] or value != own[ORIGIN] or own[MOVES] < 0):
                continue  # most of a picture is at rest
            if own[MOVES] < config.CALIBRATION_STEPS:
                _follow(own, values[t, lead:, column], valid[t, lead:])
            elif own[REACH] > 0:  # not a grid over declared bounds
                _check(own, value)
        for column in everyone(values.shape[2]):
            exact[t, column] = state[EXACT, column] != 0
            lines[0, t, column], lines[1, t, column] = state[ORIGIN, column], state[HALF_WIDTH, column]
            lines[2, t, column] = (EXACT_LEVELS if exact[t, column] else SMOOTH_LEVELS) / state[HALF_WIDTH, column]


@wide_kernel
def _find_levels(values: Array, origins: Array, gains: Array, levels: Array) -> None:
    for t in teams(len(values)):
        for env_index in members(values.shape[1]):
            for column in range(values.shape[2]):
                distance = (values[t, env_index, column] - origins[t, column]) * gains[t, column]
                level = np.int64(np.floor(min(max(distance, -1e15), 1e15) + 0.5))
                levels[t, env_index, column] = level & (N_LEVELS - 1)


def levels_of(values: Array, cuts: Cuts) -> Array:
    """The bin of each of the values ``(T, N, K)``, modulo ``N_LEVELS``."""
    levels = zeros_beside(values, values.shape, np.uint8)
    _find_levels(values, cuts.origins, cuts.gains, levels)
    return levels


class Grid(Stateful):
    """Bins for each value of one field, in any units and under any declared bounds.

    A value's origin is the first number that it takes. Its bins follow its spread until it has been away from there for
    ``CALIBRATION_STEPS`` steps, and are then fixed. They go on at the same width beyond the ground seen by then.
    """

    def __init__(self, size: int) -> None:
        self.state = np.zeros((7, size))
        self.state[[HALF_WIDTH, EXACT]], self.state[LEAST], self.state[MOVES] = 1.0, np.inf, -1

    def __call__(self, values: np.ndarray, valid: np.ndarray, frozen: bool) -> Cuts:
        """For contiguous values of shape ``(T, N, K)``."""
        lines, exact = zeros_beside(values, (3, *values.shape[::2])), zeros_beside(values, values.shape[::2], bool)
        _calibrate(values, valid, (values != values[:, :1]).any(1), self.state, frozen, lines, exact)
        return Cuts(lines[0], lines[1], lines[2], exact, self.state[LOGARITHMIC])


def fixed_state(extent: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The state of a grid that is cut over declared bounds, and on a logarithmic scale where there are none.

    :param extent: As ``Field.extent`` gives it.
    """
    state = np.zeros((7, extent.shape[1]))
    state[[ORIGIN, HALF_WIDTH, EXACT, LOGARITHMIC]] = extent[0], extent[1], exact, 1 - extent[2]
    state[MOVES] = config.CALIBRATION_STEPS
    return state
