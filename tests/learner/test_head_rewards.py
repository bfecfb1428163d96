"""What each head maximises, on fresh steps and on replayed ones."""

import numpy as np
import pytest
import torch as th
from agent_tools import NO_DRIVES, TASK_ONLY, go_on, reloaded, remembered, tiny
from gymnasium import spaces
from toy_envs import Counter, Noise, Tally

from sb3_kindle import Drive
from sb3_kindle.config import EXPLORATION, TASK
from sb3_kindle.learner.replay import compute_replay_rewards, draw_replay_batches

BAND = {"name": "level", "target": 0, "tolerance": 0.25, "scale": 1, "index": 0}


class ConstantBonus(Drive):
    name = "bonus"
    centred = False

    def read(self, steps):
        return np.ones(steps.valid.shape)


def make_endless_model(**settings):
    return tiny(Noise(lengths=(999,)), use_credit=False, **settings)


def read_replayed_rewards(model):
    """Shape ``(step_count, head_count)``, the oldest step first."""
    task = model.tasks.current
    return compute_replay_rewards(task, task.buffer.all_rows(), model.read_config()).numpy()


def compute_deviations(model, target=0, index=0):
    return np.maximum(np.abs(remembered(model, "next")[:, index] - target) - BAND["tolerance"], 0)


def compute_env_terms(model):
    """The env's rewards less the median of the first rollout's, over the range of their discounted sums."""
    rewards = remembered(model, "env_reward").astype(float)
    rewards -= np.median(rewards[: model.n_steps])
    sums = np.convolve(rewards, 0.95 ** np.arange(len(rewards)))[: len(rewards)]
    return rewards / np.ptp([0, *sums])


@pytest.mark.parametrize("head", [EXPLORATION, TASK], ids=["exploration", "task"])
def test_both_heads_get_the_tasks_objective_and_only_the_exploration_head_the_other_drives(head):
    model = make_endless_model(
        extrinsic_weight=2,
        homeostatic_weight=0.5,
        surprise_weight=1,
        novelty_weight=0,
        homeostasis=[BAND],
        circuit_kwargs={"drives": [ConstantBonus(weight=0.25), Tally(weight=1)]},
        exploration_fraction=float(head == EXPLORATION),
    ).learn(32)
    objective = 2 * compute_env_terms(model) - 0.5 * compute_deviations(model) + 0.25
    other_drives = sum(model.last_steps.columns[f"paid_{name}"][:, 0] for name in ("surprise", "order", "tally"))
    # The exploration head scales the objective so that the env's discounted sums have a std of 0.04.
    sums = np.convolve(compute_env_terms(model), 0.95 ** np.arange(32))[:32]
    expected = np.stack([0.04 / sums.std() * objective + other_drives, objective], axis=1)
    assert np.abs(other_drives).mean() > 0.01
    assert model.rollout_buffer.rewards[:, 0] == pytest.approx(expected[:, head], abs=1e-5)
    assert read_replayed_rewards(model) == pytest.approx(expected, abs=1e-5)


def test_stock_homeostatic_variables_and_novelty_do_not_reach_the_task_head():
    models = [tiny(**settings).learn(32) for settings in ({"extrinsic_weight": 1}, TASK_ONLY)]
    with_drives, without_drives = map(read_replayed_rewards, models)
    assert models[0].diagnostics()["reward_homeo"] < 0
    assert with_drives[:, TASK] == pytest.approx(without_drives[:, TASK])
    assert with_drives[:, EXPLORATION] != pytest.approx(without_drives[:, EXPLORATION], abs=1e-3)


@pytest.mark.parametrize(("head", "gamma"), [(EXPLORATION, 0.5), (TASK, 0.9)], ids=["exploration", "task"])
def test_the_reference_reward_shifts_the_return_from_every_step_by_the_same_constant(head, gamma):
    model = tiny(Counter(), n_steps=6, gamma=0.9, exploration_gamma=0.5, **TASK_ONLY).learn(6)
    rewards = read_replayed_rewards(model)[:, head] * model.tasks.current.reward_scale.scale
    if head == EXPLORATION:
        rewards /= 0.04 / np.std([0, 0, 0, 0, 0, 1])  # only the termination moves the discounted sum
    for start in range(6):
        discounts = gamma ** np.arange(6 - start)
        assert discounts @ rewards[start:] == pytest.approx(discounts.sum() - 1 / (1 - gamma))


@pytest.mark.parametrize(
    ("settings", "gamma"),
    [({"exploration_fraction": 1}, 0.5), ({"exploration_fraction": 0}, 0.9), ({"q_coef": 0}, 0.9)],
    ids=["exploration", "task", "one_head"],
)
def test_returns_are_discounted_by_the_acting_heads_gamma(settings, gamma):
    model = tiny(Noise(lengths=(32,)), gamma=0.9, exploration_gamma=0.5, gae_lambda=1, **TASK_ONLY | settings)
    buffer = model.learn(32).rollout_buffer
    assert buffer.returns[0, 0] == pytest.approx(gamma ** np.arange(32) @ buffer.rewards[:, 0], abs=1e-5)


@pytest.mark.parametrize("change", [{"target": 0.5}, {"index": 2}], ids=["band", "variable"])
@pytest.mark.parametrize("loads", [False, True], ids=["assigned", "load"])
def test_replayed_rewards_follow_a_changed_homeostatic_variable(change, loads):
    model = make_endless_model(homeostasis=[BAND], **NO_DRIVES | {"homeostatic_weight": 1}).learn(32)
    if loads:
        model = reloaded(model, Noise(lengths=(999,)), homeostasis=[BAND | change])
    else:
        model.homeostasis = [BAND | change]
    rewards = read_replayed_rewards(go_on(model, 32))
    assert rewards[:, EXPLORATION] == pytest.approx(-compute_deviations(model, **change), abs=1e-6)


@pytest.mark.parametrize("initial_weight", [0, 1])
def test_replayed_rewards_follow_changed_weights(initial_weight):
    initial = {"homeostatic_weight": initial_weight, "extrinsic_weight": initial_weight}
    model = make_endless_model(homeostasis=[BAND], **NO_DRIVES | initial).learn(32)
    model.homeostatic_weight = 3
    model.extrinsic_weight = 5
    rewards = read_replayed_rewards(go_on(model, 32))
    expected = 5 * compute_env_terms(model) - 3 * compute_deviations(model)
    assert rewards[:, TASK] == pytest.approx(expected, abs=1e-5)


def test_replayed_novelty_follows_the_current_count():
    env = Noise(spaces.Discrete(1), lengths=(4,))
    model = tiny(env, circuit_kwargs={"novelty_coefs": (0, 1, 0)}, **NO_DRIVES | {"novelty_weight": 1})
    for step_count in (32, 64, 96):
        first_visit, second_visit = read_replayed_rewards(go_on(model, 32))[:2, EXPLORATION]
        assert first_visit - second_visit == pytest.approx(step_count**-0.5, rel=1e-5)


def test_the_critic_skips_steps_whose_reward_under_a_new_task_drive_is_unknown():
    model = make_endless_model(**NO_DRIVES).learn(32)
    model.circuit_kwargs = {"drives": [ConstantBonus(weight=0.25)]}
    rewards = read_replayed_rewards(go_on(model, 32))[:, EXPLORATION]
    assert np.isnan(rewards[:32]).all()
    assert (rewards[32:] == 0.25).all()
    generator = th.Generator().manual_seed(0)
    (batch,) = draw_replay_batches(model.tasks.current, 1, 50, 32, model.read_config(), generator)
    assert batch.rewards[batch.has_reward.bool()].unique().tolist() == [0.25]
    assert 0 < batch.has_reward.sum() < batch.valid.sum()
