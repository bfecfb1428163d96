"""The experience buffer gives back exactly what it was given, and stores a frame once."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import differences, go_on, reloaded, tiny, whole_state
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from toy_envs import Noise

from sb3_kindle import config
from sb3_kindle.data.replay import ReplayBuffer
from sb3_kindle.layout import Layout

FRAME = spaces.Box(0, 255, (36, 36, 1), np.uint8)


def add_runs(buffer, lengths, shape, shift, rng):
    """Add runs of steps whose observations move on by ``shift`` planes, and return their (observation, next) pairs."""
    pairs = []
    for length in lengths:
        stream = th.from_numpy(rng.integers(256, size=(shape[0] + shift * length, *shape[1:]), dtype=np.uint8))
        states, rows = stream.unfold(0, shape[0], shift).movedim(-1, 1), th.arange(length)
        columns = {name: ring.rows.new_zeros(length, *ring.rows.shape[1:]) for name, ring in buffer.columns.items()}
        buffer.add([states], rows, rows + 1, columns)
        pairs += pairwise(states)
    return pairs


def held_pairs(buffer):
    return list(
        zip(*(buffer.observations(buffer.all_rows(), kind)[0] for kind in ("observation", "next")), strict=True)
    )


def make_buffer(shape, capacity, most_bytes=2**40):
    buffer = ReplayBuffer(Layout(spaces.Box(0, 255, shape, np.uint8)), 1, th.device("cpu"))
    buffer.resize(capacity, most_bytes)
    return buffer


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=9),
    st.sampled_from([((4, 5, 5), 1), ((4, 5, 5), 4), ((6, 7, 7), 3), ((2, 5, 5, 3), 1), ((7,), 7)]),
    st.integers(12, 60),
    st.sampled_from([1500, 2**40]),
)
def test_the_buffer_holds_the_latest_steps_exactly_and_within_its_limits(lengths, stacking, capacity, most_bytes):
    buffer = make_buffer(stacking[0], capacity, most_bytes)
    pairs = add_runs(buffer, lengths, *stacking, np.random.default_rng(0))
    assert len(buffer) == min(len(pairs), capacity) or (most_bytes == 1500 and 0 < len(buffer) < capacity)
    assert not differences(held_pairs(buffer), pairs[-len(buffer) :])
    assert buffer.stores[0].planes.rows.nbytes <= most_bytes
    twin = make_buffer(stacking[0], capacity, most_bytes)
    twin.load_state_dict(buffer.state_dict())
    assert not differences(held_pairs(twin), held_pairs(buffer))


@given(st.integers(1, 400))
def test_a_buffer_that_shrinks_keeps_true_steps_from_its_whole_past_and_knows_which_follow_on(capacity):
    buffer = make_buffer((4, 5, 5), 500)
    pairs = add_runs(buffer, [50] * 10, (4, 5, 5), 1, np.random.default_rng(0))
    buffer.resize(capacity, 2**40)
    ages = {(now.numpy().tobytes(), after.numpy().tobytes()): age for age, (now, after) in enumerate(pairs)}
    kept = np.array([ages[now.numpy().tobytes(), after.numpy().tobytes()] for now, after in held_pairs(buffer)])
    assert len(set(kept)) == capacity and kept[-1] + 1 >= 500 - max(500 / capacity, 50)
    assert buffer.column("continues", buffer.all_rows())[:-1].tolist() == list(
        (np.diff(kept) == 1) & (kept[1:] % 50 > 0)
    )


def test_rows_are_consecutive_steps_exactly_where_they_are_marked_as_continuing():
    buffer = tiny(make_vec_env(Noise, 3)).learn(192).tasks.current.buffer
    rows = buffer.all_rows()
    led_to, began = buffer.observations(rows[:-1], "next")[0], buffer.observations(rows[1:])[0]
    continues = buffer.column("continues", rows[:-1])
    assert th.equal((led_to == began).all(1), continues) and 0.7 < continues.float().mean() < 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecFrameStack(make_vec_env(lambda: Noise(FRAME, lengths=(99,)), 2), 4),
        lambda: gym.wrappers.FrameStackObservation(Noise(FRAME, lengths=(99,)), 4),
    ],
    ids=["vec", "gymnasium"],
)
def test_a_stacked_frame_is_stored_once(make):
    model = tiny(make(), "CnnPolicy", n_epochs=1).learn(64)
    (planes,) = model.tasks.current.buffer.state_dict()["planes"]
    # Each env's rollout of 32 steps opens with a whole stack.
    assert planes.dtype == th.uint8 and planes.nbytes == 36 * 36 * (64 + 2 * 4)
    assert not differences(whole_state(model), whole_state(reloaded(model)))


def test_the_default_buffer_holds_50_000_steps_of_atari():
    model = tiny(Noise(spaces.Box(0, 255, (4, 84, 84), np.uint8)), "CnnPolicy", buffer_size=None)
    assert model.diagnostics()["buffer_capacity"] >= 50_000


def test_the_default_buffer_keeps_to_its_bytes_where_frames_do_not_overlap(monkeypatch):
    monkeypatch.setattr(config, "BUFFER_BYTES", 40 * 4 * 36 * 36)
    model = go_on(tiny(Noise(spaces.Box(0, 255, (4, 36, 36), np.uint8)), "CnnPolicy", buffer_size=None, n_epochs=1), 96)
    assert 30 <= model.diagnostics()["buffer_len"] < 40


def test_credit_goes_to_the_step_with_its_serial_number_unless_that_is_no_longer_held():
    buffer = make_buffer((7,), capacity=4)
    add_runs(buffer, [3, 3], (7,), 7, np.random.default_rng(0))  # holds the serial numbers 2 to 5
    buffer.add_credit(th.tensor([-1, 1, 2, 5, 5]), th.tensor([1.0, 2.0, 4.0, 8.0, 16.0]))
    assert buffer.column("credit", buffer.all_rows()).tolist() == [4, 0, 0, 24]


def test_credit_goes_to_no_other_step_after_the_buffer_has_shrunk():
    buffer = make_buffer((7,), capacity=8)
    pairs = add_runs(buffer, [8], (7,), 7, np.random.default_rng(0))
    buffer.resize(4, 2**40)
    buffer.add_credit(th.arange(8), 1.0 + th.arange(8))
    serial_numbers = {observation.numpy().tobytes(): index for index, (observation, _) in enumerate(pairs)}
    for (observation, _), credit in zip(held_pairs(buffer), buffer.column("credit", buffer.all_rows()), strict=True):
        assert credit in (0, 1 + serial_numbers[observation.numpy().tobytes()])
