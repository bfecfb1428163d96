"""Learning does not depend on units, offsets or early outliers."""

import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, tiny
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Noise, Parity

from sb3_kindle import config, score
from sb3_kindle.layout import Layout
from sb3_kindle.models.standardiser import Standardiser

SIGNS = th.tensor([-1.0, 1.0]).repeat(128)[:, None]  # of mean 0 and std 1


def standardiser(*batches):
    layer = Standardiser(Layout(spaces.Box(-np.inf, np.inf, (1,))).fields[0])
    for batch in batches:
        layer.observe(batch)
    return layer


@given(st.integers(-12, 12), st.floats(-1000, 1000))
def test_standardised_values_do_not_depend_on_unit_or_offset(exponent, offset):
    values = (SIGNS + offset) * 10.0**exponent
    assert th.allclose(standardiser(values, values)(values), SIGNS, atol=1e-3)


@pytest.mark.parametrize("n_outliers", [1, 20, 100, 256])
@pytest.mark.parametrize("size", [1e3, 1e8])
def test_huge_first_observations_are_forgotten(n_outliers, size):
    first = th.cat([SIGNS[:n_outliers] * size, SIGNS[n_outliers:]])
    assert th.allclose(standardiser(first, *[SIGNS] * 40)(SIGNS), SIGNS, atol=0.3)


def test_an_offset_that_stays_replaces_the_statistics():
    layer = standardiser(*[SIGNS] * 100, *[SIGNS + 1e4] * (config.SHIFT_STEPS // len(SIGNS)))
    assert th.allclose(layer(SIGNS + 1e4), SIGNS, atol=1e-2)


def test_a_value_that_settles_late_in_life_keeps_its_scale():
    layer = standardiser(*[SIGNS] * 16, *[SIGNS / 1e4] * 48)
    assert layer(SIGNS).max() == pytest.approx(2)  # a quarter of the life had variance 1


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1, 1e4)])
def test_a_cue_is_learned_in_any_units(unit, offset):
    model = tiny(Parity(unit, offset), n_steps=128, n_epochs=4, gamma=0.5, **TASK_ONLY).learn(512)
    assert score(model, Parity(unit, offset), 2) == 10


def test_no_entropy_bonus_widens_sigma_beyond_half_the_range():
    model = tiny(Noise(action_space=spaces.Box(-3, 3, (2,))), ent_coef=10, learning_rate=0.1).learn(256)
    assert model.policy.log_std.exp().tolist() == pytest.approx([3, 3])


def test_action_bounds_of_1e10_give_the_same_run_as_no_bounds():
    envs = [Noise(action_space=spaces.Box(-bound, bound, (2,))) for bound in (1e10, np.inf)]
    for env in envs:
        tiny(env).learn(64)
    assert np.array_equal(envs[0].taken, envs[1].taken)
    assert np.std(envs[0].taken) == pytest.approx(0.7, rel=0.25)


@pytest.mark.parametrize("bound", [1.0, 1000.0, 1e10])
@pytest.mark.parametrize("std", [0.01, 3.0])
def test_log_std_init_is_in_use_even_below_the_entropy_floor_or_above_half_the_range(bound, std):
    env = Noise(action_space=spaces.Box(-bound, bound, (2,)))
    policy = tiny(env, learning_rate=0.0, policy_kwargs={"log_std_init": np.log(std)}).learn(32).policy
    stds = policy.get_distribution(th.zeros(1, 3)).distribution.stddev
    assert stds[0].tolist() == pytest.approx([std, std], rel=1e-3)
