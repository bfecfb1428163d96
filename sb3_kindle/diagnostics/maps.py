"""Records where the agent went and what it was paid there, over two values that the user chooses."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from sb3_kindle.circuit import HomeostaticVariable
from sb3_kindle.circuit.needs import NeedsReader
from sb3_kindle.collect.identity import fingerprint
from sb3_kindle.diagnostics.histogram import Histogram
from sb3_kindle.learner.rewards import get_paid_keys
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.tasks import Task

# Infos can only be read one by one, so an axis in them maps no more than this many envs.
MOST_INFO_ENVS = 16
INFO = "info"

#: Two names, each with a place in the observation, a path into the info, or a function of a batch of observations.
type Axes = Mapping[str, Any]


def axes_by_env(maps: Any) -> dict[str | None, Axes]:
    """The callback's ``maps``, checked. Axes that name no env are under None."""
    if maps is None:
        return {}
    by_name = isinstance(maps, Mapping) and maps and all(isinstance(axes, Mapping) for axes in maps.values())
    found: dict[str | None, Axes] = dict(maps) if by_name else {None: maps}
    for axes in found.values():
        pair = isinstance(axes, Mapping) and len(axes) == 2
        if not pair or any(source is None or isinstance(source, (Mapping, float)) for source in axes.values()):
            raise ValueError(
                f"maps={maps!r} is not valid. Name two values, as in {{'x': 0, 'y': ('position', 1)}} or "
                "{'x': ('info', 'x'), 'y': ('info', 'y')}, or give such a pair for each env's name."
            )
    return found


def maps_folder(log: Path) -> Path:
    """Where the maps that go with a diagnostics file are."""
    return log.with_suffix(".maps")


def read_histograms(log: Path, writer: str, notes: list[str]) -> list[Histogram]:
    """All that one model object has mapped. A file that cannot be read is added to the ``notes``."""
    found = []
    for path in sorted(maps_folder(log).glob("*.npz")):
        if path.name.startswith(f"{writer}."):
            try:
                found.append(Histogram.load(path))
            except (BadZipFile, EOFError, KeyError, ValueError):
                notes.append(f"Left out of the maps as unreadable: {path.name}.")
    return found


def _is_in_info(source: Any) -> bool:
    return isinstance(source, (list, tuple)) and len(source) > 1 and source[0] == INFO


def _follow(path: Sequence[Any], value: Any) -> float:
    """The number that a path leads to, or NaN: a filler step has only the info of a reset."""
    try:
        return float(np.asarray(reduce(getitem, path, value)).item())
    except (LookupError, TypeError, ValueError):
        return np.nan


class MapRecorder:
    """The maps of one model object in one env. It goes on from what an earlier callback has saved of them.

    :raises ValueError: If an axis does not fit the env's observations.
    """

    def __init__(self, axes: Axes, task: Task, log: Path, writer: str) -> None:
        self.axes, self.layout = {str(name): source for name, source in axes.items()}, task.circuit.layout
        self.path = maps_folder(log) / f"{writer}.{fingerprint(repr([task.name, *self.axes]))}.npz"
        self.histogram = Histogram.load(self.path) if self.path.exists() else Histogram(task.name, tuple(self.axes))
        self._in_info = {name: source for name, source in self.axes.items() if _is_in_info(source)}
        self._from_infos: dict[str, list[list[float]]] = {name: [] for name in self._in_info}
        self._infos: Sequence[Mapping[str, Any]] = []
        self._observed(self.layout.zeros(3))

    def read_infos(self, infos: Sequence[Mapping[str, Any]], t: int) -> None:
        """Note the axes that are in the infos of a rollout's step ``t``."""
        self._infos, envs = infos, range(min(len(infos), MOST_INFO_ENVS))
        for name, source in self._in_info.items():
            self._from_infos[name][t:] = [[_follow(source[1:], infos[env_index]) for env_index in envs]]

    def _observed(self, fields: list[np.ndarray]) -> dict[str, np.ndarray]:
        """The other axes, each ``(B,)``, from observations whose fields are ``(B, ...)``."""
        values, size = {}, len(fields[0])
        for name, source in self.axes.items():
            if callable(source):
                with np.errstate(all="ignore"):
                    values[name] = np.asarray(source(self.layout.join(fields)), float)
                if values[name].shape != (size,):
                    raise ValueError(
                        f"maps: the function for {name!r} gave the shape {values[name].shape} for {size} observations. "
                        "Return one number for each, as in lambda batch: batch[:, 0]."
                    )
            elif name not in self._in_info:
                # A place in the observation is written as it is for a need.
                reader = NeedsReader([HomeostaticVariable(f"maps: {name}", low=0, index=source)], self.layout)
                values[name] = reader(fields, [], np.ones(size, bool))[:, 0]
        return values

    def add(self, rollout: Rollout, task: Task) -> None:
        """Count each step, and what it paid, at the place that it led to."""
        steps = rollout.trajectory.steps.on_host()
        size, shape = steps.valid.size, steps.valid.shape
        fields = [field.reshape(size, *field.shape[2:]) for field in self.layout.split(steps.observation)]
        values = self._observed(fields)
        for name, rows in self._from_infos.items():
            if not len(self.histogram) and np.isnan(rows).all():
                raise ValueError(
                    f"maps: {name}={self.axes[name]!r} is not one number in the step's info, which has "
                    f"{list(self._infos[0])}. Use ('info', key), or ('info', key, position) for an array."
                )
            padding = ((0, 0), (0, shape[1] - len(rows[0])))
            values[name] = np.pad(rows, padding, constant_values=np.nan).ravel()
        points = np.stack([np.arange(task.steps - size, task.steps), *(values[name] for name in self.axes)], axis=1)
        kept = steps.valid.ravel() & np.isfinite(points).all(1)
        sums = {"visits": np.ones(shape), "terminations": steps.terminated}
        sums |= {key: rollout.per_step[key] for key in get_paid_keys(task)}
        kept_sums = {name: column.ravel()[kept] for name, column in sums.items()}
        self.histogram += Histogram(task.name, tuple(self.axes), points[kept], kept_sums)

    def save(self) -> None:
        if len(self.histogram):
            self.histogram.save(self.path)
