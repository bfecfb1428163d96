"""The sizes that follow from the preset, the observation's size and the number of envs."""

import math
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_kindle.config import CHECKS
from sb3_kindle.layout import Layout


class Sizes(NamedTuple):
    """One row of :data:`PRESETS`, for observations of up to ``max_values`` values."""

    max_values: float
    token_dim: int
    latent_dim: int
    hidden_dim: int
    n_epochs: int


PRESETS = {
    "small": (
        Sizes(8, 64, 64, 64, 8),
        Sizes(64, 64, 128, 128, 8),
        Sizes(1024, 128, 128, 128, 8),
        Sizes(math.inf, 256, 128, 256, 4),
    ),
    "large": (
        Sizes(1024, 256, 256, 256, 32),
        Sizes(math.inf, 512, 512, 512, 8),
    ),
}
ROLLOUT_SIZE = 256
MIN_N_STEPS = 32
MIN_BATCH_SIZE = 64
# These two limit the updates of an iteration and their size, however many envs there are.
MAX_MINIBATCH_COUNT = 16
MAX_REPLAY_BATCH_SIZE = 8192
REPLAY_RATIO = 3.0


def get_sizes(observation_space: spaces.Space, preset: str) -> Sizes:
    value_count = sum(field.size for field in Layout(observation_space).fields)
    return next(row for row in PRESETS[CHECKS["preset"]("preset", preset)] if value_count <= row.max_values)


def derive_settings(observation_space: spaces.Space, n_envs: int, preset: str) -> dict[str, Any]:
    """The values of ``Kindle``'s keywords that are left as None."""
    n_steps = max(ROLLOUT_SIZE // n_envs, MIN_N_STEPS)
    batch_size = max(MIN_BATCH_SIZE, n_steps * n_envs // MAX_MINIBATCH_COUNT)
    return {
        "learning_rate": 1e-3,
        "n_steps": n_steps,
        "batch_size": batch_size,
        "n_epochs": get_sizes(observation_space, preset).n_epochs,
        "gamma": 0.99,
        "gae_lambda": 0.9,
        "replay_ratio": min(REPLAY_RATIO, MAX_REPLAY_BATCH_SIZE / batch_size),
        "q_coef": 2.0,
    }


def derive_policy_kwargs(observation_space: spaces.Space, preset: str) -> dict[str, Any]:
    """The layer sizes of a model whose first env has these observations."""
    sizes = get_sizes(observation_space, preset)
    hidden_dims = dict.fromkeys(("encoder_dim", "critic_dim", "world_model_dim"), sizes.hidden_dim)
    # The policy reads z, so a layer wider than z would add little.
    net_arch = [sizes.latent_dim]
    return hidden_dims | {
        "token_dim": sizes.token_dim,
        "latent_dim": sizes.latent_dim,
        "net_arch": net_arch,
        "shortcut": 3.0,
    }
