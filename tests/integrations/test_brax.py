"""Brax and MuJoCo Playground themselves, on the CPU."""

import re
from pathlib import Path

import numpy as np
import pytest
from agent_tools import is_finite, remembered, tiny

from sb3_kindle import VectorIntrinsicReward

brax_envs = pytest.importorskip("brax.envs")
jax = pytest.importorskip("jax")

from sb3_kindle.integrations.brax_env import BraxEnv  # noqa: E402


@pytest.fixture(scope="module")
def pendulums():
    return BraxEnv(brax_envs.get_environment("inverted_pendulum", backend="mjx"), 4, max_episode_steps=12)


def test_falls_and_time_limits_are_told_apart_and_their_last_states_kept(pendulums):
    model = tiny(pendulums, extrinsic_weight=1).learn(256)
    fallen = np.abs(remembered(model, "next")[:, 1]) > 0.2
    assert fallen.any() and np.array_equal(remembered(model, "terminated"), fallen)
    assert np.abs(remembered(model, "observation")[:, 1]).max() <= 0.2
    assert max(episode["l"] for episode in model.ep_info_buffer) == 12


def test_a_seed_repeats_a_run_and_episodes_start_apart(pendulums):
    first, second = (remembered(tiny(pendulums).learn(256), "observation") for _ in range(2))
    assert np.array_equal(first, second)
    assert len(np.unique(first[(np.abs(first) <= 0.011).all(1)], axis=0)) > 8


def test_the_wrapper_answers_in_jax_arrays(pendulums):
    env = VectorIntrinsicReward(pendulums, extrinsic_weight=1)
    env.reset(seed=0)
    observation, rewards, _, _, infos = env.step(jax.numpy.zeros((4, 1)))
    assert all(isinstance(part, jax.Array) for part in (observation, rewards, infos["reward_novelty"]))
    assert np.allclose(rewards, 1 + infos["reward_intrinsic"])


def test_training_wrappers_are_refused():
    with pytest.raises(ValueError, match="training wrappers"):
        BraxEnv(brax_envs.create("inverted_pendulum", backend="mjx"), 4)


def test_playground_trains_on_warp_with_the_episode_length_and_action_repeat_of_its_config():
    registry = pytest.importorskip("mujoco_playground").registry
    overrides = {"impl": "warp", "episode_length": 20, "action_repeat": 2}
    env = BraxEnv(registry.load("CartpoleBalance", config_overrides=overrides), 2)
    model = tiny(env, extrinsic_weight=1).learn(64)
    assert {episode["l"] for episode in model.ep_info_buffer} == {10}
    assert is_finite(model) and not remembered(model, "terminated").any()
    # The reward of one simulator step is at most 1, and near 1 while the pole is upright.
    assert all(10 < episode["r"] <= 20 for episode in model.ep_info_buffer)


def test_the_manuals_playground_example_builds_its_env():
    """``BraxEnv`` traces Playground's reset, which fails on a broken backend. Compiling it would take minutes."""
    pytest.importorskip("mujoco_playground")
    manual = (Path(__file__).parents[2] / "docs/simulators.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(from mujoco_playground.*?)\nKindle\(", manual, re.DOTALL)[1]
    namespace = {}
    exec(example, namespace)
    assert namespace["env"].observation_space.shape == (4096, 17)
    assert namespace["env"].max_episode_steps == 1000
