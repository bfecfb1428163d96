"""Against forgetting: the outputs for an env are stored when it is left, and later updates hold them in place."""

import math
from dataclasses import dataclass
from functools import partial

import torch as th
from torch.nn import functional as F

from sb3_kindle.data.replay import PIECE_STEPS
from sb3_kindle.learner.coefficients import Coefficients
from sb3_kindle.models.gradient_step import Loss
from sb3_kindle.models.heads import HEAD_COUNT
from sb3_kindle.models.world_model_loss import Transitions, world_model_loss
from sb3_kindle.policies import KindlePolicy
from sb3_kindle.tasks import Task, TaskSet

TARGET_COLUMN = "distillation_target"
# z is held in units of its variance in that env, or of this if it is more.
MIN_LATENT_VARIANCE = 0.05


@dataclass
class DistillationBatch(Transitions):
    """Replayed steps, with the networks' outputs for them when their env was left.

    :param targets: z and then each head's outputs, shape ``(B, latent_dim + HEAD_COUNT * head_dim)``.
    :param target_weights: Of the same shape; zero for unused outputs.
    """

    targets: th.Tensor
    target_weights: th.Tensor


@th.no_grad()
def store_distillation_targets(policy: KindlePolicy, task: Task) -> None:
    """Record z and both heads' outputs for each stored step of an env that is being left."""
    inputs = task.adapter.observations
    targets = []
    for rows in task.buffer.all_rows().split(PIECE_STEPS) if len(task.buffer) else ():
        tokens = inputs.tokens(task.buffer.observations(rows))
        latents, _ = policy.encoder.remember(policy.encoder(tokens), task.buffer.memory(rows), inputs.latent_step_rms)
        outputs, _ = policy.action_net.compute_outputs(latents, tokens)
        targets.append(th.cat([latents, outputs[..., : task.adapter.actions.width].flatten(1)], dim=1))
    task.buffer.set_column(TARGET_COLUMN, th.cat(targets) if targets else None)


def _read_batch(policy: KindlePolicy, task: Task, rows: th.Tensor) -> DistillationBatch:
    buffer = task.buffer
    inputs = task.adapter.observations
    width = task.adapter.actions.width
    padding = (0, policy.action_options.head_dim - width)
    latents, outputs = buffer.column(TARGET_COLUMN, rows).split([policy.encoder.latent_dim, HEAD_COUNT * width], dim=1)
    outputs = outputs.unflatten(1, (HEAD_COUNT, width))
    # Skills rest on the differences among an env's own z, however small those are next to z itself.
    variance = latents.var(0, correction=0).mean().clamp(min=MIN_LATENT_VARIANCE)
    latent_weights = th.full_like(latents, 1 / latents.shape[1]) / variance
    output_weights = th.full_like(outputs, 1 / width)
    return DistillationBatch(
        tokens=inputs.tokens(buffer.observations(rows)),
        actions=F.pad(buffer.column("action", rows), padding),
        next_tokens=inputs.tokens(buffer.observations(rows, "next")),
        step_rms=inputs.latent_step_rms.expand(len(rows), 1),
        memory=buffer.memory(rows),
        targets=th.cat([latents, F.pad(outputs, padding).flatten(1)], dim=1),
        target_weights=th.cat([latent_weights, F.pad(output_weights, padding).flatten(1)], dim=1),
    )


@th.no_grad()
def draw_distillation_batches(
    tasks: TaskSet, batch_count: int, batch_size: int, generator: th.Generator
) -> list[DistillationBatch]:
    """Minibatches of old steps, in equal parts from each env that has been left. There are none if no env has."""
    candidates = [(task, task.buffer.observed_rows()) for task in tasks if task is not tasks.current]
    sources = [(task, rows) for task, rows in candidates if len(rows)]
    if not sources:
        return []
    row_count = math.ceil(batch_count * batch_size / len(sources))
    draw = partial(th.randint, size=(row_count,), generator=generator, device=generator.device)
    first, *others = (_read_batch(tasks.policy, task, rows[draw(len(rows))]) for task, rows in sources)
    # Stacking along the second axis interleaves the envs, so that every batch has them all.
    mixed = first.map(lambda *parts: th.stack(parts, dim=1).flatten(0, 1), *others)
    pieces = zip(*(tensor.split(batch_size)[:batch_count] for tensor in mixed.tensors()), strict=True)
    return [mixed.with_tensors(tensors) for tensors in pieces]


def compute_distillation_loss(policy: KindlePolicy, coefficients: Coefficients, batch: DistillationBatch) -> Loss:
    """``distillation_coef · mean Σ weight · (output − target)²``, as in CLEAR, plus the world model's loss."""
    embeddings = policy.encoder(batch.tokens)
    model_loss, _ = world_model_loss(policy.encoder, policy.world_model, embeddings, batch)
    latents, _ = policy.encoder.remember(embeddings, batch.memory, batch.step_rms)
    outputs, _ = policy.action_net.compute_outputs(latents, batch.tokens)
    errors = (th.cat([latents, outputs.flatten(1)], dim=1) - batch.targets).square()
    distillation_loss = (errors * batch.target_weights).sum(1).mean()
    return Loss(coefficients.world_model_coef * model_loss + coefficients.distillation_coef * distillation_loss, {})
