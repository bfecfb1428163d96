import re
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import differences, step_values, tiny
from stable_baselines3 import PPO

from sb3_kindle import Kindle, VecIntrinsicReward, VectorIntrinsicReward
from sb3_kindle.arrays import as_numpy
from sb3_kindle.collect.vector_env import VectorEnvAdapter
from sb3_kindle.integrations.crafter_rules import VITALS, crafter_score

pytest.importorskip("craftax", reason="needs Craftax: scripts/setup craftax")
jnp = pytest.importorskip("jax.numpy")

# For all tests, since each number of envs is compiled anew.
N_ENVS = 16
IDLE = np.zeros(N_ENVS, int)


@pytest.fixture
def small_textures(monkeypatch):
    """Craftax would first spend a minute on textures of sizes that no agent sees, and write them into its package."""
    from craftax.craftax_classic import constants, renderer

    size = constants.BLOCK_PIXEL_SIZE_AGENT
    monkeypatch.setattr(renderer, "load_all_textures", lambda: {size: constants.load_all_textures_given_size(size)})


def symbolic(**keywords):
    return gym.make_vec("Kindle/CraftaxClassicSymbolic-v0", N_ENVS, **keywords)


def vitals_in(observation):
    """Craftax shows them in tenths, before the direction, the light and sleep."""
    return np.round(10 * observation[..., -10:-6]).tolist()


def test_random_play_dies_with_its_true_last_observation_and_scores_as_a_random_agent_does():
    env, episodes = symbolic(), []
    env.reset(seed=0)
    for actions in np.random.default_rng(0).integers(17, size=(400, N_ENVS)):
        observations, _, terminated, truncated, infos = as_numpy(env.step(actions))
        assert vitals_in(observations) == np.transpose([infos[name] for name in VITALS]).tolist()
        assert not truncated.any() and np.array_equal(terminated, infos["_final_obs"])
        for n in terminated.nonzero()[0]:
            last = infos["final_info"]
            assert vitals_in(infos["final_obs"][n]) == [last[name][n] for name in VITALS]
            assert last["health"][n] == 0 and vitals_in(observations[n]) == [9] * 4
            episodes.append({name: flags[n] for name, flags in last["achievements"].items()})
    assert observations in env.observation_space
    assert len(episodes[0]) == 22 and 1 < crafter_score(episodes) < 2.5


def test_the_time_limit_truncates_and_every_episode_has_a_world_of_its_own():
    env = symbolic(max_episode_steps=2)
    env.reset(seed=0)
    maps = [np.array(env.states.map)]
    for t in range(4):
        _, _, terminated, truncated, _ = env.step(IDLE)
        assert not terminated.any() and truncated.tolist() == [t % 2 == 1] * N_ENVS
        maps.append(np.array(env.states.map))
    assert len(np.unique(np.concatenate(maps), axis=0)) == 3 * N_ENVS


def test_a_seed_or_a_copy_repeats_a_run():
    def run(env):
        return [as_numpy(env.step(IDLE + t)[:4]) for t in range(8)]

    first, second, other = (symbolic(max_episode_steps=5) for _ in range(3))
    for env, seed in ((first, 0), (second, 0), (other, 1)):
        env.reset(seed=seed)
    copy = deepcopy(first)
    expected = run(first)
    assert not differences(expected, run(second)) and not differences(expected, run(copy))
    assert differences(expected, run(other))


def test_the_wrapper_feels_each_vital_below_five():
    env = VectorIntrinsicReward(symbolic(), surprise_weight=0)
    env.reset(seed=0)
    states = env.unwrapped.states
    env.unwrapped.states = states.replace(player_food=states.player_food - 5, player_drink=states.player_drink - 7)
    assert np.array(env.step(IDLE)[4]["reward_homeo"]) == pytest.approx(-(1 + 3) / 5)


def test_ppo_is_paid_the_stock_needs_through_the_adapter():
    env = VecIntrinsicReward(VectorEnvAdapter(symbolic(max_episode_steps=3)), surprise_weight=0)
    model = PPO("MlpPolicy", env, n_steps=4, n_epochs=1, device="cpu").learn(1)
    assert env.diagnostics()["homeostatic_variables"] == list(VITALS)
    assert env.diagnostics()["life_steps"] == 4 * N_ENVS
    assert [episode["l"] for episode in model.ep_info_buffer] == [3] * N_ENVS


def test_the_agent_trains_on_pictures_of_bytes_with_the_stock_needs(small_textures):
    env = gym.make_vec("Kindle/CraftaxClassicPixels-v0", N_ENVS, max_episode_steps=3)
    observations, _ = as_numpy(env.reset(seed=0))
    assert observations in env.observation_space and observations.shape[1:] == (63, 63, 3) and observations.max() > 200
    model = tiny(env, "CnnPolicy", n_steps=4, n_epochs=1)
    assert step_values(model, 1, "reward_novelty").min() > 0
    assert model.diagnostics()["homeostatic_variables"] == list(VITALS)
    assert {episode["l"] for episode in model.ep_info_buffer} == {3}


def test_misuse_is_refused():
    with pytest.raises(gym.error.ResetNeeded):
        (env := symbolic()).step(IDLE)
    with pytest.raises(ValueError, match="reset_mask"):
        env.reset(options={"reset_mask": IDLE == 0})
    env.reset()
    for actions in (IDLE + 17, IDLE[1:], IDLE + 0.5, jnp.zeros(N_ENVS), jnp.zeros(1, int), jnp.array(IDLE - 1)):
        with pytest.raises(ValueError, match=r"Discrete\(17\)"):
            env.step(actions)


def test_the_manuals_example_prints_a_score(monkeypatch, capsys):
    learn, make_vec = Kindle.learn, gym.make_vec
    monkeypatch.setattr(Kindle, "learn", lambda self, steps, callback: learn(self, 1, callback))
    monkeypatch.setattr(gym, "make_vec", lambda env_id, num_envs: make_vec(env_id, N_ENVS, max_episode_steps=8))
    page = (Path(__file__).parents[2] / "docs/open-worlds.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 5
