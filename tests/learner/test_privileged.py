"""Keys of an observation that only the critic reads."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from agent_tools import TASK_ONLY, go_on, is_finite, reloaded, tiny, weights
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from tensor_envs import Isaac, Nested

UNIT = spaces.Box(-1, 1, (1,))


class Lottery(gym.Env):
    """Each episode is one step, which pays the secret."""

    observation_space, action_space = spaces.Dict({"seen": UNIT, "secret": UNIT}), UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = {key: np.float32(self.np_random.choice([-1, 1], 1)) for key in self.observation_space}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(self.observation["secret"][0]), True, False, {}


def actions_for(model, **observation):
    return model.predict({key: np.float32([value]) for key, value in observation.items()}, deterministic=True)[0]


@pytest.mark.parametrize("settings", [{}, {"q_coef": 0, "replay_ratio": 0}, {"recurrent": True}], ids=str)
def test_the_value_learns_from_a_secret_that_the_actor_never_sees(settings):
    model = reloaded(tiny(Lottery(), privileged_keys=["secret"], **TASK_ONLY, **settings).learn(640), Lottery())
    batch, memory = {"seen": th.ones(2, 1), "secret": th.tensor([[-1.0], [1.0]])}, th.zeros(2, 128)
    low, high = model.policy.predict_values(batch, memory).flatten()
    assert high - low > model.policy.adapter().values.returns.std.max()
    assert actions_for(model, seen=1, secret=-1) == actions_for(model, seen=1, secret=1) == actions_for(model, seen=1)
    assert actions_for(model, seen=1) != actions_for(model, seen=-1)


def test_an_exported_actor_does_not_ask_for_it(tmp_path):
    model = tiny(Lottery(), privileged_keys="secret").learn(64)
    model.export(tmp_path / "actor.pt2")
    actions = th.export.load(tmp_path / "actor.pt2").module()(th.ones(3, 1))
    assert actions[0].item() == pytest.approx(actions_for(model, seen=1).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("env", "given", "hidden"),
    [(Isaac, None, ["critic"]), (Isaac, [], []), (Nested, None, []), (Nested, ["extra"], ["extra/x"])],
)
def test_an_env_may_name_them_and_the_keyword_wins(env, given, hidden):
    assert tiny(env(), privileged_keys=given).tasks.current.spec.privileged_keys == hidden


def test_a_later_env_need_not_have_them():
    model = tiny(Lottery(), privileged_keys=["secret"]).learn(64)
    before = weights(model.policy.adapter().privileged)
    assert is_finite(go_on(model.switch_env("Pendulum-v1"), 256))
    assert th.equal(weights(model.policy.adapter(0).privileged), before)


@pytest.mark.parametrize("given", [["secrets"], ["seen", "secret"], 3])
def test_keys_that_do_not_fit_are_refused(given):
    with pytest.raises(ValueError, match="privileged_keys="):
        tiny(Lottery(), privileged_keys=given)


def test_an_extractor_that_would_leak_them_is_refused():
    with pytest.raises(ValueError, match="would show the actor every key"):
        tiny(Lottery(), privileged_keys=["secret"], policy_kwargs={"features_extractor_class": CombinedExtractor})


def test_they_cannot_change():
    model = tiny(Lottery())
    with pytest.raises(ValueError, match="privileged_keys cannot change"):
        model.privileged_keys = ["secret"]
    with pytest.raises(ValueError, match="privileged_keys cannot change"):
        reloaded(model, privileged_keys=["secret"])


def test_an_ordinary_env_may_name_them():
    env = Lottery()
    env.privileged_keys = ["secret"]
    assert tiny(env).tasks.current.spec.privileged_keys == ["secret"]
