"""Envs that overwrite their action, and recorders that compare the keys of infos."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv
from wrapper_fixtures import KEYS, WEIGHTS, Noise

from sb3_kindle import IntrinsicRewardWrapper, VecIntrinsicReward, VectorIntrinsicReward

WRAPPERS = {
    "single": lambda make_env, **keywords: IntrinsicRewardWrapper(make_env(), **keywords),
    "vec": lambda make_env, **keywords: VecIntrinsicReward(DummyVecEnv([make_env]), **keywords),
    "vector": lambda make_env, **keywords: VectorIntrinsicReward(SyncVectorEnv([make_env]), **keywords),
}


class OverwritingEnv(Noise):
    def __init__(self, overwrites):
        super().__init__(action_space=spaces.Box(-1, 1, (2,)))
        self.observation_space.seed(0)
        self.overwrites = overwrites

    def step(self, action):
        if self.overwrites:
            action[:] = np.nan
        return super().step(action)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_world_model_reads_the_action_from_before_the_env_overwrote_it(kind):
    def collect_rewards(overwrites):
        env = WRAPPERS[kind](partial(OverwritingEnv, overwrites), **WEIGHTS, seed=0)
        env.reset()
        shape = (6, 2) if kind == "single" else (6, 1, 2)
        return [env.step(action)[1] for action in np.linspace(-1, 1, 12, dtype=np.float32).reshape(shape)]

    np.testing.assert_array_equal(collect_rewards(True), collect_rewards(False))


@pytest.mark.parametrize("kind", ["single", "vector"])
@pytest.mark.parametrize("passthrough", [False, True])
@pytest.mark.parametrize("wrapper", [gym.wrappers.OrderEnforcing, gym.wrappers.FlattenObservation])
def test_a_reset_has_the_info_keys_of_a_step(kind, passthrough, wrapper):
    env = WRAPPERS[kind](lambda: wrapper(gym.make("CartPole-v1")), monitor=False, passthrough=passthrough)
    _, reset_info = env.reset(seed=0)
    *_, step_info = env.step(0 if kind == "single" else np.zeros(1, int))
    assert reset_info.keys() == step_info.keys()
    for key, value in reset_info.items():
        assert np.asarray(value).dtype == np.asarray(step_info[key]).dtype
    assert [reset_info[key] for key in KEYS if key in reset_info] == ([] if passthrough else [0] * len(KEYS))
