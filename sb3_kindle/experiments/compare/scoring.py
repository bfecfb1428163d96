"""An agent's score in whole episodes, by the Monitor that lies beneath every wrapper."""

import pkgutil
from collections.abc import Sequence
from typing import Any, SupportsFloat, override

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_kindle import checks
from sb3_kindle.collect.access import layers
from sb3_kindle.experiments.compare.plan import Entry
from sb3_kindle.integrations.extras import require

contrib, maskable = (require(f"sb3_contrib{part}", "zoo") for part in ("", ".common.maskable.evaluation"))


class ReportedEndings(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Reports an episode that a wrapper ends. The Monitor misses it, so it would not be scored."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    @override
    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # On Atari, a lost life does not end the game.
        if (terminated or truncated) and "episode" not in info and not is_wrapped(self.env, EpisodicLifeEnv):
            rewards = next(layer.rewards for layer in layers(self.env) if isinstance(layer, Monitor))
            info = info | {"episode": {"r": sum(rewards), "l": len(rewards)}}
        return observation, reward, terminated, truncated, info


def episode_value(info: dict[str, Any], entry: Entry) -> Any:
    """What the ``score`` of an entry names, from the last ``info`` of an episode."""
    episode, key = info["episode"], entry["score"]
    known = info | {"return": episode["r"], "length": episode["l"], "terminated": not info["TimeLimit.truncated"]}
    value = known[key if key in known else checks.choice("score", key, sorted(known))]
    return value if "aggregate" in entry else checks.number(key, float(value))


def score_of(values: Sequence[Any], entry: Entry) -> float:
    """The mean of some episodes' values, or what the entry's ``aggregate`` makes of them. NaN if there are none."""
    aggregate = pkgutil.resolve_name(entry["aggregate"]) if "aggregate" in entry else np.mean
    return float(aggregate(list(values))) if values else np.nan


def evaluated_score(model: BaseAlgorithm, env: VecEnv, entry: Entry, deterministic: bool) -> float:
    """The score of the entry's number of ``episodes``, in an env that the model does not learn from."""
    values = []

    def note(step: dict[str, Any], _: Any) -> None:
        if step["done"] and "episode" in step["info"]:
            values.append(episode_value(step["info"], entry))

    if (training_env := model.get_env()) is not None and model.get_vec_normalize_env() is not None:
        sync_envs_normalization(training_env, env)
    evaluate = maskable.evaluate_policy if isinstance(model, contrib.MaskablePPO) else evaluate_policy
    evaluate(model, env, entry["episodes"], deterministic, callback=note)
    return score_of(values, entry)
