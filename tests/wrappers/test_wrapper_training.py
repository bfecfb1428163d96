import csv
import re
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from wrapper_fixtures import KEYS, WEIGHTS, Noise, Tally, column, live, live_vec

from sb3_kindle import IntrinsicRewardCallback, IntrinsicRewardWrapper, VecIntrinsicReward, restore_wrapper_state

ON_POLICY = {"n_steps": 16, "batch_size": 16}
OFF_POLICY = {"learning_starts": 8, "buffer_size": 200, "batch_size": 8, "train_freq": 4}
ALGORITHMS = {
    PPO: ON_POLICY | {"n_epochs": 1},
    A2C: {"n_steps": 16},
    DQN: OFF_POLICY,
    SAC: OFF_POLICY,
    sb3_contrib.MaskablePPO: ON_POLICY | {"n_epochs": 1},
    sb3_contrib.RecurrentPPO: ON_POLICY | {"n_epochs": 1},
    sb3_contrib.TRPO: ON_POLICY | {"n_critic_updates": 1},
    sb3_contrib.QRDQN: OFF_POLICY,
    sb3_contrib.TQC: OFF_POLICY,
    sb3_contrib.CrossQ: OFF_POLICY,
}


class Witness(BaseCallback):
    def __init__(self):
        super().__init__()
        self.paid = []

    def _on_step(self):
        self.paid.append(column(self.locals["infos"], "reward_intrinsic") + 0.5)
        return True


def build(algorithm, env):
    policy = "MlpLstmPolicy" if algorithm is sb3_contrib.RecurrentPPO else "MlpPolicy"
    return algorithm(policy, env, **ALGORITHMS[algorithm], policy_kwargs={"net_arch": [8]}, seed=0, device="cpu")


def wrapped(kind, n_envs, make=Noise, **keywords):
    keywords = WEIGHTS | keywords
    if kind == "shared":
        return VecIntrinsicReward(make_vec_env(make, n_envs), **keywords)
    return make_vec_env(make, n_envs, wrapper_class=IntrinsicRewardWrapper, wrapper_kwargs=keywords)


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("kind", ["each", "shared"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_stores_the_wrappers_reward_and_logs_the_envs(algorithm, kind, n_envs):
    actions = spaces.Box(-1, 1, (2,)) if algorithm in (SAC, sb3_contrib.TQC, sb3_contrib.CrossQ) else None
    model, witness = (
        build(algorithm, wrapped(kind, n_envs, lambda: Noise(None, actions), extrinsic_weight=0.5)),
        Witness(),
    )
    model.learn(48 * n_envs, [witness, IntrinsicRewardCallback()])
    stored = model.replay_buffer.rewards[:48] if hasattr(model, "replay_buffer") else model.rollout_buffer.rewards
    assert stored.std() > 0 and model._n_updates > 0
    np.testing.assert_allclose(stored, witness.paid[-len(stored) :], atol=1e-5)
    assert {episode["r"] for episode in model.ep_info_buffer} == {7}


def test_a_replay_buffer_gets_the_wrappers_reward_from_beneath_vec_normalize():
    model, witness = build(DQN, VecNormalize(wrapped("shared", 2, extrinsic_weight=0.5))), Witness()
    model.learn(32, witness)
    np.testing.assert_allclose(model.replay_buffer.rewards[:16], witness.paid, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make", [lambda: IntrinsicRewardWrapper(Noise()), lambda: VecIntrinsicReward(DummyVecEnv([Noise]))]
)
def test_the_envs_own_return_is_reported_without_a_users_monitor(make):
    model = build(PPO, make()).learn(16)
    assert [episode["r"] for episode in model.ep_info_buffer] == [7, 7]
    assert evaluate_policy(model, make(), 2) == (7, 0)


@pytest.mark.filterwarnings("error")
def test_sb3_logs_the_envs_own_return_from_an_outer_monitor():
    model = build(PPO, make_vec_env(lambda: IntrinsicRewardWrapper(Noise()), 2)).learn(32)
    assert evaluate_policy(model, Monitor(IntrinsicRewardWrapper(Noise())), 2) == (7, 0)
    assert {episode["r"] for episode in model.ep_info_buffer} == {7}


@pytest.mark.parametrize("monitor", [True, False])
@pytest.mark.parametrize(
    ("between", "own_return"),
    [(lambda env: env, 7), (lambda env: gym.wrappers.TimeLimit(env, 4), 4), (lambda env: MaxAndSkipEnv(env, 2), 7)],
    ids=["nothing", "time limit", "frame skip"],
)
def test_an_outer_monitors_file_and_lists_hold_the_envs_own_return(between, own_return, monitor, tmp_path):
    env = Monitor(between(IntrinsicRewardWrapper(Noise(), monitor=monitor, **WEIGHTS)), str(tmp_path))
    rewards, infos = live(env, 28)
    env.close()
    logged = [float(row["r"]) for row in csv.DictReader((tmp_path / "monitor.csv").read_text().splitlines()[1:])]
    assert logged == env.get_episode_rewards() == [info["episode"]["r"] for info in infos if "episode" in info]
    assert set(logged) == {own_return} and rewards.std() > 0


@pytest.mark.parametrize("kind", ["each", "shared"])
def test_an_outer_vec_monitor_records_the_envs_own_return(kind):
    each = DummyVecEnv([lambda: IntrinsicRewardWrapper(Noise(), monitor=False)] * 2)
    env = each if kind == "each" else VecIntrinsicReward(DummyVecEnv([Noise] * 2), monitor=False)
    _, infos = live_vec(VecMonitor(VecNormalize(env)), 14)
    assert [info["episode"]["r"] for info in infos if "episode" in info] == [7] * 4


@pytest.mark.parametrize(
    "make",
    [lambda: DummyVecEnv([lambda: IntrinsicRewardWrapper(Noise())]), lambda: VecIntrinsicReward(DummyVecEnv([Noise]))],
)
def test_an_outer_vec_monitor_warns(make):
    with pytest.warns(UserWarning, match="overwritten"):
        VecMonitor(make())


def test_without_its_monitor_the_wrapper_goes_inside_gymnasiums_recorder():
    env = gym.wrappers.RecordEpisodeStatistics(IntrinsicRewardWrapper(Noise(length=1), monitor=False))
    env.reset()
    _, reward, _, _, info = env.step(0)
    assert info["episode"]["r"] == reward


@pytest.mark.parametrize("kind", ["each", "shared"])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_callback_switches_the_wrapper_on_and_logs_each_drive(algorithm, kind, tmp_path):
    keywords = {"passthrough": True, "circuit_kwargs": {"drives": [Tally()]}}
    assert (live_vec(wrapped(kind, 2, **keywords), 10)[0] == 1).all()
    model = build(algorithm, wrapped(kind, 2, **keywords))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(64, IntrinsicRewardCallback())
    *_, row = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    assert all(np.isfinite(float(row[f"kindle/{key}"])) for key in [*KEYS, "loss_world_model"])
    assert float(row["kindle/reward_tally"]) > 1


@pytest.mark.parametrize("kind", ["each", "shared"])
def test_the_state_travels_in_the_models_zip(kind, tmp_path):
    env, fresh = wrapped(kind, 2), wrapped(kind, 2)
    model = build(PPO, env).learn(96, IntrinsicRewardCallback())
    model.save(tmp_path / "model")
    restore_wrapper_state(PPO.load(tmp_path / "model"), fresh)
    np.testing.assert_array_equal(live_vec(fresh, 40)[0], live_vec(env, 40)[0])


def test_a_checkpoint_holds_the_state_of_its_moment_and_learning_goes_on_from_it(tmp_path):
    build(PPO, wrapped("shared", 2)).learn(64, [IntrinsicRewardCallback(), CheckpointCallback(21, str(tmp_path))])
    env = wrapped("shared", 3)
    model = PPO.load(tmp_path / "rl_model_42_steps", env)
    for expected in (42 + 48, 42 + 96):
        model.learn(48, IntrinsicRewardCallback())
        assert env.diagnostics()["life_steps"] == expected


@pytest.fixture(params=["each", "shared"])
def checkpoint(request, tmp_path):
    """The zip of a model whose wrapper has lived 32 steps, and a function that makes new envs for it."""
    build(PPO, wrapped(request.param, 1)).learn(32, IntrinsicRewardCallback()).save(tmp_path / "model")
    return tmp_path / "model", lambda: wrapped(request.param, 1)


def age(env):
    report = env.diagnostics() if isinstance(env, VecIntrinsicReward) else env.env_method("diagnostics")[0]
    return report["life_steps"]


@pytest.mark.parametrize("own_env", [True, False])
def test_a_wrapper_that_was_restored_keeps_what_it_has_lived_since(checkpoint, own_env):
    path, make = checkpoint
    env = make()
    restore_wrapper_state(model := PPO.load(path, env if own_env else None), env)
    live_vec(env, 5)
    model.set_env(env)
    model.learn(16, IntrinsicRewardCallback())
    assert age(env) == 32 + 5 + 16
    restore_wrapper_state(PPO.load(path), env)
    assert age(env) == 32


@pytest.mark.parametrize("restore", [True, False])
def test_without_the_callback_a_loaded_model_goes_on_from_its_state_and_saves_the_present_one(checkpoint, restore):
    path, make = checkpoint
    model = PPO.load(path, make())
    if restore:
        restore_wrapper_state(model)
    model.learn(16).save(path)
    restore_wrapper_state(PPO.load(path), env := make())
    assert age(env) == 32 + 16


def test_steps_of_an_evaluation_do_not_displace_the_saved_state(checkpoint):
    path, make = checkpoint
    model = PPO.load(path, env := make())
    evaluate_policy(model, env, 10)
    model.learn(16, IntrinsicRewardCallback())
    assert age(env) == 32 + 16


def test_a_state_that_is_not_kept_is_neither_restored_nor_saved_again(checkpoint):
    path, make = checkpoint
    PPO.load(path, env := make()).learn(16, IntrinsicRewardCallback(keep_state=False)).save(path)
    assert age(env) == 16 and not hasattr(PPO.load(path), "intrinsic_reward_state")


def test_saving_a_state_that_can_no_longer_be_read_warns(checkpoint):
    model = PPO.load(checkpoint[0], env := SubprocVecEnv([lambda: IntrinsicRewardWrapper(Noise())], "fork"))
    restore_wrapper_state(model)
    env.close()
    with pytest.warns(UserWarning, match="as it was restored"):
        model.save(checkpoint[0])


def make_subprocess_env(env_count):
    def make_env():
        return Monitor(IntrinsicRewardWrapper(Noise(), gamma=0.99, seed=0, **WEIGHTS))

    return closing(SubprocVecEnv([make_env] * env_count, "fork"))


@pytest.mark.filterwarnings("ignore:The reward wrappers' processes are gone")
@pytest.mark.parametrize("algorithm", [PPO, DQN, sb3_contrib.MaskablePPO])
def test_wrappers_in_subprocesses_resume_without_the_callback(algorithm, tmp_path):
    path = tmp_path / "model"
    build(algorithm, wrapped("each", 2)).learn(32, IntrinsicRewardCallback()).save(path)
    calls = []
    with make_subprocess_env(2) as env:
        model = algorithm.load(path, env).learn(32)
        assert age(env) == 16 + 16
        model.learn(32, lambda *_: calls.append(1) or True)
        assert [report["life_steps"] for report in env.env_method("diagnostics")] == [48, 48]
        assert {type(key) for key in env.reset_infos[0]} == {str}
    assert len(calls) == 16
    model.save(path)
    restored = wrapped("each", 1)
    restore_wrapper_state(algorithm.load(path), restored)
    assert age(restored) == 48


def test_wrappers_in_subprocesses_start_anew_if_the_state_is_not_kept(tmp_path):
    build(PPO, wrapped("each", 1)).learn(32, IntrinsicRewardCallback()).save(tmp_path / "model")
    with make_subprocess_env(1) as env:
        PPO.load(tmp_path / "model", env).learn(16, [IntrinsicRewardCallback(keep_state=False)])
        assert age(env) == 16


def test_subprocesses_take_a_local_function_and_are_saved_after_they_close(tmp_path):
    def fever(observation, info):
        return 4 * info["heat"]

    keywords = WEIGHTS | {"homeostasis": [{"name": "fever", "target": 0, "tolerance": 1, "read": fever}]}
    env = SubprocVecEnv([lambda: IntrinsicRewardWrapper(gym.wrappers.TimeLimit(Noise(), 5), **keywords)] * 2, "fork")
    try:
        callback = IntrinsicRewardCallback()
        model = build(PPO, env).learn(96, callback)
        restore_wrapper_state(model)
        assert [report["reward_homeo"] for report in env.env_method("diagnostics")] == [-1, -1]
    finally:
        env.close()
    callback.on_training_end()
    model.save(tmp_path / "model")
    fresh = wrapped("each", 3)
    restore_wrapper_state(PPO.load(tmp_path / "model"), fresh)
    assert [report["life_steps"] for report in fresh.env_method("diagnostics")] == [48] * 3


def test_a_missing_wrapper_or_state_is_named():
    with pytest.raises(ValueError, match="no reward wrapper"):
        build(PPO, Noise()).learn(16, IntrinsicRewardCallback())
    with pytest.raises(ValueError, match="no wrapper state"):
        restore_wrapper_state(build(PPO, wrapped("shared", 1)).learn(16, IntrinsicRewardCallback(keep_state=False)))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "wrappers.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(re.sub(r"learn\([\d_]+", "learn(64", example), names)
    assert (tmp_path / "drives.pt").exists()
