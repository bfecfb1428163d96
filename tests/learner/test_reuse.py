"""Training without the env's reward, and then with it."""

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import Watch, differences, go_on, reloaded, remembered, tiny, weights
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Parity


@pytest.fixture
def explorer():
    return tiny("Pendulum-v1").learn(64)


@pytest.mark.parametrize("loads", [False, True], ids=["assigned", "load"])
def test_enabling_the_reward_keeps_the_weights_the_buffer_and_the_counts(explorer, loads):
    before = weights(explorer)
    observations = remembered(explorer, "observation")
    model = explorer
    if loads:
        model = reloaded(explorer, "Pendulum-v1", extrinsic_weight=1)
    else:
        model.extrinsic_weight = 1
    go_on(model, 32, watch := Watch(rollout=lambda callback: weights(callback.model)))
    assert not differences(watch.rollouts[0], before)
    assert np.array_equal(remembered(model, "observation")[:64], observations)
    assert model.diagnostics()["buffer_len"] == model.tasks.current.circuit.novelty.counts.sum() == 96


def test_the_task_head_learns_from_rewards_that_were_recorded_before_they_were_enabled():
    env = gym.wrappers.TransformReward(Parity(), lambda reward: reward)
    model = tiny(env, gamma=0.5, n_steps=256, n_epochs=1).learn(256)
    env.func = lambda _: 0.0
    model.extrinsic_weight = 1
    model.n_steps = 32
    model.n_epochs = 64
    actions, _ = go_on(model, 64).predict(np.float32([[-1], [1]]).repeat(100, axis=0), head="task")
    assert (actions == np.repeat([0, 1], 100)).mean() > 0.8


def test_replay_has_the_rewards_of_the_life_before(explorer):
    assert (remembered(explorer, "env_reward") < 0).all()


def test_rewards_that_are_not_numbers_do_no_harm_later():
    model = tiny(gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: np.nan))
    model = reloaded(model.learn(64), gym.wrappers.TransformReward(gym.make("Pendulum-v1"), abs), extrinsic_weight=1)
    assert weights(go_on(model, 64)).isfinite().all()


def test_a_callback_may_switch_it_on_within_a_rollout(explorer):
    go_on(explorer, 32, Watch(step=lambda callback: setattr(callback.model, "extrinsic_weight", 1)))
    assert (explorer.last_steps.columns["paid_extrinsic"] < 0).all()


def test_an_explorer_is_neither_trained_nor_exported_without_its_vec_normalize(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = reloaded(tiny(env).learn(32), "Pendulum-v1", extrinsic_weight=1)
    for use in (lambda: model.learn(32), lambda: model.export(tmp_path / "actor.pt2")):
        with pytest.raises(ValueError, match="learned under a VecNormalize"):
            use()
    model.set_env(env)
    model.learn(32).switch_env("Pendulum-v1", name="raw").learn(32)
    assert [task.steps for task in model.tasks] == [64, 32]
