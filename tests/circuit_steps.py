"""Random steps that reach every kernel of the circuit, for comparing the forms in which it runs."""

from dataclasses import asdict

import numpy as np
from gymnasium import spaces

from sb3_kindle import HomeostaticVariable
from sb3_kindle.arrays import as_numpy, moved
from sb3_kindle.circuit import RewardCircuit, Steps
from sb3_kindle.config import CircuitConfig

SPACES = {
    "few reals": spaces.Box(-np.inf, np.inf, (3,)),
    "many reals": spaces.Box(-9, 9, (24,)),
    "symbols": spaces.Dict({"a": spaces.MultiDiscrete([4] * 5), "b": spaces.Box(-9, 9, (4,), np.int64)}),
    "picture": spaces.Box(0, 255, (40, 40, 3), np.uint8),
}


def wandering(space, shape, rng):
    """Values that mostly stay. Of real ones, the first is noise, the second a clock and the third whole."""
    if isinstance(space, spaces.Dict):
        return {key: wandering(entry, shape, rng) for key, entry in space.items()}
    walks = (rng.normal(size=(*shape, *space.shape)) * (rng.random((*shape, *space.shape)) < 0.3)).cumsum(0)
    if isinstance(space, spaces.MultiDiscrete):
        return np.floor(walks).astype(int) % 4
    if space.dtype != np.float32:
        return np.floor(walks * (50 if space.dtype == np.uint8 else 1)).astype(int).astype(space.dtype)
    walks[..., 0], walks[..., 1] = rng.normal(size=shape), np.arange(shape[0])[:, None] / 8
    walks[..., 2] = np.floor(walks[..., 2])
    return walks.astype(np.float32)


def random_steps(space, shape, seed=0):
    rng = np.random.default_rng(seed)
    first, terminated, filler = rng.random((3, *shape)) < 0.1
    error, expected_error = rng.random((2, *shape))
    needs = rng.normal(size=(*shape, 1))
    return Steps(
        wandering(space, shape, rng), np.zeros(shape), first, terminated, ~filler, needs, error, expected_error
    )


def new_circuit(space, n_envs):
    # So small a table makes cells compete for its slots.
    config = CircuitConfig(count_capacity=64, recent_window=3, reference_window=8)
    needs = [HomeostaticVariable("need", low=-1, high=0.5, info_key="need")]
    return RewardCircuit(space, needs, config, n_envs=n_envs, latent_dim=2, seed=0)


def placed(steps, device):
    return Steps(**moved(asdict(steps), device))


def life(space, shape, devices):
    """The rewards for one block of steps on each device, where None is NumPy, and the circuit's state after them."""
    circuit = new_circuit(space, shape[1])
    blocks = (placed(random_steps(space, shape, seed), device) for seed, device in enumerate(devices))
    return [as_numpy(tuple(circuit.compute_rewards(steps))) for steps in blocks], circuit.state_dict()


def assert_alike(found, expected, path=""):
    """Sums in another order differ by rounding, and counts not at all."""
    if isinstance(expected, (dict, list, tuple)):
        assert len(found) == len(expected), path
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11, err_msg=path, strict=True)
    else:
        assert found == expected, path
