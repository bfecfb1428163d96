"""Brings the stored rewards in line with the drives and the homeostatic variables, after those have changed."""

import numpy as np
import torch as th

from sb3_kindle.arrays import as_numpy, to_device
from sb3_kindle.circuit import HomeostaticVariable
from sb3_kindle.circuit.circuit import HOMEOSTASIS
from sb3_kindle.config import horizon
from sb3_kindle.data.replay import PIECE_STEPS, ReplayBuffer, label_columns
from sb3_kindle.tasks import Task


def _rearrange(buffer: ReplayBuffer, column: str, old_labels: list[str], labels: list[str], fill: float) -> th.Tensor:
    """A 2-D column with its entries in the order of ``labels``, and ``fill`` for each that is new."""
    old = buffer.column(column, buffer.all_rows())
    new = old.new_full((len(buffer), len(labels)), fill)
    for index, label in enumerate(labels):
        if label in old_labels:
            new[:, index] = old[:, old_labels.index(label)]
    return new


def _read_from_observations(task: Task, variable: HomeostaticVariable) -> th.Tensor:
    """A variable's value at each stored step; NaN unless it is part of an observation that is stored raw."""
    buffer = task.buffer
    if variable.index is None or task.spec.normalised or task.spec.raw_space != task.spec.observation_space:
        return th.full((len(buffer),), th.nan, device=buffer.device)
    field_index, position = task.circuit.layout.locate(variable.index)
    pieces = (buffer.observations(rows, "next")[field_index] for rows in buffer.all_rows().split(PIECE_STEPS))
    return th.cat([piece.reshape(len(piece), -1)[:, position.item()].float() for piece in pieces])


def _relabel_homeostasis(task: Task, sources: list[str]) -> None:
    buffer = task.buffer
    circuit = task.circuit
    values = _rearrange(buffer, "homeostatic_values", buffer.labels["variables"], sources, th.nan)
    buffer.set_column("homeostatic_values", values)
    if not (len(buffer) and sources):
        return
    for index, variable in enumerate(circuit.read_needs.variables):
        if values[:, index].isnan().any():
            values[:, index] = values[:, index].where(
                values[:, index].isfinite(), _read_from_observations(task, variable)
            )
    buffer.set_column("homeostatic_values", values)

    circuit.move_state(None)
    host_values = as_numpy(values).astype(np.float64)[None]
    terminated = as_numpy(buffer.column("terminated", buffer.all_rows()))[None]
    is_known = np.isfinite(host_values).all(-1)
    reading = circuit.homeostasis.evaluate(host_values, terminated, is_known, horizon(circuit.config.gamma) - 1, True)
    rewards, penalties = np.array(reading[1:])
    for name, part in (("drive_rewards", rewards), ("drive_penalties", penalties / horizon(circuit.config.gamma))):
        column = buffer.column(name, buffer.all_rows())
        column[:, HOMEOSTASIS] = to_device(np.where(is_known, part, np.nan)[0], buffer.device)
        buffer.set_column(name, column)
    # Part of it may be for the old bands.
    buffer.set_column("credit", th.zeros(len(buffer), device=buffer.device))


def relabel_buffer(task: Task) -> None:
    """The critic skips a step whose reward under a new variable or a new task drive is not known."""
    buffer = task.buffer
    circuit = task.circuit
    labels = label_columns((drive.name for drive in circuit.drives), circuit.read_needs.variables)
    if labels["drives"] != buffer.labels["drives"]:
        for name in ("drive_rewards", "drive_penalties"):
            column = _rearrange(buffer, name, buffer.labels["drives"], labels["drives"], th.nan)
            # A centred drive pays 0 on average, so that serves in place of an unknown reward.
            centred = to_device(circuit.centred, buffer.device)
            buffer.set_column(name, column.where(~(centred & column.isnan()), 0.0))
    if any(labels[key] != buffer.labels[key] for key in ("variables", "bands")):
        _relabel_homeostasis(task, labels["variables"])
    buffer.labels = labels
