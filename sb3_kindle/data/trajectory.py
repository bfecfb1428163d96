"""One rollout, as the env gave it."""

from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_kindle.circuit import Steps


@dataclass
class Trajectory:
    """``T`` consecutive steps of ``N`` envs. Unless stated, a tensor starts with ``(T, N)``.

    :param states: Every observation once, as a tensor ``(S, ...)`` for each field. The first ``T * N`` rows were acted
        on. Then come those that the rollout ends on, and then the last one of each episode that ended.
    :param next_state: The row of ``states`` that each step led to. After an ending it is not that of the reset.
    :param actions: As they were sampled, before clipping.
    :param heads: The index of the policy head that acted.
    :param legal: The action masks, if the env has any.
    :param memory: The state of the policy's memory before each step, if it has one.
    :param first: True where no earlier step belongs to the same episode.
    :param done: True for the last step of an episode.
    :param terminated: True if that was for a reason other than a time limit.
    :param valid: False for a filler step, whose action never ran.
    :param observed: False where the env did not give an episode's last observation. The one before stands in for it.
    :param env_rewards: As the algorithm was given them. They are on the host, where their scale is followed.
    :param raw_rewards: The same from beneath ``VecNormalize``.
    :param steps: What the circuit reads, in arrays like the env's: raw observations, needs and executed actions.
    """

    states: list[th.Tensor]
    next_state: th.Tensor
    actions: th.Tensor
    heads: th.Tensor
    legal: th.Tensor | None
    memory: th.Tensor | None
    first: th.Tensor
    done: th.Tensor
    terminated: th.Tensor
    valid: th.Tensor
    observed: th.Tensor
    env_rewards: np.ndarray
    raw_rewards: np.ndarray
    steps: Steps

    @property
    def shape(self) -> th.Size:
        return self.valid.shape

    @property
    def n_rows(self) -> int:
        return self.valid.numel()

    @property
    def observations(self) -> list[th.Tensor]:
        """Those that were acted on."""
        return [self.before(field) for field in self.states]

    def before(self, per_state: th.Tensor) -> th.Tensor:
        """From a value for each state, that of the state where each step began."""
        return per_state[: self.n_rows].unflatten(0, self.shape)

    def after(self, per_state: th.Tensor) -> th.Tensor:
        """From a value for each state, that of the state that each step led to."""
        return per_state[self.next_state]
