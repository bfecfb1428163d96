from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import make_circuit, make_steps, reloaded, step_values, tiny
from gymnasium import spaces, wrappers
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toy_envs import Counter, Noise

from sb3_kindle import HomeostaticVariable, IntrinsicRewardWrapper, Kindle
from sb3_kindle.circuit.needs import as_variables, stock_needs

BAND = {"name": "count", "target": 1, "tolerance": 1, "scale": 2}
# The counter's 0..5, as felt through that band.
DEVIATIONS = [0, 0, 0, -0.5, -1, -1.5]
STACKS = {
    "normalised": lambda env: VecNormalize(env, clip_obs=0.1),
    "stacked": lambda env: VecFrameStack(env, 3),
    "normalised_then_stacked": lambda env: VecFrameStack(VecNormalize(env), 3),
    "stacked_then_normalised": lambda env: VecNormalize(VecFrameStack(env, 3)),
}


def names(env, **settings):
    return tiny(env, **settings).diagnostics()["homeostatic_variables"]


def hungry_cartpole():
    env = gym.make("CartPole-v1")
    env.unwrapped.homeostatic_variables = [HomeostaticVariable("hunger", 0, 1, index=1)]
    return env


@pytest.mark.parametrize(
    "source",
    [
        {"index": 0},
        {"info_key": "count"},
        {"read": lambda observation: observation[0]},
        {"read": lambda observation, info: info["count"]},
    ],
    ids=["index", "info_key", "read_observation", "read_info"],
)
@pytest.mark.parametrize("form", [dict, HomeostaticVariable])
def test_each_source_reads_the_state_that_the_step_led_to(source, form):
    model = tiny(Counter(), homeostasis=[form(**BAND, **source)], n_steps=12)
    assert step_values(model, 12, "reward_homeo")[:, 0] == pytest.approx(DEVIATIONS * 2)


def test_an_index_can_be_a_path_into_a_dict():
    space = spaces.Dict(a=spaces.Discrete(3), body=spaces.Box(np.float32([0, 4]), np.float32([1, 4.0001])))
    model = tiny(Noise(space), "MultiInputPolicy", homeostasis=[BAND | {"index": ["body", 1]}])
    assert step_values(model, 32, "reward_homeo") == pytest.approx(-1, abs=1e-3)


def test_the_user_comes_before_the_env_and_the_env_before_the_table():
    assert names("CartPole-v1") == ["pole_angle", "cart_position"]
    assert names(hungry_cartpole()) == ["hunger"]
    assert names(hungry_cartpole(), homeostasis=[BAND | {"index": 0}]) == ["count"]
    assert names(hungry_cartpole(), homeostasis=[]) == []


@pytest.mark.parametrize("env_id", ["MountainCar-v0", "Acrobot-v1", "Pendulum-v1", "Taxi-v4"])
def test_the_table_never_says_where_the_goal_is(env_id):
    assert names(env_id) == []


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformObservation(env, lambda values: values[::-1].copy(), env.observation_space),
        lambda env: wrappers.FrameStackObservation(env, 2),
        wrappers.NormalizeObservation,
    ],
    ids=["reversed", "stacked", "normalised"],
)
@pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), hungry_cartpole], ids=["table", "env"])
def test_an_index_is_read_beneath_a_wrapper_that_rearranges_the_observation(wrap, make):
    def deviations(env):
        """Of a policy that ignores what it sees."""
        model = tiny(env, learning_rate=0.0)
        model.policy.action_net.output.weight.data.zero_()
        return step_values(model, 32, "reward_homeo")

    assert deviations(make()).min() < 0
    assert deviations(wrap(make())) == pytest.approx(deviations(make()))


@pytest.mark.parametrize("stack", STACKS)
def test_a_band_keeps_its_raw_meaning_beneath_vec_wrappers(stack):
    model = tiny(STACKS[stack](make_vec_env(Counter, 2)), homeostasis=[BAND | {"index": 0}], n_steps=6)
    assert step_values(model, 36, "reward_homeo")[:, 1] == pytest.approx(DEVIATIONS * 3)


@pytest.mark.parametrize("stack", STACKS)
def test_the_table_applies_beneath_vec_wrappers(stack):
    assert names(STACKS[stack](make_vec_env("CartPole-v1"))) == ["pole_angle", "cart_position"]


@pytest.mark.parametrize("stack", STACKS)
def test_one_raw_state_keeps_one_count_while_the_statistics_drift(stack):
    bare, wrapped = (tiny(wrap(make_vec_env(Counter))) for wrap in (lambda env: env, STACKS[stack]))
    assert np.array_equal(*(step_values(model, 96, "reward_novelty") for model in (bare, wrapped)))


def test_a_read_function_is_called_while_the_env_is_still_in_that_state():
    env = Noise(lengths=(999,))
    model = tiny(env, homeostasis=[{"name": "age", "target": 0, "tolerance": 0, "read": lambda _: env.time}], n_steps=4)
    assert step_values(model, 4, "reward_homeo")[:, 0].tolist() == [-1, -2, -3, -4]


def test_training_says_once_which_signals_drive_it(capsys):
    tiny(order_weight=0.0, verbose=1).learn(64, log_interval=None).learn(32, log_interval=None)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "driven by" in line]
    assert all(word in line for word in ("surprise", "novelty", "pole_angle", "cart_position"))
    assert "order" not in line
    assert "env's reward" not in line


def raw_homeostasis(variable, values):
    needs = np.reshape(values, (-1, 1, 1)).astype(float)
    steps = make_steps(needs.repeat(4, axis=2), needs=needs)
    return make_circuit(spaces.Box(-99, 99, (4,)), [variable]).compute_rewards(steps).raw[2, :, 0]


@pytest.mark.parametrize(
    ("band", "deviations", "text"),
    [
        ({"low": 2}, [2, 1, 0, 0, 0, 0], "count >= 2"),
        ({"high": "3", "scale": 2}, [0, 0, 0, 0, 0.5, 1], "count <= 3"),
        ({"low": 0, "scale": 2}, [0] * 6, "count >= 0"),
        ({"low": 2, "high": 3}, [4, 2, 0, 0, 2, 4], "count = 2.5 ± 0.5"),
    ],
)
@pytest.mark.parametrize("form", [dict, HomeostaticVariable])
def test_a_band_by_its_edges_hurts_only_beyond_those_that_it_has(band, deviations, text, form):
    model = reloaded(tiny(Counter(), homeostasis=[form(name="count", index=0, **band)], n_steps=6), Counter())
    assert (-step_values(model, 6, "reward_homeo")[:, 0]).tolist() == deviations
    assert text in model.tasks.current.circuit.describe()


@given(st.floats(-9, 9), st.floats(0.01, 3), st.integers(0, 999))
def test_two_one_sided_needs_add_up_to_the_two_sided_one(target, tolerance, seed):
    values = np.random.default_rng(seed).uniform(-15, 15, 50)
    low, high = target - tolerance, target + tolerance
    middle, edges, above, below = (
        raw_homeostasis(HomeostaticVariable("heat", scale=3, index=0, **band), values)
        for band in (
            {"target": target, "tolerance": tolerance},
            {"low": low, "high": high},
            {"low": low},
            {"high": high},
        )
    )
    assert np.array_equal(middle, -np.maximum(np.abs(values - target) - tolerance, 0) / 3)
    assert edges == pytest.approx(middle) and above + below == pytest.approx(middle)


@pytest.mark.parametrize(
    ("band", "message"),
    [
        ({}, "low, high or both"),
        ({"target": 1}, "target and tolerance"),
        ({"target": 1, "tolerance": 1, "low": 0}, "or else low"),
        ({"low": 2, "high": 1}, "high=1 .* at least 2"),
        ({"low": "full"}, "low='full'"),
        ({"high": np.nan}, "high=nan"),
    ],
)
def test_a_band_that_is_incomplete_twofold_or_empty_is_refused(band, message):
    with pytest.raises(ValueError, match=message):
        as_variables([{"name": "heat", "index": 0} | band])


BANDS = [{"low": 2}, {"high": 3, "scale": 4}, {"target": 2, "tolerance": 1, "scale": 2}]


@pytest.mark.parametrize("first", range(len(BANDS)))
def test_envs_side_by_side_keep_their_own_bands_whichever_sides_those_have(first):
    bands, envs = BANDS[first:] + BANDS[:first], [Counter() for _ in BANDS]
    for env, band in zip(envs, bands, strict=True):
        env.homeostatic_variables = [HomeostaticVariable("count", index=0, **band)]
    felt = step_values(tiny(DummyVecEnv([lambda env=env: env for env in envs]), n_steps=6), 18, "reward_homeo")
    alone = [raw_homeostasis(env.homeostatic_variables[0], range(6)) for env in envs]
    assert felt == pytest.approx(np.transpose(alone))


def test_a_variable_from_a_released_file_has_no_edges_and_keeps_its_band():
    model = Kindle.load(Path(__file__).parents[1] / "fixtures/v2/model.zip", device="cpu")
    pole, _ = model.tasks[0].spec.variables
    assert "low" not in vars(pole)
    assert pole == HomeostaticVariable("pole_angle", 0, 0.05, 0.16, index=2)
    assert raw_homeostasis(pole, [-0.21, 0.05, 0.13]) == pytest.approx([-1, 0, -0.5])


@pytest.mark.parametrize(
    ("env_id", "keywords", "name", "expected"),
    [
        ("Ant-v5", {}, "height", (0.6, 0.2, 0.2)),
        ("Ant-v5", {"healthy_z_range": (0.1, np.inf)}, "height", (0.6, 0.2, 0.2)),
        ("Ant-v5", {"healthy_z_range": (0.1, 0.5)}, "height", (0.3, 0.1, 0.1)),
        ("Ant-v5", {"healthy_z_range": (1.2, 9.0)}, "height", (1.6, 0.2, 0.2)),
        ("Humanoid-v5", {"healthy_z_range": (0.5, 1.0)}, "height", (0.675, 0.05, 0.125)),
        ("Hopper-v5", {"healthy_z_range": (1.2, np.inf)}, "height", (1.8, 0.2, 0.4)),
        ("Hopper-v5", {"healthy_angle_range": (-0.1, 0.1)}, "tilt", (0, 0.035, 0.065)),
        ("Hopper-v5", {"healthy_state_range": (-0.1, 0.1)}, "tilt", (0, 0.035, 0.065)),
        ("Walker2d-v5", {"healthy_angle_range": (-0.2, 0.2)}, "tilt", (0, 0.06, 0.14)),
        ("Walker2d-v5", {"healthy_angle_range": (-0.2, 0.2)}, "height", (1.3, 0.2, 0.3)),
    ],
)
def test_a_stock_band_follows_the_envs_healthy_range(env_id, keywords, name, expected):
    variables = stock_needs(replace(gym.spec(env_id), kwargs=keywords))
    (variable,) = [variable for variable in variables if variable.name == name]
    assert (variable.target, variable.tolerance, variable.scale) == pytest.approx(expected)
    assert variable.stock


def test_an_empty_healthy_range_is_refused():
    with pytest.raises(ValueError, match="healthy_z_range"):
        stock_needs(replace(gym.spec("Ant-v5"), kwargs={"healthy_z_range": (1.0, 0.2)}))


def test_a_wrapper_measures_the_height_against_the_given_healthy_range():
    pytest.importorskip("mujoco")
    env = IntrinsicRewardWrapper(gym.make("Ant-v5", healthy_z_range=(0.1, 0.5)), surprise_weight=0)
    env.reset(seed=0)
    observation, *_, info = env.step(np.zeros(8))
    assert info["reward_homeo"] == pytest.approx(-(observation[0] - 0.4) / 0.1, rel=1e-5)
