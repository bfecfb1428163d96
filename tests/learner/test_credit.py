import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, Watch, go_on, remembered, tiny, weights
from gymnasium import spaces
from gymnasium.wrappers import TransformAction
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from toy_envs import Noise

from sb3_kindle import Kindle
from sb3_kindle.config import LearnerConfig
from sb3_kindle.data.credit_history import CreditHistory, Decisions
from sb3_kindle.envs import KeyToDoor
from sb3_kindle.learner.credit import compute_credit_bonus
from sb3_kindle.learner.credit_loss import CreditBatch, Windows, attribute
from sb3_kindle.models.credit import ATTENTION_GAIN, CreditAssigner, CreditRecord

CONFIG = LearnerConfig()


def opinionated(assigner):
    """An assigner whose shares are far from zero, as they are after training."""
    with th.no_grad():
        for parameter in assigner.parameters():
            parameter.normal_(std=0.2)
    return assigner


@pytest.fixture
def trusted(monkeypatch):
    """Credit moves at once, without the assigner having to earn a record first."""
    monkeypatch.setattr(CreditRecord, "estimate_trust", lambda *_: 1.0)


def decisions(n_steps, n_envs):
    features, contrasts, unused = th.randn(n_steps, n_envs, 6), th.randn(n_steps, n_envs, 3), th.zeros(n_steps, n_envs)
    return Decisions([], unused, unused, unused, None, unused, features, contrasts, unused)


def random_case(n_steps, n_envs, horizon, seed=0):
    th.manual_seed(seed)
    first, history, zeros = th.rand(n_steps, n_envs) < 0.15, CreditHistory(), th.zeros(n_steps, n_envs)
    history.keep(*history.join(decisions(n_steps, n_envs), first, horizon - 1))
    joined, ages = history.join(decisions(n_steps, n_envs), first.flip(0), horizon - 1)
    batch = CreditBatch(joined.features, joined.contrasts, th.randn(n_steps, n_envs, 3), ages, zeros, zeros, zeros + 1)
    return opinionated(CreditAssigner(4, 2, 3, nn.Tanh)), batch


def rewards_and_credits(model, steps):
    """Go on, and return the reward of each step and its credit, each ``(T, N)``, and each rollout's late credit."""

    def read(callback):
        rollout = callback.model._rollout
        rewards = rollout.rewards.total
        late, received = rollout.credit.received.tensor_split([-len(rewards)])
        return rewards, rewards + received - rollout.credit.given, late[None]

    go_on(model, steps, watch := Watch(rollout=read))
    return [th.cat(parts).numpy() for parts in zip(*watch.rollouts, strict=True)]


def window():
    th.manual_seed(0)
    ages = th.tensor([[7, 8, 0, 1, 2, 3]])
    return opinionated(CreditAssigner(4, 2, 3, nn.Tanh)), [
        th.randn(1, 9, 6),
        th.randn(1, 9, 3),
        th.randn(1, 6, 3),
        ages,
    ]


@th.no_grad()
def test_attention_matches_a_naive_softmax_over_the_episodes_last_steps():
    assigner, inputs = window()
    latents, ages, expected = inputs[0][0], inputs[3][0], th.zeros(6, 9)
    for row in range(6):
        now = row + 3
        seen = list(range(now - min(int(ages[row]), 3), now + 1))
        query = ATTENTION_GAIN * assigner.query(latents[now])
        scores = [query @ assigner.key_and_gate(latents[step])[: len(query)] for step in seen]
        expected[row, seen] = th.stack(scores).softmax(0)
    th.testing.assert_close(assigner(*inputs, 4).weights[0], expected)


@th.no_grad()
def test_a_later_step_never_changes_an_earlier_steps_weights():
    assigner, inputs = window()
    before = assigner(*inputs, 4)
    for tensor in inputs[:3]:
        tensor[:, -2:] += 1
    for old, new in zip(before, assigner(*inputs, 4), strict=True):
        assert th.equal(old[:, :-2], new[:, :-2])
        assert not th.equal(old[:, -2:], new[:, -2:])


@th.no_grad()
def test_an_action_that_was_certain_gets_no_credit():
    assigner, inputs = window()
    inputs[1][:, 6] = 0
    shares = assigner(*inputs, 4).shares
    assert not shares[..., 6].any()
    assert shares[..., 7].any()


@given(st.integers(1, 150), st.integers(1, 3), st.integers(1, 40), st.integers(0, 99))
def test_credit_received_sums_to_credit_given_in_each_env(n_steps, n_envs, horizon, seed):
    assigner, batch = random_case(n_steps, n_envs, horizon, seed)
    credit = attribute(assigner, Windows(batch))
    assert credit.given.any() == (horizon > 1 and bool(batch.ages.any()))
    assert credit.received.sum(0).numpy() == pytest.approx(credit.given.sum(0).numpy(), abs=1e-4)


@th.no_grad()
def test_batched_credit_equals_that_of_one_reward_at_a_time_within_its_own_episode():
    horizon, (assigner, batch) = 8, random_case(131, 2, 8)
    expected = np.zeros((horizon - 1 + 131, 2))
    for t, env in np.ndindex(131, 2):
        age = batch.ages[t, env]
        seen = slice(t + horizon - 1 - min(int(age), horizon - 1), t + horizon)
        inputs = (batch.features[None, seen, env], batch.contrasts[None, seen, env], batch.actions[t, env][None, None])
        expected[seen, env] += assigner(*inputs, age.view(1, 1), horizon).shares[0, 0].numpy()
    assert attribute(assigner, Windows(batch)).received.numpy() == pytest.approx(expected, abs=1e-5)


def test_an_episodes_age_runs_on_across_rollouts_until_it_ends_or_the_history_is_cut():
    history = CreditHistory()

    def ages(first):
        joined, found = history.join(decisions(3, 1), th.tensor(first).bool()[:, None], 4)
        history.keep(joined, found)
        return found[:, 0].tolist()

    assert [ages([1, 0, 0]), ages([0, 1, 0]), ages([0, 0, 0])] == [[0, 1, 2], [3, 0, 1], [2, 3, 4]]
    history.cut()
    assert ages([0, 0, 0]) == [0, 1, 2]


def test_the_credits_of_each_episode_sum_to_its_rewards(trusted):
    model = tiny(Noise(lengths=(8,)), **TASK_ONLY)
    opinionated(model.policy.credit_assigner)
    rewards, credits = (values.reshape(-1, 8) for values in rewards_and_credits(model, 64)[:2])
    assert np.abs(credits - rewards).max() > 0.01 * np.abs(rewards).max()
    assert credits.sum(1) == pytest.approx(rewards.sum(1), abs=1e-5)


def test_no_credit_is_lost_at_a_rollouts_edge(trusted):
    model = tiny(Noise(lengths=(50,)), n_steps=8, credit_horizon=16, **TASK_ONLY)
    opinionated(model.policy.credit_assigner)
    rewards, credits, late = rewards_and_credits(model, 64)
    assert not late[0].any()
    assert np.abs(late.sum((1, 2))).max() > 1e-3
    assert credits.sum() + late.sum() == pytest.approx(rewards.sum(), abs=1e-5)


@pytest.mark.parametrize("use_credit", [False, True])
def test_credits_drive_the_policy_gradient_unless_switched_off(use_credit, trusted):
    plain, swayed = (tiny(Noise(), use_credit=use_credit, **TASK_ONLY) for _ in range(2))
    opinionated(swayed.policy.credit_assigner)
    policies = [weights(go_on(model, 32).policy.action_net) for model in (plain, swayed)]
    assert th.equal(*policies) != use_credit


def test_credit_that_is_switched_on_again_goes_to_no_step_from_before_it_was_off(trusted):
    model = tiny(Noise(lengths=(999,)), **TASK_ONLY).learn(32)
    opinionated(model.policy.credit_assigner)
    model.use_credit = False
    go_on(model, 32).use_credit = True
    *_, late = rewards_and_credits(model, 64)
    assert late[1].any() and not late[0].any()


def test_credit_lambda_shortens_the_wait_of_a_step_that_has_its_credit(trusted):
    models = [tiny(Noise(), credit_lambda=value, **TASK_ONLY) for value in (0.0, 0.9)]
    for model in models:
        th.manual_seed(0)
        opinionated(model.policy.credit_assigner)
    short, long = (model.learn(32).rollout_buffer for model in models)
    assert np.array_equal(short.rewards, long.rewards)
    assert not np.allclose(short.advantages, long.advantages)


def test_only_an_assigner_that_predicts_unseen_rewards_is_trusted():
    explained, noise = th.tensor(np.random.default_rng(0).normal(size=(2, 5000)))
    assert CreditRecord().estimate_trust(explained, noise, window=5000, z_score=2) < 0.02
    trust = CreditRecord().estimate_trust(explained, 0.5 * explained + noise, window=5000, z_score=2)
    assert trust == pytest.approx(0.5, abs=0.08)


def test_a_late_reward_comes_to_be_credited_to_the_action_that_caused_it():
    # No reward but the door's, and a policy that waits, so that only the assigner's learning shows.
    env = make_vec_env(lambda: TransformAction(KeyToDoor(8), lambda action: action, spaces.Discrete(2)), 8)
    model = tiny(env, n_epochs=1, batch_size=256, credit_horizon=8, warmup_steps=10**6, learning_rate=0.01, **TASK_ONLY)
    rewards, credits = (values[-64:].reshape(-1, 8, 8) for values in rewards_and_credits(model, 12_800)[:2])
    luck = rewards[:, -1] - rewards[:, -1].mean()
    share_by_step = (credits * luck[:, None]).mean((0, 2)) / luck.var()
    assert share_by_step[2] > 0.5
    assert np.abs(share_by_step[[0, 1, 3, 4, 5, 6]]).max() < 0.2


def test_only_credit_that_stands_out_is_emphasised_and_only_as_far_as_its_cost_leaves_a_gain():
    none, even, rare = th.zeros(100), th.tensor([1.0, -1.0]).repeat(50), th.eye(100)[0]
    assert not compute_credit_bonus(none, even, none, CONFIG).any()
    for cost, gain in ((0.0, 1.0), (0.25, 0.75), (1.5, -0.5)):
        th.testing.assert_close(
            compute_credit_bonus(none, rare, none - cost, CONFIG), CONFIG.max_credit_weight * gain * rare
        )


@given(st.integers(0, 999))
def test_emphasis_is_bounded_by_the_credit_and_never_opposes_the_whole_effect(seed):
    credit, direct = th.tensor(np.random.default_rng(seed).standard_cauchy((2, 200)))
    emphasis = compute_credit_bonus(0 * credit, credit, direct, CONFIG)
    assert (emphasis.abs() <= CONFIG.max_credit_weight * credit.abs()).all()
    assert (emphasis * (credit + direct) >= 0).all()
    assert not compute_credit_bonus(credit, credit, direct, CONFIG).any()


class PricedKey(KeyToDoor):
    def __init__(self, price):
        super().__init__(20)
        self.price = price

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.price * (self.time == 3 and self.has_key), *rest


@pytest.mark.slow
@pytest.mark.parametrize(("price", "bought"), [(0.3, 1.0), (2.0, 0.0)])
def test_without_a_critic_a_key_is_bought_only_if_the_door_pays_more_than_it_costs(price, bought):
    def share_bought(seed):
        env = make_vec_env(lambda: PricedKey(price), 8)
        model = Kindle("MlpPolicy", env, extrinsic_weight=1, q_coef=0, replay_ratio=0, seed=seed, device="cpu")
        return np.mean(model.learn(16_000).ep_success_buffer)

    # About two seeds in five give up the cheap key before the door has paid for it.
    assert np.median([share_bought(seed) for seed in range(5)]) == pytest.approx(bought, abs=0.25)


def test_uniform_attention_has_an_h_eff_of_half_the_horizon():
    model = tiny(Noise(lengths=(999,)), credit_horizon=9, learning_rate=0.0)
    for parameter in model.policy.credit_assigner.parameters():
        parameter.data.zero_()
    assert model.learn(64).diagnostics()["h_eff"] == pytest.approx(4)


def test_the_buffer_holds_each_steps_credit_in_the_envs_units_including_credit_from_later_rollouts(trusted):
    settings = TASK_ONLY | {"extrinsic_weight": 3.0, "exploration_fraction": 0}
    model = tiny(Noise(lengths=(24,)), n_steps=16, credit_horizon=8, **settings)
    opinionated(model.policy.credit_assigner)
    history_length = 7
    expected = np.zeros(history_length + 48)

    def add_credit(callback):
        credit = callback.model._rollout.credit
        env_units = callback.model.tasks.current.reward_scale.scale / 3.0
        end = history_length + callback.model.num_timesteps
        expected[end - 16 - history_length : end] += env_units * credit.received[:, 0].numpy()
        expected[end - 16 : end] -= env_units * credit.given[:, 0].numpy()

    stored = remembered(model.learn(48, Watch(rollout=add_credit)), "credit")
    assert np.abs(stored).max() > 0.01
    assert stored == pytest.approx(expected[history_length:], abs=1e-5)
    assert stored.reshape(2, 24).sum(1) == pytest.approx(0, abs=1e-4)


def test_credit_for_the_drives_alone_is_not_stored(trusted):
    model = tiny(Noise())
    opinionated(model.policy.credit_assigner)
    assert model.learn(32).diagnostics()["credit_moved"] > 0
    assert not remembered(model, "credit").any()
