"""The envs in which order or surprise has a job."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sb3_kindle  # noqa: F401, registers the envs
from sb3_kindle.envs import aerials, garden, plates, switchboard

IDS = ["Kindle/Garden-v0", "Kindle/Plates-v0", "Kindle/FickleRooms-v0", "Kindle/Currents-v0"]
IDS += ["Kindle/Aerials-v0", "Kindle/Switchboard-v0"]


def infos_under(env, actions):
    env.reset(seed=0)
    return [env.step(action)[4] for action in actions]


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.filterwarnings("error")
def test_the_checker_passes_and_rendering_moves(env_id):
    check_env(gym.make(env_id).unwrapped)
    env, frames = gym.make(env_id, render_mode="rgb_array"), set()
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(30):
        observation, reward, terminated, *_ = env.step(env.action_space.sample())
        assert observation in env.observation_space and not reward and not terminated
        frames.add(env.render().tobytes())
    assert len(frames) > 1


@pytest.mark.parametrize(
    ("env_id", "rounds"),
    [(IDS[0], [garden.PULL, garden.RIGHT]), (IDS[1], [plates.SPIN, plates.RIGHT] * 3 + [plates.SPIN, plates.LEFT] * 3)],
)
def test_order_is_lost_without_upkeep_and_kept_with_it(env_id, rounds):
    idle, busy = (infos_under(gym.make(env_id), np.resize(actions, 200)) for actions in ([0], rounds))
    assert np.mean([info["tidy"] for info in idle[100:]]) < 0.1
    assert np.mean([info["tidy"] for info in busy[100:]]) > 0.7


def test_aerials_drift_unless_they_are_turned_back():
    def tidiness(turn):
        env, shares = gym.make(IDS[4]).unwrapped, []
        (place, *bearings), _ = env.reset(seed=0)
        for _ in range(2000):
            (place, *bearings), *_, info = env.step(turn if bearings[place] else aerials.NEXT)
            shares.append(info["tidy"])
        return np.mean(shares)

    assert tidiness(aerials.NEXT) < 0.4 and tidiness(aerials.TURN_LEFT) > 0.8


def test_only_the_panel_whose_turn_it_is_is_wired_anew():
    env = gym.make(IDS[5], period=10).unwrapped
    infos_under(env, [0] * 10)
    before = env.wiring.copy()
    flags = [(env.step(switchboard.NEXT)[4]["changed"], env.panel) for _ in range(4)]
    assert (env.wiring != before).any((1, 2)).tolist() == [False, True, False, False]
    assert [panel for changed, panel in flags if changed] == [1]
    lamp = env.lamp
    assert env.step(2)[0].tolist() == [env.panel, env.wiring[env.panel, 2, lamp]]


def test_the_gardens_lane_opens_on_time():
    env, places = gym.make(IDS[0], opens_after=20, lane=4).unwrapped, []
    env.reset(seed=0)
    for _ in range(40):
        places.append(env.step(garden.LEFT)[0][:10].argmax())
    assert min(places[:20]) == 4 and places[-1] == 0


def test_only_the_room_whose_turn_it_is_changes():
    env = gym.make(IDS[2], period=10).unwrapped
    infos_under(env, [0] * 10)
    before = env.moves.copy()
    infos_under(env, [0])
    changed = (env.moves != before).any(-1)
    assert changed[:4, 4:].sum() == changed.sum() > 8


def test_a_current_turns_strokes_in_its_quarter_alone():
    env = gym.make(IDS[3]).unwrapped
    env.reset(seed=0)
    strokes = {}
    for start in (-0.5, 0.5):
        env.position = np.float32([start, start])
        position, *_, info = env.step(np.float32([1, 0]))
        strokes[info["changed"]] = position - start
    assert strokes[False] == pytest.approx([0.15, 0], abs=1e-6)
    assert strokes[True][0] < 0 and np.linalg.norm(strokes[True]) == pytest.approx(0.15)


def test_the_sparse_reacher_pays_where_its_two_goals_meet():
    pytest.importorskip("mujoco")
    env = gym.make("Kindle/SparseReacher-v0")
    env.reset(seed=0)
    for gap, paid in ((0.02, 1), (0.04, 0)):
        arm = env.unwrapped
        arm.set_state(np.array([0, 0, 0.21 - gap, 0]), np.zeros(4))
        observation, reward, _, _, info = env.step(np.zeros(2, np.float32))
        assert np.linalg.norm(observation["achieved_goal"] - observation["desired_goal"]) == pytest.approx(gap)
        assert reward == info["is_success"] == paid
