import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from agent_tools import Watch, differences, go_on, reloaded, tiny, whole_state
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from toy_envs import Noise, Tally

from sb3_kindle import DiagnosticsCallback
from sb3_kindle.config import EXPLORATION, HEAD_NAMES


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def column(rows, key):
    return [row[key] for row in rows]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "diagnostics.jsonl"


def test_each_rollout_has_a_row_with_the_values_of_its_own_update(log):
    model, twin = (tiny(circuit_kwargs={"drives": [Tally(0.5)]}) for _ in range(2))
    model.learn(96, DiagnosticsCallback(log, every_step=True))
    after_each = [go_on(twin, 32).diagnostics() for _ in range(3)]
    rows = rows_of(log)
    assert [{key: row[key] for key in after_each[0]} for row in rows] == after_each
    assert "reward_tally" in rows[0]
    assert differences(whole_state(model), whole_state(twin)) == []


def test_a_row_has_the_limits_and_the_state_of_the_process(log):
    tiny(entropy_floor=0.25, policy_kwargs={"drift_threshold": 0.7}).learn(32, DiagnosticsCallback(log))
    [row] = rows_of(log)
    assert row["entropy_floor"] == pytest.approx(0.25 * np.log(2))
    assert row["drift_threshold"] == 0.7
    assert row["memory_mib"] == pytest.approx(psutil.Process().memory_info().rss / 2**20, rel=0.2)
    assert row["steps_per_second"] > 0


def test_episodes_are_counted_in_the_rollout_in_which_they_end(log):
    env = make_vec_env("MountainCar-v0", 2, env_kwargs={"max_episode_steps": 40})
    tiny(env).learn(192, DiagnosticsCallback(log))
    found = [(row["episodes"], row["episode_return"], row["episode_length"]) for row in rows_of(log)]
    assert found == [(0, None, None), (2, -40, 40), (2, -40, 40)]


def test_a_row_has_each_heads_episodes_and_fraction_of_the_steps(log):
    def read_step(callback):
        returns = [info.get("episode", {}).get("r", np.nan) for info in callback.locals["infos"]]
        return callback.locals["heads"].tolist(), returns

    watch = Watch(step=read_step)
    model = tiny(make_vec_env(Noise, 4), extrinsic_weight=1, exploration_fraction=0.5)
    model.learn(128, [DiagnosticsCallback(log), watch])
    [row] = rows_of(log)
    heads, returns = np.moveaxis(watch.steps, 1, 0)
    assert row["exploration_fraction"] == pytest.approx(np.mean(heads == EXPLORATION))
    for index, name in enumerate(HEAD_NAMES):
        head_returns = returns[np.isfinite(returns) & (heads == index)]
        assert row[f"episodes_{name}"] == len(head_returns) > 0
        assert row[f"episode_return_{name}"] == pytest.approx(head_returns.mean())
        assert row[f"return_{name}"] == pytest.approx(head_returns.mean(), abs=1e-5)
    assert row["episodes"] == 4 * (32 // 7)
    assert row["episode_return"] == pytest.approx(np.nanmean(returns))
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) == pytest.approx(np.nanmean(returns))


def test_a_head_that_does_not_play_has_no_episodes(log):
    tiny(make_vec_env(Noise)).learn(32, DiagnosticsCallback(log))
    [row] = rows_of(log)
    assert (row["episodes_task"], row["episode_return_task"]) == (0, None)
    assert (row["episodes_exploration"], row["episode_return_exploration"]) == (4, row["episode_return"])


def test_step_rows_are_the_real_steps_of_every_rollout(log):
    env = gym.make_vec("MountainCar-v0", 2, max_episode_steps=20)
    watch = Watch(rollout=lambda callback: callback.model.last_steps)
    tiny(env).learn(128, [DiagnosticsCallback(log, every_step=True), watch])
    rows = rows_of(log.with_name("diagnostics.steps.jsonl"))
    # Every 21st step of this vector env only resets it.
    expected = [(2 * step, env_index) for step in range(1, 65) if step % 21 for env_index in (0, 1)]
    assert [(row["timesteps"], row["copy"]) for row in rows] == expected
    novelty = np.concatenate([table.columns["reward_novelty"][table.valid] for table in watch.rollouts])
    assert column(rows, "reward_novelty") == novelty.tolist()


def test_one_file_follows_a_life_through_restarts_switches_and_loading(log):
    callback = DiagnosticsCallback(log.parent)
    model = tiny().learn(32, callback).learn(32, callback)
    go_on(model.switch_env("MountainCar-v0"), 32, callback)
    go_on(reloaded(model, "MountainCar-v0"), 32, DiagnosticsCallback(log))
    rows = rows_of(log)
    assert column(rows, "life_steps") == [32, 64, 96, 128]
    assert column(rows, "timesteps") == [32, 32, 64, 96]
    assert column(rows, "env") == ["CartPole-v1"] * 2 + ["MountainCar-v0"] * 2


def test_a_row_keeps_its_env_when_another_callback_switches(log):
    class Hop(Watch):
        def _on_rollout_start(self):
            if self.model.num_timesteps == 32:
                self.model.switch_env("MountainCar-v0")

    tiny().learn(64, [Hop(), DiagnosticsCallback(log)])
    assert column(rows_of(log), "env") == ["CartPole-v1", "MountainCar-v0"]


def test_an_early_stop_keeps_the_finished_rollouts(log):
    tiny().learn(320, [DiagnosticsCallback(log), Watch(stop_at=70)])
    assert column(rows_of(log), "timesteps") == [32, 64]


def test_a_cut_off_line_is_kept_and_does_not_spoil_the_next(log):
    log.write_text('{"life_steps":1}\n{"life_st')
    tiny().learn(32, DiagnosticsCallback(log))
    first, cut, new = log.read_text().splitlines()
    assert (first, cut, json.loads(new)["life_steps"]) == ('{"life_steps":1}', '{"life_st', 32)


def test_a_log_that_fails_during_training_warns_and_one_that_fails_before_is_refused(log):
    def block(callback):
        if log.is_file():
            log.unlink()
            log.mkdir()

    model = tiny()
    with pytest.warns(UserWarning, match="Diagnostics are being lost"):
        model.learn(64, [DiagnosticsCallback(log), Watch(rollout=block)])
    assert model.num_timesteps == 64
    with pytest.raises(OSError, match=log.name):
        model.learn(32, DiagnosticsCallback(log))


def test_the_default_place_is_the_loggers_folder_or_else_the_current_one(log, monkeypatch):
    monkeypatch.chdir(log.parent)
    model = tiny().learn(32, DiagnosticsCallback())
    model.set_logger(configure("chosen", []))
    model.learn(64, DiagnosticsCallback())
    assert (len(rows_of(log)), len(rows_of(log.parent / "chosen" / log.name))) == (1, 2)


def test_in_zoo_yaml_the_default_place_is_the_runs_folder(tmp_path, needs_zoo):
    entry = "{policy: MlpPolicy, n_timesteps: 64, n_steps: 32, n_epochs: 1, callback: sb3_kindle.DiagnosticsCallback}"
    (tmp_path / "own.yml").write_text(f"CartPole-v1: {entry}")
    # In another process, because importing the zoo replaces Gymnasium's TimeLimit.
    code = "import rl_zoo3.train as zoo, sb3_kindle; zoo.ALGOS['kindle'] = sb3_kindle.Kindle; zoo.train()"
    flags = ["--algo", "kindle", "--env", "CartPole-v1", "--conf-file", "own.yml", "--eval-freq", "-1"]
    subprocess.run([sys.executable, "-c", code, *flags], cwd=tmp_path, check=True)
    assert column(rows_of(tmp_path / "logs/kindle/CartPole-v1_1/diagnostics.jsonl"), "timesteps") == [32, 64]


def test_another_algorithm_is_refused_with_the_callback_to_use(log):
    with pytest.raises(ValueError, match="IntrinsicRewardCallback"):
        PPO("MlpPolicy", "CartPole-v1").learn(1, DiagnosticsCallback(log))
