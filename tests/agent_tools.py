"""Tiny agents, and ways to look at them."""

import io
from copy import deepcopy

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_kindle import Kindle, Steps
from sb3_kindle.circuit import RewardCircuit
from sb3_kindle.config import CircuitConfig

TINY = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "warmup_steps": 0, "buffer_size": 512, "learning_rate": 2e-3}
DRIVE_WEIGHTS = ("surprise_weight", "novelty_weight", "homeostatic_weight", "order_weight")
NO_DRIVES = dict.fromkeys(DRIVE_WEIGHTS, 0.0)
TASK_ONLY = NO_DRIVES | {"extrinsic_weight": 1.0}


def tiny(env="CartPole-v1", policy="MlpPolicy", **settings):
    return Kindle(policy, env, **(TINY | {"seed": 0, "compile": False, "device": "cpu"} | settings))


def go_on(model, steps, callback=None):
    return model.learn(steps, callback, reset_num_timesteps=False)


def weights(module):
    """All parameters of a module, or of a model's policy, as one vector."""
    return th.cat([parameter.detach().flatten() for parameter in getattr(module, "policy", module).parameters()])


def core_weights(model):
    """The weights that all envs share. Unlike an adapter's, only a gradient changes them."""
    return th.cat([weights(module) for name, module in model.policy.named_children() if name != "adapters"])


def whole_state(model):
    policy = model.policy
    return deepcopy(
        {"policy": policy.state_dict(), "optimizer": policy.optimizer.state_dict(), "life": model.learner.state_dict()}
    )


def differences(left, right, path=""):
    """The paths at which two nested states are not bit for bit the same."""
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        left, right = dict(enumerate(left)), dict(enumerate(right))
    if isinstance(left, dict) and isinstance(right, dict):
        if left.keys() != right.keys():
            return [f"{path} (keys)"]
        return [found for key in left for found in differences(left[key], right[key], f"{path}/{key}")]
    return [] if np.array_equal(left, right) else [path]


def is_finite(model):
    numbers = [value for value in model.diagnostics().values() if isinstance(value, (int, float))]
    return bool(np.isfinite(numbers).all() and weights(model).isfinite().all())


def reloaded(model, env=None, exclude=None, **keywords):
    stream = io.BytesIO()
    model.save(stream, exclude=exclude)
    stream.seek(0)
    return Kindle.load(stream, env, **({"device": "cpu"} | keywords))


def remembered(model, column, task=None):
    """A column of the experience buffer, env by env. Of ``observation`` and ``next`` it is the first field."""
    buffer = (task or model.tasks.current).buffer
    rows = buffer.all_rows()
    return (
        buffer.observations(rows, column)[0] if column in ("observation", "next") else buffer.column(column, rows)
    ).numpy(force=True)


def remembered_transitions(model):
    """The pairs of first observation values in the experience buffer."""
    return set(zip(*(remembered(model, name)[:, 0].tolist() for name in ("observation", "next")), strict=True))


class Watch(BaseCallback):
    """Keeps what one function returns at each step, and another at each rollout's end. Both get the callback."""

    def __init__(self, step=None, rollout=None, stop_at=None):
        super().__init__()
        self.read_step, self.read_rollout, self.stop_at = step, rollout, stop_at
        self.steps, self.rollouts = [], []

    def _on_step(self):
        if self.read_step:
            self.steps.append(self.read_step(self))
        return self.n_calls != self.stop_at

    def _on_rollout_end(self):
        if self.read_rollout:
            self.rollouts.append(self.read_rollout(self))


def step_values(model, steps, key):
    """Go on for some steps, and return one diagnostic for each of them, shape ``(T, N)``."""
    watch = Watch(rollout=lambda callback: callback.model.last_steps.columns[key].copy())
    go_on(model, steps, watch)
    return np.concatenate(watch.rollouts)


def make_circuit(space, variables=(), n_envs=1, seed=0, **settings):
    config = CircuitConfig(**(dict.fromkeys(DRIVE_WEIGHTS, 1.0) | settings))
    return RewardCircuit(space, list(variables), config, n_envs=n_envs, latent_dim=4, seed=seed)


def make_steps(observation, **given):
    """Steps of one endless episode that lead to an array of observations, shape ``(T, N, ...)``."""
    shape = observation.shape[:2]
    usual = {
        "action": np.zeros(shape, np.int64),
        "first": np.zeros(shape, bool),
        "terminated": np.zeros(shape, bool),
        "valid": np.ones(shape, bool),
        "needs": np.zeros((*shape, 0)),
        "error": np.zeros(shape),
        "expected_error": np.zeros(shape),
    }
    return Steps(observation=observation, **(usual | given))
