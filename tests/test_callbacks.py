import csv
import json

import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, Watch, differences, go_on, tiny, weights, whole_state
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toy_envs import Noise

from sb3_kindle import Kindle


def evaluation(env=None, **keywords):
    return callbacks.EvalCallback(env or make_vec_env(Noise), eval_freq=10, n_eval_episodes=1, verbose=0, **keywords)


def test_a_nested_callback_finds_all_of_ppos_locals_in_their_shapes():
    def shapes(algorithm):
        watch = Watch(step=lambda c: {key: getattr(value, "shape", None) for key, value in c.locals.items()}, stop_at=1)
        model = algorithm("MlpPolicy", make_vec_env("Pendulum-v1", 2), n_steps=32, batch_size=32, device="cpu")
        model.learn(64, [callbacks.CallbackList([watch])])
        return watch.steps[0]

    theirs, ours = shapes(PPO), shapes(Kindle)
    assert {key: ours.get(key, "missing") for key in theirs} == theirs


def test_locals_hold_the_envs_reward_and_the_values_and_log_probs_that_are_learned_from():
    model = tiny(make_vec_env("CartPole-v1", 2)).learn(64)
    watch = Watch(step=lambda c: [np.ravel(c.locals[key]) for key in ("rewards", "values", "log_probs")])
    go_on(model, 64, watch)
    rewards, values, log_probs = np.stack(watch.steps, 1)
    assert (rewards == 1).all()
    assert values == pytest.approx(model.rollout_buffer.values, abs=1e-5)
    assert log_probs == pytest.approx(model.rollout_buffer.log_probs, abs=1e-5)


def test_events_come_in_sb3s_order():
    events = []
    hooks = ("training_start", "rollout_start", "step", "rollout_end", "training_end")
    methods = {f"_on_{hook}": lambda self, hook=hook: events.append(hook) or True for hook in hooks}
    tiny(make_vec_env(Noise, 3), n_steps=2).learn(12, type("Events", (callbacks.BaseCallback,), methods)())
    assert events == ["training_start", *["rollout_start", "step", "step", "rollout_end"] * 2, "training_end"]


@pytest.mark.parametrize("answer", [False, np.False_, th.tensor(False)], ids=["python", "numpy", "torch"])
def test_any_falsy_answer_stops_training_before_an_update(answer):
    model = tiny().learn(64, lambda _locals, _globals: answer)
    assert model.num_timesteps == 1
    assert th.equal(weights(model), weights(tiny()))


def test_a_callbacks_edit_of_the_rewards_is_learned_from():
    model = tiny(**TASK_ONLY).learn(32, Watch(step=lambda callback: callback.locals["rewards"].fill(-1)))
    assert (model.last_steps.columns["reward_mean"] < 0).all()


def test_predict_and_evaluation_change_no_training_state():
    model = tiny(Noise()).learn(64)
    before = whole_state(model)
    model.predict(np.zeros((5, 3)))
    evaluate_policy(model, make_vec_env(Noise), 2, deterministic=False)
    assert not differences(before, whole_state(model))


def test_evaluating_saving_and_reading_locals_mid_rollout_do_not_change_the_run(tmp_path):
    watchers = [
        evaluation(deterministic=False, best_model_save_path=str(tmp_path)),
        callbacks.CheckpointCallback(40, str(tmp_path), save_replay_buffer=True),
        Watch(step=lambda callback: dict(callback.locals)),
    ]
    assert not differences(*(whole_state(tiny(Noise()).learn(96, given)) for given in (None, watchers)))
    assert Kindle.load(tmp_path / "rl_model_80_steps.zip").num_timesteps == 80
    assert Kindle.load(tmp_path / "best_model.zip", Noise()).learn(32).num_timesteps == 32


def test_evaluation_and_checkpoints_keep_up_with_vec_normalize(tmp_path):
    def make():
        return VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)

    evaluator = evaluation(make())
    tiny(make()).learn(32, [evaluator, callbacks.CheckpointCallback(32, str(tmp_path), save_vecnormalize=True)])
    assert evaluator.last_mean_reward >= 8
    saved = VecNormalize.load(str(tmp_path / "rl_model_vecnormalize_32_steps.pkl"), make_vec_env("CartPole-v1"))
    assert saved.obs_rms.count == pytest.approx(33, abs=0.01)


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: callbacks.StopTrainingOnMaxEpisodes(6), 42),
        (lambda: evaluation(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-99)), 10),
        (lambda: callbacks.EveryNTimesteps(45, Watch(stop_at=1)), 45),
    ],
    ids=["episodes", "threshold", "every_n"],
)
def test_a_stock_callback_stops_training_when_it_should(make, steps):
    assert tiny(Noise()).learn(1000, make()).num_timesteps == steps


def test_training_stops_when_evaluation_no_longer_improves():
    stop = callbacks.StopTrainingOnNoModelImprovement(1)
    assert tiny(Noise()).learn(1000, evaluation(callback_after_eval=stop)).num_timesteps < 1000


def test_the_progress_bar_reaches_the_total(capsys):
    tiny().learn(64, progress_bar=True)
    assert "64/64" in "".join(capsys.readouterr())


def test_every_logger_gets_the_envs_return_and_each_updates_values(tmp_path, capsys):
    model = tiny()
    model.set_logger(configure(str(tmp_path), ["stdout", "log", "csv", "json"]))
    model.learn(96).logger.close()
    rows = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    assert [row["time/total_timesteps"] for row in rows] == [32, 64, 96]
    assert rows[-1]["rollout/ep_rew_mean"] == rows[-1]["rollout/ep_len_mean"]
    last = list(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))[-1]
    assert float(last["kindle/loss_policy"]) == rows[-1]["kindle/loss_policy"] == model.diagnostics()["loss_policy"]
    assert "loss_world_model" in capsys.readouterr().out
    assert "loss_world_model" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(("interval", "every", "dumps"), [(2, 999, [64]), (None, 20, [20, 40, 60, 80])])
def test_logs_are_dumped_at_the_interval_or_by_a_callback(interval, every, dumps, tmp_path):
    model = tiny()
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(96, callbacks.LogEveryNTimesteps(every), log_interval=interval).logger.close()
    lines = (tmp_path / "progress.json").read_text().splitlines()
    assert [json.loads(line)["time/total_timesteps"] for line in lines] == dumps


def test_tensorboard_gets_the_diagnostics_in_a_folder_named_kindle(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    tiny(tensorboard_log=str(tmp_path)).learn(64).logger.close()
    events = reading.EventAccumulator(str(tmp_path / "Kindle_1")).Reload()
    assert [event.step for event in events.Scalars("kindle/reward_novelty")] == [32, 64]


def test_hooks_see_forward_passes_and_gradients():
    model, seen = tiny(), set()
    model.policy.register_forward_hook(lambda *_: seen.add("forward"))
    model.policy.encoder.hidden.weight.register_hook(lambda _: seen.add("gradient"))
    model.learn(32)
    assert seen == {"forward", "gradient"}


def test_learning_in_several_calls_equals_learning_in_one():
    pieces = tiny()
    for _ in range(3):
        go_on(pieces, 32)
    assert not differences(whole_state(pieces), whole_state(tiny().learn(96)))
