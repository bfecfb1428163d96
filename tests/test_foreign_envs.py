"""Subprocesses, simulators that step all their envs as one, and other people's VecEnvs."""

from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from agent_tools import remembered, remembered_transitions, step_values, tiny
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize
from toy_envs import Counter

from sb3_kindle import HomeostaticVariable, IntrinsicRewardWrapper, VecIntrinsicReward, VectorIntrinsicReward

BATCHES = {
    "dummy": DummyVecEnv,
    "subprocess": partial(SubprocVecEnv, start_method="fork"),
    "async": partial(AsyncVectorEnv, context="fork", autoreset_mode=AutoresetMode.SAME_STEP),
}
# Counter shows 0 to 5, of which this band holds 0 and 1.
LOW_COUNT, DEVIATIONS = {"name": "count", "target": 0, "tolerance": 1}, [0, 0, -1, -2, -3, -4]


class Thirsty(Counter):
    def __init__(self, tolerance):
        super().__init__()
        self.homeostatic_variables = [HomeostaticVariable("count", 0, tolerance, 1, read=lambda _: self.count)]


@pytest.mark.parametrize("batch", BATCHES)
def test_each_env_is_read_against_its_own_band_before_its_reset(batch):
    with closing(BATCHES[batch]([partial(Thirsty, 1), partial(Thirsty, 3)])) as env:
        paid = step_values(tiny(env), 64, "reward_homeo")
    assert paid[:6].T.tolist() == [DEVIATIONS, [0, 0, 0, 0, -1, -2]]


def test_needs_that_a_wrapper_round_all_envs_declares_are_found():
    env = VecMonitor(DummyVecEnv([Counter]))
    env.homeostatic_variables = [LOW_COUNT | {"index": 0}]
    assert step_values(tiny(env), 32, "reward_homeo")[:6, 0].tolist() == DEVIATIONS


class Extras(gym.vector.VectorWrapper):
    def step(self, actions):
        *outcome, infos = self.env.step(actions)
        return *outcome, infos | {"seconds": 0.1, 7: "text", "log": {"mean": np.float32(1)}, "three": [1, 2, 3]}


@pytest.mark.parametrize("wrapper", [Extras, gym.wrappers.vector.DictInfoToList])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_any_form_of_infos_is_read(wrapper, mode):
    env = wrapper(SyncVectorEnv([Counter] * 2, autoreset_mode=mode))
    model = tiny(env, homeostasis=[LOW_COUNT | {"info_key": "count"}])
    assert step_values(model, 64, "reward_homeo")[:6, 1].tolist() == DEVIATIONS
    assert remembered_transitions(model) == Counter.TRANSITIONS


def test_no_spare_env_is_made():
    made = []
    tiny(SyncVectorEnv([lambda: made.append(1) or Counter()] * 2)).learn(64)
    assert len(made) == 2


def test_supersuits_agents_learn_true_transitions_within_each_episodes_own_masks():
    supersuit, pettingzoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")

    class Team(pettingzoo.ParallelEnv):
        def __init__(self):
            self.metadata, self.render_mode, self.possible_agents = {}, None, ["a", "b"]
            self.envs, self.legal = {agent: Counter() for agent in self.possible_agents}, 0

        def observation_space(self, agent):
            return self.envs[agent].observation_space

        def action_space(self, agent):
            return spaces.Discrete(2)

        def _infos(self):
            return {agent: {"action_mask": np.eye(2)[self.legal]} for agent in self.envs}

        def reset(self, seed=None, options=None):
            self.agents, self.legal = list(self.envs), 1 - self.legal
            return {agent: env.reset()[0] for agent, env in self.envs.items()}, self._infos()

        def step(self, actions):
            assert set(actions.values()) == {self.legal}
            columns = list(zip(*(env.step(0) for env in self.envs.values()), strict=True))
            return *(dict(zip(self.envs, column, strict=True)) for column in columns[:4]), self._infos()

    agents = supersuit.pettingzoo_env_to_vec_env_v1(Team())
    env = VecMonitor(supersuit.concat_vec_envs_v1(agents, 2, base_class="stable_baselines3"))
    model = tiny(env, seed=None).learn(128)
    assert remembered_transitions(model) == Counter.TRANSITIONS
    assert {episode["l"] for episode in model.ep_info_buffer} == {6}


class EngineEnv(VecEnv):
    """Two counters that reset inside ``step_wait``, report no last observation, and share one info."""

    def __init__(self):
        self.counts = np.zeros((2, 1), np.float32)
        super().__init__(2, spaces.Box(0, 9, (1,)), spaces.Discrete(2))

    def reset(self):
        self.counts[:, 0] = [0, 1]
        return self.counts

    def step_async(self, actions):
        self.counts += 1

    def step_wait(self):
        dones = self.counts[:, 0] == 4
        self.counts[dones] = 0
        return self.counts, np.ones(2), dones, [{}] * 2

    def get_attr(self, attr_name, indices=None):
        return [getattr(SimpleNamespace(render_mode=None), attr_name)] * 2

    def raise_not_implemented(self, *arguments, **keywords):
        raise NotImplementedError

    set_attr = env_method = env_is_wrapped = close = raise_not_implemented


class MonitorableEngineEnv(EngineEnv):
    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False, False]


# The last observation before each reset is 3, and it stands in for the missing 4.
ENGINE_DEVIATIONS = [[0, -1, -2, -2, 0], [-1, -2, -2, 0, -1]]
ENGINE_STACKS = {"plain": VecMonitor, "normalised": VecNormalize, "stacked": partial(VecFrameStack, n_stack=2)}


@pytest.mark.filterwarnings("ignore:VecFrameStack wrapping")
@pytest.mark.parametrize("stack", ENGINE_STACKS)
def test_the_agent_reads_the_previous_observation_if_the_last_one_is_missing(stack):
    model = tiny(ENGINE_STACKS[stack](MonitorableEngineEnv()), homeostasis=[LOW_COUNT | {"index": 0}])
    assert step_values(model, 64, "reward_homeo")[:5].T.tolist() == ENGINE_DEVIATIONS
    observed = remembered(model, "observed")
    assert observed.sum() == 48
    assert (observed != remembered(model, "terminated")).all()


@pytest.mark.parametrize("make_env", [MonitorableEngineEnv, EngineEnv])
def test_the_wrapper_reads_the_previous_observation_if_the_last_one_is_missing(make_env):
    env = VecIntrinsicReward(make_env(), homeostasis=[LOW_COUNT | {"index": 0}], seed=0)
    env.reset()
    steps = [env.step(np.zeros(2, int)) for _ in range(5)]
    assert [[infos[index]["reward_homeo"] for *_, infos in steps] for index in (0, 1)] == ENGINE_DEVIATIONS
    assert steps[3][3][0]["reward_surprise"] == 0


class GameAdapter(gym.Env):
    """As with PettingZoo's wrappers, ``unwrapped`` is a game of another API, which has no ``spec``."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)
    homeostatic_variables = (LOW_COUNT | {"read": lambda observation: observation[0]},)

    def __init__(self):
        counter = Counter()
        self.game = SimpleNamespace(restart=counter.reset, play=counter.step)

    @property
    def unwrapped(self):
        return self.game

    def reset(self, *, seed=None, options=None):
        return self.game.restart()

    def step(self, action):
        return self.game.play(action)


@pytest.mark.parametrize("batch", BATCHES)
def test_the_agent_trains_on_an_adapter_whose_unwrapped_env_has_no_spec(batch):
    with closing(BATCHES[batch]([GameAdapter])) as env:
        assert step_values(tiny(env), 32, "reward_homeo")[:6, 0].tolist() == DEVIATIONS


def test_each_wrapper_reads_an_adapter_whose_unwrapped_env_has_no_spec():
    class PlainAdapter(GameAdapter):
        homeostatic_variables = None

    single = IntrinsicRewardWrapper(PlainAdapter())
    vec = VecIntrinsicReward(DummyVecEnv([PlainAdapter]))
    vector = VectorIntrinsicReward(SyncVectorEnv([PlainAdapter]))
    for env in (single, vec, vector):
        env.reset()
        assert env.step(np.zeros(1, int))[0].item() == 0
        assert env.diagnostics()["life_steps"] == 1
