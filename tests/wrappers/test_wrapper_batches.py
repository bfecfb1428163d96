import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from wrapper_fixtures import KEYS, WEIGHTS, Noise, cartpole, column, live, live_vec, same

from sb3_kindle import VecIntrinsicReward, VectorIntrinsicReward


def vector_cartpole(n_envs, mode):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * n_envs, autoreset_mode=mode)
    return VectorIntrinsicReward(envs, **WEIGHTS, seed=0)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_every_autoreset_mode_pays_what_a_single_env_is_paid(mode):
    expected, _ = live(cartpole(), 150)
    envs, paid = vector_cartpole(1, mode), []
    envs.reset(seed=0)
    envs.single_action_space.seed(0)
    for _ in expected:
        _, reward, terminated, truncated, _ = envs.step(np.array([envs.single_action_space.sample()]))
        paid.append(reward[0])
        if (terminated | truncated)[0] and mode is AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": terminated | truncated})
        elif (terminated | truncated)[0] and mode is AutoresetMode.NEXT_STEP:
            before = envs.state_dict()
            _, reward, _, _, infos = envs.step(np.array([0]))
            assert reward[0] == 0 and not infos["_reward_novelty"][0]
            assert same(before, envs.state_dict())
    np.testing.assert_allclose(paid, expected, atol=1e-9)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_envs_that_end_at_different_times_are_paid_as_in_a_vec_env(mode):
    expected, _ = live_vec(VecIntrinsicReward(make_vec_env("CartPole-v1", 3), **WEIGHTS, seed=0), 80)
    envs = vector_cartpole(3, mode)
    envs.reset(seed=0)
    envs.single_action_space.seed(0)
    for row in expected:
        _, rewards, ended, _, infos = envs.step(np.array([envs.single_action_space.sample() for _ in row]))
        np.testing.assert_allclose(rewards, row, atol=1e-5, rtol=1e-5)
        assert all(infos[key].shape == (3,) for key in KEYS)
        if ended.any() and mode is AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": ended})


def test_a_native_vector_env_counts_only_its_real_steps():
    envs, real = VectorIntrinsicReward(gym.make_vec("CartPole-v1", 5), **WEIGHTS), 0
    envs.reset(seed=0)
    for _ in range(40):
        real += envs.step(np.zeros(5, int))[4]["reward_extrinsic"].sum()
    assert envs.diagnostics()["life_steps"] == real < 200


def test_the_circuit_reads_raw_observations_beneath_frame_stacking():
    plain = VecIntrinsicReward(make_vec_env("CartPole-v1", 2), **WEIGHTS, seed=0)
    stacked = VecIntrinsicReward(VecFrameStack(make_vec_env("CartPole-v1", 2), 3), **WEIGHTS, seed=0)
    expected, infos = live_vec(plain, 60)[1], live_vec(stacked, 60)[1]
    for key in ("reward_homeo", "reward_novelty"):
        assert column(infos, key).any()
        np.testing.assert_array_equal(column(infos, key), column(expected, key))


def test_outside_vec_normalize_is_refused_with_the_right_order():
    with pytest.raises(ValueError, match=r"VecNormalize\(VecIntrinsicReward"):
        VecIntrinsicReward(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))


def test_vec_normalize_can_still_be_saved_through_an_outer_wrapper(tmp_path):
    VecFrameStack(VecNormalize(VecIntrinsicReward(make_vec_env("CartPole-v1"))), 2).save(tmp_path / "statistics")
    assert isinstance(VecNormalize.load(tmp_path / "statistics", make_vec_env("CartPole-v1")), VecNormalize)


def test_the_env_with_a_nan_is_named():
    venv = VecIntrinsicReward(DummyVecEnv([Noise] * 3))
    venv.reset()
    venv.set_attr("once", {"observation": np.full(3, np.nan)}, indices=2)
    with pytest.raises(ValueError, match=" 2 gave"):
        venv.step(np.zeros(3, int))
