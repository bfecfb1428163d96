"""Which gradient steps one iteration takes, on which minibatches, and in which order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch as th

from sb3_kindle.data.batch import draw_minibatches
from sb3_kindle.learner.ppo_loss import TrainingBatch
from sb3_kindle.learner.replay import draw_replay_batches
from sb3_kindle.learner.retention import draw_distillation_batches
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.learner.updates import Updates
from sb3_kindle.tasks import TaskSet

type Update = Callable[[], Any]

# In a smaller minibatch of the world model or the credit assigner, overheads outweigh the work.
MIN_MODEL_BATCH_SIZE = 128
MIN_CREDIT_BATCH_SIZE = 256
# Compiling saves as much time in a joint update as in this many of PPO's loss alone.
JOINT_CALL_WEIGHT = 4


@dataclass
class Epochs:
    """PPO's passes over one rollout. Replay joins each update, and the other losses are spread among them."""

    tasks: TaskSet
    updates: Updates
    rollout: Rollout
    generator: th.Generator

    def train(self, batch: TrainingBatch, rows: th.Tensor) -> int:
        """Train every network, and return the number of epochs that were begun.

        :param rows: The sequences of ``batch`` that the policy learns from, shape ``(B, L)``.
        """
        config = self.rollout.config
        batch_size = min(config.batch_size, self.rollout.trajectory.n_rows)
        # Late credit adds rows, but a whole minibatch more only once they fill half of one.
        batch_count = max(math.ceil(self.rollout.trajectory.n_rows / batch_size), round(rows.numel() / batch_size))
        sequence_count = math.ceil(batch_size / rows.shape[1])
        epochs = [draw_minibatches(rows, batch_count, sequence_count, self.generator) for _ in range(config.n_epochs)]
        minibatches = th.cat(epochs)

        schedule = [[update] for update in self._list_policy_updates(batch, minibatches)]
        # The other updates are spread evenly among the policy's, so that none undoes another.
        for updates in (self._list_world_model_updates(batch_size), self._list_distillation_updates(len(schedule))):
            for index, update in enumerate(updates):
                schedule[index * len(schedule) // len(updates)].append(update)

        self._train_credit_assigner(batch_size)
        for index, updates in enumerate(schedule):
            for update in updates:
                # The world model's updates stop too, since they move the policy through the encoder.
                if (
                    config.target_kl
                    and self.updates.compute_approx_kl(batch, minibatches[index]) > 1.5 * config.target_kl
                ):
                    return index // batch_count + 1
                update()
        return config.n_epochs

    def _list_policy_updates(self, batch: TrainingBatch, minibatches: th.Tensor) -> list[Update]:
        config = self.rollout.config
        tensors = batch.tensors()
        if not config.replay_ratio:
            step = self.updates.get_compiled_step("ppo", batch, minibatches[0], calls=len(minibatches))
            return [partial(step, *tensors, rows) for rows in minibatches]

        replayed = draw_replay_batches(
            self.tasks.current,
            batch_count=len(minibatches),
            sequence_count=math.ceil(config.replay_ratio * minibatches[0].numel() / config.replay_length),
            rollout_size=self.rollout.trajectory.n_rows,
            config=config,
            generator=self.generator,
        )
        example = next(replayed)
        replayed = chain([example], replayed)
        calls = JOINT_CALL_WEIGHT * len(minibatches)
        step = self.updates.get_compiled_step("joint", batch, example, minibatches[0], calls=calls)

        def update(rows: th.Tensor) -> None:
            step(*tensors, *next(replayed).tensors(), rows)  # drawn only now, since frames take much memory

        return [partial(update, rows) for rows in minibatches]

    def _list_world_model_updates(self, batch_size: int) -> list[Update]:
        """One pass over the rollout itself, which also teaches the model to predict its own error."""
        trajectory = self.rollout.trajectory
        rows = (trajectory.valid & trajectory.observed).flatten().nonzero()[:, 0]
        if not (self.rollout.config.world_model_coef and len(rows)):
            return []
        batch_size = min(max(batch_size, MIN_MODEL_BATCH_SIZE), trajectory.n_rows)
        minibatches = draw_minibatches(rows, math.ceil(len(rows) / batch_size), batch_size, self.generator)
        transitions = self.rollout.predictions.transitions.map(lambda column: column.flatten(0, 1))
        step = self.updates.get_compiled_step("world_model", transitions, minibatches[0], calls=len(minibatches))
        return [partial(step, *transitions.tensors(), chosen) for chosen in minibatches]

    def _list_distillation_updates(self, batch_count: int) -> list[Update]:
        """The updates that keep the world model and the skills of the envs that have been left."""
        if not self.rollout.config.replay_ratio:
            return []
        batches = draw_distillation_batches(self.tasks, batch_count, MIN_MODEL_BATCH_SIZE, self.generator)
        if not batches:
            return []
        step = self.updates.get_compiled_step("distillation", batches[0], calls=batch_count)
        return [partial(step, *batch.tensors()) for batch in batches]

    def _train_credit_assigner(self, batch_size: int) -> None:
        windows = self.rollout.credit.windows
        if windows is None:
            return
        window_count = min(len(windows), max(1, max(batch_size, MIN_CREDIT_BATCH_SIZE) // windows.chunk))
        # One pass would be a single update for a small rollout, too few to find a cause before the policy settles.
        batch_count = max(math.ceil(len(windows) / window_count), self.rollout.config.n_epochs // 2)
        minibatches = draw_minibatches(windows.rows, batch_count, window_count, self.generator)
        step = self.updates.get_compiled_step("credit", windows.flat, minibatches[0], calls=batch_count)
        for chosen in minibatches:
            step(*windows.flat.tensors(), chosen)
