import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import (
    Watch,
    core_weights,
    differences,
    go_on,
    is_finite,
    reloaded,
    remembered,
    step_values,
    tiny,
    whole_state,
)
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from toy_envs import Counter, Masked, Noise

DESTINATIONS = {
    "id": lambda: "Pendulum-v1",
    "env": lambda: gym.make("Taxi-v4"),
    "vec_env": lambda: make_vec_env("Acrobot-v1", 3),
    "normalised": lambda: VecNormalize(make_vec_env("MountainCar-v0", 2)),
    "vector_env": lambda: gym.make_vec("Pendulum-v1", 2),
    "dict": lambda: Noise(spaces.Dict(a=spaces.Box(0, 255, (7, 7, 3), np.uint8)), spaces.MultiBinary(2)),
}


@pytest.mark.parametrize("name", DESTINATIONS)
def test_the_core_keeps_its_weights_at_a_switch_and_goes_on_learning(name):
    model = tiny().learn(64)
    before = core_weights(model)
    model.switch_env(DESTINATIONS[name]())
    assert th.equal(core_weights(model), before)
    go_on(model, 32)
    assert not th.equal(core_weights(model), before)
    assert is_finite(model)
    assert model.num_timesteps == 64 + 32 * model.get_env().num_envs
    assert (model.get_vec_normalize_env() is not None) == (name == "normalised")
    masks = np.ones(6, bool) if name == "env" else None  # Taxi has action masks
    assert model.action_space.contains(model.predict(model.observation_space.sample(), action_masks=masks)[0])


def test_a_return_brings_back_the_adapter_the_counts_and_the_needs():
    need = [{"name": "count", "target": 0, "tolerance": 1, "index": 0}]
    stayed, model = (tiny(Counter(), homeostasis=need, n_steps=30).learn(30) for _ in range(2))
    adapter = model.policy.adapter()
    assert go_on(model.switch_env("CartPole-v1"), 30).diagnostics()["homeostatic_variables"][0] == "pole_angle"
    model.switch_env(Counter())
    assert model.policy.adapter() is adapter
    assert model.diagnostics()["homeostatic_variables"] == ["count"]
    assert np.array_equal(*(step_values(agent, 30, "reward_novelty") for agent in (stayed, model)))


def test_two_envs_with_equal_spaces_remain_two_envs():
    model = tiny("Kindle/KeyToDoor-v0").learn(32)
    observation = th.zeros(1, 8)
    model.switch_env(gym.make("Kindle/KeyToDoor-v0", length=9))
    assert model.diagnostics()["env_number"] == 1
    first, second = (model.policy.adapter(number).observations([observation]) for number in (0, 1))
    assert not th.allclose(first, second)
    assert model.switch_env(make_vec_env("Kindle/KeyToDoor-v0", 2)).diagnostics()["env_number"] == 0


def test_no_credit_or_order_window_spans_a_switch():
    model = tiny(Noise(lengths=(99,)), circuit_kwargs={"recent_window": 2, "reference_window": 8}).learn(32)
    go_on(model.switch_env(Noise(lengths=(98,))), 32)
    go_on(model.switch_env(Noise(lengths=(99,))), 32)
    order, lags = (model.last_steps.columns[key][:, 0] for key in ("reward_order", "h_eff"))
    assert not order[:7].any()
    assert order[7:].any()
    assert lags[0] == 0 < lags[1]


def test_gsde_does_not_freeze_the_exploration_of_a_discrete_env():
    env = Noise(spaces.Discrete(1))
    go_on(tiny("Pendulum-v1", use_sde=True).switch_env(env), 32)
    assert len(np.unique(env.taken)) == 3


def test_envs_in_subprocesses_keep_their_name_and_masks():
    env = make_vec_env(Masked, 1, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = tiny().switch_env(env)
    try:
        report = go_on(model, 32).diagnostics()
    finally:
        env.close()
    assert report["env"] == "Masked"
    assert report["policy_entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_no_transition_spans_a_switch():
    model = tiny(Counter()).learn(32)
    go_on(model.switch_env(Counter(False, True)), 32)
    go_on(model.switch_env(Counter()), 32)
    for task in model.tasks:
        pairs = zip(*(remembered(model, name, task)[:, 0] for name in ("observation", "next")), strict=True)
        assert set(pairs) == Counter.TRANSITIONS


def test_a_callback_can_switch_mid_rollout():
    model = tiny(Counter())
    model.learn(96, Watch(step=lambda callback: callback.n_calls == 40 and callback.model.switch_env("Pendulum-v1")))
    assert [task.steps for task in model.tasks] == [32, 64]


@pytest.mark.parametrize(
    ("env", "keywords"),
    [
        (Noise(spaces.Text(3)), {}),
        (Noise(action_space=spaces.Discrete(5000)), {}),
        (Noise(), {"homeostasis": [{"name": "heat", "target": 0, "tolerance": 1, "index": 99}]}),
        (Noise(), {"name": "CartPole-v1"}),
    ],
    ids=["text", "too_many_actions", "bad_need", "name_of_another_env"],
)
def test_a_refused_env_leaves_the_run_as_it_was(env, keywords):
    model = tiny().learn(32)
    with pytest.raises(ValueError, match=r"Text|head_dim|index=99|spaces are not"):
        model.switch_env(env, **keywords)
    assert not differences(whole_state(go_on(model, 32)), whole_state(tiny().learn(64)))


def test_every_env_keeps_a_share_of_the_buffer():
    model = tiny(buffer_size=60).learn(64)
    go_on(model.switch_env("Acrobot-v1"), 160)
    assert [len(task.buffer) for task in model.tasks] == [30, 30]


def test_a_saved_model_remembers_all_its_envs_and_predicts_for_any():
    model = tiny("Pendulum-v1").learn(32)
    go_on(model.switch_env("Taxi-v4"), 32)
    loaded = reloaded(model)
    assert not differences(whole_state(model), whole_state(loaded))
    torques = [agent.predict(np.eye(3), deterministic=True, env="Pendulum-v1")[0] for agent in (model, loaded)]
    assert torques[0].shape == (3, 1)
    assert np.array_equal(*torques)
    assert go_on(loaded.switch_env("Pendulum-v1"), 32).diagnostics()["env_number"] == 0
    with pytest.raises(ValueError, match=r"env='Pong'.*Pendulum-v1"):
        loaded.predict(0, env="Pong")


def test_replay_holds_z_in_place_for_an_env_that_was_left():
    def change(replay_ratio):
        model, states = tiny("Kindle/RandomWalk-v0", n_steps=128, replay_ratio=replay_ratio).learn(128), th.eye(10)
        actor = model.policy.actor()
        before = actor.encoder(actor.adapter.observations([states])).detach()
        go_on(model.switch_env("CartPole-v1"), 768)
        return (actor.encoder(actor.adapter.observations([states])) - before).square().mean()

    assert change(1.0) < change(0.0) / 2


@pytest.mark.parametrize("last", [lambda: gym.make("Pendulum-v1", g=2.0), lambda: gym.make("CartPole-v1")])
def test_loading_with_an_earlier_env_of_the_life_returns_to_it(last):
    model = go_on(tiny("Pendulum-v1").learn(32).switch_env(last()), 32)
    assert [task.steps for task in go_on(reloaded(model, "Pendulum-v1"), 64).tasks] == [96, 32]
    assert [task.steps for task in go_on(reloaded(model, last()), 64).tasks] == [32, 96]


def test_loading_stays_in_a_named_env_that_looks_like_an_earlier_one():
    model = tiny().learn(32).switch_env("CartPole-v1", name="again")
    assert reloaded(model, "CartPole-v1").diagnostics()["env"] == "again"


def test_after_a_switch_the_diagnostics_hold_nothing_of_the_env_that_was_left():
    model = tiny().learn(64)
    assert model.diagnostics()["reward_homeo"] < 0
    assert model.switch_env("Acrobot-v1").diagnostics()["reward_homeo"] == 0
