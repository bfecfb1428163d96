"""One life through a schedule of envs, with a score for each env after each stage."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_kindle import checks
from sb3_kindle.collect.access import layers
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.kindle import Kindle
from sb3_kindle.lifelong import EnvLike
from sb3_kindle.models.adapter import AdapterSpec
from sb3_kindle.models.layers import private_seed

type EnvSource = str | Callable[[], gym.Env]
type Stage = tuple[EnvSource, int] | tuple[EnvSource, int, dict[str, Any]]
# Evaluation meets other episodes than training does, and the same ones after every stage.
EVALUATION_SEED = 2**20


def instances(env: VecEnv) -> set[int]:
    """The ids of what really steps, however it is wrapped."""
    *_, base = layers(env)
    return {id(one.unwrapped) for one in base.envs} if isinstance(base, DummyVecEnv) else {id(base)}


def score(model: Kindle, env: EnvLike, n_episodes: int = 10, name: str | None = None) -> float:
    """The mean return of the deterministic policy, within the env's action masks. Nothing is learned from it.

    :param name: Which env of the life ``env`` is an instance of. By default that is found as ``switch_env`` finds it.
    """
    reader, tasks = EnvReader(Kindle._wrap_env(env)), model.tasks
    description = reader.describe(tasks)
    task = tasks.closest(description) if name is None else tasks.named(name)
    if name is None and sum(each.spec.fits(description) for each in tasks) > 1:
        tasks.warn_if_unsure(task, description, "pass name=...")
    if task.spec.normalised and not reader.normalised:
        warnings.warn(f"{task.name} was learned under a VecNormalize, and this env has none. Wrap it so.", stacklevel=2)
    if model.env is not None and instances(reader.env) & instances(model.env):
        model._last_obs = None  # its episodes end here, and training must not go on from the middle of one
    visitor = SimpleNamespace(predict=partial(model.predict, env=task.number))
    return float(np.mean(evaluate_policy(visitor, reader.env, n_episodes, return_episode_rewards=True)[0]))


def _checked(model: Kindle, number: int, stage: Any) -> tuple[EnvSource, int, dict[str, Any]]:
    match stage:
        case (source, steps) | (source, steps, dict()) if isinstance(source, str) or callable(source):
            keywords = stage[2] if len(stage) == 3 else {}
        case _:
            fix = "Use a pair of an env id or function, and a number of steps."
            raise ValueError(f"Stage {number} is {stage!r}. {fix}")
    checks.known_keys(f"Stage {number}", keywords, ("name", "homeostasis"))
    steps = checks.integer(f"The steps of stage {number}", steps, 0)
    env = Kindle._wrap_env(make_vec_env(source))
    env.close()
    with private_seed(0):
        model.policy.make_adapter(AdapterSpec(env.observation_space, env.action_space))
    return source, steps, keywords


def tour(
    model: Kindle,
    schedule: Iterable[Stage],
    *,
    n_envs: int = 8,
    n_eval_episodes: int = 10,
    callback: MaybeCallback = None,
    scorer: Callable[[Kindle, VecEnv, int, str], Any] = score,
) -> list[dict[str, Any]]:
    """Live in each env in turn, and after each stage score every env of the tour so far, with no retraining.

    :param schedule: Pairs of an env and the steps to live in it. An env is an id or a function that makes one. A
        third item holds keywords for ``switch_env``.
    :param scorer: Takes the arguments of :func:`score`, for envs that are not judged by their return.
    :return: For each stage, the scores by env name.
    """
    n_envs, n_eval_episodes = checks.integer("n_envs", n_envs, 1), checks.integer("n_eval_episodes", n_eval_episodes, 1)
    # A mistake in the last stage must not show only after hours in the first.
    stages = [_checked(model, number, stage) for number, stage in enumerate(schedule)]

    sources: dict[str, EnvSource] = {}
    table = []
    for number, (source, steps, keywords) in enumerate(stages):
        left = model.get_env()
        model.switch_env(make_vec_env(source, n_envs), **keywords)
        if number and left is not None:
            left.close()
        model.learn(steps, callback, reset_num_timesteps=False)
        sources[model.tasks.current.name] = source
        row = {}
        for name, known in sources.items():
            env = Kindle._wrap_env(make_vec_env(known, min(n_envs, n_eval_episodes), EVALUATION_SEED))
            row[name] = scorer(model, env, n_eval_episodes, name)
            env.close()
        table.append(row)
    return table
