"""Which env of the life an env is, and what is written about it."""

import base64
import json
import zipfile
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from agent_tools import go_on, reloaded, remembered_transitions, tiny
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy_envs import Counter

from sb3_kindle import DiagnosticsCallback, score
from sb3_kindle.collect.identity import identify

pytestmark = pytest.mark.filterwarnings("error:This .* is taken for")


class Level(Counter):
    def __init__(self, layout=0):
        super().__init__()
        self.layout = layout


class Forgetful(Counter):
    def __init__(self, layout):
        super().__init__()


@dataclass
class Plan:
    cells: np.ndarray


def by_id(layout):
    return gym.make(EnvSpec("Level-v0", Level), layout=layout)


@pytest.mark.parametrize("make", [Level, by_id])
@pytest.mark.parametrize("form", [np.array, list, pd.DataFrame, pd.Series, Plan, partial(np.array, dtype=object)])
def test_one_value_in_the_middle_of_a_large_argument_tells_two_envs_apart(make, form):
    first, again, other = (identify(make(form(np.eye(1, 3000, place)[0]))) for place in (1500, 1500, 1501))
    assert first == again
    assert first[1] != other[1]


def make_prices(changed_column=None):
    """A table with columns of three types, which is large enough to be hashed by column."""
    dates = pd.date_range("2020-01-01", periods=20_000, freq="min", tz="UTC")
    table = pd.DataFrame({"date": dates, "ticker": ["x", "y"] * 10_000, "price": np.arange(20_000.0)})
    if changed_column:
        table.loc[10_000, changed_column] = table.loc[1, changed_column]
    return table


@pytest.mark.parametrize("make", [Level, by_id, lambda table: Level(table.to_numpy())])
@pytest.mark.parametrize("column", ["date", "ticker", "price"])
def test_one_cell_of_a_large_mixed_table_tells_two_envs_apart(make, column):
    first = identify(make(make_prices()))
    assert first == identify(make(make_prices()))
    assert first[1] != identify(make(make_prices(column)))[1]


def test_the_cells_of_a_large_mixed_table_are_not_formatted(monkeypatch):
    formatted = []
    monkeypatch.setattr(pd.Timestamp, "__repr__", lambda date: formatted.append(date) or "")
    tiny(Level(make_prices()))
    assert formatted == []


def test_a_large_table_keeps_the_fingerprint_under_which_format_3_saved_it():
    table = pd.DataFrame({"a": np.arange(30_000.0), "b": ["x", "y"] * 15_000})
    assert identify(Level(table), {"e209dca5d06bc2c1": "Level"})[1] == "e209dca5d06bc2c1"
    table.loc[15_000, "b"] = "z"
    assert identify(Level(table), {"e209dca5d06bc2c1": "Level"}) == identify(Level(table))


def test_an_env_keeps_its_identity_after_it_changes_an_argument():
    env = Level(1)
    model = tiny(env)
    env.layout = 2
    assert len(model.switch_env(env).tasks) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("FrozenLake-v1", is_slippery=True),
        lambda: gym.make("FrozenLake-v1", render_mode="ansi", max_episode_steps=5),
        lambda: make_vec_env("FrozenLake-v1", 2),
        lambda: gym.make_vec("FrozenLake-v1", 2),
    ],
    ids=["a default spelled out", "shown otherwise", "vec env", "vector env"],
)
def test_an_env_stays_one_however_it_is_made(make):
    assert len(tiny("FrozenLake-v1").switch_env(make()).tasks) == 1


def test_a_keyword_makes_another_env_and_a_loaded_life_knows_both():
    model = reloaded(tiny(by_id(1)).switch_env(by_id(2)))
    names = [model.switch_env(by_id(layout)).tasks.current.name for layout in (1, 2, 3)]
    assert names == ["Level-v0", "Level-v0 #2", "Level-v0 #3"]


@pytest.mark.parametrize(
    "make",
    [
        Forgetful,
        lambda n: Level(lambda: n),
        lambda n: DummyVecEnv([Level, partial(Level, n)]),
        lambda n: Level() if n == 2 else gym.wrappers.TransformAction(Level(), lambda action: 1 - action, None),
    ],
    ids=["not kept", "a function", "a mixture", "a wrapper"],
)
def test_envs_that_cannot_be_told_apart_are_not_merged_in_silence(make):
    model = tiny(make(1))
    with pytest.warns(UserWarning, match="name="):
        model.switch_env(make(2))
    assert model.switch_env(make(2), name="second").tasks.current.number == 1


def test_scoring_an_env_that_has_two_names_asks_which():
    model = tiny(Level()).switch_env(Level(), name="again")
    with pytest.warns(UserWarning, match="several names"):
        score(model, Level(), 1)
    assert score(model, Level(), 1, name="again") == 6


def test_scoring_without_the_vec_normalize_of_training_is_told():
    with pytest.warns(UserWarning, match="VecNormalize"):
        score(tiny(VecNormalize(make_vec_env(Level))), Level(), 1)


@pytest.mark.parametrize("as_wrapped", [True, False])
def test_scoring_in_the_training_env_leaves_no_false_transition(as_wrapped):
    env = Level()
    model = tiny(env).learn(32)
    score(model, model.get_env() if as_wrapped else env, 1)
    assert remembered_transitions(go_on(model, 32)) == Counter.TRANSITIONS


@pytest.mark.parametrize("make", [Level, by_id, lambda key: SyncVectorEnv([partial(by_id, key)])])
def test_no_keywords_value_is_written_anywhere(make, tmp_path, capsys):
    secret = "made-up-password"
    model = tiny(make(secret), verbose=1).learn(32, DiagnosticsCallback(tmp_path))
    model.save(tmp_path / "life")
    with zipfile.ZipFile(tmp_path / "life.zip") as archive:
        entries = [entry for entry in json.loads(archive.read("data")).values() if isinstance(entry, dict)]
    written = [base64.b64decode(entry.get(":serialized:", "")) for entry in entries]
    written += [path.read_bytes() for path in tmp_path.iterdir()]
    # W&B's callback records the text of every attribute.
    written += [text.encode() for text in (*capsys.readouterr(), *map(str, vars(model).values()))]
    assert not any(secret.encode() in content for content in written)
