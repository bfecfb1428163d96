"""Each head's reward, for a fresh rollout and for replayed steps."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch as th

from sb3_kindle.arrays import as_numpy, beside, to_device
from sb3_kindle.circuit import Steps
from sb3_kindle.circuit.circuit import N_OWN_DRIVES, NOVELTY
from sb3_kindle.config import EXPLORATION, TASK, IterationConfig, horizon
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.learner.predictions import Predictions
from sb3_kindle.models.heads import HEAD_COUNT, select_head
from sb3_kindle.tasks import Task


@dataclass
class Rewards:
    """A rollout's rewards. Each tensor is ``(T, N)`` unless stated.

    :param total: The reward of the head that acted. ``gammas`` and ``td_errors`` are that head's too.
    :param assignable: What the credit assigner explains: the task's objective if the env's reward is on, and else the
        drives' sum. It has no termination penalties.
    :param objective: The task's objective, in the env's units.
    :param drive_rewards: Each drive's unweighted reward, shape ``(T, N, n_drives)``, as are ``drive_penalties``.
    :param steps: As the circuit has filled them in.
    :param per_step: The ``reward_*`` and ``paid_*`` diagnostics.
    """

    total: th.Tensor
    gammas: th.Tensor
    td_errors: th.Tensor
    assignable: th.Tensor
    objective: th.Tensor
    drive_rewards: th.Tensor
    drive_penalties: th.Tensor
    steps: Steps
    per_step: dict[str, th.Tensor]


def get_paid_keys(task: Task) -> list[str]:
    """The diagnostics that add up to ``reward_mean``."""
    return [*(f"paid_{drive.name}" for drive in task.circuit.drives), "paid_ending", "paid_extrinsic"]


def get_env_weight(task: Task, config: IterationConfig) -> float:
    """The factor from the env's units to those of the heads' rewards."""
    return config.extrinsic_weight / task.reward_scale.scale


def get_task_gains(task: Task, config: IterationConfig) -> tuple[float, float]:
    """Each head's factor on the task's objective.

    The exploration head weighs it by its spread, so a rare reward counts for more than a steady cost.
    """
    relative_std = task.reward_scale.relative_std
    return (config.exploration_task_std / relative_std if config.has_task_head and relative_std else 1.0), 1.0


def get_novelty_gains(task: Task, config: IterationConfig) -> th.Tensor:
    """The exploration head's factor on each of novelty's raw terms, shape ``(3,)``.

    They are the circuit's own, under which novelty decays. Next to a task head, each term is instead divided by its
    present RMS. Then no cost can outgrow curiosity.
    """
    moments = task.novelty_moments
    gains = moments.mean.new_tensor(task.circuit.novelty.get_term_gains())
    if not config.has_task_head:
        return gains
    mean_squares = moments.variance + moments.mean.square()
    coefs = moments.mean.new_tensor(task.circuit.config.novelty_coefs)
    return (coefs * mean_squares.rsqrt()).where(mean_squares > 0, gains)


def compute_head_rewards(
    task: Task,
    config: IterationConfig,
    drive_rewards: th.Tensor,
    drive_penalties: th.Tensor,
    env_rewards: th.Tensor,
    terminated: th.Tensor,
) -> th.Tensor:
    """The weighted sum that each head maximises, shape ``(..., HEAD_COUNT)``, from drives of shape ``(..., n_drives)``.

    The env's reference reward ``c`` is taken off each step, and a termination costs the ``c · γ / (1 − γ)`` that it
    cuts off. That shifts every value by the same constant, so no policy changes and no offset is learned.
    """
    circuit = task.circuit
    host_weights = np.zeros((HEAD_COUNT, len(circuit.weights)))
    task_gains = get_task_gains(task, config)
    host_weights[EXPLORATION] = circuit.weights * np.where(circuit.serves_task, task_gains[EXPLORATION], 1.0)
    host_weights[TASK] = circuit.base_weights * circuit.serves_task
    weights = to_device(host_weights, terminated.device)
    gammas = weights.new_tensor(config.gammas)
    horizons = weights.new_tensor([horizon(gamma) for gamma in config.gammas])
    # The circuit's penalties are for the horizon of gamma.
    drives = drive_rewards.unsqueeze(-2) + drive_penalties.unsqueeze(-2) * horizons.unsqueeze(1) / horizon(config.gamma)
    total = (weights * drives).where(weights != 0, 0.0).sum(-1)
    if not config.extrinsic_weight:
        return total
    shifts = task.reward_scale.reference * horizons * (1 - gammas * ~terminated.unsqueeze(-1))
    return total + get_env_weight(task, config) * weights.new_tensor(task_gains) * (env_rewards.unsqueeze(-1) - shifts)


def _run_circuit(task: Task, trajectory: Trajectory, predictions: Predictions) -> tuple[Steps, list[th.Tensor]]:
    """The filled-in steps, and the drives' raw values, rewards and penalties, each ``(T, N, n_drives)``."""
    circuit = task.circuit
    valid = trajectory.steps.valid
    circuit.weights[:N_OWN_DRIVES] = task.drive_weights.weights(circuit.base_weights)
    steps = replace(
        trajectory.steps,
        error=beside(valid, predictions.forecast.error.double()),
        expected_error=beside(valid, predictions.forecast.expected_error.double()),
        latent=beside(valid, predictions.next_embeddings.double()) if circuit.counts_latents else None,
    )
    _, *parts = circuit.compute_rewards(steps)
    return steps, [to_device(part, trajectory.valid.device).movedim(0, -1) for part in parts]


def compute_rewards(task: Task, trajectory: Trajectory, predictions: Predictions, config: IterationConfig) -> Rewards:
    """Run the circuit over a rollout, which updates its counts and means, and weigh the results for each head."""
    circuit = task.circuit
    valid = trajectory.valid
    as_tensor = partial(to_device, device=valid.device)
    steps, (raw, drive_rewards, drive_penalties) = _run_circuit(task, trajectory, predictions)
    host_valid = as_numpy(steps.valid)
    task.reward_scale.observe(trajectory.env_rewards, as_numpy(steps.first), as_numpy(steps.terminated), host_valid)
    # While it is off, the env's reward may be NaN.
    env_rewards = as_tensor(trajectory.env_rewards).nan_to_num(0.0, 0.0, 0.0) * valid
    env_weight = get_env_weight(task, config)

    rescaled = drive_rewards
    if config.has_task_head and steps.novelty_terms is not None:
        circuit_gains = raw.new_tensor(circuit.novelty.get_term_gains())
        ratios = (get_novelty_gains(task, config) / circuit_gains).where(circuit_gains > 0, 0.0)
        rescaled = drive_rewards.clone()
        rescaled[..., NOVELTY] = as_tensor(steps.novelty_terms).movedim(0, -1) @ ratios
    heads = trajectory.heads
    head_rewards = compute_head_rewards(task, config, rescaled, drive_penalties, env_rewards, trajectory.terminated)
    total = valid * select_head(head_rewards.unsqueeze(-1), heads).squeeze(-1)
    gammas = total.new_tensor(config.gammas)[heads]
    td_errors = valid * (total + gammas * predictions.next_values * ~trajectory.terminated - predictions.values)

    weights = as_tensor(circuit.weights.copy())
    task_weights = as_tensor(circuit.base_weights * circuit.serves_task)
    paid_env = env_weight * env_rewards
    if env_weight:
        assignable = drive_rewards @ task_weights + env_weight * (env_rewards - task.reward_scale.reference)
        objective = env_rewards + (drive_rewards + drive_penalties) @ task_weights / env_weight
    else:
        assignable = drive_rewards @ weights
        objective = env_rewards

    paid = [*(weights * drive_rewards).unbind(-1), drive_penalties @ weights, paid_env]
    per_step = dict(zip([*circuit.keys, *get_paid_keys(task)], [*raw.unbind(-1), *paid], strict=True))
    per_step["reward_mean"] = th.stack(paid).sum(0)
    if config.learn_reward_weights and task.steps >= config.warmup_steps and host_valid.any():
        sources = th.cat([drive_rewards + drive_penalties, paid_env.unsqueeze(-1)], dim=-1)
        decays = config.gamma * config.gae_lambda * (valid & ~trajectory.done)
        task.drive_weights.learn(circuit, sources, predictions.latents, valid, decays)
    return Rewards(total, gammas, td_errors, assignable, objective, drive_rewards, drive_penalties, steps, per_step)
