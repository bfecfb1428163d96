"""Reads diagnostics files into columns."""

import json
import math
import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from sb3_kindle.diagnostics.callback import FILE_NAME
from sb3_kindle.diagnostics.histogram import Histogram
from sb3_kindle.diagnostics.maps import read_histograms

# A trend compares the first and the last of this many parts of the rows.
PARTS = 5
# ``diagnostics()`` gives 0 for these until they have been measured.
MEASURED_LATE = ("loss_", "grad_norm_", "repr_drift")
# The policy heads. The column ``chosen_head`` holds an index into this tuple.
HEADS = ("task", "exploration")


@dataclass
class Run:
    """One life, with a row for each rollout.

    :param columns: NaN where a row has no value, and infinity where its value was not finite.
    :param envs: The envs' names, in the order in which they were met.
    :param env_of: Each row's position in ``envs``.
    :param needs: For each env, the names of its homeostatic variables.
    :param notes: What was left out in reading.
    :param writers: The marks of the model objects that wrote the rows.
    :param histograms: One for each env and pair of axes that was mapped.
    """

    files: list[Path]
    columns: dict[str, np.ndarray]
    envs: list[str]
    env_of: np.ndarray
    needs: list[list[str]]
    notes: list[str]
    writers: list[str] = field(default_factory=list)
    histograms: list[Histogram] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.env_of)

    def __getitem__(self, key: str) -> np.ndarray:
        return self.columns.get(key, np.full(len(self), np.nan))

    def starting_with(self, prefix: str) -> list[str]:
        return [key for key in self.columns if key.startswith(prefix)]

    def within(self, env: int) -> "Run":
        """The rows of one env, over all its visits."""
        rows = self.env_of == env
        columns = {key: column[rows] for key, column in self.columns.items()}
        name, env_of = self.envs[env], np.zeros(rows.sum(), int)
        histograms = [histogram for histogram in self.histograms if histogram.env == name]
        return Run(self.files, columns, [name], env_of, [self.needs[env]], [], self.writers, histograms)

    def fifths(self) -> tuple[slice, slice]:
        """The first and the last fifth of the rows."""
        size = max(len(self) // PARTS, 1)
        return slice(size), slice(-size, None)

    @property
    def stage_of(self) -> np.ndarray:
        """For each row, the number of env switches before it."""
        return np.cumsum(np.diff(self.env_of, prepend=self.env_of[0]) != 0)


def _find_file(place: Path) -> Path:
    if not place.is_dir():
        return place
    if (place / FILE_NAME).exists():
        return place / FILE_NAME
    near = sorted(str(path) for depth in range(4) for path in place.glob("*/" * depth + "*.jsonl"))
    fix = f"Name one of: {', '.join(near[:10])}" if near else "Train with sb3_kindle.DiagnosticsCallback to get one"
    raise ValueError(f"{place} has no {FILE_NAME}. {fix}.")


def _parse(line: str) -> dict[str, Any] | None:
    """A rollout's row, or None if the line is anything else."""
    try:
        row = json.loads(line)
        whole = isinstance(row["env"], str) and 0 < row["rollout_steps"] <= row["life_steps"] < math.inf
    except (ValueError, KeyError, TypeError):
        return None
    return row if whole else None


def _rows(path: Path, notes: list[str]) -> Iterator[dict[str, Any]]:
    """The rows of a file. What is left out is added to the ``notes``."""
    skipped, found = [], False
    with path.open(encoding="utf-8", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            # Files that were joined can have a byte-order mark on any line.
            if row := _parse(line.lstrip("\ufeff")):
                found = True
                yield row
            elif line.strip():
                skipped.append(number)
    if not found:
        raise ValueError(
            f"{path} has no row of a finished rollout. Give the {FILE_NAME} that DiagnosticsCallback wrote: "
            "UTF-8 text with one JSON object on each line."
        )
    if skipped:
        shown = ", ".join(map(str, skipped[:5])) + (f" and {len(skipped) - 5:,} more" if skipped[5:] else "")
        notes.append(f"Left out of {path.name} as cut off or unreadable: line {shown}.")


class _Table:
    """Columns of doubles that grow by a row at a time. A list of dicts would take ten times the memory.

    :param life: None for rows that do not name theirs.
    :param position: Of its first row among all that are read.
    """

    def __init__(self, life: str | None, writer: str, position: int) -> None:
        self.writers = [writer]
        self.life, self.first_position, self.last_position = life, position, position
        self.columns: dict[str, array] = {"life_steps": array("d")}
        self.envs: list[str] = []
        self.needs: dict[str, list[str]] = {}
        self.superseded = 0

    @property
    def start(self) -> float:
        """The age before its first row."""
        return self.columns["life_steps"][0] - self.columns["rollout_steps"][0]

    def _go_back_to(self, age: float) -> None:
        """Going on from an older checkpoint takes the life back to before some rows."""
        kept = bisect_right(self.columns["life_steps"], age)
        if kept < len(self.envs):
            self.superseded += len(self.envs) - kept
            for stored in (self.envs, *self.columns.values()):
                del stored[kept:]

    def _column(self, key: str) -> array:
        """A column, filled up to the present number of rows."""
        if (column := self.columns.get(key)) is None:
            column = self.columns[key] = array("d")
        if len(column) < len(self.envs):
            column.extend([math.nan] * (len(self.envs) - len(column)))
        return column

    def add(self, row: dict[str, Any], position: int) -> None:
        self._go_back_to(row["life_steps"] - row["rollout_steps"])
        for key, value in row.items():
            if isinstance(value, (int, float)):
                self._column(key).append(value if math.isfinite(value) else math.inf)
        if row.get("chosen_head") in HEADS:
            self._column("chosen_head").append(HEADS.index(row["chosen_head"]))
        self.envs.append(sys.intern(row["env"]))
        self.needs[row["env"]], self.last_position = row.get("homeostatic_variables") or [], position

    def extend(self, later: "_Table") -> None:
        self._go_back_to(later.start)
        for key, column in later.columns.items():
            self._column(key).extend(column)
        self.envs += later.envs
        self.writers += later.writers
        self.needs |= later.needs
        self.life, self.last_position = later.life, later.last_position
        self.superseded += later.superseded

    def finish(self, files: list[Path], notes: list[str]) -> Run:
        columns = {key: np.array(self._column(key)) for key in self.columns}
        for key, column in columns.items():
            if key.startswith(MEASURED_LATE):
                column[np.cumsum(column != 0) == 0] = np.nan
        if self.superseded:
            cause = "training went back to an older checkpoint or began a new life"
            notes = [*notes, f"Left out {self.superseded:,} earlier rows, because {cause}."]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(self.envs))}
        env_of = np.array([numbers[name] for name in self.envs])
        needs, notes = [list(map(str, self.needs[name])) for name in numbers], list(notes)
        maps: dict[tuple[str, ...], Histogram] = {}
        for log, writer in product(dict.fromkeys(path.resolve() for path in files), self.writers):
            for part in read_histograms(log, writer, notes):
                names = (part.env, *part.axes)
                maps[names] = maps[names] + part if names in maps else part
        return Run(files, columns, list(numbers), env_of, needs, notes, self.writers, list(maps.values()))


def _join_lives(tables: Iterable[_Table]) -> list[_Table]:
    """Join the rows of each loaded model to those of the run that it goes on from.

    Runs with one seed in one env have the same ``life``, so a run is only continued once it has stopped writing, and
    by preference where it stopped.
    """
    runs: list[_Table] = []
    for table in tables:
        stopped = [run for run in runs if run.life in (table.life, None) and run.last_position < table.first_position]
        if stopped and table.start > 0:
            exact = [run for run in stopped if run.columns["life_steps"][-1] == table.start]
            (exact or stopped)[-1].extend(table)
        else:
            runs.append(table)
    return sorted(runs, key=lambda run: run.last_position)


def read_runs(places: Sequence[Path]) -> list[Run]:
    """Read some files, or those in run folders, in order. The run that wrote last comes last."""
    files, notes = [_find_file(place) for place in places], list[str]()
    tables: dict[str, _Table] = {}
    for position, row in enumerate(row for path in files for row in _rows(path, notes)):
        if (writer := str(row.get("writer"))) not in tables:
            tables[writer] = _Table(row.get("life"), writer, position)
        tables[writer].add(row, position)
    return [table.finish(files, notes) for table in _join_lives(tables.values())]
