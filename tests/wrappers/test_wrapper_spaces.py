import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv
from wrapper_fixtures import WEIGHTS, Noise, column, live, live_vec

from sb3_kindle import IntrinsicRewardWrapper, VecIntrinsicReward, VectorIntrinsicReward
from sb3_kindle.layout import Layout
from sb3_kindle.models.world_model_loss import forecast
from sb3_kindle.wrappers.predictor import Predictor, WorldLearner

OBSERVATIONS = {
    "scalar": spaces.Box(-1, 1, ()),
    "float64": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    "wide": spaces.Box(-1, 1, (300,)),
    "integers": spaces.Box(-5, 5, (3,), np.int16),
    "grid": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "channels last": spaces.Box(0, 255, (36, 40, 3), np.uint8),
    "stacked frames": spaces.Box(0, 255, (4, 84, 84), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "many symbols": spaces.Discrete(500),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "dict": spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3), c=spaces.Box(0, 255, (36, 36, 1), np.uint8)),
    "tuple": spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (2,))]),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "one choice": spaces.Discrete(1),
    "box": spaces.Box(-2, 3, (2, 2)),
    "float64": spaces.Box(-1, 1, (1,), np.float64),
    "integers": spaces.Box(0, 4, (2,), np.int64),
    "multi-discrete": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "multi-binary": spaces.MultiBinary(3),
}
PAIRS = [(name, "discrete") for name in OBSERVATIONS] + [("tuple", name) for name in list(ACTIONS)[1:]]


@pytest.mark.parametrize(("observation", "action"), PAIRS)
def test_the_three_wrappers_pay_the_same_in_every_space(observation, action):
    def make():
        return Noise(OBSERVATIONS[observation], ACTIONS[action])

    rewards, infos = live(IntrinsicRewardWrapper(make(), **WEIGHTS, seed=0), 40)
    assert np.isfinite(rewards).all() and column(infos, "reward_surprise").min() > 0
    batched, _ = live_vec(VecIntrinsicReward(DummyVecEnv([make]), **WEIGHTS, seed=0), 40)
    np.testing.assert_allclose(batched[:, 0], rewards, atol=1e-5)

    envs = VectorIntrinsicReward(gym.vector.SyncVectorEnv([make], autoreset_mode="SameStep"), **WEIGHTS, seed=0)
    envs.reset(seed=0)
    envs.single_action_space.seed(0)
    paid = [envs.step(np.array([envs.single_action_space.sample()]))[1][0] for _ in rewards]
    np.testing.assert_allclose(paid, rewards, atol=1e-5)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(("observation", "action"), PAIRS)
def test_one_pass_over_both_observations_agrees_with_two_as_inputs_and_weights_change(observation, action, n_envs):
    env = Noise(OBSERVATIONS[observation], ACTIONS[action])
    env.reset(seed=0)
    env.action_space.seed(0)
    layout, predictor = Layout(env.observation_space), Predictor.newborn(env.observation_space, env.action_space, 0)
    generator = th.Generator().manual_seed(0)
    for _ in range(3):
        samples = [layout.split(env.observation_space.sample()) for _ in range(2 * n_envs)]
        pairs = [np.stack(field) for field in zip(*samples, strict=True)]
        dtype = np.float32 if isinstance(env.action_space, spaces.Box) else np.int64
        actions = np.array([env.action_space.sample() for _ in range(n_envs)], dtype)
        before, after = [pair[:n_envs] for pair in pairs], [pair[n_envs:] for pair in pairs]
        seen = WorldLearner(predictor).predict(before, actions, after, False)
        with th.no_grad():
            z, next_z = (predictor.encoder(predictor.observations([*map(th.from_numpy, x)])) for x in (before, after))
            codes = predictor.actions.encode(th.from_numpy(actions))
            expected = forecast(predictor.world_model, z, codes, next_z, predictor.observations.latent_step_rms)
            expected = [*(error.double() for error in expected), next_z]
            th.testing.assert_close([*map(th.tensor, seen[:3])], expected, atol=1e-4, rtol=1e-4)
            for parameter in predictor.parameters():
                parameter += 0.02 * th.randn(parameter.shape, generator=generator)
            predictor.observations.observe([th.from_numpy(pair) for pair in pairs])


def test_raw_minigrid_is_refused_with_the_wrapper_to_use():
    minigrid = pytest.importorskip("minigrid")
    with pytest.raises(ValueError, match=r"'mission'.*ImgObsWrapper"):
        IntrinsicRewardWrapper(gym.make("MiniGrid-Empty-5x5-v0"))
    env = IntrinsicRewardWrapper(minigrid.wrappers.ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0")), **WEIGHTS)
    assert np.isfinite(live(env, 40)[0]).all()


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    observation=st.sampled_from(["scalar", "float64", "discrete", "multi-binary", "tuple"]),
    action=st.sampled_from(list(ACTIONS)),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    n_steps=st.integers(0, 40),
)
def test_rewards_are_finite_and_saving_then_loading_changes_nothing(observation, action, lengths, n_steps):
    def make(seed):
        makers = [lambda n=n: Noise(OBSERVATIONS[observation], ACTIONS[action], n) for n in lengths]
        tiny = {"count_capacity": 100, "recent_window": 4, "reference_window": 16}
        return VecIntrinsicReward(DummyVecEnv(makers), **WEIGHTS, circuit_kwargs=tiny, seed=seed)

    saved, restored = make(0), make(1)
    live_vec(saved, n_steps)
    restored.load_state_bytes(saved.state_bytes())
    assert restored.diagnostics() == saved.diagnostics()
    rewards, _ = live_vec(saved, 40, seed=1)
    assert np.isfinite(rewards).all()
    np.testing.assert_array_equal(live_vec(restored, 40, seed=1)[0], rewards)
