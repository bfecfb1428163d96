"""Vector envs for timing on a GPU."""

import math
import time
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from sb3_kindle.circuit.needs import STOCK_NEEDS

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE, SECONDS_PER_STEP = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MOST_POSITION, MOST_ANGLE, MOST_STEPS = 2.4, math.radians(12), 500


class TorchCartPole(VectorEnv):
    """CartPole-v1's equations, limits and needs, in plain torch. It resets in the same step, and never waits."""

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    homeostatic_variables = STOCK_NEEDS["CartPole"]

    def __init__(self, num_envs: int, device: str) -> None:
        single = gym.make("CartPole-v1")
        self.num_envs, self.generator = num_envs, th.Generator(device)
        self.single_observation_space, self.single_action_space = single.observation_space, single.action_space
        self.observation_space = batch_space(single.observation_space, num_envs)
        self.action_space = batch_space(single.action_space, num_envs)
        self.rewards = th.ones(num_envs, device=device)

    def _starts(self) -> th.Tensor:
        return self.rewards.new_empty(self.num_envs, 4).uniform_(-0.05, 0.05, generator=self.generator)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[th.Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.states, self.lengths = self._starts(), th.zeros_like(self.rewards)
        return self.states, {}

    def step(self, actions: th.Tensor) -> tuple[Any, ...]:
        _, speed, angle, spin = self.states.unbind(1)
        sine, cosine, mass = angle.sin(), angle.cos(), CART_MASS + POLE_MASS
        push = (2 * FORCE * actions - FORCE + POLE_MASS * HALF_LENGTH * spin.square() * sine) / mass
        turning = (GRAVITY * sine - cosine * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS / mass * cosine.square()))
        speeding = push - POLE_MASS * HALF_LENGTH / mass * turning * cosine
        last = self.states.add(th.stack([speed, speeding, spin, turning], dim=1), alpha=SECONDS_PER_STEP)
        terminated = (last[:, 0].abs() > MOST_POSITION) | (last[:, 2].abs() > MOST_ANGLE)
        truncated = self.lengths.add_(1) >= MOST_STEPS
        done = terminated | truncated
        self.states = self._starts().where(done[:, None], last)
        self.lengths.masked_fill_(done, 0)
        return self.states, self.rewards, terminated, truncated, {"final_obs": last}


class TensorNoise(VectorEnv):
    """New noise at each step, for ever. A shape with three axes gives pictures."""

    metadata = TorchCartPole.metadata

    def __init__(self, num_envs: int, shape: tuple[int, ...], device: str) -> None:
        space = spaces.Box(0, 255, shape, np.uint8 if len(shape) == 3 else np.float32)
        self.num_envs, self.single_observation_space, self.single_action_space = num_envs, space, spaces.Discrete(4)
        self.observation_space = batch_space(space, num_envs)
        self.never = th.zeros(num_envs, dtype=th.bool, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[th.Tensor, dict[str, Any]]:
        space = self.single_observation_space
        noise = 255 * th.rand(self.num_envs, *space.shape, device=self.never.device)
        return noise.byte() if space.dtype == np.uint8 else noise, {}

    def step(self, actions: th.Tensor) -> tuple[Any, ...]:
        return self.reset()[0], self.never.float(), self.never, self.never, {}


class Timed(VectorWrapper):
    """A copy of a ``BraxEnv`` that adds up its own ``seconds``. For that, each step waits for the GPU on both sides."""

    def __init__(self, env: VectorEnv, device: str) -> None:
        super().__init__(copy(env))
        self.device, self.seconds = th.device(device), 0.0
        self.running, self.latest = 0.0, th.zeros(env.num_envs, device=device)

    @property
    def mean_return(self) -> float:
        """Of each env's latest episode."""
        return float(self.latest.mean())

    def step(self, actions: Any) -> tuple[Any, ...]:
        th.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        result = self.env.step(actions)
        result[0].block_until_ready()
        rewards, terminated, truncated = map(th.from_dlpack, result[1:4])
        returns, done = self.running + rewards, terminated | truncated
        self.running, self.latest = returns * ~done, returns.where(done, self.latest)
        self.seconds += time.perf_counter() - start
        return result
