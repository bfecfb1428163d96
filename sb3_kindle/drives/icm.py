"""The intrinsic curiosity module (Pathak et al., 2017)."""

import torch as th
from torch import nn

from sb3_kindle.drives.bonus import LearnedBonus, Transitions
from sb3_kindle.drives.networks import InverseDynamics, mlp


class ICM(LearnedBonus):
    """Raw value: ``mean((f(φ(s), a) − φ(s'))²)``, the error of a forward model ``f`` on inverse-dynamics features φ.

    It takes the keywords of :class:`LearnedBonus`.
    """

    name = "icm"

    def make_networks(self) -> dict[str, nn.Module]:
        hidden_dim, feature_dim = self.hidden_dim, self.feature_dim
        phi = InverseDynamics(self.agent_observation_space, self.agent_action_space, hidden_dim, feature_dim)
        return {"phi": phi, "forward_model": mlp(feature_dim + phi.actions.width, hidden_dim, feature_dim)}

    def _errors(self, features: th.Tensor, actions: th.Tensor, next_features: th.Tensor) -> th.Tensor:
        # As long as φ. Beside it a plain one-hot vector is so faint that the model is slow to notice the action.
        codes = self.networks.phi.encode(actions) * self.feature_dim**0.5
        predicted = self.networks.forward_model(th.cat([features, codes], dim=1))
        return (predicted - next_features).square().mean(1)

    def bonus(self, batch: Transitions, first: th.Tensor, valid: th.Tensor) -> th.Tensor:
        return self._errors(self.networks.phi(batch.before), batch.actions, self.networks.phi(batch.after))

    def loss(self, batch: Transitions) -> th.Tensor:
        phi = self.networks.phi
        features, next_features = phi(batch.before), phi(batch.after)
        # Detached, or φ could cut the forward loss by becoming the same for every state.
        forward_loss = self._errors(features.detach(), batch.actions, next_features.detach()).mean()
        return forward_loss + phi.loss(features, batch.actions, next_features)
