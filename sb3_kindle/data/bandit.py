"""Compares the returns of the policy's two heads in one env."""

import math
from statistics import NormalDist

import numpy as np

from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.config import EXPLORATION, HEAD_NAMES, TASK
from sb3_kindle.stats import merge_moments


class HeadBandit(Stateful):
    """Thompson sampling between the heads, on their returns under the task's objective.

    Both heads keep learning, so every result fades with each later episode of either head. The head that plays less
    then has fewer results, and a wider error.
    """

    def __init__(self) -> None:
        self.counts = np.zeros(len(HEAD_NAMES))
        self.means = np.zeros(len(HEAD_NAMES))
        self.variances = np.zeros(len(HEAD_NAMES))
        #: Each head's running mean of the env's raw return, for the logs.
        self.env_returns = np.zeros(len(HEAD_NAMES))
        self.max_episode_length = 0

    def observe(self, heads: np.ndarray, returns: np.ndarray, env_returns: np.ndarray, window: int) -> None:
        """Take in the episodes that have just ended, each array of shape ``(episode_count,)``."""
        self.counts *= math.exp(-len(heads) / window)
        for head in np.unique(heads):
            own = returns[heads == head]
            self.counts[head] += len(own)
            fraction = len(own) / self.counts[head]
            moments = merge_moments(self.means[head], self.variances[head], own.mean(), own.var(), fraction)
            self.means[head], self.variances[head] = moments
            self.env_returns[head] += fraction * (env_returns[heads == head].mean() - self.env_returns[head])

    def compute_z_score(self) -> float | None:
        """By how many standard errors the task head leads; None if all returns so far have been equal.

        The error comes from the variance of all returns together, so that two or three episodes are never clear
        evidence.
        """
        if not self.counts.all():
            return 0.0
        lead = self.means[TASK] - self.means[EXPLORATION]
        fractions = self.counts / self.counts.sum()
        variance = fractions @ self.variances + fractions.prod() * lead**2
        return float(lead * math.sqrt(self.counts.sum() * fractions.prod() / variance)) if variance else None

    def compute_exploration_fraction(self, min_fraction: float) -> float:
        """The probability that the exploration head is the better one. It also wins a tie."""
        z_score = self.compute_z_score()
        probability = 1.0 if z_score is None else NormalDist().cdf(-z_score)
        return min(max(probability, min_fraction), 1 - min_fraction)

    def choose_head(self, current: int, min_z_score: float) -> int:
        """The ``current`` head, unless the other is clearly better."""
        z_score = self.compute_z_score() or 0.0
        if abs(z_score) <= min_z_score:
            return current
        return TASK if z_score > 0 else EXPLORATION
