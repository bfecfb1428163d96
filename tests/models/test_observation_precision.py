"""An offset that float32 cannot resolve changes nothing in 64-bit observations."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_kindle import IntrinsicRewardWrapper, Kindle
from sb3_kindle.data.storage import FrameStore
from sb3_kindle.layout import Layout

OFFSET = 1_700_000_000
SETTINGS = {"n_steps": 64, "n_epochs": 1, "warmup_steps": 0, "seed": 0, "compile": False, "device": "cpu"}


class OffsetEnv(gym.Env):
    """Observes ``offset`` plus 0, 1, 2, 3, 0, ... in turn."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, offset, dtype=np.float64):
        self.observation_space = spaces.Box(-(2**40), 2**40, (1,), dtype)
        self.levels = (offset + np.arange(4)[:, None]).astype(dtype)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.levels[0], {}

    def step(self, action):
        self.step_count += 1
        return self.levels[self.step_count % 4], 0.0, False, False, {}


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_policy_input_does_not_depend_on_the_offset(dtype):
    latents = []
    for offset in (0, OFFSET):
        env = OffsetEnv(offset, dtype)
        model = Kindle("MlpPolicy", env, learning_rate=0, **SETTINGS).learn(128)
        latents.append(model.policy.encode(th.from_numpy(env.levels)).detach())
    assert th.pdist(latents[0]).min() > 0.1
    th.testing.assert_close(latents[1], latents[0], atol=1e-4, rtol=0)


def test_loaded_model_and_export_resolve_each_level(tmp_path):
    env = OffsetEnv(OFFSET)
    model = Kindle("MlpPolicy", env, **SETTINGS).learn(64)
    expected, _ = model.predict(env.levels, deterministic=True)
    assert len(np.unique(expected)) == 4

    stream = io.BytesIO()
    model.save(stream)
    stream.seek(0)
    loaded = Kindle.load(stream, device="cpu")
    np.testing.assert_array_equal(loaded.predict(env.levels, deterministic=True)[0], expected)
    buffer = loaded.tasks.current.buffer
    np.testing.assert_array_equal(buffer.observations(buffer.all_rows())[0], np.tile(env.levels, (16, 1)))

    model.export(tmp_path / "actor.pt2")
    actor = th.export.load(tmp_path / "actor.pt2").module()
    np.testing.assert_allclose(actor(th.from_numpy(env.levels)), expected, atol=1e-6)


@pytest.mark.parametrize("circuit_kwargs", [{}, {"novelty_on": [0]}, {"novelty_on": lambda observation: observation}])
def test_wrapper_novelty_does_not_depend_on_the_offset(circuit_kwargs):
    rewards = []
    for offset in (0, OFFSET):
        settings = {"surprise_weight": 0, "order_weight": 0, "seed": 0, "circuit_kwargs": circuit_kwargs}
        env = IntrinsicRewardWrapper(OffsetEnv(offset), **settings)
        env.reset()
        rewards.append([env.step(np.zeros(1, np.float32))[1] for _ in range(40)])
    assert np.ptp(rewards[0]) > 0
    np.testing.assert_allclose(rewards[1], rewards[0])


@pytest.mark.parametrize("offsets", [(OFFSET, OFFSET), (0, OFFSET), (OFFSET, 0)])
def test_float64_is_stored_in_4_bytes_and_the_latest_batch_keeps_its_precision(offsets):
    store = FrameStore(Layout(spaces.Box(-np.inf, np.inf, (1,), np.float64)).fields[0], th.device("cpu"))
    batches = [offset + th.linspace(0, 1, 50, dtype=th.float64)[:, None] for offset in offsets]
    indices = [store.add(batch, th.ones(50, dtype=th.bool), 1000) for batch in batches]
    assert store.plane_bytes == 4
    th.testing.assert_close(store[indices[1]], batches[1], atol=1e-6, rtol=0)
    th.testing.assert_close(store[indices[0]], batches[0], atol=1e-6 + 1e-7 * np.ptp(offsets), rtol=0)
