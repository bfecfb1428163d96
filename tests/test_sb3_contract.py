"""Code that was written for SB3's PPO works on Kindle."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from agent_tools import Watch, differences, go_on, tiny, whole_state
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Noise

ACTION_SPACES = [
    spaces.Discrete(3),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Box(-2, 6, (2,)),
]
OBSERVATIONS = th.linspace(-1, 1, 12).view(4, 3)


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_the_distribution_is_of_ppos_class_and_agrees_with_the_policy(space):
    policy, theirs = (
        tiny(Noise(action_space=space)).learn(32).policy,
        PPO("MlpPolicy", Noise(action_space=space)).policy,
    )
    distribution = policy.get_distribution(OBSERVATIONS)
    actions = distribution.sample()
    _, log_probs, entropy = policy.evaluate_actions(OBSERVATIONS, actions)
    assert type(distribution) is type(theirs.action_dist)
    assert th.allclose(distribution.log_prob(actions), log_probs, atol=1e-5)
    assert th.allclose(distribution.entropy(), entropy, atol=1e-5)
    assert th.equal(distribution.mode().float(), policy(OBSERVATIONS, deterministic=True)[0].float())


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_the_buffer_holds_ppos_shapes_and_the_policys_own_values(space):
    def read(callback):
        (batch,) = callback.model.rollout_buffer.get()
        actions = batch.actions.flatten() if isinstance(space, spaces.Discrete) else batch.actions
        values, log_probs, _ = callback.model.policy.evaluate_actions(batch.observations, actions)
        assert th.allclose(values.flatten(), batch.old_values, atol=1e-5)
        assert th.allclose(log_probs, batch.old_log_prob, atol=1e-5)
        assert th.allclose(batch.returns, batch.advantages + batch.old_values, atol=1e-5)
        return [column.shape for column in batch]

    ours, theirs = Watch(rollout=read), Watch(rollout=read)
    env = make_vec_env(lambda: Noise(action_space=space), 2)
    tiny(env, n_steps=8).learn(32, ours)
    PPO("MlpPolicy", env, n_steps=8, batch_size=16, n_epochs=1, device="cpu").learn(32, theirs)
    assert ours.rollouts == theirs.rollouts


def train_with_preferred_action(action, **settings):
    def write_advantages(callback):
        buffer = callback.model.rollout_buffer
        buffer.advantages[:] = buffer.actions[..., 0] == action

    return tiny(Noise(), n_epochs=8, **settings).learn(128, Watch(rollout=write_advantages))


def test_without_a_critic_advantages_that_a_callback_writes_decide_the_policy():
    model = train_with_preferred_action(2, q_coef=0)
    assert model.predict(OBSERVATIONS.numpy(), deterministic=True)[0].tolist() == [2] * 4


def test_with_a_critic_advantages_that_a_callback_writes_shift_the_policy():
    policies = [train_with_preferred_action(action).policy for action in (0, 2)]
    first, last = (policy.get_distribution(OBSERVATIONS).distribution.probs.mean(0) for policy in policies)
    assert first[0] > last[0]
    assert last[2] > first[2]


def test_a_deep_copy_goes_on_as_the_original_and_apart_from_it():
    model = tiny().learn(32)
    twin = deepcopy(model)
    assert differences(whole_state(go_on(model, 32)), whole_state(twin))
    assert not differences(whole_state(model), whole_state(go_on(twin, 32)))


def test_the_features_extractor_of_pixels_has_the_width_that_was_asked_for():
    env = Noise(spaces.Box(0, 255, (36, 36, 3), np.uint8))
    policy = tiny(env, "CnnPolicy", policy_kwargs={"features_extractor_kwargs": {"features_dim": 24}}).policy
    assert policy.extract_features(policy.obs_to_tensor(env.reset()[0])[0]).shape == (1, 24)


def test_a_net_arch_in_sb3s_old_form_is_taken_with_sb3s_warning():
    with pytest.warns(UserWarning, match="net_arch"):
        model = tiny(device="auto", policy_kwargs={"net_arch": [{"pi": [8], "vf": [4]}]})
    assert model.policy.net_arch == {"pi": [8], "vf": [4]}


def test_an_optimiser_that_is_assigned_is_refused_with_the_way_to_choose_one():
    model = tiny()
    model.policy.optimizer = th.optim.SGD(model.policy.parameters())
    with pytest.raises(ValueError, match="optimizer_class"):
        model.learn(32)


def test_sigma_can_be_set_in_place_for_actions_between_minus_one_and_one():
    policy = tiny(Noise(action_space=spaces.Box(-1, 1, (2,)))).policy
    policy.log_std.data.fill_(np.log(0.25))
    assert th.allclose(policy.get_distribution(OBSERVATIONS).distribution.stddev, th.tensor(0.25))
