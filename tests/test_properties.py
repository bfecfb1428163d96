from dataclasses import replace

import numpy as np
import pytest
from agent_tools import (
    differences,
    is_finite,
    make_circuit,
    make_steps,
    reloaded,
    remembered,
    tiny,
    whole_state,
)
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import Noise

from sb3_kindle import HomeostaticVariable

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)
choices = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 80), start=st.integers(-5, 5)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 5)),
)


def boxes(bounds, dtypes):
    return st.builds(
        lambda b, shape, t: spaces.Box(*b, shape, t), st.sampled_from(bounds), shapes, st.sampled_from(dtypes)
    )


bounded = boxes([(-1, 1), (0, 255), (-1000, 3)], [np.float32, np.float64, np.int64])
fields = choices | bounded | boxes([(-np.inf, np.inf), (0, np.inf)], [np.float32, np.float64])
several = st.lists(fields, min_size=1, max_size=3)
observation_spaces = (
    fields | several.map(spaces.Tuple) | several.map(lambda found: spaces.Dict(dict(zip("abc", found, strict=False))))
)
sizes = st.fixed_dictionaries(
    {
        "n_steps": st.integers(1, 12),
        "batch_size": st.integers(4, 40),
        "credit_horizon": st.integers(1, 20),
        "buffer_size": st.integers(1, 50),
    }
)


@given(
    observation_spaces,
    choices | bounded,
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.booleans(),
    st.integers(1, 3),
    sizes,
)
def test_any_life_acts_validly_stays_finite_and_survives_saving(
    observations, actions, lengths, truncates, n_envs, sizes
):
    env = make_vec_env(lambda: Noise(observations, actions, lengths, truncates), n_envs)
    model = tiny(env, "MultiInputPolicy", extrinsic_weight=1.0, **sizes).learn(3 * n_envs * sizes["n_steps"])
    assert is_finite(model)
    for column in ("env_reward", "credit", "drive_rewards", "drive_penalties"):
        assert np.isfinite(remembered(model, column)).all()
    assert np.isfinite(model.rollout_buffer.rewards).all()
    loaded, observation = reloaded(model), env.reset()
    assert not differences(whole_state(model), whole_state(loaded))
    assert np.array_equal(*(agent.predict(observation, deterministic=True)[0] for agent in (model, loaded)))


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 30), st.sampled_from([0.0, 0.2, 1.0]))
def test_a_circuit_pays_the_same_however_the_steps_are_cut_and_across_a_restore(seed, n_envs, block, ending_share):
    rng, shape = np.random.default_rng(seed), (40, n_envs)
    values, ended = rng.normal(size=(*shape, 2)), rng.random(shape) < ending_share
    steps = make_steps(
        values,
        needs=values[..., :1].copy(),
        first=np.roll(ended, 1, 0),
        terminated=ended,
        valid=rng.random(shape) < 0.9,
        error=rng.random(shape),
    )

    def newborn(seed):
        need = HomeostaticVariable("heat", 0, 0.5, index=0)
        return make_circuit(spaces.Box(-3, 3, (2,)), [need], n_envs, seed, recent_window=3, reference_window=9)

    circuit, pieces = newborn(seed), []
    arrays = ("observation", "action", "first", "terminated", "valid", "needs", "error", "expected_error")
    for start in range(0, 40, block):
        pieces.append(
            circuit.compute_rewards(
                replace(steps, **{n: getattr(steps, n)[start : start + block] for n in arrays})
            ).total
        )
        state, circuit = circuit.state_dict(), newborn(seed + 1)
        circuit.load_state_dict(state)
    assert np.concatenate(pieces) == pytest.approx(newborn(seed).compute_rewards(steps).total, abs=1e-12)
