"""Conventions of Isaac Lab, ManiSkill and gymnax, on mocks of their interfaces."""

import numpy as np
import pytest
import torch as th
from agent_tools import tiny
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from tensor_envs import OPEN, Isaac, SameStep, Undeclared
from toy_envs import Counter

from sb3_kindle import VectorIntrinsicReward


class GroupedIsaac(Isaac):
    def __init__(self, group_names, action_space=OPEN):
        self.single_observation_space = spaces.Dict(dict.fromkeys(group_names, OPEN))
        self.single_action_space = action_space
        super().__init__()

    def observe(self, counts):
        return dict.fromkeys(self.single_observation_space, counts)


def find_actor_groups(model):
    """The groups whose values change the deterministic action."""
    zeros = {name: np.zeros(1, np.float32) for name in model.observation_space}
    reference, _ = model.predict(zeros, deterministic=True)
    return {name for name in zeros if model.predict(zeros | {name: np.ones(1)}, deterministic=True)[0] != reference}


@pytest.mark.parametrize(
    ("actor_groups", "critic_groups"),
    [
        ({"policy", "proprio", "perception"}, {"critic"}),
        ({"policy", "proprio", "wrist_image"}, {"perception"}),
        ({"policy"}, {"teacher", "privileged_proprio"}),
    ],
)
def test_the_actor_reads_isaacs_sensor_groups(actor_groups, critic_groups):
    assert find_actor_groups(tiny(GroupedIsaac(actor_groups | critic_groups), "MultiInputPolicy")) == actor_groups


def test_an_unknown_isaac_group_needs_privileged_keys():
    env = GroupedIsaac(["policy", "terrain"])
    with pytest.raises(ValueError, match=r"privileged_keys=\['terrain'\]"):
        tiny(env, "MultiInputPolicy")
    assert find_actor_groups(tiny(env, "MultiInputPolicy", privileged_keys=[])) == {"policy", "terrain"}
    env.privileged_keys = ["terrain"]
    assert find_actor_groups(tiny(env, "MultiInputPolicy")) == {"policy"}


@pytest.mark.parametrize(
    ("action_space", "expected"), [(spaces.Discrete(3), (2, 1)), (spaces.MultiDiscrete([2, 3, 4]), (2, 3))]
)
def test_isaac_gets_discrete_actions_with_a_feature_axis(action_space, expected):
    env = GroupedIsaac(["policy"], action_space)
    tiny(env, "MultiInputPolicy").learn(64)
    assert {tuple(actions.shape) for actions in env.received} == {expected}


def test_the_wrapper_pays_the_same_for_isaacs_action_column_as_for_a_vector():
    def collect_rewards(shape):
        env = VectorIntrinsicReward(GroupedIsaac(["policy", "terrain"], spaces.Discrete(3)), seed=0)
        env.reset(seed=0)
        return th.stack([env.step(th.tensor([step % 3, 1]).reshape(shape))[1] for step in range(6)])

    assert th.equal(collect_rewards((2, 1)), collect_rewards((2,)))


class RenderingEnv(SameStep):
    """As in ManiSkill, ``render`` returns one tensor for all envs, or a viewer in the mode ``human``."""

    render_count = 0

    def render(self):
        self.render_count += 1
        if self.render_mode == "human":
            return object()
        return th.arange(self.num_envs, dtype=th.uint8).reshape(-1, 1, 1, 1).expand(-1, 4, 6, 3)


def test_a_tensor_of_frames_is_tiled():
    env = RenderingEnv()
    env.render_mode = "rgb_array"
    frame = tiny(env).get_env().render()
    assert (frame.shape, frame.dtype) == ((8, 6, 3), np.uint8)
    assert frame[:, 0, 0].tolist() == [0] * 4 + [1] * 4


def test_a_viewer_is_rendered_once():
    env = RenderingEnv()
    env.render_mode = "human"
    assert tiny(env).get_env().render() is None
    assert env.render_count == 1


def test_maniskill_without_auto_reset_is_refused():
    env = SameStep()
    env.auto_reset = False
    with pytest.raises(ValueError, match="auto_reset=True"):
        tiny(env)


def test_gymnax_without_final_observations_resets_in_the_same_step():
    class GymnaxToVectorGymWrapper(Undeclared):
        pass

    model = tiny(GymnaxToVectorGymWrapper()).learn(64)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(6, 3), (10, 4)}


def test_an_undeclared_mode_that_is_not_next_step_is_refused_with_the_fix():
    env = Undeclared()
    with pytest.raises(ValueError, match=r"declares no autoreset mode.*SAME_STEP"):
        tiny(env).learn(64)
    env.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert {episode["l"] for episode in tiny(env).learn(64).ep_info_buffer} == {3, 4}


class UndeclaredNextStep(VectorEnv):
    """Forwards to a ``NEXT_STEP`` env, and hides its mode."""

    metadata = {}  # noqa: RUF012

    def __init__(self):
        self.inner_env = SyncVectorEnv([Counter] * 2)
        self.num_envs = 2
        self.single_observation_space = self.inner_env.single_observation_space
        self.single_action_space = self.inner_env.single_action_space
        self.observation_space = self.inner_env.observation_space
        self.action_space = self.inner_env.action_space

    def reset(self, **keywords):
        return self.inner_env.reset(**keywords)

    def step(self, actions):
        return self.inner_env.step(actions)


def test_an_undeclared_next_step_env_trains():
    model = tiny(UndeclaredNextStep()).learn(64)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(6, 6)}
