"""The circuit round an SB3 VecEnv."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, VecNormalize, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_kindle.arrays import as_numpy, copied
from sb3_kindle.collect.call_stack import is_unmonitored_async_reset
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.config import WEIGHT_KEYS
from sb3_kindle.wrappers.core import RewardCore
from sb3_kindle.wrappers.settings import WrapperSettings
from sb3_kindle.wrappers.shell import ASYNC_EVAL_ERROR, RewardShell, create_keyword_property


def _has_monitor(venv: VecEnv) -> bool:
    if is_vecenv_wrapped(venv, VecMonitor):
        return True
    try:
        return venv.env_is_wrapped(Monitor)[0]
    except AttributeError:  # as from Procgen's env, which has no single envs
        return False


class VecIntrinsicReward(RewardShell, VecEnvWrapper):
    """Replaces a VecEnv's rewards with those of one circuit, which all its envs share.

    :param keywords: As for :class:`IntrinsicRewardWrapper`; see :class:`WrapperSettings`.
    """

    def __init__(self, venv: VecEnv, **keywords: Any) -> None:
        if not isinstance(venv, VecEnv):
            raise ValueError(
                f"venv={venv!r} is not an SB3 VecEnv. Pass make_vec_env(...), or use IntrinsicRewardWrapper for one "
                "env and VectorIntrinsicReward for a Gymnasium vector env."
            )
        if is_vecenv_wrapped(venv, VecNormalize):
            raise ValueError(
                "VecIntrinsicReward cannot go outside VecNormalize: off-policy algorithms store the reward from "
                "beneath VecNormalize, and would never see the drives. Use VecNormalize(VecIntrinsicReward(env))."
            )
        settings = WrapperSettings.from_keywords(type(self).__name__, keywords)
        with suppress(NotImplementedError):  # VecMonitor cannot wrap an env whose env_is_wrapped raises this
            if settings.monitor and not _has_monitor(venv):
                venv = VecMonitor(venv)
        self._env_reader = reader = EnvReader(venv)
        env_spaces = (venv.observation_space, reader.raw_layout.space, venv.action_space)
        self.reward_core = RewardCore(settings, reader.raw_env, *env_spaces, n_envs=venv.num_envs)
        self._paid_returns = np.zeros(venv.num_envs)
        VecEnvWrapper.__init__(self, venv)
        # These properties have no value, and VecEnvWrapper passes a lookup on only for a name that is not listed here.
        del self.class_attributes["model"]
        del self.class_attributes["monitor"]

    def _set_seed(self, seed: int | None = None) -> Sequence[int | None]:
        self.reward_core.offer_seed(seed)
        return self.venv.seed(seed)

    # VecEnv's method has the name of a keyword, and an assignment must not replace it.
    seed = create_keyword_property("seed", attrgetter("_set_seed"))

    def reset(self) -> Any:
        if is_unmonitored_async_reset() and _has_monitor(self.venv):
            raise ValueError(ASYNC_EVAL_ERROR)
        observation = self.venv.reset()
        self._env_reader.begin(observation)
        self.reward_core.begin(self.reward_core.layout.split(as_numpy(observation)))
        self._paid_returns[:] = 0.0
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        self._pending_actions = actions

    def step_wait(self) -> Any:
        core, actions, callers = self.reward_core, self._pending_actions, self._meet_callers()
        if self.passthrough:
            core.pass_over()
            return self.venv.step(actions)
        given_actions = copied(actions)  # the env may overwrite them
        step = self._env_reader.step(actions, core.steps, bool(self.extrinsic_weight), core.inner_variables, self.venv)
        observation, env_rewards, dones, infos = step.result
        observed = True if step.observed.all() else step.observed
        rewards, table = core.compute_rewards(
            given_actions, step.arrival, step.raw, env_rewards, step.terminated, step.valid, infos, observed
        )
        if len(step.ended):
            core.begin(step.following, np.asarray(dones, bool))
        # New dicts, since a simulator may give all its envs the same one.
        keys = core.keys
        infos = [info | dict(zip(keys, row, strict=True)) for info, row in zip(infos, table.T.tolist(), strict=True)]
        self._inform_monitors(callers, env_rewards)
        self._paid_returns += rewards
        for env_index in step.ended.tolist():
            if "episode" in infos[env_index]:
                self._close_record(callers, infos[env_index], self._paid_returns[env_index])
                self._paid_returns[env_index] = 0.0
        return observation, rewards.astype(np.float32), dones, infos

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        answers = self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        if method_name != "compute_reward":
            return answers
        return [self._relabelled(rewards, args[2] if len(args) > 2 else kwargs.get("info")) for rewards in answers]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if attr_name not in WEIGHT_KEYS:
            return self.venv.set_attr(attr_name, value, indices)
        if indices is not None:
            raise ValueError(f"{attr_name} is shared by all the envs of a VecIntrinsicReward. Leave indices out.")
        setattr(self, attr_name, value)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # A VecMonitor that is put outside asks this, and then warns that it overwrites the env's own returns.
        monitored = wrapper_class is Monitor and is_vecenv_wrapped(self.venv, VecMonitor)
        return [monitored or wrapped for wrapped in self.venv.env_is_wrapped(wrapper_class, indices)]

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        # VecNormalize has attributes of these names too, which wrappers further out must still be able to reach.
        if already_found and name in ("save", "load", "gamma"):
            return self.venv.getattr_depth_check(name, already_found)
        return super().getattr_depth_check(name, already_found)
