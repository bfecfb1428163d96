"""How layers are born."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn


def xavier_linear(in_dim: int, out_dim: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(in_dim, out_dim)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


@contextmanager
def private_seed(seed: int) -> Iterator[None]:
    """Initialise modules from a seed, and leave torch's global generator as it was."""
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        yield
