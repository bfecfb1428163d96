"""The part of an observation that ``novelty_on`` chooses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle.arrays import as_numpy, beside, take
from sb3_kindle.layout import Layout

type Choice = int | str | Sequence[Any] | Callable[[Any], Any]


class Focus:
    """Turns a batch of observations into one of the chosen values alone, which lie in :attr:`space`.

    :param choice: A position, a key, a pair ``(key, position)``, a list of those, or a function of one observation.
    :raises ValueError: If it does not fit the layout.
    """

    def __init__(self, choice: Choice, layout: Layout) -> None:
        self.layout, self.function = layout, choice if callable(choice) else None
        self.code = getattr(choice, "__code__", None)
        #: For each field that is read, its number, and the chosen flat positions or None for all.
        self.places: list[tuple[int, list[int] | None]] = []
        if self.function is not None:
            example = self._call([array[0] for array in layout.zeros(1)])
            # A function such as max(0, x) gives a whole number for zeros alone.
            other = self._call([array[0] + 0.5 if array.dtype.kind == "f" else array[0] for array in layout.zeros(1)])
            self.space = spaces.Tuple([_open_box(example.shape, np.result_type(example, other))])
            return
        chosen: dict[int, set[int]] = {}
        for entry in self._entries(choice):
            number, positions = self._locate(entry)
            chosen.setdefault(number, set()).update(positions)
        fields, entries = layout.fields, []
        for number, found in sorted(chosen.items()):
            is_whole = len(found) == fields[number].size
            self.places.append((number, None if is_whole else sorted(found)))
            entries.append(fields[number].space if is_whole else _open_box((len(found),), fields[number].dtype))
        self.space = spaces.Tuple(entries)

    @property
    def signature(self) -> str:
        """Equal for two choices whose counts can stand for each other."""
        # Saved counts are keyed by this text, in which every float dtype is "float32".
        fields = Layout(self.space).fields
        kinds = [(field.shape, "float32" if field.dtype.kind == "f" else field.dtype.name) for field in fields]
        return repr((self.places, kinds))

    def _entries(self, choice: Any) -> list[Any]:
        choice = choice.tolist() if isinstance(choice, np.ndarray) else choice
        if not isinstance(choice, (list, tuple, range)):
            return [choice]
        if not choice:
            raise ValueError("novelty_on is empty. Name at least one value, or use novelty_weight=0 for no novelty.")
        keys = [field.key for field in self.layout.fields]
        is_pair = len(choice) == 2 and isinstance(choice[0], str) and choice[1] not in keys and keys != [None]
        return [choice] if is_pair and not isinstance(choice[1], (str, list, tuple)) else list(choice)

    def _locate(self, entry: Any) -> tuple[int, list[int]]:
        try:
            number, positions = self.layout.locate(entry)
        except (IndexError, ValueError, TypeError):
            raise ValueError(
                f"novelty_on has {entry!r}, which is no part of {self.layout.space}. Use positions in the raw "
                "observation, keys or (key, position) for a Dict or Tuple, or a function of one observation."
            ) from None
        return number, np.ravel(positions).tolist()

    def _call(self, arrays: list[np.ndarray]) -> np.ndarray:
        assert self.function is not None
        result = np.atleast_1d(self.function(self.layout.join(arrays)))
        if result.dtype.kind not in "biuf" or not result.size:
            raise ValueError(f"The function in novelty_on returned {result!r}. Return a number or an array of numbers.")
        return result

    def __call__(self, observation: Any, shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
        """For a batch of shape ``(T, N)``."""
        arrays = self.layout.split(observation)
        if self.function is None:
            return tuple(
                arrays[number] if places is None else take(arrays[number].reshape(*shape, -1), np.array(places))
                for number, places in self.places
            )
        on_host = as_numpy(arrays)
        results = [self._call([array[step].copy() for array in on_host]) for step in np.ndindex(shape)]
        for result in results:
            is_float = np.dtype(self.space[0].dtype).kind == "f"
            fits = result.shape == self.space[0].shape and (is_float or not (result % 1).any())
            if not (fits and np.isfinite(result).all()):
                raise ValueError(
                    f"The function in novelty_on returned {result!r}. "
                    f"Return finite values of the same shape every time, and kind, here {self.space[0]}."
                )
        return (beside(arrays[0], np.reshape(results, (*shape, *results[0].shape))),)


def _open_box(shape: tuple[int, ...], dtype: np.dtype) -> spaces.Box:
    if dtype == np.uint8:  # which may be a picture
        return spaces.Box(0, 255, shape, np.uint8)
    if dtype == np.float64:
        return spaces.Box(-np.inf, np.inf, shape, np.float64)
    return spaces.Box(-np.inf, np.inf, shape, np.float32 if dtype.kind == "f" else np.int64)
