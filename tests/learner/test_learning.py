import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import (
    NO_DRIVES,
    TASK_ONLY,
    Watch,
    differences,
    go_on,
    remembered,
    remembered_transitions,
    step_values,
    tiny,
    weights,
    whole_state,
)
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Counter, Misery, Noise, Quiz

from sb3_kindle.learner.drift import compute_drift
from sb3_kindle.models import world_model_loss as losses


def scaled_cartpole(factor):
    return TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)


def rates(model):
    return {group["name"]: group["lr"] for group in model.policy.optimizer.param_groups}


def updates(model, name):
    optimizer = model.policy.optimizer.state_dict()
    state = optimizer["state"][[group["name"] for group in optimizer["param_groups"]].index(name)]
    return round(np.log(1 - float(state["square_share"])) / np.log(0.999))


def test_the_same_seed_gives_the_same_run_and_another_seed_does_not():
    first, again, other = (whole_state(tiny(seed=seed).learn(128)) for seed in (1, 1, 2))
    assert not differences(first, again)
    assert differences(first["policy"], other["policy"])


def test_runs_without_a_seed_differ():
    assert not th.equal(*(weights(tiny(seed=None).learn(32)) for _ in range(2)))


def test_the_envs_reward_times_minus_1000_leaves_the_weights_identical():
    assert th.equal(*(weights(tiny(scaled_cartpole(factor)).learn(256)) for factor in (1, -1000)))


def test_once_switched_on_the_envs_reward_counts_by_its_sign_and_not_its_scale():
    plain, large, negative = (
        weights(tiny(scaled_cartpole(factor), extrinsic_weight=1.0).learn(128)) for factor in (1, 1024, -1)
    )
    assert th.equal(plain, large)
    assert not th.equal(plain, negative)


@pytest.mark.parametrize("reward", [0.0, -1.0])
def test_a_constant_env_reward_is_not_centred(reward):
    rewards = step_values(tiny(TransformReward(Noise(), lambda _: reward), **TASK_ONLY), 64, "reward_mean")
    assert (np.sign(rewards) == reward).all()


@pytest.mark.parametrize("varies", [False, True])
def test_an_agent_in_pain_does_not_learn_to_end_its_episode(varies):
    env = make_vec_env(lambda: TimeLimit(Misery(varies), 50), 8)
    model = tiny(env, batch_size=128, n_epochs=4).learn(8192)
    pains = th.linspace(0.2, 2, 10)[:, None] if varies else th.ones(1, 1)
    with th.no_grad():
        quitting = model.policy.evaluate_actions(pains, th.zeros(len(pains)))[1].exp()
    assert quitting.max() < 0.3


@pytest.mark.parametrize("q_coef", [0, 2])
def test_the_world_model_learns_the_random_walk_without_z_collapsing(q_coef):
    model = tiny(make_vec_env("Kindle/RandomWalk-v0", 8), batch_size=64, n_epochs=4, buffer_size=5000, q_coef=q_coef)
    first = model.learn(256).diagnostics()["loss_world_model"]
    last = go_on(model, 6000).diagnostics()
    assert last["loss_world_model"] < min(first / 2, last["loss_no_change"] / 10)
    if not q_coef:  # a critic keeps moving z, which leaves the model a larger error
        assert last["loss_world_model"] < 0.01
    with th.no_grad():
        latents = model.policy.encode(th.eye(10))
    assert latents.var(0).mean() > 0.1
    assert th.pdist(latents).min() > 0.5


@pytest.mark.parametrize(("terminates", "truncates"), [(True, False), (False, True), (True, True)])
def test_the_world_model_sees_the_true_last_observation_and_never_the_reset(terminates, truncates, monkeypatch):
    model = tiny(make_vec_env(lambda: Counter(terminates, truncates), 2), n_steps=15, replay_ratio=1.0)
    counts, seen, true_loss = th.tensor([0.0, 1, 2, 3, 4, 5, 1000]), set(), losses.world_model_loss

    def spy(encoder, world_model, latents, steps):
        known = model.policy.adapter().observations.tokens([counts[:, None]])
        pair = (
            counts[(batch[:, None] - known).abs().sum(2).argmin(1)].tolist()
            for batch in (steps.tokens, steps.next_tokens)
        )
        seen.update(zip(*pair, strict=True))
        return true_loss(encoder, world_model, latents, steps)

    monkeypatch.setattr("sb3_kindle.learner.updates.world_model_loss", spy)
    model.learn(90)
    assert seen == remembered_transitions(model) == Counter.TRANSITIONS


def test_the_world_model_learns_from_the_clipped_action_that_the_env_received():
    env = Noise(action_space=spaces.Box(-1, 1, (2,)))
    model = tiny(env, policy_kwargs={"log_std_init": 1.0}).learn(32)
    assert np.abs(model.rollout_buffer.actions).max() > 1
    assert remembered(model, "action") == pytest.approx(np.array(env.taken))


@pytest.mark.parametrize("truncates", [False, True])
def test_only_a_time_limit_is_bootstrapped(truncates):
    # The median reward is 0, so values are measured from 0.
    counter = Counter(not truncates, truncates)
    env = TransformReward(counter, lambda _: float(counter.np_random.random() < 0.2))
    model = tiny(env, use_credit=False, gamma=0.9, exploration_fraction=0, **TASK_ONLY).learn(64)

    def bootstraps(callback):
        ended = callback.model._rollout.trajectory.done.numpy()
        value = callback.model.policy.predict_values(th.tensor([[5.0]])).item()
        return (model.rollout_buffer.returns - model.last_steps.columns["reward_mean"])[ended] / value

    watch = Watch(rollout=bootstraps)
    go_on(model, 32, watch)
    assert watch.rollouts[0] == pytest.approx(np.full(6, 0.9 * truncates), abs=1e-4)


def test_the_three_levels_learn_at_their_shares_of_the_base_rate():
    shares = {"encoder": 1, "world_model": 1, "credit": 0.3, "policy": 0.5, "value": 0.5}
    model = tiny(learning_rate=lambda progress: 0.01 + progress).learn(32)
    assert {name: rates(model)[name] / 0.01 for name in shares} == pytest.approx(shares)


def test_adams_first_steps_move_each_module_by_its_own_rate():
    model = tiny(learning_rate=0.01, n_epochs=1, replay_ratio=0.0, policy_kwargs={"optimizer_kwargs": {"eps": 1e-12}})
    modules = [model.policy.world_model, model.policy.action_net, model.policy.adapter().values]
    before = [weights(module) for module in modules]
    model.learn(32)
    moves = [float((weights(module) - old).abs().max()) for module, old in zip(modules, before, strict=True)]
    assert moves == pytest.approx([0.01 * updates(model, "world_model"), 0.005, 0.005], rel=0.02)


def test_every_network_learns_from_a_single_step_rollout():
    model = tiny(n_steps=1).learn(8)
    before = {name: weights(module) for name, module in model.policy.named_children() if name != "adapters"}
    go_on(model, 1)
    assert [name for name, old in before.items() if th.equal(old, weights(getattr(model.policy, name)))] == []


def test_during_warm_up_the_value_learns_and_the_policy_waits():
    model = tiny(warmup_steps=96)
    policy, value = weights(model.policy.action_net), weights(model.policy.value_net)
    model.learn(96)
    assert th.equal(policy, weights(model.policy.action_net))
    assert not th.equal(value, weights(model.policy.value_net))
    assert not th.equal(policy, weights(go_on(model, 32).policy.action_net))


@pytest.mark.parametrize("ratio", [0.0, 0.4, 2.0])
def test_replay_joins_each_of_the_policys_updates(ratio):
    model = tiny(replay_ratio=ratio, n_epochs=5).learn(128)
    assert updates(model, "policy") == 20
    # The world model also takes one step of its own on each of the four rollouts.
    assert updates(model, "world_model") == 4 + 20 * (ratio > 0)
    assert (model.diagnostics()["loss_replay"] > 0) == (ratio > 0)


def test_the_experience_buffer_is_a_ring_of_the_latest_steps():
    model, watch = (
        tiny(Noise(), buffer_size=50),
        Watch(step=lambda callback: callback.locals["obs_tensor"][0, 0].item()),
    )
    model.learn(96, watch)
    assert sorted(remembered(model, "observation")[:, 0]) == sorted(watch.steps[-50:])


def test_a_collapsed_policy_recovers_although_it_is_paid_for_its_one_action():
    env = Quiz(spaces.Box(0, 1, (1,)), [np.float32([0])], [1])
    model = tiny(env, entropy_floor=0.3, ent_coef=0.0, n_epochs=8, learning_rate=0.005, **TASK_ONLY)
    model.policy.action_net.output.bias.data.view(2, -1)[:, 1] = 20.0
    entropies = step_values(model, 1024, "policy_entropy")
    assert entropies[0] < 1e-6
    assert entropies[-256:].mean() > 0.8 * 0.3 * np.log(2)
    assert model.diagnostics()["entropy_floor"] == pytest.approx(0.3 * np.log(2))


def test_the_floor_of_continuous_actions_is_a_least_sigma():
    env = Noise(action_space=spaces.Box(-10, 10, (1,)))
    model = tiny(env, entropy_floor=0.2).learn(32)
    model.policy.adapter().actions.log_std.data.fill_(-9.0)
    go_on(model, 32)
    actions, _ = model.predict(np.zeros((4000, 3)))
    assert actions.std() == pytest.approx(2.0, rel=0.1)


def test_drift_lowers_the_encoders_rate_and_calm_lets_it_recover():
    model = tiny(learning_rate=1e-6, n_epochs=1, policy_kwargs={"drift_interval": 32, "drift_threshold": 0.5})
    assert model.learn(128).diagnostics()["repr_drift"] < 0.5
    model.policy.encoder.output.weight.data.neg_()
    assert go_on(model, 32).diagnostics()["repr_drift"] > 0.5
    shaken = rates(go_on(model, 32))
    assert shaken["encoder"] < 0.9 * shaken["world_model"]
    assert rates(go_on(model, 320))["encoder"] == pytest.approx(1e-6)


def test_drift_in_an_env_that_was_left_slows_the_encoder_before_it_reaches_the_threshold():
    model = tiny(learning_rate=0, policy_kwargs={"drift_interval": 32}).learn(64).switch_env("MountainCar-v0")
    reference = model.tasks[0].probe_latents
    reference += (0.3 * reference.var(0, correction=0).mean()).sqrt()
    assert go_on(model, 32).diagnostics()["repr_drift"] == pytest.approx(0.3, rel=1e-3)
    assert model.learner.state.drift.encoder_rate < 1


def test_collapse_cannot_pass_for_low_drift():
    reference = th.randn(64, 8, generator=th.Generator().manual_seed(0))
    assert compute_drift(reference, reference) == 0
    assert compute_drift(reference.mean(0).expand(64, 8), reference) == pytest.approx(1)


def test_with_every_weight_zero_nothing_is_paid():
    assert not step_values(tiny(**NO_DRIVES), 64, "reward_mean").any()


def test_a_rollout_longer_than_the_warm_up_does_not_skip_it():
    model = tiny(warmup_steps=1)
    newborn = weights(model.policy.action_net)
    assert th.equal(newborn, weights(model.learn(32).policy.action_net))
    assert not th.equal(newborn, weights(go_on(model, 32).policy.action_net))
