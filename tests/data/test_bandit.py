"""The bandit gives most episodes to the head with the higher return."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_kindle.config import EXPLORATION, TASK
from sb3_kindle.data.bandit import HeadBandit


def make_bandit(exploration_returns, task_returns):
    """A bandit whose results have not decayed."""
    bandit = HeadBandit()
    heads = np.repeat([EXPLORATION, TASK], [len(exploration_returns), len(task_returns)])
    returns = np.array([*exploration_returns, *task_returns], float)
    bandit.observe(heads, returns, returns, window=30)
    return bandit


@pytest.mark.parametrize("exploration_returns", [[], [5, 7]])
def test_the_heads_play_equally_until_both_have_a_result(exploration_returns):
    assert make_bandit(exploration_returns, []).compute_exploration_fraction(0.15) == 0.5


def test_the_exploration_head_gets_the_most_episodes_while_all_returns_are_equal():
    assert make_bandit([-200] * 5, [-200] * 5).compute_exploration_fraction(0.15) == pytest.approx(0.85)


def test_equal_means_of_varying_returns_split_the_episodes_evenly():
    assert make_bandit([0, 2] * 5, [-3, 5] * 2).compute_exploration_fraction(0.15) == pytest.approx(0.5)


@given(st.integers(-6, 6), st.sampled_from([0, -1000]))
def test_a_lead_of_two_standard_errors_has_the_normal_tail_probability_in_any_unit(exponent, offset):
    # The lead is 1, and all 20 returns have variance 1.25. So the standard error is √(1.25 / 10 + 1.25 / 10) = 0.5.
    returns = (np.array([[0, 2] * 5, [1, 3] * 5]) + offset) * 10.0**exponent
    assert make_bandit(*returns).compute_z_score() == pytest.approx(2)
    assert make_bandit(*returns).compute_exploration_fraction(0.0) == pytest.approx(0.02275, abs=1e-5)


@pytest.mark.parametrize("min_fraction", [0.01, 0.15, 0.5])
def test_the_worse_head_keeps_min_fraction_under_a_clear_lead(min_fraction):
    low = [0] * 20
    high = [1] * 20
    assert make_bandit(low, high).compute_exploration_fraction(min_fraction) == pytest.approx(min_fraction)
    assert make_bandit(high, low).compute_exploration_fraction(min_fraction) == pytest.approx(1 - min_fraction)


@pytest.mark.parametrize("current", [EXPLORATION, TASK])
@pytest.mark.parametrize(
    ("exploration_returns", "task_returns", "winner"),
    [
        pytest.param([0] * 9, [0] * 9, None, id="tie"),
        pytest.param([0, 2] * 4, [1, 3] * 4, None, id="1.8_standard_errors"),
        pytest.param([0, 2] * 6, [1, 3] * 6, TASK, id="2.2_standard_errors"),
        pytest.param([1, 3] * 6, [0, 2] * 6, EXPLORATION, id="minus_2.2_standard_errors"),
        pytest.param([0, 0], [1e9], None, id="three_episodes"),
    ],
)
def test_the_chosen_head_changes_only_on_clear_evidence(exploration_returns, task_returns, winner, current):
    expected = current if winner is None else winner
    assert make_bandit(exploration_returns, task_returns).choose_head(current, min_z_score=2) == expected


def test_a_heads_results_decay_with_the_other_heads_episodes():
    bandit = make_bandit([0] * 10, [1] * 10)
    for _ in range(60):
        bandit.observe(np.array([TASK]), np.ones(1), np.ones(1), window=30)
    assert bandit.counts[EXPLORATION] == pytest.approx(10 * math.exp(-2))
    assert bandit.means.tolist() == [0, 1]
