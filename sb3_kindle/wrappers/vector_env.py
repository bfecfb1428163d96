"""The circuit round a Gymnasium vector env."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from sb3_kindle.arrays import as_kind, as_numpy, cast, copied, flat_space, library_of
from sb3_kindle.collect.autoreset import Autoreset
from sb3_kindle.collect.batch_step import BatchStepper
from sb3_kindle.collect.isaac import as_vector_env
from sb3_kindle.collect.single_step import remove_inner_values
from sb3_kindle.wrappers.core import RewardCore
from sb3_kindle.wrappers.settings import WrapperSettings
from sb3_kindle.wrappers.shell import RewardShell


class VectorIntrinsicReward(RewardShell, VectorWrapper):
    """Replaces a vector env's rewards with those of one circuit, which all its envs share.

    It serves all three autoreset modes. The filler step with which the default mode resets earns and teaches nothing.
    If the env gives torch tensors or JAX arrays, so does the wrapper, and it computes on their device.

    :param keywords: As for :class:`IntrinsicRewardWrapper`; see :class:`WrapperSettings`. It adds no monitor.
    """

    def __init__(self, env: VectorEnv, **keywords: Any) -> None:
        if not isinstance(env := as_vector_env(env), VectorEnv):
            raise ValueError(
                f"env={env!r} is not a Gymnasium vector env. Pass gym.make_vec(...), or use IntrinsicRewardWrapper "
                "for one env and VecIntrinsicReward for a VecEnv."
            )
        settings = WrapperSettings.from_keywords(type(self).__name__, keywords)
        VectorWrapper.__init__(self, env)
        space, action_space = flat_space(env.single_observation_space), env.single_action_space
        self.reward_core = RewardCore(settings, env, space, space, action_space, n_envs=env.num_envs)
        self._autoreset = Autoreset(env)
        self._stepper = BatchStepper()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.reward_core.late_checks.settle()
        # Read first, because Gymnasium takes the mask out of the options.
        mask = as_numpy((options or {}).get("reset_mask"))
        observation, infos = self.env.reset(seed=seed, options=options)
        seen = self._autoreset.begin(observation, mask)
        self.reward_core.offer_seed(seed[0] if isinstance(seed, (list, tuple)) else seed)
        self.reward_core.begin(self.reward_core.layout.split(seen), mask)
        if self.passthrough:
            return observation, infos
        # Recorders such as Minari's require the keys of a step's infos after a reset too.
        table = np.zeros((len(self.reward_core.keys), self.num_envs), np.float32 if self._autoreset.kind else float)
        return observation, self._add_rewards(infos, table, np.ones(self.num_envs, bool) if mask is None else mask)

    def _add_rewards(self, infos: dict[str, Any], table: Any, is_given: Any) -> dict[str, Any]:
        """A copy of ``infos`` with each row of ``table``, and with Gymnasium's flags for the envs that have a value."""
        infos = remove_inner_values(infos, self.reward_core.inner_variables)
        for key, values in zip(self.reward_core.keys, table, strict=True):
            infos[key] = as_kind(copied(values), self._autoreset.kind)
            infos[f"_{key}"] = as_kind(copied(is_given), self._autoreset.kind)
        return infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        core, kind = self.reward_core, self._autoreset.kind
        self._meet_callers()
        given_actions = self._autoreset.copy(actions)  # the env may overwrite them
        env = self.env if self.passthrough else self._stepper.prepare_step(self.env, core.inner_variables)
        result = env.step(actions)
        step = self._autoreset.arrive(result)
        if self.passthrough:
            core.pass_over()
            return result
        rewards, table = core.compute_rewards(
            given_actions,
            step.observation,
            step.observation,
            library_of(step.valid).where(step.valid, step.rewards, 0.0),
            step.terminated,
            step.valid,
            step.infos,
            step.observed,
        )
        if self._autoreset.mode is AutoresetMode.SAME_STEP and (kind or step.done.any()):
            core.begin(core.layout.split(step.following), step.done)
        if kind:
            rewards, table = cast(rewards, np.float32), cast(table, np.float32)
        infos = self._add_rewards(result[4], table, step.valid)
        return result[0], as_kind(rewards, kind), result[2], result[3], infos

    def close(self, **keywords: Any) -> None:
        self.env.close(**keywords)
        self.reward_core.late_checks.settle()
