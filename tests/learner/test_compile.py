"""One definition of the update gives the same result eagerly, compiled and as a CUDA graph."""

from copy import deepcopy
from functools import partial
from importlib import import_module

import gymnasium as gym
import numba
import numpy as np
import pytest
import torch as th
from agent_tools import go_on, reloaded, tiny
from gymnasium import spaces
from numba.core.caching import FunctionCache
from stable_baselines3.common.callbacks import BaseCallback
from toy_envs import Noise

from sb3_kindle import IntrinsicRewardWrapper, Kindle
from sb3_kindle.accelerate import HOOK_TABLES, Accelerator, Level, Watch, accelerate, restored

# Of one update. The forms differ only in the order of float32 sums.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-6}
# Adam divides by the gradient's size, which magnifies rounding where that is near zero: a thousandth of one step.
WEIGHT_TOLERANCE = {"rtol": 0, "atol": 2e-6}
# Of the weights after a short life, over which rounding adds up.
LIFE_TOLERANCE = {"rtol": 0, "atol": 1e-3}


def recorded_calls(model, monkeypatch):
    """The function, example inputs and changed tensors that the model offers in one more rollout, by name."""
    offered, pick = {}, Accelerator.pick

    def spy(self, name, function, inputs, modules, calls, changed=()):
        offered[name] = (function, [tensor.clone(memory_format=th.contiguous_format) for tensor in inputs], changed)
        return pick(self, name, function, inputs, modules, calls, changed)

    monkeypatch.setattr(Accelerator, "pick", spy)
    go_on(model, model.n_steps)
    names = {step: key[0] for key, step in model.learner.updates._steps.items()}
    return {names.get(name, "acting"): call for name, call in offered.items()}


def short_life(device, compile_setting):
    """Schedules, a switch, a return and a load, each of which changes something that a graph reads."""
    schedules = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.1 + 0.1 * left}
    drift = {"drift_threshold": 1e-9, "drift_interval": 32}
    model = tiny(device=device, compile=compile_setting, replay_ratio=1, policy_kwargs=drift, **schedules).learn(128)
    assert model.learner.state.drift.encoder_rate < 1
    go_on(model.switch_env("MountainCar-v0"), 64)
    go_on(model.switch_env("CartPole-v1"), 64)
    return go_on(reloaded(model, "CartPole-v1", device=device), 64)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, needs_compiler):
    return request.param


@pytest.mark.parametrize("use_compiler", [False, True], ids=["traced", "compiled"])
def test_each_module_has_the_same_outputs_gradients_and_new_weights_in_every_form(device, use_compiler, monkeypatch):
    model = tiny(device=device, compile=False, extrinsic_weight=1, learning_rate=2e-3).learn(128)
    calls = recorded_calls(model, monkeypatch)
    calls["distillation"] = recorded_calls(model.switch_env("MountainCar-v0"), monkeypatch)["distillation"]
    model.switch_env("CartPole-v1").replay_ratio = 0
    calls["ppo"] = recorded_calls(model, monkeypatch)["ppo"]
    assert set(calls) == {"acting", "ppo", "joint", "world_model", "distillation", "credit"}
    blocks = model.policy.optimizer.blocks

    def after_one_call(form, inputs, changed):
        with th.no_grad(), restored(changed):
            for block in blocks:
                block.mean.zero_()  # so that afterwards it is a tenth of the gradient
            outputs = [output.clone() for output in form(*inputs)] or [changed[-1].clone()]  # or the statistics
            return outputs, [10 * block.mean for block in blocks], [block.weights.clone() for block in blocks]

    for name, (function, inputs, changed) in calls.items():
        changed = [
            *model.learner.updates.get_learned_tensors(),
            *model.policy.adapter().critic.buffers(),
            *changed[-1:],
        ]
        eager = after_one_call(function, inputs, changed)
        # Built on other values, so that nothing of the first run can pass for a result.
        form = accelerate(function, [tensor.roll(1, 0) // 2 for tensor in inputs], changed, use_compiler)
        fast = after_one_call(form, inputs, changed)
        assert any(gradient.any() for gradient in eager[1]) == (name != "acting")
        for expected, found, tolerance in zip(eager, fast, (TOLERANCE, TOLERANCE, WEIGHT_TOLERANCE), strict=True):
            th.testing.assert_close(found, expected, **tolerance, msg=lambda text, name=name: f"{name}: {text}")


def test_a_fast_life_follows_schedules_drift_switches_and_loading(device):
    fast = short_life(device, True)
    assert fast.learner.updates.accelerator.levels() == {Level.COMPILED}
    th.testing.assert_close(fast.policy.state_dict(), short_life(device, False).policy.state_dict(), **LIFE_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Kindle cannot compile")
def test_frames_in_bfloat16_can_be_compiled():
    model = tiny(Noise(spaces.Box(0, 255, (4, 36, 36), np.uint8)), device="cuda", compile=True, replay_ratio=8).learn(
        64
    )
    assert model.learner.updates.accelerator.levels() == {Level.COMPILED}


@pytest.fixture
def traced(monkeypatch):
    """``compile=True`` runs the traced graphs as they are. They freeze all that compiled ones do, and cost no time."""
    monkeypatch.setattr("sb3_kindle.accelerate._compile", lambda module, _: module)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Taxi-v4", {}),
        ("Taxi-v4", {"recurrent": True, "q_coef": 0, "replay_ratio": 0}),
        ("Taxi-v4", {"recurrent": True, "extrinsic_weight": 1}),
        ("Pendulum-v1", {"extrinsic_weight": 1}),
        ("Pendulum-v1", {"clip_range_vf": 0.1, "policy_kwargs": {"activation_fn": th.nn.Tanh, "net_arch": []}}),
        ("Pendulum-v1", {"use_sde": True, "policy_kwargs": {"use_expln": True, "squash_output": True}}),
        ("Blackjack-v1", {"policy_kwargs": {"activation_fn": partial(th.nn.ELU, inplace=True)}}),
    ],
)
def test_graphs_learn_what_eager_mode_does_with_other_spaces_and_layers(env, settings, traced):
    fast, eager = (tiny(env, compile=setting, **settings).learn(128) for setting in (True, False))
    assert fast.learner.updates.accelerator.levels() == {Level.COMPILED}
    th.testing.assert_close(fast.policy.state_dict(), eager.policy.state_dict(), **LIFE_TOLERANCE)


def test_the_private_names_of_torch_and_numba_that_kindle_uses_still_exist():
    layer, parameter = th.nn.Linear(1, 1), th.nn.Parameter(th.zeros(1))
    owners = {
        import_module("torch._inductor"): ["compile"],
        import_module("torch.fx.experimental.proxy_tensor"): ["make_fx"],
        th.nn.modules.module: [f"_global{table}" for table in HOOK_TABLES],
        layer: [*HOOK_TABLES, "_modules", "_parameters", "_buffers"],
        parameter: ["_backward_hooks"],
        numba.njit(lambda: None): ["_cache"],
        FunctionCache: ["_index_key", "load_overload", "save_overload", "flush"],
    }
    gone = [name for owner, names in owners.items() for name in names if not hasattr(owner, name)]
    assert not gone, f"accelerate.py or jit.py uses {gone}, which this release no longer has"


def test_no_network_that_kindle_builds_counts_as_a_layer_of_ones_own():
    frames, buttons = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(3)
    assert not Watch([Kindle.policy_aliases["CnnPolicy"](frames, buttons, lambda _: 0.0)]).foreign


def test_a_layer_of_ones_own_is_called_at_every_step():
    calls = []

    class Counted(th.nn.ReLU):
        def forward(self, values):
            calls.append(len(values))
            return super().forward(values)

    model = tiny(compile="auto", policy_kwargs={"activation_fn": Counted})
    model.learn(10**8, lambda *_: model.num_timesteps <= 64)
    assert calls.count(1) >= 2 * 64


def steepen(policy):
    for layer in policy.modules():
        if isinstance(layer, th.nn.LeakyReLU):
            layer.negative_slope = 0.5


def shift_weights(policy):
    vector = th.nn.utils.parameters_to_vector(policy.action_net.parameters())
    th.nn.utils.vector_to_parameters(vector.detach() + 0.1, policy.action_net.parameters())


def share_moments(policy):
    for moments in policy.optimizer.state_dict()["state"].values():
        moments["mean"].share_memory_()


class Branching(th.nn.Module):
    def forward(self, values):
        return values.tanh() if values.abs().max() < 100 else values


@pytest.mark.parametrize(
    "change",
    [
        steepen,
        shift_weights,
        share_moments,
        lambda policy: policy.share_memory(),
        lambda policy: policy.encoder.requires_grad_(False),
        lambda policy: setattr(policy.encoder, "activation", th.nn.Tanh()),
        lambda policy: setattr(policy.encoder, "activation", Branching()),
        lambda policy: policy.action_net.trunk.append(th.nn.Tanh()),
        lambda policy: policy.value_net.register_full_backward_pre_hook(lambda _, grads: (0 * grads[0],)),
    ],
)
def test_what_a_callback_does_to_the_policy_counts_at_once_as_in_eager_mode(change, traced):
    class Meddler(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 40:
                self.model.predict(np.ones(3, np.float32))
                change(self.model.policy)
            return True

    def life(setting):
        model = tiny("Pendulum-v1", compile=setting, policy_kwargs={"activation_fn": th.nn.LeakyReLU}).learn(
            96, Meddler()
        )
        action, _ = model.predict(np.ones(3, np.float32), deterministic=True)
        assert action == pytest.approx(model.policy.actor()(th.ones(1, 3))[0].detach().numpy(), abs=1e-5)
        return model.policy.state_dict()

    th.testing.assert_close(life(True), life(False), rtol=0, atol=1e-4)


def test_a_change_of_adams_settings_reaches_the_next_update(traced):
    model = tiny(compile=True).learn(64)
    for group in model.policy.optimizer.param_groups:
        group["eps"] = float("inf")
    before = model.policy.encoder.hidden.weight.clone()
    assert th.equal(go_on(model, 32).policy.encoder.hidden.weight, before)


def test_a_switch_compiles_no_new_graph_for_the_core(traced):
    model = tiny(compile=True, replay_ratio=1).learn(64)
    forms = dict(model.learner.updates.accelerator._graphs)
    go_on(go_on(model.switch_env("MountainCar-v0"), 32).switch_env("CartPole-v1"), 32)
    assert all(model.learner.updates.accelerator._graphs[name] is form for name, form in forms.items())


def test_auto_compiles_nothing_in_a_short_run():
    assert Kindle("MlpPolicy", "CartPole-v1", device="cpu").learn(1000).learner.updates.accelerator.levels() == set()


def wrapped_rewards(env_id, n_steps, copied_at=None, **settings):
    env = IntrinsicRewardWrapper(gym.make(env_id), seed=0, novelty_weight=0, homeostasis=[], **settings)
    env.reset(seed=0)
    env.action_space.seed(0)
    surprises, levels = [], []
    for step in range(n_steps):
        env = deepcopy(env) if step == copied_at else env
        *_, terminated, truncated, info = env.step(env.action_space.sample())
        surprises.append(info["reward_surprise"])
        levels.append(max(env.reward_core.learner.accelerator.levels(), default=Level.EAGER))
        if terminated or truncated:
            env.reset()
    return surprises, levels


def test_a_compiled_wrapper_follows_its_world_models_updates(needs_compiler):
    surprises, levels = wrapped_rewards("CartPole-v1", 150, compile=True)
    assert set(levels) == {Level.COMPILED}
    assert surprises == pytest.approx(wrapped_rewards("CartPole-v1", 150, compile=False)[0], abs=1e-3)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Blackjack-v1"])
def test_a_wrapper_compiles_once_it_has_lasted_and_its_copy_uses_its_own_weights(env_id, traced, monkeypatch):
    monkeypatch.setattr("sb3_kindle.wrappers.core.WRAPPER_COMPILE_CALLS", 20)
    surprises, levels = wrapped_rewards(env_id, 150, copied_at=40)
    assert levels == [Level.EAGER] * 20 + [Level.COMPILED] * 130
    eager, levels = wrapped_rewards(env_id, 150, compile=False)
    assert set(levels) == {Level.EAGER}
    assert surprises == pytest.approx(eager, abs=1e-5)


def test_without_a_compiler_it_warns_and_learns_the_same(monkeypatch):
    monkeypatch.setattr("sb3_kindle.accelerate._COMPILED", {})
    with th._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        with pytest.warns(UserWarning, match="cannot compile here"):
            fallen_back = tiny(compile=True, policy_kwargs={"latent_dim": 5}).learn(64)
        eager = tiny(compile=False, policy_kwargs={"latent_dim": 5}).learn(64)
    th.testing.assert_close(fallen_back.policy.state_dict(), eager.policy.state_dict(), rtol=0, atol=0)


def test_gradient_hooks_are_called_although_compiling_was_asked_for():
    model, seen = tiny(compile=True), []
    model.policy.encoder.hidden.weight.register_hook(seen.append)
    model.learn(64)
    assert len(seen) > 2 * model.n_epochs


def test_a_custom_optimiser_takes_every_step_although_compiling_was_asked_for():
    options = {"policy_kwargs": {"optimizer_class": th.optim.SGD}}
    asked, eager = (tiny(compile=setting, **options).learn(64) for setting in (True, False))
    th.testing.assert_close(asked.policy.state_dict(), eager.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_a_model_trained_on_the_gpu_keeps_its_buffers_there_and_goes_on_on_the_cpu(env):
    model = Kindle("MlpPolicy", env, device="cuda", seed=0).learn(8000)
    assert Level.CUDA_GRAPH in model.learner.updates.accelerator.levels()
    assert all(ring.rows.is_cuda for ring in model.tasks.current.buffer.columns.values())
    on_cpu, observations = reloaded(model, env, device="cpu"), np.array([model.observation_space.sample()] * 4)
    masks = np.ones((4, 6), bool) if env == "Taxi-v4" else None
    expected, found = (
        agent.predict(observations, deterministic=True, action_masks=masks)[0] for agent in (model, on_cpu)
    )
    assert found == pytest.approx(expected, abs=1e-4)
    assert go_on(on_cpu, 256).tasks.steps > model.tasks.steps


@pytest.mark.gpu
@pytest.mark.parametrize("use_rms_prop", [False, True])
def test_a_gpu_or_the_cpu_is_chosen_again_for_each_env(use_rms_prop):
    model = tiny(device="auto", use_rms_prop=use_rms_prop).learn(96)
    observations = np.random.default_rng(0).normal(size=(20, 4))
    before = model.predict(observations, deterministic=True)[0]
    model.switch_env(Noise(spaces.Box(0, 255, (3, 64, 64), np.uint8)))
    assert (model.device.type, model.policy.device.type) == ("cuda", "cuda")
    assert np.array_equal(model.predict(observations, deterministic=True, env=0)[0], before)
    assert go_on(go_on(model, 64).switch_env("CartPole-v1"), 64).device.type == "cpu"
    assert model.diagnostics()["buffer_len"] == 224


@pytest.mark.gpu
@pytest.mark.parametrize("env", ["Taxi-v4", "Pendulum-v1"])
def test_a_policy_with_memory_learns_the_same_in_cuda_graphs(env, traced):
    fast, eager = (tiny(env, device="cuda", recurrent=True, compile=setting).learn(128) for setting in (True, False))
    assert fast.learner.updates.accelerator.levels() == {Level.COMPILED}
    th.testing.assert_close(fast.policy.state_dict(), eager.policy.state_dict(), **LIFE_TOLERANCE)
