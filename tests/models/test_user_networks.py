"""Layers that a user unfreezes, adds, replaces or pretrains."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_kindle import Kindle
from sb3_kindle.policies import KindlePolicy

SETTINGS = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "warmup_steps": 0, "compile": False, "device": "cpu"}
OPTIMIZERS = [{}, {"optimizer_class": th.optim.Adam}]
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (16, 3)).astype(np.float32)


def make_model(policy="MlpPolicy", seed=0, **settings):
    return Kindle(policy, "Pendulum-v1", seed=seed, **(SETTINGS | settings))


def reload_model(model, env="Pendulum-v1"):
    stream = io.BytesIO()
    model.save(stream)
    stream.seek(0)
    return Kindle.load(stream, env, device="cpu")


def measure_change(model, parameter):
    """The largest change of a parameter's values in one rollout."""
    before = parameter.detach().clone()
    model.learn(32, reset_num_timesteps=False)
    return float((parameter.detach() - before).abs().max())


class FrozenExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=8)
        self.layer = nn.Linear(3, 8).requires_grad_(False)

    def forward(self, observations):
        return self.layer(observations)


class ExtendedPolicy(KindlePolicy):
    """Replaces a layer of the encoder, and adds a parameter outside every standard network."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.encoder.output = nn.Linear(self.encoder.output.in_features, self.encoder.output.out_features)
        self.latent_bias = nn.Parameter(th.zeros(self.encoder.latent_dim))
        self.encoder.register_forward_hook(lambda module, inputs, latents: latents + self.latent_bias)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_unfrozen_layer_starts_with_a_step_of_the_learning_rate(optimizer):
    policy_kwargs = optimizer | {"features_extractor_class": FrozenExtractor}
    model = make_model(policy_kwargs=policy_kwargs, learning_rate=1e-3, replay_ratio=0)
    layer = model.policy.features_extractor.layer
    assert [measure_change(model, layer.weight) for _ in range(3)] == [0, 0, 0]
    layer.requires_grad_(True)
    assert measure_change(model, layer.weight) == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_subclass_layers_train_and_their_optimizer_state_is_restored(optimizer):
    model = make_model(ExtendedPolicy, policy_kwargs=optimizer)
    assert measure_change(model, model.policy.encoder.output.weight) > 0
    assert measure_change(model, model.policy.latent_bias) > 0
    model.switch_env("CartPole-v1").learn(32)
    loaded = reload_model(model, "CartPole-v1")
    th.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], model.policy.optimizer.state_dict()["state"])


def test_layer_that_is_replaced_between_runs_trains():
    model = make_model().learn(32)
    encoder = model.policy.encoder
    encoder.output = nn.Linear(encoder.output.in_features, encoder.output.out_features)
    assert measure_change(model, encoder.output.weight) > 0
    optimized = {parameter for group in model.policy.optimizer.param_groups for parameter in group["params"]}
    assert optimized == set(model.policy.parameters()) - set(model.policy.adapter().critic.target.parameters())


def test_optimizer_groups_are_matched_by_name():
    source = make_model().learn(32)
    parameters = source.get_parameters()
    expected = parameters["policy.optimizer"]
    parameters["policy.optimizer"] = {
        "param_groups": expected["param_groups"][::-1],
        "state": dict(enumerate(reversed(expected["state"].values()))),
    }
    model = make_model()
    model.set_parameters(parameters)
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], expected["state"])


def test_assigned_features_extractor_is_refused():
    model = make_model()
    model.policy.features_extractor = nn.Linear(3, 8)
    with pytest.raises(ValueError, match="features_extractor_class"):
        model.learn(32)


def predict_actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


@pytest.mark.parametrize("route", ["direct", "saved", "recurrent", "second env"])
def test_statistics_do_not_change_a_pretrained_policy(route):
    model = make_model(learning_rate=0, recurrent=route == "recurrent")
    if route == "second env":
        model = Kindle("MlpPolicy", "CartPole-v1", learning_rate=0, **SETTINGS).learn(32).switch_env("Pendulum-v1")
    with th.no_grad():
        model.policy.action_net.output.weight.mul_(30)
    expected = predict_actions(model)
    if route == "saved":
        model = reload_model(model)
    model = reload_model(model.learn(32)).learn(32)
    np.testing.assert_allclose(predict_actions(model), expected, atol=1e-6)


def test_warm_up_does_not_change_a_pretrained_policy():
    model = make_model(warmup_steps=64)
    with th.no_grad():
        model.policy.action_net.output.weight.mul_(30)
    expected = predict_actions(model)
    np.testing.assert_allclose(predict_actions(model.learn(64)), expected, atol=1e-6)


@pytest.mark.parametrize("route", ["direct", "saved", "set_parameters"])
def test_untrained_policy_standardises_its_input(route):
    model = make_model(learning_rate=0)
    if route == "saved":
        model = reload_model(model)
    if route == "set_parameters":
        model.set_parameters(make_model(seed=1).get_parameters())
    before = predict_actions(model)
    assert np.abs(predict_actions(model.learn(32)) - before).max() > 1e-4


MEMORY_LIMIT_SCRIPT = """
import resource
import gymnasium as gym
import psutil
from sb3_kindle import IntrinsicRewardWrapper, Kindle

limit = psutil.Process().memory_info().vms + 2**31
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
env = gym.Wrapper(gym.make("FrozenLake-v1"))
env.observation_space = gym.spaces.Discrete(10**9)
for build in (
    lambda: Kindle("MlpPolicy", env, device="cpu"),
    lambda: IntrinsicRewardWrapper(env),
    lambda: Kindle("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [60000] * 2, "ortho_init": False}),
):
    try:
        build()
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS")
def test_networks_beyond_the_memory_limit_are_refused_by_name():
    result = subprocess.run([sys.executable, "-c", MEMORY_LIMIT_SCRIPT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    causes = ["Discrete(1000000000)", "Discrete(1000000000)", "'net_arch': [60000, 60000]"]
    for line, cause in zip(result.stdout.splitlines(), causes, strict=True):
        assert "not enough memory" in line
        assert cause in line
