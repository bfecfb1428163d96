"""All that replayed sequences teach: the world model, the whole encoder, the critic and the policy."""

from torch.nn import functional as F

from sb3_kindle.learner.coefficients import Coefficients, LossOptions
from sb3_kindle.learner.critic_loss import compute_actor_loss, compute_critic_loss
from sb3_kindle.learner.replay import ReplayBatch
from sb3_kindle.models.gradient_step import Loss
from sb3_kindle.models.world_model_loss import WORLD_MODEL_WEIGHT, collapse_loss, lookahead_loss
from sb3_kindle.policies import KindlePolicy


def compute_replay_loss(
    policy: KindlePolicy, coefficients: Coefficients, options: LossOptions, batch: ReplayBatch
) -> Loss:
    """``10 · world_model_coef · world model's loss + critic_coef · critic's loss + q_coef · policy's loss``."""
    adapter = policy.adapter()
    inputs = adapter.observations
    state_shape = batch.observations[0].shape[:2]  # (B, L + 1)
    observations = [field.flatten(0, 1) for field in batch.observations]
    tokens = inputs(observations)
    embeddings = policy.encoder(tokens)
    memory = None if batch.memory is None else batch.memory.flatten(0, 1)
    latents = policy.encoder.unroll(embeddings, memory, inputs.latent_step_rms, state_shape[1])

    decoder_loss = F.mse_loss(policy.world_model.decoder(embeddings), tokens.detach())
    if inputs.learns:
        decoder_loss = decoder_loss + collapse_loss(tokens)
    tokens, embeddings, latents = (part.unflatten(0, state_shape) for part in (tokens, embeddings, latents))
    model_loss, statistics = lookahead_loss(
        policy.world_model,
        adapter.outcomes,
        embeddings,
        latents,
        inputs.latent_step_rms,
        actions=F.pad(batch.actions, (0, policy.action_options.head_dim - adapter.actions.width)),
        rewards=batch.outcomes,
        terminated=batch.terminated,
        valid=batch.valid * batch.observed,
        step_count=options.lookahead_steps,
    )
    loss = WORLD_MODEL_WEIGHT * coefficients.world_model_coef * (model_loss + decoder_loss)
    if not options.has_critic:
        return Loss(loss, statistics)

    critic_inputs = adapter.informed(latents, observations)
    actor_loss, step = compute_actor_loss(policy, coefficients, options, batch, tokens, latents, critic_inputs)
    critic_loss = compute_critic_loss(policy, coefficients, options, batch, step, embeddings, critic_inputs)
    return Loss(loss + actor_loss + coefficients.critic_coef * critic_loss.value, statistics | critic_loss.statistics)
