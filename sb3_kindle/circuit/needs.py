"""Homeostatic variables: how they are declared and read, and those of Gymnasium's own envs."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from sb3_kindle import checks
from sb3_kindle.arrays import as_numpy, beside, library_of, zeros_beside
from sb3_kindle.layout import Arrays, Layout

BAND_KEYS = ("target", "tolerance", "low", "high")


class Band(NamedTuple):
    """A comfort band from ``target − below`` to ``target + above``. An open side reaches infinitely far.

    :param unit: How far outside the band is a deviation of 1.
    """

    target: float
    below: float
    above: float
    unit: float

    def carry(self, value: float, other: "Band") -> float:
        """The value that deviates from the ``other`` band as much as this one does here, if it can on the same side."""
        offset = value - self.target
        excess = max(offset - self.above, -offset - self.below, 0.0) / self.unit * other.unit
        upward = other.below == math.inf or (offset > 0 and other.above < math.inf)
        return other.target + (other.above + excess if upward else -(other.below + excess))


@dataclass(frozen=True)
class HomeostaticVariable:
    """A quantity that the agent needs to keep within a comfort band. Give it exactly one source.

    The band is either ``target ± tolerance``, or lies between ``low`` and ``high``, one of which may be left out.

    :param name: Shown in messages.
    :param target: The middle of the comfort band, in the env's raw units.
    :param tolerance: Half the band's width. Keep the band well inside any limit at which the env ends.
    :param scale: How far outside the band counts as a deviation of 1. By default half its width, or else 1.
    :param index: A place in the raw observation: a flat position, or a path such as ``("body", 2)``.
    :param info_key: A key of each step's ``info``.
    :param read: A function of one env's ``(observation, info)``, or of its observation alone.
    :param low: The band's lower edge. Without it, no value is too low.
    :param high: Its upper edge. Without it, no value is too high.
    :param stock: Set for the needs of the stock table. They are only a guess at the task, and yield to its reward.
    """

    name: str
    target: float | None = None
    tolerance: float | None = None
    scale: float | None = None
    index: int | str | Sequence[int | str] | None = None
    info_key: str | None = None
    read: Callable[..., float] | None = None
    # Variables in older files lack these attributes, and read the defaults from the class.
    low: float | None = None
    high: float | None = None
    stock: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        given = {key: value for key in BAND_KEYS if (value := getattr(self, key)) is not None}
        if list(given) not in (["target", "tolerance"], ["low", "high"], ["low"], ["high"]):
            raise ValueError(
                f"The homeostatic variable {self.name!r} has the band {given}. "
                "Give target and tolerance, or else low, high or both."
            )
        for key, value in given.items():
            least = 0 if key == "tolerance" else self.low if key == "high" and self.low is not None else -math.inf
            object.__setattr__(self, key, checks.number(f"{self.name}: {key}", value, least))
        if self.scale is not None:
            object.__setattr__(self, "scale", checks.number(f"{self.name}: scale", self.scale, 0, strict=True))
        sources = [source for source in ("index", "info_key", "read") if getattr(self, source) is not None]
        if len(sources) != 1:
            raise ValueError(
                f"The homeostatic variable {self.name!r} has the sources {sources}. "
                "Give exactly one of index, info_key and read."
            )
        if self.read is not None and not callable(self.read):
            raise ValueError(f"{self.name}: read={self.read!r} is not callable. Use a function of (observation, info).")

    @property
    def band(self) -> Band:
        target, tolerance, low, high = (getattr(self, key) for key in BAND_KEYS)
        if target is None:
            if low is None:
                return Band(high, math.inf, 0.0, self.scale or 1.0)
            if high is None:
                return Band(low, 0.0, math.inf, self.scale or 1.0)
            target, tolerance = (low + high) / 2, (high - low) / 2
        return Band(target, tolerance, tolerance, self.scale or tolerance or 1.0)

    def __str__(self) -> str:
        target, below, above, _ = self.band
        if below == above:
            return f"{self.name} = {target:g} ± {above:g}"
        # Not "≥", which cannot be printed to a file under Windows' default encoding.
        return f"{self.name} {'>=' if above else '<='} {target:g}"


def as_variables(entries: Any) -> list[HomeostaticVariable]:
    """Variables from a list of variables and plain dicts."""
    is_list = isinstance(entries, (list, tuple))
    if not is_list or not all(isinstance(entry, (HomeostaticVariable, Mapping)) for entry in entries):
        raise ValueError(
            f'homeostasis={entries!r} is not valid. Use "auto", a list of HomeostaticVariable or dicts, or [] for none.'
        )
    for entry in entries:
        if isinstance(entry, Mapping):
            checks.known_keys("A homeostatic variable", entry, [key.name for key in fields(HomeostaticVariable)])
            if "name" not in entry:
                raise ValueError(f"The homeostatic variable {dict(entry)!r} lacks a name. Add one.")
    return [HomeostaticVariable(**entry) if isinstance(entry, Mapping) else entry for entry in entries]


def _locate(variable: HomeostaticVariable, layout: Layout) -> tuple[int, int]:
    """The field that ``variable.index`` points into, and the flat position there."""
    try:
        number, positions = layout.locate(variable.index)
        return number, positions.item()
    except (IndexError, ValueError, TypeError):
        raise ValueError(
            f"{variable.name}: index={variable.index!r} is not one value of {layout.space}. "
            "Use a position in the raw observation; for a Dict or Tuple, use (key, position)."
        ) from None


def _takes_info(read: Callable[..., float]) -> bool:
    parameters = inspect.signature(read).parameters.values()
    n_wanted = sum(p.default is p.empty or p.name == "info" for p in parameters)
    return n_wanted > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)


class NeedsReader:
    """Reads the variables' values at each step, while the env is still in that state."""

    def __init__(self, variables: Sequence[HomeostaticVariable], layout: Layout) -> None:
        self.variables = list(variables)
        self.layout = layout
        self._places = [None if variable.index is None else _locate(variable, layout) for variable in variables]
        self._takes_info = [variable.read is not None and _takes_info(variable.read) for variable in variables]

    def __call__(self, observation: Arrays, infos: Sequence[Mapping[str, Any]], valid: np.ndarray) -> np.ndarray:
        """Values of shape ``(n_envs, n_variables)`` from raw observations of shape ``(n_envs, ...)``."""
        values, on_host = zeros_beside(observation[0], (len(valid), len(self.variables))), None
        for column, place in enumerate(self._places):
            if place is not None:
                values[:, column] = observation[place[0]].reshape(len(valid), -1)[:, place[1]]
                continue
            key = self.variables[column].info_key
            each = infos.column(key) if key and hasattr(infos, "column") else None  # a vector env's infos have that
            if each is None:
                on_host, each = on_host or as_numpy(observation), np.zeros(len(valid))
                for env_index in as_numpy(valid).nonzero()[0].tolist():
                    each[env_index] = self._read_one(column, on_host, env_index, infos[env_index])
            values[:, column] = library_of(values).where(valid, beside(values, each), 0)
        return values

    def check(self, values: np.ndarray, step: int) -> None:
        """Refuse a value that is not finite. Those from the observation are checked with it."""
        for column, place in enumerate(self._places):
            if place is None:
                checks.finite(f"homeostatic variable {self.variables[column].name!r}", values[:, column], step)

    def _read_one(self, column: int, observation: Arrays, env_index: int, info: Mapping[str, Any]) -> float:
        variable = self.variables[column]
        if variable.read is not None:
            own = self.layout.join([array[env_index] for array in observation])
            value = variable.read(own, info) if self._takes_info[column] else variable.read(own)
        elif variable.info_key in info:
            value = info[str(variable.info_key)]
        else:
            raise ValueError(
                f"{variable.name}: info_key={variable.info_key!r} is not in the step's info, which has {list(info)}. "
                "Make the env report it at every step."
            )
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise ValueError(f"{variable.name}: the value {value!r} is not one number. Return a float.") from None


def _need(name: str, index: int, target: float, tolerance: float, scale: float) -> HomeostaticVariable:
    return HomeostaticVariable(name, target, tolerance, scale, index=index, stock=True)


_LANDER = (_need("tilt", 4, 0.0, 0.3, 0.7),)
# Bodily needs only, never where the goal is. Each band lies well inside the limit at which the env ends, and each
# scale is about the distance from the band to that limit.
STOCK_NEEDS = {
    "CartPole": (_need("pole_angle", 2, 0.0, 0.05, 0.16), _need("cart_position", 0, 0.0, 0.8, 1.6)),
    "InvertedPendulum": (_need("pole_angle", 1, 0.0, 0.05, 0.15),),
    "Hopper": (_need("height", 0, 1.3, 0.2, 0.4), _need("tilt", 1, 0.0, 0.07, 0.13)),
    "Walker2d": (_need("height", 0, 1.3, 0.2, 0.3), _need("tilt", 1, 0.0, 0.3, 0.7)),
    "Ant": (_need("height", 0, 0.6, 0.2, 0.2),),
    "Humanoid": (_need("height", 0, 1.35, 0.1, 0.25),),
    "BipedalWalker": (_need("tilt", 0, 0.0, 0.3, 0.7),),
    "BipedalWalkerHardcore": (_need("tilt", 0, 0.0, 0.3, 0.7),),
    "LunarLander": _LANDER,
    "LunarLanderContinuous": _LANDER,
}


# For each variable, the keywords of the ranges outside which the env is unhealthy, and the interval that the table's
# band was chosen for. That is the default range, except that Hopper's height has no upper limit by default.
HEALTHY_RANGES = {
    ("Hopper", "height"): (("healthy_z_range",), 0.7, 1.9),
    ("Hopper", "tilt"): (("healthy_angle_range", "healthy_state_range"), -0.2, 0.2),
    ("Walker2d", "height"): (("healthy_z_range",), 0.8, 2.0),
    ("Walker2d", "tilt"): (("healthy_angle_range",), -1.0, 1.0),
    ("Ant", "height"): (("healthy_z_range",), 0.2, 1.0),
    ("Humanoid", "height"): (("healthy_z_range",), 1.0, 2.0),
}


def _fit_to_healthy_range(variable: HomeostaticVariable, spec: EnvSpec) -> HomeostaticVariable:
    """Shift the table's interval as little as possible into the env's range, and shrink it if it is wider than that.

    The band and the scale move with the interval. A range that contains the interval changes nothing.
    """
    if (spec.name, variable.name) not in HEALTHY_RANGES:
        return variable
    keywords, table_low, table_high = HEALTHY_RANGES[spec.name, variable.name]
    ranges = {keyword: spec.kwargs[keyword] for keyword in keywords if keyword in spec.kwargs}
    low = max((limits[0] for limits in ranges.values()), default=-math.inf)
    high = min((limits[1] for limits in ranges.values()), default=math.inf)
    if low <= table_low and table_high <= high:
        return variable
    if not low < high:
        raise ValueError(
            f"{spec.id} has no healthy {variable.name} with {ranges}. Give each range as (low, high) with low < high, "
            "or pass homeostasis=[...]."
        )
    width = min(table_high - table_low, high - low)
    start = min(max(table_low, low), high - width)
    factor = width / (table_high - table_low)
    target, tolerance, _, scale = variable.band
    return replace(
        variable, target=start + (target - table_low) * factor, tolerance=tolerance * factor, scale=scale * factor
    )


def stock_needs(spec: Any) -> tuple[HomeostaticVariable, ...]:
    """The table's variables for the ``EnvSpec`` of one of Gymnasium's own envs; none for any other value."""
    if not isinstance(spec, EnvSpec) or spec.namespace or not str(spec.entry_point).startswith("gymnasium.envs."):
        return ()
    # This option puts the position in front of the values that the table points at.
    if not spec.kwargs.get("exclude_current_positions_from_observation", True):
        return ()
    return tuple(_fit_to_healthy_range(variable, spec) for variable in STOCK_NEEDS.get(spec.name, ()))
