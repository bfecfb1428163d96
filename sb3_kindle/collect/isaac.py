"""Isaac Lab's envs as Gymnasium vector envs. It needs no part of Isaac Lab."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

# An Isaac Lab env does not say which network reads an observation group, so the words of its name decide.
CRITIC_WORDS = {"critic", "privileged", "teacher"}
CAMERA_WORDS = {"camera", "cameras", "depth", "image", "images", "rgb"}
ACTOR_WORDS = {"actor", "perception", "policy", "proprio", "proprioception", "sensor", "sensors", "student"}


def find_privileged_groups(group_names: Collection[str]) -> list[str]:
    """The observation groups that only the critic reads, following the agent configs of Isaac Lab's own tasks.

    :raises ValueError: If the name of a group does not show which network reads it.
    """
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in group_names}
    privileged = [name for name in group_names if words[name] & CRITIC_WORDS]
    others = [name for name in group_names if name not in privileged]
    ambiguous = [name for name in others if not words[name] & (ACTOR_WORDS | CAMERA_WORDS)]
    if ambiguous:
        raise ValueError(
            f"Cannot tell whether the actor may read the observation groups {ambiguous}. Pass "
            f"privileged_keys={privileged + ambiguous} to hide them from it, or privileged_keys={privileged} to show "
            "them. List the groups that the task's agent config gives to the critic alone."
        )
    # In a camera task, the images replace the simulator's point cloud as the actor's input.
    if "perception" in others and any(words[name] & CAMERA_WORDS for name in others):
        privileged.append("perception")
    return privileged


class IsaacLabEnv(VectorEnv):
    """A ``gym.Env`` that steps ``num_envs`` envs as one, and resets each in the step that ends it.

    Under ``cfg.is_finite_horizon`` a time limit is a termination.
    """

    def __init__(self, env: gym.Env) -> None:
        self.env, base = env, env.unwrapped
        self.num_envs, self.spec, self.render_mode = env.get_wrapper_attr("num_envs"), base.spec, env.render_mode
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = space = env.get_wrapper_attr("single_observation_space")
        self.single_action_space = env.get_wrapper_attr("single_action_space")
        self.observation_space = batch_space(space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.homeostatic_variables = getattr(base, "homeostatic_variables", None)
        self.finite_horizon = getattr(getattr(base, "cfg", None), "is_finite_horizon", False)

    @cached_property
    def privileged_keys(self) -> list[str]:
        """The env's own ``privileged_keys``, or else the result of :func:`find_privileged_groups`.

        It is computed on demand, since neither a reward wrapper nor a model with its own ``privileged_keys`` needs it.
        """
        if self.env.has_wrapper_attr("privileged_keys"):
            return self.env.get_wrapper_attr("privileged_keys")
        space = self.single_observation_space
        group_names = list(space) if isinstance(space, spaces.Dict) else []
        return find_privileged_groups(group_names) if "policy" in group_names else []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if isinstance(self.single_action_space, spaces.Discrete):
            actions = actions.reshape(self.num_envs, 1)  # Isaac Lab's layout, which its tasks broadcast against
        observation, rewards, terminated, truncated, infos = self.env.step(actions)
        return observation, rewards, terminated | truncated if self.finite_horizon else terminated, truncated, infos

    def render(self) -> Any:
        return (self.env.render(),)

    def close_extras(self, **_: Any) -> None:
        self.env.close()


def as_vector_env(env: Any) -> Any:
    """An env of Isaac Lab's behind its adapter, and any other as it is.

    :raises ValueError: For another ``gym.Env`` that steps many envs, since it may not reset them.
    """
    if not isinstance(env, gym.Env) or isinstance(env, VectorEnv):
        return env
    if not all(hasattr(env.unwrapped, name) for name in ("num_envs", "single_observation_space")):
        return env
    if env.observation_space == env.get_wrapper_attr("single_observation_space"):  # a wrapper has made it one env
        return env
    if not hasattr(env.unwrapped, "cfg"):
        raise ValueError(
            f"{type(env.unwrapped).__name__} steps many envs, but is no vector env. Wrap it in its library's, such as "
            "ManiSkillVectorEnv, or in sb3_kindle.IsaacLabEnv if it resets each env in the step that ends it."
        )
    return IsaacLabEnv(env)
