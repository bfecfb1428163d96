"""The circuit pays the same in NumPy and in tensors, on any device, and however many threads share its work."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import FunctionType

import numpy as np
import pytest
import torch as th
from circuit_steps import SPACES, assert_alike, life, new_circuit, placed, random_steps

from sb3_kindle.circuit import features, team

CPU, CUDA = th.device("cpu"), th.device("cuda", 0)


class Threads:
    """``team.py`` for Python's threads, which run far ahead of each other wherever a kernel does not wait."""

    N_MEMBERS = 3

    def __init__(self, n_teams):
        self.count, self.own, self.lock = n_teams, threading.local(), threading.Lock()
        self.barriers = [threading.Barrier(self.N_MEMBERS, timeout=20) for _ in range(n_teams)]
        self.values = np.zeros((n_teams, self.N_MEMBERS))
        self.relinked = cache(self.relinked)

    def n_teams(self):
        return self.count

    def teams(self, count):
        return range(self.own.team, count, self.count)

    def members(self, count):
        return range(self.own.member, count, self.N_MEMBERS)

    def everyone(self, count):
        return range(self.own.team * self.N_MEMBERS + self.own.member, count, self.count * self.N_MEMBERS)

    def leads(self):
        return self.own.member == 0

    def wait(self):
        self.barriers[self.own.team].wait()

    def team_sum(self, value):
        self.wait()
        self.values[self.own.team, self.own.member] = value
        self.wait()
        return self.values[self.own.team].sum()

    def add_to(self, *arguments):
        with self.lock:
            return team.add_to(*arguments)

    def raise_to(self, *arguments):
        with self.lock:
            team.raise_to(*arguments)

    def relinked(self, function):
        """Helpers that share no work stay compiled."""
        if function.__module__ == team.__name__:
            return getattr(self, function.__name__)
        named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        called = {name: self.relinked(value.py_func) for name, value in named.items() if hasattr(value, "py_func")}
        called = {name: value for name, value in called.items() if value is not None}
        return FunctionType(function.__code__, function.__globals__ | called) if called else None

    def launch(self, function, arguments):
        def run(number):
            self.own.team, self.own.member = divmod(number, self.N_MEMBERS)
            self.relinked(function)(*arguments)

        with ThreadPoolExecutor(n_threads := self.count * self.N_MEMBERS) as pool:
            list(pool.map(run, range(n_threads)))


@pytest.mark.parametrize("name", SPACES)
def test_tensors_are_paid_as_arrays_are_and_the_state_follows_them(name):
    assert_alike(life(SPACES[name], (40, 5), [CPU, None, CPU]), life(SPACES[name], (40, 5), [None] * 3))


@pytest.mark.filterwarnings("ignore:overflow")  # of hashes, in plain NumPy
@pytest.mark.parametrize("name", ["few reals", "many reals", "symbols"])
def test_many_threads_pay_what_one_does(name, monkeypatch):
    expected = life(SPACES[name], (12, 7), [None] * 2)

    def launch(function, arguments, many_teams):
        Threads(2 if many_teams else 1).launch(function, [a.numpy() if th.is_tensor(a) else a for a in arguments])

    monkeypatch.setattr(team, "_run_on_tensors", launch)
    assert_alike(life(SPACES[name], (12, 7), [CPU] * 2), expected)


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)])
def test_full_counts_of_features_are_halved(device):
    space, sizes = SPACES["few reals"], []
    for place in (None, device):
        circuit = new_circuit(space, 40)
        circuit.views["digest"].fields[0].features.counts[..., features.VISITS] = features.MOST_VISITS - 9
        circuit.compute_rewards(placed(random_steps(space, (8, 40)), place))
        sizes.append(circuit.state_dict()["views"]["digest"]["fields"][0]["features"]["counts"][..., features.VISITS])
    assert sizes[0].min() < 0.6 * features.MOST_VISITS < sizes[0].max() <= features.MOST_VISITS
    assert np.array_equal(*sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "n_envs"), [*((name, 5) for name in SPACES), ("few reals", 3000), ("symbols", 1500)])
def test_a_gpu_pays_what_the_host_does_and_the_same_each_time(name, n_envs):
    space, shape = SPACES[name], (40, n_envs)
    found, again = (life(space, shape, [CUDA, CUDA, None, CUDA]) for _ in range(2))
    assert_alike(found, life(space, shape, [None] * 4))
    assert np.array_equal(found[0][-1][0], again[0][-1][0])
