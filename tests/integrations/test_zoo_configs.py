"""One entry is trained on two short rollouts for each distinct set of keys and spaces. The rest are only parsed.

With KINDLE_FULL_ZOO=1 every entry is trained, and Kindle's on one rollout of their own full size.
"""

import json
import math
import os
import re
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import pytest
import yaml
from stable_baselines3 import DQN, PPO, SAC

from sb3_kindle import Kindle
from sb3_kindle.integrations.config_files import plain_yaml, shipped_configs

if not find_spec("rl_zoo3"):
    pytest.skip("needs RL Zoo, whose config files these tests are made from", allow_module_level=True)

FULL = os.environ.get("KINDLE_FULL_ZOO") == "1"
STOCK = Path(distribution("rl_zoo3").locate_file("rl_zoo3/hyperparams"))
STAND_INS = {"default": "FrozenLake-v1", "atari": "PongNoFrameskip-v4"}
# Gymnasium has dropped MuJoCo's v2 and MiniGrid its PutNear v0, and the port of PyBullet's envs has no Minitaur.
# The zoo registers its LunarLanders without velocities as v3, and its ppo_lstm.yml names v2.
UNAVAILABLE = (
    "HumanoidStandup-v2",
    "InvertedDoublePendulum-v2",
    "InvertedPendulum-v2",
    "Reacher-v2",
    "MiniGrid-PutNear-6x6-N2-v0",
    "Minitaur",
    "LunarLanderNoVel-v2",
    "LunarLanderContinuousNoVel-v2",
)
OPTIONAL = {
    "NoFrameskip": ("ale_py", "needs ale-py, which has no build for Python 3.15"),
    "LunarLander|BipedalWalker|CarRacing": ("Box2D", "needs Box2D, built with swig and a C++ compiler"),
    "PointMaze": ("gymnasium_robotics", "needs Gymnasium-Robotics, whose PettingZoo has no build for Python 3.15"),
    "Bullet": ("pybullet_envs_gymnasium", "needs PyBullet, built with a C++ compiler"),
}
ALGORITHMS = {"kindle": Kindle, "ppo": PPO, "dqn": DQN, "sac": SAC}
# The numeric keys that the zoo does not pass to the algorithm.
ZOO_KEYS = ("n_envs", "n_timesteps", "frame_stack", "normalize")
NUMBER = re.compile(r"(?<![A-Za-z\d])\d[\d.]*(e-?\d+)?")
SMALL_BUFFER = {"n_envs": 2, "buffer_size": 200, "learning_starts": 16, "batch_size": 8, "gradient_steps": 1}
SMALL = {
    "kindle": {"n_envs": 2, "n_steps": 16, "n_epochs": 1, "warmup_steps": 0},
    "ppo": {"n_envs": 2, "n_steps": 16, "n_epochs": 1, "batch_size": 32},
    "dqn": SMALL_BUFFER,
    "sac": SMALL_BUFFER,
}
CLEAN = """\
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 100
  n_envs: 2
  n_steps: 20
  n_epochs: 1
  learning_rate: 0.0003
  ent_coef: 0.015
  gamma: 0.99
  normalize: true
default:
  policy: MlpPolicy
  n_timesteps: 10
"""
TYPED = CLEAN.replace("100", "1e2").replace("20", "2E1").replace("0.0003", "3e-4").replace("0.99", "99e-2")


class Entry(NamedTuple):
    config_name: str
    algo: str
    env_id: str
    settings: dict

    @property
    def optional_dependency(self):
        return next((dependency for names, dependency in OPTIONAL.items() if re.search(names, self.env_id)), None)


def read_entries(files):
    for name, path in files.items():
        algo = "kindle" if name.startswith("zoo/") else name.partition("_")[0]
        stand_ins = STAND_INS | ({"default": "InvertedDoublePendulum-v5"} if algo == "sac" else {})
        for key, settings in yaml.safe_load(plain_yaml(path)).items():
            if not key.startswith(UNAVAILABLE):
                yield Entry(name, algo, stand_ins.get(key, key), settings)


def group_entries():
    """Entries of one algorithm and optional dependency are in one group if their settings differ only in numbers."""
    stock_configs = {f"zoo/{name}": STOCK / f"{name}.yml" for name in ("ppo", "a2c", "ppo_lstm")}
    groups = {}
    for entry in read_entries(shipped_configs() | stock_configs):
        structure = NUMBER.sub("0", json.dumps(entry.settings, sort_keys=True))
        groups.setdefault((entry.algo, entry.optional_dependency, structure), []).append(entry)
    return [pytest.param(group, id=f"{group[0].config_name}-{group[0].env_id}") for group in groups.values()]


def describe_space(space):
    """The type, number of dimensions and dtype of a space, or of each of its fields."""
    if isinstance(space, gym.spaces.Dict):
        return tuple((key, describe_space(field)) for key, field in space.items())
    return type(space).__name__, len(space.shape or ()), str(space.dtype)


def make_env(entry):
    """Call it in the zoo's process."""
    from rl_zoo3.utils import get_wrapper_class

    import_module("rl_zoo3.import_envs")
    if "PointMaze" in entry.env_id:
        import_module("gymnasium_robotics")
    env = gym.make(entry.env_id, **entry.settings.get("env_kwargs", {}))
    wrapper = get_wrapper_class(entry.settings)
    return wrapper(env) if wrapper else env


def describe_spaces(entry):
    with make_env(entry) as env:
        return describe_space(env.observation_space), describe_space(env.action_space)


def build_model(entry, keywords):
    """Construct the algorithm in the entry's env, which validates the ``keywords``, and return their values in it."""
    with make_env(entry) as env:
        model = ALGORITHMS[entry.algo](entry.settings["policy"], env, device="cpu", **keywords)
        return {key: getattr(model, key) for key in keywords}


def assert_entry_parses(zoo, entry):
    keywords = {
        key: value for key, value in entry.settings.items() if isinstance(value, (int, float)) and key not in ZOO_KEYS
    }
    for key, value in zoo.call(build_model, entry, keywords).items():
        # The algorithms turn these into a schedule and a named tuple.
        if key not in ("clip_range", "train_freq"):
            assert value == keywords[key], (entry, key)


def assert_entry_trains(zoo, entry):
    flags = ("--algo", entry.algo, "--conf-file", entry.config_name, "--env", entry.env_id)
    if "PointMaze" in entry.env_id:
        flags += ("--gym-packages", "gymnasium_robotics")
    full_size = FULL and entry.algo == "kindle"
    overrides = {} if full_size else SMALL[entry.algo]
    run = zoo.train(*flags, steps=1 if full_size else 64, tiny=overrides)
    saved = run.settings
    assert saved["_n_updates"] > 0
    for key, value in (entry.settings | overrides).items():
        if key in saved and isinstance(value, (int, float)) and not isinstance(saved[key], dict):
            assert saved[key] == value, (entry, key)
    assert ("intrinsic_reward_state" in saved) == (entry.algo != "kindle")
    if entry.algo == "kindle":
        assert all(math.isfinite(value) for value in run.diagnostics[-1].values() if isinstance(value, float))
    if entry.config_name == "zoo/ppo_lstm":
        assert saved["recurrent"] == ("Lstm" in entry.settings["policy"])


@pytest.mark.parametrize("entries", group_entries())
def test_shipped_entries_and_the_zoos_own_work_unchanged(zoo, entries):
    if entries[0].optional_dependency:
        module, reason = entries[0].optional_dependency
        if not find_spec(module):
            pytest.skip(reason)
    trained_spaces = set()
    for entry in entries:
        spaces = zoo.call(describe_spaces, entry)
        if FULL or spaces not in trained_spaces:
            assert_entry_trains(zoo, entry)
            trained_spaces.add(spaces)
        else:
            assert_entry_parses(zoo, entry)


def test_a_shipped_file_is_refused_for_another_algorithm(zoo):
    with pytest.raises(ValueError, match="Add --algo ppo"):
        zoo.train("--conf-file", "ppo_wrapped")


def test_a_missing_file_is_refused_with_the_short_names(zoo):
    with pytest.raises(FileNotFoundError, match=r"no file kindle_task\.yml.*kindle_task,"):
        zoo.train("--conf-file", "kindle_task.yml")


def test_a_python_config_keeps_its_own_callback(zoo):
    callback = {"stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes": {"max_episodes": 5}}
    entry = {"policy": "MlpPolicy", "n_timesteps": 5000, "callback": [callback]}
    (zoo.folder / "mine.py").write_text(f"hyperparams = {json.dumps({'default': entry})}")
    run = zoo.train("--conf-file", "mine.py", steps=None)
    assert run.settings["num_timesteps"] < 5000
    assert run.diagnostics


@pytest.mark.parametrize(("algo", "encoding"), [("kindle", "utf-8-sig"), ("kindle", "utf-16"), ("ppo", "utf-8-sig")])
def test_yaml_as_people_type_it_gives_the_same_run(zoo, algo, encoding):
    (zoo.folder / "clean.yml").write_text(CLEAN)
    (zoo.folder / "typed.yml").write_bytes(TYPED.replace("\n", "\r\n").encode(encoding))
    runs = [zoo.train("--algo", algo, "-conf", name, steps=None, tiny={}) for name in ("clean.yml", "typed.yml")]
    assert runs[0].settings["num_timesteps"] == 120
    assert runs[0].weights == runs[1].weights


@pytest.mark.parametrize("name", ["mine.YML", "mine.Yaml"])
def test_a_files_ending_may_have_capitals(zoo, name):
    (zoo.folder / name).write_text(CLEAN)
    assert zoo.train("--conf-file", name, steps=None, tiny={}).settings["num_timesteps"] == 120


def test_no_shipped_wrapper_is_given_a_seed_or_gamma():
    for entry in read_entries(shipped_configs()):
        for wrapper in entry.settings.get("vec_env_wrapper", []):
            assert not {"seed", "gamma"} & wrapper["sb3_kindle.VecIntrinsicReward"].keys()


def test_a_quoted_number_stays_text_only_inside_a_setting(tmp_path):
    (tmp_path / "config.yml").write_text("Env-v0: {gamma: '0.5', env_kwargs: {level: '1e5', steps: 1e5}}")
    expected = {"gamma": 0.5, "env_kwargs": {"level": "1e5", "steps": 100_000}}
    assert yaml.safe_load(plain_yaml(tmp_path / "config.yml")) == {"Env-v0": expected}


@pytest.mark.parametrize(
    ("text", "cause"),
    [(CLEAN.replace("  n_envs", "\tn_envs"), r'broken\.yml", line 4'), ("", r"broken\.yml holds no entries")],
    ids=["tab", "empty"],
)
def test_broken_yaml_is_refused_with_the_cause(zoo, text, cause):
    (zoo.folder / "broken.yml").write_text(text)
    with pytest.raises((yaml.YAMLError, ValueError), match=cause):
        zoo.train("--conf-file", "broken.yml")
