"""The critic's loss on replayed sequences, and the policy's loss under the critic."""

from functools import partial
from typing import NamedTuple

import torch as th
from torch.nn import functional as F

from sb3_kindle.learner.coefficients import Coefficients, LossOptions
from sb3_kindle.learner.entropy import MIN_TEMPERATURE, apply_entropy_floor, compute_temperature_loss, get_temperatures
from sb3_kindle.learner.replay import ReplayBatch
from sb3_kindle.models.actions import ActionAdapter, ActionStats, Gaussian
from sb3_kindle.models.critic import QNetworks
from sb3_kindle.models.gradient_step import Loss
from sb3_kindle.models.heads import PolicyOutput, average_by_head, encode_heads, select_head
from sb3_kindle.policies import KindlePolicy
from sb3_kindle.stats import discounted_sums

# The critic's error is the policy's unit of Q. This keeps a perfect fit, as of all zeros, from making that unit 0.
MIN_ERROR_VARIANCE = 1e-4


class PolicyStep(NamedTuple):
    """What the target critic makes of the policy in some states. Each tensor has a row for each state and head.

    :param values: The standardised Q of the policy's own actions.
    :param baselines: What a return that follows the stored action is compared with; see :func:`compute_lambda_returns`.
    :param losses: Their gradient improves the policy.
    :param entropy: The one that the temperature is tuned by.
    :param traces: How far a return may follow the stored action, from 0 to 1.
    """

    values: th.Tensor
    baselines: th.Tensor
    losses: th.Tensor
    stats: ActionStats
    entropy: th.Tensor
    traces: th.Tensor


def improve_continuous(
    target: QNetworks,
    actions: Gaussian,
    policy: PolicyOutput,
    latents: th.Tensor,
    stored_actions: th.Tensor,
    noise: th.Tensor,
    q_gains: th.Tensor,
    temperatures: th.Tensor,
) -> PolicyStep:
    """The loss is ``−gain · min of the twins' Q(z, a) − temperature · H``, for a sampled action ``a``, as in SAC."""
    codes = actions.reparameterize(policy, noise)
    executed = actions.executed(codes.detach())[:, : actions.width].requires_grad_()
    values = select_head(target(latents, executed).unsqueeze(-1), policy.heads).squeeze(-1).amin(0)
    (slopes,) = th.autograd.grad(values.sum(), executed)
    codes = codes[:, : actions.width]
    # An action that was clipped gains nothing by going further out, but can come back.
    slopes = slopes.where(slopes * (codes.detach() - executed.detach()) <= 1e-3 * slopes.abs(), 0.0)
    stats = actions.stats(policy, stored_actions, None)
    losses = actions.compute_overshoot(policy) - q_gains * (slopes * codes).sum(1) - temperatures * stats.entropy
    # This is about 1 for the policy's own actions, whose mean ln π is −H. It stands in for Retrace's ratio (Munos et
    # al., 2016), and needs no record of the policy that acted.
    traces = ((stats.log_prob + stats.entropy).detach() / actions.width).clamp(-20.0, 0.0).exp()
    return PolicyStep(values.detach(), values.detach(), losses, stats, stats.entropy, traces)


def improve_discrete(
    target: QNetworks,
    actions: ActionAdapter,
    policy: PolicyOutput,
    latents: th.Tensor,
    stored_actions: th.Tensor,
    action_masks: th.Tensor | None,
    q_gains: th.Tensor,
    temperatures: th.Tensor,
) -> PolicyStep:
    """The loss is the cross-entropy to ``softmax(gain · mean of the twins' Q / temperature)``.

    That is the policy that maximises ``gain · Q + temperature · H``. The cross-entropy reaches it even from a policy
    that is certain of another action.
    """
    with th.no_grad():
        outputs = target.compute_outputs(target.compute_features(latents, None)).mean(0)
        outputs = outputs[:, : len(policy.outputs) // len(latents)].flatten(0, 1)
        probabilities = actions.expected(policy.outputs, action_masks)[:, : actions.width]
        values = target.read_q_values(outputs, probabilities)
        stored_values = target.read_q_values(outputs, stored_actions[:, : actions.width])
        logits = outputs[:, 1:] * (q_gains / temperatures.clamp(min=MIN_TEMPERATURE)).unsqueeze(1)
        improved = actions.expected(F.pad(logits, (0, policy.outputs.shape[1] - actions.width)), action_masks)
    stats = actions.stats(policy, improved, action_masks)
    entropy = -(improved * improved.clamp(min=1e-20).log()).sum(1)
    return PolicyStep(values, stored_values, -stats.log_prob, stats, entropy, th.ones_like(values))


def compute_lambda_returns(
    rewards: th.Tensor, next_values: th.Tensor, next_baselines: th.Tensor, discounts: th.Tensor, traces: th.Tensor
) -> th.Tensor:
    """``G[t] = r[t] + γ[t] · (V[t + 1] + λ[t] · (G[t + 1] − B[t + 1]))``, for tensors that start with ``(B, L)``.

    Stored steps may be another head's, whose later choices must not be blamed on this action. For discrete actions the
    baseline ``B`` is the stored action's Q, which takes those choices out (Harutyunyan et al., 2016). For continuous
    ones that would cost another pass, so ``B = V`` and the trace is cut instead (Peng and Williams, 1996).

    :param traces: ``λ[t]``, which is 0 for the last step.
    """
    terms = rewards + discounts * (next_values - traces * next_baselines)
    return discounted_sums(terms.transpose(0, 1), (discounts * traces).transpose(0, 1)).transpose(0, 1)


def _list_heads(batch: ReplayBatch) -> th.Tensor:
    """The head of each entry of the flattened ``batch.rewards``."""
    return th.arange(batch.rewards.shape[-1], device=batch.rewards.device).repeat(batch.valid.numel())


def compute_actor_loss(
    policy: KindlePolicy,
    coefficients: Coefficients,
    options: LossOptions,
    batch: ReplayBatch,
    tokens: th.Tensor,
    latents: th.Tensor,
    critic_inputs: th.Tensor,
) -> tuple[th.Tensor, PolicyStep]:
    """Each head's loss in the state after each step. The last three arguments cover all ``(B, L + 1)`` states."""
    adapter = policy.adapter()
    actions = adapter.actions
    heads = _list_heads(batch)
    repeat_for_heads = partial(th.repeat_interleave, repeats=options.head_count, dim=0)
    # Without gradient, so that the policy cannot raise Q by changing z.
    tokens, latents, critic_inputs = (part[:, 1:].flatten(0, 1).detach() for part in (tokens, latents, critic_inputs))
    outputs, hidden = policy.action_net.compute_outputs(latents, tokens)
    output = PolicyOutput(outputs[:, : options.head_count].flatten(0, 1), repeat_for_heads(hidden.detach()), heads)
    q_gains = adapter.critic.error_variance.clamp(min=MIN_ERROR_VARIANCE).rsqrt()[heads]
    temperatures = get_temperatures(adapter, coefficients, options)[heads]
    target = adapter.critic.target
    next_actions = F.pad(batch.actions[:, 1:], (0, outputs.shape[-1] - actions.width, 0, 1))
    stored_actions = repeat_for_heads(next_actions.flatten(0, 1))
    if isinstance(actions, Gaussian):
        noise = batch.noise.flatten(0, 2)
        step = improve_continuous(target, actions, output, critic_inputs, stored_actions, noise, q_gains, temperatures)
    else:
        action_masks = None if batch.legal is None else repeat_for_heads(batch.legal[:, 1:].flatten(0, 1))
        step = improve_discrete(
            target, actions, output, critic_inputs, stored_actions, action_masks, q_gains, temperatures
        )

    is_acted_in = repeat_for_heads(1 - (batch.terminated * batch.valid).flatten())
    head_masks = encode_heads(heads) * is_acted_in.unsqueeze(1)
    losses = apply_entropy_floor(step.losses, step.stats, head_masks, coefficients.entropy_floor)
    loss = coefficients.q_coef * (coefficients.head_weights * average_by_head(losses, head_masks)).sum()
    if options.tunes_temperature:
        loss = loss + compute_temperature_loss(adapter, step.stats, step.entropy, head_masks, coefficients)
    return coefficients.policy_weight * loss, step


def compute_critic_loss(
    policy: KindlePolicy,
    coefficients: Coefficients,
    options: LossOptions,
    batch: ReplayBatch,
    step: PolicyStep,
    embeddings: th.Tensor,
    critic_inputs: th.Tensor,
) -> Loss:
    """``mean (Q(z, a) − G)² + next_latent_coef · mean (ẑ' − z')²``. It also updates PopArt and the target copy."""
    critic = policy.adapter().critic
    heads = _list_heads(batch)
    head_masks = encode_heads(heads) * batch.has_reward.view(-1, 1)
    with th.no_grad():
        next_values = critic.returns.to_returns(step.values, heads).view_as(batch.rewards)
        next_baselines = critic.returns.to_returns(step.baselines, heads).view_as(batch.rewards)
        discounts = coefficients.gammas[: options.head_count] * (1 - batch.terminated).unsqueeze(-1)
        next_has_reward = F.pad(batch.has_reward[:, 1:], (0, 0, 0, 1))
        traces = coefficients.trace_decay * step.traces.view_as(batch.rewards) * next_has_reward
        returns = compute_lambda_returns(batch.rewards, next_values, next_baselines, discounts, traces).flatten()
        critic.update_target(coefficients.target_update_rate)
        critic.observe(returns, head_masks, options.statistics_window)

    actions = batch.actions.flatten(0, 1)
    features = critic.online.compute_features(critic_inputs[:, :-1].flatten(0, 1), actions)
    q_values = critic.online.read_q_values(critic.online.compute_outputs(features), actions.unsqueeze(1))
    errors = q_values[..., : options.head_count].flatten(1) - critic.returns.standardize(returns, heads)
    head_errors = average_by_head(errors.square().mean(0), head_masks)
    with th.no_grad():
        critic.error_variance.lerp_(head_errors, (head_masks.sum(0) / options.statistics_window).clamp(max=1.0))
    q_loss = (coefficients.head_weights * head_errors).sum()

    next_errors = critic.next_latent(features, actions) - embeddings[:, 1:].flatten(0, 1).detach()
    next_latent_loss = (next_errors.square().mean((0, 2)) * (batch.valid * batch.observed).flatten()).mean()
    return Loss(q_loss + coefficients.next_latent_coef * next_latent_loss, {"loss_q": q_loss})
