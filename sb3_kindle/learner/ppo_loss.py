"""PPO's losses on the newest steps."""

from dataclasses import dataclass
from functools import partial

import torch as th
from torch.nn import functional as F

from sb3_kindle.data.batch import Batch
from sb3_kindle.learner.coefficients import Coefficients, LossOptions
from sb3_kindle.learner.entropy import apply_entropy_floor, compute_temperature_loss, get_temperatures
from sb3_kindle.models.gradient_step import Loss
from sb3_kindle.models.heads import encode_heads
from sb3_kindle.policies import KindlePolicy


@dataclass
class TrainingBatch(Batch):
    """One row for each step that the policy may learn from. The first six fields are those of ``Decisions``.

    :param advantages: Normalised.
    :param returns: Standardised, as are the old ``values``.
    :param value_weights: 0 for a step of an earlier rollout, which teaches only the policy.
    """

    inputs: list[th.Tensor]
    actions: th.Tensor
    heads: th.Tensor
    legal: th.Tensor | None
    memory: th.Tensor | None
    log_probs: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    values: th.Tensor
    value_weights: th.Tensor


def choose_sequences(
    late: th.Tensor, valid: th.Tensor, length: int, generator: th.Generator
) -> tuple[th.Tensor, th.Tensor]:
    """Cut the history and the rollout into sequences, and choose those to learn from.

    Most late credit is next to nothing. So a sequence of the history is kept with a probability in proportion to its
    largest credit, which is divided by that probability. That loses none on average, and spares the update the rest.

    :param late: The normalised credit that each step of the history has just received, shape ``(H, N)``.
    :param valid: The rollout's real steps, shape ``(T, N)``.
    :return: Rows of the flattened ``(H + T, N)``, shape ``(B, length)``; and the history's advantages.
    """
    past_count, n_envs = late.shape
    arange = partial(th.arange, device=late.device)
    late_starts = arange(0, past_count, length)
    starts = arange(0, len(valid), length).clamp(max=len(valid) - length)
    sizes = F.pad(late.abs(), (0, 0, 0, -past_count % length)).view(len(late_starts), length, n_envs)
    probabilities = sizes.amax(1).clamp(1e-30, 1.0)
    is_kept = th.rand(probabilities.shape, generator=generator, device=late.device) < probabilities
    is_real = valid[starts[:, None] + arange(length)].any(1)
    first_rows = th.cat([late_starts, past_count + starts])[:, None] * n_envs + arange(n_envs)
    rows = first_rows[th.cat([is_kept, is_real])][:, None] + n_envs * arange(length)
    return rows, late / probabilities[arange(past_count) // length]


def compute_surrogate(log_probs: th.Tensor, batch: TrainingBatch, clip_range: th.Tensor) -> Loss:
    """``−min(ρ A, clip(ρ, 1 ± ε) A)`` for each row, where ``ρ = π / π_old`` (Schulman et al., 2017)."""
    # Bounded only so that exp() cannot overflow; a NaN passes through.
    log_ratio = (log_probs - batch.log_probs).clamp(max=20.0)
    ratio = log_ratio.exp()
    # The same minimum as one bound, whose gradient takes a third of the operations.
    losses = -(batch.advantages * ratio).clamp(max=th.addcmul(batch.advantages, batch.advantages.abs(), clip_range))
    with th.no_grad():
        change = ratio - 1.0
        statistics = {
            "loss_policy": losses.mean(),
            "approx_kl": (change - log_ratio).mean(),
            "clip_fraction": change.abs_().gt_(clip_range).mean(),
        }
    return Loss(losses, statistics)


def compute_value_loss(values: th.Tensor, batch: TrainingBatch, clip_ranges: th.Tensor | None) -> th.Tensor:
    """``mean (V − R)²``, where ``V`` stays within its head's ``clip_ranges`` of its old value, if there are any."""
    if clip_ranges is not None:
        values = batch.values + (values - batch.values).clamp(-clip_ranges[batch.heads], clip_ranges[batch.heads])
    return F.mse_loss(values * batch.value_weights, batch.returns * batch.value_weights)


def compute_ppo_loss(
    policy: KindlePolicy, coefficients: Coefficients, options: LossOptions, steps: TrainingBatch, rows: th.Tensor
) -> Loss:
    """The policy's loss with its entropy terms, plus ``vf_coef`` times the value's, on sequences ``rows (B, L)``."""
    adapter = policy.adapter()
    inputs = adapter.observations
    batch = steps.take(rows.flatten())
    tokens = inputs(batch.inputs) if inputs.learns else batch.inputs[0]
    latents = policy.encoder.unroll(policy.encoder(tokens), batch.memory, inputs.latent_step_rms, length=rows.shape[1])
    stats = adapter.actions.stats(policy.action_net(latents, tokens, batch.heads), batch.actions, batch.legal)
    head_masks = encode_heads(batch.heads)

    losses, statistics = compute_surrogate(stats.log_prob, batch, coefficients.clip_range)
    losses = losses - get_temperatures(adapter, coefficients, options)[batch.heads] * stats.entropy
    policy_loss = apply_entropy_floor(losses, stats, head_masks, coefficients.entropy_floor).mean()
    if options.tunes_temperature and not options.has_critic:
        policy_loss = policy_loss + compute_temperature_loss(adapter, stats, stats.entropy, head_masks, coefficients)

    values = adapter.values(policy.value_net(adapter.informed(latents, batch.inputs)), batch.heads)
    value_loss = compute_value_loss(values, batch, coefficients.clip_range_vf if options.clips_values else None)
    loss = coefficients.policy_weight * policy_loss + coefficients.vf_coef * value_loss
    return Loss(loss, statistics | {"loss_value": value_loss})
