import inspect

import numpy as np
import pytest
import torch as th
from agent_tools import Watch, core_weights, go_on, is_finite, reloaded, tiny, weights
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from toy_envs import Noise

from sb3_kindle import Kindle

CONSTANT = spaces.Box(1, 1, (3,))
TORQUE = spaces.Box(-2, 2, (2,))


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, width):
        super().__init__(observation_space, width)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], width), nn.BatchNorm1d(width))

    def forward(self, observations):
        return self.layers(observations)


def logged(model, key, steps=64):
    return model.learn(steps, log_interval=None).logger.name_to_value[f"train/{key}"]


@pytest.fixture(scope="module")
def usual_weights():
    return weights(tiny(n_epochs=4).learn(64))


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_every_keyword_of_ppo_and_a2c_is_taken_with_their_defaults(algorithm):
    defaults = {name: p.default for name, p in inspect.signature(algorithm).parameters.items() if p.default != p.empty}
    model = Kindle("MlpPolicy", "CartPole-v1", **defaults | {"n_steps": 8})
    assert isinstance(model, OnPolicyAlgorithm)
    assert is_finite(model.learn(16))


def test_positional_arguments_mean_what_they_do_in_ppo():
    names = list(inspect.signature(PPO).parameters)
    assert list(inspect.signature(Kindle).parameters)[: len(names)] == names


@pytest.mark.parametrize(
    "setting",
    [
        {"learning_rate": 1e-4},
        {"batch_size": 8},
        {"n_epochs": 1},
        {"gamma": 0.5},
        {"gae_lambda": 0.1},
        {"clip_range": 1e-4},
        {"clip_range_vf": 1e-6},
        {"normalize_advantage": False},
        {"ent_coef": 0.5},
        {"vf_coef": 0.01},
        {"max_grad_norm": 1e-3},
        {"target_kl": 1e-9},
        {"use_rms_prop": True},
        {"credit_horizon": 2},
        {"surprise_weight": 1.0},
        {"novelty_weight": 1.0},
        {"homeostatic_weight": 1.0},
        {"policy_kwargs": {"activation_fn": nn.ELU}},
        {"policy_kwargs": {"ortho_init": False}},
        {"policy_kwargs": {"noise_hold": 8}},
        {"policy_kwargs": {"optimizer_kwargs": {"eps": 0.1}}},
        {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1}}},
        {"circuit_kwargs": {"novelty_cells": "latent"}},
    ],
    ids=str,
)
def test_a_keyword_changes_what_is_learned(setting, usual_weights):
    changed = weights(tiny(**{"n_epochs": 4} | setting).learn(64))
    assert changed.isfinite().all()
    assert not th.equal(changed, usual_weights)


def test_learning_rounds_up_to_whole_rollouts_of_n_steps():
    watch = Watch(rollout=lambda callback: callback.model.num_timesteps)
    tiny(make_vec_env("CartPole-v1", 3), n_steps=5).learn(31, watch)
    assert watch.rollouts == [15, 30, 45]


@pytest.mark.parametrize("name", ["learning_rate", "clip_range", "clip_range_vf"])
def test_a_schedule_gets_the_progress_that_remains_and_never_a_negative_one(name):
    model = tiny(**{name: lambda remaining: 0.01 * remaining})
    watch = Watch(rollout=lambda callback: callback.logger.name_to_value.get(f"train/{name}"))
    model.learn(80, watch, log_interval=None)
    assert [*watch.rollouts[1:], model.logger.name_to_value[f"train/{name}"]] == pytest.approx([0.006, 0.002, 0])


def test_a_learning_rate_of_zero_leaves_the_core_as_it_was():
    assert th.equal(core_weights(tiny(learning_rate=0.0).learn(64)), core_weights(tiny()))


@pytest.mark.parametrize("name", ["encoder", "action_net", "world_model", "credit_assigner"])
def test_a_module_that_a_user_freezes_stays_as_it_is(name):
    model = tiny().learn(32)
    module = getattr(model.policy, name).requires_grad_(False)
    before = weights(module)
    go_on(model, 32)
    assert th.equal(weights(module), before)


def test_vf_coef_zero_leaves_the_value_untrained():
    assert th.equal(*(weights(model.policy.value_net) for model in (tiny(), tiny(vf_coef=0.0).learn(64))))


def test_a_large_ent_coef_keeps_the_entropy_higher():
    low, high = (-logged(tiny(ent_coef=value, n_epochs=8), "entropy_loss", 128) for value in (0.0, 5.0))
    assert low < high


@pytest.mark.parametrize(
    ("setting", "q_coef"), [({"target_kl": 1e-4}, 0), ({"target_kl": 1e-4}, 2), ({"clip_range": 1e-3}, 0)], ids=str
)
def test_target_kl_limits_how_far_the_policy_moves_and_so_does_clip_range_without_a_critic(setting, q_coef):
    models = (tiny(n_epochs=30, q_coef=q_coef, **given) for given in ({"clip_range": 10.0}, setting))
    free, held = (logged(model, "approx_kl", 32) for model in models)
    assert held < free / 5


def test_n_updates_counts_the_epochs_that_were_begun():
    free, stopped = (logged(tiny(n_epochs=30, target_kl=limit), "n_updates", 32) for limit in (None, 1e-12))
    assert free == 30 and 1 <= stopped <= 2


def test_max_grad_norm_bounds_each_step_of_a_custom_optimiser():
    model = tiny(learning_rate=1.0, max_grad_norm=1e-3, n_epochs=1, policy_kwargs={"optimizer_class": th.optim.SGD})
    before = weights(model.policy.action_net)
    assert 0 < (weights(model.learn(32).policy.action_net) - before).norm() <= 0.5e-3


def test_use_rms_prop_gives_a2cs_optimiser():
    optimizer = tiny(use_rms_prop=True, rms_prop_eps=0.125).policy.optimizer
    assert (type(optimizer), optimizer.defaults["eps"], optimizer.defaults["alpha"]) == (th.optim.RMSprop, 0.125, 0.99)


def test_stats_window_size_limits_the_episodes_that_are_averaged():
    model = tiny(Noise(lengths=(1, 2, 3, 4, 22)), stats_window_size=2).learn(32)
    assert [episode["l"] for episode in model.ep_info_buffer] == [4, 22]


@pytest.mark.parametrize(("frequency", "n_draws"), [(-1, 1), (4, 8), (1, 32)])
def test_gsde_keeps_its_noise_for_sde_sample_freq_steps(frequency, n_draws):
    model = tiny(Noise(CONSTANT, TORQUE), use_sde=True, sde_sample_freq=frequency).learn(32)
    assert len(np.unique(model.rollout_buffer.actions, axis=0)) == n_draws
    assert is_finite(model)


@pytest.mark.parametrize("options", [{"full_std": False}, {"use_expln": True}, {"squash_output": True}], ids=str)
def test_gsdes_options_change_the_actions(options):
    def actions(given):
        env = Noise(action_space=spaces.Box(-1, 1, (2,)))
        model = tiny(env, use_sde=True, sde_sample_freq=4, policy_kwargs={"log_std_init": 0.1} | given).learn(128)
        assert is_finite(model)
        return np.r_[model.rollout_buffer.actions[:, 0], env.taken]

    assert not np.array_equal(actions({}), actions(options))


def test_log_std_init_is_in_the_envs_units():
    model = tiny(Noise(action_space=TORQUE), policy_kwargs={"log_std_init": np.log(0.3)})
    assert model.predict(np.zeros((4000, 3)))[0].std(0) == pytest.approx(0.3, rel=0.1)


@pytest.mark.parametrize(
    ("net_arch", "pi", "vf"), [([], [], []), ([9, 5], [9, 5], [9, 5]), ({"pi": [7], "vf": [3, 4]}, [7], [3, 4])]
)
def test_net_arch_and_activation_fn_shape_policy_and_value(net_arch, pi, vf):
    policy = tiny(policy_kwargs={"net_arch": net_arch, "activation_fn": nn.ELU}).learn(32).policy
    for head, widths in ((policy.action_net.trunk, pi), (policy.value_net, vf)):
        assert [layer.out_features for layer in head.modules() if isinstance(layer, nn.Linear)] == widths
        assert sum(isinstance(layer, nn.ELU) for layer in head.modules()) == len(widths)


def test_a_custom_features_extractor_is_trained_and_saved():
    model = tiny(policy_kwargs={"features_extractor_class": Extractor, "features_extractor_kwargs": {"width": 5}})
    (extractor,) = [module for module in model.policy.modules() if isinstance(module, Extractor)]
    before, observations = weights(extractor), th.randn(6, 4)
    model.learn(64)
    assert extractor.features_dim == 5
    assert not th.equal(before, weights(extractor))
    assert th.equal(reloaded(model).policy.eval().encode(observations), model.policy.encode(observations))


@pytest.mark.parametrize("normalize", [True, False])
def test_normalize_images_centres_and_scales_the_bytes_that_the_convolutions_get(normalize):
    env, seen = Noise(spaces.Box(0, 255, (1, 36, 36), np.uint8)), []
    policy = tiny(env, "CnnPolicy", n_epochs=1, policy_kwargs={"normalize_images": normalize}).learn(32).policy
    policy.features_extractor.network.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    policy.encode(picture := policy.obs_to_tensor(env.reset()[0])[0])
    assert th.equal(seen[0], picture.float()) != normalize
    assert (abs(seen[0].mean()) < 0.2 and 0.8 < seen[0].std() < 1.2) == normalize


def test_a_custom_rollout_buffer_decides_the_advantages():
    class Scaled(RolloutBuffer):
        def __init__(self, *arguments, factor, **keywords):
            super().__init__(*arguments, **keywords)
            self.factor = factor

        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values, dones)
            self.advantages *= self.factor

    for factor in (0.0, 1.0):
        model = tiny(rollout_buffer_class=Scaled, rollout_buffer_kwargs={"factor": factor}, ent_coef=0.0)
        assert (model.learn(32).diagnostics()["loss_policy"] == 0) == (factor == 0)


def test_without_credit_the_advantages_are_those_of_sb3s_buffer():
    def advantages(**settings):
        env = make_vec_env(lambda: Noise(truncates=True), 2)
        return go_on(tiny(env, use_credit=False, learning_rate=0.0, **settings), 128).rollout_buffer.advantages

    assert advantages() == pytest.approx(advantages(rollout_buffer_class=RolloutBuffer), abs=1e-5)


def test_a_short_run_under_auto_learns_exactly_what_an_eager_one_does(usual_weights):
    assert th.equal(weights(tiny(n_epochs=4, compile="auto").learn(64)), usual_weights)
