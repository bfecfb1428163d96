"""The functional JAX envs of Brax and MuJoCo Playground as Gymnasium vector envs."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_kindle import checks

STEPS_PER_DRAW = 100
DEFAULT_EPISODE_LENGTH = 1000


def _select_rows(selected: Any, rows: Any, others: Any) -> Any:
    """``rows`` where ``selected (N,)`` is true, and ``others`` elsewhere. Both have shape ``(N, ...)``."""
    return jnp.where(selected.reshape(-1, *[1] * (rows.ndim - 1)), rows, others)


def _replace_non_finite(terminated: Any, values: Any, replacements: Any) -> Any:
    """Replace NaN and infinity in the rows of ``values (N, ...)`` whose env is ``terminated (N,)``."""
    return _select_rows(terminated, jnp.where(jnp.isfinite(values), values, replacements), values)


def _trace_reset(env: Any) -> Any:
    """The shapes and dtypes of one env's state."""
    try:
        return jax.eval_shape(env.reset, jax.random.PRNGKey(0))
    except OverflowError as error:
        raise ValueError(
            f"{type(env).__name__}.reset overflows an integer ({error}). The Warp backend of mujoco-mjx 4.2.0 does so "
            'for models with certain sensors. Run pip install "mujoco-mjx[warp]<4.2", or load the env with '
            'config_overrides={"impl": "jax"}.'
        ) from error


class BraxEnv(VectorEnv):
    """Steps many copies of an env with ``reset(key)`` and ``step(state, action)``. It takes and gives JAX arrays.

    An env whose episode ends is reset in the same step, and ``infos["final_obs"]`` has the observations from before.
    The state's ``metrics`` are in the infos too. Playground's ``privileged_state`` is for the critic alone.

    :param env: From ``brax.envs.get_environment`` or ``mujoco_playground.registry.load``, without training wrappers.
    :param max_episode_steps: Calls of :meth:`step` after which an episode is truncated. By default it is the
        ``episode_length`` of a Playground env's config, or else 1000, divided by ``action_repeat`` and rounded up.
    :param action_repeat: Steps of ``env`` for each action, whose rewards are summed. By default it is the
        ``action_repeat`` of a Playground env's config, or else 1.
    """

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(
        self, env: Any, num_envs: int, max_episode_steps: int | None = None, action_repeat: int | None = None
    ) -> None:
        self.env = env
        self.num_envs = checks.integer("num_envs", num_envs, 1)
        # Playground has no public accessor for the config that includes a user's overrides.
        config = getattr(env, "_config", None)
        if action_repeat is None:
            action_repeat = getattr(config, "action_repeat", 1)
        self.action_repeat = checks.integer("action_repeat", action_repeat, 1)
        if max_episode_steps is None:
            episode_length = getattr(config, "episode_length", DEFAULT_EPISODE_LENGTH)
            max_episode_steps = math.ceil(episode_length / self.action_repeat)
        self.max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 1)
        state = _trace_reset(env)
        if state.done.ndim or "truncation" in state.info:
            raise ValueError(
                "The env has training wrappers, which hide each episode's last observation. Pass it without them, as "
                "brax.envs.get_environment or mujoco_playground.registry.load gives it."
            )
        boxes = jax.tree.map(lambda values: spaces.Box(-np.inf, np.inf, values.shape), state.obs)
        self.single_observation_space = spaces.Dict(dict(boxes)) if isinstance(boxes, Mapping) else boxes
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.privileged_keys = (
            ["privileged_state"] if isinstance(boxes, Mapping) and "privileged_state" in boxes else []
        )
        self._unbatched_ranks = [leaf.ndim for leaf in jax.tree.leaves(state)]
        self._first_states = jax.jit(jax.vmap(env.reset))
        self._advance = jax.jit(self._step)
        self.states: Any = None

    def _draw_starts(self) -> None:
        """Resetting costs as much as a step, so episodes start from a pool, which is drawn anew now and then."""
        key = jax.random.PRNGKey(self.np_random.integers(2**31))
        # Tied to a device, as an agent's actions are. JAX would compile the step anew once the states had become so.
        key = jax.device_put(key, key.device)
        self._starts = self._first_states(jax.random.split(key, self.num_envs))
        self._steps_since_draw = 0

    def _repeat_actions(self, states: Any, actions: Any) -> tuple[Any, Any]:
        """The states after ``action_repeat`` steps, and the rewards of those steps, shape ``(N, action_repeat)``."""

        def step_once(states: Any, _: None) -> tuple[Any, Any]:
            stepped = jax.vmap(self.env.step)(states, actions)
            return stepped, stepped.reward

        # Unlike scan, a single call allows the dtypes of reset's state to differ from those of step's.
        if self.action_repeat == 1:
            stepped, rewards = step_once(states, None)
            return stepped, rewards[:, None]
        stepped, rewards = jax.lax.scan(step_once, states, length=self.action_repeat)
        return stepped, rewards.T

    def _reset_done(self, done: Any, states: Any, starts: Any, shift: int) -> Any:
        """Replace the state of each ``done`` env with a start. Warp's contact arrays have no env axis, and are kept."""
        leaves, structure = jax.tree.flatten(states)
        merged = [
            _select_rows(done, jnp.roll(start, shift, 0), leaf) if leaf.ndim > unbatched_rank else leaf
            for leaf, start, unbatched_rank in zip(leaves, jax.tree.leaves(starts), self._unbatched_ranks, strict=True)
        ]
        return jax.tree.unflatten(structure, merged)

    def _step(self, states: Any, lengths: Any, actions: Any, starts: Any, shift: int) -> tuple[Any, ...]:
        stepped, rewards = self._repeat_actions(states, actions)
        lengths = lengths + 1
        terminated = stepped.done != 0
        truncated = lengths >= self.max_episode_steps
        done = terminated | truncated
        # Playground terminates an episode whose simulation diverges, and relies on the reset to discard its NaNs.
        rewards = _replace_non_finite(terminated, rewards, 0).sum(axis=1)
        keep_finite = partial(_replace_non_finite, terminated)
        final_observations = jax.tree.map(keep_finite, stepped.obs, states.obs)
        metrics = jax.tree.map(keep_finite, stepped.metrics, states.metrics)
        infos = {**metrics, "final_obs": final_observations, "_final_obs": done}
        return self._reset_done(done, stepped, starts, shift), lengths * ~done, rewards, terminated, truncated, infos

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise ValueError(f"options={options!r} is not valid. This env has none, and resets all its envs at once.")
        super().reset(seed=seed)
        self._draw_starts()
        self.states, self._lengths = self._starts, jnp.zeros_like(self._starts.done, int)
        return self.states.obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self.states is None:
            raise gym.error.ResetNeeded("The env has no states yet. Call reset() before step().")
        self._steps_since_draw += 1
        if self._steps_since_draw >= min(self.max_episode_steps, STEPS_PER_DRAW):
            self._draw_starts()
        shift = self.np_random.integers(self.num_envs, dtype=np.int32)
        self.states, self._lengths, *outcome = self._advance(self.states, self._lengths, actions, self._starts, shift)
        return self.states.obs, *outcome
