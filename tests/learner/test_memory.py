"""With ``recurrent=True`` the policy remembers its episode, and nothing else."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, Watch, differences, go_on, is_finite, reloaded, tiny, weights, whole_state
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from toy_envs import Counter, Masked, Noise

from sb3_kindle import IntrinsicRewardWrapper
from sb3_kindle.learner.ppo_loss import choose_sequences
from sb3_kindle.models.memory import Memory

SMALL = {"lstm_hidden_size": 8}


def recurrent(env="CartPole-v1", policy="MlpPolicy", **settings):
    return tiny(env, policy, **{"recurrent": True, "policy_kwargs": SMALL} | settings)


class Recall(gym.Env):
    """Shows a sign at the first step only, and pays 1 for naming it at the fourth."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.answer - 1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), float(self.time == 4 and action == self.answer), self.time == 4, False, {}


@given(st.integers(1, 48), st.sampled_from([0.0, 0.3, 1.0]), st.sampled_from([-9, 0, 9]))
def test_a_whole_sequence_gives_the_z_and_gradients_of_its_single_steps(length, ending_share, fade):
    th.manual_seed(length)
    memory, embeddings = Memory(5, 6, th.nn.Tanh), th.randn(3, length, 5, requires_grad=True)
    memory.fade_logit.data += fade
    step_rms = th.tensor(0.5)
    state, recorded, latents = th.randn(3, 12), [], []
    for step in embeddings.unbind(1):
        recorded.append(state := state * (th.rand(3, 1) >= ending_share))
        z, state = memory(step, state, step_rms)
        latents.append(z)
    results = [th.stack(latents, 1), memory.unroll(embeddings, th.stack(recorded, 1).detach(), step_rms)]
    th.testing.assert_close(*results, atol=1e-4, rtol=0)
    gradients = (
        th.autograd.grad(z[..., 0].sum(), [embeddings, *memory.parameters()], materialize_grads=True) for z in results
    )
    th.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@given(st.integers(0, 9), st.integers(4, 11), st.integers(1, 4))
def test_sequences_cover_every_real_step_stay_in_one_env_and_lose_no_late_credit(n_past, n_steps, length):
    generator, n_envs = th.Generator().manual_seed(0), 4000
    late, valid = th.full((n_past, n_envs), 0.3), th.rand(n_steps, n_envs, generator=generator) < 0.9
    rows, advantages = choose_sequences(late, valid, length, generator)
    chosen = th.zeros((n_past + n_steps) * n_envs).index_fill(0, rows.flatten(), 1).view(-1, n_envs)
    assert chosen[n_past:][valid].all() and (rows.diff() == n_envs).all()
    assert (chosen[:n_past] * advantages).mean(1).tolist() == pytest.approx([0.3] * n_past, abs=0.03)


@pytest.mark.parametrize("with_memory", [False, True])
def test_a_sign_that_is_no_longer_shown_is_recalled_only_with_memory(with_memory):
    model = recurrent(make_vec_env(Recall, 8), recurrent=with_memory, batch_size=128, n_epochs=4, **TASK_ONLY)
    score, _ = evaluate_policy(model.learn(4096), make_vec_env(Recall, 5, seed=0), 100)
    assert score == 1 if with_memory else score < 0.7


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_memory_never_crosses_an_episode_or_an_env(mode):
    """Every episode of the counter shows the same, so at each count the memory must be the same."""
    env = SyncVectorEnv([Counter, lambda: gym.wrappers.TimeLimit(Counter(), 4)], autoreset_mode=mode)
    model = recurrent(env, learning_rate=0.0, n_steps=5).learn(10)
    model.policy.adapter().observations.observe = lambda _: None
    watch = Watch(rollout=lambda callback: callback.model._rollout.trajectory)
    go_on(model, 100, watch)
    counts, memories = (
        th.cat([column(steps)[steps.valid] for steps in watch.rollouts[2:]])
        for column in (lambda steps: steps.observations[0][..., 0], lambda steps: steps.memory)
    )
    assert not memories[counts == 1000].any()
    for count in range(5):
        assert memories[counts == count].any()
        assert memories[counts == count].std(0).max() < 1e-5


def test_the_update_starts_from_the_policy_that_acted():
    model = recurrent(make_vec_env(lambda: Noise(lengths=(5, 40)), 2), n_steps=24, **TASK_ONLY).learn(96)
    model.policy.action_net.output.weight.data *= 100
    model.learning_rate, model.use_credit = 0.0, False
    assert model.learn(48, log_interval=None, reset_num_timesteps=False).logger.name_to_value["train/approx_kl"] < 1e-7


def test_predict_carries_a_state_of_recurrent_ppos_shape_and_clears_it_where_an_episode_starts():
    sizes, observations = {"lstm_hidden_size": 6, "n_lstm_layers": 2}, np.ones((3, 3), np.float32)
    model, peer = (
        make("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=sizes, device="cpu") for make in (type(tiny()), RecurrentPPO)
    )
    for shown in (observations, observations[0]):
        assert np.shape(model.predict(shown)[1]) == np.shape(peer.predict(shown)[1])
    first, state = model.predict(observations, deterministic=True)
    before = np.copy(state)
    second, _ = model.predict(observations, state, np.array([False, True, False]), deterministic=True)
    assert (second == first)[:, 0].tolist() == [False, True, False] and np.array_equal(state, before)
    with pytest.raises(ValueError, match="state has shape"):
        model.predict(observations[:2], state)


@pytest.mark.parametrize("method", ["forward", "get_distribution", "predict_values"])
def test_the_policys_own_methods_do_not_answer_without_a_memory(method):
    call, observation = getattr(recurrent(Noise()).policy, method), th.ones(2, 3)
    assert call(observation, memory=th.zeros(2, 16)) is not None
    with pytest.raises(ValueError, match="needs its memory"):
        call(observation)


def test_predict_and_the_exported_actor_remember_what_training_does():
    watch = Watch(rollout=lambda callback: callback.model._rollout.trajectory)
    model = recurrent(Noise(lengths=(99,)), learning_rate=0.0).learn(32)
    model.policy.adapter().observations.observe = lambda _: None
    (steps,) = (model.learn(32, watch), watch.rollouts)[1]
    actor = th.export.export(model.policy.actor(), (th.zeros(1, 3), None, th.zeros(1, 16))).module()
    state, memory = None, th.zeros(1, 16)
    for observation in steps.observations[0][:-1]:
        state, memory = model.predict(observation.numpy(), state)[1], actor(observation, None, memory)[1]
    th.testing.assert_close([th.tensor(np.ravel(state)), memory[0].detach()], [steps.memory[-1, 0]] * 2)


@pytest.mark.parametrize(
    "make",
    [
        Masked,
        lambda: Noise(spaces.Dict(a=spaces.Discrete(99), b=spaces.Box(0, 255, (3, 7, 7), np.uint8)), spaces.Box(0, 1)),
        lambda: Noise(spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.MultiBinary(2), lengths=(50,)),
    ],
    ids=["masks", "dict", "picture"],
)
def test_a_resumed_run_matches_the_uninterrupted_one(make):
    model = recurrent(make_vec_env(make, 2), "MultiInputPolicy", extrinsic_weight=1.0).learn(128)
    resumed = reloaded(model, pickle.loads(pickle.dumps(model.get_env())), force_reset=False)
    assert not differences(whole_state(go_on(model, 128)), whole_state(go_on(resumed, 128)))
    assert is_finite(model)


def test_a_switch_begins_with_an_empty_memory_and_the_life_goes_on():
    model = recurrent(Noise(lengths=(99,)), replay_ratio=1.0).learn(64).switch_env(make_vec_env("Pendulum-v1", 3))
    before, watch = weights(model.policy.encoder.memory), Watch(rollout=lambda c: c.model._rollout.trajectory.memory)
    assert is_finite(go_on(model, 192, watch)) and not th.equal(weights(model.policy.encoder.memory), before)
    assert [bool(memory[0].any()) for memory in watch.rollouts] == [False, True]


def test_memory_cannot_be_added_later_or_handed_to_a_wrapper():
    with pytest.raises(ValueError, match="recurrent cannot change"):
        reloaded(tiny(), recurrent=True)
    with pytest.raises(ValueError, match="recurrent=True"):
        IntrinsicRewardWrapper(gym.make("CartPole-v1"), model=recurrent())


def test_a_hook_on_the_policy_sees_every_step():
    model, calls = recurrent(Noise()), []
    model.policy.register_forward_hook(lambda *_: calls.append(1))
    assert model.learn(32).num_timesteps == len(calls) * model.n_envs


def test_assigning_none_restores_the_default_rate():
    model = recurrent(Noise(), learning_rate=0.1)
    model.learning_rate = None
    assert model.lr_schedule(1) == recurrent(Noise(), learning_rate=None).learning_rate < 0.1
