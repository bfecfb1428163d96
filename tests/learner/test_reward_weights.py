import numpy as np
import pytest
from agent_tools import go_on, reloaded, tiny
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Tally

from sb3_kindle.circuit.drive_weights import DriveWeights, alignment_gradient
from sb3_kindle.config import LARGEST_WEIGHT_MOVE, MOST_WEIGHT_FACTOR, WEIGHT_RATE

BAD = {"surprise_weight": 0.007, "novelty_weight": 0.007, "homeostatic_weight": 0.0002, "order_weight": 0.007}
NAMES = ("surprise", "novelty", "homeo", "order")


def drive_weights(model):
    return np.array([model.diagnostics()[f"weight_{name}"] for name in NAMES])


def hungry(**settings):
    return tiny(make_vec_env("Kindle/GridWorld-v0", 4), **BAD | {"learn_reward_weights": True} | settings)


@given(
    st.lists(st.sampled_from([0, 1e-6, 0.001, 0.01, 5]), min_size=4, max_size=4),
    st.integers(1, 10**6),
    st.integers(0, 99),
)
def test_weights_keep_their_sum_and_bounds_and_move_slowly_whatever_the_gradient(base, n_steps, seed):
    base, record = np.array(base, float), DriveWeights()
    gradient, on = np.random.default_rng(seed).normal(0, 100, 4), base > 0
    for _ in range(150):
        before = record.weights(base)
        record.climb(gradient, base, n_steps)
        weights = record.weights(base)
        assert weights.sum() == pytest.approx(base.sum())
        assert not weights[~on].any()
        assert (np.abs(np.log(weights[on] / base[on])) <= np.log(MOST_WEIGHT_FACTOR) + 1e-9).all()
        assert (
            np.abs(np.log(weights[on] / before[on])) <= min(2 * WEIGHT_RATE * n_steps, LARGEST_WEIGHT_MOVE) + 1e-6
        ).all()


def test_the_meta_gradient_matches_finite_differences_of_the_correlation():
    rng = np.random.default_rng(0)
    advantages, weights, goal = rng.normal(size=(500, 5)) @ rng.normal(size=(5, 5)), rng.random(5), rng.random(5)
    covariance = np.cov(advantages.T)

    def correlation(mix):
        return np.corrcoef(advantages @ mix, advantages @ goal)[0, 1]

    slopes = np.array([correlation(weights + 1e-6 * axis) - correlation(weights) for axis in np.eye(5)]) / 1e-6
    units = np.sqrt(weights @ covariance @ weights / np.diag(covariance))
    assert alignment_gradient(covariance, weights, goal) == pytest.approx(slopes * units, abs=1e-4)


def test_a_neglected_need_gains_weight_after_warm_up_while_the_base_weights_stay():
    model = hungry(warmup_steps=512).learn(512)
    assert drive_weights(model).tolist() == list(BAD.values())
    assert drive_weights(go_on(model, 4000))[2] > 1.5 * BAD["homeostatic_weight"]
    assert model.tasks.current.circuit.base_weights.tolist() == list(BAD.values())


def test_weights_stay_by_default_and_where_there_is_neither_a_need_nor_a_task():
    assert drive_weights(hungry(learn_reward_weights=False).learn(512)).tolist() == list(BAD.values())
    assert drive_weights(hungry(homeostasis=[]).learn(512)) == pytest.approx([0.007, 0.007, 0, 0.007])


def test_learned_weights_are_saved_logged_and_kept_for_each_env():
    model = hungry().learn(1024, log_interval=None)
    learned = drive_weights(model)
    assert model.logger.name_to_value["kindle/weight_homeo"] == learned[2] != BAD["homeostatic_weight"]
    model = reloaded(model).switch_env("CartPole-v1")
    assert drive_weights(model).tolist() == list(BAD.values())
    assert np.array_equal(drive_weights(model.switch_env("Kindle/GridWorld-v0")), learned)


def test_a_drive_can_be_added_on_loading():
    model = reloaded(hungry().learn(256), "Kindle/GridWorld-v0", circuit_kwargs={"drives": [Tally()]})
    assert go_on(model, 64).diagnostics()["reward_tally"] > 0
