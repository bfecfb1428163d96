"""Which head plays each running episode, and what that episode has earned so far."""

from dataclasses import dataclass
from typing import Self

import torch as th

from sb3_kindle.arrays import as_numpy, to_device
from sb3_kindle.config import EXPLORATION, IterationConfig
from sb3_kindle.data.bandit import HeadBandit
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.stats import discounted_sums

# The columns of the running sums. The last one goes on through the segments of an episode.
OBJECTIVE, ENV_RETURN, SEGMENT_LENGTH, EPISODE_LENGTH = range(4)


@dataclass
class RunningEpisodes:
    """One row for each env.

    :param heads: The head that is playing.
    :param sums: Shape ``(N, 4)``. Where a segment has just been cut off, its ``SEGMENT_LENGTH`` is 0.
    """

    heads: th.Tensor
    sums: th.Tensor

    @classmethod
    def create(cls, n_envs: int, device: th.device) -> Self:
        return cls(th.full((n_envs,), EXPLORATION, device=device), th.zeros(n_envs, 4, dtype=th.float64, device=device))

    def record(self, trajectory: Trajectory, objective: th.Tensor, bandit: HeadBandit, config: IterationConfig) -> None:
        """Add a rollout's steps, and report the episodes and segments that have ended to the bandit."""
        valid = trajectory.valid
        env_rewards = to_device(trajectory.raw_rewards, valid.device).nan_to_num(0.0, 0.0, 0.0)
        terms = th.stack([objective, env_rewards, valid, valid], dim=-1) * valid.unsqueeze(-1)
        continues = (~trajectory.first).unsqueeze(-1).double()
        terms[0] += continues[0] * self.sums
        sums = discounted_sums(terms.flip(0), continues.flip(0)).flip(0)

        ended = trajectory.done & valid
        bandit.max_episode_length = max(bandit.max_episode_length, int((sums[..., EPISODE_LENGTH] * ended).max()))
        is_cut = sums[-1, :, SEGMENT_LENGTH] >= max(config.segment_steps, 2 * bandit.max_episode_length)
        ended[-1] |= is_cut
        results = as_numpy(sums[ended])
        heads = as_numpy(trajectory.heads[ended])
        bandit.observe(heads, results[:, OBJECTIVE], results[:, ENV_RETURN], config.bandit_window)

        self.heads = trajectory.heads[-1]
        self.sums = sums[-1]
        self.sums[:, :EPISODE_LENGTH] *= ~is_cut.unsqueeze(1)
