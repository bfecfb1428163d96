"""The networks of which the bonuses are made."""

import math
from collections.abc import Sequence
from functools import partial

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn import functional as F

from sb3_kindle.models.actions import ActionOptions, action_width, make_action_adapter
from sb3_kindle.models.heads import PolicyOutput
from sb3_kindle.models.observations import ObservationAdapter, ObservationOptions
from sb3_kindle.models.standardiser import Standardiser


def mlp(in_dim: int, hidden_dim: int, out_dim: int) -> nn.Module:
    network = nn.Sequential(*create_mlp(in_dim, out_dim, [hidden_dim]))
    return network.apply(partial(BasePolicy.init_weights, gain=math.sqrt(2)))


class Embedding(nn.Module):
    """Features ``(B, feature_dim)`` of any observation.

    Pictures are standardised pixel by pixel, as other values are. Otherwise their background would decide the features
    of a random network.
    """

    def __init__(self, space: spaces.Space, hidden_dim: int, feature_dim: int) -> None:
        super().__init__()
        self.adapter = ObservationAdapter(space, ObservationOptions(hidden_dim, normalize_images=False))
        fields = self.adapter.layout.fields
        self.pictures = nn.ModuleList(Standardiser(field) if field.is_picture else nn.Identity() for field in fields)
        self.network = mlp(hidden_dim, hidden_dim, feature_dim)

    def forward(self, observation: Sequence[th.Tensor]) -> th.Tensor:
        scaled = [scale(field).view_as(field) for scale, field in zip(self.pictures, observation, strict=True)]
        return self.network(self.adapter(scaled))

    def observe(self, observation: Sequence[th.Tensor]) -> None:
        """Update the statistics that the values are scaled by."""
        self.adapter.observe(observation)
        for scale, field in zip(self.pictures, observation, strict=True):
            if isinstance(scale, Standardiser):
                scale.observe(field)


class InverseDynamics(nn.Module):
    """Features φ that learn to tell the action from ``(φ(s), φ(s'))``, and so leave out what no action changes."""

    def __init__(self, space: spaces.Space, action_space: spaces.Space, hidden_dim: int, feature_dim: int) -> None:
        super().__init__()
        self.embedding = Embedding(space, hidden_dim, feature_dim)
        options = ActionOptions(action_width(action_space), hidden_dim)
        # With σ fixed, the likelihood of a continuous action is a squared error.
        self.actions = make_action_adapter(action_space, options).requires_grad_(False)
        self.head = mlp(2 * feature_dim, hidden_dim, self.actions.width)

    def forward(self, observation: Sequence[th.Tensor]) -> th.Tensor:
        """φ, layer-normalised so that no bonus grows merely because the weights do."""
        features = self.embedding(observation)
        return F.layer_norm(features, features.shape[1:])

    def encode(self, actions: th.Tensor) -> th.Tensor:
        """Actions as one-hot vectors or scaled to ±1, shape ``(B, width)``."""
        return self.actions.encode(self.actions.limit(actions))

    def loss(self, features: th.Tensor, actions: th.Tensor, next_features: th.Tensor) -> th.Tensor:
        """``−ln p(a | φ(s), φ(s'))``, averaged over the batch."""
        both = th.cat([features, next_features], dim=1)
        output = PolicyOutput(self.head(both), both, heads=0)
        return -self.actions.stats(output, self.encode(actions), None).log_prob.mean()
