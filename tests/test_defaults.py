"""The defaults follow from the preset and the sizes alone, and give way to any keyword."""

import numpy as np
import pytest
import torch as th
from agent_tools import go_on, reloaded, weights
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Noise

from sb3_kindle import Kindle
from sb3_kindle.config import CHECKS
from sb3_kindle.defaults import derive_settings

BODY = (spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,)))
GAME = (spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4))


def born(env_spaces=(), **settings):
    return Kindle("MlpPolicy", Noise(*env_spaces), seed=0, device="cpu", compile=False, **settings)


@given(st.integers(1, 30_000), st.integers(1, 16_384), st.sampled_from(["small", "large"]))
def test_the_defaults_are_valid_for_any_spaces(value_count, n_envs, preset):
    derived = derive_settings(spaces.Box(0, 1, (value_count,)), n_envs, preset)
    assert {name: CHECKS[name](name, value) for name, value in derived.items()} == derived
    assert derived["batch_size"] <= derived["n_steps"] * n_envs


@given(st.integers(1, 16_384))
def test_the_updates_of_an_iteration_are_capped_for_any_number_of_envs(n_envs):
    derived = derive_settings(BODY[0], n_envs, "small")
    assert derived["n_steps"] * n_envs / derived["batch_size"] <= 16


@pytest.mark.parametrize("large", [BODY, GAME], ids=["body", "game"])
def test_a_large_observation_gets_wider_layers_and_the_same_objective(large):
    small = born()
    model = born(large)
    assert model.policy.encoder.hidden.out_features > small.policy.encoder.hidden.out_features
    for name in ("gamma", "gae_lambda", "ent_coef", "q_coef"):
        assert getattr(model, name) == getattr(small, name)


def test_the_large_preset_has_wider_layers_and_more_epochs_also_after_loading():
    small = born()
    large = reloaded(born(preset="large"))
    assert large.policy.encoder.latent_dim > small.policy.encoder.latent_dim
    assert large.n_epochs > small.n_epochs


def test_every_keyword_wins_over_its_default_also_after_a_switch_and_loading():
    given = {"learning_rate": 0.01, "n_steps": 8, "batch_size": 4, "n_epochs": 1}
    given |= {"gamma": 0.9, "gae_lambda": 0.5, "replay_ratio": 0.0, "q_coef": 0.0}
    assert given.keys() == derive_settings(BODY[0], 1, "small").keys()
    model = born(BODY, policy_kwargs={"net_arch": [5], "encoder_dim": 7}, **given)
    model = go_on(reloaded(model.switch_env(Noise()), Noise(*BODY)), 8)
    assert {name: getattr(model, name) for name in given} == given
    assert model.policy.net_arch["pi"] == [5] and model.policy.encoder.hidden.out_features == 7


def test_a_switch_derives_the_settings_again_and_keeps_the_core():
    model = born()
    epoch_count = model.n_epochs
    shapes = [parameter.shape for parameter in model.policy.encoder.parameters()]
    model = reloaded(model.switch_env(make_vec_env(lambda: Noise(*GAME), 4)))
    assert model.n_steps == 256 // 4
    assert model.n_epochs == born(GAME).n_epochs != epoch_count
    assert [parameter.shape for parameter in model.policy.encoder.parameters()] == shapes


def test_the_circuit_follows_the_discount_across_a_switch():
    model = born(gamma=0.9).switch_env(Noise(*BODY))
    assert model.tasks.current.circuit.config.gamma == model.rollout_buffer.gamma == 0.9
    model.gamma = None
    assert model.switch_env(Noise()).tasks.current.circuit.config.gamma == model.rollout_buffer.gamma == 0.99


def test_nothing_depends_on_how_long_the_life_is_to_be():
    whole, in_parts = (born(BODY, n_steps=64, n_epochs=2) for _ in range(2))
    for _ in range(3):
        go_on(in_parts, 64)
    assert th.equal(weights(whole.learn(192)), weights(in_parts))
