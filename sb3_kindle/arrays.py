"""NumPy arrays and tensors, envs that take and give tensors or JAX arrays, and nested observations."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

#: The name of an array library, and torch's for a device. It is plain text, so that a model can save it.
type Kind = tuple[str, str]
#: From this magnitude on, float32 has a resolution of 1/128 or worse.
MIN_LARGE_VALUE = 2.0**16


def flat_space(space: spaces.Space) -> spaces.Space:
    """A Dict of Dicts as one Dict, with keys such as ``"agent/qpos"``."""
    if not isinstance(space, spaces.Dict) or not any(isinstance(entry, spaces.Dict) for entry in space.values()):
        return space
    return spaces.Dict(flat(space))


def flat(observation: Any) -> Any:
    """An observation of :func:`flat_space`."""
    if not isinstance(observation, Mapping):
        return observation
    entries: dict[str, Any] = {}
    for key, entry in observation.items():
        inner = flat(entry)
        entries |= {f"{key}/{n}": part for n, part in inner.items()} if isinstance(entry, Mapping) else {key: entry}
    return entries


def is_foreign(value: Any) -> bool:
    """Whether it is an array of another library than NumPy."""
    return not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__")


def _map(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(convert, entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(convert, entry) for entry in value)
    return convert(value)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, th.Tensor):
        return value.detach().to("cpu", th.float32 if value.dtype == th.bfloat16 else value.dtype, copy=True).numpy()
    return np.array(value) if is_foreign(value) else value


def as_numpy(value: Any) -> Any:
    """Dicts, lists and tuples with a NumPy copy of each foreign array in them."""
    return value if type(value) is np.ndarray else _map(_to_numpy, value)


def _to_tensor(array: Any) -> th.Tensor:
    return array.detach() if isinstance(array, th.Tensor) else th.from_dlpack(array)


def as_tensors(value: Any, device: th.device) -> Any:
    """Likewise, with a tensor on a device for each array. These are copies too, as an env may write over its own."""

    def convert(entry: Any) -> Any:
        if is_foreign(entry):
            return _to_tensor(entry).to(device, copy=True)
        return to_device(entry.copy(), device) if isinstance(entry, np.ndarray) else entry

    return _map(convert, value)


def copied(value: Any) -> Any:
    """A copy that shares no container with the original, nor any array that may change. JAX's cannot."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: copied(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value.detach().clone() if isinstance(value, th.Tensor) else value


def moved(value: Any, device: th.device | None) -> Any:
    """Containers with each array or tensor on a device, or for None in NumPy. What is there already is not copied."""

    def convert(entry: Any) -> Any:
        if not isinstance(entry, (np.ndarray, th.Tensor)) or device_of(entry) == device:
            return entry
        with th.inference_mode(False):  # it may be written in place later
            return _to_numpy(entry) if device is None else to_device(entry, device)

    return _map(convert, value)


def to_device(array: Any, device: th.device) -> th.Tensor:
    """An array or tensor as a tensor there. It waits for no GPU unless it leaves one."""
    tensor = th.from_numpy(np.asarray(array, order="C")) if isinstance(array, np.ndarray) else array
    return tensor.to(device, non_blocking=device.type == "cuda")


def device_of(array: Any) -> th.device | None:
    """None for NumPy."""
    return None if isinstance(array, np.ndarray) else array.device


def library_of(array: Any) -> Any:
    """NumPy or torch, for the functions that they spell alike."""
    return np if isinstance(array, np.ndarray) else th


def beside(like: Any, array: Any) -> Any:
    """An array or tensor, in the library and on the device of another."""
    return as_numpy(array) if isinstance(like, np.ndarray) else to_device(array, like.device)


@cache
def torch_dtype(dtype: Any) -> th.dtype:
    return getattr(th, np.dtype(dtype).name)


def zeros_beside(like: Any, shape: Sequence[int], dtype: Any = np.float64) -> Any:
    if isinstance(like, np.ndarray):
        return np.zeros(shape, dtype)
    return th.zeros(shape, dtype=torch_dtype(dtype), device=like.device)


def cast(values: Any, dtype: Any) -> Any:
    """A tensor stays one, and all else becomes NumPy. Nothing is copied that need not be."""
    return values.to(torch_dtype(dtype)) if isinstance(values, th.Tensor) else np.asarray(values, dtype)


def round_small_values(array: Any) -> Any:
    """Round the values of a float64 array below ``MIN_LARGE_VALUE`` to float32's precision. Other dtypes are unchanged.

    Then ``0.1 + 0.2`` and ``0.3`` count as one value, and a large offset still hides no difference.
    """
    library = library_of(array)
    if array.dtype != library.float64:
        return array
    rounded = cast(array.clip(-MIN_LARGE_VALUE, MIN_LARGE_VALUE), np.float32)
    return library.where(abs(array) < MIN_LARGE_VALUE, cast(rounded, np.float64), array)


def contiguous(array: Any) -> Any:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def take(array: Any, places: np.ndarray) -> Any:
    """Some places of the last axis."""
    return array.take(places, -1) if isinstance(array, np.ndarray) else array.index_select(-1, beside(array, places))


def where_rows(chosen: Any, rows: Any, others: Any) -> Any:
    """The ``rows`` that are ``chosen`` by their leading axes, and the ``others`` elsewhere."""
    return library_of(rows).where(chosen.reshape(*chosen.shape, *[1] * (rows.ndim - chosen.ndim)), rows, others)


def may_be_any(flags: Any) -> bool:
    """Whether any flag is set, to skip work that would change nothing. Asking a GPU would mean waiting for it."""
    return getattr(flags, "is_cuda", False) or bool(flags.any())


def kind_of(observation: Any) -> Kind | None:
    """None for NumPy."""
    while isinstance(observation, (Mapping, tuple)):
        observation = next(iter(observation.values() if isinstance(observation, Mapping) else observation))
    if not is_foreign(observation):
        return None
    library = "torch" if isinstance(observation, th.Tensor) else observation.__array_namespace__().__name__
    return library, str(_to_tensor(observation).device)


def as_kind(array: Any, kind: Kind | None) -> Any:
    """An array or tensor in the library that an env uses. JAX shares a tensor's memory, which must then not change."""
    if kind is None:
        return array
    library, device = kind
    tensor = to_device(array.copy() if isinstance(array, np.ndarray) else array, th.device(device))
    return tensor if library == "torch" else sys.modules[library].from_dlpack(tensor)
