"""Which head plays an episode, which one ``predict`` uses, and how their temperatures are set."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, Watch, go_on, reloaded, tiny
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from toy_envs import Noise, Parity

from sb3_kindle import Kindle
from sb3_kindle.config import EXPLORATION, HEAD_NAMES, TASK

OBSERVATION = np.zeros(1, np.float32)


class TwoArms(gym.Env):
    """Pays ``rewards[action]`` at each step, and truncates each episode after ``length`` steps."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=4, rewards=(0.0, 1.0)):
        self.length = length
        self.rewards = rewards

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return OBSERVATION, {}

    def step(self, action):
        self.time += 1
        return OBSERVATION, self.rewards[action], False, self.time == self.length, {}


def make_arms(n_envs=4, **env_kwargs):
    return make_vec_env(TwoArms, n_envs, env_kwargs=env_kwargs)


def make_fixed_model(env, **settings):
    """A model that does not learn, and whose heads always take the action with their own index."""
    model = tiny(env, **{"learning_rate": 0.0, "n_epochs": 1, "batch_size": 512, "extrinsic_weight": 1} | settings)
    model.policy.action_net.output.bias.data.view(2, -1)[:, :2] = 100 * th.eye(2)
    return model


def record_heads(model, rollout_count):
    """The head that acted at each step, shape ``(T, N)``, as the actions of a fixed model show it."""
    watch = Watch(step=lambda callback: callback.locals["actions"].copy())
    go_on(model, rollout_count * model.n_steps * model.n_envs, watch)
    return np.array(watch.steps)


def test_one_head_plays_each_episode_also_across_rollouts():
    model = make_fixed_model(make_arms(length=5), n_steps=8, exploration_fraction=0.5)
    episodes = record_heads(model, 5).reshape(8, 5, 4)
    assert (episodes == episodes[:, :1]).all()
    assert np.diff(episodes[:, 0], axis=0).any(0).all()


def test_an_endless_episode_is_cut_into_segments_and_keeps_its_memory():
    settings = {"exploration_fraction": 0.5, "recurrent": True, "learner_kwargs": {"segment_steps": 8}}
    model = make_fixed_model(make_arms(8, length=999), n_steps=4, **settings)
    segments = record_heads(model, 6).reshape(3, 8, 8)
    assert (segments == segments[:, :1]).all()
    assert np.diff(segments[:, 0], axis=0).any()
    assert [model.diagnostics()[f"return_{name}"] for name in HEAD_NAMES] == pytest.approx([0, 8])
    go_on(model, 32, watch := Watch(rollout=lambda callback: callback.model._rollout.trajectory.memory))
    assert watch.rollouts[0][0].any(-1).all()


def test_an_episode_is_not_cut_before_twice_the_length_of_the_longest_finished_one():
    env = make_vec_env(lambda: Noise(action_space=spaces.Discrete(2), lengths=(8, 16)), 8)
    model = make_fixed_model(env, n_steps=8, exploration_fraction=0.5, learner_kwargs={"segment_steps": 1})
    second_episodes = record_heads(model, 3)[8:]
    assert (second_episodes == second_episodes[0]).all()
    assert set(second_episodes[0]) == {EXPLORATION, TASK}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_heads_logged_return_is_that_of_its_whole_episodes_without_filler_steps(mode):
    env = SyncVectorEnv([lambda: TwoArms(5, (2.0, 3.0))] * 4, autoreset_mode=mode)
    model = make_fixed_model(env, n_steps=8, exploration_fraction=0.5).learn(96)
    assert [model.diagnostics()[f"return_{name}"] for name in HEAD_NAMES] == pytest.approx([10, 15])
    assert model.tasks.current.bandit.max_episode_length == 5


@pytest.mark.parametrize(("fraction", "tolerance"), [(0, 0), (1, 0), (0.3, 0.06)])  # 3 standard errors of 512 episodes
def test_exploration_fraction_is_the_fraction_of_episodes_whatever_the_returns(fraction, tolerance):
    model = make_fixed_model(make_arms(8, length=1), exploration_fraction=fraction)
    is_exploring = record_heads(model, 2) == EXPLORATION
    assert is_exploring.mean() == pytest.approx(fraction, abs=tolerance)
    assert model.diagnostics()["exploration_fraction"] == is_exploring[-32:].mean()


@pytest.mark.parametrize(("fraction", "head"), [(0, TASK), (1, EXPLORATION)])
def test_a_head_that_is_switched_off_stops_within_its_episode_and_is_not_chosen(fraction, head):
    model = make_fixed_model(make_arms(length=999), n_steps=4, exploration_fraction=1 - fraction).learn(16)
    model.exploration_fraction = fraction
    assert (record_heads(model, 1) == head).all()
    assert model.predict(OBSERVATION)[0] == head


@pytest.mark.parametrize("setting", ["extrinsic_weight", "q_coef", "replay_ratio"])
def test_only_the_exploration_head_plays_without_the_envs_reward_or_a_critic(setting):
    model = make_fixed_model(make_arms(), exploration_fraction=0, **{setting: 0})
    assert (record_heads(model, 1) == EXPLORATION).all()
    assert model.predict(OBSERVATION)[0] == EXPLORATION


@pytest.mark.parametrize(
    ("rewards", "fraction", "chosen"),
    [((0.0, 1.0), 0.15, TASK), ((1.0, 0.0), 0.85, EXPLORATION), ((0.0, 0.0), 0.85, TASK)],
    ids=["task_leads", "exploration_leads", "tie"],
)
def test_the_bandit_sets_the_fraction_and_the_head_that_predict_uses_also_after_loading(rewards, fraction, chosen):
    model = make_fixed_model(make_arms(8, length=1, rewards=rewards))
    assert (record_heads(model, 2)[32:] == EXPLORATION).mean() == pytest.approx(fraction, abs=0.07)
    assert model.diagnostics()["chosen_head"] == HEAD_NAMES[chosen]
    assert model.predict(OBSERVATION)[0] == reloaded(model).predict(OBSERVATION)[0] == chosen


def test_each_env_keeps_its_own_chosen_head():
    model = make_fixed_model(make_arms(rewards=(1.0, 0.0))).learn(128)
    go_on(model.switch_env(make_arms(), name="second"), 128)
    assert [model.predict(OBSERVATION, env=index)[0] for index in (0, 1)] == [EXPLORATION, TASK]


def test_predict_uses_the_head_that_is_named_and_refuses_an_unknown_name():
    model = make_fixed_model(TwoArms())
    assert [model.predict(OBSERVATION, head=name)[0] for name in ("exploration", "task")] == [EXPLORATION, TASK]
    with pytest.raises(ValueError, match=r"head='best'.*'task'"):
        model.predict(OBSERVATION, head="best")


def test_ep_rew_mean_is_the_mean_over_the_episodes_of_both_heads(tmp_path):
    model = make_fixed_model(make_arms(), exploration_fraction=0.5)
    model.set_logger(configure(str(tmp_path), ["json"]))
    task_fraction = (record_heads(model, 1) == TASK).mean()
    model.logger.close()
    row = json.loads((tmp_path / "progress.json").read_text())
    assert 0 < task_fraction < 1
    assert row["rollout/ep_rew_mean"] == pytest.approx(4 * task_fraction)
    assert (row["kindle/return_exploration"], row["kindle/return_task"]) == (0, 4)


def test_the_task_head_learns_from_the_episodes_of_the_exploration_head():
    model = tiny(Parity(), gamma=0.5, n_epochs=8, exploration_fraction=1, **TASK_ONLY).learn(384)
    actions, _ = model.predict(np.float32([[-1], [1]]).repeat(100, axis=0), head="task")
    assert (actions == np.repeat([0, 1], 100)).mean() > 0.9


@pytest.mark.parametrize("q_coef", [0, 2], ids=["no_critic", "critic"])
@pytest.mark.parametrize(
    ("action_space", "target", "ent_coef", "direction"),
    [
        pytest.param(spaces.Discrete(3), {"target_entropy": 0.3}, None, -1, id="uniform_choice"),
        pytest.param(spaces.Box(-1, 1), {"target_std": 0.5}, None, -1, id="std_above_target"),  # σ starts at 0.7
        pytest.param(spaces.Box(-1, 1), {"target_std": 0.9}, None, 1, id="std_below_target"),
        pytest.param(spaces.Discrete(3), {"target_entropy": 0.3}, 0.01, 0, id="given"),
        pytest.param(spaces.Box(-1, 1), {"target_std": 0.9}, 0.0, 0, id="given_as_zero"),
    ],
)
def test_the_temperature_moves_the_entropy_towards_its_target_unless_ent_coef_is_given(
    action_space, target, ent_coef, direction, q_coef
):
    model = tiny(Noise(action_space=action_space), ent_coef=ent_coef, q_coef=q_coef, learner_kwargs=target)
    before = model.diagnostics()["temperature_exploration"]
    assert np.sign(model.learn(32).diagnostics()["temperature_exploration"] - before) == direction


@pytest.mark.parametrize(("ent_coef", "is_equal"), [(0.01, True), (None, False)])
def test_a_given_ent_coef_replaces_the_tuned_temperature_in_every_loss(ent_coef, is_equal):
    def train_output_layer(log_temperature):
        model = tiny(Noise(), ent_coef=ent_coef, extrinsic_weight=1)
        model.policy.adapter().log_temperature.data.fill_(log_temperature)
        return model.learn(32).policy.action_net.output.weight

    assert th.equal(train_output_layer(-3), train_output_layer(0)) == is_equal


@pytest.mark.slow
def test_the_small_costs_of_a_deep_sea_do_not_stop_exploration():
    env = make_vec_env("Kindle/DeepSea-v0", 8, env_kwargs={"depth": 10})
    model = Kindle("MlpPolicy", env, extrinsic_weight=1, seed=0, compile=False).learn(20_000)
    assert np.mean(model.ep_success_buffer) > 0.5
