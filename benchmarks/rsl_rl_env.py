"""A vector env of JAX arrays behind rsl_rl's interface."""

from typing import Any

import jax.numpy as jnp
import torch as th
from gymnasium.vector import VectorEnv
from rsl_rl.env import VecEnv
from tensordict import TensorDict


class RslRlEnv(VecEnv):
    def __init__(self, env: VectorEnv, seed: int, device: str) -> None:
        self.env, self.device, self.cfg = env, device, {}
        self.num_envs, self.num_actions = env.num_envs, env.single_action_space.shape[0]
        self.observation, _ = env.reset(seed=seed)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": th.from_dlpack(self.observation)}, [self.num_envs])

    def step(self, actions: th.Tensor) -> tuple[TensorDict, th.Tensor, th.Tensor, dict[str, Any]]:
        self.observation, *outcome, _ = self.env.step(jnp.from_dlpack(actions.clamp(-1, 1)))
        rewards, terminated, truncated = map(th.from_dlpack, outcome)
        return self.get_observations(), rewards, terminated | truncated, {"time_outs": truncated & ~terminated}
