"""Keeps the env's own return in SB3's records of episodes, wherever the monitor is and whoever reads them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from sb3_kindle.collect.call_stack import get_vec_monitor_infos

#: Under ARS, the key of the env's own return in an episode's record, whose ``"r"`` is the wrapper's return.
ENV_RETURN_KEY = "env_return"


class _OwnRewards(list[float]):
    """Stands in for the list to which a ``Monitor`` appends each reward."""

    #: The env's own reward since the last entry. With frame skipping in between, that is the sum of several.
    pending: float | None = None

    def append(self, reward: float) -> None:
        super().append(reward if self.pending is None else self.pending)
        self.pending = None


class _OwnReturns(np.ndarray):
    """Stands in, for one step, for the array to which a ``VecMonitor`` adds the rewards."""

    def __iadd__(self, rewards: Any) -> Any:  # type: ignore[misc]
        infos = get_vec_monitor_infos()
        own = [info.get("reward_extrinsic", reward) for info, reward in zip(infos, rewards, strict=True)]
        return np.asarray(self) + np.array(own, self.dtype)


def record_own_reward(monitor: Monitor | VecMonitor, env_reward: Any) -> None:
    """Have a monitor outside the wrapper take the env's reward for the step that it is waiting for."""
    if isinstance(monitor, VecMonitor):
        monitor.episode_returns = monitor.episode_returns.view(_OwnReturns)
        return
    if not isinstance(monitor.rewards, _OwnRewards):
        monitor.rewards = _OwnRewards(monitor.rewards)
    monitor.rewards.pending = (monitor.rewards.pending or 0.0) + float(env_reward)


class _OwnEpisodes(list[dict[str, Any]]):
    """Stands in for the ``ep_info_buffer`` of one iteration of ARS, which logs the returns that it ranks."""

    def __init__(self, episodes: Iterable[dict[str, Any]]) -> None:
        super().__init__(episodes)
        #: By the ``id`` of their ``"r"``, since two episodes may have equal returns and only one of them count.
        self.records: dict[int, dict[str, Any]] = {}

    def extend(self, episodes: Iterable[dict[str, Any]]) -> None:
        for episode in episodes:
            record = self.records.get(id(episode["r"]))
            self.append(episode if record is None else episode | {"r": record[ENV_RETURN_KEY]})

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def log_env_return(model: Any, record: dict[str, Any]) -> None:
    """Have ARS log the env's own return for the episode of a ``record`` that holds the wrapper's."""
    if not isinstance(model.ep_info_buffer, _OwnEpisodes):
        model.ep_info_buffer = _OwnEpisodes(model.ep_info_buffer)
    model.ep_info_buffer.records[id(record["r"])] = record
