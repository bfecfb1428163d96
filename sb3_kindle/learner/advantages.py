"""Generalised advantage estimation, on rewards whose credit has moved."""

from dataclasses import dataclass

import torch as th

from sb3_kindle.config import IterationConfig
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.learner.credit import Credit
from sb3_kindle.learner.predictions import Predictions
from sb3_kindle.learner.rewards import Rewards
from sb3_kindle.stats import discounted_sums


@dataclass
class Targets:
    """What the policy and the value function learn from, in reward units; each ``(T, N)``."""

    advantages: th.Tensor
    returns: th.Tensor


def compute_advantages(
    trajectory: Trajectory, predictions: Predictions, rewards: Rewards, credit: Credit, config: IterationConfig
) -> Targets:
    """``A[t] = δ[t] + received[t] − given[t] + γ · λ[t] · A[t + 1]``, within an episode (Schulman et al., 2016).

    A step that has received its credit need not wait for it, and can do without the noise of the steps between. So its
    λ moves from ``gae_lambda`` down to ``credit_lambda``, by the fraction ``received² / (received² + mean δ²)``.
    """
    received = credit.received[-len(credit.given) :]
    certainty = received.square() / (received.square() + rewards.td_errors.square().mean() + 1e-30)
    lambdas = config.gae_lambda + certainty * min(config.credit_lambda - config.gae_lambda, 0.0)
    decays = rewards.gammas * lambdas * (trajectory.valid & ~trajectory.done)
    advantages = discounted_sums(rewards.td_errors + received - credit.given, decays)
    return Targets(advantages, advantages + predictions.values)
