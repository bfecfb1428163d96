import json

import numpy as np
import pytest
from agent_tools import Watch, go_on, reloaded, step_values, tiny
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Counter, Tally

from sb3_kindle.config import HEAD_NAMES

DRIVES = {"reward_surprise", "reward_novelty", "reward_homeo", "reward_order"}
KEYS = {
    *DRIVES,
    *(f"loss_{name}" for name in ("world_model", "policy", "credit", "replay")),
    *(f"grad_norm_{name}" for name in ("encoder", "world_model", "credit", "policy", "value")),
    *("reward_mean", "h_eff", "policy_entropy", "repr_drift", "buffer_len"),
}


@pytest.fixture(scope="module")
def trained():
    settings = {"circuit_kwargs": {"recent_window": 8, "reference_window": 32}, "policy_kwargs": {"drift_interval": 64}}
    return tiny(make_vec_env("Kindle/GridWorld-v0", 2), n_epochs=5, **settings).learn(320, log_interval=None)


def test_diagnostics_are_complete_and_ready_for_json_at_any_step():
    model, watch = tiny(), Watch(step=lambda callback: callback.model.diagnostics())
    reports = [model.diagnostics(), model.learn(64, watch).diagnostics(), *watch.steps]
    for report in reports:
        assert json.loads(json.dumps(report, allow_nan=False)) == report
        assert report.keys() == reports[0].keys() >= KEYS


def test_every_diagnostic_is_measured_in_training(trained):
    assert [key for key in KEYS if trained.diagnostics()[key] == 0] == []


def test_the_logger_holds_the_same_values(trained):
    logged = trained.logger.name_to_value
    assert {key: logged.get(f"kindle/{key}") for key in KEYS} == {key: trained.diagnostics()[key] for key in KEYS}


@pytest.mark.parametrize("key", sorted(DRIVES))
def test_each_drive_is_finite_varies_over_steps_and_is_reported_as_its_mean(trained, key):
    values = trained.last_steps.columns[key]
    assert values.shape == (32, 2)
    assert 0 < values.std() < np.inf
    assert trained.diagnostics()[key] == pytest.approx(values.mean())


def test_buffer_len_grows_up_to_the_capacity():
    model = tiny(buffer_size=80)
    assert [go_on(model, 32).diagnostics()["buffer_len"] for _ in range(4)] == [32, 64, 80, 80]


def test_a_newborn_policy_is_close_to_uniform():
    assert tiny("Kindle/GridWorld-v0").learn(32).diagnostics()["policy_entropy"] == pytest.approx(np.log(4), abs=0.01)


@pytest.mark.parametrize("drive", [Tally(0.5), {"toy_envs.Tally": {"weight": 0.5}}], ids=["instance", "yaml"])
def test_a_users_drive_is_paid_logged_and_saved(drive):
    plain, model = tiny(), tiny(circuit_kwargs={"drives": [drive]})
    extra = step_values(model, 32, "reward_mean") - step_values(plain, 32, "reward_mean")
    # Each value n / 100 is paid less the mean of those before it, n / 200.
    assert extra[1:, 0] == pytest.approx(0.5 * np.arange(2, 33) / 200)
    model.learn(32, log_interval=None)
    assert model.logger.name_to_value["kindle/reward_tally"] == pytest.approx(0.485)
    assert step_values(reloaded(model, "CartPole-v1"), 32, "reward_tally")[0, 0] == pytest.approx(0.65)


@pytest.mark.parametrize(
    ("settings", "played_head", "idle_head"),
    [
        ({}, "exploration", "task"),
        ({"extrinsic_weight": 1, "q_coef": 0}, "exploration", "task"),
        ({"extrinsic_weight": 1, "exploration_fraction": 1}, "exploration", "task"),
        ({"extrinsic_weight": 3, "exploration_fraction": 0}, "task", "exploration"),
    ],
)
def test_a_head_that_plays_alone_is_chosen_and_has_the_envs_return(settings, played_head, idle_head):
    model = tiny(make_vec_env(Counter), **settings).learn(32, log_interval=None)
    expected = {
        f"return_{played_head}": 6,
        f"return_{idle_head}": 0,
        "exploration_fraction": float(played_head == "exploration"),
        "extrinsic_weight": settings.get("extrinsic_weight", 0),
    }
    assert {key: model.diagnostics()[key] for key in expected} == expected
    assert {key: model.logger.name_to_value[f"kindle/{key}"] for key in expected} == expected
    assert model.diagnostics()["chosen_head"] == played_head


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ["exploration"]), ({"extrinsic_weight": 1}, ["exploration", "task"]), ({"ent_coef": 0.01}, [])],
)
def test_the_temperature_is_tuned_for_each_head_that_learns_unless_ent_coef_is_given(settings, expected):
    model = tiny(**settings)
    before = model.diagnostics()
    after = model.learn(32).diagnostics()
    assert [head for head in HEAD_NAMES if after[f"temperature_{head}"] != before[f"temperature_{head}"]] == expected
