"""What novelty and order see of an observation."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_kindle.arrays import contiguous, round_small_values, take, zeros_beside
from sb3_kindle.circuit.digest import Digest, is_real
from sb3_kindle.circuit.drive import Steps
from sb3_kindle.circuit.features import FeatureCounts, UsualLevels
from sb3_kindle.circuit.grid import Grid, levels_of
from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.circuit.static import StaticFilter
from sb3_kindle.layout import Field

#: Of a larger image, this many values from all over it are counted as features. That bounds their time and memory.
MOST_IMAGE_FEATURES = 2**12


class Sight(NamedTuple):
    """Each of shape ``(T, N)``: the whole state's cell and bucket, its features' novelty, and its values astray."""

    cells: np.ndarray
    buckets: np.ndarray
    novelty: np.ndarray
    strays: np.ndarray


class _FieldView:
    def __init__(self, field: Field) -> None:
        self.places = None
        if not is_real(field) and field.is_picture and field.size > MOST_IMAGE_FEATURES:
            # An even stride could fall on one colour alone. RandomState's numbers are the same in every NumPy.
            strata = np.arange(MOST_IMAGE_FEATURES) + np.random.RandomState(0).random(MOST_IMAGE_FEATURES)
            self.places = (strata * field.size / MOST_IMAGE_FEATURES).astype(np.int64)
        size = field.size if self.places is None else MOST_IMAGE_FEATURES
        self.grid, self.features, self.usual = Grid(size), FeatureCounts(size), UsualLevels(size)
        # Symbols have no order, by which noise could be told. A picture's patches average it away.
        self.filter = StaticFilter(size) if is_real(field) or not (field.symbols or field.is_picture) else None

    @property
    def parts(self) -> dict[str, Any]:
        return {name: part for name in ("grid", "features", "usual", "filter") if (part := getattr(self, name))}


class View:
    """A frozen digest, and for each field the grid, the filter and the counts by feature, which follow the past."""

    def __init__(self, space: spaces.Space, rng: np.random.Generator) -> None:
        self.digest = Digest(space, rng)
        self.fields = [_FieldView(field) for field in self.digest.layout.fields]

    @property
    def parts(self) -> list[Stateful]:
        return [self.digest, *(part for field in self.fields for part in field.parts.values())]

    def set_n_envs(self, n_envs: int) -> None:
        for field in self.fields:
            field.features.set_n_envs(n_envs)
            field.usual.set_n_envs(n_envs)
            if field.filter:
                field.filter.set_n_envs(n_envs)

    def __call__(self, observation: Any, steps: Steps, *, for_novelty: bool = False, for_order: bool = False) -> Sight:
        """For a batch of shape ``(T, N)``. Of the ``steps``, only the flags are read.

        Values are counted one by one only for the drives that are named.
        """
        shape, flags = steps.valid.shape, (steps.first, steps.valid, steps.frozen)
        novelty, strays, findings = steps.zeros(), steps.zeros(), []
        for field, array in zip(self.fields, self.digest.layout.split(observation), strict=True):
            array = contiguous(round_small_values(array)).reshape(*shape, -1)
            values = array if field.places is None else take(array, field.places)
            cuts = field.grid(values, steps.valid, steps.frozen)
            ignored = field.filter(values, *flags) if field.filter else zeros_beside(values, cuts.exact.shape, bool)
            findings.append((array, cuts, ignored))
            if not (for_novelty or for_order):
                continue
            levels = levels_of(values, cuts)
            if for_novelty:
                field.features(levels, ignored, steps, novelty)
            if for_order:
                field.usual(levels, steps, strays)
        return Sight(*self.digest(shape, findings), novelty, strays)

    def state_dict(self) -> dict[str, Any]:
        fields = [{name: part.state_dict() for name, part in field.parts.items()} for field in self.fields]
        return {"digest": self.digest.state_dict(), "fields": fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Parts that the state lacks stay as they are."""
        self.digest.load_state_dict(state["digest"])
        for field, saved in zip(self.fields, state["fields"], strict=True):
            for name, part in field.parts.items():
                part.load_state_dict(saved.get(name, {}))
