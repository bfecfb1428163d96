import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import (
    Watch,
    go_on,
    is_finite,
    reloaded,
    remembered,
    remembered_transitions,
    step_values,
    tiny,
    weights,
)
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Counter, Masked, Noise

every_mode = pytest.mark.parametrize("mode", AutoresetMode)
COUNT = [{"name": "count", "target": 0, "tolerance": 0, "info_key": "count"}]


@every_mode
@pytest.mark.parametrize("truncates", [False, True])
def test_only_true_transitions_are_learned(mode, truncates):
    env = SyncVectorEnv([lambda: Counter(not truncates, truncates)] * 2, autoreset_mode=mode)
    model = tiny(env, n_steps=6).learn(84)
    assert remembered_transitions(model) == Counter.TRANSITIONS
    assert model.diagnostics()["buffer_len"] == (72 if mode is AutoresetMode.NEXT_STEP else 84)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(6, 6)}


@every_mode
def test_needs_are_read_from_the_last_steps_own_info(mode):
    model = tiny(SyncVectorEnv([Counter] * 2, autoreset_mode=mode), homeostasis=COUNT, n_steps=14)
    felt = step_values(model, 28, "reward_homeo")[:, 1][model.last_steps.valid[:, 1]]
    assert felt[:12].tolist() == [0, -1, -2, -3, -4, -5] * 2


def test_the_filler_step_earns_nothing_and_is_not_counted():
    model = tiny(SyncVectorEnv([Counter]), homeostasis=COUNT, n_steps=14, extrinsic_weight=1.0).learn(14)
    steps = model.last_steps
    assert np.flatnonzero(~steps.valid).tolist() == [6, 13]
    assert not steps.columns["reward_mean"][~steps.valid].any()
    assert steps.columns["reward_novelty"][steps.valid] == pytest.approx(
        step_values(tiny(Counter(), n_steps=12), 12, "reward_novelty")[:, 0]
    )


def test_a_rollout_of_nothing_but_filler_changes_no_weight():
    model = tiny(SyncVectorEnv([Counter]), n_steps=1).learn(6)
    before = weights(model)
    assert th.equal(weights(go_on(model, 1)), before)
    assert is_finite(go_on(model, 2))


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_a_vector_env_without_filler_gives_the_same_run_as_a_vec_env(mode):
    envs = (SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 3, autoreset_mode=mode), make_vec_env("CartPole-v1", 3))
    assert th.equal(*(weights(tiny(env).learn(192)) for env in envs))


@every_mode
def test_dict_observations_and_uneven_episodes_are_served(mode):
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 255, (7, 7, 3), np.uint8))
    env = SyncVectorEnv([lambda n=n: Noise(space, lengths=(n,)) for n in (1, 3)], autoreset_mode=mode)
    model = tiny(env, "MultiInputPolicy").learn(64)
    assert is_finite(model)
    assert {episode["l"] for episode in model.ep_info_buffer} == {1, 3}


@every_mode
def test_the_mask_method_binds(mode):
    model = tiny(SyncVectorEnv([Masked] * 2, autoreset_mode=mode))
    assert step_values(model, 64, "policy_entropy")[model.last_steps.valid] == pytest.approx(np.log(2), abs=0.01)


@every_mode
def test_taxis_info_mask_binds(mode):
    env = SyncVectorEnv([lambda n=n: gym.make("Taxi-v4", max_episode_steps=n) for n in (3, 5)], autoreset_mode=mode)
    model, taxi = tiny(env).learn(128), gym.make("Taxi-v4").unwrapped
    masks = np.array([taxi.action_mask(state) for state in remembered(model, "observation")])
    assert (masks * remembered(model, "action")).sum(1).all()


def test_native_cartpole_trains_evaluates_and_resumes_with_its_needs():
    model, watch = tiny(gym.make_vec("CartPole-v1", 16), batch_size=256), Watch(step=lambda c: c.locals["infos"][3])
    report = model.learn(1024, watch).diagnostics()
    assert (report["env"], report["homeostatic_variables"]) == ("CartPole-v1", ["pole_angle", "cart_position"])
    assert any("terminal_observation" in info for info in watch.steps)
    assert all(episode["r"] == episode["l"] >= 8 for episode in model.ep_info_buffer)
    assert evaluate_policy(model, model.get_env(), 2)[0] >= 8
    assert go_on(reloaded(model, gym.make_vec("CartPole-v1", 4)), 1).diagnostics()["life_steps"] == 1024 + 128


def test_the_filler_step_is_not_learned_beneath_a_vec_wrapper():
    adapted = tiny(SyncVectorEnv([Counter] * 2)).get_env()
    model = tiny(VecNormalize(adapted, norm_obs=False)).learn(64)
    assert remembered_transitions(model) == Counter.TRANSITIONS
