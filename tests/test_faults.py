import numpy as np
import pytest
import torch as th
from agent_tools import (
    Watch,
    differences,
    go_on,
    is_finite,
    make_circuit,
    make_steps,
    reloaded,
    remembered_transitions,
    step_values,
    tiny,
    weights,
    whole_state,
)
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Counter, Glitch, Noise

from sb3_kindle import HomeostaticVariable

LEVEL = {
    "homeostasis": [{"name": "level", "target": 1, "tolerance": 0.5, "info_key": "level"}],
    "extrinsic_weight": 1.0,
}


def second_copy_glitches(field, value, at):
    return DummyVecEnv([lambda: Glitch(Noise()), lambda: Glitch(Noise(), field, value, at)])


def without_generator(model):
    state = whole_state(model)
    del state["life"]["learner"]["generator"]
    return state


@pytest.mark.parametrize("stop_at", [3, 6, 32, 40])
def test_after_an_early_stop_the_model_goes_on_and_learns_no_false_transition(stop_at):
    model = tiny(Counter()).learn(999, Watch(stop_at=stop_at))
    for survivor in (reloaded(model, Counter()), model):
        assert remembered_transitions(go_on(survivor, 64)) == Counter.TRANSITIONS


def test_after_ctrl_c_inside_a_vector_step_the_model_goes_on_and_learns_no_false_transition():
    model = tiny(DummyVecEnv([lambda: Glitch(Counter()), lambda: Glitch(Counter(), "interrupt", at=40)]))
    with pytest.raises(KeyboardInterrupt):
        model.learn(999)
    for survivor in (reloaded(model, Counter()), model):
        assert remembered_transitions(go_on(survivor, 64)) == Counter.TRANSITIONS


def test_after_an_early_stop_no_reward_is_credited_across_the_gap():
    model = tiny(Noise(lengths=(999,))).learn(999, Watch(stop_at=40))
    assert step_values(model, 32, "h_eff")[0, 0] == 0
    assert step_values(model, 32, "h_eff")[0, 0] > 0


def test_ctrl_c_inside_an_update_leaves_the_weights_from_before_it():
    model, calls = tiny(Counter()).learn(32), []

    def interrupt(gradient):
        calls.append(gradient)
        if len(calls) == 2:
            raise KeyboardInterrupt

    before = weights(model)
    model.policy.action_net.output.weight.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        go_on(model, 32)
    assert th.equal(weights(reloaded(model)), before)
    assert remembered_transitions(go_on(model, 32)) == Counter.TRANSITIONS


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("field", ["observation", "reward", "level"])
@pytest.mark.parametrize("at", [34, 35], ids=["mid_episode", "last_step"])
def test_a_value_that_is_not_finite_is_named_before_anything_is_touched(field, value, at):
    model = tiny(second_copy_glitches(field, value, at), **LEVEL).learn(64)
    before = without_generator(model)
    with pytest.raises(ValueError, match=rf"copy 1 gave .*{field}.* = {value} at step {2 * at}"):
        go_on(model, 64)
    assert not differences(before, without_generator(model))
    assert is_finite(go_on(model, 64))


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_a_nan_is_refused_before_it_spoils_vec_normalizes_statistics(field):
    env = VecNormalize(second_copy_glitches(field, np.nan, 5))
    model = tiny(env, **LEVEL)
    with pytest.raises(ValueError, match=f"copy 1 gave {field}"):
        model.learn(64)
    assert np.isfinite([*env.obs_rms.mean, env.ret_rms.var]).all()
    assert is_finite(go_on(model, 64))


@pytest.mark.parametrize("normalised", [False, True])
def test_a_nan_from_the_first_reset_is_named(normalised):
    env = DummyVecEnv([lambda: TransformObservation(Noise(), lambda values: values * np.nan, None)])
    with pytest.raises(ValueError, match=r"copy 0 gave observation.* at step 0"):
        tiny(VecNormalize(env) if normalised else env).learn(32)


def test_a_nan_in_a_reward_that_is_not_in_use_does_no_harm():
    assert th.equal(*(weights(tiny(Glitch(Noise(), field)).learn(64)) for field in ("reward", None)))


def test_predict_does_not_hide_a_nan():
    with pytest.raises(ValueError, match="nan"):
        tiny().predict(np.float32([0, np.nan, 0, 0]))


@pytest.mark.parametrize("value", [1e6, 1e20])
@pytest.mark.parametrize("at", [1, 70])
@pytest.mark.parametrize("field", ["observation", "level"])
def test_one_outlier_does_not_blunt_later_rewards(field, value, at):
    def later(field):
        model = tiny(Glitch(Noise(), field, value, at), n_steps=64, n_epochs=1, **LEVEL).learn(128)
        spreads = [step_values(model, 64, key).std() for key in ("reward_mean", "reward_surprise")]
        assert is_finite(model)
        return spreads

    ratios = np.divide(later(field), later(None))
    assert ratios == pytest.approx(1.25, abs=0.75)


@pytest.mark.parametrize("value", [1e6, 1e20])
def test_one_outlier_in_a_need_does_not_inflate_later_charges_for_ending(value):
    def charge(first):
        needs = np.r_[first, np.full(999, 2.0)].reshape(-1, 1, 1)
        circuit = make_circuit(spaces.Box(0, 9, (1,)), [HomeostaticVariable("heat", 0, 1, index=0)])
        return circuit.compute_rewards(make_steps(needs, needs=needs, terminated=np.ones((1000, 1), bool))).ending[
            2, -1, 0
        ]

    assert charge(value) == pytest.approx(charge(2.0), rel=0.5)


@pytest.mark.parametrize("policy_kwargs", [{}, {"optimizer_class": th.optim.Adam}], ids=["default", "custom"])
@pytest.mark.parametrize("good_steps", [0, 64])
def test_a_diverged_update_is_reported_and_the_last_good_weights_go_on(policy_kwargs, good_steps):
    model = tiny(policy_kwargs=policy_kwargs, n_epochs=4).learn(good_steps)
    good = weights(model)
    model.lr_schedule = lambda _: 1e30
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        go_on(model, 32)
    loaded = reloaded(model, "CartPole-v1", learning_rate=1e-3)
    assert th.equal(weights(loaded), good)
    assert is_finite(go_on(loaded, 32))


def test_tiny_tables_stay_finite_and_bounded():
    def size(value):
        if isinstance(value, (dict, list)):
            return sum(map(size, value.values() if isinstance(value, dict) else value))
        return np.prod(getattr(value, "shape", ()))

    tables = {"count_capacity": 100, "recent_window": 10, "reference_window": 100}
    model = tiny(make_vec_env("CartPole-v1", 8), buffer_size=100, batch_size=256, circuit_kwargs=tables)
    early = size(model.learn(2560).learner.state_dict())
    # Each episode in the buffer stores one more observation than steps, so the size wavers by a few rows of 4 values.
    assert size(go_on(model, 2560).learner.state_dict()) == pytest.approx(early, abs=40)
    assert model.diagnostics()["buffer_len"] == 100
    assert is_finite(model)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        pytest.param({}, {"n_steps": 65, "batch_size": 64}, id="rollout_of_65_in_batches_of_64"),
        pytest.param({}, {"n_steps": 1}, id="one_step_rollouts"),
        pytest.param({}, {"n_steps": 4, "batch_size": 1}, id="one_step_batches"),
        pytest.param({}, {"n_steps": 8, "credit_horizon": 256}, id="horizon_beyond_rollout"),
        pytest.param({}, {"credit_horizon": 1}, id="horizon_of_one"),
        pytest.param({}, {"gamma": 1.0, "gae_lambda": 1.0}, id="no_discount"),
        pytest.param({}, {"gamma": 0.0}, id="no_future"),
        pytest.param({}, {"buffer_size": 1, "replay_ratio": 1.0}, id="buffer_of_one"),
        pytest.param({"observation_space": spaces.Box(0, 0, (3,))}, {}, id="constant_observations"),
        pytest.param({"observation_space": spaces.Discrete(1)}, {}, id="one_state"),
        pytest.param({"lengths": (1,)}, {}, id="one_step_episodes"),
    ],
)
def test_an_extreme_case_stays_finite(env, settings):
    model = tiny(Glitch(Noise(**env)), **LEVEL | settings)
    assert is_finite(model.learn(4 * model.n_steps))


@pytest.mark.parametrize("value", [1e6, -1e20])
@pytest.mark.parametrize("at", [1, 40])
def test_one_outlier_in_the_envs_reward_leaves_training_finite(value, at):
    assert is_finite(tiny(Glitch(Noise(), "reward", value, at), **LEVEL).learn(96))
