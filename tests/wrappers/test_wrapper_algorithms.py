"""What a wrapper takes from the algorithm, and the algorithms that do not learn from what ``step`` returns."""

import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import ARS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from wrapper_fixtures import NO_WEIGHTS, WEIGHTS, Noise, live, live_vec

from sb3_kindle import IntrinsicRewardCallback, IntrinsicRewardWrapper, VecIntrinsicReward, VectorIntrinsicReward

# Noise's heat is always 0.5, so each step costs 0.5.
HEAT = {"name": "heat", "target": 0, "tolerance": 0.25, "scale": 0.5, "info_key": "heat"}
NEEDS_ONLY = NO_WEIGHTS | {"homeostatic_weight": 1.0, "homeostasis": [HEAT]}


@pytest.fixture(params=["each", "shared", "subprocess"])
def kind(request):
    return request.param


@pytest.fixture
def wrap(kind):
    """Makes a VecEnv of one wrapped env."""
    made = []

    def make(inner=Noise, **keywords):
        if kind == "shared":
            return VecIntrinsicReward(DummyVecEnv([inner]), **keywords)
        makers = [lambda: IntrinsicRewardWrapper(inner(), **keywords)]
        made.append(DummyVecEnv(makers) if kind == "each" else SubprocVecEnv(makers, "fork"))
        return made[-1]

    yield make
    for env in made:
        env.close()


@pytest.fixture
def callback(kind):
    """Only wrappers in other processes need it."""
    return IntrinsicRewardCallback() if kind == "subprocess" else None


def ppo(env, **keywords):
    return PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, device="cpu", **keywords)


def stored(model, callback=None):
    return model.learn(16, callback).rollout_buffer.rewards.ravel().copy()


def last_reward(gamma):
    """Of an episode that ends at a deviation of 0.5, which is charged twice over for the steps that are lost."""
    return -0.5 - 2 * 0.5 * gamma / (1 - gamma)


@pytest.mark.parametrize(("given", "used"), [(None, 0.8), (0.5, 0.5)])
def test_gamma_is_the_algorithms_unless_it_is_given(wrap, callback, given, used):
    rewards = stored(ppo(wrap(**NEEDS_ONLY, gamma=given), gamma=0.8), callback)
    assert rewards[:7] == pytest.approx([-0.5] * 6 + [last_reward(used)])


def test_gamma_follows_when_the_algorithms_changes(wrap, callback):
    model = ppo(wrap(**NEEDS_ONLY), gamma=0.8).learn(16, callback)
    model.gamma = 0.9
    assert stored(model, callback).min() == pytest.approx(last_reward(0.9))


def test_a_wrapper_in_another_process_says_that_it_cannot_see_the_algorithm(capfd):
    def make():
        warnings.showwarning = lambda message, *_: print(message, flush=True)
        return IntrinsicRewardWrapper(Noise())

    ppo(env := SubprocVecEnv([make], "fork")).learn(16)
    env.close()
    assert "assumes gamma=0.99" in capfd.readouterr().out


def test_the_seed_is_the_algorithms_unless_it_is_given(wrap):
    def paid(**keywords):
        return stored(ppo(wrap(**WEIGHTS, **keywords), seed=5)).tolist()

    assert paid() == paid(seed=5) != paid(seed=6)


def test_a_vector_wrapper_takes_the_seed_of_its_reset():
    def paid(**keywords):
        envs = VectorIntrinsicReward(gym.make_vec("CartPole-v1", 2), **keywords)
        envs.reset(seed=5)
        return [envs.step(np.zeros(2, int))[1].tolist() for _ in range(5)]

    assert paid() == paid(seed=5) != paid(seed=6)


def test_a_seed_that_comes_too_late_erases_nothing_and_warns():
    env = IntrinsicRewardWrapper(Noise())
    env.reset()
    env.step(0)
    with pytest.warns(UserWarning, match="before it had a seed"):
        ppo(env, seed=0).learn(16)
    assert env.diagnostics()["life_steps"] == 17


def ars(env):
    return ARS("LinearPolicy", env, n_delta=2, zero_policy=False, seed=0)


def cartpole():
    return gym.make("CartPole-v1")


def negated():
    return Monitor(gym.wrappers.TransformReward(cartpole(), lambda reward: -reward))


def test_ars_ranks_by_the_wrappers_return_and_logs_the_envs(wrap, callback):
    def unpaid():
        env = gym.wrappers.TransformReward(cartpole(), lambda reward: 0.0)
        env.homeostatic_variables = [{"name": "always", "target": 0, "tolerance": 0, "read": lambda observation: 1.0}]
        return env

    # With gamma=0 an ending is free, so each step pays -1.
    env = wrap(unpaid, **NO_WEIGHTS | {"homeostatic_weight": 1}, gamma=0)
    model, expected = ars(env).learn(1, callback), ars(negated()).learn(1)
    assert expected.weights.ne(ars(negated()).weights).any()
    assert model.weights.tolist() == pytest.approx(expected.weights.tolist())
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) == 0
    assert sum(evaluate_policy(model, env, 2, return_episode_rewards=True)[0]) == 0


@pytest.mark.filterwarnings("ignore:The environment is already wrapped", "ignore:ARS learns from the record")
def test_ars_gets_the_drives_from_its_own_workers():
    def make():
        return VecMonitor(VecIntrinsicReward(make_vec_env(Noise), **NEEDS_ONLY, gamma=0.5, passthrough=True))

    model = ars(make())
    with pytest.warns(UserWarning, match="neither logs nor saves"):
        model.learn(1, IntrinsicRewardCallback(), async_eval=AsyncEval([make], model.policy, "fork"))
    assert [episode["r"] for episode in model.ep_info_buffer] == [-3 + last_reward(0.5)] * 4


@pytest.mark.parametrize("kind", ["each", "shared"])
def test_async_ars_is_refused_if_it_would_log_the_wrappers_return_from_an_inner_monitor(wrap):
    model = ars(wrap(**NEEDS_ONLY))
    with closing(AsyncEval([wrap], model.policy, "fork")) as workers, pytest.raises(ValueError, match="VecMonitor"):
        model.learn(1, async_eval=workers)


def test_ars_logs_the_plain_return_of_the_episodes_that_it_counts(wrap, callback, tmp_path):
    model = ars(wrap(**NEEDS_ONLY)).learn(1, callback)
    model.save(tmp_path / "ars")
    for episodes in (model.ep_info_buffer, ARS.load(tmp_path / "ars").ep_info_buffer):
        returns = [episode["r"] for episode in episodes]
        assert sum(returns) == 4 * 7
        assert {type(value) for value in returns} == {float}


def test_an_evaluation_during_ars_gets_the_envs_own_return():
    env = VecIntrinsicReward(make_vec_env(Noise), **NEEDS_ONLY)
    ars(env).learn(1, evaluation := EvalCallback(env, eval_freq=28, n_eval_episodes=1, verbose=0))
    assert evaluation.last_mean_reward == 7


def test_ars_learns_from_an_outer_monitor_and_the_user_is_told_what_that_logs():
    with pytest.warns(UserWarning, match="ARS learns from the record of a Monitor"):
        model = ars(Monitor(IntrinsicRewardWrapper(Noise(), **NEEDS_ONLY, gamma=0.5))).learn(1)
    assert {episode["r"] for episode in model.ep_info_buffer} == {-3 + last_reward(0.5)}


class Ladder(gym.Env):
    """A goal env that climbs a rung at each step, and pays 1 on the goal's. Its heat is twice the rung."""

    observation_space = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], spaces.Box(0, 9)))
    action_space = spaces.Discrete(2)

    def observe(self):
        rung = np.float32([self.rung])
        return {"observation": rung, "achieved_goal": rung.copy(), "desired_goal": np.float32([9])}

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return self.observe(), {}

    def step(self, action):
        self.rung += 1
        return self.observe(), 0.0, False, self.rung == 4, {"heat": 2.0 * self.rung}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1).astype(np.float32)


def test_her_relabels_with_the_weighted_goal_and_the_drives_of_the_transition(wrap, callback):
    heat = {"name": "heat", "target": 0, "tolerance": 0, "scale": 1, "info_key": "heat"}
    env = wrap(Ladder, **NEEDS_ONLY | {"homeostasis": [heat]}, extrinsic_weight=0.25)
    model = DQN("MultiInputPolicy", env, buffer_size=64, replay_buffer_class=HerReplayBuffer, device="cpu", seed=0)
    batch = model.learn(16, callback).replay_buffer.sample(64)
    rung, goal = (batch.next_observations[key] for key in ("achieved_goal", "desired_goal"))
    assert (rung == goal).any() and (rung != goal).any()
    assert batch.rewards.tolist() == (0.25 * (rung == goal) - 2 * rung).tolist()


def test_only_a_goal_env_has_compute_reward_and_passthrough_leaves_it_alone():
    goal = np.ones(1)
    assert not IntrinsicRewardWrapper(Noise()).has_wrapper_attr("compute_reward")
    assert IntrinsicRewardWrapper(Ladder(), extrinsic_weight=0.5).compute_reward(goal, goal, {}) == 0.5
    assert IntrinsicRewardWrapper(Ladder(), passthrough=True).compute_reward(goal, goal, {}) == 1


@pytest.mark.parametrize("name", [*WEIGHTS, "extrinsic_weight"])
def test_an_assigned_weight_acts_as_the_keyword_would_have(wrap, name):
    keywords = NO_WEIGHTS | {"homeostasis": [HEAT], "seed": 0, "circuit_kwargs": {"reference_window": 65}}
    env, expected = wrap(**keywords), live_vec(wrap(**keywords | {name: 0.5}), 70)[0]
    env.set_attr(name, 0.5)
    assert expected.any()
    np.testing.assert_array_equal(live_vec(env, 70)[0], expected)


def test_needs_and_gamma_can_be_assigned():
    env = IntrinsicRewardWrapper(Noise(length=2), **NEEDS_ONLY | {"homeostasis": []})
    env.homeostasis, env.gamma = [HEAT], 0.5
    assert (live(env, 2)[0].tolist(), env.gamma) == ([-0.5, last_reward(0.5)], 0.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("novelty_weight", -1), ("seed", 1), ("monitor", False), ("model", "a.zip"), ("circuit_kwargs", {"x": 1})],
)
def test_an_assignment_that_cannot_act_is_refused_by_name_and_changes_nothing(name, value):
    env = IntrinsicRewardWrapper(Noise())
    before = env.reward_core.settings, env.reward_core.circuit.config
    with pytest.raises(ValueError, match=name):
        setattr(env, name, value)
    assert (env.reward_core.settings, env.reward_core.circuit.config) == before


@pytest.mark.parametrize("name", ["seed", "model", "monitor"])
def test_a_fixed_keyword_of_a_vec_wrapper_cannot_be_assigned(name):
    env = VecIntrinsicReward(make_vec_env(Noise))
    with pytest.raises(ValueError, match=name):
        setattr(env, name, 1)
    assert env.seed(3) == [3]


def test_a_fixed_keyword_does_not_hide_the_envs_attribute_of_that_name():
    env = Noise()
    env.model = "robot"
    assert IntrinsicRewardWrapper(env).get_wrapper_attr("model") == "robot"
    venv = DummyVecEnv([Noise])
    venv.model = "robot"
    wrapped = VecIntrinsicReward(venv)
    assert wrapped.model == "robot"
    assert not hasattr(wrapped, "monitor")


def test_vec_normalizes_gamma_can_still_be_read_through_an_outer_wrapper():
    assert VecFrameStack(VecNormalize(VecIntrinsicReward(make_vec_env(Noise)), gamma=0.5), 2).gamma == 0.5
