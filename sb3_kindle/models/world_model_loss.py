"""The loss of the world model, which is also the encoder's first teacher."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_kindle.data.batch import Batch
from sb3_kindle.models.encoder import Encoder
from sb3_kindle.models.gradient_step import Loss
from sb3_kindle.models.world_model import WorldModel

# All losses share the encoder's Adam moments, so this sets how far the model moves it, next to the policy's loss.
WORLD_MODEL_WEIGHT = 10.0
MIN_TOKEN_STD = 0.5


@dataclass
class Transitions(Batch):
    """One row for each step.

    :param actions: Codes of the actions that the env received.
    :param next_tokens: Of the true next observation, also at an episode's end.
    :param step_rms: The usual size of a step in z in the row's env, shape ``(B, 1)``.
    :param memory: As it was before the step, if the policy has one.
    """

    tokens: th.Tensor
    actions: th.Tensor
    next_tokens: th.Tensor
    step_rms: th.Tensor
    memory: th.Tensor | None = field(default=None, kw_only=True)


class Forecast(NamedTuple):
    """``error = ‖ẑ − z'‖``, and the ``expected_error`` that the world model predicted for itself."""

    error: th.Tensor
    expected_error: th.Tensor


def forecast(
    world_model: WorldModel,
    latents: th.Tensor,
    actions: th.Tensor,
    next_latents: th.Tensor,
    step_rms: th.Tensor,
    remembered: th.Tensor | None = None,
) -> Forecast:
    predicted, expected_error = world_model(latents, actions, step_rms, remembered)
    return Forecast(th.linalg.vector_norm(predicted - next_latents, dim=-1), expected_error)


def world_model_loss(encoder: Encoder, world_model: WorldModel, latents: th.Tensor, batch: Transitions) -> Loss:
    """``10 · (mean ((ẑ − z') / s)² + mean (decoder(z) − token)²) + mean ((ê − ‖ẑ − z'‖) / s)² / latent_dim``.

    ``s`` is ``step_rms``, so that every env weighs the same. The decoder's term keeps z from collapsing. ``ê`` is the
    error that the model expects of itself.

    :param latents: The embeddings of ``batch.tokens``.
    """
    with th.no_grad():
        # Without gradient, or the encoder could cut the loss by moving the target towards the prediction.
        next_latents = encoder(batch.next_tokens)
    remembered, _ = encoder.remember(latents, batch.memory, batch.step_rms)
    predicted, expected_error = world_model(latents, batch.actions, batch.step_rms, remembered)
    squared_errors = (predicted - next_latents).square()  # (B, latent_dim)
    prediction = (squared_errors / batch.step_rms.square()).mean()
    error = squared_errors.detach().sum(1).sqrt()
    calibration = ((expected_error - error) / batch.step_rms[:, 0]).square().mean() / encoder.latent_dim
    reconstruction = F.mse_loss(world_model.decoder(latents), batch.tokens)
    return Loss(WORLD_MODEL_WEIGHT * (prediction + reconstruction) + calibration, {"prediction": prediction})


def lookahead_loss(
    world_model: WorldModel,
    outcomes: nn.Module,
    embeddings: th.Tensor,
    latents: th.Tensor,
    step_rms: th.Tensor,
    *,
    actions: th.Tensor,
    rewards: th.Tensor,
    terminated: th.Tensor,
    valid: th.Tensor,
    step_count: int,
) -> Loss:
    """``mean_k [((ẑ[k] − z[k]) / s)² / k + (r̂[k] − r[k])² + cross-entropy of the ending]``, for k = 1 … K steps ahead.

    Each sequence is cut into pieces of ``K = step_count`` steps.
    The model is given the first z of a piece and then only actions, so
    z has to hold all that the next steps depend on (Schwarzer et al., 2021; Hansen et al., 2024).

    :param embeddings: Of the states, shape ``(B, L + 1, latent_dim)``, as are ``latents``. The rest start ``(B, L)``.
    """

    def pieces(steps: th.Tensor) -> th.Tensor:
        return steps.unflatten(1, (-1, step_count)).flatten(0, 1)  # (B · L / K, K, ...)

    predicted = pieces(embeddings[:, :-1])[:, 0]
    recalled = pieces(latents[:, :-1])[:, 0] - predicted  # what a memory adds
    guesses, hidden_layers = [], []
    for action in pieces(actions).unbind(1):
        predicted, hidden = world_model.step(predicted, action, step_rms, predicted + recalled)
        guesses.append(predicted)
        hidden_layers.append(hidden)
        predicted = F.layer_norm(predicted, predicted.shape[-1:])  # as z is, or an early error would compound
    unbroken = pieces(valid).cumprod(1)
    errors = unbroken * ((th.stack(guesses, 1) - pieces(embeddings[:, 1:]).detach()) / step_rms).square().mean(-1)
    reward, ending = outcomes(th.stack(hidden_layers, 1)).unbind(-1)
    outcome = (reward - pieces(rewards)).square() + F.softplus(ending) - pieces(terminated) * ending
    outcome, ahead = (unbroken * outcome).mean(), th.arange(1, errors.shape[1] + 1, device=errors.device)
    prediction = errors[:, 0].sum() / unbroken[:, 0].sum().clamp(min=1)
    return Loss((errors / ahead).mean() + outcome, {"prediction": prediction, "loss_outcome": outcome})


def collapse_loss(tokens: th.Tensor) -> th.Tensor:
    """``mean max(0, ½ − std of a token's value over the batch)²`` (Bardes et al., 2022).

    An input network could make prediction easy by giving every observation the same token.
    """
    return F.relu(MIN_TOKEN_STD - (tokens.var(0) + 1e-4).sqrt()).square().mean()
