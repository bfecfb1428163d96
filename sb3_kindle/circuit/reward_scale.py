"""The one positive scale by which ``Kindle`` divides the env's reward."""

import math

import numpy as np

from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.stats import merge_moments

# It is fixed, since the drives' weights are per step and do not follow gamma either.
DISCOUNT = 0.95


class RewardScale(Stateful):
    """The scale is the range of the discounted sums of rewards so far, so that the whole task is worth about 1.

    Each sum is ``S[t] = 0.95 · S[t − 1] + r[t] − reference`` within an episode. A termination takes off the
    ``19 · reference`` that it cuts off. So where there is none, adding a constant to the reward changes no sum.
    """

    def __init__(self) -> None:
        #: The median of the first rewards; None until there are any.
        self.first_median: float | None = None
        self.min_sum = 0.0
        self.max_sum = 0.0
        #: The moments of all sums so far.
        self.mean = 0.0
        self.variance = 0.0
        self.step_count = 0
        #: The latest sum in each env.
        self.sums = np.zeros(0)

    @property
    def reference(self) -> float:
        """Values are measured from that of receiving this reward for ever."""
        return self.first_median or 0.0

    @property
    def scale(self) -> float:
        # A constant reward that nothing has cut off prefers no action, under any scale.
        return (self.max_sum - self.min_sum) or abs(self.reference) / (1 - DISCOUNT) or 1.0

    @property
    def relative_std(self) -> float:
        """The standard deviation of the sums, over the scale. It is small where rewards are rare."""
        return math.sqrt(self.variance) / self.scale

    def observe(self, rewards: np.ndarray, first: np.ndarray, terminated: np.ndarray, valid: np.ndarray) -> None:
        """Take in some steps, each array of shape ``(T, N)``. An unused reward may be NaN, and is left out."""
        valid = valid & np.isfinite(rewards)
        if not valid.any():
            return
        rewards = rewards.astype(np.float64)
        if self.first_median is None:
            self.first_median = float(np.median(rewards[valid]))
        if len(self.sums) != valid.shape[1]:
            self.sums = np.zeros(valid.shape[1])
        sums = np.where(valid, rewards - self.reference * (1 + terminated * DISCOUNT / (1 - DISCOUNT)), 0.0)
        for row, decays in zip(sums, DISCOUNT * ~first, strict=True):
            row += decays * self.sums
            self.sums = row.copy()
        self.min_sum = min(self.min_sum, float(sums.min()))
        self.max_sum = max(self.max_sum, float(sums.max()))
        sums = sums[valid]
        self.step_count += len(sums)
        moments = (float(sums.mean()), float(sums.var()), len(sums) / self.step_count)
        self.mean, self.variance = merge_moments(self.mean, self.variance, *moments)
