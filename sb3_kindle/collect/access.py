"""Reaches the single envs beneath any vector env, in this process or in others."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_kindle.collect.env_layers import AnyEnv as AnyEnv
from sb3_kindle.collect.env_layers import get_local_envs
from sb3_kindle.collect.env_layers import layers as layers
from sb3_kindle.collect.worker import CALL_METHOD, RemoteCall, WorkerEnvInstaller


def has_workers(base: Any) -> bool:
    """Whether an unwrapped vector env runs its envs in other processes."""
    return isinstance(base, AsyncVectorEnv) or "remotes" in vars(base)


def connect_workers(base: Any) -> Callable[..., Sequence[Any]]:
    """Give each worker a ``WorkerEnv``, and return the function that calls a method of all of them."""
    call = base.call if isinstance(base, AsyncVectorEnv) else base.env_method
    if not all(call("has_wrapper_attr", WorkerEnvInstaller())):
        raise ValueError(
            f"The workers of {type(base).__name__} do not hold their env in a local variable, so its attributes cannot "
            "be read. Use SubprocVecEnv, AsyncVectorEnv or RayVecEnv."
        )
    return call


def on_each_env[T](env: AnyEnv, function: Callable[[gym.Env], T], lasting: str | None = None) -> list[T]:
    """Call a function on each single env, in its process. The list is empty for a simulator that has none."""
    if isinstance(env, gym.Env):
        return [function(env)]
    *_, base = layers(env)
    if not has_workers(base):
        return list(map(function, get_local_envs(base)))
    call = connect_workers(base)
    answers = list(map(cloudpickle.loads, call(CALL_METHOD, RemoteCall(cloudpickle.dumps(function), lasting))))
    for answer in answers:
        if isinstance(answer, ValueError):
            raise answer
    return answers


def own_attribute(env: AnyEnv, name: str) -> Any:
    """An attribute that a layer of a vector env has itself, rather than its single envs; None if there is none."""
    for layer in layers(env):
        if name in vars(layer) or hasattr(type(layer), name):
            return getattr(layer, name)
    return None


def foreign_attribute(env: AnyEnv, name: str) -> Any:
    """An attribute of a simulator without single envs, which may also answer SB3's ``get_attr``."""
    *_, base = layers(env)
    if (value := own_attribute(env, name)) is None and isinstance(base, VecEnv):
        with suppress(AttributeError, NotImplementedError, TypeError):
            return base.get_attr(name, [0])[0]
    return value


class StepTap:
    """Only for unpickling. A file of format 3 or earlier holds one as the ``step`` of any env that it has pickled."""

    env: gym.Env
    own_step: Callable[[Any], Any] | None

    def __call__(self, action: Any) -> Any:
        return self.own_step(action) if self.own_step else type(self.env).step(self.env, action)
