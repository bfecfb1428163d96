"""Training leaves Gymnasium's classes, the user's envs and their stack of wrappers as they are."""

import copy
import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import remembered_transitions, step_values, tiny
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from toy_envs import Counter

from sb3_kindle import IntrinsicRewardWrapper, VecIntrinsicReward

# Of the counts 0 to 5 from the band [-1, 1].
DEVIATIONS = [0, 0, -1, -2, -3, -4]


class NeedyCounter(Counter):
    homeostatic_variables = ({"name": "count", "target": 0, "tolerance": 1, "index": 0},)


class Negated(gym.ObservationWrapper):
    """Changes the observation, so the variable has to be read beneath it. It uses attributes of the inner env."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-2000, 0, (1,))
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        self.env.last_action = action
        assert isinstance(self.env, Counter)
        return super().step(action)

    def observation(self, observation):
        return -2 * observation

    def list_attributes(self):
        return sorted(vars(self)), sorted(vars(self.env))


def make_env():
    return Negated(NeedyCounter())


def get_expected_attributes():
    env = make_env()
    env.reset(seed=0)
    env.step(0)
    return env.list_attributes()


def test_importing_the_package_adds_nothing_to_gymnasiums_env():
    modules = {getattr(member, "__module__", "") for member in vars(gym.Env).values()}
    assert not any(module.startswith("sb3_kindle") for module in modules)


def test_training_adds_no_attribute_and_replaces_no_layer():
    env = make_env()
    inner = env.env
    base = DummyVecEnv([lambda: env])
    normalized = VecNormalize(base)
    assert step_values(tiny(normalized), 32, "reward_homeo")[:6, 0].tolist() == DEVIATIONS
    assert normalized.venv is base
    assert base.envs[0] is env
    assert env.env is inner
    assert env.list_attributes() == get_expected_attributes()
    assert env.step_count == 32


def test_the_layers_are_the_users_own_during_a_step_too():
    seen = []
    base = DummyVecEnv([lambda: gym.wrappers.TransformReward(Counter(), lambda _: seen.append(outer.venv) or 0.0)])
    outer = VecNormalize(base)
    tiny(outer).learn(32)
    assert [layer is base for layer in seen] == [True] * 32


def test_a_shallow_copy_of_a_trained_env_steps_itself():
    env = Counter()
    tiny(DummyVecEnv([lambda: env])).learn(32)
    env.reset()
    duplicate = copy.copy(env)
    duplicate.step(0)
    assert (env.count, duplicate.count) == (-1, 0)


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_workers_env_is_unchanged_and_is_still_the_one_that_sb3_reaches(start_method):
    def make_wrapped():
        return gym.Wrapper(gym.make("CartPole-v1"))

    with closing(SubprocVecEnv([make_wrapped], start_method)) as venv:
        assert tiny(venv).learn(32).diagnostics()["homeostatic_variables"] == ["pole_angle", "cart_position"]
        venv.set_attr("level", 3)
        (attributes,) = venv.get_attr("__dict__")
        assert attributes.keys() == {*vars(make_wrapped()), "level"}
        assert venv.env_is_wrapped(gym.wrappers.TimeLimit) == [True]
        assert venv.env_is_wrapped(Monitor) == [False]


def test_a_variable_is_read_beneath_a_wrapper_in_a_worker():
    with closing(SubprocVecEnv([make_env], "fork")) as venv:
        assert step_values(tiny(venv), 32, "reward_homeo")[:6, 0].tolist() == DEVIATIONS
        assert venv.env_method("list_attributes") == [get_expected_attributes()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_reward_wrapper_reads_its_own_env(duplicate):
    env = IntrinsicRewardWrapper(make_env(), surprise_weight=0)
    env.reset()
    env.step(0)
    other = duplicate(env)
    assert [other.step(0)[4]["reward_homeo"] for _ in range(5)] == DEVIATIONS[1:]
    assert env.unwrapped.count == 0


def test_the_agent_reads_raw_values_through_a_reward_wrapper():
    venv = VecNormalize(VecIntrinsicReward(VecFrameStack(DummyVecEnv([make_env]), 2), surprise_weight=0))
    assert step_values(tiny(venv), 32, "reward_homeo")[:6, 0].tolist() == DEVIATIONS


def test_eval_callback_synchronizes_the_statistics_of_two_equal_stacks():
    train_env = VecNormalize(make_vec_env(Counter))
    eval_env = VecNormalize(make_vec_env(Counter), training=False)
    tiny(train_env).learn(32, EvalCallback(eval_env, eval_freq=32, n_eval_episodes=1, verbose=0))
    assert eval_env.obs_rms.mean == train_env.obs_rms.mean != 0


def test_a_wrapper_with_slots_and_a_finalizer_is_stepped_and_not_finalized():
    finalized = []

    class StepCounter(VecEnvWrapper):
        __slots__ = ("step_count",)

        def reset(self):
            self.step_count = 0
            return self.venv.reset()

        def step_wait(self):
            self.step_count += 1
            return self.venv.step_wait()

        def __del__(self):
            finalized.append(True)

    venv = StepCounter(DummyVecEnv([Counter]))
    tiny(venv).learn(32)
    assert (venv.step_count, finalized) == (32, [])


def test_a_vec_env_may_replace_an_env_during_a_step():
    class RenewingVecEnv(DummyVecEnv):
        def step_wait(self):
            result = super().step_wait()
            if result[2][0]:
                self.envs[0] = Counter()
                self.envs[0].reset()
            return result

    first = Counter()
    venv = RenewingVecEnv([lambda: first])
    assert remembered_transitions(tiny(venv).learn(32)) == Counter.TRANSITIONS
    assert venv.envs[0] is not first
    assert type(venv.envs[0]) is Counter


def test_a_wrapper_that_bypasses_its_venv_is_refused():
    venv = VecNormalize(DummyVecEnv([Counter]))
    venv.step_wait = venv.step_wait  # bound to this object
    with pytest.raises(ValueError, match=r"VecNormalize.*self\.venv"):
        tiny(venv).learn(32)


def test_an_env_that_format_3_pickled_with_its_replaced_step_still_steps():
    env = Counter()
    env.reset()
    env.step = pickle.loads(b"csb3_kindle.collect.access\nStepTap\n)R.")
    vars(env.step).update(env=env, own_step=None)
    np.testing.assert_array_equal(env.step(0)[0], [0])
