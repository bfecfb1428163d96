"""Envs that refill one array or one info dict, or that overwrite the action they are given."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import differences, remembered_transitions, tiny, whole_state
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from toy_envs import Counter, Noise

NEEDS = [
    {"name": "count", "target": 0, "tolerance": 1, "info_key": "count"},
    {"name": "nested", "target": 0, "tolerance": 1, "read": lambda observation, info: info["body"]["level"][0]},
]


class Refilling(gym.Wrapper):
    """With ``reuse``, every step and reset hands out the same array and the same nested info."""

    def __init__(self, reuse=True):
        super().__init__(Counter())
        self.reuse, self.array = reuse, None

    def _refill(self, observation):
        if self.array is None or not self.reuse:
            self.array, self.info = np.zeros(1, np.float32), {"body": {"level": np.zeros(1)}}
        self.array[:] = self.info["body"]["level"][:] = self.info["count"] = float(observation[0])
        return self.array, self.info

    def reset(self, **keywords):
        return self._refill(self.env.reset(**keywords)[0])

    def step(self, action):
        observation, *outcome, _ = self.env.step(action)
        observation, info = self._refill(observation)
        return observation, *outcome, info


BATCHES = {
    "dummy": DummyVecEnv,
    "normalised": lambda makers: VecNormalize(DummyVecEnv(makers)),
    "stacked": lambda makers: VecFrameStack(DummyVecEnv(makers), 2),
    **{mode.name: partial(SyncVectorEnv, autoreset_mode=mode, copy=False) for mode in AutoresetMode},
}


@pytest.mark.parametrize("batch", BATCHES)
def test_an_env_that_refills_its_data_gives_the_run_of_one_that_copies(batch):
    envs = [BATCHES[batch]([partial(Refilling, reuse)] * 2) for reuse in (True, False)]
    assert not differences(*(whole_state(tiny(env, homeostasis=NEEDS).learn(128)) for env in envs))


def test_a_worker_that_refills_its_array_keeps_each_last_observation():
    env = SubprocVecEnv([Refilling], "fork")
    try:
        assert remembered_transitions(tiny(env).learn(32)) == Counter.TRANSITIONS
    finally:
        env.close()


def test_an_env_that_overwrites_its_action_gives_the_run_of_one_that_does_not():
    class Scribbler(gym.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            action[:] = 9
            return result

    plain, scribbled = (Noise(action_space=spaces.Box(-1, 1, (2,))) for _ in range(2))
    assert not differences(*(whole_state(tiny(env).learn(64)) for env in (plain, Scribbler(scribbled))))
