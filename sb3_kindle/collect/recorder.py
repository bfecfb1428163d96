"""Writes steps down as they come, and hands them over as a ``Trajectory``."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_kindle.arrays import as_numpy, device_of, to_device, zeros_beside
from sb3_kindle.circuit import Steps
from sb3_kindle.collect.reader import Outcome, check_step
from sb3_kindle.data.trajectory import Trajectory
from sb3_kindle.layout import Arrays
from sb3_kindle.tasks import Task


class Recorder:
    """Arrays with the leading axes ``(n_steps, n_envs)``. All that an env hands out is copied here.

    What the networks read is kept on their device. What the circuit reads, the raw observations among it, is kept where
    the env made it: in arrays ``like`` a given one.
    """

    def __init__(self, task: Task, n_steps: int, n_envs: int, like: Any) -> None:
        self.shape, self.device = (shape := (n_steps, n_envs)), task.circuit.device
        #: Of the env's tensors; None for NumPy.
        self.env_device, zeros = device_of(like), partial(zeros_beside, like)
        actions, self.raw_layout = task.adapter.actions, task.circuit.layout
        self._layout, self._circuit = task.adapter.observations.layout, task.circuit
        # One more row than steps, for the observation that the rollout ends on.
        self.observations = [
            th.zeros(n_steps + 1, n_envs, *field.shape, dtype=field.torch_dtype, device=self.device)
            for field in self._layout.fields
        ]
        self.raw = [zeros((*shape, *field.shape), field.dtype) for field in self.raw_layout.fields]
        self.samples = zeros((*shape, *actions.shape), actions.sample_dtype)
        self.actions = zeros((*shape, *actions.shape), actions.space.dtype)
        self.legal: np.ndarray | None = None
        self.needs = zeros((*shape, len(task.circuit.read_needs.variables)))
        self.rewards, self.raw_rewards = zeros((2, *shape))
        self.first, self.done, self.terminated, self.valid, self.observed = zeros((5, *shape), bool)
        self._slots = list(map(list, zip(*(tensor.unbind() for tensor in self.observations), strict=True)))
        self.heads: list[th.Tensor] = []
        self.memories: list[th.Tensor] = []
        self._finals: list[Arrays] = []
        self._infos: list[Sequence[dict[str, Any]]] = []

    def beside_env(self, tensor: th.Tensor) -> Any:
        """An output of the networks, as an array like the env's. A CUDA graph writes over its own."""
        return tensor.cpu().numpy() if self.env_device is None else tensor.to(self.env_device, copy=True)

    def put_observation(self, t: int, arrays: Arrays) -> list[th.Tensor]:
        """Store the observation that step ``t`` acts on, and return it as tensors."""
        for slot, array in zip(self._slots[t], arrays, strict=True):
            slot.copy_(th.from_numpy(np.ascontiguousarray(array)) if isinstance(array, np.ndarray) else array)
        return self._slots[t]

    def put_masks(self, t: int, legal: np.ndarray | None) -> th.Tensor | None:
        """Likewise for the action masks. Some envs give their first only after a step."""
        if legal is not None:
            if self.legal is None:
                self.legal = np.ones((len(self.valid), *legal.shape), bool)
            self.legal[t] = legal
        return None if self.legal is None else th.from_numpy(self.legal[t]).to(self.device)

    def put_outcome(self, t: int, outcome: Outcome) -> None:
        _, self.rewards[t], self.done[t], infos = outcome.result
        self.raw_rewards[t], self.terminated[t], self.valid[t] = outcome.raw_rewards, outcome.terminated, outcome.valid
        self.observed[t] = outcome.observed
        for stored, array in zip(self.raw, outcome.raw, strict=True):
            stored[t] = array
        if self.env_device:
            self._infos.append(infos)
        elif len(outcome.ended):
            self._finals.append([array[outcome.ended] for array in outcome.arrival])

    def latest_endings(self, most: int) -> list[dict[str, Any]]:
        """With tensors, the infos of the last episodes that ended. They were not read at the time."""
        return [self._infos[t][env_index] for t, env_index in self.done.nonzero()[-most:].tolist()]

    def refuse_bad_values(self, last_step: int, uses_reward: bool) -> None:
        """With tensors, make the checks that would have waited for the GPU at each step."""

        def check(rows: slice, step: int) -> None:
            arrival = [field[rows].flatten(0, 1) for field in self.raw]
            following = [field[1:][rows].flatten(0, 1) for field in self.observations]
            check_step(self._layout, arrival, following, self.rewards[rows].flatten() if uses_reward else None, step)
            self._circuit.read_needs.check(self.needs[rows].flatten(0, 1), step)

        n_steps, n_envs = self.shape
        self._layout.check_values([field[0] for field in self.observations], last_step - n_steps * n_envs)
        with suppress(ValueError):
            return check(slice(None), last_step)
        for t in range(n_steps):  # to name the first bad step
            check(slice(t, t + 1), last_step - (n_steps - 1 - t) * n_envs)

    def trajectory(self) -> Trajectory:
        tensor = partial(to_device, device=self.device)
        states, done = [field.flatten(0, 1) for field in self.observations], tensor(self.done)
        finals = [field[self.done] for field in self.raw] if self.env_device else []
        if finals := finals or list(map(np.concatenate, zip(*self._finals, strict=True))):
            states = [th.cat([known, tensor(final)]) for known, final in zip(states, finals, strict=True)]
        # The rows of the next step, and after the last of those, the episodes' last observations in their order.
        following = th.arange(done.numel(), device=self.device) + self.shape[1]
        next_rows = (following[-1] + done.flatten().cumsum(0)).where(done.flatten(), following).view(self.shape)
        no_error, before, after = zeros_beside(self.valid, self.shape), None, None
        if self._circuit.has_added_drives:
            before = self._layout.join([field[:-1] for field in self.observations])
            after = self._layout.join([field[next_rows] for field in states])
        return Trajectory(
            states=states,
            next_state=next_rows,
            actions=tensor(self.samples),
            heads=th.stack(self.heads),
            memory=th.stack(self.memories) if self.memories else None,
            legal=None if self.legal is None else tensor(self.legal),
            **{name: tensor(getattr(self, name)) for name in ("first", "done", "terminated", "valid", "observed")},
            env_rewards=as_numpy(self.rewards),
            raw_rewards=as_numpy(self.raw_rewards),
            steps=Steps(
                observation=self.raw_layout.join(self.raw),
                action=self.actions,
                first=self.first,
                terminated=self.terminated,
                valid=self.valid,
                needs=self.needs,
                error=no_error,
                expected_error=no_error,
                observed=self.observed,
                before=before,
                after=after,
            ),
        )
