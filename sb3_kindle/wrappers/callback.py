"""What joins a reward wrapper to an SB3 algorithm's logger and checkpoints."""

import warnings
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_kindle import checks
from sb3_kindle.collect.call_stack import get_evaluation_locals
from sb3_kindle.wrappers.algorithm import Algorithm
from sb3_kindle.wrappers.finder import FoundWrappers
from sb3_kindle.wrappers.model_zip import ATTRIBUTE, KeptState, keep_wrapper_state
from sb3_kindle.wrappers.monitors import ENV_RETURN_KEY, log_env_return
from sb3_kindle.wrappers.shell import keep_drives_for_relabelling

# Off-policy algorithms end a rollout every few steps, and asking the wrappers that often would slow them down.
STEPS_BETWEEN_READINGS = 100
# Ctrl-C ends subprocesses before a model can be saved, so their state is fetched after this many vector steps.
CALLS_BETWEEN_BACKUPS = 10_000


def _follow(algorithm: Algorithm, wrapper: Any) -> None:
    wrapper.reward_core.follow(algorithm)


class IntrinsicRewardCallback(BaseCallback):
    """Switches on the training env's reward wrappers, logs them under ``kindle/`` and keeps them in the model's zip.

    It also tells wrappers in other processes about the algorithm, which they cannot see.

    :param keep_state: Save the wrappers' state with the model, and restore it when a loaded model goes on learning.
    """

    def __init__(self, keep_state: bool = True, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.keep_state = checks.flag("keep_state", keep_state)
        self._kept: KeptState | None = None
        self._readings: dict[str, float] = {}
        self._next_reading = 0

    def _on_training_start(self) -> None:
        self._wrappers, self._next_reading = FoundWrappers(self.training_env), 0
        self._wrappers.each(methodcaller("activate"), lasting="activate")
        if self.keep_state:
            self._kept = keep_wrapper_state(self.model)
            self._kept.backed_up = True
        else:
            vars(self.model).pop(ATTRIBUTE, None)
        self._announce(Algorithm.of(self.model))
        keep_drives_for_relabelling(self.model)
        if self.locals.get("async_eval") is not None:
            warnings.warn(
                "With async_eval, ARS learns from wrappers in processes that IntrinsicRewardCallback cannot reach, "
                "so it neither logs nor saves them. Leave async_eval out if you need that.",
                stacklevel=1,
            )

    def _announce(self, algorithm: Algorithm) -> None:
        self._announced = algorithm
        self._wrappers.each(partial(_follow, algorithm), lasting="algorithm")

    def _on_step(self) -> bool:
        if not self._wrappers.remote:
            return True
        if (algorithm := Algorithm.of(self.model)) != self._announced:
            self._announce(algorithm)
        if algorithm.ranks_returns:
            # ARS passes its callbacks nothing of a step.
            record = get_evaluation_locals().get("info", {}).get("episode", {})
            if ENV_RETURN_KEY in record:
                log_env_return(self.model, record)
        if self._kept:
            for env_index, info in enumerate(self.locals.get("infos", ())):
                if info.get("step_lost") and env_index in self._kept.states:
                    self._wrappers.load(env_index, self._kept.states[env_index])
            if self.n_calls % CALLS_BETWEEN_BACKUPS == 0:
                self._kept.refresh()
        return True

    def _on_rollout_end(self) -> None:
        if self.num_timesteps >= self._next_reading:
            self._next_reading = self.num_timesteps + STEPS_BETWEEN_READINGS
            reports = self._wrappers.each(methodcaller("diagnostics"))
            names = [name for name, value in reports[0].items() if isinstance(value, (int, float))]
            self._readings = {name: float(np.mean([r[name] for r in reports if name in r])) for name in names}
        for name, value in self._readings.items():
            self.logger.record(f"kindle/{name}", value)

    def _on_training_end(self) -> None:
        if self._wrappers.remote and self._wrappers.reachable:
            self._announce(self._announced._replace(ranks_returns=False))
            if self._kept:
                self._kept.refresh()
