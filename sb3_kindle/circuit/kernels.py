"""Small pieces that the drives' compiled loops share.

Counts, windows and running means depend on every step before. A loop says that directly, and once Numba has compiled
it, the same loop serves a wrapper's single step and a rollout of thousands of envs. The envs take each step together:
none of them sees what another adds to a count in that step.
"""

import math
from typing import Any

import numpy as np

from sb3_kindle.circuit.team import leads, members, team_sum, wait
from sb3_kindle.config import LINEAR_RANGE
from sb3_kindle.jit import Array, compiled
from sb3_kindle.stats import track_mean


@compiled
def mix(value: Any, salt: Any) -> np.uint64:
    """Hash two integers into 64 well-mixed bits, with the multipliers of SplitMix64."""
    bits = (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) ^ np.uint64(salt)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def soften(value: float) -> float:
    """The value itself within ``±LINEAR_RANGE``, and a smooth logarithmic continuation outside."""
    if abs(value) <= LINEAR_RANGE:
        return value
    return math.copysign(LINEAR_RANGE * (1.0 + math.log(abs(value) / LINEAR_RANGE)), value)


@compiled
def track_sums(tracker: Array, total: float, count: float, window: float) -> None:
    """Add one step to a running mean. The whole team calls this, each member with the sum of its ``count`` values."""
    total, count = team_sum(total), team_sum(count)
    if count > 0 and leads():
        track_mean(tracker, total / count, count, window)
    wait()


@compiled
def track_row(tracker: Array, values: Array, valid: Array, window: float) -> None:
    """Likewise, from a value for each env."""
    total, count = 0.0, 0.0
    for env_index in members(len(valid)):
        if valid[env_index]:
            total, count = total + values[env_index], count + 1.0
    track_sums(tracker, total, count, window)
