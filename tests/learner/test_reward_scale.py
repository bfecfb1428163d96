"""The env's reward is divided by one positive scale, and neither its unit nor its offset matters."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, tiny, weights
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Noise

from sb3_kindle.circuit.reward_scale import RewardScale

SEEDS = st.integers(0, 999)
STEPS = np.arange(200)


def fit_scale(rewards, done=None, terminates=False, block_length=50):
    """The scale after ``rewards (T, N)``, which it observes in blocks."""
    done = np.zeros(rewards.shape, bool) if done is None else done
    first = np.roll(done, 1, axis=0)
    scale = RewardScale()
    for start in range(0, len(rewards), block_length):
        block = slice(start, start + block_length)
        scale.observe(rewards[block], first[block], done[block] & terminates, np.ones_like(done[block]))
    return scale


def normalize_rewards(rewards, done, terminates):
    scale = fit_scale(rewards, done, terminates)
    return (rewards - scale.reference) / scale.scale


def draw_steps(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(1.0, size=(200, 3)), rng.random((200, 3)) < 0.05


@given(SEEDS, st.integers(-9, 9), st.booleans())
def test_normalized_rewards_do_not_depend_on_their_unit(seed, exponent, terminates):
    rewards, done = draw_steps(seed)
    expected = normalize_rewards(rewards, done, terminates)
    assert normalize_rewards(rewards * 10.0**exponent, done, terminates) == pytest.approx(expected)


@given(SEEDS, st.floats(-1e4, 1e4))
def test_normalized_rewards_do_not_depend_on_their_offset_where_no_episode_terminates(seed, offset):
    rewards, done = draw_steps(seed)
    expected = normalize_rewards(rewards, done, terminates=False)
    assert normalize_rewards(rewards + offset, done, terminates=False) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("rewards", "terminates", "expected"),
    [
        pytest.param(0.0 * STEPS, True, 1, id="no_reward"),
        pytest.param(7.0 * (STEPS == 99), True, 7, id="one_gain"),
        pytest.param(7.0 * (STEPS == 99) - 3.0 * (STEPS == 199), True, 10, id="gain_and_loss"),
        pytest.param(np.ones(200), True, 19, id="survival"),  # a termination cuts off 0.95 / (1 − 0.95) steps
        pytest.param(-1.0 * (STEPS >= 100), False, (1 - 0.95**100) / 0.05, id="lasting_cost"),
    ],
)
def test_the_scale_is_the_range_of_the_discounted_sums(rewards, terminates, expected):
    assert fit_scale(rewards[:, None], (STEPS % 100 == 99)[:, None], terminates).scale == pytest.approx(expected)


def test_filler_steps_and_nan_rewards_are_left_out():
    rewards = np.array([[1e9], [np.nan], [2.0], [2.0], [5.0]])
    flags = np.zeros((5, 1), bool)
    scale = RewardScale()
    scale.observe(rewards, flags, flags, valid=np.arange(5)[:, None] > 0)
    assert (scale.reference, scale.scale) == (2, 3)


def train_on_transformed_reward(factor, offset):
    env = gym.wrappers.TransformReward(Noise(truncates=True), lambda reward: factor * reward + offset)
    return tiny(env, extrinsic_weight=1).learn(64)


@pytest.fixture(scope="module")
def baseline():
    return train_on_transformed_reward(1, 0)


@pytest.mark.parametrize(("factor", "offset"), [(0.01, 0), (1e6, 0), (1, -10), (100, 1000)])
def test_a_scaled_or_shifted_env_gives_the_same_rewards_and_advantages_after_an_update(factor, offset, baseline):
    buffer = train_on_transformed_reward(factor, offset).rollout_buffer
    assert buffer.rewards == pytest.approx(baseline.rollout_buffer.rewards, abs=1e-4)
    assert buffer.advantages == pytest.approx(baseline.rollout_buffer.advantages, abs=1e-4)


def test_a_unit_that_causes_no_rounding_gives_exactly_the_same_weights(baseline):
    assert th.equal(weights(train_on_transformed_reward(2**-12, 0)), weights(baseline))


@pytest.mark.parametrize("loss", [1e2, 1e6])
def test_a_rare_large_loss_counts_in_full_next_to_small_gains(loss):
    rewards = iter([0.0, 0.0, 0.0, 1.0] * 15 + [0.0, 0.0, 1.0, -loss])
    env = gym.wrappers.TransformReward(Noise(lengths=(999,)), lambda _: next(rewards))
    learned = tiny(env, use_credit=False, **TASK_ONLY).learn(64).rollout_buffer.rewards[:, 0]
    assert learned[-2] > 0
    assert learned[-1] / learned[-2] == pytest.approx(-loss)
