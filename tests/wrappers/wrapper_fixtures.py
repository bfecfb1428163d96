"""Envs, drives and ways of stepping that the wrappers' tests share."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_kindle import Drive, IntrinsicRewardWrapper

WEIGHTS = {"surprise_weight": 1.0, "novelty_weight": 1.0, "homeostatic_weight": 1.0, "order_weight": 1.0}
NO_WEIGHTS = dict.fromkeys(WEIGHTS, 0.0)
KEYS = [f"reward_{name}" for name in ("surprise", "novelty", "homeo", "order", "extrinsic", "intrinsic")]


class Noise(gym.Env):
    """Random observations of any space, and a reward of 1. ``once`` replaces parts of the next step."""

    def __init__(self, observation_space=None, action_space=None, length=7):
        self.observation_space = deepcopy(observation_space or spaces.Box(-np.inf, np.inf, (3,)))
        self.action_space = deepcopy(action_space or spaces.Discrete(3))
        self.length, self.once = length, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        step = {"observation": self.observation_space.sample(), "reward": 1.0, "heat": 0.5} | self.once
        self.once = {}
        return step["observation"], step["reward"], self.age >= self.length, False, {"heat": step["heat"]}

    def action_masks(self):
        return np.array([True, False, True])


class Tally(Drive):
    """Pays the number of steps lived so far."""

    name = "tally"
    centred = False
    count = 0

    def read(self, steps):
        values = self.count + np.cumsum(steps.valid).reshape(steps.valid.shape)
        if not steps.frozen:
            self.count += int(steps.valid.sum())
        return values


def cartpole(**keywords):
    return IntrinsicRewardWrapper(gym.make("CartPole-v1"), **WEIGHTS | {"seed": 0} | keywords)


def live(env, n_steps, seed=0):
    """The rewards and infos of random steps after a seeded reset."""
    env.reset(seed=seed)
    env.action_space.seed(seed)
    rewards, infos = [], []
    for _ in range(n_steps):
        _, reward, terminated, truncated, info = env.step(env.action_space.sample())
        rewards.append(reward)
        infos.append(info)
        if terminated or truncated:
            env.reset()
    return np.array(rewards), infos


def live_vec(venv, n_steps, seed=0):
    """The same for a VecEnv; rewards have shape ``(n_steps, n_envs)``."""
    venv.seed(seed)
    venv.reset()
    venv.action_space.seed(seed)
    steps = [venv.step(np.array([venv.action_space.sample() for _ in range(venv.num_envs)])) for _ in range(n_steps)]
    return np.array([step[1] for step in steps]), [info for step in steps for info in step[3]]


def column(infos, key):
    return np.array([info[key] for info in infos])


def same(first, second):
    """Whether two nested states are exactly equal."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(same, first, second))
    return th.equal(first, second) if isinstance(first, th.Tensor) else first == second
