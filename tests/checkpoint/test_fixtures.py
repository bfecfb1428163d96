"""Files saved by each released format version open whole. Those of version 2 were written by 0.1.0 on Python 3.11."""

import json
import zipfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import differences, go_on, is_finite, reloaded, remembered, tiny, weights, whole_state
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_kindle import IntrinsicRewardCallback, IntrinsicRewardWrapper, Kindle, VecIntrinsicReward
from sb3_kindle.checkpoint import state
from sb3_kindle.config import EXPLORATION, HEAD_NAMES, TASK
from sb3_kindle.policies import KindlePolicy

FIXTURES = Path(__file__).parents[1] / "fixtures"
V2 = FIXTURES / "v2"
V3 = FIXTURES / "v3"
SMALL_TABLES = {"count_capacity": 256, "recent_window": 8, "reference_window": 32}


class Pixels(gym.Env):
    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Box(-1, 1, (2,))

    def _show(self):
        picture = np.zeros(self.observation_space.shape, np.uint8)
        picture[3 * self.t : 3 * self.t + 6] = 255
        return picture

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._show(), {}

    def step(self, action):
        self.t += 1
        return self._show(), float(action[0]), self.t == 10, False, {}


# For each model file, a constructor of each of its envs.
ENVS = {
    "v2/model": [lambda: "CartPole-v1", lambda: "Pendulum-v1"],
    "v2/life": [lambda: "CartPole-v1", lambda: "Taxi-v4", lambda: gym.make("Pendulum-v1", g=9.8125)],
    "v2/pixels": [Pixels],
    "v3/several_envs": [lambda: make_vec_env("CartPole-v1", 2), lambda: "Taxi-v4", lambda: "Pendulum-v1"],
    "v3/robot": [lambda: make_vec_env("Hopper-v5", 2)],
    "v3/pixels": [Pixels],
    "v3/memory": [lambda: make_vec_env("Pendulum-v1", 2)],
    "v3/rnd": [lambda: "MountainCar-v0"],
    "v3/sde": [lambda: "Pendulum-v1"],
}


def load_model(name, env=None, **keywords):
    return Kindle.load(FIXTURES / f"{name}.zip", env, device="cpu", **keywords)


def read_expected(name):
    """What the release that saved a file recorded of it."""
    version, key = name.split("/")
    return json.loads((FIXTURES / version / "expected.json").read_text())[key]


def draw_observations(space, seed):
    rng = np.random.default_rng(seed)
    if isinstance(space, spaces.Discrete):
        return rng.integers(space.n, size=8)
    shape = (8, *space.shape)
    return rng.integers(256, size=shape) if space.dtype == np.uint8 else rng.uniform(-1, 1, shape)


def measure_task(model, task, head):
    """The values that ``expected.json`` has for one env."""
    observations = draw_observations(task.spec.observation_space, task.number)
    masks = np.ones((8, task.adapter.actions.width), bool) if task.adapter.masked else None
    predict = partial(model.predict, deterministic=True, action_masks=masks, env=task.number, head=head)
    actions, memory = predict(observations)
    columns = ("observation", "next", "action", "env_reward")
    return {
        "actions": actions.ravel().tolist(),
        "next_actions": predict(observations[::-1], memory)[0].ravel().tolist(),
        "steps": task.steps,
        "visits": task.circuit.novelty.counts.sum(),
        "stored": len(task.buffer),
        "masked": task.adapter.masked,
        **{f"{name}_sum": remembered(model, name, task).sum(dtype=float) for name in columns},
    }


@pytest.mark.parametrize("name", [*ENVS, "v2/lambdas"])
def test_a_saved_model_has_the_same_actions_values_step_count_buffer_and_counts(name):
    model = load_model(name)
    expected = read_expected(name)
    for task, recorded in zip(model.tasks, expected["envs"], strict=True):
        # The old buffer had the drives' weighted sum in one or two columns.
        reward_sum = recorded.pop("reward_sum") + recorded.pop("curiosity_sum", 0)
        drive_sums = remembered(model, "drive_rewards", task).sum(0, dtype=float)
        assert drive_sums @ task.circuit.base_weights == pytest.approx(reward_sum, abs=1e-5), task.name
        for head in HEAD_NAMES:
            measured = measure_task(model, task, head)
            for key, value in recorded.items():
                assert measured[key] == pytest.approx(value, abs=1e-5), (task.name, head, key)
    zeros = model.policy.obs_to_tensor(np.zeros(model.observation_space.shape))[0]
    memory = th.zeros(1, model.policy.encoder.state_dim) if model.recurrent else None
    for head in (EXPLORATION, TASK):
        assert model.policy.predict_values(zeros, memory, head).item() == pytest.approx(expected["value"], abs=1e-5)
    if name.startswith("v3"):
        assert model.num_timesteps == expected["num_timesteps"]


def test_each_twin_and_head_of_a_saved_critic_has_the_same_q_values():
    expected = json.loads((V3 / "robot_critic.json").read_text())
    policy = load_model("v3/robot").policy
    critic = policy.adapter().critic
    rng = np.random.default_rng(0)
    latents = policy.encode(th.from_numpy(rng.uniform(-1, 1, (8, 11))).float())
    actions = th.from_numpy(rng.uniform(-1, 1, (8, 3))).float()
    for networks in (critic.online, critic.target):
        q_values = networks(latents, actions).movedim(1, -1).reshape(4, 8)
        assert q_values.tolist() == [pytest.approx(expected["standardized_q_values"], abs=1e-5)] * 4
    assert critic.returns.mean.tolist() == [expected["mean"]] * 2
    assert critic.returns.variance.tolist() == [expected["variance"]] * 2


@pytest.mark.parametrize("head", HEAD_NAMES)
def test_a_policy_that_was_saved_alone_has_the_same_actions(head):
    policy = KindlePolicy.load(V3 / "robot_policy.pt", "cpu")
    actions, _ = policy.predict(draw_observations(policy.observation_space, 0), deterministic=True, head=head)
    assert actions.ravel() == pytest.approx(read_expected("v3/robot")["envs"][0]["actions"], abs=1e-5)


def copy_comparable_state(model):
    """A migrated buffer has NaN for unknown values. Infinity replaces it, because NaN is not equal to itself."""
    model_state = whole_state(model)
    for task in model_state["life"]["tasks"]:
        for name in ("env_reward", "homeostatic_values"):
            task["buffer"]["columns"][name].nan_to_num_(nan=np.inf)
    return model_state


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ENVS)
def test_a_saved_model_knows_its_envs_again_and_learns_on_in_each(name):
    model = load_model(name, ENVS[name][-1]())
    for number, make in enumerate(ENVS[name]):
        before = weights(model)
        assert go_on(model.switch_env(make()), 64).diagnostics()["env_number"] == number
        assert is_finite(model) and not th.equal(weights(model), before)
    assert not differences(copy_comparable_state(model), copy_comparable_state(reloaded(model)))


def select_unchanged_moments(optimizer_state):
    """The state of the parameter groups whose shapes are the same in every version."""
    names = ("input", "encoder", "world_model", "credit", "value")
    groups = enumerate(optimizer_state["param_groups"])
    return [optimizer_state["state"][index] for index, group in groups if group["name"] in names]


@pytest.mark.parametrize("name", ["v2/life", "v3/robot"])
def test_a_saved_model_keeps_the_optimiser_state_of_its_unchanged_networks(name):
    with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
        expected = select_unchanged_moments(th.load(archive.open("policy.optimizer.pth")))
    assert len(expected) >= 4
    assert not differences(select_unchanged_moments(load_model(name).policy.optimizer.state_dict()), expected)


def test_a_saved_model_keeps_its_credit_history():
    model = load_model("v2/life", gym.make("Pendulum-v1", g=9.8125), force_reset=False)
    with zipfile.ZipFile(V2 / "life.zip") as archive:
        trail = th.load(archive.open("kindle_life.pt"))["state"]["trail"]["columns"]
    past = model.learner.state.history.past
    assert th.equal(past.features[..., :8], trail["latents"]) and th.equal(past.log_probs, trail["recalled2"])


def test_an_envs_keywords_are_not_carried_into_a_new_file(tmp_path):
    model = Kindle.load(V2 / "life.zip", device="cpu")
    assert [task.name for task in model.tasks] == ["CartPole-v1", "Taxi-v4", "Pendulum-v1"]
    assert "9.8125" not in repr([vars(task.spec) for task in model.tasks])


def test_a_function_that_another_python_saved_is_asked_for_again_rather_than_run():
    with pytest.raises(ValueError, match=r"homeostasis holds a function of Python 3\.11"):
        go_on(load_model("v2/lambdas", "CartPole-v1", learning_rate=1e-3), 32)
    model = load_model("v2/lambdas", "CartPole-v1")
    model.homeostasis = "auto"
    with pytest.raises(ValueError, match=r"learning_rate holds a function of Python 3\.11"):
        go_on(model, 32)
    model = Kindle.load(V2 / "lambdas.zip", "CartPole-v1", device="cpu", learning_rate=1e-3, homeostasis="auto")
    assert go_on(model, 32).diagnostics()["life_steps"] == 96


def test_the_weights_of_a_saved_model_can_be_set_in_a_new_one():
    saved = Kindle.load(V2 / "lambdas.zip", device="cpu")
    model = tiny(policy_kwargs=saved.policy_kwargs)
    model.set_parameters(V2 / "lambdas.zip", device="cpu")
    new_weights = model.policy.state_dict()
    assert not new_weights.pop("encoder.shortcut").any()  # a new model has one by default, and the file has none
    observations = th.from_numpy(draw_observations(model.observation_space, 0)).float()
    assert th.allclose(model.policy.encode(observations), saved.policy.encode(observations), atol=1e-3)
    changed = differences(new_weights, saved.policy.state_dict())
    absent_from_file = (".critic.", ".outcomes.", ".token_path.0.", "._extra_state")
    assert [path for path in changed if not any(part in path for part in absent_from_file)] == []


@pytest.mark.parametrize(("version", "key"), [("v2", "v3/v2_wrapper"), ("v3", "v3/wrapper")])
def test_a_saved_wrapper_has_the_same_step_count_counts_and_raw_drive_values(version, key):
    expected = read_expected(key)
    env = IntrinsicRewardWrapper(gym.make("CartPole-v1"), circuit_kwargs=SMALL_TABLES, seed=1)
    env.load(FIXTURES / version / "wrapper.pt")
    assert env.diagnostics()["life_steps"] == expected["life_steps"]
    assert env.reward_core.circuit.novelty.counts.sum() == expected["visits"]
    env.reset(seed=1)
    infos = [env.step(step % 2)[4] for step in range(8)]
    for name, values in expected["drives"].items():
        assert [info[name] for info in infos] == pytest.approx(values, abs=1e-5), name


@pytest.mark.parametrize("name", ["v2/ppo", "v3/ppo"])
def test_a_ppo_zip_gives_its_wrapper_back_and_learning_goes_on(name):
    expected = read_expected(name)
    env = VecIntrinsicReward(make_vec_env("CartPole-v1", 2), circuit_kwargs=SMALL_TABLES)
    PPO.load(FIXTURES / f"{name}.zip", env, device="cpu").learn(128, IntrinsicRewardCallback())
    assert env.diagnostics()["life_steps"] == expected["life_steps"] + 128
    assert env.reward_core.circuit.novelty.counts.sum() == expected["visits"] + 128


def test_format_version_1_is_refused_by_name_with_the_way_out(tmp_path, monkeypatch):
    env = IntrinsicRewardWrapper(gym.make("CartPole-v1"))
    with monkeypatch.context() as patch:
        patch.setattr(state, "FORMAT_VERSION", 1)
        tiny().save(tmp_path / "model.zip")
        env.save(tmp_path / "wrapper.pt")
    for load, name in ((Kindle.load, "model.zip"), (env.load, "wrapper.pt")):
        with pytest.raises(ValueError, match=r"format version 1.*0\.1\.0"):
            load(tmp_path / name)
