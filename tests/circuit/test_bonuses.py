"""RND, ICM and E3B."""

from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from agent_tools import NO_DRIVES, differences, go_on, make_steps, reloaded, step_values, tiny, whole_state
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from toy_envs import Counter, Noise

from sb3_kindle import Drive, IntrinsicRewardWrapper, VecIntrinsicReward, VectorIntrinsicReward
from sb3_kindle.circuit import RewardCircuit
from sb3_kindle.config import CircuitConfig
from sb3_kindle.drives import E3B, ICM, RND
from sb3_kindle.drives.e3b import add_to_ellipses

every_bonus = pytest.mark.parametrize("kind", [RND, ICM, E3B])
SMALL = {"block_size": 12, "batch_size": 8, "hidden_dim": 16, "feature_dim": 8}
BRISK = {"learning_rate": 1e-3, "block_size": 32, "batch_size": 8}
KEYS = ["reward_rnd", "reward_icm", "reward_e3b"]
PLANE, MOVES = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
PICTURE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


def all_three():
    return NO_DRIVES | {"circuit_kwargs": {"drives": [kind(**SMALL) for kind in (RND, ICM, E3B)]}}


def born(drive, space=PLANE, action_space=MOVES, n_envs=1, seed=0):
    """The drive as a circuit sets it up."""
    config, both = CircuitConfig(drives=[drive]), (space, action_space)
    return RewardCircuit(space, [], config, n_envs=n_envs, latent_dim=4, seed=seed, agent_spaces=both).drives[-1]


def transitions(before, after, **given):
    return make_steps(after, before=th.from_numpy(before), after=th.from_numpy(after), **given)


def random_steps(seed, n_envs, n_steps=30):
    rng, shape = np.random.default_rng(seed), (n_steps, n_envs)
    flags = {"first": rng.random(shape) < 0.2, "valid": rng.random(shape) < 0.8}
    return transitions(*rng.normal(size=(2, *shape, 2)).astype(np.float32), action=rng.integers(2, size=shape), **flags)


def cut(steps, rows):
    return replace(steps, **{n: getattr(steps, n)[rows] for n in ("before", "after", "action", "first", "valid")})


@every_bonus
@settings(max_examples=4)
@given(st.integers(0, 999), st.sampled_from([1, 3, 20]), st.sampled_from([1, 4, 11]))
def test_values_and_networks_are_the_same_however_the_steps_are_cut(kind, seed, n_envs, length):
    steps, (whole, in_pieces) = random_steps(seed, n_envs), (born(kind(**SMALL), n_envs=n_envs) for _ in range(2))
    pieces = [in_pieces.read(cut(steps, slice(start, start + length)))[:2] for start in range(0, 30, length)]
    assert np.concatenate(pieces, axis=1) == pytest.approx(np.array(whole.read(steps)[:2]), rel=1e-3)
    assert whole.optimizer.state and not differences(whole.networks.state_dict(), in_pieces.networks.state_dict())


@every_bonus
@pytest.mark.parametrize("n_envs", [1, 3, 20])
def test_what_a_filler_step_holds_changes_nothing(kind, n_envs):
    steps, spoilt = random_steps(0, n_envs), random_steps(0, n_envs)
    plain, other = (born(kind(**SMALL), n_envs=n_envs) for _ in range(2))
    steps.valid[13] = spoilt.valid[13] = False
    spoilt.before[~steps.valid] = spoilt.after[~steps.valid] = th.nan
    assert np.array_equal(plain.read(steps).payable, other.read(spoilt).payable)
    assert not differences(plain.state_dict(), other.state_dict())


@every_bonus
def test_a_frozen_drive_has_the_usual_values_and_keeps_nothing(kind):
    drive, twin = (born(kind(**SMALL | {"learning_rate": 0, "block_size": 200}), n_envs=2) for _ in range(2))
    for each in (drive, twin):
        each.read(random_steps(0, 2))
    state, steps = drive.state_dict(), random_steps(1, 2)
    frozen = [drive.read(replace(cut(steps, [t]), frozen=True)).raw for t in range(30)]
    assert not differences(state, drive.state_dict())
    expected = twin.read(steps)
    assert np.concatenate(frozen) == pytest.approx(expected.raw, rel=1e-3)
    assert np.array_equal(drive.read(steps).payable, expected.payable)


@every_bonus
def test_what_is_paid_is_the_bonus_over_its_root_mean_square_so_far(kind):
    steps = random_steps(0, 3)
    raw, payable, _ = born(kind(**SMALL), n_envs=3).read(steps)
    mean_squares = np.cumsum((raw**2 * steps.valid).sum(1)) / np.cumsum(steps.valid.sum(1))
    assert payable == pytest.approx(raw / np.sqrt(mean_squares[:, None]))
    assert not born(kind(**SMALL), n_envs=3).read(replace(steps, frozen=True)).payable.any()


def ring_walk(n_steps, n_states, start=0):
    """Random steps left and right round a ring of states."""
    actions = np.random.default_rng(0).integers(2, size=(n_steps, 1))
    states = start + np.cumsum(np.r_[0, 2 * actions[:, 0] - 1])[:, None] % n_states
    return states[:-1], states[1:], actions


def draw(states):
    """A bright stripe on a busy background."""
    background = np.random.default_rng(0).integers(200, size=PICTURE.shape)
    return np.where(np.arange(36)[:, None] // 3 == states[..., None, None, None], 255, background).astype(np.uint8)


@every_bonus
@pytest.mark.parametrize(
    ("space", "show"),
    [
        (spaces.Discrete(10), np.asarray),
        (spaces.Box(-np.inf, np.inf, (10,)), lambda states: 1e4 + 1e3 * np.eye(10, dtype=np.float32)[states]),
        (PICTURE, draw),
    ],
    ids=["symbols", "large_units", "pictures"],
)
def test_unseen_states_have_a_higher_bonus_than_familiar_ones(kind, space, show):
    def bonus(n_steps, start, frozen):
        before, after, actions = ring_walk(n_steps, 5, start)
        return drive.read(transitions(show(before), show(after), action=actions, frozen=frozen)).raw

    drive = born(kind(**BRISK), space)
    bonus(1024, 0, frozen=False)
    assert bonus(8, 5, frozen=True).mean() > 2 * bonus(8, 0, frozen=True).mean()


def test_icm_pays_for_a_familiar_state_that_the_action_should_not_have_led_to():
    drive = born(ICM(**BRISK), spaces.Discrete(5))
    before, after, actions = ring_walk(1536, 5)
    drive.read(transitions(before, after, action=actions))
    usual, swapped = (drive.read(transitions(before, after, action=a, frozen=True)).raw for a in (actions, 1 - actions))
    assert swapped.mean() > 10 * usual.mean()


@pytest.mark.parametrize("kind", [ICM, E3B])
@pytest.mark.parametrize("action_space", [MOVES, spaces.Box(0, 1, ())], ids=["discrete", "continuous"])
def test_the_inverse_model_learns_to_tell_the_action(kind, action_space):
    drive, (before, after, actions) = born(kind(**BRISK), spaces.Discrete(5), action_space), ring_walk(1024, 5)
    drive.read(transitions(before, after, action=actions))
    phi = drive.networks.phi
    for state, action, next_state in [(0, 1, 1), (0, 0, 4), (4, 1, 0), (1, 0, 0)]:
        features, next_features = phi([th.tensor([state, next_state])]).split(1)
        right, wrong = (phi.loss(features, th.tensor([a * 1.0]), next_features) for a in (action, 1 - action))
        assert right + 2 < wrong


def test_the_elliptical_bonus_of_one_hot_features_is_one_over_their_count():
    inverses, counts = th.eye(3, dtype=th.float64)[None] / 0.1, np.zeros(3)
    for state in (0, 0, 2, 0, 1, 2):
        bonus = add_to_ellipses(inverses, th.eye(3, dtype=th.float64)[[state]])
        assert bonus.item() == pytest.approx(1 / (counts[state] + 0.1))
        counts[state] += 1


def test_e3b_measures_against_the_earlier_states_of_the_envs_own_episode():
    drive, steps = born(E3B(ridge=0.5, **SMALL | {"block_size": 999}), n_envs=3), random_steps(0, 3)
    steps.first[0] = steps.valid[0] = True
    raw, seen = drive.read(steps).raw, {}
    before, after = (
        drive.networks.phi([x.flatten(0, 1)]).view(30, 3, -1).detach() for x in (steps.before, steps.after)
    )
    for t, n in np.argwhere(steps.valid):
        earlier, features = before[t, n, None].double() if steps.first[t, n] else seen[n], after[t, n].double()
        expected = features @ th.linalg.solve(earlier.T @ earlier + 0.5 * th.eye(8), features)
        assert raw[t, n] == pytest.approx(expected.item(), rel=1e-3)
        seen[n] = th.cat([earlier, features[None]])


@pytest.mark.parametrize(
    ("space", "action_space"),
    [
        (spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(-2, 5, (2, 2), np.float64)),
        (spaces.Discrete(99, start=-3), spaces.Discrete(4, start=-1)),
        (spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]), spaces.MultiDiscrete([2, 5])),
        (spaces.Dict(eye=PICTURE, body=spaces.Box(0, 9, (), np.int16)), spaces.MultiBinary(3)),
        (spaces.Box(0, 1, (2, 36, 36, 1)), spaces.Box(0, 3, (1,), np.int64)),
        (spaces.Box(0, 9, (7, 7, 3), np.uint8), spaces.Discrete(1)),
    ],
    ids=["values", "symbol", "tuple", "dict", "stacked_pictures", "grid"],
)
def test_any_spaces_give_positive_bonuses_in_the_algorithm_and_in_a_wrapper(space, action_space):
    model = tiny(Noise(space, action_space), "MultiInputPolicy", **all_three()).learn(32)
    env = IntrinsicRewardWrapper(Noise(space, action_space, lengths=(99,)), **all_three())
    env.reset(seed=0)
    for _ in range(30):
        env.step(env.action_space.sample())
    assert all(0 < owner.diagnostics()[key] < np.inf for owner in (model, env) for key in KEYS)


class Witness(Drive):
    """Keeps both ends of each step."""

    name = "witness"

    def setup(self, observation_space, rng):
        self.seen = set()

    def read(self, steps):
        assert steps.before.shape[2:] == steps.after.shape[2:] == self.agent_observation_space.shape
        ends = (map(tuple, end[steps.valid].tolist()) for end in (steps.before, steps.after))
        self.seen |= set(zip(*ends, strict=True))
        return np.zeros(steps.valid.shape)


def witnessed(env, wrapper):
    keywords = NO_DRIVES | {"circuit_kwargs": {"drives": [Witness()]}}
    if wrapper is None:
        return tiny(env, n_steps=4, **keywords).learn(48).tasks.current.circuit.drives[-1].seen
    (env := wrapper(env, **keywords)).reset()
    for _ in range(24):
        env.step(np.zeros(2, int))
    return env.reward_core.circuit.drives[-1].seen


@pytest.mark.parametrize("in_wrapper", [False, True])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_drive_is_given_the_true_ends_of_each_step_across_resets(mode, in_wrapper):
    env = SyncVectorEnv([Counter] * 2, autoreset_mode=mode) if mode else make_vec_env(Counter, 2)
    wrapper = (VectorIntrinsicReward if mode else VecIntrinsicReward) if in_wrapper else None
    assert witnessed(env, wrapper) == {((before,), (after,)) for before, after in Counter.TRANSITIONS}


@pytest.mark.parametrize("wrapper", [None, VecIntrinsicReward])
def test_a_drive_is_given_the_frames_that_the_agent_sees(wrapper):
    stacks = [(0, 1000), (1000, 0), (0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]
    assert witnessed(VecFrameStack(make_vec_env(Counter, 2), 2), wrapper) == set(pairwise(stacks))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), lambda: Noise(PICTURE)], ids=["values", "pictures"])
def test_a_run_resumes_exactly_in_the_middle_of_a_block(make):
    model = tiny(env := make_vec_env(make, 2), n_steps=8, **all_three()).learn(32)
    resumed = reloaded(model, deepcopy(env), force_reset=False)
    assert np.array_equal(*(step_values(each, 32, "reward_icm") for each in (model, resumed)))
    assert not differences(whole_state(model), whole_state(resumed))


@pytest.mark.gpu
@pytest.mark.parametrize("space", [PLANE, PICTURE], ids=["values", "pictures"])
def test_the_networks_learn_on_the_models_gpu_and_move_with_it(space):
    model = tiny(Noise(space), device="cuda", **all_three())
    for device in ("cuda", "cpu", "cuda"):
        model.device = device
        go_on(model, 32)
        for drive in model.tasks.current.circuit.drives[4:]:
            tensors = [*drive.networks.parameters(), *drive.block]
            assert drive.optimizer.state and {tensor.device.type for tensor in tensors} == {device}


def play(env, n_steps=20):
    env.reset(seed=0)
    return [env.step(t % 2)[1] for t in range(n_steps)]


def test_a_wrapper_set_up_from_yaml_resumes_exactly_even_in_inference_mode(tmp_path):
    text = (
        "drives: [sb3_kindle.drives.RND, sb3_kindle.drives.ICM, {sb3_kindle.drives.E3B: {ridge: 1e-2, weight: 1e-1}}]"
    )
    first = IntrinsicRewardWrapper(Noise(lengths=(999,)), circuit_kwargs=yaml.safe_load(text), seed=0)
    play(first, 300)
    first.save(tmp_path / "state")
    with th.inference_mode():
        second = IntrinsicRewardWrapper(Noise(lengths=(999,)), circuit_kwargs=yaml.safe_load(text), seed=1)
        second.load(tmp_path / "state")
        assert play(second, 300) == play(first, 300)


def test_a_wrapper_goes_on_with_the_bonuses_of_an_agent_that_saw_channels_first():
    model = tiny(make_vec_env(lambda: Noise(PICTURE), 2), "CnnPolicy", **all_three()).learn(64)
    play(env := IntrinsicRewardWrapper(Noise(PICTURE, lengths=(99,)), model=model))
    assert [drive.squares.count for drive in env.reward_core.circuit.drives[4:]] == [84] * 3


def test_the_bonuses_follow_a_life_across_envs_and_leave_the_global_generators_alone():
    model = tiny(**all_three()).learn(32).switch_env(make_vec_env("Pendulum-v1", 2)).learn(64)
    model = reloaded(model, make_vec_env("CartPole-v1", 3)).learn(96)
    assert [task.circuit.drives[-1].squares.count for task in model.tasks] == [128, 64]
    before = th.get_rng_state(), np.random.get_state()
    play(IntrinsicRewardWrapper(Noise(lengths=(99,)), **all_three()))
    assert not differences(before, (th.get_rng_state(), np.random.get_state()))


def test_a_new_learning_rate_acts_and_a_new_size_is_refused():
    def with_rnd(**changes):
        return {"drives": [RND(**SMALL | changes)]}

    def predictor(model):
        return th.cat([p.flatten() for p in model.tasks.current.circuit.drives[-1].networks.predictor.parameters()])

    model = tiny(circuit_kwargs=with_rnd()).learn(32)
    stopped = reloaded(model, "CartPole-v1", circuit_kwargs=with_rnd(learning_rate=0)).learn(32)
    assert th.equal(predictor(stopped), predictor(model))
    with pytest.raises(ValueError, match="Use feature_dim=8"):
        reloaded(model, circuit_kwargs=with_rnd(feature_dim=9))
    with pytest.raises(ValueError, match="Use block_size=12"):
        IntrinsicRewardWrapper(Noise(), circuit_kwargs=with_rnd()).circuit_kwargs = with_rnd(block_size=9)


def test_a_state_of_otherwise_stacked_observations_is_refused():
    plain, stacked = (VecIntrinsicReward(VecFrameStack(make_vec_env(Noise), n), **all_three()) for n in (1, 2))
    with pytest.raises(ValueError, match="Stack and transpose"):
        stacked.load_state_dict(plain.state_dict())


@pytest.mark.parametrize("name", ["learning_rate", "block_size", "batch_size", "hidden_dim", "feature_dim", "ridge"])
def test_a_negative_setting_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name}=-1"):
        E3B(**{name: -1})
