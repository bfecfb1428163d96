"""The layers of the policy and the value function. Each has an output for the exploration head and the task head."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_kindle.config import HEAD_NAMES
from sb3_kindle.models.layers import xavier_linear
from sb3_kindle.stats import RunningMoments

HEAD_COUNT = len(HEAD_NAMES)
MIN_STD = 1e-6
HIDDEN_GAIN = math.sqrt(2)
# Small output weights start the policy near uniform.
OUTPUT_GAIN = 0.01

#: The index of one head for all rows, or a tensor ``(B,)`` with an index for each row.
type Heads = int | th.Tensor


def select_head(values: th.Tensor, heads: Heads) -> th.Tensor:
    """From ``(..., B, HEAD_COUNT, K)``, each row's own head: ``(..., B, K)``."""
    if isinstance(heads, int):
        return values.select(-2, heads)
    return th.where(heads.bool().unsqueeze(-1), values.select(-2, 1), values.select(-2, 0))


def encode_heads(heads: th.Tensor) -> th.Tensor:
    """One-hot floats, shape ``(..., HEAD_COUNT)``."""
    return th.stack([1 - heads, heads], dim=-1).float()


def average_by_head(values: th.Tensor, head_masks: th.Tensor) -> th.Tensor:
    """Each head's mean of ``values (B,)``, for ``head_masks (B, HEAD_COUNT)``; 0 for a head with no row."""
    return (values.unsqueeze(1) * head_masks).sum(0) / head_masks.sum(0).clamp(min=1.0)


class PolicyOutput(NamedTuple):
    """What an action adapter turns into a distribution.

    :param outputs: Logits, or mean actions; shape ``(B, head_dim)``.
    :param hidden: The last hidden layer, which gSDE reads.
    """

    outputs: th.Tensor
    hidden: th.Tensor
    heads: Heads


class Trunk(nn.Sequential):
    """A small MLP on z, without an output layer."""

    def __init__(
        self, latent_dim: int, net_arch: Sequence[int], activation_fn: type[nn.Module], ortho_init: bool
    ) -> None:
        super().__init__(*create_mlp(latent_dim, -1, list(net_arch), activation_fn))
        self.out_dim = [latent_dim, *net_arch][-1]
        if ortho_init:
            self.apply(lambda layer: BasePolicy.init_weights(layer, HIDDEN_GAIN))


class ActionNetwork(nn.Module):
    """A trunk, and the output layer from which both heads' actions in every env are read.

    The critic and the world model dominate what z holds. So the trunk also gets a residual path from the token, which
    only the policy's gradient trains.
    """

    def __init__(
        self,
        trunk: Trunk,
        token_dim: int,
        latent_dim: int,
        head_dim: int,
        activation_fn: type[nn.Module],
        ortho_init: bool,
    ) -> None:
        super().__init__()
        self.token_path = nn.Sequential(
            xavier_linear(token_dim, latent_dim, HIDDEN_GAIN), activation_fn(), xavier_linear(latent_dim, latent_dim)
        )
        self.trunk = trunk
        self.output = nn.Linear(trunk.out_dim, HEAD_COUNT * head_dim)
        if ortho_init:
            BasePolicy.init_weights(self.output, OUTPUT_GAIN)

    def compute_outputs(self, latents: th.Tensor, tokens: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The outputs of both heads, ``(B, HEAD_COUNT, head_dim)``, and the last hidden layer."""
        hidden = self.trunk(latents + self.token_path(tokens))
        return self.output(hidden).unflatten(-1, (HEAD_COUNT, -1)), hidden

    def forward(self, latents: th.Tensor, tokens: th.Tensor, heads: Heads) -> PolicyOutput:
        outputs, hidden = self.compute_outputs(latents, tokens)
        return PolicyOutput(select_head(outputs, heads), hidden, heads)


class ReturnScale(RunningMoments):
    """The running mean and standard deviation of each head's returns."""

    def __init__(self) -> None:
        super().__init__(HEAD_COUNT)

    @property
    def std(self) -> th.Tensor:
        return self.variance.sqrt().clamp(min=MIN_STD)

    def standardize(self, returns: th.Tensor, heads: Heads) -> th.Tensor:
        return ((returns - self.mean[heads]) / self.std[heads]).float()

    def to_returns(self, standardized: th.Tensor, heads: Heads) -> th.Tensor:
        """As float64, since float32 would lose the differences between states next to a large mean."""
        return self.mean[heads] + self.std[heads] * standardized.double()

    def observe(self, returns: th.Tensor, head_masks: th.Tensor, window: int) -> tuple[th.Tensor, th.Tensor]:
        """Update the moments from ``returns (B,)``.

        :return: For each head, the gain and shift that keep an output layer's predictions unchanged (PopArt; van
            Hasselt et al., 2016). Otherwise a wider std would stretch the values, and widen itself again through the
            bootstrap. A head's first returns get no shift, so that its predictions start at their mean.
        """
        old_mean = self.mean.clone()
        old_std = self.std
        has_history = self.count > 0
        mean = average_by_head(returns, head_masks)
        variance = average_by_head((returns - head_masks.double() @ mean).square(), head_masks)
        self.merge(mean, variance, head_masks.sum(0), max(window, 4 * len(returns)))
        std = self.std
        return (old_std / std).where(has_history, 1.0).float(), (has_history * (old_mean - self.mean) / std).float()


class ValueReadout(nn.Module):
    """Reads each head's standardised value in one env from the shared value network."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.output = nn.Linear(hidden_dim, HEAD_COUNT)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.returns = ReturnScale()

    def forward(self, hidden: th.Tensor, heads: Heads) -> th.Tensor:
        return select_head(self.output(hidden).unsqueeze(-1), heads).squeeze(-1)

    @th.no_grad()
    def observe(self, returns: th.Tensor, head_masks: th.Tensor, window: int) -> None:
        gain, shift = self.returns.observe(returns, head_masks, window)
        self.output.weight.mul_(gain.unsqueeze(1))
        self.output.bias.mul_(gain).add_(shift)
