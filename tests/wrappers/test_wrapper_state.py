import os
import pickle
from copy import deepcopy
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from wrapper_fixtures import WEIGHTS, Noise, Tally, cartpole, column, live, live_vec, same

from sb3_kindle import IntrinsicRewardWrapper, Kindle, VecIntrinsicReward


@pytest.mark.parametrize("cells", ["digest", "latent"])
def test_a_restored_wrapper_pays_the_same_whatever_its_seed(cells, tmp_path):
    circuit_kwargs = {"drives": [Tally()], "novelty_cells": cells}
    saved, restored = (cartpole(seed=seed, circuit_kwargs=circuit_kwargs) for seed in (0, 1))
    live(saved, 600)
    live(restored, 50)
    saved.save(tmp_path / "state.pt")
    restored.load_state_dict(th.load(tmp_path / "state.pt", weights_only=True))
    np.testing.assert_array_equal(live(restored, 200, seed=5)[0], live(saved, 200, seed=5)[0])


@pytest.mark.parametrize("duplicate", [deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_made_within_an_episode_goes_on_alike(duplicate):
    env = IntrinsicRewardWrapper(Noise(length=1000), **WEIGHTS)
    live(env, 50)
    twin = duplicate(env)
    assert [twin.step(1)[1] for _ in range(100)] == [env.step(1)[1] for _ in range(100)]


def test_an_old_wrapper_whose_envs_do_not_fill_whole_batches_learns_on_alike_when_restored():
    saved, restored = (VecIntrinsicReward(make_vec_env(Noise, 100), seed=seed, **WEIGHTS) for seed in (0, 1))
    live_vec(saved, 45)
    restored.load_state_dict(saved.state_dict())
    update = saved.reward_core.learner.step = Mock(wraps=saved.reward_core.learner.step)
    np.testing.assert_array_equal(live_vec(restored, 25)[0], live_vec(saved, 25)[0])
    assert update.call_count >= 2


def test_a_state_is_a_snapshot():
    env = cartpole()
    state = env.state_dict()
    live(env, 100)
    assert same(state, cartpole().state_dict())


@pytest.mark.parametrize("n_envs", [1, 5])
def test_counts_carry_over_to_another_number_of_envs(n_envs):
    saved, restored = (
        VecIntrinsicReward(make_vec_env(lambda: Noise(spaces.Discrete(1)), n), **WEIGHTS) for n in (3, n_envs)
    )
    live_vec(saved, 33)
    restored.load_state_dict(saved.state_dict())
    assert live_vec(restored, 40)[1][0]["reward_novelty"] == pytest.approx(100**-0.5)


def test_a_failed_save_leaves_the_previous_file_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    env, path = cartpole(), tmp_path / "state.pt"
    env.save(path)
    live(env, 10)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        env.save(path)
    env.load(path)
    assert env.diagnostics()["life_steps"] == 0 and list(tmp_path.iterdir()) == [path]


def test_a_wrong_state_is_named_and_changes_nothing(tmp_path):
    env = cartpole()
    live(env, 50)
    before = env.state_dict()
    (tmp_path / "cut.pt").write_bytes(env.state_bytes()[:500])
    with pytest.raises(ValueError, match=r"cut\.pt is truncated"):
        env.load(tmp_path / "cut.pt")
    wrong = {
        "not the state": {"weight": th.zeros(1)},
        "newer": before | {"format_version": 10**6},
        "fields and shapes": IntrinsicRewardWrapper(Noise()).state_dict(),
        "other sizes": IntrinsicRewardWrapper(Noise(spaces.Box(0, 1, (4,))), **WEIGHTS).state_dict(),
        "tally": cartpole(circuit_kwargs={"drives": [Tally()]}).state_dict(),
    }
    for message, state in wrong.items():
        with pytest.raises(ValueError, match=message):
            env.load_state_dict(state)
    assert same(before, env.state_dict())


@pytest.fixture(scope="module")
def agent():
    keywords = {"n_steps": 64, "n_epochs": 1, "compile": False, "circuit_kwargs": {"drives": [Tally()]}}
    return Kindle("MlpPolicy", "CartPole-v1", **WEIGHTS, **keywords, seed=0).learn(128)


def test_a_wrapper_goes_on_from_an_agent_and_leaves_it_unchanged(agent):
    weights = deepcopy(agent.policy.state_dict())
    env = cartpole(model=agent)
    assert th.equal(env.reward_core.learner.predictor.encoder.hidden.weight, agent.policy.encoder.hidden.weight)
    rewards, infos = live(env, 80)
    assert infos[0]["reward_tally"] == 129
    assert same(weights, agent.policy.state_dict()) and agent.tasks.current.circuit.drives[-1].count == 128
    np.testing.assert_array_equal(live(gym.make(env.spec), 80)[0], rewards)


def test_an_agent_can_be_given_by_path_without_moving_the_global_generators(agent, tmp_path):
    agent.save(tmp_path / "agent")
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], th.get_rng_state()
    env = cartpole(model=str(tmp_path / "agent.zip"))
    assert same(before, (np.random.get_state()[1].tolist(), np.random.get_state()[2], th.get_rng_state()))
    np.testing.assert_array_equal(live(env, 50)[0], live(cartpole(model=agent), 50)[0])


def test_an_agent_of_pictures_serves_an_env_with_channels_last():
    space = spaces.Box(0, 255, (36, 40, 3), np.uint8)
    agent = Kindle("CnnPolicy", Noise(space), buffer_size=100)
    _, infos = live(IntrinsicRewardWrapper(Noise(space), model=agent, **WEIGHTS), 40)
    assert column(infos, "reward_surprise").min() > 0


def test_an_agent_whose_rewards_alone_were_normalised_serves(tmp_path):
    Kindle("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False)).save(tmp_path / "agent")
    assert column(live(cartpole(model=tmp_path / "agent.zip"), 5)[1], "reward_surprise").min() > 0


def test_an_agent_that_cannot_read_the_env_is_refused(agent):
    with pytest.raises(ValueError, match="The model knows"):
        IntrinsicRewardWrapper(Noise(), model=agent)
    with pytest.raises(ValueError, match="VecNormalize"):
        cartpole(model=Kindle("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"))))
