"""The rollout loop. It runs only the encoder and the policy; all else waits for the rollout's end."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_kindle.accelerate import has_forward_hooks
from sb3_kindle.arrays import as_numpy, beside, to_device
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.collect.recorder import Recorder
from sb3_kindle.lazy import Lazy
from sb3_kindle.learner.learner import Learner
from sb3_kindle.models.actions import ActionAdapter, Gaussian
from sb3_kindle.models.actor import choose_actions
from sb3_kindle.policies import KindlePolicy

NOISE_BLOCK_VALUES = 2**20
# What compiling gains in one call of acting, as a share of what it gains in an update.
ACTING_GAIN = 0.15


def _noise(actions: ActionAdapter, shape: tuple[int, int], hold: int, generator: th.Generator) -> Iterator[th.Tensor]:
    """Exploration noise for each step of a rollout, drawn in blocks and kept for ``hold`` steps."""
    n_steps, n_envs = shape
    n_draws = math.ceil(n_steps / hold)
    block = max(1, NOISE_BLOCK_VALUES // (n_envs * math.prod(actions.noise_shape)))
    for start in range(0, n_draws, block):
        for noise in actions.draw_noise(min(block, n_draws - start), n_envs, generator=generator):
            yield from [noise] * hold


@th.no_grad()
def _act(
    policy: KindlePolicy, masked: bool, noise: th.Tensor, heads: th.Tensor, *inputs: th.Tensor
) -> Sequence[th.Tensor]:
    """The samples, the actions that the env receives, and any memory. Masks and memory follow the observation."""
    adapter, observation = policy.adapter(), list(inputs)
    memory = observation.pop() if policy.encoder.state_dim else None
    legal = observation.pop() if masked else None
    samples, memory = choose_actions(policy, adapter, observation, heads, noise, legal, memory)
    return samples, adapter.actions.limit(samples), *([] if memory is None else [memory])


def _carried(memory: th.Tensor, episode_starts: Any) -> th.Tensor:
    """A copy of the memory, without that of the episodes that are over."""
    return memory.masked_fill(to_device(episode_starts, memory.device)[:, None], 0.0)


def _shown(policy: KindlePolicy, samples: Any) -> np.ndarray:
    return as_numpy(policy.adapter().actions.to_sb3(to_device(samples, policy.device)))


@th.no_grad()
def _evaluate(policy: KindlePolicy, part: int, observation: Any, actions: Lazy, *others: Any) -> th.Tensor:
    """``others`` are the masks, the memory and the heads."""
    return policy.evaluate_actions(observation, to_device(actions.value, policy.device), *others)[part]


def collect(model: Any, learner: Learner, reader: EnvReader, recorder: Recorder, callback: BaseCallback) -> bool | None:
    """Fill a recorder, keeping SB3's contract with callbacks.

    If the env gives tensors, no step waits for their device unless a callback reads what is on it. Bad values and the
    episodes that have ended are then looked for after the last step.

    :return: True once it is full; False if a callback stopped training; None if one changed the env.
    """
    is_full = _take_steps(model, learner, reader, recorder, callback)
    if recorder.env_device and is_full is not None:
        model._update_info_buffer(infos := recorder.latest_endings(model._stats_window_size), np.ones(len(infos), bool))
    if recorder.env_device and is_full:
        last_obs, model._last_obs = model._last_obs, None  # if it is refused, the next learn() resets the env
        recorder.refuse_bad_values(model.num_timesteps, bool(model.extrinsic_weight))
        model._last_obs = last_obs
    return is_full


def _take_steps(
    model: Any, learner: Learner, reader: EnvReader, recorder: Recorder, callback: BaseCallback
) -> bool | None:
    policy, task, accelerator = learner.policy, learner.tasks.current, learner.updates.accelerator
    env, layout, adapter, read_needs = reader.env, reader.layout, task.adapter, task.circuit.read_needs
    (n_steps, n_envs), hold = recorder.shape, policy.noise_hold
    if model.use_sde and isinstance(adapter.actions, Gaussian):
        hold = model.sde_sample_freq if model.sde_sample_freq > 0 else n_steps
    noises = _noise(adapter.actions, recorder.shape, hold, learner.state.get_generator(policy.device))
    following, starts = layout.split(model._last_obs), beside(recorder.first, model._last_episode_starts)
    if isinstance(following[0], np.ndarray):
        layout.check_values(following, model.num_timesteps)
    # W&B logs parameters from a hook on the policy's forward pass, which acting otherwise does not go through.
    watched = has_forward_hooks(policy)
    # For callback=None, SB3 passes one that does nothing. Then nobody reads the locals or changes the policy.
    has_callback = not (type(callback) is ConvertCallback and callback.callback is None)
    act, masked, for_env = None, False, adapter.actions.for_env
    heads, new_heads = learner.draw_heads(recorder.shape, model.read_config())
    memory = learner.state.memory
    if state_dim := policy.encoder.state_dim:
        if memory is None or len(memory) != n_envs:
            memory = th.zeros(n_envs, state_dim, device=policy.device)
        memory = _carried(memory, starts)

    for t, noise in zip(range(n_steps), noises, strict=False):
        observation, legal = recorder.put_observation(t, following), recorder.put_masks(t, model._last_legal)
        if recorder.env_device:
            observation = layout.within_space(observation)
        heads = new_heads[t].where(to_device(starts, policy.device), heads)
        recorder.heads.append(heads)
        inputs = [noise, heads, *observation] if legal is None else [noise, heads, *observation, legal]
        if memory is not None:
            inputs.append(memory)
            recorder.memories.append(memory)
        if act is None or masked != (legal is not None) or (has_callback and not accelerator.holds(adapter)):
            masked, modules = legal is not None, [adapter, policy.encoder, policy.action_net]
            if masked:
                adapter.masked = True
            act = accelerator.pick(adapter, partial(_act, policy, masked), inputs, modules, ACTING_GAIN * (n_steps - t))
        sampled, limited, *remembered = act(*inputs)
        if watched:
            with th.no_grad():
                policy(layout.join(observation), deterministic=True, memory=memory)
        actions = for_env(recorder.beside_env(limited))
        recorder.samples[t], recorder.actions[t], recorder.first[t] = recorder.beside_env(sampled), actions, starts

        # If the step is interrupted or refused, nobody knows the env's state, and the next learn() resets it.
        model._last_obs = None
        outcome = reader.step(actions, model.num_timesteps + n_envs, bool(model.extrinsic_weight))
        new_obs, rewards, dones, infos = outcome.result
        model.num_timesteps += n_envs
        if read_needs.variables:
            recorder.needs[t] = read_needs(outcome.raw, infos, outcome.valid)
            if not recorder.env_device:
                read_needs.check(recorder.needs[t], model.num_timesteps)
        following, model._last_legal = outcome.following, reader.legal_actions(infos, outcome.ended)
        starts = (dones != 0) | ~outcome.valid
        model._last_obs, model._last_episode_starts = new_obs, starts

        if has_callback:
            obs_tensor, shown = layout.join(observation), Lazy(_shown, policy, recorder.samples[t])
            model.rollout_buffer.pos = t
            arrays = {"clipped_actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones}
            if recorder.env_device:
                arrays = {name: Lazy(as_numpy, array) for name, array in arrays.items()}
            variables = {
                "env": env,
                "rollout_buffer": model.rollout_buffer,
                "n_rollout_steps": n_steps,
                "n_steps": t,
                "obs_tensor": obs_tensor,
                "actions": shown,
                "values": Lazy(_evaluate, policy, 0, obs_tensor, shown, legal, memory, heads),
                "log_probs": Lazy(_evaluate, policy, 1, obs_tensor, shown, legal, memory, heads),
                "action_masks": None if recorder.legal is None else recorder.legal[t],
                "heads": Lazy(as_numpy, heads),
                "infos": infos,
            }
            callback.update_locals(variables | arrays)
            if not callback.on_step():
                return False
            if model.env is not env or model._last_obs is None or model.learner is not learner:
                return None
            # A callback may change these in place, and with tensors it has then changed a copy.
            if recorder.env_device and arrays["rewards"].was_read:
                rewards[:] = beside(rewards, arrays["rewards"].value)
            if recorder.env_device and arrays["new_obs"].was_read:
                following, model._last_obs = layout.split(arrays["new_obs"].value), arrays["new_obs"].value

        recorder.put_outcome(t, outcome)
        memory = _carried(remembered[0], starts) if remembered else None
        if len(latest := outcome.ended[-model._stats_window_size :]):
            model._update_info_buffer([infos[env_index] for env_index in latest], dones[latest])

    recorder.put_observation(n_steps, following)
    learner.state.memory = memory
    return True
