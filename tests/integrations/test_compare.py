"""Comparisons that really train, in worker processes."""

import json
import os
import pickle
import re
import signal
import zipfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest

pytest.importorskip("scipy", reason="needs the extra 'zoo'")

import pandas as pd

from sb3_kindle import Kindle
from sb3_kindle.cli import main
from sb3_kindle.experiments.compare import compare, runner
from sb3_kindle.experiments.compare.command import read_arguments
from sb3_kindle.experiments.compare.folder import claimed
from sb3_kindle.experiments.compare.workers import LocalWorkers, RayWorkers
from sb3_kindle.integrations.ray_local import LOOPBACK_SWITCH, local_cluster
from sb3_kindle.wrappers.model_zip import ATTRIBUTE

WAGE = "compare_envs:Wage-v0"
A2C = {"algo": "a2c", "n_steps": 64}
KINDLE = {"algo": "kindle", "n_envs": 1, "n_steps": 32, "n_epochs": 1, "warmup_steps": 0, "compile": False}
BRIEF = {"n_timesteps": 64, "seeds": 1, "evaluations": 2, "episodes": 1}
MANUAL = (Path(__file__).parents[2] / "docs/compare.md").read_text()
# For good, because the tests run in any order and Ray stays imported.
os.environ[LOOPBACK_SWITCH] = "0"
pytestmark = pytest.mark.usefixtures("needs_zoo", "sealed")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)


@pytest.fixture(scope="module")
def worker():
    workers = LocalWorkers(1)
    yield workers
    workers.close()


@pytest.fixture
def warm(worker, monkeypatch):
    """One process serves most tests, since starting it takes longer than they do."""
    monkeypatch.setattr(runner, "open_workers", lambda *_: nullcontext(worker))


def files(folder="comparison"):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def faulty(fault, **entry):
    (trigger := Path(fault).absolute()).touch()
    return entry | {"env_kwargs": {"fault": fault, "trigger": str(trigger)}}


def test_scores_are_the_envs_own_whatever_drives_and_scales_the_agent_has(warm):
    agents = {"=kindle $x^$": KINDLE, "a2c+wrapper": {"normalize": True, "n_steps": 64}, "_dqn": {"algo": "dqn"}}
    envs = {
        "rich": {"id": WAGE, "env_kwargs": {"wage": 3}, "env_wrapper": "compare_envs.as_dict"},
        "../deep": {"id": WAGE, "score": "depth"},
    }
    result = compare(agents, envs, **BRIEF | {"seeds": [3, 4]})
    assert len(result.scores) == 3 * 2 * 2 * 3 and set(result.scores["steps"]) == {0, 32, 64}
    for table, columns in ((result.scores, ["score"]), (result.curves, ["iqm", "low", "high"])):
        assert table[columns].eq(table["env"].map({"rich": 15, "../deep": 7}), axis=0).all(axis=None)
    assert set(pd.read_csv("comparison/summary.csv")["agent"]) == {"'=kindle $x^$", "a2c+wrapper", "_dqn"}
    assert Path("comparison/curves.png").read_bytes().startswith(b"\x89PNG") and os.listdir() == ["comparison"]
    assert len(list(Path("comparison/runs").rglob("diagnostics.jsonl"))) == 4
    (wrapped,) = Path("comparison/runs/rich").glob("a2c*/seed_3/a2c/*/Wage-v0.zip")
    assert ATTRIBUTE in json.loads(zipfile.Path(wrapped, "data").read_text())  # the wrapper's state


def test_a_failed_kindle_does_not_stop_the_rest_and_resumes_from_its_checkpoint(warm, capsys):
    agents = {"kindle": faulty("jam", **KINDLE, normalize=True, learning_rate="lin_1e-3"), "a2c": A2C}
    settings = BRIEF | {"n_timesteps": 256, "evaluations": 4}
    first = compare(agents, WAGE, **settings)
    assert first.failed[["agent", "error"]].values.tolist() == [["kindle", "RuntimeError: The wheel is jammed."]]
    assert first.summary[["seeds", "failed"]].values.tolist() == [[0, 1], [1, 0]]
    kindle, a2c = (Path("comparison", place) for place in first.runs["folder"])
    assert "in jam" in (kindle / "log.txt").read_text() and "jammed" in capsys.readouterr().err
    finished = files(a2c)

    # The trigger stays: an env that started from step 0 would reach its fault again.
    second = compare(agents, WAGE, **settings)
    assert second.failed.empty and files(a2c) == finished
    assert second.scores.query("agent == 'kindle'")["steps"].tolist() == [0, 64, 128, 192, 256]
    model = Kindle.load(kindle / "kindle/Wage-v0_2/Wage-v0.zip")
    assert model.tasks.steps == model.num_timesteps == 256 and not (kindle / "checkpoint.zip").exists()
    normalize = pickle.loads((kindle / "kindle/Wage-v0_2/Wage-v0/vecnormalize.pkl").read_bytes())
    assert normalize.obs_rms.count == pytest.approx(256 + 2, abs=0.01)  # and the two resets


def test_a_window_scores_training_episodes_and_a_run_may_stop_at_its_target(warm):
    """The n-th episode ends at step 5 n with a return of 5 n, so the last three average 5 (n - 1)."""
    envs = {"stops": {"target": 20, "stop_at_target": True}, "goes on": {"target": 20}, "misses": {"target": 99}}
    envs = {name: entry | {"id": "compare_envs:Raise-v0"} for name, entry in envs.items()}
    result = compare({"a2c": A2C, "kindle": KINDLE}, envs, **BRIEF | {"window": 3, "seeds": 2})
    for env, scores, reached in [("stops", [20, 20], 25), ("goes on", [25, 55], 25), ("misses", [25, 55], np.inf)]:
        np.testing.assert_array_equal(result.curves.query(f"env == {env!r}")["iqm"], [np.nan, *scores] * 2)
        assert result.summary.query(f"env == {env!r}")["steps_to_target"].tolist() == [reached] * 2
    assert result.runs.groupby("env")["steps_taken"].max().to_dict() == {"stops": 25, "goes on": 64, "misses": 64}
    assert len(result.overall) == 2 and result.overall["iqm"].notna().all()


def test_a_window_scores_only_the_episodes_of_the_chosen_head(warm):
    agent = KINDLE | {"extrinsic_weight": 1, "exploration_fraction": 0.5}
    result = compare({"kindle": agent}, "compare_envs:Raise-v0", **BRIEF, window=100)
    (log,) = Path("comparison/runs").rglob("diagnostics.jsonl")
    rows = pd.read_json(log, lines=True)
    head = rows["chosen_head"].iloc[-1]
    episode_counts = rows[f"episodes_{head}"]
    assert 0 < episode_counts.sum() < rows["episodes"].sum()
    expected = (episode_counts * rows[f"episode_return_{head}"]).sum() / episode_counts.sum()
    assert expected != pytest.approx(np.average(rows["episode_return"], weights=rows["episodes"]))
    assert result.scores["score"].iloc[-1] == pytest.approx(expected)


def test_a_window_counts_the_episodes_that_a_wrapper_ends(warm):
    env = {"id": WAGE, "env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}}}
    scores = compare({"a2c": A2C}, {"cut": env | {"aggregate": None}}, **BRIEF, window=4).scores
    assert scores["score"].tolist()[1:] == [3, 3]


def test_evaluations_meet_a_target_in_any_kind_of_vector_env_and_by_any_aggregate(warm):
    """Two more episodes are played at each point: the best of them pays 10, 20 and then 30."""
    envs = {
        "vector": {"id": "compare_envs:Raises-v0"},
        "processes": {"id": "compare_envs:Raise-v0", "vec_env": "subproc"},
    }
    envs = {name: entry | {"aggregate": "builtins.max"} for name, entry in envs.items()}
    result = compare({"kindle": KINDLE}, envs, **BRIEF | {"episodes": 2}, target=15, stop_at_target=True)
    assert result.scores["score"].tolist() == [10, 20, 20] * 2 and result.runs["steps_to_target"].tolist() == [32, 32]


def test_a_seed_gives_the_same_curve_alone_or_after_other_runs(warm):
    settings = BRIEF | {"episodes": 3}
    together = compare({"a2c": A2C}, "CartPole-v1", **settings | {"seeds": 3}).scores.groupby("seed")["score"]
    alone = compare({"a2c": A2C}, "CartPole-v1", **settings | {"seeds": [2]}, folder="alone").scores["score"]
    assert alone.tolist() == together.get_group(2).tolist() != together.get_group(1).tolist()


def test_an_evaluation_ends_in_an_env_that_does_not(warm):
    endless = {"id": WAGE, "env_kwargs": {"length": -1, "wage": 2}}
    limit = {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}}}
    hurry = {"env_wrapper": {"rl_zoo3.wrappers.FrameSkip": {"skip": 100}}}
    envs = {"endless": endless | hurry | {"score": "length"}, "ended by a wrapper": endless | limit}
    scores = compare({"a2c": A2C}, envs, **BRIEF | {"evaluations": 1}).scores
    assert scores["score"].tolist() == [10_000, 10_000, 6, 6]


def test_any_algorithm_runs_by_its_dotted_path_and_is_scored_within_its_masks(warm):
    agents = {"sb3_contrib.MaskablePPO+wrapper": {"n_steps": 64, "n_epochs": 1}, "kindle": KINDLE}
    assert compare(agents, "compare_envs:Gate-v0", **BRIEF).scores["score"].tolist() == [5] * 6


def test_a_folder_takes_more_runs_and_refuses_other_ones(warm):
    compare({"a2c": A2C}, WAGE, **BRIEF)
    before = files()
    for agents, changes, reason in [
        ({"a2c": A2C | {"gamma": 0.5}}, {}, "had gamma=None and now has 0.5"),
        ({"a2c": A2C}, {"n_timesteps": 128}, "had n_timesteps=64 and now has 128"),
        ({"other": A2C}, {}, "'a2c' in .* seed 0 is not among those asked for"),
    ]:
        with pytest.raises(ValueError, match=f"holds another comparison.*{reason}"):
            compare(agents, WAGE, **BRIEF | changes)
    lock = Path("comparison/comparison.lock")
    assert files() | {lock: None} == before | {lock: None}
    assert len(compare({"a2c": A2C, "other": A2C}, WAGE, **BRIEF | {"seeds": 2}).runs) == 4
    assert files("comparison/runs").items() > {item for item in before.items() if "runs" in item[0].parts}
    with claimed(Path("busy"), []), pytest.raises(ValueError, match="Another comparison is running"):
        compare({"a2c": A2C}, WAGE, **BRIEF, folder="busy")


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        ("pop", WAGE, "algo='pop' is not valid. Use one of 'a2c'"),
        ({"PPO 0.1": {"algo": None}}, WAGE, "algo='PPO 0.1' is not valid. Use one of .*'kindle_task'"),
        ({"ppo+wrapper": {"wrapper": None}}, WAGE, "wrapper=None is not valid"),
        ("pathlib.Path", WAGE, "Use a subclass of SB3's BaseAlgorithm"),
        ("a2c", "CartPol-v1", "Did you mean: `CartPole`"),
        ("a2c", "no_such_module:Rover-v0", "No module named 'no_such_module'"),
        ("sac", WAGE, "only supports.*Box"),
        ("kindle+wrapper", WAGE, "has its drives already"),
        ({"kindle": {"novelty_wieght": 0}}, WAGE, "Did you mean 'novelty_weight'"),
        ({"ppo": {"conf_file": "lost.yml"}}, WAGE, "There is no file"),
        ("a2c", {WAGE: {"aggregate": "numpy.meen"}}, "no attribute 'meen'"),
        ("a2c", {"compare_envs:Raises-v0": {"env_wrapper": "compare_envs.as_dict"}}, "Use vec_env_wrapper"),
        ("a2c", "compare_envs:Raises-v0", "resets on the next step"),
        ("ars", {WAGE: {"window": 3}}, "ARS shows no training episodes"),
        ("a2c", {WAGE: {"score": "height"}}, "score='height' is not valid. Use one of .*'depth'"),
    ],
)
def test_a_run_that_cannot_be_built_stops_all_before_anything_is_written(warm, agent, env, message):
    with pytest.raises(ValueError, match=f"(?s)Nothing was trained.*{message}"):
        compare([{"sound": A2C}, agent], env, **BRIEF)
    assert not os.listdir()


def test_an_agents_name_decides_its_rewards_when_conf_file_is_replaced(warm, monkeypatch):
    monkeypatch.setattr(runner, "_train", lambda runs, *_: {run.place: "untrained" for run in runs})
    agents = {
        "kindle_task": {"conf_file": None},
        "from the zoo": {"algo": "kindle_task", "conf_file": "zoo/a2c"},
        "halved": {"algo": "kindle_task", "conf_file": None, "extrinsic_weight": 0.5},
        "kindle": {"conf_file": None},
        "ppo_wrapped": {"conf_file": None},
    }
    compare(agents, "CartPole-v1", **BRIEF)
    runs = json.loads(Path("comparison/comparison.json").read_text()).values()
    entries = {run["agent"]: run["entry"] for run in runs}
    assert "sb3_kindle.VecIntrinsicReward" in entries.pop("ppo_wrapped")["vec_env_wrapper"][0]
    weights = {agent: entry.get("extrinsic_weight") for agent, entry in entries.items()}
    assert weights == {"kindle_task": 1, "from the zoo": 1, "halved": 0.5, "kindle": None}


def test_the_manuals_file_and_script_build_their_agents(warm, monkeypatch):
    monkeypatch.setattr(runner, "_train", lambda runs, *_: {run.place: "untrained" for run in runs})
    Path("study.yml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert len(compare(**read_arguments(["study.yml"])).runs) == 5 * (3 * 2 + 1)
    entries = {
        (run["agent"], run["env"]): run["entry"]
        for run in json.loads(Path("study/comparison.json").read_text()).values()
    }
    entry = entries["PPO with drives", "light Pendulum"]
    assert entry["use_sde"] and entry["n_timesteps"] == 200_000  # the zoo's entry for Pendulum, and the env's budget
    assert entry["vec_env_wrapper"][0]["sb3_kindle.VecIntrinsicReward"]["extrinsic_weight"] == 0.01
    script = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], script)
    assert len(script["result"].runs) == 6


def test_the_command_outlives_a_crash_stops_on_ctrl_c_and_goes_on(request, capsys):
    agents = {"crashes": faulty("crash", **A2C), "sound": A2C, "interrupted": faulty("interrupt", **A2C)}
    Path("study.yml").write_text(json.dumps(BRIEF | {"agents": agents, "envs": WAGE}))
    command = ["compare", "study.yml", "-n", "256", "-j", "1"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    with pytest.raises(SystemExit, match="130"):
        main(command)
    assert "Failed: 'crashes'" in capsys.readouterr().err
    assert not psutil.pid_exists(int(Path("interrupt").read_text()))
    assert [path.parts[-3] for path in Path("study").rglob("result.json")] == ["sound"]

    request.getfixturevalue("warm")
    Path("interrupt").unlink()
    Path("study.yml").write_text(Path("study.yml").read_text().replace('"fault": "crash"', '"fault": "jam"'))
    with pytest.raises(SystemExit, match="1 of 3 runs failed"):
        main(command)
    assert re.search(r"interrupted +\S+ +return +256 +1 +0 +5 ", capsys.readouterr().out)


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray, which has no build for Python 3.15")
def test_runs_go_to_a_ray_cluster_whose_nodes_see_the_folder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.delattr("sb3_kindle.experiments.compare.workers.LocalWorkers")
    with local_cluster(1, num_gpus=0):
        import ray

        agents, address = {"jams": faulty("jam", **A2C), "sound": A2C}, ray.get_runtime_context().gcs_address
        result = compare(agents, WAGE, **BRIEF | {"n_timesteps": 256}, ray_address=address)
        assert result.failed["agent"].tolist() == ["jams"] and result.scores["score"].tolist() == [5, 5, 5]
        with pytest.raises(ValueError, match="does not see"):
            RayWorkers(ray, "cpu").require_shared(Path("elsewhere/comparison.json").absolute())
        with pytest.raises(ValueError, match="No node"):
            RayWorkers(ray, "cuda")
