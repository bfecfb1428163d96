"""Stand-ins for simulators on a GPU, after what each of them really returns."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

OPEN = spaces.Box(-np.inf, np.inf, (1,))


class Counters:
    """Env ``n`` counts from 0 and ends at ``3 + n``: the even ones terminate. It writes over all that it returns."""

    single_observation_space = single_action_space = OPEN
    always_final = False

    def __init__(self, num_envs=2, final_key=None, device="cpu"):
        self.num_envs, self.final_key, self.device, self.received = num_envs, final_key, th.device(device), []
        self.counts, self.rewards = th.zeros(2, num_envs, 1, device=device)
        self.terminated, self.truncated = th.zeros(2, num_envs, dtype=th.bool, device=device)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.numbers, self.infos = th.arange(num_envs, device=device), {}

    def observe(self, counts):
        return counts

    def reset(self, *, seed=None, options=None):
        return self.observe(self.counts.zero_()), {}

    def step(self, actions):
        assert isinstance(actions, th.Tensor) and actions.device.type == self.device.type
        self.received.append(actions)
        self.rewards.copy_(self.counts.add_(1))
        done = self.counts[:, 0] >= 3 + self.numbers
        self.terminated.copy_(done & (self.numbers % 2 == 0))
        self.truncated.copy_(done & (self.numbers % 2 == 1))
        self.infos.clear()
        self.infos |= {"log": {"mean": self.counts.mean()}, "episode": {"return": self.rewards[:, 0]}}
        if self.final_key and (self.always_final or done.any()):
            self.infos |= {self.final_key: self.observe(self.counts.clone()), f"_{self.final_key}": done}
        self.counts.masked_fill_(done[:, None], 0)
        return self.observe(self.counts), self.rewards[:, 0], self.terminated, self.truncated, self.infos


class Undeclared(Counters, VectorEnv):
    """As gymnax's wrapper, it does not say how it resets, and gives last observations at every step."""

    always_final = True
    metadata = {}  # noqa: RUF012


class SameStep(Counters, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012


class Nested(SameStep):
    """As ManiSkill's."""

    single_observation_space = spaces.Dict({"agent": spaces.Dict({"count": OPEN}), "extra": spaces.Dict({"x": OPEN})})

    def observe(self, counts):
        return {"agent": {"count": counts}, "extra": {"x": -counts}}


class Isaac(Counters, gym.Env):
    single_observation_space = spaces.Dict({"critic": OPEN, "policy": OPEN})

    def __init__(self, finite_horizon=False, **keywords):
        super().__init__(**keywords)
        self.cfg = SimpleNamespace(is_finite_horizon=finite_horizon)

    def observe(self, counts):
        return {"critic": counts, "policy": -counts}
