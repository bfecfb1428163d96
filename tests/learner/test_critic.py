"""What replayed sequences teach: the world model, the whole encoder, the critic and the policy."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, differences, go_on, is_finite, reloaded, tiny, weights, whole_state
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Counter, Masked, Noise, Parity

from sb3_kindle.config import TASK
from sb3_kindle.data.sequences import read_sequences
from sb3_kindle.learner.critic_loss import compute_lambda_returns, improve_continuous
from sb3_kindle.models.actions import ActionOptions, make_action_adapter
from sb3_kindle.models.critic import Critic, QNetworks
from sb3_kindle.models.heads import PolicyOutput, encode_heads

CRITIC = {"q_coef": 2.0, "replay_ratio": 3.0}
PICTURES = spaces.Box(0, 255, (1, 36, 36), np.uint8)


def drawn(model, length=16):
    task = model.tasks.current
    return read_sequences(task.buffer, task.buffer.all_rows(), length, task.adapter.masked)[0]


@given(st.integers(1, 20), st.integers(0, 99))
def test_lambda_returns_follow_their_recurrence(length, seed):
    generator = th.Generator().manual_seed(seed)
    rewards, values, baselines, discounts, traces = th.rand(5, 3, length, generator=generator).double()
    traces[:, -1], later = 0.0, 0.0
    returns = compute_lambda_returns(rewards, values, baselines, discounts, traces)
    for t in reversed(range(length)):
        later = rewards[:, t] + discounts[:, t] * (values[:, t] + traces[:, t] * (later - baselines[:, t]))
        th.testing.assert_close(returns[:, t], later)


def randomize_weights(module):
    th.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    return module


def run_policy_step(critic, actions, means, latents, stored_actions):
    """The task head's step with no action noise, a Q gain of 1 and a temperature of 0."""
    output = PolicyOutput(means, means, th.full((len(means),), TASK))
    noise = th.zeros(len(means), actions.width)
    return improve_continuous(critic, actions, output, latents, stored_actions, noise, th.ones(1), th.zeros(1))


def test_a_return_is_followed_through_the_policys_own_actions_and_cut_at_unlikely_ones():
    actions = make_action_adapter(spaces.Box(-50, 50, (6,)), ActionOptions(8, 1))
    critic = randomize_weights(QNetworks(4, 6, True, 8, th.nn.ReLU))
    means = 5 * th.randn(500, 8)

    def compute_mean_trace(acting_means):
        samples = actions.choose(PolicyOutput(acting_means, acting_means, TASK), actions.draw_noise(500), None)
        return run_policy_step(critic, actions, means, th.zeros(500, 4), actions.encode(samples)).traces.mean()

    assert compute_mean_trace(means) > 0.8
    assert compute_mean_trace(-means) < 0.1


@given(st.integers(1, 3), st.integers(1, 16), st.booleans())
def test_a_sequence_holds_true_steps_and_marks_every_seam(n_envs, length, terminates):
    env = make_vec_env(Counter, n_envs, env_kwargs={"terminates": terminates, "truncates": not terminates})
    buffer = tiny(env, n_steps=8, n_epochs=1, extrinsic_weight=1).learn(16 * n_envs).tasks.current.buffer
    batch, rows = read_sequences(buffer, buffer.all_rows(), length, masked=False)
    shown, valid = batch.observations[0][..., 0], batch.valid.bool()
    before, after = shown[:, :-1][valid], shown[:, 1:][valid]
    assert set(zip(before.tolist(), after.tolist(), strict=True)) <= Counter.TRANSITIONS
    assert th.equal(batch.terminated[valid].bool(), (after == 5) & terminates)
    assert th.equal(buffer.observations(rows[valid])[0][:, 0], before)
    assert (buffer.column("env_reward", rows)[valid] == 1).all()
    assert valid[:, 0].all() and (valid[:, 1:] | valid[:, :-1]).all()


def test_a_replayed_action_was_legal_under_the_mask_beside_it():
    batch = drawn(tiny(Masked()).learn(64))
    valid = batch.valid.bool()
    masks = batch.legal[:, :-1][valid]
    assert masks[batch.actions[valid].bool()].all() and (masks.sum(1) == 2).all()


def test_a_replayed_memory_is_empty_exactly_where_a_run_of_steps_begins():
    batch = drawn(tiny(Counter(), recurrent=True).learn(64))
    empty, shown = (batch.memory == 0).all(-1), batch.observations[0][..., 0]
    assert th.equal(empty[:, 1:], ~batch.valid.bool()) and th.equal(empty[:, 0], shown[:, 0] == 1000)


def test_the_policys_loss_follows_the_lower_twins_slope_and_changes_neither_critic_nor_z():
    actions = make_action_adapter(spaces.Box(-2, 2, (2,)), ActionOptions(8, 1))
    critic = randomize_weights(QNetworks(4, 2, True, 8, th.nn.ReLU))
    latents = th.randn(20, 4, requires_grad=True)
    means = (0.1 * th.randn(20, 8)).requires_grad_()
    run_policy_step(critic, actions, means, latents, th.zeros(20, 8)).losses.sum().backward()
    assert latents.grad is None
    assert all(parameter.grad is None for parameter in critic.parameters())
    (slopes,) = th.autograd.grad(critic(latents, means[:, :2])[..., TASK].amin(0).sum(), means)
    assert slopes.any()
    th.testing.assert_close(means.grad, -slopes)


@pytest.mark.parametrize("continuous", [False, True])
def test_popart_changes_no_q_value_of_either_head_or_network(continuous):
    critic = randomize_weights(Critic(4, 3, continuous, 8, th.nn.ReLU))
    latents = th.randn(6, 4)
    actions = th.randn(6, 3) if continuous else th.eye(3).repeat(2, 1)
    heads = th.arange(100) % 2

    def compute_q_values():
        standardized = th.stack([critic.online(latents, actions), critic.target(latents, actions)])
        return critic.returns.to_returns(standardized, th.arange(2))

    critic.observe(th.randn(100).double(), encode_heads(heads), 5000)
    before = compute_q_values()
    critic.observe((7 + 30 * th.randn(100).double()) * (1 + 4 * heads), encode_heads(heads), 5000)
    assert 10 < critic.returns.std[0] < critic.returns.std[1] / 2
    th.testing.assert_close(compute_q_values(), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("world_model_coef", [0.0, 1.0])
def test_the_world_model_trains_the_convolutions(world_model_coef):
    silent = {"warmup_steps": 10**6, "vf_coef": 0.0, "q_coef": 0.0, "replay_ratio": 8.0, "n_epochs": 1}
    model = tiny(Noise(PICTURES), "CnnPolicy", world_model_coef=world_model_coef, **silent)
    first_layer = model.policy.adapter().observations.readers[0].network[0]
    before = weights(first_layer)
    assert th.equal(weights(model.learn(32) and first_layer), before) == (world_model_coef == 0)


def test_the_world_model_learns_where_an_episode_ends():
    env = gym.wrappers.TransformObservation(Counter(), lambda count: (count + 1) % 1001, None)  # 0 to 6
    policy = tiny(env, replay_ratio=8.0, n_epochs=8).learn(640).policy
    adapter, actions = policy.adapter(), th.eye(32)[[0] * 5]
    with th.no_grad():
        latents = policy.encode(th.tensor([[0.0], [1.0], [2.0], [3.0], [5.0]]))
        hidden = policy.world_model.step(latents, actions, adapter.observations.latent_step_rms)[1]
        chances = adapter.outcomes(hidden)[:, 1].sigmoid()
    assert chances[:-1].max() < 0.2 and chances[-1] > 0.8


class Aim(Parity):
    """Pays for an action near half of the sign that is shown."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        reward = -abs(float(action[0]) - (self.positive - 0.5))
        observation, _, *rest = super().step(0)
        return observation, reward, *rest


@pytest.mark.parametrize("q_coef", [0.0, 2.0])
@pytest.mark.parametrize("env", [Parity, Aim])
def test_the_critic_alone_can_teach_the_policy(env, q_coef):
    model = tiny(env(), gamma=0.5, q_coef=q_coef, replay_ratio=8.0, n_epochs=8, use_credit=False, **TASK_ONLY)
    model.learn(0)
    for _ in range(16):
        model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, 32)
        model.rollout_buffer.advantages[:] = 0.0
        model.train()
    with th.no_grad():
        distribution = model.policy.get_distribution(th.tensor([[-1.0], [1.0]])).distribution
    low, high = distribution.probs[:, 1] if env is Parity else distribution.mean[:, 0]
    assert (high - low > 0.6) == bool(q_coef)


def test_a_policy_whose_every_action_is_clipped_comes_back_to_explore():
    model = tiny(env := Aim(), n_epochs=8, policy_kwargs={"log_std_init": -2.0}, **CRITIC, **TASK_ONLY)
    model.policy.action_net.output.bias.data.view(2, -1)[:, 0] = 2.5
    actions, _ = model.learn(768).predict(np.float32([env.reset()[0] for _ in range(200)]))
    assert (actions < 1).mean() > 0.1


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Masked, {}),
        (Masked, {"recurrent": True}),
        (lambda: Noise(action_space=spaces.Box(-3, 1, (2,))), {"use_sde": True}),
        (lambda: Noise(PICTURES, spaces.MultiDiscrete([2, 3])), {"n_epochs": 1}),
    ],
    ids=["masks", "memory", "gsde", "pictures"],
)
def test_a_resumed_run_with_a_critic_matches_the_uninterrupted_one(make, settings):
    model = tiny(make_vec_env(make, 2), extrinsic_weight=1.0, **CRITIC | settings).learn(64)
    resumed = reloaded(model, pickle.loads(pickle.dumps(model.get_env())), force_reset=False)
    assert not differences(whole_state(go_on(model, 64)), whole_state(go_on(resumed, 64)))
    assert is_finite(model) and model.diagnostics()["loss_q"] > 0


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))], ids=["discrete", "box"])
def test_without_extrinsic_weight_nothing_learned_depends_on_the_envs_reward(action_space):
    def train_policy(transform):
        env = gym.wrappers.TransformReward(Noise(action_space=action_space), transform)
        return whole_state(tiny(env, learn_reward_weights=True, **CRITIC).learn(96))["policy"]

    assert not differences(train_policy(lambda reward: reward), train_policy(lambda reward: 100 - 7 * reward))
