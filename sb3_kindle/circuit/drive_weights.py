"""Moves the four drives' weights towards what the agent cannot game by moving them."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_kindle import config
from sb3_kindle.circuit.circuit import N_OWN_DRIVES, RewardCircuit
from sb3_kindle.stats import RunningMoments, discounted_sums


def alignment_gradient(covariance: np.ndarray, weights: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """The gradient of the correlation between two mixes of advantages, ``weights · A`` and ``goal · A``.

    A natural policy gradient step along the normalised advantage ``weights · A`` raises the return whose advantage is
    ``goal · A`` in proportion to that correlation. So this is the meta-gradient through one update. Each component is
    per unit of its own advantage's std, which puts it within ±1 and lets a faint drive move as fast as a loud one.

    :param covariance: Of the advantages ``A`` of each source of reward, shape ``(K, K)``.
    """
    stds, with_mix, with_goal = np.sqrt(np.diag(covariance).clip(0)), covariance @ weights, covariance @ goal
    mix_variance, goal_variance = weights @ with_mix, goal @ with_goal
    if min(mix_variance, goal_variance) <= 1e-20:
        return np.zeros(len(weights))
    unexplained = with_goal - with_mix * (weights @ with_goal) / mix_variance
    return unexplained / (stds * math.sqrt(goal_variance) + 1e-20)


def within_bounds(log_factors: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Shift and clip the logarithms of the factors on ``base``, so that each is in bounds and the sum is the base's."""
    bound = math.log(config.MOST_WEIGHT_FACTOR)
    low, high = -bound - log_factors.max(), bound - log_factors.min()
    for _ in range(60):  # the sum grows with the shift, so bisection finds it
        shifted = np.clip(log_factors + (low + high) / 2, -bound, bound)
        low, high = ((low + high) / 2, high) if base @ np.exp(shifted) < base.sum() else (low, (low + high) / 2)
    return shifted


class DriveWeights:
    """One task's factors on the base weights, and the statistics from which they learn."""

    def __init__(self) -> None:
        self.log_factors = np.zeros(N_OWN_DRIVES)
        #: Of the products of each source's return, z and 1, in pairs.
        self.products = RunningMoments(0, 0)

    def weights(self, base: np.ndarray) -> np.ndarray:
        """The four weights. A drive that is off stays off."""
        weights, on = base[:N_OWN_DRIVES].copy(), base[:N_OWN_DRIVES] > 0
        if self.log_factors.any() and on.any():
            weights[on] *= np.exp(within_bounds(self.log_factors[on], weights[on]))
        return weights

    def covariance(self, returns: th.Tensor, latents: th.Tensor) -> np.ndarray:
        """Take in some steps, and return the covariance of each source's advantage under a critic linear in z.

        :param returns: Each source's own short return, shape ``(B, K)``.
        :param latents: Shape ``(B, latent_dim)``.
        """
        rows, n = th.cat([returns, latents, th.ones_like(returns[:, :1])], dim=1), returns.shape[1]
        if len(self.products.mean) != rows.shape[1]:  # at birth, or a drive has been added
            self.products = RunningMoments(rows.shape[1], rows.shape[1])
        self.products.merge((rows.T @ rows / len(rows)).cpu(), 0.0, len(rows), config.WEIGHT_WINDOW)
        products = self.products.mean.numpy()
        joint = products[:-1, :-1] - np.outer(products[-1, :-1], products[-1, :-1])
        critics = np.linalg.solve(joint[n:, n:] + config.WEIGHT_RIDGE * np.eye(latents.shape[1]), joint[n:, :n])
        return joint[:n, :n] - joint[:n, n:] @ critics

    def climb(self, gradient: np.ndarray, base: np.ndarray, n_steps: int) -> None:
        """Follow the four weights' gradient for ``n_steps`` env steps."""
        if (on := base > 0).any():
            rate = min(config.WEIGHT_RATE * n_steps, config.LARGEST_WEIGHT_MOVE / 2)
            self.log_factors[on] = within_bounds((self.log_factors + rate * gradient.clip(-1, 1))[on], base[on])

    def learn(
        self, circuit: RewardCircuit, sources: th.Tensor, latents: th.Tensor, valid: th.Tensor, decays: th.Tensor
    ) -> None:
        """One step. The goal is health plus the task's reward, at a rate of exchange that never moves.

        :param sources: Each drive's unweighted reward and then the env's as it is paid, shape ``(T, N, n_drives + 1)``.
        :param decays: ``γλ`` within an episode and 0 at its end, shape ``(T, N)``.
        """
        # Centred, or the returns would differ by how soon the rollout ends.
        centred = (sources - sources[valid].mean(0)) * valid[..., None]
        returns = discounted_sums(centred, decays[..., None])
        health = [config.CircuitConfig.homeostatic_weight * (drive is circuit.homeostasis) for drive in circuit.drives]
        covariance = self.covariance(returns[valid], latents[valid])
        gradient = alignment_gradient(covariance, np.r_[circuit.weights, 1.0], np.r_[health, 1.0])
        self.climb(gradient[:N_OWN_DRIVES], circuit.base_weights[:N_OWN_DRIVES], int(valid.sum()))

    def state_dict(self) -> dict[str, Any]:
        return {"log_factors": self.log_factors, "products": dict(self.products.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.log_factors, self.products = state["log_factors"], RunningMoments(*state["products"]["mean"].shape)
        self.products.load_state_dict(state["products"])
