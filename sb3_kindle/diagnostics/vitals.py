"""The agent's vital signs."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_kindle.config import HEAD_NAMES
from sb3_kindle.learner.learner import Learner
from sb3_kindle.learner.rewards import get_paid_keys
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.models.actions import Gaussian

# Measured at the end of a rollout or in its update, and 0 until then.
MEASURED = (
    "loss_world_model",
    "loss_no_change",
    "loss_policy",
    "loss_value",
    "loss_credit",
    "loss_replay",
    "loss_outcome",
    "loss_q",
    "reward_mean",
    "h_eff",
    "credit_reach",
    "credit_moved",
    "credit_trust",
    "exploration_fraction",
    *(f"return_{name}" for name in HEAD_NAMES),
    "policy_entropy",
    "entropy_floor",
    "repr_drift",
    "grad_norm_input",
    "grad_norm_encoder",
    "grad_norm_world_model",
    "grad_norm_credit",
    "grad_norm_policy",
    "grad_norm_value",
    "grad_norm_output",
    "grad_norm_outcomes",
    "grad_norm_critic",
    "grad_norm_temperature",
)


@dataclass(repr=False)
class StepTable:
    """Diagnostics of each step of one rollout, as arrays of shape ``(n_steps, n_envs)``.

    :param end: The model's ``num_timesteps`` after the last of them.
    :param valid: False for a vector env's filler steps.
    """

    end: int = 0
    valid: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), bool))
    columns: dict[str, np.ndarray] = field(default_factory=dict)


def measured(learner: Learner) -> dict[str, float]:
    """Every number that is known by now."""
    tasks, task = learner.tasks, learner.tasks.current
    weights = zip(task.circuit.drives, task.drive_weights.weights(task.circuit.base_weights).tolist(), strict=False)
    actions = task.adapter.actions
    bandit = task.bandit
    temperatures = task.adapter.log_temperature.exp().tolist()
    return learner.state.metrics | {
        **({"policy_std": actions.mean_sigma(task.adapter.chosen_head)} if isinstance(actions, Gaussian) else {}),
        **{f"weight_{drive.name}": weight for drive, weight in weights},
        "buffer_len": sum(len(each.buffer) for each in tasks),
        "buffer_capacity": sum(each.buffer.capacity for each in tasks),
        **{
            f"return_{name}": float(bandit.env_returns[head])
            for head, name in enumerate(HEAD_NAMES)
            if bandit.counts[head]
        },
        **{f"temperature_{name}": value for name, value in zip(HEAD_NAMES, temperatures, strict=True)},
        "extrinsic_weight": task.circuit.config.extrinsic_weight,
        "encoder_rate": learner.state.drift.encoder_rate,
        "life_steps": tasks.steps,
        "env_number": task.number,
    }


def diagnostics(learner: Learner) -> dict[str, Any]:
    """The same with every key present, and the names of the env and its needs."""
    task = learner.tasks.current
    names = {
        "env": task.name,
        "chosen_head": HEAD_NAMES[task.adapter.chosen_head],
        "homeostatic_variables": [variable.name for variable in task.circuit.read_needs.variables],
    }
    return dict.fromkeys([*MEASURED, *task.circuit.keys, *get_paid_keys(task)], 0.0) | measured(learner) | names


def record(logger: Logger, learner: Learner, rollout: Rollout, statistics: dict[str, float]) -> None:
    """Log the diagnostics under ``kindle/``, and what PPO logs under its own keys."""
    numbers = measured(learner)
    for name, value in numbers.items():
        logger.record(f"kindle/{name}", value)
    config = rollout.config
    returns = rollout.targets.returns
    unexplained, variance = (float(part.var(correction=0)) for part in (returns - rollout.predictions.values, returns))
    as_in_ppo = {
        "learning_rate": config.learning_rate,
        "clip_range": config.clip_range,
        "clip_range_vf": config.clip_range_vf,
        "entropy_loss": -learner.state.metrics.get("policy_entropy", 0.0),
        "explained_variance": 1 - unexplained / variance if variance else math.nan,
        "policy_gradient_loss": statistics.get("loss_policy"),
        "value_loss": statistics.get("loss_value"),
        "loss": statistics.get("total_loss"),
        "approx_kl": statistics.get("approx_kl"),
        "clip_fraction": statistics.get("clip_fraction"),
        "std": numbers.get("policy_std"),
    }
    for name, known in as_in_ppo.items():
        if known is not None:
            logger.record(f"train/{name}", known)
