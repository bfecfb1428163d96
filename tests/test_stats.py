"""Running statistics agree with their definitions."""

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_kindle.stats import RunningMoments, track_mean


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any), st.sampled_from([0, 1e8]))
def test_moments_do_not_depend_on_how_values_are_batched_or_on_their_offset(sizes, offset):
    values, moments = np.random.default_rng(0).normal(size=(sum(sizes), 2)), RunningMoments(2)
    for batch in th.from_numpy(values + offset).split(sizes):
        moments.update(batch)
    assert moments.mean.numpy() - offset == pytest.approx(values.mean(0), abs=1e-6)
    assert moments.variance.numpy() == pytest.approx(values.var(0), abs=1e-6)


def test_a_full_window_gives_a_batch_its_share_of_the_window():
    moments = RunningMoments()
    moments.update(th.zeros(1000), window=100)
    moments.update(th.ones(25), window=100)
    assert [float(moments.mean), float(moments.variance)] == pytest.approx([0.25, 0.25 * 0.75])


def test_an_element_with_no_new_values_stays_as_it_is():
    moments = RunningMoments(2)
    moments.merge(th.tensor([3.0, 5.0]), 1.0, th.tensor([0.0, 4.0]))
    assert (moments.mean.tolist(), moments.count.tolist()) == ([0, 5], [0, 4])


def test_a_tracked_mean_is_plain_within_its_window_and_exponential_after():
    tracker = np.zeros(2)
    for value in (1.0, 2.0, 3.0, 6.0):
        track_mean(tracker, value, 1.0, 4.0)
    assert tracker[0] == pytest.approx(3)
    for _ in range(5):
        track_mean(tracker, 0.0, 1.0, 4.0)
    assert tracker[0] == pytest.approx(3 * 0.75**5)


def test_values_of_one_step_count_together_and_at_most_replace_the_window():
    tracker = np.array([1.0, 1.0])
    track_mean(tracker, 5.0, 3.0, 4.0)
    assert tracker.tolist() == [4, 4]
    track_mean(tracker, 9.0, 100.0, 4.0)
    assert tracker.tolist() == [9, 4]
