"""Normalises a rollout's advantages and returns for each head, and joins them with the steps that got late credit."""

import torch as th

from sb3_kindle.learner.ppo_loss import TrainingBatch, choose_sequences
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.models.heads import average_by_head, encode_heads
from sb3_kindle.tasks import Task

# Advantages that are smaller than this fraction of the returns' std are rounding errors, and must not be blown up.
MIN_ADVANTAGE_FRACTION = 1e-3


def _measure_advantages(task: Task, rollout: Rollout, head_masks: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Each head's mean and unit. The unit is at least the recent std, so that a quiet rollout's noise stays small."""
    return_stds = task.adapter.values.returns.std
    if not rollout.config.normalize_advantage:
        return th.zeros_like(return_stds), return_stds
    advantages = rollout.targets.advantages.flatten()
    counts = head_masks.sum(0)
    # Centring would erase the advantage of a head's only step.
    means = average_by_head(advantages, head_masks) * (counts > 1)
    variances = average_by_head((advantages - means[rollout.trajectory.heads.flatten()]).square(), head_masks)
    task.advantage_variance.merge(variances, 0.0, counts, rollout.config.statistics_window)
    stds = variances.maximum(task.advantage_variance.mean).sqrt()
    return means, stds.maximum(MIN_ADVANTAGE_FRACTION * return_stds)


def build_training_batch(task: Task, rollout: Rollout, generator: th.Generator) -> tuple[TrainingBatch, th.Tensor]:
    """History and rollout as one batch, and the rows ``(B, L)`` to learn from. It updates the returns' statistics."""
    config = rollout.config
    valid = rollout.trajectory.valid
    heads = rollout.trajectory.heads
    decisions = rollout.credit.decisions
    past_count = len(decisions.heads) - len(heads)
    head_masks = (encode_heads(heads) * valid.unsqueeze(-1)).flatten(0, 1)
    readout = task.adapter.values
    readout.observe(rollout.targets.returns.flatten(), head_masks, config.statistics_window)
    means, units = _measure_advantages(task, rollout, head_masks)

    advantages = valid * (rollout.targets.advantages - means[heads] + rollout.credit.bonus[past_count:]) / units[heads]
    late_credit = (rollout.credit.received + rollout.credit.bonus)[:past_count] / units[decisions.heads[:past_count]]
    length = min(config.memory_sequence_length, config.batch_size, len(valid)) if config.recurrent else 1
    rows, late_advantages = choose_sequences(late_credit, valid, length, generator)
    unknown = th.zeros_like(late_advantages, dtype=th.float32)
    batch = TrainingBatch(
        inputs=decisions.inputs,
        actions=decisions.actions,
        heads=decisions.heads,
        legal=decisions.legal,
        memory=decisions.memory,
        log_probs=decisions.log_probs,
        advantages=th.cat([late_advantages, advantages]).float(),
        returns=th.cat([unknown, readout.returns.standardize(rollout.targets.returns, heads)]),
        values=th.cat([unknown, readout.returns.standardize(rollout.predictions.values, heads)]),
        value_weights=th.cat([unknown, valid.float()]),
    )
    return batch.map(lambda column: column.flatten(0, 1)), rows
