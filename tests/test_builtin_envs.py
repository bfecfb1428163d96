import gymnasium as gym
import numpy as np
import pytest
from agent_tools import tiny
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_kindle.envs.grid_world import FOOD
from sb3_kindle.envs.key_to_door import EAT_APPLE, TAKE_KEY

every_env = pytest.mark.parametrize("env_id", ["Kindle/GridWorld-v0", "Kindle/RandomWalk-v0", "Kindle/KeyToDoor-v0"])


def wander(env, n_steps):
    """Each step's observation, action and result under random actions."""
    observation, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(env.action_space.n, size=n_steps):
        result = env.step(action)
        yield observation, action, *result
        observation = result[0]


def play_key_to_door(env, choose):
    observations, rewards, done = [env.reset()[0]], [], False
    while not done:
        observation, reward, done, _, _ = env.step(choose(len(rewards)))
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), np.array(rewards)


@every_env
@pytest.mark.filterwarnings("error")
def test_both_env_checkers_pass_without_a_warning(env_id):
    env = gym.make(env_id).unwrapped
    check_env(env)
    sb3_check_env(env)
    assert env.observation_space.contains(env.reset()[0])


@every_env
def test_evaluation_ends_within_the_time_limit(env_id):
    model = tiny(env_id)
    _, (length,) = evaluate_policy(model, model.get_env(), 1, return_episode_rewards=True)
    assert 0 < length <= gym.spec(env_id).max_episode_steps


@every_env
@pytest.mark.parametrize(("mode", "kind"), [("rgb_array", np.ndarray), ("ansi", str)])
def test_rendering_shows_the_agent_move(env_id, mode, kind):
    env = gym.make(env_id, render_mode=mode)
    frames = [env.render() for _ in wander(env, 15)]
    assert all(isinstance(frame, kind) for frame in frames)
    assert any(not np.array_equal(frame, frames[0]) for frame in frames)


def test_grid_world_energy_falls_each_step_and_rises_on_lasting_food():
    env, fed_at = gym.make("Kindle/GridWorld-v0").unwrapped, set()
    assert env.reset(seed=0)[0][-1] == 1
    for before, _, after, reward, terminated, _, _ in wander(env, 2000):
        old, new = (divmod(int(observation[:25].argmax()), 5) for observation in (before, after))
        assert after[:25].sum() == 1
        assert np.abs(np.subtract(old, new)).sum() <= 1
        assert after[-1] == pytest.approx(np.clip(before[-1] - 0.05 + 0.3 * (new in FOOD), 0, 1), abs=1e-6)
        assert (reward, terminated) == (0, False)
        fed_at |= {new} if after[-1] > before[-1] else set()
    assert len(fed_at) == 3


def test_grid_worlds_need_is_energy_between_03_and_09():
    (need,) = tiny("Kindle/GridWorld-v0").tasks.current.circuit.read_needs.variables
    assert (need.name, need.target, need.tolerance) == ("energy", 0.6, 0.3)


def test_random_walk_moves_one_cell_along_a_line_of_ten():
    for before, action, after, reward, terminated, _, _ in wander(gym.make("Kindle/RandomWalk-v0").unwrapped, 500):
        assert np.array_equal(after, np.eye(10)[np.clip(before.argmax() + 2 * action - 1, 0, 9)])
        assert (reward, terminated) == (0, False)


@pytest.mark.parametrize("tried_at", [1, 2, 3])
def test_the_door_pays_only_for_a_key_taken_at_step_two(tried_at):
    env = gym.make("Kindle/KeyToDoor-v0", length=12)
    _, rewards = play_key_to_door(env, lambda step: TAKE_KEY if step == tried_at else 0)
    assert rewards.tolist() == [0] * 11 + [tried_at == 2]


def test_the_key_is_not_shown_once_taken():
    def observations(action):
        env = gym.make("Kindle/KeyToDoor-v0")
        env.reset(seed=0)
        return play_key_to_door(env, lambda step: action)[0]

    assert np.array_equal(observations(TAKE_KEY), observations(0))


def test_half_the_steps_offer_an_apple_worth_one_plus_unit_noise():
    env = gym.make("Kindle/KeyToDoor-v0", length=4000)
    env.reset(seed=0)
    observations, rewards = play_key_to_door(env, lambda step: EAT_APPLE)
    offered = observations[:-1, 2] == 1
    assert not rewards[~offered].any()
    assert [offered.mean(), rewards[offered].mean(), rewards[offered].std()] == pytest.approx([0.5, 1, 1], rel=0.08)
