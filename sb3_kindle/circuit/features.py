"""What is rare about a state, and what is out of place in it, value by value. Neither needs whole states to repeat."""

import math
from typing import Any

import numpy as np

from sb3_kindle import config
from sb3_kindle.arrays import zeros_beside
from sb3_kindle.circuit.drive import Steps
from sb3_kindle.circuit.grid import N_LEVELS
from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.circuit.team import add_to, members, n_teams, raise_to, team_sum, teams, wait, wide_kernel
from sb3_kindle.jit import Array, compiled

VISITS, ENTRIES, EPISODES = range(3)
# What a step does to a value: its level stays, returns to one that the episode has shown, or is new to the episode.
STAYS, RETURNS, IS_NEW = range(3)
# Visits and entries are halved here, well before float32 would stop counting.
MOST_VISITS = 2.0**20
# So many values are followed through all the steps at a time, so that their counts stay in the processor's cache.
COLUMN_BLOCK = 256


class _PerEpisode(Stateful):
    """Keeps a level and a number for each env and value. An evaluation has its own, which leave training's alone."""

    _not_saved = ("_frozen_episodes",)

    def __init__(self, size: int, dtype: type[np.generic]) -> None:
        self.episodes = [np.zeros((0, size), np.uint8), np.zeros((0, size), dtype)]
        self._frozen_episodes: list[np.ndarray] = []

    def set_n_envs(self, n_envs: int) -> None:
        if n_envs != len(self.episodes[0]):
            self.episodes = [np.zeros((n_envs, rows.shape[1]), rows.dtype) for rows in self.episodes]
            self._frozen_episodes = []

    def _running(self, frozen: bool) -> list[np.ndarray]:
        self._frozen_episodes = (self._frozen_episodes or list(map(np.zeros_like, self.episodes))) if frozen else []
        return self._frozen_episodes or self.episodes


@compiled
def _block_width(n_columns: int) -> int:
    return min((n_columns + n_teams() - 1) // n_teams(), COLUMN_BLOCK)


@compiled
def _count_bits(word: Any) -> int:
    count = 0
    while word:
        word, count = word & (word - 1), count + 1
    return count


@compiled
def _show(
    levels: Array, ignored: Array, first: bool, counts: Array, last: Array, shown: Array, changes: Array
) -> float:
    """Take in one env's step, and return its novelty. ``shown`` has a bit for each level that the episode has shown."""
    starts, rarest = first or shown[0] == 0, 0.0
    for column in range(len(levels)):
        changes[column] = STAYS
        if not starts and levels[column] == last[column]:
            continue
        level, before = np.int64(levels[column]), 0 if starts else np.int64(shown[column])
        is_new = before >> level & 1 == 0
        shown[column], last[column], changes[column] = before | 1 << level, level, IS_NEW if is_new else RETURNS
        # What an episode starts with is not the agent's doing.
        if is_new and not starts and not ignored[column]:
            own = counts[column, level]
            lasting = min((own[VISITS] + config.LASTING_STEPS / 2) / (own[ENTRIES] + 1.0) / config.LASTING_STEPS, 1.0)
            rarest = max(rarest, lasting**2 / math.sqrt(own[EPISODES] + 1.0) / _count_bits(before) ** 2)
    return rarest


@compiled
def _count(levels: Array, changes: Array, counts: Array) -> np.float32:
    """Add one env's step to the counts, and return the most visits that any of its features had."""
    one, most = np.float32(1.0), np.float32(0.0)
    for column in range(len(levels)):
        own = counts[column, levels[column]]
        most = max(most, add_to(own, VISITS, one))
        if changes[column] != STAYS:
            add_to(own, ENTRIES, one)
            if changes[column] == IS_NEW:
                add_to(own, EPISODES, one)
    return most


@compiled
def _halve_full(counts: Array) -> None:
    for feature in members(len(counts) * N_LEVELS):
        own = counts[feature // N_LEVELS, feature % N_LEVELS]
        if own[VISITS] > MOST_VISITS:
            own[VISITS], own[ENTRIES] = own[VISITS] / 2, own[ENTRIES] / 2
    wait()


@wide_kernel
def _rarest_new(
    levels: Array,
    ignored: Array,
    first: Array,
    valid: Array,
    counts: Array,
    last: Array,
    shown: Array,
    frozen: bool,
    changes: Array,
    rarest: Array,
) -> None:
    """``changes`` is working space for one step."""
    width = _block_width(len(counts))
    for block in teams((len(counts) + width - 1) // width):
        start, stop = block * width, min((block + 1) * width, len(counts))
        for t in range(len(levels)):
            for n in members(valid.shape[1]):
                if valid[t, n]:
                    now = (levels[t, n, start:stop], ignored[t, start:stop], first[t, n], counts[start:stop])
                    novelty = _show(*now, last[n, start:stop], shown[n, start:stop], changes[n, start:stop])
                    raise_to(rarest[t], n, novelty)
            if frozen:
                continue
            wait()
            n_full = 0.0
            for n in members(valid.shape[1]):
                if valid[t, n]:
                    most = _count(levels[t, n, start:stop], changes[n, start:stop], counts[start:stop])
                    n_full += 1.0 if most >= MOST_VISITS else 0.0
            if team_sum(n_full) > 0:
                _halve_full(counts[start:stop])


class FeatureCounts(_PerEpisode):
    """Counts each *feature*, a pair of one value and its level, by the ``N`` episodes in which it has appeared.

    A step's novelty is the largest ``min(stay / 40, 1)² / √(N + 1)`` among the features that it is the first in its
    episode to show. ``stay`` is the number of steps for which that feature usually lasts: a tool in the inventory
    stays, while passing terrain and noise do not. The k-th new level of one value in an episode is divided by ``k²``,
    or a ninth sapling would be worth as much as a first stone.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, np.uint32)
        self.counts = np.zeros((size, N_LEVELS, 3), np.float32)

    def __call__(self, levels: np.ndarray, ignored: np.ndarray, steps: Steps, novelty: np.ndarray) -> None:
        """Raise ``novelty (T, N)`` to that of levels ``(T, N, K)``. Values that are ``ignored (T, K)`` earn none."""
        last, shown = self._running(steps.frozen)
        changes = zeros_beside(levels, last.shape, np.uint8)
        _rarest_new(levels, ignored, steps.first, steps.valid, self.counts, last, shown, steps.frozen, changes, novelty)


@compiled
def _vote(levels: Array, first: bool, usual: Array, lead: Array) -> int:
    """Take in one env's step, and return how many of its values are out of place."""
    if first or lead[0] == 0:
        for column in range(len(levels)):
            usual[column], lead[column] = levels[column], config.HABIT_STEPS
    n_strays = 0
    for column in range(len(levels)):
        strayed, votes = levels[column] != usual[column], np.int64(lead[column])
        n_strays += 1 if strayed else 0
        usual[column] = levels[column] if votes == 1 else usual[column]
        lead[column] = max(votes - 1, 1) if strayed else min(votes + 1, config.HABIT_STEPS)
    return n_strays


@wide_kernel
def _out_of_place(levels: Array, first: Array, valid: Array, usual: Array, votes: Array, strays: Array) -> None:
    width = _block_width(levels.shape[2])
    for block in teams((levels.shape[2] + width - 1) // width):
        start, stop = block * width, min((block + 1) * width, levels.shape[2])
        for t in range(len(levels)):
            for n in members(valid.shape[1]):
                if valid[t, n]:
                    n_strays = _vote(levels[t, n, start:stop], first[t, n], usual[n, start:stop], votes[n, start:stop])
                    add_to(strays[t], n, np.float64(n_strays))


class UsualLevels(_PerEpisode):
    """Counts the values that are not at their usual level.

    That is the level with which the episode began, until another has outvoted it (Boyer and Moore, 1991). Each step is
    a vote, and a level leads by no more than ``HABIT_STEPS``, so a lasting change becomes the new order.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, np.uint8)

    def __call__(self, levels: np.ndarray, steps: Steps, strays: np.ndarray) -> None:
        """Add the count for levels ``(T, N, K)`` to ``strays (T, N)``."""
        usual, votes = self._running(steps.frozen)
        _out_of_place(levels, steps.first, steps.valid, usual, votes, strays)
