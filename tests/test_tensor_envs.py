"""Vector envs that take and give torch tensors."""

import pickle

import numpy as np
import pytest
import torch as th
from agent_tools import (
    Watch,
    core_weights,
    go_on,
    is_finite,
    reloaded,
    remembered,
    remembered_transitions,
    step_values,
    tiny,
    weights,
)
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecCheckNan, VecEnvWrapper
from tensor_envs import OPEN, Isaac, Nested, SameStep, Undeclared
from torch.utils._python_dispatch import TorchDispatchMode
from toy_envs import Noise

from sb3_kindle import VectorIntrinsicReward
from sb3_kindle.accelerate import Level
from sb3_kindle.circuit import RewardCircuit
from sb3_kindle.collect import loop
from sb3_kindle.collect.vector_env import VectorEnvAdapter
from sb3_kindle.drives import E3B, ICM, RND

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NEEDS = [{"name": "count", "high": 1, "index": 0}]
HEAT = {"name": "heat", "high": 1, "info_key": "heat"}
TRUE_STEPS = {(0, 1), (1, 2), (2, 3), (3, 4)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize("kind", [SameStep, Undeclared, Nested, Isaac])
def test_true_transitions_and_returns_are_recorded(kind, key, device):
    model = tiny(kind(final_key=key, device=device), extrinsic_weight=1).learn(64)
    assert remembered_transitions(model) == TRUE_STEPS
    assert np.array_equal(remembered(model, "env_reward"), remembered(model, "next")[:, 0])
    assert np.array_equal(
        remembered(model, "terminated"), (remembered(model, "next")[:, 0] == 3) & (np.arange(64) < 32)
    )
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(6, 3), (10, 4)}


def test_a_step_whose_end_is_not_shown_earns_no_surprise():
    model = tiny(SameStep())
    surprise = step_values(model, 64, "reward_surprise")
    assert np.array_equal(surprise == 0, np.arange(1, 33)[:, None] % [3, 4] == 0)
    assert remembered_transitions(model) == {(0, 1), (1, 2), (2, 3), (2, 2), (3, 3)}


def test_such_steps_teach_the_world_model_nothing():
    env = SameStep()
    env.numbers = th.tensor([-2, -2])  # every episode is one step long
    model = tiny(env, replay_ratio=8)
    before = weights(model.policy.world_model.change)
    go_on(go_on(model, 128).switch_env(env, name="another"), 128)
    assert th.equal(weights(model.policy.world_model.change), before)
    assert is_finite(model)


def test_a_finite_horizon_is_an_ending():
    assert remembered(tiny(Isaac(finite_horizon=True)).learn(64), "terminated").sum() == 32 // 3 + 32 // 4


def test_many_envs_that_may_not_reset_are_refused():
    env = Isaac()
    del env.cfg
    with pytest.raises(ValueError, match="steps many envs"):
        tiny(env)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [SameStep, Nested, Isaac])
@pytest.mark.parametrize("key", ["final_obs", None])
def test_the_wrapper_answers_in_tensors(kind, key, device):
    env = VectorIntrinsicReward(kind(final_key=key, device=device), extrinsic_weight=1, seed=0)
    env.reset()
    for _ in range(3):
        _, rewards, _, _, infos = env.step(th.zeros(2, 1, device=device))
    assert (rewards.dtype, rewards.device.type) == (th.float32, device)
    assert th.allclose(rewards, 3 + infos["reward_intrinsic"])
    assert (infos["reward_surprise"] > 0).tolist() == [key is not None, True]


def test_predict_takes_what_the_env_gives():
    env = Nested()
    model, (observation, _) = tiny(env), env.reset()
    plain = {"agent/count": np.zeros((2, 1)), "extra/x": np.zeros((2, 1))}
    assert np.array_equal(*(model.predict(each, deterministic=True)[0] for each in (observation, plain)))


def test_unbounded_actions_are_not_clipped():
    env = SameStep(64)
    model = tiny(env, q_coef=10, replay_ratio=1).learn(2 * 64 * 32)
    assert th.cat(env.received).abs().max() > 2
    assert is_finite(model)


def test_an_action_with_one_bound_keeps_to_it():
    model = tiny(Noise(action_space=spaces.Box(np.float32([5, -np.inf]), np.float32([np.inf, -5]))))
    before = core_weights(model)
    actions, _ = model.learn(64).predict(np.zeros((500, *model.observation_space.shape)))
    assert (actions[:, 0].min(), actions[:, 1].max()) == (5, -5)
    assert (actions.std(0) > 0.3).all()
    assert is_finite(model) and not th.equal(before, core_weights(model))


@pytest.mark.parametrize(("stage", "setting"), [("process_rollout", "n_steps=32"), ("update", "batch_size=32")])
def test_running_out_of_memory_names_the_setting_to_lower(stage, setting, monkeypatch):
    def fail(*_):
        raise th.OutOfMemoryError

    monkeypatch.setattr((model := tiny()).learner, stage, fail)
    with pytest.raises(th.OutOfMemoryError, match=f"Lower {setting}"):
        model.learn(32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", ["final_obs", None])
def test_a_run_resumes_exactly(key, device):
    whole = tiny(SameStep(2, key, device)).learn(128)
    resumed = go_on(reloaded(tiny(env := SameStep(2, key, device)).learn(64), env, force_reset=False), 64)
    assert np.array_equal(remembered(whole, "next"), remembered(resumed, "next"))
    assert th.equal(weights(whole), weights(resumed))


def test_a_simulator_that_is_wrapped_as_one_env_is_one_env():
    env = Noise()
    env.num_envs, env.single_observation_space = 1, env.observation_space
    assert is_finite(tiny(env).learn(32))


class Reads(BaseCallback):
    """Keeps what it reads of each step, and doubles the rewards in place."""

    def _on_training_start(self):
        self.steps = []

    def _on_step(self):
        self.steps.append(
            {name: self.locals[name] for name in ("new_obs", "dones", "actions", "clipped_actions", "infos")}
        )
        self.locals["rewards"] *= 2
        return True


@pytest.mark.parametrize("device", DEVICES)
def test_callbacks_read_numpy_and_may_change_the_rewards(device):
    model = tiny(SameStep(final_key="final_obs", device=device), extrinsic_weight=1, device=device).learn(
        64, reads := Reads()
    )
    third = reads.steps[2]
    assert all(isinstance(value, np.ndarray) for name, value in third.items() if name != "infos")
    assert (third["new_obs"].tolist(), third["dones"].tolist()) == ([[0], [3]], [True, False])
    assert (third["infos"][0]["terminal_observation"].tolist(), third["infos"][0]["episode"]["l"]) == ([3], 3)
    assert np.array_equal(remembered(model, "env_reward"), 2 * remembered(model, "next")[:, 0])
    assert model.rollout_buffer.observations[:4, 0, 0].tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recurrent", [False, True])
def test_tensors_give_the_run_that_their_copies_in_numpy_do(device, recurrent):
    def run(wrap):
        env = wrap(VectorEnvAdapter(SameStep(5, "final_obs", device)))
        return tiny(env, homeostasis=NEEDS, extrinsic_weight=1, recurrent=recurrent).learn(320)

    direct, copied = run(lambda env: env), run(VecCheckNan)
    for column in ("next", "env_reward", "drive_rewards", "drive_penalties", "homeostatic_values", "first_visit"):
        assert np.allclose(remembered(direct, column), remembered(copied, column), atol=1e-6)
    assert [episode["r"] for episode in direct.ep_info_buffer] == [episode["r"] for episode in copied.ep_info_buffer]


class NoWaiting(TorchDispatchMode):
    """Refuses the operations whose result the host would have to wait for."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masks = function._overloadpacket in (th.ops.aten.index, th.ops.aten.index_put_) and args[1][0].dtype == th.bool
        assert not masks and function._overloadpacket not in (th.ops.aten._local_scalar_dense, th.ops.aten.nonzero)
        return function(*args, **(kwargs or {}))


def without_waiting(function, device):
    def run(*arguments):
        if device == "cpu":
            with NoWaiting():
                return function(*arguments)
        th.cuda.set_sync_debug_mode("error")
        try:
            return function(*arguments)
        finally:
            th.cuda.set_sync_debug_mode("default")

    return run


@pytest.fixture
def every_drive(device, monkeypatch):
    """Keywords for all shipped drives and both kinds of needs. On the CPU they skip no work that a GPU would do."""
    for module in ("drives.bonus", "drives.e3b", "models.standardiser") if device == "cpu" else ():
        monkeypatch.setattr(f"sb3_kindle.{module}.may_be_any", lambda flags: True)
    drives = [kind(block_size=8, batch_size=4) for kind in (RND, ICM, E3B)]
    return {"homeostasis": [*NEEDS, HEAT], "circuit_kwargs": {"drives": drives}}


def faulty(space, value):
    class Faulty(SameStep):
        single_observation_space = space

        def observe(self, counts):
            return counts.where((self.numbers[:, None] != 1) | (len(self.received) != 5), value)

    return Faulty


def with_heat(kind, heat=5.0):
    class Reporting(kind):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, infos | {"heat": th.full_like(outcome[1], heat)}

    return Reporting


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", ["final_obs", None])
def test_the_wrapper_and_its_drives_never_wait_for_the_device(key, device, every_drive):
    env = VectorIntrinsicReward(
        with_heat(Undeclared if key else SameStep)(2, key, device), extrinsic_weight=1, compile=False, **every_drive
    )
    env.reset()
    for step in 4 * [env.step] + 32 * [without_waiting(env.step, device)]:
        rewards = step(th.ones(2, 1, device=device))[1]
    assert rewards.isfinite().all() and env.diagnostics()["loss_world_model"] > 0
    assert {drive.block[0].device.type for drive in env.reward_core.circuit.drives[4:]} == {device}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("space", "value"), [(OPEN, th.nan), (spaces.MultiDiscrete([9]), 99)])
def test_the_wrapper_names_a_bad_value_by_its_env_and_step_and_learns_nothing_from_it(space, value, device):
    env = VectorIntrinsicReward(faulty(space, value)(device=device), homeostasis=NEEDS)
    env.reset()
    with pytest.raises(ValueError, match=r"Env copy 1 gave observation.* at step 8\b"):
        for _ in range(99):
            env.step(th.ones(2, 1, device=device))
    assert th.stack([env.step(th.ones(2, 1, device=device))[1] for _ in range(40)]).isfinite().all()
    assert 0 < env.diagnostics()["loss_world_model"] < np.inf


@pytest.mark.parametrize("device", DEVICES)
def test_a_need_that_is_not_finite_is_refused(device):
    with pytest.raises(ValueError, match=r"'heat' = inf at step 2\b"):
        tiny(with_heat(SameStep, th.inf)(device=device), homeostasis=[HEAT]).learn(64)


def test_a_verdict_that_comes_late_stops_the_pay_and_is_not_lost(monkeypatch):
    monkeypatch.setattr(th.cpu.Event, "query", lambda self: False)
    env = VectorIntrinsicReward(faulty(OPEN, th.nan)(), extrinsic_weight=1)
    env.reset()
    assert [bool(env.step(th.ones(2, 1))[1].any()) for _ in range(7)] == 4 * [True] + 3 * [False]
    with pytest.raises(ValueError, match="Env copy 1 gave"):
        env.close()


def test_a_wrapper_resumes_exactly_just_before_a_step_whose_end_is_not_shown():
    first, second = (VectorIntrinsicReward(SameStep(), seed=0) for _ in "ab")
    for env in (first, second):
        env.reset()
        for _ in range(26):
            env.step(th.ones(2, 1))
    second.load_state_bytes(first.state_bytes())
    assert all(th.equal(first.step(th.ones(2, 1))[1], second.step(th.ones(2, 1))[1]) for _ in range(20))


def test_a_bonus_pays_nothing_for_a_step_whose_end_is_not_shown():
    bonus = step_values(tiny(SameStep(), circuit_kwargs={"drives": [ICM()]}), 64, "reward_icm")
    assert np.array_equal(bonus == 0, np.arange(1, 33)[:, None] % [3, 4] == 0)


def test_the_wrappers_world_model_gets_no_step_whose_end_is_not_shown():
    env = VectorIntrinsicReward(SameStep())
    env.reset()
    for _ in range(24):
        env.step(th.ones(2, 1))
    tokens, _, next_tokens, _ = env.reward_core.state_dict()["learner"]["waiting"]
    assert len(tokens) == 48 and (tokens != next_tokens).any(1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_the_automatic_device_is_the_envs(device):
    assert tiny(SameStep(device=device), device="auto").learn(64).device.type == device


@pytest.mark.parametrize("device", DEVICES)
def test_neither_the_steps_nor_the_circuit_wait_for_the_device(device, every_drive, monkeypatch):
    model = tiny(
        with_heat(Undeclared)(final_key="final_obs", device=device),
        **every_drive,
        recurrent=True,
        device=device,
        compile=False,
    ).learn(64)
    monkeypatch.setattr(loop, "_take_steps", without_waiting(loop._take_steps, device))
    monkeypatch.setattr(RewardCircuit, "compute_rewards", without_waiting(RewardCircuit.compute_rewards, device))
    model.learn(64, CheckpointCallback(10**9, "."), reset_num_timesteps=False)
    assert model.diagnostics()["life_steps"] == 128 and len(model.ep_info_buffer) == 64 // 3 + 64 // 4
    with pytest.raises((AssertionError, RuntimeError)):
        without_waiting(float, device)(th.ones((), device=device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("space", "value"), [(OPEN, th.nan), (spaces.MultiDiscrete([9]), 99)])
def test_a_bad_value_is_named_by_its_env_and_step_and_nothing_is_learned(space, value, device):
    model = tiny(faulty(space, value)(device=device), device=device)
    with pytest.raises(ValueError, match=r"Env copy 1 gave observation.* at step 10\b"):
        model.learn(64)
    assert model.diagnostics()["life_steps"] == 0
    assert is_finite(go_on(model, 64))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", ["final_obs", None])
def test_a_wrapper_on_a_device_can_be_frozen_and_saved(key, device):
    def rewards(env, n_steps):
        return th.stack([env.step(th.ones(2, 1, device=device))[1] for _ in range(n_steps)])

    first, second = (VectorIntrinsicReward(SameStep(2, key, device), homeostasis=NEEDS, seed=0) for _ in "ab")
    for env, n_steps in ((first, 72), (second, 12)):
        env.reset()
        rewards(env, n_steps)
    first.freeze()
    assert rewards(first, 12).device.type == device
    first.freeze(False)
    second.load_state_bytes(first.state_bytes())
    assert th.equal(rewards(first, 40), rewards(second, 40))
    assert th.equal(rewards(pickle.loads(pickle.dumps(first)), 5), rewards(first, 5))


@pytest.mark.gpu
def test_a_wrapper_pays_the_same_once_it_uses_cuda_graphs(monkeypatch):
    def run(setting):
        env = VectorIntrinsicReward(SameStep(512, "final_obs", "cuda"), compile=setting, seed=0)
        env.reset()
        rewards = th.stack([env.step(th.ones(512, 1, device="cuda"))[4]["reward_surprise"] for _ in range(12)])
        return rewards, env.reward_core.learner.accelerator.levels()

    monkeypatch.setattr("sb3_kindle.wrappers.core.CAPTURE_CALLS", 4)
    (expected, _), (found, levels) = run(False), run("auto")
    assert levels == {Level.CUDA_GRAPH}
    th.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_bad_value_at_the_step_where_a_callback_stops_is_refused_later():
    class Faulty(SameStep):
        def observe(self, counts):
            return counts * (th.nan if len(self.received) == 1 else 1)

    model = tiny(Faulty()).learn(64, Watch(stop_at=1))
    with pytest.raises(ValueError, match="Env copy 0 gave"):
        go_on(model, 64)
    assert is_finite(go_on(model, 64))


def test_an_env_can_be_evaluated_in_inference_mode_and_then_learned_in():
    model = tiny(SameStep())
    with th.inference_mode():
        assert evaluate_policy(model, model.env, 2)[0] == 8
    assert is_finite(model.learn(64))


@pytest.mark.parametrize("tensor_key", ["a", "b"])
def test_a_dict_may_mix_tensors_and_numpy(tensor_key):
    class Mixed(SameStep):
        single_observation_space = spaces.Dict({"a": OPEN, "b": OPEN})

        def observe(self, counts):
            return {key: counts if key == tensor_key else counts.numpy() for key in "ab"}

        def step(self, actions):
            return super().step(th.as_tensor(actions))

    assert remembered_transitions(tiny(Mixed(final_key="final_obs")).learn(64)) == TRUE_STEPS


@pytest.mark.parametrize(("divisor", "expected"), [(None, -4), (5, 0)])
def test_a_need_reads_a_batchs_info_or_what_a_wrapper_has_made_of_it(divisor, expected):
    class Dividing(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            result = self.venv.step_wait()
            for info in result[3]:
                info["heat"] /= divisor
            return result

    env = with_heat(SameStep)()
    model = tiny(Dividing(VectorEnvAdapter(env)) if divisor else env, homeostasis=[HEAT]).learn(64)
    assert model.diagnostics()["reward_homeo"] == expected
