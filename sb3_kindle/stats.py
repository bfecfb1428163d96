"""Running statistics. Each is a plain mean up to ``window`` values, and an exponential one after."""

import math
from typing import Any

import numpy as np
import torch as th
from numba.extending import register_jitable
from torch import nn

from sb3_kindle.jit import compiled


@register_jitable
def merge_moments(mean: Any, variance: Any, new_mean: Any, new_variance: Any, share: Any) -> tuple[Any, Any]:
    """The mean and variance of a mixture in which the new values have the weight ``share``."""
    gap = new_mean - mean
    return mean + share * gap, (1 - share) * (variance + share * gap * gap) + share * new_variance


@compiled
def track_mean(tracker: np.ndarray, value: float, count: float, window: float) -> None:
    """Add the mean of some values to ``tracker = [mean, count]``. With this, each step sees only its own past."""
    tracker[1] = min(tracker[1] + count, window)
    tracker[0], _ = merge_moments(tracker[0], 0.0, value, 0.0, min(count / tracker[1], 1.0))


def discounted_sums(terms: th.Tensor, decays: th.Tensor) -> th.Tensor:
    """``S[t] = terms[t] + decays[t] · S[t + 1]``, with ``S[T] = 0``; all of shape ``(T, ...)``.

    Each pass doubles the steps that a sum covers, so it takes log₂ T passes on any device.
    """
    sums = terms
    span = 1
    while span < len(terms):
        sums = th.cat([th.addcmul(sums[:-span], decays[:-span], sums[span:]), sums[-span:]])
        decays = th.cat([decays[:-span] * decays[span:], decays[-span:]])
        span *= 2
    return sums


class RunningMoments(nn.Module):
    """The mean and variance of batches of values, in float64. Each element has a count of its own."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean, self.variance, self.count = (nn.Buffer(th.zeros(shape, dtype=th.float64)) for _ in range(3))

    @property
    def std(self) -> th.Tensor:
        return self.variance.sqrt()

    def update(self, values: th.Tensor, window: float = math.inf) -> None:
        """Take in a batch of shape ``(B, *shape)``."""
        if len(values):
            variance, mean = th.var_mean(values.double(), dim=0, correction=0)
            self.merge(mean, variance, len(values), window)

    def merge(self, mean: th.Tensor, variance: th.Tensor | float, count: Any, window: float = math.inf) -> None:
        """Take in the moments of ``count`` values, which may be 0 for some elements."""
        self.count.copy_((self.count + count).clamp(max=window).clamp(min=count))
        mean, variance = merge_moments(self.mean, self.variance, mean, variance, count / self.count.clamp(min=1))
        self.mean.copy_(mean)
        self.variance.copy_(variance)
