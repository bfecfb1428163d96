"""Random network distillation (Burda et al., 2018)."""

import torch as th
from torch import nn

from sb3_kindle.drives.bonus import LearnedBonus, Transitions
from sb3_kindle.drives.networks import Embedding


class RND(LearnedBonus):
    """Raw value: ``mean((f̂(s') − f(s'))²)``, where ``f`` is a fixed random network that ``f̂`` learns to imitate.

    It takes the keywords of :class:`LearnedBonus`.
    """

    name = "rnd"

    def make_networks(self) -> dict[str, nn.Module]:
        sizes = (self.agent_observation_space, self.hidden_dim, self.feature_dim)
        return {"target": Embedding(*sizes).requires_grad_(False), "predictor": Embedding(*sizes)}

    def _errors(self, batch: Transitions) -> th.Tensor:
        return (self.networks.predictor(batch.after) - self.networks.target(batch.after)).square().mean(1)

    def bonus(self, batch: Transitions, first: th.Tensor, valid: th.Tensor) -> th.Tensor:
        return self._errors(batch)

    def loss(self, batch: Transitions) -> th.Tensor:
        return self._errors(batch).mean()
