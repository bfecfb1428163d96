"""Models and envs, built by RL Zoo from an entry. Only workers import this: the zoo changes Gymnasium for good."""

import pkgutil
import re
from argparse import Namespace
from collections.abc import Iterator, Sized
from contextlib import closing, contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import gymnasium as gym
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_kindle import Kindle, checks
from sb3_kindle.collect.vector_env import VectorEnvAdapter
from sb3_kindle.experiments.compare.plan import OWN_KEYS, Entry, as_list
from sb3_kindle.experiments.compare.scoring import ReportedEndings
from sb3_kindle.integrations.config_files import find_config, read_entry, shipped_configs
from sb3_kindle.integrations.extras import require

import_module("sb3_kindle.integrations.zoo")
zoo = require("rl_zoo3.exp_manager", "zoo")

# For an env without a time limit, where a policy that is stuck would keep an evaluation waiting for ever.
LONGEST_EPISODE = 10_000


def _env_id(entry: Entry) -> str:
    """As in ``gym.make``, ``module:id`` imports the module that registers the env."""
    module, _, env_id = str(entry["id"]).rpartition(":")
    if module:
        import_module(module)
    return gym.spec(env_id).id


def _algorithm(name: str) -> type[BaseAlgorithm]:
    """One of the zoo's by its name, or any other by its dotted path, under which the zoo then knows it."""
    if not re.fullmatch(r"\w+(\.[^\W\d]\w*)+", name):
        names = sorted({stock for stock in zoo.ALGOS if "." not in stock} | shipped_configs().keys())
        return zoo.ALGOS[checks.choice("algo", name, names)]
    found = pkgutil.resolve_name(name)
    if not (isinstance(found, type) and issubclass(found, BaseAlgorithm)):
        raise ValueError(f"algo={name!r} is not valid. Use a subclass of SB3's BaseAlgorithm.")
    return zoo.ALGOS.setdefault(name, found)


def resolved(given: Entry) -> Entry:
    """The entry with all that it takes from a config file, and with its wrapper written out."""
    entry, env_id = dict(given), _env_id(given)
    algo, base = entry["algo"], {}
    is_kindle = issubclass(_algorithm(algo), Kindle)
    own_file = "kindle" if algo == "kindle" else None if "." in algo else f"zoo/{algo}"
    if (name := entry.pop("conf_file", own_file)) is not None:
        if (path := find_config(str(name), algo)) is None:
            raise ValueError(f"conf_file={name!r} is not valid. Use a YAML file, or a name such as zoo/ppo.")
        base = read_entry(path, env_id, zoo.ExperimentManager.is_atari(env_id))
    entry = {"policy": "MlpPolicy"} | base | entry
    # The agent's name still decides which rewards it learns from when conf_file replaces the file of that name.
    replaced_file = entry.pop("replaced_conf_file", "")
    if replaced_file == "kindle_task":
        entry.setdefault("extrinsic_weight", 1)
    elif replaced_file.endswith("_wrapped") and "IntrinsicReward" not in str(entry):
        entry.setdefault("wrapper", True)
    if algo == "ppo_lstm" and entry["policy"] == "MlpPolicy":  # as even one of the zoo's own entries has it
        entry["policy"] = "MlpLstmPolicy"
    wrapper = entry.pop("wrapper", False)
    if isinstance(wrapper, dict) or checks.flag("wrapper", wrapper):
        if is_kindle or "IntrinsicReward" in str(entry):
            raise ValueError("The agent has its drives already. Leave the wrapper out.")
        # It is switched on by the callback, which sees the training env alone.
        keywords = {"extrinsic_weight": 1.0, "passthrough": True} | (wrapper if isinstance(wrapper, dict) else {})
        wrappers = [*as_list(entry.get("vec_env_wrapper")), {"sb3_kindle.VecIntrinsicReward": keywords}]
        callbacks = [*as_list(entry.get("callback")), "sb3_kindle.IntrinsicRewardCallback"]
        entry |= {"vec_env_wrapper": wrappers, "callback": callbacks}
    return entry


class Manager(zoo.ExperimentManager):  # type: ignore[name-defined]
    """The zoo's builder of envs and models, given an entry in place of a file."""

    def __init__(self, entry: Entry, seed: int, folder: Path, device: str) -> None:
        env_id = _env_id(entry)
        _algorithm(entry["algo"])  # another process may have resolved the entry
        self.entry = deepcopy({key: value for key, value in entry.items() if key not in OWN_KEYS})
        keywords = self.entry.get("env_kwargs") or {}
        self.in_processes, self.vector_only = entry.get("vec_env") == "subproc", gym.spec(env_id).entry_point is None
        if self.vector_only and (entry.get("env_wrapper") or self.in_processes):
            raise ValueError(f"{env_id} has no single env for env_wrapper or vec_env. Use vec_env_wrapper, or neither.")
        if entry["algo"] == "ars" and (entry["window"] or entry["stop_at_target"]):
            raise ValueError("ARS shows no training episodes and cannot stop. Leave out window and stop_at_target.")
        endless = gym.spec(env_id).max_episode_steps is None and not self.is_atari(env_id)
        evaluation = ({"max_episode_steps": LONGEST_EPISODE} if endless else {}) | keywords
        options = {"eval_freq": -1, "eval_env_kwargs": evaluation, "seed": seed, "verbose": 0, "device": device}
        # The zoo's enjoy and our watch make the env again from the saved arguments.
        saved = Namespace(env_kwargs=keywords, gym_packages=str(entry["id"]).split(":")[:-1])
        super().__init__(saved, entry["algo"], env_id, str(folder), **options)

    def read_hyperparameters(self) -> tuple[Entry, Entry]:
        return self.entry, deepcopy(self.entry)

    def _vector_env(self, makers: Sized) -> VecEnv:
        env = VectorEnvAdapter(gym.make_vec(self.env_name.gym_id, len(makers), **self.env_kwargs))
        if env.autoreset.mode is AutoresetMode.NEXT_STEP and not issubclass(zoo.ALGOS[self.algo], Kindle):
            raise ValueError("The vector env resets on the next step, which only Kindle can skip. Make it same-step.")
        return env

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        of_single_envs = SubprocVecEnv if self.in_processes and not eval_env else DummyVecEnv
        self.vec_env_class = self._vector_env if self.vector_only else of_single_envs
        given = self.env_wrapper  # type: ignore[has-type]
        self.env_wrapper = given and (lambda env: ReportedEndings(given(env)))
        env = super().create_envs(n_envs, eval_env, no_log)
        self.env_wrapper = given
        # The zoo's default entries name MlpPolicy, which SB3 refuses for a Dict.
        if isinstance(env.observation_space, gym.spaces.Dict) and str(self.entry["policy"]).startswith("Mlp"):
            self.entry["policy"] = self.entry["policy"].replace("Mlp", "MultiInput")
        return env


@contextmanager
def built(entry: Entry, seed: int, folder: Path, device: str) -> Iterator[tuple[Manager, BaseAlgorithm, VecEnv]]:
    """The manager, a new model in its env, and an env to evaluate it in."""
    manager = Manager(entry, seed, folder, device)
    model, _ = manager.setup_experiment()
    with closing(model.get_env()), closing(manager.create_envs(1, eval_env=True)) as env:
        yield manager, model, env
