import csv
import os
import re
import subprocess
import sys

import gymnasium as gym
import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_kindle import Kindle, VecIntrinsicReward, restore_wrapper_state
from sb3_kindle.integrations.masks import MaskedPolicy, MaskInObservation
from sb3_kindle.integrations.search_space import DRIVE_WEIGHTS

WRAPPED_PPO = ("--algo", "ppo", "--conf-file", "ppo_wrapped")
TINY_PPO = {"n_envs": 2, "n_steps": 32, "batch_size": 64, "n_epochs": 1}
MASKED = {
    "env_wrapper": "sb3_kindle.integrations.masks.MaskInObservation",
    "policy": "sb3_kindle.integrations.masks.MaskedPolicy",
}
OWN_ENV = """
import gymnasium as gym

gym.register("Corridor-v0", entry_point="sb3_kindle.envs:RandomWalk", max_episode_steps=7)
"""
STRICT_TAXI = """
import gymnasium as gym
from gymnasium.envs.toy_text import TaxiEnv


class StrictTaxi(TaxiEnv):
    def step(self, action):
        assert self.action_mask(self.s)[action]
        return super().step(action)


gym.register("StrictTaxi-v0", entry_point="strict:StrictTaxi", max_episode_steps=7)
"""


def printed(label, output):
    return [float(value) for value in re.findall(rf"{label}:? (\S+)", output)]


def python(folder, *arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_train_needs_only_the_env_and_its_run_can_be_reported(zoo):
    output = zoo("train", "--env", "CartPole-v1", "-n", 200)
    run = zoo.folder / "logs/kindle/CartPole-v1_1"
    model = Kindle.load(run / "CartPole-v1.zip")
    assert "zoo_configs/kindle.yml" in output.replace(os.sep, "/")
    assert model.num_timesteps >= 200
    assert model.extrinsic_weight == 0
    zoo("report", run)
    assert "CartPole-v1" in (run / "report.html").read_text()


def test_importing_the_package_or_its_command_leaves_the_zoo_out(tmp_path):
    code = "import sys, sb3_kindle.cli; print({'rl_zoo3', 'wandb', 'optuna'} & set(sys.modules))"
    assert python(tmp_path, "-c", code).strip() == "set()"


def test_importing_the_integration_leaves_the_zoos_manager_unchanged(needs_zoo, sealed, tmp_path):
    code = """
from rl_zoo3 import exp_manager
original = exp_manager.ExperimentManager
attributes = dict(vars(original))
import sb3_kindle.integrations.zoo
print(exp_manager.ExperimentManager is original, vars(original) == attributes)
"""
    assert python(tmp_path, "-c", code).split()[-2:] == ["True", "True"]


def test_a_malformed_config_file_ends_the_process_without_a_traceback(needs_zoo, sealed, tmp_path):
    (tmp_path / "config.yml").write_text("default:\n\tpolicy: MlpPolicy\n")
    command = [sys.executable, "-m", "sb3_kindle.cli", "train", "--conf-file", "config.yml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert 'config.yml", line 2' in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("n_timesteps: 32", "policy is missing"),
        ("policy: MlpPolicy", "n_timesteps is missing"),
        ("policy: MlpPolicy, n_timesteps: 1.5", r"n_timesteps=1\.5 is not valid"),
        ("policy: MlpPolicy, n_timesteps: 32, learning_rate: '0,001'", "learning_rate='0,001' is not valid"),
        ("policy: MlpPolicy, n_timesteps: 32, policy_kwargs: 'dict('", r"config\.yml.*SyntaxError"),
    ],
)
def test_a_setting_that_the_zoo_cannot_use_is_named(zoo, settings, message):
    (zoo.folder / "config.yml").write_text(f"default: {{{settings}}}")
    with pytest.raises(ValueError, match=message):
        zoo("train", "--conf-file", "config.yml")


def test_repeated_hyperparams_flags_are_merged(zoo):
    run = zoo.train("-params", "extrinsic_weight:1", "--hyperparams", "gamma:0.5", "n_steps:8", n_steps=16)
    assert [run.settings[key] for key in ("extrinsic_weight", "gamma", "n_steps")] == [1, 0.5, 16]


def test_one_line_lets_the_stock_scripts_train_and_record(needs_zoo, sealed, tmp_path):
    (tmp_path / "custom_envs.py").write_text("import sb3_kindle.integrations.zoo\n")
    python(tmp_path, "-m", "rl_zoo3.train", "--algo", "kindle", "--env", "CartPole-v1", "-n", "100")
    assert (tmp_path / "logs/kindle/CartPole-v1_1/diagnostics.jsonl").read_text()
    python(tmp_path, "-m", "rl_zoo3.record_video", "--algo", "kindle", "-f", "logs", "-n", "5")
    (video,) = tmp_path.glob("logs/kindle/CartPole-v1_1/videos/*.mp4")
    assert len(imageio.imread(video, plugin="FFMPEG")) >= 5


def test_a_builtin_env_is_trained_watched_and_recorded(zoo):
    env = ("--env", "Kindle/GridWorld-v0")
    run = zoo.train(*env, "--eval-freq", 64, "--eval-episodes", 1, "--save-freq", 64)
    assert np.load(run.folder / "evaluations.npz")["timesteps"].tolist() == [64, 128]
    assert "rl_model_128_steps.zip" in zoo("enjoy", *env, "-n", 2, "--load-last-checkpoint")
    zoo("record-video", *env, "-n", 6, "--load-best", "--stochastic")
    (video,) = run.folder.glob("videos/*.mp4")
    frames = imageio.imread(video, plugin="FFMPEG")
    assert len(frames) >= 6
    assert np.ptp(frames, axis=0).max() > 100


def test_an_env_in_the_current_folder_is_found(zoo):
    (zoo.folder / "corridor.py").write_text(OWN_ENV)
    run = zoo.train("--env", "Corridor-v0", "--gym-packages", "corridor")
    assert run.diagnostics[-1]["episode_length"] == 7


def test_continuing_goes_on_with_the_same_life_and_takes_new_settings(zoo):
    first = zoo.train(normalize=True)
    second = zoo.train("-i", first.model, normalize=True, n_envs=4, novelty_weight=0.5)
    assert second.diagnostics[-1]["life_steps"] == 256
    assert Kindle.load(second.model).tasks.current.circuit.config.novelty_weight == 0.5


def test_continuing_with_the_task_takes_up_its_reward(zoo):
    second = zoo.train("-i", zoo.train(normalize=True).model, "--conf-file", "kindle_task")
    assert list(second.folder.glob("*/vecnormalize.pkl"))
    diagnostics = Kindle.load(second.model).diagnostics()
    assert diagnostics["extrinsic_weight"] == 1 and diagnostics["paid_extrinsic"] != 0
    assert diagnostics["buffer_len"] == diagnostics["life_steps"] > 128


@pytest.mark.parametrize("continuing", [False, True])
def test_a_misspelt_keyword_is_refused_with_the_nearest(zoo, continuing):
    flags = ("-i", zoo.train().model) if continuing else ()
    with pytest.raises(ValueError, match=r"'novelty_wieght'.*Did you mean 'novelty_weight'"):
        zoo.train(*flags, novelty_wieght=1.0)


@pytest.mark.parametrize("algo", ["kindle", "ppo"])
def test_evaluation_and_enjoy_report_the_envs_own_return(zoo, algo):
    evaluation = ("--env", "CartPole-v1", "--eval-freq", 128)
    run = zoo.train(*evaluation) if algo == "kindle" else zoo.train(*evaluation, *WRAPPED_PPO, tiny=TINY_PPO)
    evaluations = np.load(run.folder / "evaluations.npz")
    output = zoo("enjoy", "--algo", algo, "--no-render", "--stochastic", "-n", 200)
    # CartPole pays 1 a step.
    assert evaluations["results"].tolist() == evaluations["ep_lengths"].tolist()
    assert printed("Episode Reward", output) == printed("Episode Length", output) != []


def test_enjoy_downloads_no_model(zoo):
    with pytest.raises(AssertionError, match=r"logs.kindle folder was not found"):
        zoo("enjoy")
    with pytest.raises(SystemExit, match="downloads none"):
        zoo("enjoy", "-f", "rl-trained-agents")


def test_a_wrappers_state_survives_continuing(zoo):
    first = zoo.train(*WRAPPED_PPO, tiny=TINY_PPO)
    second = zoo.train(*WRAPPED_PPO, "-i", first.model, tiny=TINY_PPO)
    env = VecIntrinsicReward(make_vec_env("CartPole-v1"))
    restore_wrapper_state(PPO.load(second.model), env)
    assert env.diagnostics()["life_steps"] == 256


def test_the_zoos_seed_reaches_the_wrapper(zoo):
    run = zoo.train(*WRAPPED_PPO, "--seed", 7, tiny=TINY_PPO)
    restored, expected = (VecIntrinsicReward(make_vec_env("CartPole-v1"), seed=seed) for seed in (0, 7))
    restore_wrapper_state(PPO.load(run.model), restored)
    assert len({tuple(env.reward_core.circuit.views["digest"].digest.salts) for env in (restored, expected)}) == 1


@pytest.mark.parametrize("keys", [{}, MASKED], ids=["by themselves", "in the observation"])
def test_taxis_masks_hold_in_evaluation_and_enjoy(zoo, keys):
    run = zoo.train("--env", "Taxi-v4", "--eval-freq", 128, "--eval-episodes", 2, **keys)
    output = zoo("enjoy", "--env", "Taxi-v4", "--no-render", "--stochastic", "-n", 400)
    returns = [*np.load(run.folder / "evaluations.npz")["results"].ravel(), *printed("Episode Reward", output)]
    # An episode has up to 200 steps at -1, and an illegal pickup or drop-off costs 10.
    assert len(returns) >= 4
    assert min(returns) >= -200


def test_taxis_masks_hold_in_a_recorded_video(zoo):
    (zoo.folder / "strict.py").write_text(STRICT_TAXI)
    zoo.train("--env", "StrictTaxi-v0", "--gym-packages", "strict")
    zoo("record-video", "--env", "StrictTaxi-v0", "-n", 30, "--stochastic")
    assert list(zoo.folder.glob("logs/kindle/*/videos/*.mp4"))


def test_a_mask_can_come_from_the_envs_method():
    env = gym.make("CartPole-v1")
    env.unwrapped.action_masks = lambda: np.array([False, True])
    env = MaskInObservation(env)
    model, (observation, _) = Kindle(MaskedPolicy, env), env.reset()
    assert {int(model.predict(observation)[0]) for _ in range(30)} == {1}
    assert model.predict(observation, action_masks=np.array([True, False]))[0] == 0


@pytest.mark.parametrize(("env_id", "cause"), [("CartPole-v1", "has neither"), ("Pendulum-v1", "needs Discrete")])
def test_an_env_without_masks_is_refused(env_id, cause):
    with pytest.raises(ValueError, match=cause):
        MaskInObservation(gym.make(env_id)).reset()


def test_a_search_varies_the_drive_weights_and_a_trial_can_be_trained(zoo):
    study = ("--storage", "study.log", "--study-name", "drives")
    search = ("--optimize", "--n-trials", 2, "--no-optim-plots", "--eval-episodes", 1)
    zoo("train", *study, *search, "--seed", 0, "-n", 64, "--hyperparams", "n_envs:1")
    (report,) = zoo.folder.glob("logs/kindle/report_*.csv")
    trials = list(csv.DictReader(report.read_text().splitlines()))
    settings = zoo.train(*study, "--trial-id", 1).settings
    assert [trial["state"] for trial in trials] == ["COMPLETE", "COMPLETE"]
    assert settings["extrinsic_weight"] == 0
    assert len(DRIVE_WEIGHTS) == 4
    for key in DRIVE_WEIGHTS:
        assert float(trials[0][f"params_{key}"]) != float(trials[1][f"params_{key}"]) == pytest.approx(settings[key])


def plot(zoo, script, *arguments):
    """Runs one of the zoo's plot scripts, and returns the number of curves in its last figure."""
    code = (
        f"import runpy, sys, matplotlib.pyplot as plt; plt.close('all'); sys.argv = {[script, *arguments]}; "
        f"runpy.run_module('rl_zoo3.plots.{script}', run_name='__main__'); "
        "print(max(len(plt.figure(n).gca().lines) for n in plt.get_fignums()))"
    )
    return int(zoo.output_of(exec, code, {}).split()[-1])


def test_the_plot_scripts_draw_kindles_runs(zoo):
    for seed in (0, 1):
        zoo.train("--seed", seed, "--eval-freq", 64, "--eval-episodes", 2, steps=256)
    where = ("-a", "kindle", "-e", "CartPole-v1", "-f", "logs")
    assert plot(zoo, "plot_train", *where, "-w", "2") == 2
    assert plot(zoo, "all_plots", *where, "-o", "results", "--no-display") == 1
    assert plot(zoo, "plot_from_file", "-i", "results.pkl") >= 1


def test_watch_builds_the_env_of_a_run_from_its_config_and_maps_come_from_yaml(zoo):
    callback = [{"sb3_kindle.DiagnosticsCallback": {"maps": {"x": 0, "angle": 2}}}]
    run = zoo.train("--env", "CartPole-v1", steps=64, normalize=True, frame_stack=2, callback=callback)
    assert "watch_1.mp4" in zoo("watch", run.folder, "-n", 3)
    assert imageio_ffmpeg.count_frames_and_secs(run.folder / "watch_1.mp4")[0] == 3
    zoo("report", run.folder)
    assert "CartPole-v1 over x and angle" in (run.folder / "report.html").read_text(encoding="utf-8")
