"""One action head of fixed width, read as any action space.

An action has three forms. The *sample* is what was drawn, in the env's units. :meth:`ActionAdapter.limit` makes it
what the env receives. The *code* is a vector as wide as the head, for the core: one-hot, or scaled to ±1.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions
from torch import nn
from torch.nn import functional as F

from sb3_kindle.arrays import beside, cast
from sb3_kindle.layout import WIDEST_BOUNDS
from sb3_kindle.models.heads import HEAD_COUNT, PolicyOutput, select_head

# Added to the logit of an action that cannot be taken. Finite, so that 0 × log 0 is 0.
BARRED = -1e8
# The default initial σ and the largest σ, as fractions of half the action's range. Wider noise is mostly clipped away.
INITIAL_SIGMA = 0.7
MAX_SIGMA = 1.0
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


@dataclass(frozen=True)
class ActionOptions:
    """How the head is read. Apart from the first two and the last, these are SB3's ``policy_kwargs`` of the same names.

    :param hidden_dim: Width of the policy's last hidden layer, on which gSDE's noise depends.
    """

    head_dim: int
    hidden_dim: int
    use_sde: bool = False
    log_std_init: float | None = None
    full_std: bool = True
    use_expln: bool = False
    squash_output: bool = False
    sigma_per_head: bool = False


class ActionStats(NamedTuple):
    """A policy's view of a batch of actions.

    Each tensor has shape ``(B,)``.

    :param entropy: In nats.
    :param max_entropy: That of uniform choice among the legal actions; None for continuous actions.
    :param log_coverage: Mean log-probability of the legal actions; None for continuous actions.
    """

    log_prob: th.Tensor
    entropy: th.Tensor
    max_entropy: th.Tensor | None = None
    log_coverage: th.Tensor | None = None


def group_sizes(space: spaces.Space) -> np.ndarray:
    if isinstance(space, spaces.MultiBinary):
        return np.full(math.prod(space.shape), 2)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
    raise ValueError(f"The action space {space} is not supported. Use Discrete, Box, MultiDiscrete or MultiBinary.")


def action_width(space: spaces.Space) -> int:
    """How many of the head's outputs a space reads."""
    if not isinstance(space, spaces.Box):
        return int(group_sizes(space).sum())
    return math.prod(space.shape)


class ActionAdapter(nn.Module, ABC):
    """Reads the first ``width`` outputs of the head. ``legal`` is a mask of shape ``(B, width)``, or None."""

    #: The shape of one env's exploration noise.
    noise_shape: tuple[int, ...]
    sample_dtype: type

    def __init__(self, space: spaces.Space, options: ActionOptions) -> None:
        super().__init__()
        self.space, self.options = space, options
        self.shape = tuple(space.shape or ())
        self.width = action_width(space)
        if self.width > options.head_dim:
            raise ValueError(
                f"The action space {space} needs {self.width} outputs, and the head has head_dim={options.head_dim}. "
                f"Create the model with policy_kwargs=dict(head_dim={self.width})."
            )

    @abstractmethod
    def draw_noise(self, *batch_shape: int, generator: th.Generator | None = None) -> th.Tensor:
        """Exploration noise for :meth:`choose`."""

    @abstractmethod
    def choose(self, policy: PolicyOutput, noise: th.Tensor | None, legal: th.Tensor | None) -> th.Tensor:
        """Samples of shape ``(B, *space.shape)``; without noise, the likeliest action."""

    def limit(self, samples: th.Tensor) -> th.Tensor:
        """What the env receives."""
        return samples

    def for_env(self, actions: Any) -> Any:
        """Limited actions, as an array or tensor, in the space's own dtype."""
        space: Any = self.space
        array = cast(actions, space.dtype)
        # A float64 bound can lie just inside its float32 neighbour.
        return array.clip(beside(array, space.low), beside(array, space.high)) if space.dtype == np.float64 else array

    @abstractmethod
    def encode(self, samples: th.Tensor) -> th.Tensor:
        """Codes of shape ``(B, head_dim)``."""

    def executed(self, codes: th.Tensor) -> th.Tensor:
        """The codes of what the env received."""
        return codes

    @abstractmethod
    def expected(self, head: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        """The mean code under the policy, shape ``(B, head_dim)``."""

    @abstractmethod
    def stats(self, policy: PolicyOutput, codes: th.Tensor, legal: th.Tensor | None) -> ActionStats:
        """Differentiable log-probabilities and entropy."""

    @abstractmethod
    def compute_entropy_at(self, stats: ActionStats, fraction: th.Tensor) -> th.Tensor:
        """For each row of ``stats``, a fraction of the largest entropy in nats.

        For continuous actions, it is the entropy at which σ is that fraction of half the range.
        """

    @abstractmethod
    def distribution(self, policy: PolicyOutput, legal: th.Tensor | None) -> distributions.Distribution:
        """The same policy as one of SB3's distributions."""

    def to_sb3(self, samples: th.Tensor) -> th.Tensor:
        """Samples as SB3's policies return them and its buffers hold them."""
        return samples

    def from_sb3(self, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor | float]:
        """The inverse of :meth:`to_sb3`, and what SB3 adds to the samples' log-probabilities."""
        return actions, 0.0

    def _padded(self, values: th.Tensor) -> th.Tensor:
        return F.pad(values, (0, self.options.head_dim - self.width))


class Choices(ActionAdapter):
    """Discrete, MultiDiscrete and MultiBinary actions: one softmax for each group of outputs."""

    sample_dtype = np.int64

    def __init__(self, space: spaces.Space, options: ActionOptions) -> None:
        super().__init__(space, options)
        sizes = group_sizes(space)
        self.single = len(sizes) == 1
        self.noise_shape = (len(sizes), int(sizes.max()))
        # A single group spans the whole head, so that one compiled update serves every Discrete env.
        places = np.arange(options.head_dim if self.single else sizes.max())
        used = places < sizes[:, None]  # (groups, places)
        slots = np.where(used, (np.cumsum(sizes) - sizes)[:, None] + places, 0)
        starts = np.broadcast_to(np.ravel(getattr(space, "start", 0)), sizes.shape).astype(np.int64)
        self.plain = isinstance(space, spaces.Discrete) and not starts.any()
        self.slots = nn.Buffer(th.tensor(slots), persistent=False)
        self.padding = nn.Buffer(th.tensor(np.where(used, 0, BARRED), dtype=th.float32), persistent=False)
        self.starts = nn.Buffer(th.tensor(starts), persistent=False)

    def _grouped(self, outputs: th.Tensor) -> th.Tensor:
        """``(B, head_dim)`` as ``(B, groups, places)``."""
        return outputs.unsqueeze(1) if self.single else outputs[:, self.slots]

    def _bars(self, legal: th.Tensor | None) -> th.Tensor:
        return self.padding if legal is None else self.padding.where(self._grouped(self._padded(legal)), BARRED)

    def draw_noise(self, *batch_shape: int, generator: th.Generator | None = None) -> th.Tensor:
        # Gumbel noise: the largest of logit + noise is a sample from the softmax.
        uniform = th.rand(*batch_shape, *self.noise_shape, generator=generator, device=self.padding.device)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()

    def choose(self, policy: PolicyOutput, noise: th.Tensor | None, legal: th.Tensor | None) -> th.Tensor:
        if self.plain and legal is None:  # the usual case, in a third of the operations
            scores = policy.outputs.narrow(1, 0, self.width)
            return (scores if noise is None else scores + noise[:, 0]).argmax(1)
        scores = (self._grouped(policy.outputs) + self._bars(legal))[..., : self.noise_shape[1]]
        return ((scores if noise is None else scores + noise).argmax(-1) + self.starts).view(-1, *self.shape)

    def encode(self, samples: th.Tensor) -> th.Tensor:
        places = samples.reshape(-1, len(self.starts)).long() - self.starts + self.slots[:, 0]
        return self.padding.new_zeros(len(places), self.options.head_dim).scatter_(1, places, 1.0)

    def expected(self, head: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        probs = (self._grouped(head) + self._bars(legal)).softmax(-1)
        return probs[:, 0] if self.single else th.zeros_like(head).index_add_(1, self.slots.flatten(), probs.flatten(1))

    def stats(self, policy: PolicyOutput, codes: th.Tensor, legal: th.Tensor | None) -> ActionStats:
        logits = self._grouped(policy.outputs)
        bars = self._bars(legal)
        allowed = (bars == 0).float()
        n_allowed = allowed.sum(-1, keepdim=True)
        log_probs = (logits + bars).log_softmax(-1)
        allowed_log_probs = log_probs * allowed
        return ActionStats(
            log_prob=(allowed_log_probs * self._grouped(codes)).sum((1, 2)),
            entropy=-(allowed_log_probs.exp() * allowed_log_probs).sum((1, 2)),  # exp() is slow where it underflows
            max_entropy=n_allowed.log().sum((-2, -1)).expand(len(logits)),
            log_coverage=(allowed_log_probs / n_allowed).sum((1, 2)),
        )

    def compute_entropy_at(self, stats: ActionStats, fraction: th.Tensor) -> th.Tensor:
        assert stats.max_entropy is not None
        return fraction * stats.max_entropy

    def distribution(self, policy: PolicyOutput, legal: th.Tensor | None) -> distributions.Distribution:
        logits = policy.outputs[:, : self.width]
        if legal is not None:
            logits = logits.where(legal, BARRED)
        if isinstance(self.space, spaces.Discrete):
            return distributions.CategoricalDistribution(self.width).proba_distribution(logits)
        if isinstance(self.space, spaces.MultiBinary):
            odds = logits[:, 1::2] - logits[:, ::2]
            return distributions.BernoulliDistribution(self.width // 2).proba_distribution(odds)
        return distributions.MultiCategoricalDistribution(group_sizes(self.space).tolist()).proba_distribution(logits)


class Gaussian(ActionAdapter):
    """Box actions. The head gives the mean, where ±1 are the bounds; each head has its own σ in each env."""

    sample_dtype = np.float32

    def __init__(self, space: spaces.Box, options: ActionOptions) -> None:
        super().__init__(space, options)
        low, high = (th.tensor(bound, dtype=th.float64).flatten() for bound in (space.low, space.high))
        # Bounds such as ±1e10 or float32's maximum mean that there is no limit. They clip, but set no scale.
        bounded = high - low < 2 * WIDEST_BOUNDS
        if options.squash_output and not bounded.all():
            raise ValueError(f"squash_output=True needs finite bounds, and the action space is {space}. Leave it out.")
        # An unbounded action is in its own units, about 0 or from its one bound.
        half = ((high - low) / 2).where(bounded & (high > low), 1.0).float()
        middle = ((low + high) / 2).where(bounded, th.zeros_like(low).clamp(low + 1, high - 1))
        self.integral = space.dtype.kind != "f"
        self.bounds = nn.Buffer(th.stack([low, high]).float().view(2, *self.shape), persistent=False)
        self.middle = nn.Buffer(middle.float(), persistent=False)
        self.reach = nn.Buffer(half, persistent=False)
        self.used = nn.Buffer(self._padded(th.ones(self.width)), persistent=False)
        self.bounded = nn.Buffer(self._padded(bounded.float()), persistent=False)
        self.log_units = nn.Buffer(half.log().sum(), persistent=False)
        if options.log_std_init is not None:
            # SB3 gives σ in the env's units, unless the output is squashed.
            log_std = options.log_std_init - half.log() * (not options.squash_output)
        else:
            # gSDE sums noise over the hidden layer, half of which is active.
            n_terms = options.hidden_dim / 2 if options.use_sde else 1
            log_std = th.full_like(half, math.log(INITIAL_SIGMA / n_terms**0.5))
        self.max_log_std = max(math.log(MAX_SIGMA), float(log_std.max()))
        log_std = self._padded(log_std)
        # A given log_std_init lowers the floor to itself. gSDE's σ depends on the state, and keeps the floor.
        is_given = options.log_std_init is not None and not options.use_sde
        self.max_floor = nn.Buffer(log_std.exp() if is_given else th.ones_like(log_std), persistent=False)
        # The entropy floor. It is a tensor so that a change needs no new graph.
        self.min_sigma = nn.Buffer(th.zeros_like(log_std), persistent=False)
        if options.use_sde:
            log_std = (log_std if options.full_std else log_std[:1]).repeat(options.hidden_dim, 1)
        self.log_std = nn.Parameter(th.stack([log_std] * HEAD_COUNT) if options.sigma_per_head else log_std)
        self.noise_shape = (options.hidden_dim, self.width) if options.use_sde else (self.width,)

    def _scales(self) -> th.Tensor:
        if not self.options.use_expln:
            return self.log_std.exp()
        return self.log_std.clamp(max=0).exp() + self.log_std.clamp(min=0).log1p()

    def _free_sigma(self, policy: PolicyOutput) -> th.Tensor:
        if not self.options.sigma_per_head:
            return self._scales()
        if not self.options.use_sde:
            return select_head(self._scales(), policy.heads)
        variances = policy.hidden.detach().square() @ self._scales().square()  # (HEAD_COUNT, B, head_dim)
        return (select_head(variances.transpose(0, 1), policy.heads) + 1e-12).sqrt()

    def sigma(self, policy: PolicyOutput) -> th.Tensor:
        """σ in units of half the range, never below the floor; shape ``(B, head_dim)`` or ``(head_dim,)``."""
        return self._free_sigma(policy).clamp(min=self.min_sigma)

    def mean_sigma(self, head: int) -> float:
        """In the env's units."""
        return float((self._scales().detach()[head, ..., : self.width] * self.reach).mean())

    def set_floor(self, floor: float) -> None:
        # A σ that starts exactly at its floor would have no gradient.
        self.min_sigma.copy_(self.max_floor.clamp(max=floor) * (1 - 1e-3 * (self.max_floor <= floor)))

    @th.no_grad()
    def bound_sigma(self) -> None:
        """Put σ back within its limits. Below the floor it would have no gradient, and could never rise again."""
        self.log_std.clamp_(max=self.max_log_std)
        if not self.options.use_sde:
            self.log_std.clamp_(min=self.min_sigma.log() + 1e-4)

    def draw_noise(self, *batch_shape: int, generator: th.Generator | None = None) -> th.Tensor:
        return th.randn(*batch_shape, *self.noise_shape, generator=generator, device=self.middle.device)

    def choose(self, policy: PolicyOutput, noise: th.Tensor | None, legal: th.Tensor | None) -> th.Tensor:
        scaled = policy.outputs[:, : self.width]
        if noise is not None:
            if self.options.use_sde:
                scales = self._scales()[policy.heads][..., : self.width]
                state_noise = (policy.hidden.unsqueeze(2) * noise * scales).sum(1)
                noise = state_noise / self._free_sigma(policy)[:, : self.width]
            scaled = th.addcmul(scaled, noise, self.sigma(policy)[..., : self.width])
        return th.addcmul(self.middle, scaled, self.reach).view(-1, *self.shape)

    def limit(self, samples: th.Tensor) -> th.Tensor:
        if self.options.squash_output:
            scaled = (samples.reshape(-1, self.width) - self.middle) / self.reach
            samples = th.addcmul(self.middle, scaled.tanh(), self.reach).view_as(samples)
        return (samples.round() if self.integral else samples).clamp(self.bounds[0], self.bounds[1])

    def encode(self, samples: th.Tensor) -> th.Tensor:
        return self._padded((samples.reshape(-1, self.width).float() - self.middle) / self.reach)

    def executed(self, codes: th.Tensor) -> th.Tensor:
        samples = th.addcmul(self.middle, codes[:, : self.width], self.reach).view(-1, *self.shape)
        return self.encode(self.limit(samples))

    def expected(self, head: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        return head * self.used

    def reparameterize(self, policy: PolicyOutput, noise: th.Tensor) -> th.Tensor:
        """Codes of sampled actions that a gradient can pass through, from standard normal noise ``(B, width)``."""
        return th.addcmul(policy.outputs, self._padded(noise), self.sigma(policy))

    def compute_overshoot(self, policy: PolicyOutput) -> th.Tensor:
        """A loss ``(B,)`` on mean actions so far beyond their bounds that every sample is clipped to the same."""
        # One σ beyond the bound, most samples give the full action, and one in six still tries less.
        bound = 2.0 if self.options.squash_output else 1.0
        excess = (policy.outputs.abs() - bound) / self.sigma(policy).detach() - 1
        return F.relu(excess).square() @ self.bounded

    def stats(self, policy: PolicyOutput, codes: th.Tensor, legal: th.Tensor | None) -> ActionStats:
        sigma = self.sigma(policy)
        log_norm = ((sigma.log() + 0.5 * math.log(2 * math.pi)) * self.used).sum(-1) + self.log_units
        log_prob = -0.5 * (((codes - policy.outputs) / sigma).square() * self.used).sum(-1) - log_norm
        return ActionStats(log_prob, (log_norm + 0.5 * self.used.sum()).expand_as(log_prob))

    def compute_entropy_at(self, stats: ActionStats, fraction: th.Tensor) -> th.Tensor:
        log_sigma = (self.max_floor.clamp(max=fraction).log() * self.used).sum()
        return (log_sigma + self.width * UNIT_GAUSSIAN_ENTROPY + self.log_units).expand_as(stats.entropy)

    def distribution(self, policy: PolicyOutput, legal: th.Tensor | None) -> distributions.Distribution:
        mean = policy.outputs[:, : self.width]
        sigma = self.sigma(policy)[..., : self.width]
        if self.options.squash_output:
            return distributions.SquashedDiagGaussianDistribution(self.width).proba_distribution(mean, sigma.log())
        mean, sigma = th.addcmul(self.middle, mean, self.reach), sigma * self.reach
        return distributions.DiagGaussianDistribution(self.width).proba_distribution(mean, sigma.log())

    def to_sb3(self, samples: th.Tensor) -> th.Tensor:
        return self.encode(samples)[:, : self.width].tanh().view_as(samples) if self.options.squash_output else samples

    def from_sb3(self, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor | float]:
        if not self.options.squash_output:
            return actions, 0.0
        squashed = actions.reshape(-1, self.width)
        samples = th.addcmul(self.middle, distributions.TanhBijector.inverse(squashed), self.reach)
        return samples, self.log_units - (1 - squashed.square() + 1e-6).log().sum(1)


def make_action_adapter(space: spaces.Space, options: ActionOptions) -> ActionAdapter:
    return Gaussian(space, options) if isinstance(space, spaces.Box) else Choices(space, options)
