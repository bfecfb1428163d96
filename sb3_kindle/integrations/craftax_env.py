"""Craftax-Classic as a Gymnasium vector env that gives JAX arrays."""

from functools import cache, partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from craftax.craftax_classic.constants import Achievement
from craftax.craftax_env import make_craftax_env_from_params
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_kindle import checks
from sb3_kindle.integrations.crafter_rules import NEEDS, VITALS


@cache
def _game(*, pixels: bool) -> tuple[Any, Any]:
    """The rules and their parameters. Craftax reports its time limit as a death, so that is put out of reach."""
    game = make_craftax_env_from_params(classic=True, symbolic=not pixels, auto_reset=False)
    return game, game.default_params.replace(max_timesteps=np.iinfo(np.int32).max)


@partial(jax.jit, static_argnames="n_envs")
def _blank_states(n_envs: int) -> Any:
    """Zeros in the shape of the game's state, with a leading axis of envs."""
    game, params = _game(pixels=False)
    _, state = jax.eval_shape(partial(game.reset_env, params=params), jax.random.key(0))
    return jax.tree.map(lambda row: jnp.zeros((n_envs, *row.shape), row.dtype), state)


# On a GPU each turn of a loop waits for the host, which took 4 of a step's 10 ms.
UNROLLED = {"xla_gpu_enable_while_loop_unrolling": "WHILE_LOOP_UNROLLING_FULL_UNROLL"}


@partial(jax.jit, donate_argnames="states", compiler_options=UNROLLED)
def _step(states: Any, actions: Any, seed: int) -> tuple[Any, Any, Any]:
    """Step all envs. Observing is left out, so that both kinds of env share this, which is slow to compile."""
    (game, params), keys = _game(pixels=False), jax.random.split(jax.random.key(seed), len(actions))
    _, states, rewards, dead, _ = jax.vmap(partial(game.step_env, params=params))(keys, states, actions)
    return states, rewards, dead


@partial(jax.jit, static_argnames="pixels", donate_argnames="states")
def _observe_and_restart(states: Any, dead: Any, most_steps: int, seed: int, pixels: bool) -> tuple[Any, ...]:
    """Give each env whose episode has ended a new world. Under ``vmap``, every env would pay for one at every step.

    :return: The states, the observations, ``terminated``, ``truncated`` and the infos.
    """
    game, params = _game(pixels=pixels)
    truncated = states.timestep >= most_steps
    done = dead | truncated

    def observe(state: Any) -> Any:
        """Pictures come as bytes, which SB3's CNN expects and a buffer holds four times as many of."""
        return jnp.round(255 * game.get_obs(state)).astype(jnp.uint8) if pixels else game.get_obs(state)

    def restart(number: int, batch: Any) -> Any:
        _, state = game.reset_env(jax.random.fold_in(jax.random.key(seed), number), params)
        return jax.tree.map(lambda rows, row: rows.at[ended[number]].set(row), batch, (state, observe(state)))

    finals, (ended,) = jax.vmap(observe)(states), done.nonzero(size=len(done))
    last = _vitals(states) | {"achievements": {a.name.lower(): states.achievements[:, a.value] for a in Achievement}}
    states, observations = jax.lax.fori_loop(0, done.sum(), restart, (states, finals))
    infos = _vitals(states) | {"final_obs": finals, "_final_obs": done, "final_info": last, "_final_info": done}
    return states, observations, dead, truncated, infos


def _vitals(states: Any) -> dict[str, Any]:
    return {name: getattr(states, f"player_{name}") for name in VITALS}


class CraftaxClassic(VectorEnv):
    """All envs step together. One whose episode ends is reset in the same step, to a world of its own.

    It takes JAX or NumPy arrays, and gives JAX arrays. The infos hold the four vitals by name. Where an episode ended,
    ``final_obs`` is its true last observation, and ``final_info`` has its last vitals and its ``achievements``.

    :param pixels: Observe pictures of 63×63 bytes in three colours, rather than 1,345 values.
    :param max_episode_steps: After these an episode is truncated. Death terminates it.
    """

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    homeostatic_variables = NEEDS

    def __init__(self, num_envs: int = 1, pixels: bool = False, max_episode_steps: int = 10_000) -> None:
        self.num_envs, self.pixels = checks.integer("num_envs", num_envs, 1), checks.flag("pixels", pixels)
        self.max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 1)
        game, params = _game(pixels=self.pixels)
        shape = game.observation_space(params).shape
        self.single_observation_space = spaces.Box(0, 255, shape, np.uint8) if pixels else spaces.Box(0, 1, shape)
        self.single_action_space = spaces.Discrete(game.num_actions)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        #: Craftax's state, with a leading axis of envs.
        self.states: Any = None

    def _seed(self) -> int:
        return int(self.np_random.integers(2**31))

    def _restart(self, states: Any, dead: Any) -> list[Any]:
        self.states, *rest = _observe_and_restart(states, dead, self.max_episode_steps, self._seed(), self.pixels)
        return rest

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise ValueError(f"options={options!r} is not valid. This env has none, and resets all its envs at once.")
        super().reset(seed=seed)
        dead = jnp.ones(self.num_envs, bool)
        # Tied to a device, as an agent's actions are. JAX would compile anew once the states had become so.
        observations, *_, infos = self._restart(*jax.device_put((_blank_states(self.num_envs), dead), dead.device))
        return observations, {name: infos[name] for name in VITALS}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self.states is None:
            raise gym.error.ResetNeeded("The env has no worlds yet. Call reset() before step().")
        actions = actions if isinstance(actions, jax.Array) else np.asarray(actions)
        # Craftax would take any other number for doing nothing. Reading those on a GPU would mean waiting for it.
        on_gpu = isinstance(actions, jax.Array) and any(device.platform != "cpu" for device in actions.devices())
        if (np.zeros(actions.shape, actions.dtype) if on_gpu else np.asarray(actions)) not in self.action_space:
            raise ValueError(f"actions={actions!r} is not valid. Give each env one of {self.single_action_space}.")
        actions = jax.device_put(actions, self.states.timestep.device).astype(jnp.int32)
        states, rewards, dead = _step(self.states, actions, self._seed())
        observations, terminated, truncated, infos = self._restart(states, dead)
        return observations, rewards, terminated, truncated, infos
