"""Walks the wrappers of any kind of env."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

type AnyEnv = gym.Env | VecEnv | VectorEnv


def get_inner_name(layer: Any) -> str | None:
    """The name of the attribute that holds the env that ``layer`` wraps; None if it is not a wrapper."""
    if isinstance(layer, (gym.Wrapper, VectorWrapper)):
        return "env"
    if isinstance(layer, VecEnvWrapper):
        return "venv"
    return "vector_env" if "vector_env" in vars(layer) else None  # VectorEnvAdapter


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then what they wrap. It does not enter a vector env."""
    while True:
        yield env
        name = get_inner_name(env)
        if name is None:
            return
        env = getattr(env, name)


def get_local_envs(base: Any) -> Sequence[gym.Env]:
    """The single envs that an unwrapped vector env holds in this process."""
    envs = vars(base).get("envs")
    if isinstance(envs, (list, tuple)) and all(isinstance(env, gym.Env) for env in envs):
        return base.envs
    return ()
