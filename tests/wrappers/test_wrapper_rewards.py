import json
import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from wrapper_fixtures import KEYS, NO_WEIGHTS, WEIGHTS, Noise, Tally, cartpole, column, live, same

from sb3_kindle import IntrinsicRewardWrapper, Kindle, VecIntrinsicReward, VectorIntrinsicReward

HEAT = {"name": "heat", "target": 0, "tolerance": 0.25, "scale": 0.5, "info_key": "heat"}


@pytest.mark.parametrize("weight", [0.0, 2.5])
def test_the_env_reward_is_added_as_it_is(weight):
    rewards, infos = live(cartpole(extrinsic_weight=weight), 60)
    assert all(type(info[key]) is float for info in infos for key in KEYS)
    assert (column(infos, "reward_extrinsic") == 1).all()
    np.testing.assert_allclose(rewards, column(infos, "reward_intrinsic") + weight)
    np.testing.assert_array_equal(column(infos, "reward_intrinsic"), live(cartpole(), 60)[0])


def test_novelty_of_one_state_is_one_over_root_n():
    _, infos = live(IntrinsicRewardWrapper(Noise(spaces.Discrete(1)), **WEIGHTS), 30)
    np.testing.assert_allclose(column(infos, "reward_novelty"), np.arange(1, 31) ** -0.5)


def test_an_unhealthy_ending_is_charged_and_a_time_limit_is_not():
    keywords = NO_WEIGHTS | {"homeostatic_weight": 1, "homeostasis": [HEAT], "gamma": 0.9}
    dying, _ = live(IntrinsicRewardWrapper(Noise(length=3), **keywords), 3)
    limited, _ = live(IntrinsicRewardWrapper(gym.wrappers.TimeLimit(Noise(), 3), **keywords), 3)
    assert limited.tolist() == [-0.5] * 3
    assert dying[-1] < -0.5 / (1 - 0.9)


def test_surprise_fades_in_a_deterministic_world():
    _, infos = live(IntrinsicRewardWrapper(gym.make("Kindle/RandomWalk-v0"), **WEIGHTS, seed=0), 6000)
    surprise = column(infos, "reward_surprise")
    assert surprise[-500:].mean() < 0.5 * surprise[:200].mean()


@pytest.mark.parametrize(("cells", "built"), [("digest", False), ("latent", True)])
def test_networks_exist_only_for_a_drive_that_needs_them(cells, built):
    env = cartpole(surprise_weight=0, circuit_kwargs={"novelty_cells": cells})
    assert live(env, 40)[1][0]["reward_novelty"] == 1
    assert (env.reward_core.learner is not None) == built


def test_a_frozen_wrapper_pays_and_changes_nothing():
    env = cartpole(circuit_kwargs={"drives": [Tally()]})
    live(env, 100)
    env.freeze()
    before = env.state_dict()
    rewards, _ = live(env, 100, seed=1)
    assert rewards.std() > 0
    assert same(before, env.state_dict())
    env.freeze(False)
    live(env, 1)
    assert env.diagnostics()["life_steps"] == 101


def frozen_in_a_new_state(weights, **keywords):
    """A wrapper that has lived in eight states, frozen before episodes that all stay in a ninth."""
    env = IntrinsicRewardWrapper(Noise(spaces.Discrete(9), length=1000), **NO_WEIGHTS | weights, seed=0, **keywords)
    env.unwrapped.observation_space = spaces.Discrete(8)
    live(env, 300)
    env.unwrapped.observation_space = spaces.Discrete(1, start=8)
    env.freeze()
    return env


def test_frozen_novelty_fades_within_an_episode_and_returns_with_the_next():
    env = frozen_in_a_new_state({"novelty_weight": 1})
    before, (rewards, infos) = env.state_dict(), live(env, 30)
    np.testing.assert_allclose(column(infos, "reward_novelty"), np.arange(1, 31) ** -0.5)
    # Only the first visit is rewarded. It is centred by the frozen fraction of first visits, which is 8 / 300.
    assert rewards[0] > 0
    np.testing.assert_allclose(rewards[1:], -rewards[0] * 8 / 292)
    np.testing.assert_array_equal(live(env, 30)[0], rewards)
    assert same(before, env.state_dict())


def test_frozen_surprise_fades_within_an_episode():
    env = frozen_in_a_new_state({"surprise_weight": 1})
    env.unwrapped.action_space = spaces.Discrete(1)
    env.reward_core.learner.predictor.world_model.predicted_error.register_forward_hook(lambda *call: 0 * call[-1] - 50)
    uncentred = live(env, 30)[0] + env.reward_core.circuit.means[0, 0]
    assert uncentred[0] > 0
    np.testing.assert_allclose(uncentred / uncentred[0], np.arange(1, 31) ** -0.5, rtol=1e-4)


def test_frozen_order_reads_as_it_would_unfrozen_and_each_episode_starts_alike():
    keywords = {"circuit_kwargs": {"recent_window": 4, "reference_window": 16}}
    env, twin = (frozen_in_a_new_state({"order_weight": 1}, **keywords) for _ in range(2))
    twin.freeze(False)
    before, expected = env.state_dict(), column(live(twin, 20)[1], "reward_order")
    assert expected[3] > 0.5 and expected[-1] == pytest.approx(0, abs=1e-9)
    for _ in range(2):
        np.testing.assert_array_equal(column(live(env, 20)[1], "reward_order"), expected)
    assert same(before, env.state_dict())


def test_passthrough_leaves_the_env_alone_until_it_is_activated():
    env = cartpole(passthrough=True)
    rewards, infos = live(env, 3)
    assert (rewards == 1).all() and infos == [{}] * 3 and env.diagnostics()["life_steps"] == 0
    env.activate()
    assert env.step(0)[4]["reward_surprise"] == 0
    assert env.step(0)[4]["reward_surprise"] > 0


def test_an_own_drive_is_paid_and_reported():
    env = cartpole(**NO_WEIGHTS, circuit_kwargs={"drives": [Tally(0.5)]})
    rewards, infos = live(env, 3)
    assert column(infos, "reward_tally").tolist() == [1, 2, 3]
    assert rewards.tolist() == [0.5, 1, 1.5]
    assert env.diagnostics()["reward_tally"] == 2


@pytest.mark.parametrize("seed", [None, 3])
def test_global_generators_are_left_alone(seed):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], th.get_rng_state()

    before = states()
    live(cartpole(seed=seed), 100)
    assert same(before, states())


def test_it_learns_the_same_inside_inference_mode():
    with th.inference_mode():
        rewards, _ = live(cartpole(), 100)
    np.testing.assert_array_equal(rewards, live(cartpole(), 100)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("inner", [lambda env: env, Monitor])
def test_both_env_checkers_pass_and_the_spec_recreates_the_wrapper(inner, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = IntrinsicRewardWrapper(inner(gym.make("Kindle/GridWorld-v0")), novelty_weight=0.25, seed=0)
    gymnasium_check_env(env)
    sb3_check_env(env)
    assert gym.make(env.spec).reward_core.circuit.config.novelty_weight == 0.25


def test_the_stock_table_serves_every_wrapper_and_an_agent_outside_one():
    users = [
        cartpole(),
        VecIntrinsicReward(make_vec_env("CartPole-v1", 2), **WEIGHTS),
        VectorIntrinsicReward(gym.make_vec("CartPole-v1", 2), **WEIGHTS),
        Kindle("MlpPolicy", cartpole(), homeostatic_weight=1),
    ]
    for user in users:
        assert user.diagnostics()["homeostatic_variables"] == ["pole_angle", "cart_position"]


@pytest.mark.parametrize(
    ("fault", "field"),
    [
        ({"observation": np.float32([0, np.nan, 0])}, r"observation\[1\]"),
        ({"reward": np.inf}, "reward"),
        ({"heat": np.nan}, "'heat'"),
    ],
)
def test_a_value_that_is_not_finite_is_refused_before_anything_changes(fault, field):
    env = IntrinsicRewardWrapper(Noise(length=100), **WEIGHTS, extrinsic_weight=1, homeostasis=[HEAT])
    live(env, 40)
    before, env.unwrapped.once = env.state_dict(), fault
    with pytest.raises(ValueError, match=f" 0 gave .*{field}.* at step 40"):
        env.step(0)
    assert same(before, env.state_dict())
    assert np.isfinite([env.step(0)[1] for _ in range(50)]).all()


def test_an_unused_env_reward_may_be_nan():
    env = IntrinsicRewardWrapper(Noise())
    env.unwrapped.once = {"reward": np.nan}
    assert np.isfinite(live(env, 3)[0]).all()
    assert json.loads(json.dumps(env.diagnostics(), allow_nan=False))["reward_extrinsic"] == 1


@pytest.mark.parametrize("size", [1e6, 1e20])
@pytest.mark.parametrize("drive", ["surprise_weight", "novelty_weight"])
def test_one_outlier_does_not_blunt_later_rewards(size, drive):
    spreads = []
    for fault in ({}, {"observation": np.float32([size, 0, 0])}):
        env = IntrinsicRewardWrapper(Noise(), **NO_WEIGHTS | {drive: 1}, seed=0)
        live(env, 200)
        env.unwrapped.once = fault
        spreads.append(live(env, 500, seed=1)[0][100:].std())
    assert spreads[1] == pytest.approx(spreads[0], rel=0.3)


def test_yaml_gives_the_same_rewards_as_python():
    text = """
    novelty_weight: 3e-4
    gamma: 9e-1
    seed: 1e1
    homeostasis: [{name: pole, target: 0, tolerance: 5e-2, index: 2}]
    circuit_kwargs: {count_capacity: 1e3, drives: [{wrapper_fixtures.Tally: {weight: 1e-3}}]}
    """
    expected = cartpole(
        novelty_weight=3e-4,
        gamma=0.9,
        seed=10,
        homeostasis=[{"name": "pole", "target": 0, "tolerance": 0.05, "index": 2}],
        circuit_kwargs={"count_capacity": 1000, "drives": [Tally(1e-3)]},
    )
    np.testing.assert_array_equal(live(cartpole(**yaml.safe_load(text)), 50)[0], live(expected, 50)[0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"novelty_wieght": 1}, "Did you mean 'novelty_weight'"),
        ({"circuit_kwargs": {"recent_windw": 8}}, "Did you mean 'recent_window'"),
        ({"gamma": 2}, "gamma=2"),
        ({"frozen": "false"}, "frozen='false'"),
        ({"seed": -1}, "seed=-1"),
        ({"model": 3}, "model=3"),
    ],
)
def test_a_bad_setting_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        cartpole(**keywords)


def test_the_wrong_kind_of_env_is_sent_to_the_right_wrapper():
    with pytest.raises(ValueError, match="VecIntrinsicReward"):
        IntrinsicRewardWrapper(make_vec_env("CartPole-v1"))
    for wrapper in (VecIntrinsicReward, VectorIntrinsicReward):
        with pytest.raises(ValueError, match="IntrinsicRewardWrapper"):
            wrapper(Noise())
