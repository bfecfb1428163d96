"""Actions are legal wherever the mask can be reached. The envs here refuse any other."""

from functools import partial
from importlib.machinery import ModuleSpec

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import reloaded, tiny
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Masked, Noise


class MaskInInfo(gym.Env):
    """As ``Masked``, with the mask in each info but an episode's last, and in Gymnasium's form."""

    def __init__(self, action_space=None):
        self.inner = Masked(action_space)
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def _info(self):
        masks = tuple(legal.astype(np.int8) for legal in self.inner.legal)
        return {"action_mask": masks if self.action_space.shape else masks[0]}

    def reset(self, **keywords):
        return self.inner.reset(**keywords)[0], self._info()

    def step(self, action):
        *outcome, _ = self.inner.step(action)
        return *outcome, {} if outcome[2] else self._info()


SOURCES = pytest.mark.parametrize("make", [Masked, MaskInInfo])


@pytest.mark.parametrize(
    "batch", [DummyVecEnv, *(partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode)]
)
def test_a_tuple_of_masks_in_the_info_binds_training(batch):
    env = batch([partial(MaskInInfo, spaces.MultiDiscrete([4, 6]))] * 2)
    model = tiny(env).learn(64)
    assert model.diagnostics()["policy_entropy"] == pytest.approx(2 * np.log(2), abs=0.01)


@SOURCES
@pytest.mark.parametrize("n_episodes", [1, 4])
def test_evaluate_policy_is_legal_in_envs_that_have_played_their_share_too(make, n_episodes):
    env = VecNormalize(make_vec_env(make, 3, seed=0))
    _, lengths = evaluate_policy(tiny(make()), env, n_episodes, deterministic=False, return_episode_rewards=True)
    assert lengths == [7] * n_episodes


@SOURCES
def test_eval_callback_is_legal(make):
    callback = EvalCallback(make_vec_env(make, seed=0), eval_freq=16, n_eval_episodes=2, verbose=0)
    tiny(make()).learn(32, callback)
    assert np.isfinite(callback.last_mean_reward)


def test_the_zoos_video_loop_is_legal_although_it_drops_the_infos():
    loop = """
obs, episode_starts = env.reset(), np.ones(1, bool)
for _ in range(30):
    obs, _, dones, _ = env.step(model.predict(obs, episode_start=episode_starts)[0])
    episode_starts = dones
"""
    env = make_vec_env(MaskInInfo, seed=0)
    exec(loop, {"__spec__": ModuleSpec("rl_zoo3.record_video", None), "np": np, "env": env, "model": tiny(Masked())})
    assert len(env.get_attr("inner")[0].taken) == 30


def test_a_loaded_model_that_learned_within_masks_refuses_to_act_without_them():
    model, observations = reloaded(tiny(Masked()).learn(32)), np.zeros((5, 3))
    with pytest.raises(ValueError, match="action_masks"):
        model.predict(observations)
    assert model.predict(observations, action_masks=np.eye(5))[0].tolist() == [0, 1, 2, 3, 4]


def test_a_mask_method_that_only_some_envs_have_is_refused():
    with pytest.raises(ValueError, match="action_masks"):
        tiny(DummyVecEnv([Masked, partial(Noise, action_space=spaces.Discrete(5))]))
