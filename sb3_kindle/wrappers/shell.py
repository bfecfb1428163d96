"""What the three wrappers have in common."""

import io
import warnings
from collections.abc import Callable
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch as th

from sb3_kindle import checks
from sb3_kindle.checkpoint.state import read_sealed, replacing, seal, unseal
from sb3_kindle.collect.call_stack import ARS_WORKER_MODULE, Callers, find_callers
from sb3_kindle.wrappers.algorithm import Algorithm
from sb3_kindle.wrappers.core import RewardCore
from sb3_kindle.wrappers.model_zip import ATTRIBUTE, keep_wrapper_state
from sb3_kindle.wrappers.monitors import ENV_RETURN_KEY, log_env_return, record_own_reward

KIND = "wrapper"
ASYNC_EVAL_ERROR = (
    "With async_eval, ARS ranks and logs one return for each episode, so it cannot learn from the reward wrapper and "
    "log the env's return from a monitor beneath it. Leave async_eval out, or put a VecMonitor outside the wrapper, in "
    "the model's env and in the workers' envs. rollout/ep_rew_mean then shows the wrapper's return."
)


def keep_drives_for_relabelling(model: Any) -> None:
    """HER computes a relabelled reward from goals and ``info`` alone, and by default it drops the ``info``."""
    if hasattr(getattr(model, "replay_buffer", None), "copy_info_dict"):
        model.replay_buffer.copy_info_dict = True


def create_keyword_property(name: str, getter: Callable[[Any], Any]) -> Any:
    """A property whose setter changes the keyword ``name``, or raises if that cannot change."""
    return property(getter, lambda wrapper, value: wrapper.reward_core.configure(name, value))


def _create_config_property(name: str) -> Any:
    return create_keyword_property(name, attrgetter(f"reward_core.circuit.config.{name}"))


def _create_setting_property(name: str) -> Any:
    return create_keyword_property(name, attrgetter(f"reward_core.settings.{name}"))


def _create_fixed_property(name: str) -> Any:
    """It has no value, so that a lookup goes on to the wrapped env: a MuJoCo env has a ``model`` of its own."""

    def raise_attribute_error(wrapper: Any) -> None:
        raise AttributeError(f"{type(wrapper).__name__!r} object has no attribute {name!r}")

    return create_keyword_property(name, raise_attribute_error)


class RewardShell:
    """A keyword that is assigned as an attribute acts from the next step on, or is refused by name."""

    reward_core: RewardCore

    surprise_weight = _create_config_property("surprise_weight")
    novelty_weight = _create_config_property("novelty_weight")
    homeostatic_weight = _create_config_property("homeostatic_weight")
    order_weight = _create_config_property("order_weight")
    extrinsic_weight = _create_config_property("extrinsic_weight")
    gamma = _create_config_property("gamma")
    homeostasis = _create_setting_property("homeostasis")
    circuit_kwargs = _create_setting_property("circuit_kwargs")
    frozen = _create_setting_property("frozen")
    passthrough = _create_setting_property("passthrough")
    compile = _create_setting_property("compile")
    seed = _create_fixed_property("seed")
    model = _create_fixed_property("model")
    monitor = _create_fixed_property("monitor")

    def _meet_callers(self) -> Callers:
        """Before a step, fall in with the algorithm that asks for it."""
        callers = find_callers()
        if (model := callers.model) is not None:
            if getattr(model, ATTRIBUTE, None) is not None:
                keep_wrapper_state(model)
            self.reward_core.follow(Algorithm.of(model))
            keep_drives_for_relabelling(model)
        elif callers.worker == ARS_WORKER_MODULE and self.reward_core.algorithm is None:
            # Such a process does nothing but train, and no callback can reach it.
            self.reward_core.follow(Algorithm(ranks_returns=True))
            self.activate()
        return callers

    def _is_ranked(self, callers: Callers) -> bool:
        """Whether the return of this episode goes to ARS."""
        algorithm, in_training = self.reward_core.algorithm, callers.model or callers.worker
        return bool(algorithm and algorithm.ranks_returns and in_training)

    def _inform_monitors(self, callers: Callers, env_reward: Any) -> None:
        """After a paid step, keep the drives out of the records of monitors further out."""
        for monitor in callers.monitors:
            if not self._is_ranked(callers):
                record_own_reward(monitor, env_reward)
                continue
            warnings.warn(
                f"ARS learns from the record of a {type(monitor).__name__} outside the reward wrapper, so that and "
                "rollout/ep_rew_mean show the wrapper's reward. Put it inside the wrapper to log the env's own.",
                stacklevel=1,
            )

    def _close_record(self, callers: Callers, info: dict[str, Any], paid: float) -> None:
        """Give ARS the wrapper's return, in the record that a monitor beneath has made of an episode."""
        if not self._is_ranked(callers) or callers.monitors:
            return
        if callers.worker == ARS_WORKER_MODULE:
            raise ValueError(ASYNC_EVAL_ERROR)
        record = info["episode"]
        info["episode"] = record | {"r": float(paid), ENV_RETURN_KEY: float(record["r"])}
        if callers.model is not None:
            log_env_return(callers.model, info["episode"])

    def _relabelled(self, env_rewards: Any, info: Any) -> Any:
        """A goal env's rewards for other goals, weighted, with what the drives paid for the same transitions."""
        if self.passthrough:
            return env_rewards
        paid = np.vectorize(lambda one: (one or {}).get("reward_intrinsic", 0.0), [float])(info)
        paid = paid.reshape(np.shape(env_rewards)) if paid.ndim else paid
        return self.extrinsic_weight * np.asarray(env_rewards) + paid

    def freeze(self, frozen: bool = True) -> None:
        """Go on paying, but keep nothing from one episode to the next. ``freeze(False)`` undoes it."""
        self.frozen = frozen

    def activate(self, active: bool = True) -> None:
        """Leave pass-through mode. ``activate(False)`` enters it."""
        self.passthrough = not checks.flag("active", active)

    def diagnostics(self) -> dict[str, Any]:
        """Recent means of the rewards and the world model's loss, ready for JSON. One not measured yet is 0."""
        return self.reward_core.diagnostics()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the wrapper has counted and learned, which loads with ``weights_only=True``."""
        return seal(KIND, self.reward_core.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the state of any of the wrappers, with any number of envs. The settings stay this one's."""
        self.reward_core.load_state_dict(unseal(KIND, state, "The given value"))

    def state_bytes(self) -> bytes:
        """The content of the file that :meth:`save` writes. Unlike tensors, it passes between processes as it is."""
        stream = io.BytesIO()
        th.save(self.state_dict(), stream)
        return stream.getvalue()

    def load_state_bytes(self, content: bytes, source: str = "The given content") -> None:
        """The inverse of :meth:`state_bytes`. ``source`` names the content in messages."""
        self.reward_core.load_state_dict(unseal(KIND, read_sealed(content, source), source))

    def save(self, path: str | PathLike) -> None:
        """Write the state to a file. The previous file stays whole until the new one is."""
        with replacing(Path(path)) as file:
            file.write(self.state_bytes())

    def load(self, path: str | PathLike) -> None:
        """Go on from a file that :meth:`save` wrote."""
        self.load_state_bytes(Path(path).read_bytes(), f"The file {path}")
