"""Settings that refer to an env are saved without it, and read the env that the model has now."""

import base64
import json
import threading
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_kindle import Drive, HomeostaticVariable, IntrinsicRewardWrapper, Kindle

SETTINGS = {"n_steps": 32, "n_epochs": 1, "seed": 0, "compile": False, "device": "cpu"}
PASSWORD = "example-password"


class TankEnv(gym.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, level=1.0):
        self.fill_level = level
        self.password = PASSWORD
        self.lock = threading.Lock()

    def __repr__(self):
        return f"TankEnv({self.password})"

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}

    def read_level(self, observation):
        return self.fill_level


class LevelDrive(Drive):
    name = "level"

    def __init__(self, env):
        super().__init__(1.0)
        self.env = env

    def read(self, steps):
        return np.full(steps.valid.shape, self.env.get_wrapper_attr("fill_level"))


def make_variables(read):
    """``reward_homeo`` is ``level - 1`` for a level of at most 1."""
    return [HomeostaticVariable("level", low=1.0, read=read)]


def measure_level(model):
    return model.learn(32).diagnostics()["reward_homeo"] + 1


def save_model(model, directory):
    """Save, and check that the password is in no member and no pickled attribute."""
    path = directory / "model.zip"
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        contents = [archive.read(name) for name in archive.namelist()]
        entries = [entry for entry in json.loads(archive.read("data")).values() if isinstance(entry, dict)]
    contents += [base64.b64decode(entry.get(":serialized:", "")) for entry in entries]
    assert not any(PASSWORD.encode() in content for content in contents)
    return path


@pytest.mark.parametrize("make_read", [lambda env: env.read_level, lambda env: lambda _: env.fill_level])
def test_loaded_variable_reads_the_current_env(make_read, tmp_path):
    env = TankEnv()
    model = Kindle("MlpPolicy", env, homeostasis=make_variables(make_read(env)), **SETTINGS)
    loaded = Kindle.load(save_model(model, tmp_path), TankEnv(0.25))
    assert measure_level(loaded) == pytest.approx(0.25)
    loaded = Kindle.load(save_model(loaded, tmp_path))
    loaded.set_env(TankEnv(0.5))
    assert measure_level(loaded) == pytest.approx(0.5)


def test_set_env_moves_a_method_to_the_new_env():
    env = TankEnv()
    model = Kindle("MlpPolicy", env, homeostasis=make_variables(env.read_level), **SETTINGS)
    model.set_env(TankEnv(0.25))
    assert measure_level(model) == pytest.approx(0.25)


def test_reference_keeps_its_index_in_the_vector_env(tmp_path):
    env = TankEnv()
    variables = make_variables(env.read_level)
    model = Kindle("MlpPolicy", DummyVecEnv([TankEnv, lambda: env]), homeostasis=variables, **SETTINGS)
    path = save_model(model, tmp_path)
    assert measure_level(Kindle.load(path, DummyVecEnv([TankEnv, lambda: TankEnv(0.25)]))) == pytest.approx(0.25)
    with pytest.raises(ValueError, match="TankEnv, and the model's env has none at index 1"):
        Kindle.load(path, TankEnv()).learn(32)


def test_unrelated_env_is_not_replaced_by_the_training_env(tmp_path):
    model = Kindle("MlpPolicy", TankEnv(), homeostasis=make_variables(TankEnv().read_level), **SETTINGS)
    path = save_model(model, tmp_path)
    with pytest.raises(ValueError, match="custom_objects"):
        Kindle.load(path, TankEnv()).learn(32)
    loaded = Kindle.load(path, TankEnv(), custom_objects={"homeostasis": make_variables(TankEnv(0.5).read_level)})
    assert measure_level(loaded) == pytest.approx(0.5)


def test_schedule_and_drive_read_the_live_env(tmp_path):
    env = TankEnv()
    drives = {"drives": [LevelDrive(env)]}
    model = Kindle("MlpPolicy", env, learning_rate=lambda _: env.fill_level / 1000, circuit_kwargs=drives, **SETTINGS)
    env.fill_level = 0.5
    assert model.learn(32).diagnostics()["reward_level"] == 0.5
    loaded = Kindle.load(save_model(model, tmp_path), TankEnv(0.25))
    assert loaded.learn(32).diagnostics()["reward_level"] == 0.25
    assert loaded.lr_schedule(1) == pytest.approx(0.25e-3)


def test_wrapper_reads_the_live_env_after_loading_its_state(tmp_path):
    def make_wrapper(env):
        settings = {"homeostasis": make_variables(env.read_level), "circuit_kwargs": {"drives": [LevelDrive(env)]}}
        return IntrinsicRewardWrapper(env, seed=0, **settings)

    path = tmp_path / "state.pt"
    make_wrapper(TankEnv()).save(path)
    assert PASSWORD.encode() not in path.read_bytes()
    env = TankEnv()
    wrapper = make_wrapper(env)
    wrapper.load(path)
    wrapper.reset()
    env.fill_level = 0.25
    info = wrapper.step(0)[4]
    assert info["reward_level"] == 0.25
    assert info["reward_homeo"] == pytest.approx(-0.75)
