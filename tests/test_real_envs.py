from importlib.util import find_spec

import gymnasium as gym
import pytest
import torch as th
from agent_tools import is_finite, reloaded, tiny, weights
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

needs_box2d = pytest.mark.skipif(not find_spec("Box2D"), reason="needs Box2D, built with swig and a C++ compiler")


def assert_lives_in(env, policy="MlpPolicy", needs=()):
    model = tiny(env, policy, n_steps=16, n_epochs=1, buffer_size=64)
    before = weights(model)
    report = model.learn(48).diagnostics()
    assert is_finite(model)
    assert not th.equal(before, weights(model))
    assert report["homeostatic_variables"] == list(needs)
    assert min(report["reward_surprise"], report["reward_novelty"]) > 0
    observation = model.get_env().reset()
    actions, _ = model.predict(observation, deterministic=True)
    assert model.action_space.contains(actions[0])
    assert (reloaded(model).predict(observation, deterministic=True)[0] == actions).all()


@pytest.mark.parametrize(
    ("env_id", "needs"),
    [
        ("Hopper-v5", ["height", "tilt"]),
        ("Humanoid-v5", ["height"]),
        pytest.param("LunarLander-v3", ["tilt"], marks=needs_box2d),
        ("Blackjack-v1", []),
        ("FrozenLake-v1", []),
    ],
)
def test_a_stock_env_trains_with_its_needs(env_id, needs):
    assert_lives_in(env_id, needs=needs)


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Walker2d-v5", "Humanoid-v5"])
def test_a_walker_is_born_healthy_and_unhealthy_when_it_falls(env_id):
    pytest.importorskip("mujoco")
    env = gym.make(env_id)
    needs = tiny(env).tasks.current.circuit.read_needs.variables

    def healthy(observation):
        return all(abs(observation[need.index] - need.target) <= need.tolerance for need in needs)

    observation, terminated = env.reset(seed=0)[0], False
    assert healthy(observation)
    while not terminated:
        observation, _, terminated, _, _ = env.step(env.action_space.sample())
    assert not healthy(observation)


def test_stacked_atari_frames_train():
    gym.register_envs(pytest.importorskip("ale_py", reason="needs ale-py, which has no build for Python 3.15"))
    assert_lives_in(VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4), "CnnPolicy")


@pytest.mark.parametrize(("wrapper", "policy"), [("ImgObsWrapper", "CnnPolicy"), ("FlatObsWrapper", "MlpPolicy")])
def test_minigrid_trains_without_its_text(wrapper, policy):
    wrappers = pytest.importorskip("minigrid.wrappers")
    assert_lives_in(getattr(wrappers, wrapper)(gym.make("MiniGrid-Empty-5x5-v0")), policy)


def test_raw_minigrids_text_is_refused_by_name_with_the_wrapper_to_use():
    pytest.importorskip("minigrid")
    with pytest.raises(ValueError, match=r"'mission'.*ImgObsWrapper"):
        tiny("MiniGrid-Empty-5x5-v0", "MultiInputPolicy")
