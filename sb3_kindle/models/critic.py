"""The twin Q networks of one env."""

import math
from copy import deepcopy

import torch as th
from torch import nn

from sb3_kindle.models.heads import HEAD_COUNT, ReturnScale

TWIN_COUNT = 2


def _normalize(features: th.Tensor) -> th.Tensor:
    """The norm bounds the values of actions that were never tried, which keeps bootstrapping stable."""
    return th.layer_norm(features, features.shape[-1:])


class TwinLinear(nn.Module):
    """Two linear layers in one product, from ``(2, B, in_dim)`` or ``(B, in_dim)`` to ``(2, B, out_dim)``."""

    def __init__(self, in_dim: int, out_dim: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(gain / math.sqrt(in_dim) * th.randn(TWIN_COUNT, in_dim, out_dim))
        self.bias = nn.Parameter(th.zeros(TWIN_COUNT, 1, out_dim))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return th.baddbmm(self.bias, inputs.expand(TWIN_COUNT, -1, -1), self.weight)


class QNetworks(nn.Module):
    """Each head's standardised return for an action in z, if that head acts afterwards.

    A continuous action is an input, and a residual block follows it. For discrete actions the outputs are a value and
    an advantage for each choice (Wang et al., 2016). Q is then linear in the action's code, so the policy's
    probabilities in place of the code give the exact mean.
    """

    def __init__(
        self, latent_dim: int, action_width: int, continuous: bool, hidden_dim: int, activation_fn: type[nn.Module]
    ) -> None:
        super().__init__()
        self.continuous = continuous
        self.activation = activation_fn()
        self.from_latent = TwinLinear(latent_dim, hidden_dim)
        if continuous:
            self.from_action = TwinLinear(action_width, hidden_dim)
            self.block_input = TwinLinear(hidden_dim, hidden_dim)
            self.block_output = TwinLinear(hidden_dim, hidden_dim)
        self.hidden = TwinLinear(hidden_dim, hidden_dim)
        self.output = TwinLinear(hidden_dim, HEAD_COUNT * (1 if continuous else 1 + action_width), gain=0.0)

    def compute_features(self, latents: th.Tensor, actions: th.Tensor | None) -> th.Tensor:
        """Shape ``(2, B, hidden_dim)``. Only continuous ``actions (B, action_width)`` are read.

        Several consecutive ``actions`` may share one row of ``latents``.
        """
        features = self.from_latent(latents)
        if self.continuous:
            action_features = self.from_action(actions).unflatten(1, (len(latents), -1))
            features = (features.unsqueeze(2) + action_features).flatten(1, 2)
            features = features + self.block_output(self.activation(self.block_input(_normalize(features))))
        return self.activation(_normalize(self.hidden(self.activation(_normalize(features)))))

    def compute_outputs(self, features: th.Tensor) -> th.Tensor:
        """Each head's Q, shape ``(2, B, HEAD_COUNT, 1)``; or its value and advantages, ``(..., 1 + action_width)``."""
        return self.output(features).unflatten(-1, (HEAD_COUNT, -1))

    def read_q_values(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """From ``outputs`` and the codes of actions, both with their values along the last axis."""
        if self.continuous:
            return outputs[..., 0]
        return outputs[..., 0] + (outputs[..., 1:] * (actions - actions.mean(-1, keepdim=True))).sum(-1)

    def forward(self, latents: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Each twin's Q for each head, shape ``(2, B, HEAD_COUNT)``."""
        return self.read_q_values(self.compute_outputs(self.compute_features(latents, actions)), actions.unsqueeze(1))


class NextLatentHead(nn.Module):
    """Predicts the next z from each twin's features. That teaches them far more at each step than a return does."""

    def __init__(
        self, latent_dim: int, action_width: int, continuous: bool, hidden_dim: int, activation_fn: type[nn.Module]
    ) -> None:
        super().__init__()
        # A one-hot code has one active value, which must count as much as all the features.
        self.from_action = None if continuous else TwinLinear(action_width, hidden_dim, gain=math.sqrt(action_width))
        self.activation = activation_fn()
        self.output = TwinLinear(hidden_dim, latent_dim)

    def forward(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        if self.from_action is not None:
            features = self.activation(_normalize(features + self.from_action(actions)))
        return self.output(features)


class Critic(nn.Module):
    """The Q networks, their slowly following target copy, and the statistics that give them a unit."""

    def __init__(
        self, latent_dim: int, action_width: int, continuous: bool, hidden_dim: int, activation_fn: type[nn.Module]
    ) -> None:
        super().__init__()
        self.online = QNetworks(latent_dim, action_width, continuous, hidden_dim, activation_fn)
        self.target = deepcopy(self.online).requires_grad_(False)
        self.next_latent = NextLatentHead(latent_dim, action_width, continuous, hidden_dim, activation_fn)
        self.returns = ReturnScale()
        #: The running mean of each head's squared, standardised error.
        self.error_variance = nn.Buffer(th.ones(HEAD_COUNT))

    @th.no_grad()
    def observe(self, returns: th.Tensor, head_masks: th.Tensor, window: int) -> None:
        """Update the returns' statistics, and rescale both output layers so that no Q changes."""
        gain, shift = self.returns.observe(returns, head_masks, window)
        for layer in (self.online.output, self.target.output):
            layer.weight.unflatten(-1, (HEAD_COUNT, -1)).mul_(gain.unsqueeze(1))
            # The same shift of every advantage cancels in Q.
            layer.bias.unflatten(-1, (HEAD_COUNT, -1)).mul_(gain.unsqueeze(1)).add_(shift.unsqueeze(1))

    @th.no_grad()
    def update_target(self, rate: th.Tensor) -> None:
        for target, online in zip(self.target.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online, rate)
