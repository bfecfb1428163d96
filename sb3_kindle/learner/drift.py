"""Measures how far the encoder moves z, and slows it when that is too far."""

from dataclasses import dataclass

import torch as th

from sb3_kindle import config
from sb3_kindle.policies import KindlePolicy
from sb3_kindle.tasks import Task, TaskSet


def compute_drift(latents: th.Tensor, reference: th.Tensor) -> float:
    """``mean (z − z_ref)² / var(z_ref)``, for both of shape ``(n_probes, latent_dim)``.

    An encoder that collapses to any single point scores about 1 or more, so collapse cannot pass for stability.
    """
    variance = reference.var(0, correction=0).mean().clamp(min=config.LEAST_PROBE_VARIANCE)
    return float((latents - reference).square().mean() / variance)


@th.no_grad()
def _encode_probe(policy: KindlePolicy, task: Task) -> th.Tensor:
    return policy.encoder(task.adapter.observations.tokens(task.probe))


def capture_probe(policy: KindlePolicy, task: Task, generator: th.Generator) -> None:
    """Draw a task's probe set from its experience, if there is enough of it."""
    if len(task.buffer) >= min(config.PROBE_SIZE, task.buffer.capacity):
        rows = th.randperm(len(task.buffer), generator=generator)[: config.PROBE_SIZE]
        task.probe = task.buffer.observations(rows.to(policy.device))
    reset_reference(policy, task)


def reset_reference(policy: KindlePolicy, task: Task) -> None:
    """Measure a task's drift from now on."""
    if task.probe:
        task.probe_latents = _encode_probe(policy, task)


@dataclass
class DriftMonitor:
    """Watches how far the encoder moves z, and slows it when that is too far.

    In the current task z has to move, so drift is taken since the last measurement. In a task that has been left, it is
    taken since leaving.

    :param encoder_rate: The factor on the encoder's learning rate.
    :param checked_at: The step count at the last measurement.
    """

    encoder_rate: float = 1.0
    checked_at: int = 0

    def watch(self, tasks: TaskSet, warmup_steps: int, generator: th.Generator) -> dict[str, float]:
        """Capture the probe set once warm-up has ended. At each interval, return the drift and set the rate."""
        policy, current = tasks.policy, tasks.current
        if not current.probe and current.steps >= warmup_steps:
            capture_probe(policy, current, generator)
            self.checked_at = tasks.steps if current.probe else self.checked_at
        if tasks.steps - self.checked_at < policy.drift_interval:
            return {}
        self.checked_at = tasks.steps
        for task in tasks:
            if task.probe:
                task.drift = compute_drift(_encode_probe(policy, task), task.probe_latents)
        reset_reference(policy, current)
        worst = max(task.drift / (1.0 if task is current else config.LEFT_DRIFT_SHARE) for task in tasks)
        self.encoder_rate *= config.DRIFT_SLOW_DOWN if worst > policy.drift_threshold else config.DRIFT_RECOVER
        self.encoder_rate = min(max(self.encoder_rate, config.LEAST_ENCODER_RATE), 1.0)
        return {"repr_drift": max(task.drift for task in tasks)}
