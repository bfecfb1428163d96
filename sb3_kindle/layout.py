"""Any observation space as a flat list of arrays, so that no other code needs to know Dict from Tuple from Box."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_kindle import checks, config
from sb3_kindle.arrays import as_numpy, beside, cast, torch_dtype

# An observation, or a batch of them, as one NumPy array or tensor for each field of its layout.
type Arrays = list[Any]

# Bounds wider than this, such as float32's own, say nothing about the values.
WIDEST_BOUNDS = 1e6
READABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Field:
    """One array of an observation: the whole of it, or an entry of a Dict or Tuple.

    :param symbols: For Discrete and MultiDiscrete, the first symbol and the number of symbols of each value.
    """

    key: str | int | None
    space: spaces.Space
    shape: tuple[int, ...]
    dtype: np.dtype
    symbols: tuple[np.ndarray, np.ndarray] | None

    @property
    def name(self) -> str:
        return "observation" if self.key is None else f"observation[{self.key!r}]"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def torch_dtype(self) -> th.dtype:
        return torch_dtype(self.dtype)

    def strays(self, array: Any) -> Any:
        """Which values of a Discrete or MultiDiscrete field are none of its symbols."""
        assert self.symbols is not None
        first, count = (beside(array, bound) for bound in self.symbols)
        return (array < first) | (array >= first + count)

    @property
    def is_image(self) -> bool:
        """One image, or a stack of them."""
        return isinstance(self.space, spaces.Box) and len(self.shape) in (3, 4)

    @property
    def channels_first(self) -> bool:
        return self.shape[-3] <= self.shape[-1]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width. The frames of a stack count as further channels."""
        height, width = self.shape[-2:] if self.channels_first else self.shape[-3:-1]
        return self.size // (height * width), height, width

    @property
    def is_picture(self) -> bool:
        """An image large enough to need strided convolutions."""
        return self.is_image and min(self.image_shape[1:]) >= config.PICTURE_SIDE

    def extent(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Middle and half-width of each value's bounds, and whether it has useful ones; 0 and 1 where it has not."""
        low, high = (self.space.low, self.space.high) if isinstance(self.space, spaces.Box) else (0, 1)
        low, high = (np.broadcast_to(bound, self.shape).astype(np.float64).ravel() for bound in (low, high))
        bounded = (low > -WIDEST_BOUNDS) & (high < WIDEST_BOUNDS) & (high > low)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        return (low + high) / 2, (high - low) / 2, bounded


def _field(key: str | int | None, space: spaces.Space) -> Field:
    if not isinstance(space, READABLE):
        where = "The observation space" if key is None else f"The observation's field {key!r}"
        fix = (
            "Wrap the env in minigrid.wrappers.ImgObsWrapper (or FlatObsWrapper) to drop the text."
            if key == "mission"
            else "Drop it with gymnasium.wrappers.FilterObservation, or flatten it with FlattenObservation."
        )
        raise ValueError(
            f"{where} is a {type(space).__name__}. Kindle reads Box, Discrete, MultiDiscrete and MultiBinary, "
            f"alone or in one Dict or Tuple. {fix}"
        )
    dtype = np.dtype(space.dtype)
    # The networks compute in float32, and torch can index no unsigned type but bytes.
    stored = np.float32 if dtype.kind == "f" else dtype if dtype.itemsize == 1 else np.int64
    symbols = None
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        symbols = (np.asarray(space.start, np.int64), np.asarray(count, np.int64))
    field = Field(key, space, tuple(space.shape or ()), np.dtype(stored), symbols)
    # Near 1.7e9, float32 has a resolution of 128. So float64 is kept until the values have been centred.
    return replace(field, dtype=dtype) if dtype == np.float64 and not field.is_picture else field


class Layout:
    """The fields of an observation space.

    :param lenient: Leave out the fields of a Dict or Tuple that cannot be read.
    :raises ValueError: If a field is text, a graph, a sequence or a nested container.
    """

    def __init__(self, space: spaces.Space, lenient: bool = False) -> None:
        self.space = space
        entries: Any = [(None, space)]
        if isinstance(space, spaces.Dict):
            entries = space.spaces.items()
        elif isinstance(space, spaces.Tuple):
            entries = enumerate(space.spaces)
        self.fields = [_field(key, entry) for key, entry in entries if not lenient or isinstance(entry, READABLE)]

    def locate(self, index: Any) -> tuple[int, np.ndarray]:
        """The field that a position or a path such as ``(key, 2)`` points into, and the flat positions there."""
        path: list[Any] = list(index) if isinstance(index, (list, tuple)) else [index]
        keys = [field.key for field in self.fields]
        number = 0 if keys == [None] else keys.index(path.pop(0))
        # YAML and command lines give numbers as text.
        path = [int(step) if isinstance(step, str) else operator.index(step) for step in path]
        field = self.fields[number]
        return number, np.arange(field.size).reshape(field.shape if len(path) > 1 else -1)[tuple(path)]

    def entries(self, observation: Any) -> list[Any]:
        """The value of each field, as it is."""
        return [observation if field.key is None else observation[field.key] for field in self.fields]

    def split(self, observation: Any) -> Arrays:
        """One array for each field. Leading batch axes are kept, and nothing is copied that need not be."""
        return [cast(observation if f.key is None else observation[f.key], f.dtype) for f in self.fields]

    def join(self, arrays: Sequence[Any]) -> Any:
        """The inverse of :meth:`split`."""
        if isinstance(self.space, spaces.Dict):
            return {field.key: array for field, array in zip(self.fields, arrays, strict=True)}
        return tuple(arrays) if isinstance(self.space, spaces.Tuple) else arrays[0]

    def zeros(self, *batch_shape: int) -> Arrays:
        return [np.zeros((*batch_shape, *field.shape), field.dtype) for field in self.fields]

    def within_space(self, tensors: Sequence[th.Tensor]) -> list[th.Tensor]:
        """With a real symbol for each stray one, which would crash a GPU before it could be refused."""
        return [
            tensor if field.symbols is None else tensor.where(~field.strays(tensor), beside(tensor, field.symbols[0]))
            for field, tensor in zip(self.fields, tensors, strict=True)
        ]

    def cleaned(self, tensors: Sequence[th.Tensor]) -> list[th.Tensor]:
        """Copies in which nothing is left that :meth:`check_values` would refuse."""
        return self.within_space([tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in tensors])

    def check_values(self, arrays: Arrays, step: int) -> None:
        """Refuse NaN, infinity, or a symbol that the space lacks, in a batch of shape ``(n_envs, ...)``."""
        for field, array in zip(self.fields, arrays, strict=True):
            if field.symbols is None:
                checks.finite(field.name, array, step)
            elif (strays := field.strays(array)).any():
                array, env_index = as_numpy(array), np.argwhere(as_numpy(strays))[0, 0]
                raise ValueError(
                    f"Env copy {env_index} gave {field.name} = {array[env_index]} at step {step}, which is not in "
                    f"{field.space}. Make the space cover every value."
                )
