"""A setting acts however and whenever it is given, or is refused by name."""

import numpy as np
import pytest
import torch as th
from agent_tools import (
    Watch,
    core_weights,
    differences,
    go_on,
    reloaded,
    remembered_transitions,
    step_values,
    tiny,
    weights,
    whole_state,
)
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Counter, Misery, Tally

SLOW = [{"name": "slow", "target": 0, "tolerance": 0.1, "index": 1}]
SETTINGS = {
    "learning_rate": lambda left: 1e-4,
    "n_steps": 16,
    "batch_size": 8,
    "gamma": 0.5,
    "gae_lambda": 0.1,
    "clip_range": 1e-4,
    "ent_coef": 1.0,
    "extrinsic_weight": 1.0,
    "homeostatic_weight": 0.0,
    "homeostasis": SLOW,
    "credit_horizon": 4,
    "buffer_size": 20,
    "learner_kwargs": {"trace_decay": 0.0},
    "circuit_kwargs": {"drives": [Tally()]},
}


@pytest.fixture(scope="module")
def usual():
    return weights(tiny().learn(64))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_acts_the_same_as_a_keyword_an_attribute_and_a_keyword_of_load(name, usual):
    setting, assigned = {name: SETTINGS[name]}, tiny()
    setattr(assigned, name, SETTINGS[name])
    models = [tiny(**setting), assigned, reloaded(tiny(), "CartPole-v1", **setting)]
    expected, *others = (weights(model.learn(64)) for model in models)
    assert not th.equal(expected, usual)
    assert [th.equal(expected, other) for other in others] == [True, True]


def test_a_rate_that_a_callback_assigns_holds_for_the_next_update():
    model = tiny()
    before = core_weights(model)
    model.learn(32, Watch(step=lambda callback: setattr(callback.model, "learning_rate", 0)))
    assert th.equal(core_weights(model), before)


def test_needs_that_a_callback_switches_on_are_paid_from_the_next_rollout():
    need = {"name": "two", "target": 2, "tolerance": 0.1, "scale": 1, "index": 0}  # the env shows 1
    model = tiny(Misery(varies=False), homeostasis=[need], homeostatic_weight=0)
    watch = Watch(
        step=lambda callback: setattr(callback.model, "homeostatic_weight", 1),
        rollout=lambda callback: callback.model.last_steps.columns["reward_homeo"].copy(),
    )
    model.learn(64, watch)
    assert np.array(watch.rollouts)[..., 0] == pytest.approx(np.array([[0] * 32, [-0.9] * 32]))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("use_sde", True, "use_sde"),
        ("policy_kwargs", {"latent_dim": 8}, "policy_kwargs"),
        ("gamma", 2, "gamma"),
        ("preset", "large", "preset"),
        ("learner_kwargs", {"trace_decay": 2}, "trace_decay"),
        ("device", "mps", "mps"),
        ("circuit_kwargs", {"recent_window": 8}, "recent_window"),
    ],
)
def test_a_refused_assignment_is_named_and_changes_nothing(name, value, cause, usual):
    model = tiny()
    with pytest.raises(ValueError, match=cause):
        setattr(model, name, value)
    assert th.equal(weights(model.learn(64)), usual)


def test_apples_gpu_is_refused_by_name():
    with pytest.raises(ValueError, match="device='mps'"):
        tiny(device="mps")
    with pytest.raises(ValueError, match="device='mps'"):
        reloaded(tiny(), device="mps")


def test_an_assigned_env_is_the_one_that_is_stepped():
    first = Counter()
    model = tiny(first).learn(32)
    count = first.count
    model.env = make_vec_env(Counter, 2)
    go_on(model, 64)
    assert (first.count, model.num_timesteps, remembered_transitions(model)) == (count, 96, Counter.TRANSITIONS)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_assigned_policy_is_the_one_that_is_trained(compiled):
    assigned, loaded, donor = tiny(), tiny(), tiny(seed=1).policy
    assigned.policy = th.compile(donor, backend="eager") if compiled else donor
    loaded.policy.load_state_dict(donor.state_dict())
    assert not differences(whole_state(assigned.learn(32)), whole_state(loaded.learn(32)))


def test_a_life_whose_drive_was_taken_away_can_be_loaded():
    model = tiny(circuit_kwargs={"drives": [Tally()]}).switch_env("Acrobot-v1")
    model.circuit_kwargs = {}
    assert "reward_tally" not in reloaded(model, "CartPole-v1").learn(32).diagnostics()


class Gain(Tally):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def read(self, steps):
        return self.gain * super().read(steps)


@pytest.mark.parametrize("how", ["in place", "assigned", "load"])
def test_a_drives_new_coefficient_acts_and_its_state_stays(how):
    drive = Gain(100)
    model = tiny(circuit_kwargs={"drives": [drive]}).learn(32)
    if how == "in place":
        drive.gain = 200
    elif how == "assigned":
        model.circuit_kwargs = {"drives": [Gain(200)]}
    else:
        model = reloaded(model, "CartPole-v1", circuit_kwargs={"drives": [Gain(200)]})
    assert step_values(model, 32, "reward_tally")[-1, 0] == pytest.approx(2 * 64)


def test_a_drive_of_another_class_replaces_the_one_of_its_name():
    model = tiny(circuit_kwargs={"drives": [Tally()]}).learn(32)
    model.circuit_kwargs = {"drives": [Gain(100)]}
    assert step_values(model, 32, "reward_tally")[-1, 0] == pytest.approx(32)
