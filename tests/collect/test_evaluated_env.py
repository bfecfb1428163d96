"""Under ``evaluate_policy``, ``predict`` uses the adapter and the masks of the evaluated env."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_kindle import Kindle

SETTINGS = {"n_steps": 32, "n_epochs": 1, "seed": 0, "compile": False, "device": "cpu"}
OBSERVATION = np.ones(1, np.float32)


class EchoEnv(gym.Env):
    """An episode has one step, whose reward is the action."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, level=0):
        self.level = level

    def reset(self, *, seed=None, options=None):
        return OBSERVATION, {}

    def step(self, action):
        return OBSERVATION, float(np.sum(action)), True, False, {}


class MaskedEchoEnv(EchoEnv):
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.array([False, False, True])


def evaluate_model(model, env):
    return evaluate_policy(model, Monitor(env), n_eval_episodes=2)[0]


def test_known_env_uses_its_own_adapter_and_an_unknown_env_the_current_one():
    model = Kindle("MlpPolicy", EchoEnv(0), **SETTINGS).switch_env(EchoEnv(1))
    actions = [model.predict(OBSERVATION, deterministic=True, env=number)[0].item() for number in (0, 1)]
    assert abs(actions[0] - actions[1]) > 1e-4
    returns = [evaluate_model(model, EchoEnv(level)) for level in (0, 1, 2)]
    assert returns == pytest.approx([actions[0], actions[1], actions[1]], abs=1e-6)


def test_env_that_matches_several_earlier_tasks_is_refused():
    model = Kindle("MlpPolicy", EchoEnv(0), **SETTINGS).switch_env(EchoEnv(0), name="again").switch_env(EchoEnv(1))
    with pytest.raises(ValueError, match=r"'EchoEnv', 'again'.*switch_env"):
        evaluate_model(model, EchoEnv(0))


@pytest.mark.parametrize("route", ["dict", "zip", "policy"])
def test_restored_masked_policy_needs_masks(route, tmp_path):
    trained = Kindle("MlpPolicy", MaskedEchoEnv(), **SETTINGS).learn(32)
    restored = Kindle("MlpPolicy", MaskedEchoEnv(), **SETTINGS)
    path = tmp_path / "saved.zip"
    if route == "dict":
        restored.set_parameters(trained.get_parameters())
    elif route == "zip":
        trained.save(path)
        restored.set_parameters(path)
    else:
        trained.policy.save(path)
        restored = type(trained.policy).load(path, device="cpu")
    with pytest.raises(ValueError, match="action_masks"):
        restored.predict(OBSERVATION)
    assert restored.predict(OBSERVATION, action_masks=np.array([False, True, False]))[0] == 1
