"""How ``BraxEnv`` ends and restarts episodes, on a functional env that counts its steps."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
from agent_tools import is_finite, tiny

jax = pytest.importorskip("jax")
jnp = jax.numpy

from sb3_kindle.integrations.brax_env import BraxEnv  # noqa: E402


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    metrics: dict
    info: dict


class CountingEnv:
    """The observation and the reward are the step count. At ``divergence_step`` they become NaN."""

    action_size = 1

    def __init__(self, divergence_step=-1, terminates=True, **config):
        self.divergence_step = divergence_step
        self.terminates = terminates
        self._config = SimpleNamespace(**config)

    def reset(self, key):
        zero = jnp.zeros(())
        return State(jnp.zeros(1), zero, zero, {"count": zero}, {})

    def step(self, state, action):
        count = state.obs[0] + 1
        count = jnp.where(count == self.divergence_step, jnp.nan, count)
        done = jnp.isnan(count) & self.terminates
        return State(count[None], count, done.astype(float), {"count": count}, {})


def run_episode(env):
    """The rewards of the first env's first episode, and the result of its last step."""
    env.reset(seed=0)
    rewards = []
    while True:
        result = env.step(jnp.zeros((env.num_envs, 1)))
        rewards.append(float(result[1][0]))
        if result[2][0] or result[3][0]:
            return rewards, result


@pytest.mark.parametrize(
    ("config", "keywords", "expected"),
    [
        ({"episode_length": 3}, {}, [1, 2, 3]),
        ({"episode_length": 5, "action_repeat": 2}, {}, [1 + 2, 3 + 4, 5 + 6]),
        ({"episode_length": 6, "action_repeat": 2}, {"action_repeat": 3}, [1 + 2 + 3, 4 + 5 + 6]),
        ({"episode_length": 9, "action_repeat": 2}, {"max_episode_steps": 2}, [1 + 2, 3 + 4]),
    ],
)
def test_episode_length_and_action_repeat_come_from_the_config_unless_given(config, keywords, expected):
    rewards, (observations, _, terminated, _, _) = run_episode(BraxEnv(CountingEnv(**config), 2, **keywords))
    assert rewards == expected
    assert not terminated.any() and not observations.any()


@pytest.mark.parametrize(("action_repeat", "expected"), [(1, [1, 2, 3, 0]), (2, [1 + 2, 3])])
def test_a_termination_in_nan_keeps_the_last_finite_values(action_repeat, expected):
    env = BraxEnv(CountingEnv(divergence_step=4), 2, action_repeat=action_repeat)
    rewards, (observations, _, terminated, _, infos) = run_episode(env)
    assert rewards == expected
    assert terminated.all() and not observations.any()
    assert np.all(infos["final_obs"] == 4 - action_repeat) and np.all(infos["count"] == 4 - action_repeat)


def test_training_continues_after_a_termination_in_nan():
    model = tiny(BraxEnv(CountingEnv(divergence_step=4), 2), extrinsic_weight=1).learn(64)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(6, 4)}
    assert is_finite(model)


def test_nan_without_a_termination_is_an_error():
    with pytest.raises(ValueError, match="finite"):
        tiny(BraxEnv(CountingEnv(divergence_step=4, terminates=False), 2)).learn(64)


def test_an_integer_overflow_in_reset_names_the_other_backend():
    class OverflowingEnv(CountingEnv):
        def reset(self, key):
            return jax.jit(lambda mask: mask)(1 << 36)

    with pytest.raises(ValueError, match='"impl": "jax"'):
        BraxEnv(OverflowingEnv(), 2)
