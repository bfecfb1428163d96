"""The drive to settle: to make the recent past less varied than the longer one."""

import math
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np

from sb3_kindle import config
from sb3_kindle.circuit.digest import N_BUCKETS
from sb3_kindle.circuit.drive import Drive, Reading, Steps
from sb3_kindle.circuit.kernels import soften, track_row
from sb3_kindle.circuit.team import everyone, kernel, members, wide_kernel
from sb3_kindle.jit import Array, compiled

type Windows = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@cache
def entropy_terms(recent: int, reference: int) -> np.ndarray:
    """What a bucket with ``c`` visits adds to three entropies, in nats; shape ``(3, reference + 1)``.

    Row 0 is for the recent window and row 1 for the reference window, each ``-p ln p``. Row 2 is the expectation of
    row 0 if the recent window were drawn at random from the reference window, where the bucket has ``c`` visits.
    """
    visits = np.arange(reference + 1)
    recent_term, reference_term = (-visits / n * np.log(np.maximum(visits, 1) / n) for n in (recent, reference))
    log_factorial = np.array([math.lgamma(n + 1) for n in visits])

    def log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
        return np.where(k <= n, log_factorial[n] - log_factorial[k] - log_factorial[np.abs(n - k)], -np.inf)

    total, drawn = visits[:, None], visits[None, : recent + 1]
    log_ways = log_choose(total, drawn) + log_choose(reference - total, recent - drawn)
    hypergeometric = np.exp(log_ways - log_choose(np.array(reference), np.array(recent)))
    return np.stack([recent_term, reference_term, hypergeometric @ recent_term[: recent + 1]])


@compiled
def _count(histograms: Array, entropies: Array, terms: Array, window: int, bucket: Any, by: int) -> None:
    """Change one count of the recent (0) or reference (1) window, and the entropies that depend on it."""
    before = histograms[window, bucket]
    histograms[window, bucket] = before + by
    for row in range(window, 2 * window + 1):  # row 0 for the recent window, and rows 1 and 2 for the reference
        entropies[row] += terms[row, before + by] - terms[row, before]


@wide_kernel
def _slide(
    buckets: Array,
    valid: Array,
    history: Array,
    seen: Array,
    histograms: Array,
    entropies: Array,
    terms: Array,
    recent: int,
    raw: Array,
    payable: Array,
) -> None:
    reference = history.shape[1]
    for env_index in everyone(buckets.shape[1]):
        counts, entropy = histograms[env_index], entropies[env_index]
        for t in range(buckets.shape[0]):
            if not valid[t, env_index]:
                continue
            for window in range(2):
                length = reference if window else recent
                if seen[env_index] >= length:
                    oldest = np.int64(history[env_index, (seen[env_index] - length) % reference])
                    _count(counts, entropy, terms, window, oldest, -1)
                _count(counts, entropy, terms, window, buckets[t, env_index], 1)
            history[env_index, seen[env_index] % reference] = buckets[t, env_index]
            seen[env_index] += 1
            if seen[env_index] >= reference:
                raw[t, env_index], payable[t, env_index] = entropy[1] - entropy[0], entropy[2] - entropy[0]


@kernel
def _add_upkeep(
    strays: Array,
    terminated: Array,
    valid: Array,
    usual: Array,
    peak: Array,
    weight: float,
    steps_lost: float,
    frozen: bool,
    payable: Array,
    ending: Array,
) -> None:
    """Take the cost off ``payable``, and find the charge for an ending."""
    for t in range(len(valid)):
        if not frozen:
            track_row(usual, strays[t], valid[t], config.STRAY_WINDOW)
            peak[0] = max(peak[0], usual[0])
        for env_index in members(valid.shape[1]):
            cost = soften((strays[t, env_index] / peak[0]) ** 2)
            payable[t, env_index] -= weight * cost
            if terminated[t, env_index]:
                ending[t, env_index] = weight * steps_lost * min((usual[0] / peak[0]) ** 2 - cost, 0.0)


class Order(Drive):
    """Raw value: ``H(reference window) − H(recent window)`` over buckets, per env; zero until both are full.

    A short window has less entropy than a long one even for stationary noise. So what is paid compares the recent
    window with a random sample of the same size from the reference window, whose mean entropy is known exactly.

    That pays for settling down. Upkeep is paid too: the cost is the square of the number of values that are out of
    place, in units of its highest mean so far. An ending does not escape that cost, but keeps its excess for ever.

    While it is frozen, each episode slides a copy of the windows as they were left.
    """

    name = "order"
    _not_saved = ("_frozen_windows",)

    def __init__(self, recent_window: int, reference_window: int) -> None:
        super().__init__()
        self.recent_window = recent_window
        self.history = np.zeros((0, reference_window), np.uint8)
        self.seen = np.zeros(0, np.int64)
        self.histograms = np.zeros((0, 2, N_BUCKETS), np.int16)
        self.entropies = np.zeros((0, 3))
        self._frozen_windows: Windows | None = None
        self.usual_strays, self.peak_strays = np.zeros(2), np.full(1, config.LEAST_STRAYS)

    def _windows(self) -> Windows:
        return self.history, self.seen, self.histograms, self.entropies

    def set_copies(self, n_envs: int) -> None:
        # The old envs' rows are used in turn, or zeros if there are none.
        windows = (np.resize(rows, (n_envs, *rows.shape[1:])) for rows in self._windows())
        self.history, self.seen, self.histograms, self.entropies = windows
        self._frozen_windows = None

    def read(self, steps: Steps) -> Reading:
        raw, payable, ending = steps.zeros(), steps.zeros(), steps.zeros()
        self._settle(steps, raw, payable)
        rule = (self.usual_strays, self.peak_strays, config.UPKEEP_WEIGHT, steps.steps_lost, steps.frozen)
        _add_upkeep(steps.strays, steps.terminated, steps.valid, *rule, payable, ending)
        return Reading(raw, payable, ending)

    def _settle(self, steps: Steps, raw: Array, payable: Array) -> None:
        (_, buckets), windows = steps.digest, self._windows()
        rule = (entropy_terms(self.recent_window, self.history.shape[1]), self.recent_window)
        if not steps.frozen:
            self._frozen_windows = None
            _slide(buckets, steps.valid, *windows, *rule, raw, payable)
            return
        sliding = self._frozen_windows = self._frozen_windows or deepcopy(windows)
        for t, first in enumerate(steps.first & steps.valid):
            for rows, kept in zip(sliding, windows, strict=True):
                rows[first] = kept[first]
            now = slice(t, t + 1)
            _slide(buckets[now], steps.valid[now], *sliding, *rule, raw[now], payable[now])
