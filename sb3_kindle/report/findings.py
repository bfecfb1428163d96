"""What a check can find, and the trends that checks look for."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_kindle.report.run import PARTS, Run

LEAST_ROWS = 20
# A change counts if it exceeds this share of the level, and this share of unequal early-and-late pairs agree with it.
LEAST_CHANGE = 0.1
LEAST_AGREEMENT = 0.75


class Status(IntEnum):
    """From nothing to say to the worst."""

    NOT_JUDGED = 0
    STEADY = 1
    HEALTHY = 2
    WATCH = 3
    UNHEALTHY = 4

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").lower()


class Finding(NamedTuple):
    status: Status
    text: str


class Verdict(NamedTuple):
    """The findings on one diagnostic, by env; under the name ``""`` if they are about the whole life."""

    key: str
    healthy: str
    findings: dict[str, Finding]

    @property
    def status(self) -> Status:
        return max(finding.status for finding in self.findings.values())


class Trend(NamedTuple):
    """The ``direction`` is 1 for rising, -1 for falling, and 0 if the change is small or within the noise."""

    early: float
    late: float
    direction: int

    def __str__(self) -> str:
        if not self.direction:
            return f"no clear change, from {self.early:.3g} to {self.late:.3g}"
        return f"{'rose' if self.direction > 0 else 'fell'} from {self.early:.3g} to {self.late:.3g}"


class UnjudgedError(Exception):
    """Says why there is no finding."""


def measured(column: np.ndarray, least: int = 1) -> np.ndarray:
    values = column[np.isfinite(column)]
    if not values.any():
        raise UnjudgedError("switched off, or not measured yet")
    if len(values) < least:
        raise UnjudgedError(f"fewer than {least} rollouts")
    return values


def fifths(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = max(len(values) // PARTS, 1)
    return values[:size], values[-size:]


def late_mean(column: np.ndarray) -> float:
    return float(fifths(measured(column))[1].mean())


def trend(column: np.ndarray) -> Trend:
    """The means of the first and the last fifth of a column."""
    first, last = fifths(measured(column, LEAST_ROWS))
    early, late = float(first.mean()), float(last.mean())
    direction = int(np.sign(late - early))
    # By rank, because the steep start of a loss would swamp any estimate of its noise.
    ranked = np.sort(direction * first)
    agree, agree_or_tie = (np.searchsorted(ranked, direction * last, side).mean() for side in ("left", "right"))
    # Ties say nothing, as when episodes soon reach their time limit.
    agreement = agree / max(agree + len(first) - agree_or_tie, 1e-9)
    clear = agreement >= LEAST_AGREEMENT and abs(late - early) > LEAST_CHANGE * max(abs(early), abs(late))
    return Trend(early, late, direction * bool(clear))


def _moving(wanted: int, key: str, run: Run) -> Finding:
    found = trend(run[key])
    return Finding({1: Status.HEALTHY, 0: Status.STEADY, -1: Status.WATCH}[found.direction * wanted], str(found))


falling, rising = partial(_moving, -1), partial(_moving, 1)

type Check = Callable[[str, Run], Finding]
