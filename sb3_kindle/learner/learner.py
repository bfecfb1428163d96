"""One iteration, top to bottom: trajectory → rewards → credit → advantages → update."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_kindle.arrays import as_numpy
from sb3_kindle.config import EXPLORATION, LEAST_LATENT_STEP, TASK, IterationConfig
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.lazy import Lazy, LazyDict
from sb3_kindle.learner import drift, retention
from sb3_kindle.learner.advantages import compute_advantages
from sb3_kindle.learner.credit import Credit, assign_credit
from sb3_kindle.learner.entropy import MIN_TEMPERATURE
from sb3_kindle.learner.episodes import SEGMENT_LENGTH, RunningEpisodes
from sb3_kindle.learner.epochs import Epochs
from sb3_kindle.learner.predictions import Predictions, compute_predictions
from sb3_kindle.learner.relabel import relabel_buffer
from sb3_kindle.learner.replay import store_transitions
from sb3_kindle.learner.rewards import Rewards, compute_rewards
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.learner.state import LearnerState
from sb3_kindle.learner.training_batch import build_training_batch
from sb3_kindle.learner.updates import Updates
from sb3_kindle.models.actions import Gaussian
from sb3_kindle.tasks import EnvDescription, Task, TaskSet


class Learner:
    """SB3 runs callbacks between an iteration's two halves: :meth:`process_rollout`, and then :meth:`update`."""

    def __init__(self, tasks: TaskSet) -> None:
        self.tasks = tasks
        self.policy = tasks.policy
        self.state = LearnerState(tasks.seed)
        self.updates = Updates(tasks.policy)

    def __repr__(self) -> str:
        return f"Learner({self.tasks.steps} steps)"

    @th.no_grad()
    def process_rollout(self, trajectory: Trajectory, config: IterationConfig) -> Rollout:
        """Compute rewards, credit and advantages, and store the steps."""
        task = self.tasks.current
        generator = self.state.get_generator(self.policy.device)
        relabel_buffer(task)
        if task.steps == 0:
            task.adapter.observe(trajectory.observations)

        predictions = compute_predictions(self.policy, trajectory, config.entropy_floor)
        rewards = compute_rewards(task, trajectory, predictions, config)
        serial_numbers = store_transitions(task, trajectory, predictions, rewards, generator)
        assigner = self.policy.credit_assigner
        credit = assign_credit(
            assigner, self.state.history, task, trajectory, predictions, rewards, serial_numbers, config
        )
        targets = compute_advantages(trajectory, predictions, rewards, credit, config)

        task.steps += trajectory.n_rows
        self.state.episodes.record(trajectory, rewards.objective, task.bandit, config)
        self.choose_head(config)
        per_step = self._record_metrics(trajectory, predictions, rewards, credit)
        return Rollout(config, trajectory, predictions, rewards, credit, targets, per_step)

    def update(self, rollout: Rollout) -> dict[str, float]:
        """Train every network on a rollout and on replay, and return the means of the updates' statistics.

        :raises ValueError: If an update diverges. The weights are then as they were before this rollout.
        """
        task = self.tasks.current
        config = rollout.config
        statistics: dict[str, float] = {}
        if not rollout.trajectory.steps.valid.any():
            return statistics
        generator = self.state.get_generator(self.policy.device)
        is_warmed_up = task.steps - rollout.trajectory.n_rows >= config.warmup_steps
        exploration_weight = 1.0
        # Each head shapes the shared layers as much as it plays, but the task head by half or more.
        if config.has_task_head:
            exploration_weight = min(max(self.get_exploration_fraction(config), config.min_head_fraction), 0.5)

        with self.updates.rollback_on_divergence(statistics, self.tasks.steps):
            batch, rows = build_training_batch(task, rollout, generator)
            self.updates.configure(config, self.state.drift.encoder_rate, float(is_warmed_up), exploration_weight)
            statistics["epochs"] = Epochs(self.tasks, self.updates, rollout, generator).train(batch, rows)
            statistics |= self.updates.get_statistics()

        self._update_scales(rollout)
        self.state.metrics |= {name: value for name, value in statistics.items() if name.startswith(("loss", "grad"))}
        self.state.metrics |= self.state.drift.watch(self.tasks, config.warmup_steps, self.state.generator)
        return statistics

    def get_exploration_fraction(self, config: IterationConfig) -> float:
        """The probability that the exploration head plays an episode that starts now."""
        if not config.has_task_head:
            return 1.0
        if isinstance(config.exploration_fraction, str):
            return self.tasks.current.bandit.compute_exploration_fraction(config.min_head_fraction)
        return config.exploration_fraction

    def draw_heads(self, shape: tuple[int, int], config: IterationConfig) -> tuple[th.Tensor, th.Tensor]:
        """Each env's playing head, ``(N,)``, and the head of an episode that starts at each step, ``(T, N)``."""
        device = self.policy.device
        if len(self.state.episodes.heads) != shape[1]:
            self.state.episodes = RunningEpisodes.create(shape[1], device)
        fraction = self.get_exploration_fraction(config)
        draws = th.rand(shape, generator=self.state.get_generator(device), device=device)
        new_heads = th.where(draws < fraction, EXPLORATION, TASK)
        if fraction in (0, 1):  # the other head stops at once
            return new_heads[0], new_heads
        return new_heads[0].where(
            self.state.episodes.sums[:, SEGMENT_LENGTH] == 0, self.state.episodes.heads
        ), new_heads

    def choose_head(self, config: IterationConfig) -> None:
        """Set the head that ``predict`` uses in the current env. One that never plays is never chosen."""
        task = self.tasks.current
        fraction = self.get_exploration_fraction(config)
        if fraction in (0, 1):
            task.adapter.chosen_head = EXPLORATION if fraction else TASK
        else:
            task.adapter.chosen_head = task.bandit.choose_head(task.adapter.chosen_head, config.z_score)

    def _record_metrics(
        self, trajectory: Trajectory, predictions: Predictions, rewards: Rewards, credit: Credit
    ) -> dict[str, np.ndarray]:
        """Keep the mean of each step's diagnostics, and return them by step."""
        columns = rewards.per_step | credit.per_step
        columns["loss_world_model"] = predictions.forecast.error.square() / self.policy.encoder.latent_dim
        columns["loss_no_change"] = predictions.no_change
        columns["policy_entropy"] = predictions.entropy
        table = th.stack([column.double() for column in columns.values()])
        if trajectory.valid.any():
            means = table.where(trajectory.valid, 0.0).sum((1, 2)) / trajectory.valid.sum()
            self.state.metrics |= dict(zip(columns, means.tolist(), strict=True))
        self.state.metrics |= credit.metrics
        self.state.metrics["entropy_floor"] = float(predictions.entropy_floor.mean())
        self.state.metrics["exploration_fraction"] = float((trajectory.heads == EXPLORATION).double().mean())
        return LazyDict({name: Lazy(as_numpy, column) for name, column in zip(columns, table, strict=True)})

    @th.no_grad()
    def _update_scales(self, rollout: Rollout) -> None:
        """The inputs' statistics move only after the update, so that it has begun from the policy that acted."""
        task = self.tasks.current
        adapter = task.adapter
        trajectory = rollout.trajectory
        if rollout.config.ent_coef is None:
            adapter.log_temperature.clamp_(min=math.log(MIN_TEMPERATURE))
            limited_head = TASK if rollout.config.has_task_head else EXPLORATION
            adapter.log_temperature[limited_head].clamp_(max=math.log(rollout.config.max_temperature))
        if isinstance(adapter.actions, Gaussian):
            adapter.actions.bound_sigma()
        step_rms = rollout.predictions.no_change[trajectory.valid].mean().sqrt().clamp(LEAST_LATENT_STEP, 1.0)
        adapter.observations.observe_latent_step(step_rms, trajectory.n_rows)
        if task.steps > trajectory.n_rows:
            adapter.observe(trajectory.observations)

    def enter(self, task: Task, env: EnvDescription, n_envs: int) -> None:
        """Continue in a task. On a move, the outputs for the one that is left are stored, and no credit spans it."""
        previous = self.tasks.current
        if task is not previous:
            retention.store_distillation_targets(self.policy, previous)
            # The first probe set covers only the states where training began, and all that was learned is to be kept.
            drift.capture_probe(self.policy, previous, self.state.generator)
            task.buffer.set_column(retention.TARGET_COLUMN, None)
            drift.reset_reference(self.policy, task)
            self.state.history.cut()
            self.state.metrics = {}
        self.tasks.enter(task, env, n_envs)

    def state_dict(self, with_buffer: bool = True) -> dict[str, Any]:
        return {
            "tasks": [task.state_dict(with_buffer) for task in self.tasks],
            "active": self.policy.active,
            "seed": self.tasks.seed,
            "learner": self.state.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for task, saved in zip(self.tasks, state["tasks"], strict=True):
            task.load_state_dict(saved)
        self.state.load_state_dict(state["learner"])
