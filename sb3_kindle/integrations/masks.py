"""Action masks for loops that hand ``predict`` nothing but the observation, such as a deployed policy's."""

from typing import Any, SupportsFloat, override

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_kindle.policies import MultiInputKindlePolicy

MASK_KEY = "action_mask"


class MaskInObservation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Makes the observation ``{"observation": ..., "action_mask": ...}``, for an env with discrete actions.

    The mask comes from the env's ``action_masks()``, or else from ``info["action_mask"]``.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        if not isinstance(env.action_space, spaces.Discrete):
            raise ValueError(f"MaskInObservation needs Discrete actions, and the env has {env.action_space}.")
        mask_space = spaces.MultiBinary(int(env.action_space.n))
        self.observation_space = spaces.Dict({"observation": env.observation_space, MASK_KEY: mask_space})
        self._mask_method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def _with_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = self._mask_method() if self._mask_method else info.get(MASK_KEY)
        if mask is None:
            raise ValueError(f"The env has neither action_masks() nor info[{MASK_KEY!r}]. Leave MaskInObservation out.")
        return {"observation": observation, MASK_KEY: np.array(mask, np.int8)}

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._with_mask(observation, info), info

    @override
    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._with_mask(observation, info), reward, terminated, truncated, info


class MaskedPolicy(MultiInputKindlePolicy):
    """A policy whose ``predict`` keeps to the mask in the observation, unless it is given another."""

    @override
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        env_number: int | None = None,
        head: str = "auto",
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if action_masks is None and isinstance(observation, dict):
            action_masks = observation.get(MASK_KEY)
        return super().predict(observation, state, episode_start, deterministic, action_masks, env_number, head)
