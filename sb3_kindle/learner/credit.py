"""Moves the part of each reward that an earlier action explains back to that action."""

from dataclasses import dataclass, field

import torch as th

from sb3_kindle.config import IterationConfig
from sb3_kindle.data.credit_history import CreditHistory, Decisions
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.learner.credit_loss import CreditBatch, Windows, attribute
from sb3_kindle.learner.predictions import Predictions
from sb3_kindle.learner.rewards import Rewards, get_env_weight, get_task_gains
from sb3_kindle.models.credit import CreditAssigner
from sb3_kindle.tasks import Task


@dataclass
class Credit:
    """Where a rollout's rewards went, in the units of each step's head.

    ``H`` is ``credit_horizon - 1``, or 0 without credit.

    :param decisions: The history and then the rollout, ``(H + T, N, ...)``.
    :param received: By each of those steps, ``(H + T, N)``.
    :param bonus: What their sample weights add to their advantages.
    :param given: By each step of the rollout, ``(T, N)``.
    :param windows: What the assigner learns from.
    :param per_step: Diagnostics of each step; ``metrics`` are those of the whole rollout.
    """

    decisions: Decisions
    received: th.Tensor
    bonus: th.Tensor
    given: th.Tensor
    windows: Windows | None = None
    per_step: dict[str, th.Tensor] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


def compute_credit_bonus(before: th.Tensor, after: th.Tensor, direct: th.Tensor, config: IterationConfig) -> th.Tensor:
    """What to add to the advantages of some steps, now that their credit has gone from ``before`` to ``after``.

    A rare choice with a late effect is lost in the noise that dozens of other steps leave in the shared weights. Its
    credit is a prediction, with no noise of its own, so it can be scaled up where a sampled advantage could not. It
    gains the weight ``clip(credit² / mean credit² − min_credit_ratio, 0, max_credit_weight)``.

    :param direct: What each choice did at once. Without it, any late gain would outweigh any present cost.
    """
    mean_square = after.square().mean() + 1e-30

    def weigh(credit: th.Tensor) -> th.Tensor:
        weights = (credit.square() / mean_square - config.min_credit_ratio).clamp(0.0, config.max_credit_weight)
        return weights * (credit + direct).clamp(-credit.abs(), credit.abs())

    return weigh(after) - weigh(before)


def _describe_decisions(
    task: Task, trajectory: Trajectory, predictions: Predictions, serial_numbers: th.Tensor
) -> Decisions:
    inputs = task.adapter.observations
    tokens = predictions.transitions.tokens
    return Decisions(
        inputs=trajectory.observations if inputs.learns else [tokens],
        actions=predictions.actions,
        heads=trajectory.heads,
        serial_numbers=serial_numbers,
        legal=trajectory.legal,
        log_probs=predictions.log_probs,
        features=th.cat([predictions.latents, inputs.credit_features(tokens)], dim=-1),
        contrasts=predictions.contrasts,
        credit=th.zeros_like(predictions.log_probs),
        memory=trajectory.memory,
    )


def assign_credit(
    assigner: CreditAssigner,
    history: CreditHistory,
    task: Task,
    trajectory: Trajectory,
    predictions: Predictions,
    rewards: Rewards,
    serial_numbers: th.Tensor,
    config: IterationConfig,
) -> Credit:
    """Move rewards back to their causes, as far as the assigner has earned trust, in the rollout and in the buffer."""
    valid = trajectory.valid
    decisions = _describe_decisions(task, trajectory, predictions, serial_numbers)
    if not config.use_credit:
        history.cut()  # or credit that is switched on again would go to steps of long ago
        zeros = th.zeros_like(rewards.total)
        return Credit(decisions, zeros, zeros, zeros)

    decisions, ages = history.join(decisions, trajectory.first | ~valid, config.credit_horizon - 1)
    record = task.credit_record
    record.observe(rewards.assignable[valid], config.statistics_window)
    gains = rewards.total.new_tensor(get_task_gains(task, config))[decisions.heads]
    rollout_gains = gains[-len(valid) :]
    td_errors = rewards.td_errors / rollout_gains
    batch = CreditBatch(
        features=decisions.features,
        contrasts=decisions.contrasts,
        actions=predictions.transitions.actions,
        ages=ages,
        rewards=record.standardize(rewards.assignable - record.rewards.mean).float(),
        deltas=record.standardize(td_errors - td_errors.mean()).float(),
        valid=valid.float(),
    )
    windows = Windows(batch)
    attribution = attribute(assigner, windows)
    trust = record.estimate_trust(attribution.given, attribution.residuals, config.credit_trust_window, config.z_score)
    received = trust * record.rewards.std * attribution.received
    given = trust * record.rewards.std * attribution.given
    bonus = th.zeros_like(received)
    if trust:
        before = decisions.credit
        decisions.credit = before + received.float()
        direct = record.rewards.std * assigner.direct_effects(decisions.features, decisions.contrasts)
        bonus = compute_credit_bonus(before, decisions.credit, direct, config)
    if trust and config.extrinsic_weight:  # credit for curiosity would be out of date when it is replayed
        moved = th.cat([received[: -len(given)], received[-len(given) :] - given])
        task.buffer.add_credit(decisions.serial_numbers.flatten(), moved.flatten() / get_env_weight(task, config))
    history.keep(decisions, ages)

    explained = attribution.given.square()
    reach = float((explained * attribution.lags).sum() / (explained.sum() + 1e-30))
    per_step = {"h_eff": attribution.lags, "credit_moved": trust * attribution.given.abs()}
    metrics = {"credit_trust": trust, "credit_reach": reach}
    return Credit(decisions, gains * received, gains * bonus, rollout_gains * given, windows, per_step, metrics)
