"""Causal attention that finds which earlier action a reward was due to."""

import math
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_kindle.models.layers import xavier_linear
from sb3_kindle.stats import RunningMoments

KEY_DIM = 16
HIDDEN_DIM = 64
# Attention that sharpens before the effects are known settles on a wrong step, and then hardly sees the right one.
ATTENTION_GAIN = 0.25
# TD errors are mostly noise. A layer with a small gain learns slowly, and so averages over more of them.
DIRECT_EFFECT_GAIN = 0.25
# The assigner's targets are cut at this many standard deviations. The rest of a reward stays at its own step.
MAX_TARGET_STDS = 30.0


class Explanation(NamedTuple):
    """The predicted reward of ``C`` steps is ``baseline + shares.sum(-1)``.

    :param baseline: What the step's own state and action predict, shape ``(B, C)``.
    :param weights: The attention α on each step of the window, shape ``(B, C, W)``. Rows sum to 1.
    :param shares: α times what the step's choice of action did to the reward, shape ``(B, C, W)``.
    """

    baseline: th.Tensor
    weights: th.Tensor
    shares: th.Tensor


def window_lags(n_queries: int, n_keys: int, device: th.device) -> th.Tensor:
    """How far each step of a window lies before each of its last ``n_queries`` steps; shape ``(C, W)``."""
    positions = th.arange(n_keys, device=device)
    return positions[n_keys - n_queries :, None] - positions


class CreditAssigner(nn.Module):
    """Predicts a reward as a baseline plus an attention-weighted sum over the last ``horizon`` (z, action) pairs.

    Each term is linear in the step's *contrast*: its action less the policy's expected action. So a term is zero on
    average, and only what the choice between actions changed can be put on it. The reward itself is never an input.

    A step's *features* are its z and then its token. In z a rare sign is mixed into every value, and as faint as a
    common one. In the token it is large and has weights of its own, which the noise of other steps does not reach.
    """

    def __init__(self, latent_dim: int, token_dim: int, action_dim: int, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.latent_dim, feature_dim = latent_dim, latent_dim + token_dim
        self.from_latent = xavier_linear(latent_dim, HIDDEN_DIM)
        self.from_action = nn.Linear(action_dim, HIDDEN_DIM, bias=False)
        nn.init.normal_(self.from_action.weight)
        self.activation = activation_fn()
        self.baseline = xavier_linear(HIDDEN_DIM, 1, gain=0.01)
        self.key_and_gate = xavier_linear(feature_dim, 2 * KEY_DIM, gain=1.25)
        self.key_and_gate.weight.data[:, :latent_dim] *= 0.1  # at birth the tokens tell steps apart
        self.query = xavier_linear(feature_dim, KEY_DIM, gain=0.03)
        self.effect = nn.Linear(action_dim, KEY_DIM, bias=False)
        nn.init.normal_(self.effect.weight, std=0.5)
        self.readout = xavier_linear(feature_dim, KEY_DIM, gain=0.01)
        self.direct = xavier_linear(feature_dim, action_dim, gain=0.01)

    def direct_effects(self, features: th.Tensor, contrasts: th.Tensor) -> th.Tensor:
        """What each choice did to its own step's TD error: to the reward, and to the worth of the next state."""
        return DIRECT_EFFECT_GAIN * (self.direct(features) * contrasts).sum(-1)

    def forward(
        self, features: th.Tensor, contrasts: th.Tensor, actions: th.Tensor, ages: th.Tensor, horizon: int
    ) -> Explanation:
        """Explain the rewards of the last ``C`` steps of each window.

        :param features: Windows of consecutive steps of one env, shape ``(B, W, latent_dim + token_dim)``.
        :param contrasts: Shape ``(B, W, action_dim)``.
        :param actions: Codes of the explained steps' own actions, shape ``(B, C, action_dim)``.
        :param ages: How many steps of the same episode precede each explained step, shape ``(B, C)``.
        """
        n_queries = ages.shape[1]
        now = features[:, -n_queries:].contiguous()
        hidden = self.from_latent(now[..., : self.latent_dim]) + self.from_action(actions)
        baseline = self.baseline(self.activation(hidden)).squeeze(-1)

        keys, gates = self.key_and_gate(features).chunk(2, dim=-1)
        scores = ATTENTION_GAIN * self.query(now) @ keys.mT
        lags = window_lags(n_queries, features.shape[1], features.device)
        visible = lags.where(lags >= 0, horizon).float() <= ages.clamp(max=horizon - 1).float().unsqueeze(-1)
        weights = scores.where(visible, -math.inf).softmax(-1)

        effects = self.readout(now) / math.sqrt(KEY_DIM) @ (self.effect(contrasts) * (1 + gates)).mT
        # The step's own action is the baseline's business. Attention on it says that the past is not to thank.
        return Explanation(baseline, weights, weights * effects * (lags > 0).to(effects.dtype))


class CreditRecord(nn.Module):
    """The unit of the assigner's targets in one env, and how well it has predicted them there.

    An assigner that explains nothing still has errors, and they would push the policy the same way every time. So
    credit moves only as far as it has predicted rewards that the assigner had not yet learned from.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rewards = RunningMoments()
        #: Decaying sums of predicted × observed, of its square, and of predicted².
        self.sums = nn.Buffer(th.zeros(3, dtype=th.float64))

    def observe(self, rewards: th.Tensor, window: int) -> None:
        """Take in a rollout's rewards. One outlier does not set the unit."""
        if self.rewards.variance > 0 and self.rewards.count >= len(rewards):
            rewards = self.rewards.mean + self.rewards.std * self.standardize(rewards - self.rewards.mean)
        self.rewards.update(rewards, window)

    def standardize(self, differences: th.Tensor) -> th.Tensor:
        """Differences between rewards, in the assigner's unit."""
        return (differences / (float(self.rewards.std) or 1.0)).clamp(-MAX_TARGET_STDS, MAX_TARGET_STDS)

    def estimate_trust(self, predicted: th.Tensor, observed: th.Tensor, window: int, z_score: float) -> float:
        """Take in a rollout, and return the fraction of its credit to move.

        That is the slope of ``observed`` on ``predicted``, less ``z_score`` standard errors, clipped to [0, 1].

        :param predicted: What the attention put on the past.
        :param observed: What the baseline left of each reward.
        """
        decay = math.exp(-predicted.numel() / window)
        products = predicted * observed
        terms = th.stack([products.sum(), products.square().sum(), predicted.square().sum()])
        self.sums.mul_(self.sums.new_tensor([decay, decay**2, decay])).add_(terms)
        product_sum, product_squares, predicted_squares = self.sums.tolist()
        slope = (product_sum - z_score * math.sqrt(product_squares)) / (predicted_squares + 1e-30)
        return min(max(slope, 0.0), 1.0)
