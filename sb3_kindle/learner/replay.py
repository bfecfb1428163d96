"""Stores each rollout, and draws minibatches of stored sequences with the rewards that they would get now."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch as th

from sb3_kindle.arrays import beside, to_device
from sb3_kindle.circuit.circuit import N_OWN_DRIVES, NOVELTY
from sb3_kindle.circuit.novelty import FEATURE
from sb3_kindle.config import EXPLORATION, IterationConfig, horizon
from sb3_kindle.data.sequences import Sequences, read_sequences
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.learner.predictions import Predictions
from sb3_kindle.learner.rewards import Rewards, compute_head_rewards, get_novelty_gains
from sb3_kindle.tasks import Task

# Many minibatches are drawn at once, as long as their observations have no more values than this.
MAX_DRAWN_VALUES = 2**25


@dataclass
class ReplayBatch(Sequences):
    """Sequences, with all that is drawn or computed outside the loss. Each tensor starts with ``(B, L)``.

    :param rewards: For each head that learns, shape ``(B, L, head_count)``.
    :param has_reward: Of the same shape; 0 where a step is not valid, or its reward is not known.
    :param outcomes: What the world model predicts of the reward: ``asinh(r / mean |r|)``.
    :param noise: Standard normal, for each head's action in each next state; ``(B, L, head_count, action_width)``.
    """

    rewards: th.Tensor
    has_reward: th.Tensor
    outcomes: th.Tensor
    noise: th.Tensor


def store_transitions(
    task: Task, trajectory: Trajectory, predictions: Predictions, rewards: Rewards, generator: th.Generator
) -> th.Tensor:
    """Store the valid steps, env by env. If they would overflow the buffer, those of a random choice of envs.

    :return: The serial number of each step in the buffer, shape ``(T, N)``; -1 for a step that was not stored.
    """
    buffer = task.buffer
    steps = rewards.steps
    as_tensor = partial(to_device, device=buffer.device)
    n_steps, n_envs = trajectory.shape
    envs = th.arange(n_envs, device=buffer.device)
    if trajectory.n_rows > buffer.capacity:
        envs = th.randperm(n_envs, generator=generator, device=buffer.device)
    rows = (envs[:, None] + n_envs * th.arange(n_steps, device=buffer.device)).flatten()
    rows = rows[trajectory.valid.flatten()[rows]][-buffer.capacity :]

    actions = predictions.transitions.actions[..., : task.adapter.actions.width]
    drive_rewards = rewards.drive_rewards.float()
    # A drive of weight 0 was not read, and may be given a weight later.
    is_unread = task.circuit.serves_task & (task.circuit.base_weights == 0)
    is_unread[:N_OWN_DRIVES] = False
    drive_rewards.masked_fill_(as_tensor(is_unread), th.nan)
    cells = th.zeros_like(trajectory.heads)
    first_visits = th.zeros_like(trajectory.valid)
    if steps.first_visits is not None:
        drive_rewards[..., NOVELTY] = as_tensor(steps.feature_novelty)
        cells = as_tensor(steps.digest[0]).view(th.int64)
        first_visits = as_tensor(steps.first_visits)
    homeostatic_values = as_tensor(steps.needs).float()
    if homeostatic_values.shape[-1] != len(buffer.labels["variables"]):  # the weight changed during the rollout
        homeostatic_values = drive_rewards.new_full((n_steps, n_envs, len(buffer.labels["variables"])), th.nan)
    columns = {
        "action": actions,
        "legal": th.ones_like(actions, dtype=th.bool) if trajectory.legal is None else trajectory.legal,
        # It is kept while it is off too, for when it is switched on.
        "env_reward": as_tensor(trajectory.env_rewards).float(),
        "credit": th.zeros_like(drive_rewards[..., 0]),
        "drive_rewards": drive_rewards,
        "drive_penalties": rewards.drive_penalties.float() / horizon(task.circuit.config.gamma),
        "homeostatic_values": homeostatic_values,
        "cell": cells,
        "first_visit": first_visits,
        "terminated": trajectory.terminated,
        "observed": trajectory.observed,
        "memory": trajectory.memory,
    }
    serial_numbers = th.full_like(trajectory.heads, -1)
    serial_numbers.view(-1)[rows] = buffer.added_count + th.arange(len(rows), device=buffer.device)
    stored = {name: column.flatten(0, 1)[rows] for name, column in columns.items() if column is not None}
    buffer.add(trajectory.states, rows, trajectory.next_state.flatten()[rows], stored)
    return serial_numbers


def _compute_novelty(task: Task, rows: th.Tensor, features: th.Tensor, config: IterationConfig) -> th.Tensor:
    """The novelty of stored steps under the present counts. It also updates the moments of its terms."""
    novelty = task.circuit.novelty
    cells = beside(novelty.counts, task.buffer.column("cell", rows).reshape(1, -1).view(th.uint64))
    counts = novelty.count_visits(cells, beside(cells, np.ones(cells.shape, bool)), frozen=True)
    counts = to_device(counts, rows.device).view_as(rows).clamp(min=1)
    first_visits = task.buffer.column("first_visit", rows).float()
    terms = th.stack([first_visits, first_visits * counts.rsqrt(), features], dim=-1)
    task.novelty_moments.update(terms.flatten(0, -2), max(config.statistics_window, 4 * rows.numel()))
    means = task.novelty_moments.mean.clone()
    means[FEATURE] = 0.0
    return (terms - means) @ get_novelty_gains(task, config)


def compute_replay_rewards(task: Task, rows: th.Tensor, config: IterationConfig) -> th.Tensor:
    """Each head's reward for stored steps, along a new last axis, under the present weights, scale and counts.

    It is NaN where it is not known.
    """
    read_column = partial(task.buffer.column, rows=rows)
    drive_rewards = read_column("drive_rewards")
    if task.circuit.config.novelty_weight:
        drive_rewards[..., NOVELTY] = _compute_novelty(task, rows, drive_rewards[..., NOVELTY], config)
    env_rewards = read_column("env_reward").double() + read_column("credit")
    penalties = read_column("drive_penalties") * horizon(config.gamma)
    return compute_head_rewards(task, config, drive_rewards, penalties, env_rewards, read_column("terminated"))[
        ..., : config.head_count
    ]


def draw_replay_batches(
    task: Task,
    batch_count: int,
    sequence_count: int,
    rollout_size: int,
    config: IterationConfig,
    generator: th.Generator,
) -> Iterator[ReplayBatch]:
    """Minibatches of sequences."""
    buffer = task.buffer
    draw_uniform = partial(th.rand, generator=generator, device=buffer.device)
    observation_size = sum(field.size for field in task.adapter.observations.layout.fields)
    batches_at_once = max(1, MAX_DRAWN_VALUES // (sequence_count * config.replay_length * observation_size))
    for first_batch in range(0, batch_count, batches_at_once):
        drawn_count = min(batches_at_once, batch_count - first_batch) * sequence_count
        is_recent = draw_uniform(drawn_count) < config.recent_fraction
        spans = th.where(is_recent, min(2 * rollout_size, len(buffer)), len(buffer))
        starts = len(buffer) - 1 - (spans * draw_uniform(drawn_count, dtype=th.float64)).long()
        sequences, rows = read_sequences(buffer, starts, config.replay_length, task.adapter.masked)

        rewards = compute_replay_rewards(task, rows, config).float()
        has_reward = sequences.valid.unsqueeze(-1) * rewards.isfinite()
        rewards = rewards.nan_to_num(0.0, 0.0, 0.0)
        outcomes = rewards[..., EXPLORATION]
        if config.extrinsic_weight:
            outcomes = buffer.column("env_reward", rows).nan_to_num(0.0, 0.0, 0.0) - task.reward_scale.reference
        drawn = ReplayBatch(
            **vars(sequences),
            rewards=rewards,
            has_reward=has_reward,
            outcomes=(outcomes / (outcomes.abs().mean() + 1e-20)).asinh(),
            noise=th.randn(*rewards.shape, task.adapter.actions.width, generator=generator, device=buffer.device),
        )
        for parts in zip(*(tensor.contiguous().split(sequence_count) for tensor in drawn.tensors()), strict=True):
            yield drawn.with_tensors(parts)
