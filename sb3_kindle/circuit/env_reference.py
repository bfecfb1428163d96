"""References to envs, for a user's functions and drives, which must read the live env and never a copy."""

import gc
import inspect
from copy import deepcopy
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

ENV_TYPES = (gym.Env, gym.vector.VectorEnv, VecEnv)


class EnvLocation(NamedTuple):
    """Identifies one layer of a model's env.

    :param env_index: Of the single env; None for a layer of the vector env.
    :param rank: How many layers of the same class are beneath it; None if it is not part of the model's env.
    """

    class_name: str
    env_index: int | None = None
    rank: int | None = None


class EnvReference:
    """Replaces an env in a loaded object, and forwards attribute access to the env that it is bound to."""

    __slots__ = ("bound_env", "env_location")
    bound_env: Any
    env_location: EnvLocation

    def __init__(self, location: EnvLocation) -> None:
        self.env_location = location
        self.bound_env = None

    def get_bound_env(self) -> Any:
        if self.bound_env is not None:
            return self.bound_env
        class_name, env_index, rank = self.env_location
        problem = f"A function or drive in the model's settings uses an env of the class {class_name}"
        fix = "give that setting again, as in Kindle.load(..., custom_objects={'homeostasis': ...})."
        if rank is None:
            raise ValueError(f"{problem}, which the model had not entered. Envs are not saved, so {fix}")
        position = f" at index {env_index}" if env_index else ""
        raise ValueError(
            f"{problem}, and the model's env has none{position} in this process. Pass env=... with one, or {fix}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:  # copy and pickle look these up on an empty instance
            raise AttributeError(name)
        return getattr(self.get_bound_env(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.get_bound_env(), name, value)


class EnvMethod:
    """Replaces a bound method of an env. Its signature is known before the reference is bound."""

    def __init__(self, reference: EnvReference, name: str, signature: inspect.Signature) -> None:
        self.reference = reference
        self.name = name
        self.__signature__ = signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.reference, self.name)(*args, **kwargs)


def copy_sharing_envs[T](value: T) -> T:
    """A deep copy that refers to the same envs as ``value``."""
    envs: dict[int, Any] = {}
    visited: dict[int, Any] = {}
    pending: list[Any] = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, (*ENV_TYPES, EnvReference)):
            envs[id(item)] = item
        elif id(item) not in visited and not isinstance(item, (type, ModuleType, FunctionType)):
            visited[id(item)] = item
            pending += gc.get_referents(item)
    return deepcopy(value, envs)
