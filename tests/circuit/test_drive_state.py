"""Whatever a drive of one's own keeps is saved, in the algorithm and in a wrapper."""

import pickle
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from enum import Enum, IntEnum
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import differences, make_circuit, reloaded, step_values, tiny, whole_state
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Tally

from sb3_kindle import Drive, IntrinsicRewardWrapper
from sb3_kindle.checkpoint.state import read_sealed, seal, unseal


class Distil(Drive):
    """Trains a network, draws from four kinds of generator, and remembers each env's last value."""

    name = "distil"

    def setup(self, observation_space, rng):
        self.network = th.nn.Sequential(th.nn.Linear(4, 8), th.nn.Tanh(), th.nn.Linear(8, 1))
        self.gain = th.nn.Parameter(th.ones(()))
        self.optimizer = th.optim.Adam([*self.network.parameters(), self.gain], 0.01)
        self.schedule = th.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.9)
        self.numpy_generators, self.torch_generator = [rng, np.random.RandomState(0)], th.Generator().manual_seed(0)
        self.python_generator = random.Random(0)

    def set_copies(self, n_copies):
        self.last = th.zeros(n_copies)

    def read(self, steps):
        rows = []
        for observation in th.as_tensor(steps.observation):
            target = sum(generator.random() for generator in [*self.numpy_generators, self.python_generator])
            error = self.gain * self.network(observation)[:, 0] - target - th.rand((), generator=self.torch_generator)
            self.optimizer.zero_grad()
            error.square().mean().backward()
            self.optimizer.step()
            self.schedule.step()
            self.last = self.last / 2 + error.detach()
            rows.append(self.last)
        return th.stack(rows)


def test_a_run_with_a_learning_drive_resumes_exactly():
    model = tiny(make_vec_env("CartPole-v1", 2), n_steps=8, circuit_kwargs={"drives": [Distil()]}).learn(32)
    resumed = reloaded(model, pickle.loads(pickle.dumps(model.get_env())), force_reset=False)
    assert np.array_equal(*(step_values(each, 32, "reward_distil") for each in (model, resumed)))
    assert not differences(whole_state(model), whole_state(resumed))


def test_a_wrapper_with_a_learning_drive_resumes_exactly(tmp_path):
    first, second = (
        IntrinsicRewardWrapper(gym.make("CartPole-v1"), circuit_kwargs={"drives": [Distil()]}, seed=seed)
        for seed in (0, 1)
    )

    def play(env):
        env.reset(seed=0)
        return [env.step(t % 2)[4]["reward_distil"] for t in range(10)]

    play(first)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert play(first) == play(second)


def test_a_drives_state_for_each_env_follows_a_new_number_of_envs():
    model = tiny(n_steps=4, circuit_kwargs={"drives": [Distil()]}).learn(4)
    assert step_values(reloaded(model, make_vec_env("CartPole-v1", 3)), 12, "reward_distil").shape == (4, 3)


class Transition(NamedTuple):
    state: int
    action: int


@dataclass(frozen=True)
class Landmark:
    place: tuple


class Mood(Enum):
    CALM, BORED = "calm", "bored"


class Move(IntEnum):
    LEFT, RIGHT = 0, 1


def through_a_file(drive, tmp_path):
    th.save(seal("drive", drive.state_dict()), tmp_path / "state")
    fresh = Tally()
    fresh.load_state_dict(unseal("drive", read_sealed((tmp_path / "state").read_bytes(), "It"), "It"))
    return fresh


@pytest.mark.parametrize(
    "value",
    [
        deque([Transition(1, 2)], 5),
        [Landmark((1, 2))],
        SimpleNamespace(count=3),
        Mood.BORED,
        Move.RIGHT,
        Counter({(1, 2): 3, b"cell": 4}),
        {b"": 2**100, (): 1j},
        {(1, "a")},
    ],
    ids=repr,
)
def test_what_a_drive_gathers_comes_back_in_its_own_type(value, tmp_path):
    drive = Tally()
    drive.gathered = value
    assert repr(through_a_file(drive, tmp_path).gathered) == repr(value)


def test_keys_of_numpy_and_enum_types_still_find_their_entries(tmp_path):
    drive = Tally()
    drive.table = OrderedDict({Move.RIGHT: 1, (np.int64(2), np.float32(0.1)): 2})
    assert through_a_file(drive, tmp_path).table == drive.table


def test_a_default_dict_keeps_its_default():
    class Visits(Tally):
        def set_copies(self, n_copies):
            self.visits = [defaultdict(int) for _ in range(n_copies)]

    first, second = (make_circuit(spaces.Discrete(2), drives=[Visits()]) for _ in range(2))
    first.drives[-1].visits[0]["seen"] += 1
    second.load_state_dict(first.state_dict())
    assert [second.drives[-1].visits[0][key] for key in ("seen", "new")] == [1, 0]


def test_an_attribute_that_cannot_be_saved_is_named():
    drive = Tally()
    drive.lock = threading.Lock()
    with pytest.warns(UserWarning, match=r"Tally\.lock"):
        drive.state_dict()


def test_a_state_dict_that_could_not_be_loaded_does_not_replace_a_good_file(tmp_path):
    class Careless(Tally):
        def state_dict(self):
            return {"recent": deque()}

    tiny().save(tmp_path / "life")
    before = (tmp_path / "life.zip").read_bytes()
    with pytest.raises(ValueError, match="deque"):
        tiny(circuit_kwargs={"drives": [Careless()]}).save(tmp_path / "life")
    assert (tmp_path / "life.zip").read_bytes() == before
