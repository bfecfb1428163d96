"""Exploration via elliptical episodic bonuses (Henaff et al., 2022)."""

from typing import Any

import torch as th
from torch import nn

from sb3_kindle import checks
from sb3_kindle.arrays import may_be_any, where_rows
from sb3_kindle.circuit import Reading, Steps
from sb3_kindle.drives.bonus import LearnedBonus, Transitions
from sb3_kindle.drives.networks import InverseDynamics


def add_to_ellipses(inverses: th.Tensor, features: th.Tensor) -> th.Tensor:
    """Return ``φᵀ C⁻¹ φ``, and turn the inverses into ``(C + φ φᵀ)⁻¹`` by the Sherman-Morrison formula.

    :param inverses: ``C⁻¹``, shape ``(B, d, d)``.
    :param features: φ, shape ``(B, d)``.
    """
    column = inverses @ features[:, :, None]  # (B, d, 1)
    bonus = features[:, None] @ column  # (B, 1, 1)
    inverses.baddbmm_(column / (1 + bonus), column.mT, alpha=-1)
    return bonus.flatten()


class E3B(LearnedBonus):
    """Raw value: ``φ(s')ᵀ C⁻¹ φ(s')``, with ``C = ridge · I + Σ φ φᵀ`` over the episode's earlier states.

    φ are inverse-dynamics features. For one-hot features, the bonus is about one over the visits in this episode.

    :param ridge: The smaller it is, the more a direction that the episode has not shown pays.
    :param keywords: Those of :class:`LearnedBonus`.
    """

    name = "e3b"
    _not_saved = ("_running",)

    def __init__(self, weight: float | None = None, *, ridge: float = 0.1, **keywords: Any) -> None:
        super().__init__(weight, **keywords)
        self.ridge = checks.number("ridge", ridge, 0, strict=True)

    def make_networks(self) -> dict[str, nn.Module]:
        env_spaces = (self.agent_observation_space, self.agent_action_space)
        return {"phi": InverseDynamics(*env_spaces, self.hidden_dim, self.feature_dim)}

    def _empty(self) -> th.Tensor:
        # In float32, the rounding of a long episode's updates could turn the bonus negative.
        return th.eye(self.feature_dim, dtype=th.float64, device=self.device) / self.ridge

    @th.inference_mode(False)  # it is written in place
    def set_copies(self, n_copies: int) -> None:
        super().set_copies(n_copies)
        #: ``C⁻¹`` of each env.
        self.inverses = self._running = self._empty().repeat(n_copies, 1, 1)

    def read(self, steps: Steps) -> Reading:
        # Frozen episodes must still fill their ellipses, so they do that in a copy, which is never saved.
        if not steps.frozen:
            self._running = self.inverses
        elif self._running is self.inverses:
            with th.inference_mode(False):
                self._running = self.inverses.clone()
        return super().read(steps)

    def bonus(self, batch: Transitions, first: th.Tensor, valid: th.Tensor) -> th.Tensor:
        phi, inverses, bonuses = self.networks.phi, self._running, []
        for t, features in enumerate(phi(batch.after).double().unflatten(0, valid.shape)):
            if may_be_any(fresh := first[t] & valid[t]):
                starts = phi([field.unflatten(0, valid.shape)[t] for field in batch.before]).double()
                th.where(fresh[:, None, None], self._empty(), inverses, out=inverses)
                add_to_ellipses(inverses, where_rows(fresh, starts, 0.0))
            bonuses.append(add_to_ellipses(inverses, where_rows(valid[t], features, 0.0)))
        return th.cat(bonuses)

    def loss(self, batch: Transitions) -> th.Tensor:
        phi = self.networks.phi
        return phi.loss(phi(batch.before), batch.actions, phi(batch.after))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._running = self.inverses
