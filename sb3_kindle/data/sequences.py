"""Runs of consecutive steps, drawn from the experience buffer."""

from dataclasses import dataclass

import torch as th

from sb3_kindle.data.batch import Batch
from sb3_kindle.data.replay import ReplayBuffer


@dataclass
class Sequences(Batch):
    """``B`` sequences of ``L + 1`` states and the ``L`` steps between them. Those are each tensor's leading axes.

    Where a run of steps ends, its true last state is followed by the first state of the next run. No step joins those
    two, and ``valid`` is 0 there.

    :param observations: Of the states, as are ``legal`` and ``memory``.
    :param memory: As it was before each state, if the policy has one. It is zero where a new run begins.
    :param actions: Codes of the actions that the env received, without padding.
    """

    observations: list[th.Tensor]
    legal: th.Tensor | None
    memory: th.Tensor | None
    actions: th.Tensor
    terminated: th.Tensor
    observed: th.Tensor
    valid: th.Tensor


def read_sequences(buffer: ReplayBuffer, starts: th.Tensor, length: int, masked: bool) -> tuple[Sequences, th.Tensor]:
    """Sequences of ``length`` steps from the rows ``starts (B,)``, and the row of each step, ``(B, length)``."""
    rows = (starts[:, None] + th.arange(length + 1, device=starts.device)) % len(buffer)
    opens = ~buffer.column("continues", rows).roll(1, dims=1)
    opens[:, 0] = True
    # Each row gives the state where it began if it opens a run, and then the state that it led to.
    gives = th.stack([opens, th.ones_like(opens)], dim=2).flatten(1)
    places = gives.argsort(dim=1, descending=True, stable=True)[:, : length + 2]
    rows, arrives = rows.gather(1, places // 2), places % 2 == 1  # (B, L + 2)
    # For each state: the row that gives it, and the row that leaves it, if one does.
    giving, leaving, is_left = rows[:, :-1], rows[:, 1:], arrives[:, 1:, None]
    planes = buffer.column("next", giving).where(arrives[:, :-1, None], buffer.column("observation", giving))
    if (memory := buffer.memory(leaving)) is not None:
        memory = memory.where(is_left, buffer.column("memory", giving) + 1.0)  # anything but zero
        memory[:, 1:] *= arrives[:, 1:-1, None]
    steps = leaving[:, :-1]
    sequences = Sequences(
        observations=[field.unflatten(0, giving.shape) for field in buffer.frames(planes.flatten(0, 1))],
        legal=buffer.column("legal", leaving) | ~is_left if masked else None,
        memory=memory,
        actions=buffer.column("action", steps),
        terminated=buffer.column("terminated", steps).float(),
        observed=buffer.column("observed", steps).float(),
        valid=arrives[:, 1:-1].float(),
    )
    return sequences, steps
