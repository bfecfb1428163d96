"""Shows each rollout in an SB3 ``RolloutBuffer``, where callbacks and custom buffer classes expect it."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_kindle.arrays import as_numpy
from sb3_kindle.collect.recorder import Recorder
from sb3_kindle.layout import Layout
from sb3_kindle.learner.advantages import Targets
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.models.actions import ActionAdapter


class _OnDemand(RolloutBuffer):
    """Fetches the observations from a GPU only if somebody reads them."""

    fetch_observations: Callable[[], Any]

    @cached_property
    def observations(self) -> Any:  # type: ignore[override]
        return self.fetch_observations()

    def get(self, batch_size: int | None = None) -> Any:
        self.observations = self.observations  # SB3 looks for them in __dict__
        return super().get(batch_size)


class _DictOnDemand(_OnDemand, DictRolloutBuffer):  # type: ignore[override]
    pass


def make_buffer(
    buffer_class: type[RolloutBuffer] | None, layout: Layout, action_space: spaces.Space, **keywords: Any
) -> RolloutBuffer:
    """A buffer for any spaces. Those that SB3 cannot store are described by their shape, and a Tuple as a Dict."""

    def storable(space: spaces.Space) -> spaces.Space:
        is_table = isinstance(space, (spaces.MultiBinary, spaces.MultiDiscrete)) and len(space.shape) > 1
        return spaces.Box(0, 1, space.shape, np.int64) if is_table else space

    fields = {str(field.key): storable(field.space) for field in layout.fields}
    is_container = layout.fields[0].key is not None
    return (buffer_class or (_DictOnDemand if is_container else _OnDemand))(
        observation_space=spaces.Dict(fields) if is_container else fields["None"],
        action_space=storable(action_space),
        **keywords,
    )


def _observations(layout: Layout, tensors: list[th.Tensor]) -> Any:
    arrays = {
        str(field.key): tensor[:-1].cpu().numpy().reshape(-1, tensor.shape[1], *(field.shape or (1,)))
        for field, tensor in zip(layout.fields, tensors, strict=True)
    }
    return arrays["None"] if layout.fields[0].key is None else arrays


def begin(buffer: RolloutBuffer, layout: Layout, recorder: Recorder, custom: bool) -> None:
    """Empty the buffer. On the CPU it then shows observations and actions as they are recorded."""
    buffer.pos, buffer.full, buffer.generator_ready = 0, False, False
    if not custom and recorder.device.type == "cpu" and recorder.env_device in (None, recorder.device):
        buffer.observations = _observations(layout, recorder.observations)
        buffer.actions = np.asarray(recorder.samples).reshape(*recorder.shape, -1)


def fill(
    buffer: RolloutBuffer, layout: Layout, adapter: ActionAdapter, recorder: Recorder, rollout: Rollout, custom: bool
) -> None:
    """Put a rollout into the buffer. A custom class gets it step by step, and computes the advantages itself."""
    trajectory, credit, n_steps = rollout.trajectory, rollout.credit, recorder.shape[0]
    actions = adapter.to_sb3(trajectory.actions)
    # As in SB3, the bootstrap at a time limit is part of the reward.
    bootstrap = rollout.rewards.gammas * rollout.predictions.next_values * (trajectory.done & ~trajectory.terminated)
    columns = {
        "rewards": rollout.rewards.total + credit.received[-n_steps:] - credit.given + bootstrap,
        "episode_starts": trajectory.first,
        "values": rollout.predictions.values,
        "log_probs": (rollout.predictions.log_probs.flatten() + adapter.from_sb3(actions)[1]).view(recorder.shape),
        **vars(rollout.targets),
    }
    table = dict(zip(columns, th.stack([column.float() for column in columns.values()]).cpu(), strict=True))
    action_rows = actions.reshape(*recorder.shape, -1).cpu().numpy()
    if not custom:
        vars(buffer).update({name: column.numpy() for name, column in table.items()})
        vars(buffer).update(fetch_observations=partial(_observations, layout, recorder.observations))
        vars(buffer).pop("observations", None)
        buffer.actions, buffer.pos, buffer.full = action_rows, n_steps, True
        return
    buffer.reset()
    observations = _observations(layout, recorder.observations)
    rewards, starts = table["rewards"].numpy(), table["episode_starts"].numpy()
    for t in range(n_steps):
        seen: Any = {k: v[t] for k, v in observations.items()} if isinstance(observations, dict) else observations[t]
        buffer.add(seen, action_rows[t], rewards[t], starts[t], table["values"][t], table["log_probs"][t])
    buffer.compute_returns_and_advantage(rollout.predictions.next_values[-1].float(), as_numpy(recorder.done[-1]))


def read_targets(buffer: RolloutBuffer, ours: Targets) -> Targets:
    """The buffer's advantages and returns, which a callback may have changed. If it has not, ours are more precise."""
    n_steps, n_envs = ours.returns.shape

    def read(name: str) -> th.Tensor:
        known, shown = getattr(ours, name), th.as_tensor(getattr(buffer, name)).to(ours.returns.device)
        # RolloutBuffer.get() flattens its arrays env by env.
        shown = shown.reshape(n_envs, n_steps).T if buffer.generator_ready else shown
        return known.where(shown == known.float(), shown.double())

    return Targets(read("advantages"), read("returns"))
