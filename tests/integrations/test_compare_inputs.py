"""What a comparison makes of its flags and file, and of its runs' scores. Nothing is trained."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("scipy", reason="needs the extra 'zoo'")

from sb3_kindle.cli import main
from sb3_kindle.experiments.compare.command import read_arguments
from sb3_kindle.experiments.compare.folder import RESULT, write_json
from sb3_kindle.experiments.compare.plan import Run, plan_runs
from sb3_kindle.experiments.compare.statistics import iqm_with_interval
from sb3_kindle.experiments.compare.tables import tabulate

SHARED = {"n_timesteps": 100, "score": "return", "evaluations": 1, "episodes": 1}
SHARED |= {"window": None, "target": None, "stop_at_target": False}
CLEAN = (
    "n_timesteps: 1000\nenvs: [A-v0]\nagents:\n  'off': {algo: ppo, learning_rate: 0.0003}\n  'Größe': {algo: a2c}\n"
)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def read(text, *flags, encoding="utf-8"):
    Path("study.yml").write_bytes(text.encode(encoding))
    return read_arguments(["study.yml", *flags])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("1000", "1e3").replace("0.0003", "3e-4").replace("'", "") + "seeds:\n", "utf-8"),
        (CLEAN.replace("0.0003", "'3e-4'").replace("[A-v0]", "A-v0"), "utf-8"),
        (CLEAN.replace("  '", "  - '"), "utf-8"),
        (CLEAN.replace("{algo: ppo", "&base {<<: {algo: dqn}, algo: ppo"), "utf-8"),
    ],
)
def test_a_file_as_people_save_or_type_it_reads_as_a_clean_one(text, encoding):
    assert read(text, encoding=encoding) == read(CLEAN)


def test_leading_zeros_are_decimal_and_trailing_zeros_of_a_real_setting_are_kept():
    settings = read(CLEAN + "seeds: 010\nepisodes: 08\ntarget: 200.000\n")
    assert [settings[key] for key in ("seeds", "episodes", "target")] == [10, 8, 200]


@pytest.mark.parametrize("flag", ["-n", "--seeds", "--episodes"])
def test_a_flag_with_a_possible_thousands_separator_is_refused(flag):
    with pytest.raises(SystemExit, match=r"5\.000 is ambiguous"):
        main(["compare", "--agents", "ppo", "--envs", "A-v0", flag, "5.000"])


def test_flags_replace_the_file_and_pick_from_its_names():
    text = CLEAN.replace("algo: ppo", "algo: ppo, n_timesteps: 5") + "jobs: 2\n"
    settings = read(text, "--agents", "off", "dqn", "-n", "7", "--seeds", "4", "9", "--ray-address", "auto")
    assert settings["agents"] == {"off": {"algo": "ppo", "learning_rate": 3e-4}, "dqn": {}}
    assert [settings[key] for key in ("n_timesteps", "seeds", "folder", "jobs")] == ["7", ["4", "9"], "study", None]


def test_picking_envs_leaves_out_the_agents_that_run_in_none_of_them():
    text = "envs: [A-v0, B-v0]\nagents:\n  ppo:\n  sac: {envs: B-v0}\n  dqn: {envs: [A-v0, B-v0]}\n"
    assert read(text, "--envs", "A-v0")["agents"] == {"ppo": {}, "dqn": {"envs": ["A-v0"]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        (CLEAN + "  'off': {algo: dqn}\n", r"'off' is there twice\s+in \"study.yml\", line 6"),
        (CLEAN.replace("  'G", "\t'G"), "(?s)line 5.*indented by spaces"),
        (CLEAN.replace("envs", "env"), "Did you mean 'envs'"),
        (CLEAN.replace("{algo: a2c}", "algo:a2c"), "Write its settings as 'key: value'"),
        (CLEAN.replace("1000", "1,000"), "n_timesteps='1,000' is not valid"),
        (CLEAN.replace("n_timesteps: 1000", ""), "n_timesteps is missing"),
        (CLEAN.replace("[A-v0]", "[]"), "There are no envs"),
        (CLEAN.replace("[A-v0]", "[A-v0, a-v0]"), "2 times"),
        (CLEAN.replace("algo: a2c", "algo: a2c, envs: B-v0"), "env='B-v0' is not valid"),
        (CLEAN.replace("algo: a2c", "algo: a2c, seed: 3"), "those of the whole comparison"),
        (CLEAN.replace("algo: a2c", "algo: a2c, score: length"), "which all agents share"),
        (CLEAN + "seeds: [1, 1]", "seeds has 1 2 times"),
        (CLEAN.replace("1000", "100.000"), r"(?s)n_timesteps=100\.000 is ambiguous.*100000.*line 1"),
        (CLEAN.replace("algo: a2c", "algo: a2c, n_steps: '2.000'"), r"n_steps=2\.000 is ambiguous"),
        (CLEAN + "seeds: [1.000, 2.000]", r"seeds=1\.000 is ambiguous"),
        (CLEAN + "seeds: 1:30", "seeds='1:30' is not valid"),
        (CLEAN + "seeds: 0", "seeds=0 is not valid"),
        (CLEAN + "jobs: 2\nray_address: auto", "Leave one out"),
        (CLEAN + "folder: .", "holds other files, such as study.yml"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(text, message):
    Path("study.yml").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        main(["compare", "study.yml"])
    assert os.listdir() == ["study.yml"]


def test_an_agent_adds_to_its_envs_wrappers_and_replaces_its_other_settings():
    env = {"env_wrapper": "a.Task", "env_kwargs": {"size": 3}, "n_timesteps": 7, "n_envs": 2}
    agent = {"env_wrapper": ["b.Own"], "env_kwargs": {"noise": 0}, "n_envs": 4}
    (run,) = plan_runs({"ppo+wrapper": agent}, {"A-v0": env}, 1, SHARED)
    joined = {"env_wrapper": ["a.Task", "b.Own"], "env_kwargs": {"size": 3, "noise": 0}, "n_timesteps": 7, "n_envs": 4}
    assert run.entry == SHARED | joined | {"id": "A-v0", "algo": "ppo", "wrapper": True}


@pytest.mark.parametrize(
    ("name", "algo", "meant"),
    [
        ("PPO+wrapper", "ppo", {"algo": "ppo", "wrapper": True}),
        ("kindle_task", "kindle", {"algo": "kindle", "conf_file": "kindle_task"}),
        ("kindle", "kindle_task", {"algo": "kindle", "conf_file": "kindle_task"}),
        ("mine", "kindle_task", {"algo": "kindle", "conf_file": "kindle_task"}),
        ("kindle_task", "a.Own+wrapper", {"algo": "a.Own", "wrapper": True}),
    ],
)
def test_algo_takes_any_stock_name_and_keeps_what_the_agents_own_name_says(name, algo, meant):
    (run,) = plan_runs({name: {"algo": algo}}, "A-v0", 1, SHARED)
    assert run.entry == SHARED | {"id": "A-v0"} | meant


@given(st.lists(st.text("a./\\ _λ", min_size=1), min_size=2, max_size=6, unique=True))
def test_every_name_has_a_folder_of_its_own_inside_the_comparison(names):
    places = [Path(Run(name, name, 0, {}).place) for name in names]
    assert len(set(places)) == len(names) and all(len(place.parts) == 4 and ".." not in place.parts for place in places)


@given(st.lists(st.floats(-100, 100), min_size=8, max_size=8), st.floats(0, 1e6))
def test_the_iqm_is_the_mean_of_the_middle_half_however_far_out_the_rest_lies(values, outlier):
    scores = np.sort(values)
    centre, low, high = iqm_with_interval([(scores + np.eye(8)[-1] * outlier)[None]])[:, 0]
    assert centre == pytest.approx(scores[2:6].mean(), abs=1e-9) and low - 1e-9 <= centre <= high + 1e-9


def test_the_interval_holds_the_true_value_about_95_times_in_100():
    _, low, high = iqm_with_interval([np.random.default_rng(0).normal(size=(200, 20))])
    assert 0.89 < np.mean((low < 0) & (high > 0)) < 0.99


def test_seeds_are_resampled_within_their_env_and_one_seed_has_no_interval():
    assert iqm_with_interval([np.zeros((1, 4)), np.ones((1, 4))]).ravel().tolist() == [0.5, 0.5, 0.5]
    np.testing.assert_equal(iqm_with_interval([np.array([[3.0]])]).ravel(), [3, np.nan, np.nan])


def test_the_overall_score_weighs_envs_alike_and_leaves_out_an_agent_that_lacks_one(tmp_path):
    finals = {"good": {"small": 1, "large": 1000}, "half": {"small": 1, "large": 0}, "absent": {"small": 0.5}}
    runs, errors = plan_runs(list(finals), ["small", "large"], 2, SHARED), {}
    for run in runs:
        if (final := finals[run.agent].get(run.env)) is None:
            errors[run.place] = "lost"
        else:
            write_json(tmp_path / run.place / RESULT, {"scores": [0, final], "steps_taken": 100, "seconds": 1})
    assert tabulate(tmp_path, runs, errors).overall[["agent", "iqm"]].values.tolist() == [["good", 1], ["half", 0.5]]
