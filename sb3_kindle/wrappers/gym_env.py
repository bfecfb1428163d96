"""The circuit round one Gymnasium env."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import RecordConstructorArgs
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor

from sb3_kindle.arrays import as_numpy, copied
from sb3_kindle.circuit.env_reference import copy_sharing_envs
from sb3_kindle.collect.call_stack import find_callers, is_unmonitored_async_reset
from sb3_kindle.collect.single_step import EnvStepper, remove_inner_values
from sb3_kindle.layout import Arrays
from sb3_kindle.wrappers.core import RewardCore
from sb3_kindle.wrappers.resume import ResumeKey
from sb3_kindle.wrappers.settings import WrapperSettings
from sb3_kindle.wrappers.shell import ASYNC_EVAL_ERROR, RewardShell

_YES, _NO = np.ones(1, bool), np.zeros(1, bool)
UNSEEN_ALGORITHM = (
    "IntrinsicRewardWrapper runs in another process than the algorithm, and cannot see it: it assumes gamma=0.99, and "
    "ARS would not get its reward. Learn with IntrinsicRewardCallback, or give the wrapper gamma=..."
)


class IntrinsicRewardWrapper(RewardShell, gym.Wrapper, RecordConstructorArgs):
    """Replaces an env's reward with that of the four drives, plus ``extrinsic_weight`` times its own.

    For many envs, :class:`VecIntrinsicReward` is faster and shares what they learn.

    :param keywords: ``surprise_weight``, ``novelty_weight``, ``homeostatic_weight``, ``order_weight``,
        ``extrinsic_weight``, ``homeostasis``, ``gamma``, ``seed`` and the others of :class:`WrapperSettings`.
    """

    def __init__(self, env: gym.Env, **keywords: Any) -> None:
        if not isinstance(env, gym.Env):
            raise ValueError(
                f"env={env!r} is not one Gymnasium env. Pass gym.make(...), or use VecIntrinsicReward for a VecEnv "
                "and VectorIntrinsicReward for a Gymnasium vector env."
            )
        settings = WrapperSettings.from_keywords(type(self).__name__, keywords)
        if hasattr(keywords.get("model"), "policy"):
            # Gymnasium copies these arguments with every spec, and an agent holds envs that cannot be copied.
            keywords["model"] = settings.model
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **copy_sharing_envs(keywords))
        space = env.observation_space
        self.reward_core = RewardCore(settings, env, space, space, env.action_space, n_envs=1)
        # SB3 puts a Monitor outside any env that has none, where it would record the wrapper's reward.
        gym.Wrapper.__init__(self, Monitor(env) if settings.monitor and not is_wrapped(env, Monitor) else env)
        self._stepper = EnvStepper()
        # A monitor's episode may span several of these, as with Atari's lives.
        self._paid_return, self._record_is_open = 0.0, False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Marked as nondeterministic, since a repeated step is less novel. A Monitor cannot be recreated from it."""
        if (spec := super().spec) is None:
            return None
        wrappers = tuple(wrapper for wrapper in spec.additional_wrappers if wrapper.name != Monitor.class_name())
        return replace(spec, nondeterministic=True, additional_wrappers=wrappers)

    @property
    def compute_reward(self) -> Callable[..., Any]:
        """A goal env's method, on the scale of this wrapper's reward. Any other env has none."""
        own = self.env.get_wrapper_attr("compute_reward")
        return lambda achieved_goal, desired_goal, info: self._relabelled(own(achieved_goal, desired_goal, info), info)

    def _batch_of(self, observation: Any) -> Arrays:
        return [array[None] for array in self.reward_core.layout.split(as_numpy(observation))]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if is_unmonitored_async_reset() and is_wrapped(self.env, Monitor):
            raise ValueError(ASYNC_EVAL_ERROR)
        observation, info = self.env.reset(seed=seed, options=options)
        self.reward_core.offer_seed(seed)
        self.reward_core.begin(self._batch_of(observation))
        if not self._record_is_open:
            self._paid_return = 0.0
        if self.passthrough:
            return observation, info
        # Recorders such as Minari's require the keys of a step's info after a reset too.
        keys = self.reward_core.keys
        if find_callers().worker:
            keys[-1] = ResumeKey(keys[-1])
        rewards = dict.fromkeys(keys, 0.0)
        return observation, {key: value for key, value in info.items() if key not in rewards} | rewards

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        core, callers = self.reward_core, self._meet_callers()
        if self.passthrough:
            core.pass_over()
            return self.env.step(action)
        given_action = copied(action)  # the env may overwrite it
        variables = core.inner_variables
        observation, env_reward, terminated, truncated, info = self._stepper.step(self.env, variables, action)
        arrival = self._batch_of(observation)
        rewards, table = core.compute_rewards(
            given_action, arrival, arrival, env_reward, _YES if terminated else _NO, _YES, (info,)
        )
        info = remove_inner_values(info, variables)
        info.update(zip(core.keys, table.ravel().tolist(), strict=True))
        self._inform_monitors(callers, env_reward)
        self._paid_return += rewards.item()
        done = terminated or truncated
        self._record_is_open = done and "episode" not in info
        if done and "episode" in info:
            self._close_record(callers, info, self._paid_return)
        if done and callers.worker and core.algorithm is None and core.settings.gamma is None and not self.frozen:
            warnings.warn(UNSEEN_ALGORITHM, stacklevel=1)
        return observation, rewards.item(), terminated, truncated, info
