"""Writes an agent's diagnostics to a JSON-lines file as it learns."""

import json
import math
import os
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_kindle import checks
from sb3_kindle.collect.call_stack import find_zoo_directory
from sb3_kindle.collect.identity import fingerprint
from sb3_kindle.config import HEAD_NAMES
from sb3_kindle.diagnostics.behaviour import BehaviourCounter, standing_still
from sb3_kindle.diagnostics.maps import MapRecorder, axes_by_env
from sb3_kindle.learner.learner import Learner
from sb3_kindle.learner.rewards import get_paid_keys

FILE_NAME = "diagnostics.jsonl"
OF_THE_UPDATE = ("loss_", "grad_norm_", "repr_drift", "encoder_rate")
MIB = 2**20
# Infos can only be read one by one. If more episodes than this end in one step, an even sample stands for them.
MOST_EPISODES_READ = 64
SECONDS_BETWEEN_MAPS = 30.0
# These have no room for long names, or do not quote them.
TEXT_FORMATS = ("stdout", "log", "csv")
# Kept off the models, whose saved state must follow from their seed alone.
_WRITERS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def signature(model: Any) -> dict[str, str]:
    """What tells runs apart in one file: the life, which loading keeps, and the model object that wrote the row."""
    life = fingerprint(f"{model.tasks.seed} {model.tasks[0].spec.fingerprints[0]}")
    return {"life": life, "writer": _WRITERS.setdefault(model, uuid.uuid4().hex[:12])}


def _default_folder(model: Any) -> Path:
    # Unless the user has chosen one, the logger's folder is a temporary one that nobody would find.
    chosen = model.logger.dir if model.tensorboard_log or model._custom_logger else None
    return find_zoo_directory() or Path(chosen or ".")


def _append(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        # A line that a killed run left unfinished must not take the next row with it.
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
        file.write("".join(json.dumps(row, separators=(",", ":"), default=float) + "\n" for row in rows).encode())


@contextmanager
def warning_if_lost(path: Path) -> Iterator[None]:
    """A long run is worth more than its log."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"Diagnostics are being lost, and training goes on. {path}: {error.strerror}.", stacklevel=1)


class DiagnosticsCallback(BaseCallback):
    """Appends a row to a JSON-lines file for each rollout of a ``Kindle``. ``sb3-kindle report`` reads that file.

    :param path: A ``.jsonl`` file, or a folder to put ``diagnostics.jsonl`` in. By default RL Zoo's folder for the run,
        else the folder chosen for the model's logger, else the current one.
    :param every_step: Also write a row for each step of each env, to ``<name>.steps.jsonl`` beside that file.
    :param maps: Two values over which to map visits and payments, as in ``{"x": 0, "y": 1}``. Each is a place in the
        raw observation, a path such as ``("info", "x")``, or a function of a batch of raw observations. They belong to
        the first env that the callback meets; for several, give ``{env_name: {...}}``.
    """

    model: Any

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        every_step: bool = False,
        verbose: int = 0,
        *,
        maps: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(verbose)
        self._axes, self._behaviour = axes_by_env(maps), BehaviourCounter()
        self._map: MapRecorder | None = None
        self.every_step = checks.flag("every_step", every_step)
        self._given = None if path is None else Path(path).expanduser()
        #: The file of rollouts, known once training has started.
        self.path: Path
        self._process = psutil.Process()
        self._pending: dict[str, Any] | None = None
        self._episodes: list[tuple[float, float, int, int]] = []  # return, length, head, and how many it stands for
        self._started = self._map_saved = 0.0

    def _on_training_start(self) -> None:
        if not isinstance(getattr(self.model, "learner", None), Learner):
            raise ValueError(
                f"DiagnosticsCallback needs a Kindle, and the model is a {type(self.model).__name__}. "
                "Use IntrinsicRewardCallback to log a reward wrapper."
            )
        place = self._given = (self._given or _default_folder(self.model)).absolute()
        self.path = place if place.suffix == ".jsonl" else place / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A place that cannot be written is refused now, while no learning is at stake.
        _append(self.path, [])
        # A row is still waiting only if its update was interrupted or diverged.
        self._pending = None
        self._map = None  # another callback may have added to its file since
        self._follow_env()
        if self.verbose:
            print(f"Writing diagnostics to {self.path}")

    def _on_rollout_start(self) -> None:
        self._write_pending()
        self._episodes, self._started = [], time.perf_counter()

    def _on_step(self) -> bool:
        infos, ended = self.locals["infos"], self.locals["dones"].nonzero()[0]
        stride = math.ceil(len(ended) / MOST_EPISODES_READ) or 1
        for start in range(0, len(ended), stride):
            if episode := infos[ended[start]].get("episode"):
                head = self.locals["heads"][ended[start]]
                self._episodes.append((episode["r"], episode["l"], head, min(stride, len(ended) - start)))
        # Not at the rollout's start, where a later callback may still switch envs.
        if self.locals["n_steps"] == 0:
            self._follow_env()
        if self._map:
            self._map.read_infos(infos, self.locals["n_steps"])
        return True

    def _on_rollout_end(self) -> None:
        model = self.model
        if not model.last_steps.valid.size:  # an earlier callback has just switched envs, which drops the rollout
            return
        behaviour = self._measure_behaviour()
        for name, value in behaviour.items():
            if value is not None:
                self.logger.record(f"kindle/{name}", value, exclude=TEXT_FORMATS)
        self._pending = {
            **signature(model),
            "timesteps": model.num_timesteps,
            "rollout_steps": model.last_steps.valid.size,
            **model.diagnostics(),
            "drift_threshold": model.policy.drift_threshold,
            **self._summarize_episodes(),
            **behaviour,
        }
        if self.every_step:
            self._write(self.path.with_suffix(".steps.jsonl"), self._step_rows(self._pending))

    def _summarize_episodes(self) -> dict[str, float | None]:
        """The number and the means of the episodes that ended in this rollout: of all, and of each head's."""
        returns, lengths, heads, counts = np.reshape(self._episodes, (-1, 4)).T
        summary = {"episode_length": float(np.average(lengths, weights=counts)) if self._episodes else None}
        groups = {"": counts} | {f"_{name}": counts * (heads == index) for index, name in enumerate(HEAD_NAMES)}
        for suffix, weights in groups.items():
            summary[f"episodes{suffix}"] = round(weights.sum())
            summary[f"episode_return{suffix}"] = float(np.average(returns, weights=weights)) if weights.any() else None
        return summary

    def _on_training_end(self) -> None:
        self._write_pending()
        self._save_map()

    def _follow_env(self) -> None:
        """Map the env that the model is in now, if it has axes."""
        task = self.model.tasks.current
        if self._map and self._map.histogram.env == task.name:
            return
        self._save_map()
        axes = self._axes.get(task.name) or self._axes.get(None)
        self._map = MapRecorder(axes, task, self.path, signature(self.model)["writer"]) if axes else None
        if None in self._axes:
            self._axes = {task.name: self._axes[None]}

    def _save_map(self) -> None:
        self._map_saved = time.perf_counter()
        if self._map:
            with warning_if_lost(self._map.path):
                self._map.save()

    def _measure_behaviour(self) -> dict[str, float | None]:
        rollout, task = self.model._rollout, self.model.tasks.current
        steps, done = rollout.trajectory.steps.on_host(), rollout.trajectory.done.cpu().numpy()
        if not steps.valid.any():
            return {}
        if self._map:
            self._map.add(rollout, task)
            if time.perf_counter() - self._map_saved > SECONDS_BETWEEN_MAPS:
                self._save_map()
        return {
            **self._behaviour.count(steps, done, task.circuit.read_needs.variables),
            "standing_still": standing_still(steps, task.circuit.layout),
            # A centred drive pays about 0 on average, however hard it pulls. Rounding leaves a constant one at 0.
            **{f"std_{key}": round(float(rollout.per_step[key][steps.valid].std()), 12) for key in get_paid_keys(task)},
        }

    def _step_rows(self, rollout: dict[str, Any]) -> Iterator[dict[str, Any]]:
        table = self.model.last_steps
        n_steps, n_envs = table.valid.shape
        steps, env_indices = table.valid.nonzero()
        before_end = (n_steps - 1 - steps) * n_envs
        columns = {
            "timesteps": table.end - before_end,
            "life_steps": rollout["life_steps"] - before_end,
            "env_number": np.full_like(env_indices, rollout["env_number"]),
            "copy": env_indices,
            **{name: column[table.valid] for name, column in table.columns.items()},
        }
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            yield dict(zip(columns, values, strict=True), writer=rollout["writer"])

    def _write_pending(self) -> None:
        """The update comes after ``on_rollout_end``, so a rollout's row waits for the next event."""
        row, self._pending = self._pending, None
        if row is None:
            return
        latest = self.model.diagnostics()
        # Another callback may have switched envs since the rollout ended.
        same_env = latest["env"] == row["env"]
        row |= {name: value for name, value in latest.items() if same_env or name.startswith(OF_THE_UPDATE)}
        row["time"] = round(time.time(), 3)
        row["steps_per_second"] = row["rollout_steps"] / (time.perf_counter() - self._started)
        row["memory_mib"] = round(self._process.memory_info().rss / MIB, 2)
        if self.model.device.type == "cuda":
            row["gpu_memory_mib"] = th.cuda.memory_reserved(self.model.device) / MIB
        self._write(self.path, [row])

    def _write(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        with warning_if_lost(path):
            _append(path, rows)
