"""RL Zoo's ``ExperimentManager``, with this package's config files and diagnostics."""

import re
from collections import OrderedDict
from pathlib import Path
from pprint import pprint
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_kindle import checks
from sb3_kindle.integrations.config_files import find_config, read_entry
from sb3_kindle.integrations.errors import ConfigError
from sb3_kindle.integrations.yaml_files import NUMBER

STATISTICS = "vecnormalize.pkl"
# The zoo reads text under these keys as a linear schedule.
SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")


def _check_zoo_settings(entry: dict[str, Any]) -> None:
    """Check the settings that the zoo would truncate, or fail on without naming them."""
    for key, example in {"policy": "MlpPolicy", "n_timesteps": "1e5"}.items():
        if entry.get(key) is None:
            raise ValueError(f"{key} is missing. Add it to the entry, for example '{key}: {example}'.")
    for key in entry.keys() & {"n_timesteps", "n_envs"}:
        entry[key] = checks.integer(key, entry[key], 1)
    for key in SCHEDULE_KEYS:
        value = entry.get(key)
        if isinstance(value, str) and not re.match(f"[^_]*_{NUMBER.pattern}", value):
            raise ValueError(f"{key}={value!r} is not valid. Use a number such as 3e-4, or lin_3e-4 for a schedule.")


class KindleExperimentManager(ExperimentManager):
    """Finds config files by their short names, checks them, and adds a ``DiagnosticsCallback`` to a run of Kindle."""

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        try:
            return super().setup_experiment()
        except Exception as error:
            if isinstance(error, ConfigError) or self.verbose > 1:
                raise
            raise ConfigError(
                f"Cannot set up {self.env_name.gym_id} with the settings of {self.config} and the flags. "
                f"{type(error).__name__}: {error}\nAdd --verbose 2 for the traceback."
            ) from error

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings of the run twice: to use, and to save with it."""
        source = find_config(self.config, self.algo) or self.config
        self.config: str = str(source)
        print(f"Config file: {source}")
        entry = read_entry(source, self.env_name.gym_id, self.is_atari(self.env_name.gym_id))
        self._apply_flags(entry)
        _check_zoo_settings(entry)
        saved = OrderedDict(sorted(entry.items()))
        print("Hyperparameters (a search replaces those that it tunes):")
        pprint(saved)
        # Each run of Kindle writes the file that ``sb3-kindle report`` reads, whatever its config file.
        given = entry.get("callback") or []
        if self.algo == "kindle" and "DiagnosticsCallback" not in str(given):
            entry["callback"] = [*(given if isinstance(given, list) else [given]), "sb3_kindle.DiagnosticsCallback"]
        return entry, saved

    def _apply_flags(self, entry: dict[str, Any]) -> None:
        """Update an entry from the command line, in the zoo's order of precedence."""
        if self.n_timesteps > 0:
            entry.setdefault("n_timesteps", self.n_timesteps)
        if self.storage and self.study_name and self.trial_id:
            entry.update(self.load_trial(self.storage, self.study_name, self.trial_id))
        entry.update(self.custom_hyperparams or {})
        if "env_kwargs" in entry and self.env_kwargs:
            entry["env_kwargs"] = self.env_kwargs
        # The zoo goes on under a continued run's VecNormalize, but saves it again only if the new entry asks for one.
        if self.trained_agent and Path(self.trained_agent).with_name(self.env_name).joinpath(STATISTICS).exists():
            entry["normalize"] = entry.get("normalize") or True
