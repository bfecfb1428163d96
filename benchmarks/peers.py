"""What the studies need of their peers: a network for MinAtar, and RLeXplore's bonuses wired into SB3's PPO."""

import pkgutil
from collections.abc import Sequence
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_kindle.collect.vector_env import VectorEnvAdapter


class MinAtarCNN(BaseFeaturesExtractor):
    """The network of the MinAtar paper (Young and Tian, 2019): one convolution and 128 units."""

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space, 128)
        convolution = nn.Conv2d(observation_space.shape[-1], 16, 3)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 128), nn.ReLU())

    def forward(self, grids: th.Tensor) -> th.Tensor:
        return self.layers(grids.movedim(-1, 1))


class MinAtarPolicy(ActorCriticPolicy):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, features_extractor_class=MinAtarCNN, net_arch=[], **keywords)


class Bonus(BaseCallback):
    """Adds an RLeXplore bonus to each rollout, from the true last observations, and computes the advantages again.

    :param wrappers: The dotted paths of the env's. The bonus takes its first statistics from an env of its own, at no
        cost in counted steps.
    :param alone: Drop the env's reward.
    """

    def __init__(self, name: str, weight: float, wrappers: Sequence[str] = (), alone: bool = False) -> None:
        super().__init__()
        self.name, self.weight, self.wrappers, self.alone = name, weight, wrappers, alone
        self.arrivals: list[np.ndarray] = []
        self.dones: list[np.ndarray] = []

    def _another_env(self) -> VecEnv:
        if isinstance(vector := self.training_env.unwrapped, VectorEnvAdapter):
            return VectorEnvAdapter(gym.make_vec(vector.vector_env.spec.id, self.model.n_envs))
        env_id, wrappers = self.training_env.get_attr("spec")[0].id, list(map(pkgutil.resolve_name, self.wrappers))
        return make_vec_env(lambda: reduce(lambda env, wrap: wrap(env), wrappers, gym.make(env_id)), self.model.n_envs)

    def _init_callback(self) -> None:
        if not hasattr(self, "bonus"):
            from rllte.xplore import reward

            env = self._another_env()
            self.bonus = getattr(reward, self.name)(env, device=str(self.model.device), beta=self.weight)

    def _on_step(self) -> bool:
        arrival, dones = self.locals["new_obs"].copy(), self.locals["dones"]
        for copy in dones.nonzero()[0]:
            arrival[copy] = self.locals["infos"][copy]["terminal_observation"]
        self.arrivals.append(arrival)
        self.dones.append(dones)
        return True

    def _on_rollout_end(self) -> None:
        buffer = self.model.rollout_buffer
        samples = {
            "observations": buffer.observations,
            "actions": buffer.actions.squeeze(-1),
            "rewards": buffer.rewards,
            "terminateds": self.dones,
            "truncateds": self.dones,
            "next_observations": self.arrivals,
        }
        tensors = {key: th.tensor(np.float32(value), device=self.model.device) for key, value in samples.items()}
        tensors["actions"] = tensors["actions"].long()
        buffer.rewards = self.bonus.compute(tensors).cpu().numpy() + (0 if self.alone else buffer.rewards)
        buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])
        self.arrivals, self.dones = [], []
