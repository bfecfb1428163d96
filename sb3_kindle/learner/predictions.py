"""The networks' outputs for a rollout, before they have learned from it."""

from dataclasses import dataclass

import torch as th

from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.models.world_model_loss import Forecast, Transitions, forecast
from sb3_kindle.policies import KindlePolicy


@dataclass
class Predictions:
    """Each tensor starts with ``(T, N)``. The policy's and the value's are those of the head that acted.

    :param forecast: Zero where the env did not show what a step led to.
    :param no_change: The mean squared error of predicting that the embedding stays as it is.
    :param actions: Codes of the sampled actions.
    :param contrasts: Those codes less the policy's expected code.
    :param entropy_floor: In nats.
    :param values: In reward units, as are ``next_values``.
    """

    transitions: Transitions
    latents: th.Tensor
    next_embeddings: th.Tensor
    no_change: th.Tensor
    forecast: Forecast
    actions: th.Tensor
    contrasts: th.Tensor
    log_probs: th.Tensor
    entropy: th.Tensor
    entropy_floor: th.Tensor
    values: th.Tensor
    next_values: th.Tensor


@th.no_grad()
def compute_predictions(policy: KindlePolicy, trajectory: Trajectory, entropy_floor: float) -> Predictions:
    """Run every network once over the rollout. No weight has changed since it began."""
    adapter = policy.adapter()
    shape = trajectory.shape
    heads = trajectory.heads
    step_rms = adapter.observations.latent_step_rms
    state_tokens = adapter.observations.tokens(trajectory.states)  # (S, token_dim)
    state_embeddings = policy.encoder(state_tokens)
    tokens = trajectory.before(state_tokens)
    embeddings = trajectory.before(state_embeddings)
    next_embeddings = trajectory.after(state_embeddings)
    latents, memory = policy.encoder.remember(embeddings, trajectory.memory, step_rms)
    next_latents, _ = policy.encoder.remember(next_embeddings, memory, step_rms)

    value_inputs = th.stack([latents, next_latents])
    if adapter.privileged is not None:
        shifts = adapter.privileged(trajectory.states)
        value_inputs += th.stack([trajectory.before(shifts), trajectory.after(shifts)])
    values, next_values = adapter.values.returns.to_returns(
        adapter.values(policy.value_net(value_inputs), heads), heads
    )

    output = policy.action_net(latents.flatten(0, 1), tokens.flatten(0, 1), heads.flatten())
    action_masks = None if trajectory.legal is None else trajectory.legal.flatten(0, 1)
    codes = adapter.actions.encode(trajectory.actions)
    stats = adapter.actions.stats(output, codes, action_masks)

    transitions = Transitions(
        tokens=tokens,
        actions=adapter.actions.executed(codes).unflatten(0, shape),
        next_tokens=trajectory.after(state_tokens),
        step_rms=step_rms.repeat(*shape, 1),
        memory=trajectory.memory,
    )
    errors = forecast(
        policy.world_model, embeddings, transitions.actions, next_embeddings, transitions.step_rms, latents
    )
    return Predictions(
        transitions=transitions,
        latents=latents,
        next_embeddings=next_embeddings,
        no_change=(next_embeddings - embeddings).square().mean(-1),
        forecast=Forecast(*(part * trajectory.observed for part in errors)),
        actions=codes.unflatten(0, shape),
        contrasts=(codes - adapter.actions.expected(output.outputs, action_masks)).unflatten(0, shape),
        log_probs=stats.log_prob.view(shape),
        entropy=stats.entropy.reshape(shape),
        entropy_floor=adapter.actions.compute_entropy_at(stats, codes.new_tensor(entropy_floor)).reshape(shape),
        values=values,
        next_values=next_values,
    )
