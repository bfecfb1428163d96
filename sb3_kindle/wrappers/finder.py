"""Reaches the reward wrappers of an SB3 model's env, wherever they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_kindle.collect.access import AnyEnv, layers, on_each_env


def _wrapper_of(env: AnyEnv) -> Any:
    return next((layer for layer in layers(env) if "reward_core" in vars(layer)), None)


def _on_wrapper[T](function: Callable[[Any], T], env: AnyEnv) -> T | None:
    return None if (wrapper := _wrapper_of(env)) is None else function(wrapper)


class FoundWrappers:
    """The one wrapper that the envs of a VecEnv share, or else the ``IntrinsicRewardWrapper`` of each."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self._shared = env, _wrapper_of(env)
        wrapped = [True] if self._shared else on_each_env(env, partial(_on_wrapper, bool))
        #: The envs that have a wrapper. A shared one counts as that of env 0.
        self.env_indices = [env_index for env_index, has_wrapper in enumerate(wrapped) if has_wrapper]
        if not self.env_indices:
            raise ValueError(
                "The model's env has no reward wrapper. Wrap it in VecIntrinsicReward or IntrinsicRewardWrapper."
            )
        self.remote = not self._shared and "remotes" in vars(env.unwrapped)

    @property
    def reachable(self) -> bool:
        """False once the wrappers' processes are closed, or while they still owe the answer to a step."""
        base = self.env.unwrapped
        return not (self.remote and (getattr(base, "closed", False) or getattr(base, "waiting", False)))

    def each(self, function: Callable[[Any], Any], lasting: str | None = None) -> list[Any]:
        """Call a function on each wrapper, where it lives.

        :param lasting: Names a change that the replacement of a lost worker needs too.
        """
        if self._shared:
            return [function(self._shared)]
        answers = on_each_env(self.env, partial(_on_wrapper, function), lasting)
        return [answers[env_index] for env_index in self.env_indices]

    def load(self, env_index: int, state: bytes) -> None:
        """Give one wrapper a state. It is sent to that wrapper's process alone, since it is large."""
        arguments = (state, "The model's wrapper state")
        if self._shared:
            self._shared.load_state_bytes(*arguments)
        else:
            self.env.env_method("load_state_bytes", *arguments, indices=env_index)
