"""``predict`` answers as the networks themselves do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from agent_tools import go_on, tiny
from torch import nn

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)


def _new_bias(model):
    model.policy.action_net.output.bias = nn.Parameter(th.full((64,), 0.3))


def _moved_bias(model):
    model.policy.action_net.output.bias.data = th.full((64,), 0.3)


CHANGES = {
    "learning": lambda model: go_on(model, 64),
    "a new parameter": _new_bias,
    "new memory": _moved_bias,
    "a new layer": lambda model: setattr(model.policy.encoder, "activation", nn.Tanh()),
    "a hook": lambda model: model.policy.encoder.register_forward_hook(lambda _, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_predict_follows_every_change_of_the_networks(change):
    model = tiny("Pendulum-v1").learn(32)
    before, _ = model.predict(OBSERVATIONS, deterministic=True)
    change(model)
    after, _ = model.predict(OBSERVATIONS, deterministic=True)
    assert after != pytest.approx(before, abs=1e-4)
    assert after == pytest.approx(model.policy.actor()(th.from_numpy(OBSERVATIONS)).detach().numpy(), abs=1e-5)


def test_any_batch_size_and_any_thread_gets_its_own_answer():
    model = tiny("Pendulum-v1").learn(32)
    batches = [np.resize(OBSERVATIONS, (size, 3)) * size / 20 for size in [*range(1, 20), 500] * 5]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda batch: model.predict(batch, deterministic=True)[0], batches))
    for batch, actions in zip(batches, answers, strict=True):
        assert actions == pytest.approx(model.policy.actor()(th.from_numpy(batch)).detach().numpy(), abs=1e-5)
