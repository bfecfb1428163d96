import math

import numpy as np
import pytest
import torch as th
from agent_tools import (
    DRIVE_WEIGHTS,
    NO_DRIVES,
    differences,
    go_on,
    make_circuit,
    make_steps,
    remembered,
    step_values,
    tiny,
)
from gymnasium import spaces
from toy_envs import Noise, Tally

from sb3_kindle import Drive, HomeostaticVariable
from sb3_kindle.circuit.order import Order

SURPRISE, NOVELTY, HOMEO, ORDER = range(4)
SYMBOLS = spaces.Discrete(1000)
HEAT = HomeostaticVariable("heat", target=10, tolerance=2, scale=4, index=0)


def column(values, dtype=None):
    return np.array(values, dtype)[:, None]


def feel(values, variables=(HEAT,), ends=False, **settings):
    """The rewards for a run of one need's values, the last of which may terminate."""
    needs = np.array(values, float).reshape(len(values), 1, -1)
    terminated = column([False] * (len(values) - 1) + [ends])
    circuit = make_circuit(spaces.Box(-99, 99, (needs.shape[-1],)), variables, **settings)
    return circuit.compute_rewards(make_steps(needs, needs=needs, terminated=terminated))


def order_of(buckets, recent=64, reference=512):
    drive = Order(recent, reference)
    drive.set_copies(buckets.shape[1])
    return drive.read(make_steps(buckets, digest=(None, buckets), strays=np.zeros(buckets.shape)))


def test_surprise_is_the_distance_between_predicted_and_true_next_z():
    model = tiny(Noise(), surprise_weight=1.0, learning_rate=0.0)
    surprise = step_values(model, 32, "reward_surprise")[:, 0]
    policy, codes = model.policy, th.from_numpy(remembered(model, "action"))
    with th.no_grad():
        now, after = (policy.encode(th.from_numpy(remembered(model, name))) for name in ("observation", "next"))
        predicted, _ = policy.world_model(
            now,
            th.nn.functional.pad(codes, (0, policy.action_options.head_dim - 3)),
            th.ones(1, 1),
        )
    assert surprise == pytest.approx((predicted - after).norm(dim=1).numpy(), rel=1e-4)


def test_an_error_that_was_expected_earns_no_surprise():
    error = np.random.default_rng(0).uniform(1, 5, (200, 1))
    expected = error.copy()
    expected[-1] -= 1
    paid = (
        make_circuit(SYMBOLS).compute_rewards(make_steps(column([0] * 200), error=error, expected_error=expected)).paid
    )
    assert not paid[SURPRISE, :-1].any()
    assert paid[SURPRISE, -1] > 0


def test_faded_surprise_is_not_scaled_back_up():
    error = np.random.default_rng(0).uniform(0, 2, (20_000, 1))
    error[1000:] *= 0.001
    paid = make_circuit(SYMBOLS).compute_rewards(make_steps(column([0] * 20_000), error=error)).paid[SURPRISE]
    assert paid[-500:].std() < 0.01 * paid[500:1000].std()


def test_novelty_is_one_over_the_root_of_the_visits():
    raw = make_circuit(SYMBOLS).compute_rewards(make_steps(column([7, 7, 8, 7, 8, 9, 7]))).raw[NOVELTY, :, 0]
    assert raw == pytest.approx(1 / np.sqrt([1, 2, 1, 3, 2, 1, 4]))


def test_env_copies_share_their_visit_counts():
    raw = make_circuit(SYMBOLS, n_envs=2).compute_rewards(make_steps(np.array([[1, 2], [2, 1]]))).raw[NOVELTY]
    assert raw == pytest.approx(1 / np.sqrt([[1, 1], [2, 2]]))


def test_close_real_values_share_a_cell_and_distant_ones_do_not():
    observations = np.float32([[[0.9, -0.9]], [[0.3, 0.3]], [[0.300001, 0.3]], [[-0.7, 0.3]]])
    raw = make_circuit(spaces.Box(-1, 1, (2,))).compute_rewards(make_steps(observations)).raw[NOVELTY, :, 0]
    assert raw == pytest.approx(1 / np.sqrt([1, 1, 2, 1]))


def test_noise_and_constants_in_the_observation_make_no_state_novel():
    rng, steps = np.random.default_rng(0), np.arange(2000)
    position, screen_is_on = np.sin(steps / 10), rng.random((2000, 1)) < 0.5
    observations = np.float32(np.c_[position, np.zeros(2000), rng.uniform(-1, 1, (2000, 4)) * screen_is_on])
    circuit = make_circuit(spaces.Box(-1, 1, (6,)))
    raw = circuit.compute_rewards(make_steps(observations[:, None])).raw[NOVELTY, :, 0]
    # The position alone has 64 cells. With the noise, nearly every step would have one to itself.
    assert raw[-500:].mean() < 0.25
    assert np.count_nonzero(raw[500:] == 1) < 64


@pytest.mark.parametrize("outlier", [1e6, 1e20])
def test_an_early_outlier_does_not_make_a_smooth_value_pass_for_noise(outlier):
    walk = np.float32(np.random.default_rng(0).normal(0, 0.05, (1500, 1, 2)).cumsum(0))
    clean = make_circuit(spaces.Box(-np.inf, np.inf, (2,))).compute_rewards(make_steps(walk)).raw[NOVELTY]
    walk[10] = outlier
    spoiled = make_circuit(spaces.Box(-np.inf, np.inf, (2,))).compute_rewards(make_steps(walk)).raw[NOVELTY]
    assert spoiled[-500:].mean() == pytest.approx(clean[-500:].mean(), rel=0.05)


def test_a_flag_that_is_first_raised_late_in_any_copy_is_novel_and_resets_no_count():
    observations = np.zeros((602, 16, 2), np.float32)
    observations[::2, :, 0], observations[600, 15, 1] = 1, 1
    raw = make_circuit(spaces.Box(0, 1, (2,)), n_envs=16).compute_rewards(make_steps(observations)).raw[NOVELTY]
    assert raw[600, 15] == 1
    assert raw[601].max() < 1 / np.sqrt(4000)


def test_flags_and_categories_that_jump_about_are_not_taken_for_noise():
    categories = np.float32(np.random.default_rng(0).integers([2, 11], size=(3000, 1, 2)) / 10)
    circuit = make_circuit(spaces.Box(0, 1, (2,)))
    raw = circuit.compute_rewards(make_steps(categories)).raw[NOVELTY, :, 0]
    assert raw[-100:].mean() == pytest.approx(1 / np.sqrt(3000 / 22), rel=0.1)


def test_novelty_can_count_cells_of_z_instead():
    latents = np.float64([[[1, 1, 1, 1]], [[-2, 2, -2, 2]], [[1, 1, 1, 1]]])
    rewards = make_circuit(SYMBOLS, novelty_cells="latent").compute_rewards(
        make_steps(column([1, 1, 2]), latent=latents)
    )
    assert rewards.raw[NOVELTY, :, 0] == pytest.approx(1 / np.sqrt([1, 1, 2]))


def test_homeostatic_reward_is_the_scaled_distance_from_the_band():
    assert feel([10, 12, 8, 14, 2]).raw[HOMEO, :, 0] == pytest.approx([0, 0, 0, -0.5, -1.5])


def test_deviations_add_up_and_scale_defaults_to_the_tolerance():
    thirst = HomeostaticVariable("thirst", target=0, tolerance=0.5, index=1)
    assert feel([[14, 2]], [HEAT, thirst]).raw[HOMEO].item() == pytest.approx(-0.5 - 3)


@pytest.mark.parametrize("gamma", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("last", [12.4, 16, 20])
def test_an_unhealthy_ending_costs_more_than_living_on(gamma, last):
    usual_deviation, last_deviation = 1.0, (last - 12) / 4
    ending = feel([16] * 50 + [last], ends=True, gamma=gamma).ending[HOMEO, :, 0]
    assert not ending[:-1].any()
    assert ending[-1] < -1.01 * gamma / (1 - gamma) * max(usual_deviation, last_deviation)


def test_a_healthy_ending_is_free():
    assert not feel([20, 20, 10], ends=True).ending[HOMEO].any()


@pytest.mark.parametrize("truncates", [False, True])
def test_a_time_limit_is_no_death(truncates):
    always_hurt = [{"name": "pain", "target": 0, "tolerance": 1, "read": lambda observation: 2.0}]
    model = tiny(Noise(truncates=truncates), homeostasis=always_hurt, **NO_DRIVES | {"homeostatic_weight": 1.0})
    rewards = step_values(model, 32, "reward_mean")[:, 0]
    assert rewards[:6] == pytest.approx(-1)
    assert rewards[6] == pytest.approx(-1) if truncates else rewards[6] < -100


def test_order_is_the_long_windows_entropy_less_the_short_ones_once_both_are_full():
    raw = order_of(column([0, 1, 2, 3, 3, 3, 3]), recent=2, reference=4).raw[:, 0]
    assert raw == pytest.approx(
        [0, 0, 0, math.log(2), 1.5 * math.log(2), math.log(4) - 0.75 * math.log(3), 0], abs=1e-9
    )


def test_order_windows_belong_to_one_env_copy_each():
    buckets = np.random.default_rng(0).integers(20, size=(600, 2))
    assert np.array_equal(order_of(buckets).raw[:, 1:], order_of(buckets[:, 1:].copy()).raw)


def test_stationary_noise_earns_no_order_reward():
    reading = order_of(np.random.default_rng(0).integers(256, size=(10_000, 4)))
    assert reading.raw[512:].mean() == pytest.approx(1.27, abs=0.03)
    assert reading.payable[512:].mean() == pytest.approx(0, abs=0.01)


def test_settling_down_after_roaming_earns_order_reward():
    observations = np.random.default_rng(0).uniform(-1, 1, (20_100, 1, 6)).astype(np.float32)
    observations[20_000:] = observations[20_000]
    paid = make_circuit(spaces.Box(-1, 1, (6,))).compute_rewards(make_steps(observations)).paid[ORDER]
    assert abs(paid[512:20_000].mean()) < 0.05
    assert paid[20_064:].min() > 2


def test_curiosity_is_centred_so_that_it_is_no_reward_for_staying_alive():
    rng = np.random.default_rng(0)
    steps = make_steps(rng.integers(2**40, size=(6000, 1)), error=rng.uniform(1, 2, (6000, 1)))
    rewards = make_circuit(spaces.Discrete(2**40)).compute_rewards(steps)
    for drive in (SURPRISE, NOVELTY, ORDER):
        assert abs(rewards.paid[drive, 2000:].mean()) < 0.05 * rewards.raw[drive, 2000:].mean()


def test_the_reward_is_the_weighted_sum_of_the_drives():
    values = np.random.default_rng(0).uniform(0, 20, 600)
    rewards = feel(values, ends=True, surprise_weight=2.0, novelty_weight=3.0, homeostatic_weight=5.0, order_weight=7.0)
    assert rewards.total == pytest.approx(np.tensordot([2, 3, 5, 7], rewards.paid + rewards.ending, 1))


@pytest.mark.parametrize("flags", [{"frozen": True}, {"valid": np.zeros((600, 1), bool)}], ids=["frozen", "filler"])
def test_frozen_and_filler_steps_leave_the_circuit_as_it_was(flags):
    values = np.random.default_rng(0).uniform(0, 20, (600, 1, 1))
    circuit, given = make_circuit(spaces.Box(0, 20, (1,)), [HEAT]), {"needs": values, "error": values[..., 0]}
    circuit.compute_rewards(make_steps(values, **given))
    before = circuit.state_dict()
    circuit.compute_rewards(make_steps(values, first=values[..., 0] > 10, **given, **flags))
    assert not differences(before, circuit.state_dict())


def test_training_leaves_base_weights_digest_and_buckets_bit_identical():
    model = tiny()
    circuit, probe = model.tasks.current.circuit, np.random.default_rng(0).normal(size=(50, 1, 4))
    view = circuit.views["digest"]

    def frozen_parts():
        buckets = view(probe, make_steps(probe, frozen=True)).buckets
        return [circuit.base_weights.copy(), view.digest.state_dict(), buckets]

    before, moving = frozen_parts(), circuit.state_dict()
    go_on(model, 256)
    assert not differences(before, frozen_parts())
    assert differences(moving, circuit.state_dict())


def test_a_drive_of_weight_zero_is_never_read():
    circuit = make_circuit(SYMBOLS, drives=[Tally(0.0)])
    circuit.compute_rewards(make_steps(column([1, 2])))
    assert circuit.drives[-1].seen == 0


def test_a_drive_may_set_its_weight_beside_its_name():
    class Heavy(Tally):
        name, weight = "heavy", 0.5

    assert make_circuit(SYMBOLS, drives=[Heavy()]).base_weights[-1] == 0.5


@pytest.mark.parametrize("values", [np.zeros(3), np.full((2, 1), np.nan)], ids=["shape", "nan"])
def test_a_drive_that_returns_nonsense_is_named(values):
    class Broken(Drive):
        name = "broken"

        def read(self, steps):
            return values

    with pytest.raises(ValueError, match=r"(?s)'broken'.*finite values of shape"):
        make_circuit(SYMBOLS, drives=[Broken()]).compute_rewards(make_steps(column([1, 2])))


@pytest.mark.parametrize("drive", [SURPRISE, NOVELTY, HOMEO, ORDER])
def test_a_drives_reward_does_not_depend_on_the_other_drives(drive):
    rng = np.random.default_rng(0)
    values = 10 + rng.normal(size=(700, 1, 1)).cumsum(0)
    first = column(np.arange(700) % 50 == 0)
    given = {"needs": values, "error": rng.random((700, 1)), "first": first, "terminated": np.roll(first, -1)}
    together, alone = (
        make_circuit(spaces.Box(-99, 99, (1,)), [HEAT], **weights).compute_rewards(make_steps(values, **given))
        for weights in ({}, NO_DRIVES | {DRIVE_WEIGHTS[drive]: 1.0})
    )
    assert alone.paid[drive].any()
    assert np.array_equal(together.paid[drive], alone.paid[drive])
    assert np.array_equal(together.ending[drive], alone.ending[drive])
