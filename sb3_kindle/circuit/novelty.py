"""The drive towards states that have seldom been seen."""

import math
from collections.abc import Sequence

import numpy as np

from sb3_kindle import config
from sb3_kindle.arrays import zeros_beside
from sb3_kindle.circuit.drive import Drive, Reading, Steps
from sb3_kindle.circuit.kernels import soften, track_row
from sb3_kindle.circuit.team import kernel, members, wait
from sb3_kindle.circuit.visits import EpisodeVisits, count_visits, mark_visits
from sb3_kindle.jit import Array

# Slots for the cells of one running episode.
EPISODE_SLOTS = 1024
TERM_COUNT = 3
EPISODIC, COUNT, FEATURE = range(TERM_COUNT)


@kernel
def _compute_terms(
    earlier: Array,
    first_visits: Array,
    features: Array,
    valid: Array,
    coefs: Array,
    means: Array,
    scale_means: Array,
    scales: Array,
    centring_window: float,
    frozen: bool,
    raw: Array,
    terms: Array,
) -> None:
    for t in range(len(valid)):
        for env_index in members(valid.shape[1]):
            raw[t, env_index] = 1.0 / math.sqrt(earlier[t, env_index] + 1.0)
            terms[EPISODIC, t, env_index] = 1.0 if first_visits[t, env_index] else 0.0
            terms[COUNT, t, env_index] = raw[t, env_index] if first_visits[t, env_index] else 0.0
            terms[FEATURE, t, env_index] = features[t, env_index] ** 2
        if not frozen:
            track_row(means[EPISODIC], terms[EPISODIC, t], valid[t], centring_window)
            track_row(means[COUNT], terms[COUNT, t], valid[t], centring_window)
            track_row(scale_means[0], raw[t], valid[t], config.NOVELTY_WINDOW)
            track_row(scale_means[1], terms[FEATURE, t], valid[t], config.NOVELTY_WINDOW)
            # A mean of the first few steps is too noisy to stand as an extreme for ever.
            is_settled = scale_means[0, 1] == config.NOVELTY_WINDOW
            scales[0] = min(scales[0], scale_means[0, 0]) if is_settled else scale_means[0, 0]
            scales[1] = max(scales[1], scale_means[1, 0]) if is_settled else scale_means[1, 0]
            wait()
        feature_gain = 1.0 / math.sqrt(scales[1]) if scales[1] > 0 else 0.0
        for env_index in members(valid.shape[1]):
            episodic = scales[0] * (terms[EPISODIC, t, env_index] - means[EPISODIC, 0])
            count = terms[COUNT, t, env_index] - means[COUNT, 0]
            feature = soften(feature_gain * features[t, env_index])
            is_valid = 1.0 if valid[t, env_index] else 0.0
            terms[EPISODIC, t, env_index] = is_valid * coefs[EPISODIC] * episodic
            terms[COUNT, t, env_index] = is_valid * coefs[COUNT] * count
            terms[FEATURE, t, env_index] = is_valid * coefs[FEATURE] * feature


class Novelty(Drive):
    """Raw value: ``1/√N``, where ``N`` counts the visits to the state's cell at earlier steps, and this one.

    The reward is the sum of three terms, where ``first`` is 1 for an episode's first visit to a cell, and else 0:

    - The *episodic* term is ``first``, centred, times the lowest running mean of ``1/√N`` so far.
    - The *count* term is ``first / √N``, centred.
    - The *feature* term is that of ``FeatureCounts``, over its highest running RMS so far. It is not centred, or an
      agent that has seen all it can would escape the mean by ending its episode.

    While it is frozen, visits count until their episode ends.

    :param capacity: Slots in the table of counts. When it is full, the least visited cells are forgotten.
    """

    name = "novelty"
    centred = False  # it centres its own terms
    _not_saved = ("_frozen_visits", "coefs", "centring_window")

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.counts = np.zeros(capacity, np.int32)
        self.tags = np.zeros(capacity, np.int32)
        #: The running mean and its count, of the episodic term and of the count term.
        self.means = np.zeros((2, 2))
        #: The same of ``1/√N`` and of the squared feature term.
        self.scale_means = np.zeros((2, 2))
        #: The lowest value of the first of those, and the highest of the second.
        self.scales = np.array([1.0, 0.0])
        self.episodes = np.zeros(0, np.int64)
        self.episode_marks = np.zeros((0, min(capacity, EPISODE_SLOTS)), np.int32)
        self._frozen_visits = EpisodeVisits()

    def configure(self, coefs: Sequence[float], centring_window: int) -> None:
        self.coefs = np.array(coefs, np.float64)
        self.centring_window = float(centring_window)

    def set_copies(self, n_envs: int) -> None:
        if n_envs != len(self.episodes):
            self.episodes = np.zeros(n_envs, np.int64)
            self.episode_marks = np.zeros((n_envs, self.episode_marks.shape[1]), np.int32)

    def get_term_gains(self) -> list[float]:
        """The factor that each term now has on ``first``, ``first / √N`` and the raw feature novelty."""
        episodic_scale, feature_scale = self.scales.tolist()
        episodic_coef, count_coef, feature_coef = self.coefs.tolist()
        return [episodic_coef * episodic_scale, count_coef, feature_coef / math.sqrt(feature_scale or math.inf)]

    def count_visits(self, cells: Array, valid: Array, frozen: bool) -> Array:
        """The earlier visits to each of ``cells (T, N)``. Unless it is ``frozen``, the valid ones are then added."""
        earlier = zeros_beside(valid, valid.shape, np.int64)
        slots = zeros_beside(valid, valid.shape[1:], np.int64)
        count_visits(cells, valid, self.counts, self.tags, frozen, slots, earlier)
        return earlier

    def read(self, steps: Steps) -> Reading:
        cells = steps.digest[0]
        earlier = self.count_visits(cells, steps.valid, steps.frozen)
        if steps.frozen:
            uncounted = self._frozen_visits(cells, steps)
            earlier += uncounted
            steps.first_visits = uncounted == 0
        else:
            steps.first_visits = steps.zeros(bool)
            mark_visits(cells, steps.first, steps.valid, self.episodes, self.episode_marks, steps.first_visits)
        raw = steps.zeros()
        steps.novelty_terms = zeros_beside(steps.valid, (TERM_COUNT, *steps.valid.shape))
        inputs = (earlier, steps.first_visits, steps.feature_novelty, steps.valid, self.coefs)
        state = (self.means, self.scale_means, self.scales)
        _compute_terms(*inputs, *state, self.centring_window, steps.frozen, raw, steps.novelty_terms)
        return Reading(raw, steps.novelty_terms.sum(0))
