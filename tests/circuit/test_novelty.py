"""Novelty in any units, beside distractions, late in life, and where no state repeats."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import differences, go_on, make_circuit, make_steps, reloaded, step_values, tiny
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_kindle import IntrinsicRewardWrapper, config

NOVELTY = 1
ORDER = 3
WHOLE_NUMBERS = spaces.Box(-(10**9), 10**9, (2,), np.int64)
GOALS = spaces.Dict({"body": spaces.Box(-1, 1, (3,)), "goal": spaces.Box(-1, 1, (2,))})
# Two episodes of four steps.
STATES = np.array([7, 7, 8, 7, 8, 9, 8, 7])
VISIT_COUNTS = np.array([1, 2, 1, 3, 2, 1, 3, 4])
FIRST_VISITS = np.array([1, 0, 1, 0, 1, 1, 0, 1])


def raw_novelty(space, observations, **settings):
    return make_circuit(space, **settings).compute_rewards(make_steps(observations[:, None])).raw[NOVELTY, :, 0]


def seen(circuit, observations, episode_steps=10**9, **flags):
    """The steps, with what the circuit has filled in."""
    first = np.broadcast_to(np.arange(len(observations))[:, None] % episode_steps == 0, observations.shape[:2]).copy()
    circuit.compute_rewards(steps := make_steps(observations, first=first, **flags))
    return steps


def scrolling(n_steps, *shape):
    """Flags of which no two rows are alike."""
    return np.random.default_rng(0).random((n_steps, 1, *shape)) < 0.3


def compute_novelty(space, observations, episode_steps, **settings):
    """Novelty's reward for each step of one env."""
    first = np.arange(len(observations))[:, None] % episode_steps == 0
    steps = make_steps(observations[:, None], first=first)
    return make_circuit(space, **settings).compute_rewards(steps).paid[NOVELTY, :, 0]


def compute_running_mean(values):
    return np.cumsum(values) / np.arange(1, len(values) + 1)


def test_the_episodic_term_is_the_centred_first_visit_times_the_mean_count_bonus():
    rewards = compute_novelty(spaces.Discrete(10), STATES, 4, novelty_coefs=(1, 0, 0))
    scales = compute_running_mean(1 / np.sqrt(VISIT_COUNTS))
    assert rewards == pytest.approx(scales * (FIRST_VISITS - compute_running_mean(FIRST_VISITS)))


def test_the_count_term_is_the_centred_count_bonus_of_first_visits():
    rewards = compute_novelty(spaces.Discrete(10), STATES, 4, novelty_coefs=(0, 1, 0))
    bonuses = FIRST_VISITS / np.sqrt(VISIT_COUNTS)
    assert rewards == pytest.approx(bonuses - compute_running_mean(bonuses))


def test_the_feature_term_is_divided_by_its_rms_and_not_centred():
    inventory = np.array([[0, 0], [1, 0], [2, 0], [2, 0], [2, 1]])
    rewards = compute_novelty(WHOLE_NUMBERS, inventory, 5, novelty_coefs=(0, 0, 1))
    features = np.array([0, 1, 1 / 4, 0, 1])  # the k-th new level of a value counts 1 / k²
    assert rewards[0] == 0
    assert rewards[1:] == pytest.approx(features[1:] / np.sqrt(compute_running_mean(features**2)[1:]))


def test_novelty_is_the_sum_of_its_terms_times_novelty_coefs():
    walk = np.random.default_rng(0).integers(-1, 2, (200, 2)).cumsum(0)
    terms = np.array([compute_novelty(WHOLE_NUMBERS, walk, 20, novelty_coefs=list(row)) for row in np.eye(3)])
    assert terms.any(1).all()
    assert compute_novelty(WHOLE_NUMBERS, walk, 20, novelty_coefs=(2, 3, 5)) == pytest.approx([2, 3, 5] @ terms)


def test_the_episodic_term_stays_small_once_it_has_decayed():
    states = np.r_[[0, 1] * 2500, np.arange(2, 1002)]
    rewards = compute_novelty(spaces.Discrete(2000), states, len(states), novelty_coefs=(1, 0, 0))
    lowest_scale = np.mean(1 / np.sqrt(np.arange(1, 2501)))
    first_visit_mean = 1 - (1 - 1 / 2000) ** 1000  # the last 1000 steps, in a centring window of 2000
    assert rewards[-1] == pytest.approx(lowest_scale * (1 - first_visit_mean), rel=1e-3)


def test_the_feature_term_is_not_scaled_up_when_features_become_rare():
    inventory = np.zeros((15_000, 2), np.int64)
    inventory[:5000, 0] = np.arange(5000) % 100 >= 50
    inventory[-1, 1] = 1
    steps = seen(make_circuit(WHOLE_NUMBERS), inventory[:, None], 100)
    highest_rms = np.sqrt(np.mean(steps.feature_novelty[:5000] ** 2))
    rewards = compute_novelty(WHOLE_NUMBERS, inventory, 100, novelty_coefs=(0, 0, 1))
    assert rewards[-1] == pytest.approx(0.25 / highest_rms, rel=1e-3)


@given(st.integers(-20, 20), st.sampled_from([0, 1000]), st.sampled_from([np.inf, 1e12]))
def test_new_ground_is_novel_in_any_units_and_bounds(exponent, offset, bound):
    times = np.arange(900)
    path = np.c_[np.sin(times / 7), np.sin(times / 14)] + 5 * (times[:, None] >= 850)
    raw = raw_novelty(spaces.Box(-bound, bound, (2,)), np.float32((path + offset) * 2.0**exponent))
    assert raw[850:].mean() > 2 * raw[800:850].mean()


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
@pytest.mark.parametrize(
    "distraction",
    [
        np.arange(3000),
        -3 * np.arange(3000),
        np.arange(3000) % 1000,
        np.random.default_rng(0).integers(10**6, size=3000),
    ],
    ids=["clock", "countdown", "dial", "noise"],
)
def test_a_distraction_does_not_keep_one_place_novel(distraction, dtype):
    observations = np.c_[np.full(3000, 7), distraction].astype(dtype)
    assert raw_novelty(spaces.Box(-(10**7), 10**7, (2,), dtype), observations)[-100:].max() < 0.02


def test_a_value_that_the_agent_comes_to_move_steadily_is_no_clock():
    moves = np.r_[np.random.default_rng(0).choice([-1, 1], 50), np.ones(3000, int)]
    assert (raw_novelty(WHOLE_NUMBERS, np.c_[moves.cumsum(), 0 * moves])[-100:] == 1).all()


def test_state_numbers_in_no_order_are_not_taken_for_noise():
    rng = np.random.default_rng(0)
    names, walk = rng.permutation(10**4), rng.choice([-1, 1], 3000).cumsum() % 200
    observations = np.c_[np.r_[names[walk], 10**5], np.zeros(3001, int)]
    assert raw_novelty(WHOLE_NUMBERS, observations)[-1] == 1


def test_a_full_table_keeps_familiar_states_and_finds_unseen_ones_novel():
    states = np.where(np.arange(5000) % 2, 0, np.arange(5000))
    raw = raw_novelty(spaces.Discrete(5000), states, count_capacity=64)
    assert raw[-1] == pytest.approx(1 / np.sqrt(2501))
    assert (raw[2::2] == 1).all()


@pytest.mark.parametrize("shape", [(50,), (3, 40, 40), (3, 100, 100)], ids=["vector", "picture", "large picture"])
def test_a_rare_thing_that_stays_pays_once_an_episode_where_no_state_repeats(shape):
    observations = 255 * scrolling(1000, *shape).astype(np.uint8)
    inventory = observations.reshape(1000, -1)[:, :10]
    inventory[:] = 0
    inventory[850:900] = inventory[950:] = 200
    novelty = seen(make_circuit(spaces.Box(0, 255, shape, np.uint8)), observations, 100).feature_novelty[:, 0]
    assert novelty[850] == pytest.approx(0.25)
    assert novelty[950] == pytest.approx((70 / 2 / 40) ** 2 / np.sqrt(2))
    assert np.delete(novelty, [850, 950])[800:].max() < 0.01


def test_further_levels_of_one_value_pay_less_than_the_first_of_another():
    inventory = np.zeros((5, 1, 2), np.int64)
    inventory[:, 0, 0], inventory[4, 0, 1] = [0, 1, 2, 3, 3], 1
    novelty = seen(make_circuit(WHOLE_NUMBERS), inventory).feature_novelty[1:, 0]
    assert novelty / novelty[0] == pytest.approx([1, 1 / 4, 1 / 9, 1])


@given(st.permutations(range(12)))
def test_the_order_of_the_values_does_not_matter(order):
    observations, space = np.float32(scrolling(200, 12).cumsum(0) // 7), spaces.Box(0, 99, (12,))
    plain, shuffled = (seen(make_circuit(space), each, 50) for each in (observations, observations[..., order]))
    assert plain.feature_novelty.any()
    assert np.array_equal(plain.feature_novelty, shuffled.feature_novelty)
    assert np.array_equal(plain.strays, shuffled.strays)


def test_an_evaluation_is_paid_for_features_and_counts_none():
    circuit, observations = make_circuit(spaces.Box(0, 99, (12,))), np.float32(scrolling(200, 12).cumsum(0) // 7)
    seen(circuit, observations[:120], 50)
    before = circuit.state_dict()
    assert seen(circuit, observations, 50, frozen=True).feature_novelty.any()
    assert differences(before, circuit.state_dict()) == []


def test_a_value_is_out_of_place_until_its_change_has_lasted():
    observations = np.float32(np.arange(300) >= 50).reshape(-1, 1, 1)
    strays = seen(make_circuit(spaces.Box(0, 1, (1,))), observations).strays[:, 0]
    assert np.flatnonzero(strays).tolist() == list(range(50, 50 + 128))


def test_an_ending_does_not_escape_disorder():
    observations = np.float32(np.arange(100)[:, None, None] >= np.arange(60, 100, 10))
    steps = make_steps(observations, terminated=np.isin(np.arange(100), [30, 99])[:, None])
    rewards = make_circuit(spaces.Box(0, 1, (4,))).compute_rewards(steps)
    assert rewards.ending[ORDER, 30] == 0
    # Four values are out of place, which is the least unit. In the mean there has been one.
    assert rewards.ending[ORDER, 99] == pytest.approx(-99 * config.UPKEEP_WEIGHT * (1 - 1 / 16))


@pytest.mark.parametrize(
    "choice",
    ["goal", ["goal"], ("goal", 0), [("goal", 0)], [["goal", "0"], ("goal", 1)], lambda seen: seen["goal"][0]],
    ids=["key", "keys", "pair", "pairs", "as in YAML", "function"],
)
def test_only_the_chosen_values_count(choice):
    body = np.float32(np.random.default_rng(0).normal(size=(100, 1, 3)).cumsum(0))
    goal = np.float32(np.arange(100) == 99).reshape(-1, 1, 1).repeat(2, 2)
    steps = make_steps(body)
    steps.observation = {"body": body, "goal": goal}
    raw = make_circuit(GOALS, novelty_on=choice).compute_rewards(steps).raw[NOVELTY, :, 0]
    assert raw == pytest.approx([*(1 / np.sqrt(np.arange(1, 100))), 1])


def test_the_choice_leaves_order_alone():
    observations = np.float32(np.random.default_rng(0).normal(size=(600, 1, 3)).cumsum(0))
    circuits = (make_circuit(spaces.Box(-99, 99, (3,)), novelty_on=choice) for choice in (None, [0]))
    whole, part = (seen(circuit, observations) for circuit in circuits)
    assert np.array_equal(whole.strays, part.strays) and np.array_equal(whole.digest[1], part.digest[1])
    assert not np.array_equal(whole.digest[0], part.digest[0])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ([], "is empty"),
        ([4], "novelty_on has 4"),
        ("goal", "novelty_on has 'goal'"),
        ([0.5], "novelty_on has 0.5"),
        (lambda _: "far", "Return a number"),
        (lambda seen: seen[seen != 0].tolist() or [0], "the same shape every time"),
        (lambda _: np.nan, "finite values"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(choice, message):
    with pytest.raises(ValueError, match=message):
        tiny(circuit_kwargs={"novelty_on": choice}).learn(32)


@pytest.mark.parametrize("choice", [[0, 2], lambda seen: seen[:2]], ids=["positions", "function"])
def test_what_was_counted_is_saved(choice):
    model = tiny(circuit_kwargs={"novelty_on": choice}).learn(64)
    circuits = (each.tasks.current.circuit for each in (model, reloaded(model, "CartPole-v1")))
    assert differences(*(circuit.state_dict() for circuit in circuits)) == []


def test_the_choice_need_only_fit_the_current_env():
    model = tiny("MountainCar-v0").learn(32).switch_env("CartPole-v1")
    model.circuit_kwargs = {"novelty_on": [3]}
    assert step_values(reloaded(go_on(model, 32), "CartPole-v1"), 32, "reward_novelty").all()
    with pytest.raises(ValueError, match="novelty_on has 3"):
        model.switch_env("MountainCar-v0")


def test_a_wrapper_takes_the_choice():
    env = IntrinsicRewardWrapper(gym.make("CartPole-v1"), circuit_kwargs={"novelty_on": lambda _: 0})
    env.reset(seed=0)
    assert [env.step(n % 2)[4]["reward_novelty"] for n in range(4)] == pytest.approx(1 / np.sqrt([1, 2, 3, 4]))


@pytest.mark.parametrize("shape", [(64, 64, 3), (3, 64, 64), (64, 64, 4), (84, 84, 3)])
def test_a_lasting_patch_of_any_colour_is_found_anywhere_in_a_picture(shape):
    for colour, corner in np.ndindex(3, 2):
        pictures = np.zeros((2, 1, *shape), np.uint8)
        planes = pictures[1, 0] if shape[0] == 3 else np.moveaxis(pictures[1, 0], -1, 0)
        planes[colour, 50 * corner :, 50 * corner :][:5, :5] = 255
        assert seen(make_circuit(spaces.Box(0, 255, shape, np.uint8)), pictures).feature_novelty[1, 0] > 0


def test_bins_that_were_fitted_to_jitter_are_fitted_again():
    jitter, swing = 1e-6 * np.sin(np.arange(300) / 5), np.sin(np.arange(3000) / 10)
    assert raw_novelty(spaces.Box(-1, 1, (1,)), np.float32(np.r_[jitter, swing])[:, None])[-500:].mean() < 0.2


@pytest.mark.parametrize("past", [[0, *[9] * 300, *[1, 2] * 50], [0, 1, 1.2, 1.4] * 100], ids=["late", "uneven"])
def test_a_few_numbers_are_told_apart(past):
    values = np.float32([*past, *np.unique(past)]).reshape(-1, 1, 1)
    cells = seen(make_circuit(spaces.Box(0, 9, (1,))), values).digest[0][len(past) :]
    assert len(np.unique(cells)) == 4


def test_a_function_is_not_rounded_and_inherits_no_bins():
    circuit = make_circuit(spaces.Box(-1, 1, (2,)), novelty_on=lambda values: 1000 * values[1])
    values = np.float32([[[0.1, 0]], [[0.5, 1]], [[0.9, 0]]] * 100)
    seen(circuit, values)
    circuit.configure(replace(circuit.config, novelty_on=lambda values: max(0, values[0])), [])
    assert len(np.unique(seen(circuit, values).digest[0][-3:])) == 3
