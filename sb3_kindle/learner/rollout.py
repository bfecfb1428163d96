"""A trajectory, and all that the learner computes from it before the update."""

from dataclasses import dataclass

import numpy as np

from sb3_kindle.config import IterationConfig
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.learner.advantages import Targets
from sb3_kindle.learner.credit import Credit
from sb3_kindle.learner.predictions import Predictions
from sb3_kindle.learner.rewards import Rewards


@dataclass
class Rollout:
    """The results of an iteration's stages.

    :param per_step: Diagnostics of each step, shape ``(T, N)``. Each is copied to NumPy when it is first read.
    """

    config: IterationConfig
    trajectory: Trajectory
    predictions: Predictions
    rewards: Rewards
    credit: Credit
    targets: Targets
    per_step: dict[str, np.ndarray]
