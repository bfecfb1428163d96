"""Saves an object's attributes as plain data, which loads without running any code."""

import random
import sys
import warnings
from collections import Counter, defaultdict, deque, namedtuple
from copy import deepcopy
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, partial
from inspect import isroutine
from os import PathLike
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch as th

from sb3_kindle.circuit.env_reference import ENV_TYPES, EnvMethod, EnvReference

_KIND = ":kind:"
_SIMPLE = (type(None), int, float, complex, str, bytes, np.number, np.bool_)
# These do not change, so the constructor or setup() gives them again.
_SETTINGS = (gym.Space, np.dtype, th.dtype, th.device, PathLike, range, slice, ModuleType, type, partial)
# Objects within objects are followed this far, which also ends a cycle.
_DEEPEST = 4


def _tagged(kind: str, value: Any = None, of: Any = None) -> dict[str, Any]:
    return {_KIND: kind, "value": value, "class": (type(of).__module__, type(of).__qualname__)}


def _known_class(module: str, qualified_name: str) -> Any:
    """A class that has been imported already, or else None. Importing it would run code that the file chose."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


@cache
def _record_class(module: str, qualified_name: str, fields: tuple[str, ...]) -> Any:
    found = _known_class(module, qualified_name)
    return found if getattr(found, "_fields", None) == fields else namedtuple("Record", fields)


def _capture(value: Any, path: str) -> Any:
    """A copy of a value that consists of arrays, tensors, numbers, text, and lists, sets and dicts of them."""
    if isinstance(value, (*_SETTINGS, *ENV_TYPES, EnvReference, EnvMethod)) or isroutine(value):
        return _tagged("setting")
    if isinstance(value, Enum):
        return _tagged("enum", _capture(value.value, path), value)
    if isinstance(value, th.Tensor):
        return value.detach().clone()
    if isinstance(value, _SIMPLE) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return deepcopy(value)
    if hasattr(value, "state_dict"):
        return _tagged("state_dict", deepcopy(value.state_dict()))
    if isinstance(value, np.random.Generator):
        return _tagged("numpy generator", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _tagged("numpy state", value.get_state())
    if isinstance(value, random.Random):
        return _tagged("python generator", value.getstate())
    if isinstance(value, th.Generator):
        return _tagged("torch generator", value.get_state())
    if isinstance(value, (set, frozenset)) and all(isinstance(entry, (*_SIMPLE, tuple)) for entry in value):
        return set(value)
    if isinstance(value, (list, tuple, deque)):
        entries = [_capture(entry, path) for entry in value]
        if isinstance(value, deque):
            return _tagged("deque", (entries, value.maxlen))
        if hasattr(value, "_fields"):
            return _tagged("record", (entries, value._fields), value)
        return entries if isinstance(value, list) else tuple(entries)
    if isinstance(value, dict) and all(isinstance(key, (*_SIMPLE, tuple)) for key in value):
        table = {key: _capture(entry, path) for key, entry in value.items()}
        return _tagged("counter", table) if isinstance(value, Counter) else table
    if hasattr(value, "__dict__") and path.count(".") < _DEEPEST:
        return _tagged("object", _capture_attributes(value, path), value)
    warnings.warn(
        f"{path} holds a {type(value).__name__}, which cannot be saved and would start afresh after loading. "
        "Give its class state_dict() and load_state_dict().",
        stacklevel=1,
    )
    return _tagged("setting")


def _capture_attributes(owner: Any, path: str, unsaved: tuple[str, ...] = ()) -> dict[str, Any]:
    return {name: _capture(value, f"{path}.{name}") for name, value in vars(owner).items() if name not in unsaved}


def _restore_attributes(owner: Any, state: dict[str, Any], path: str) -> None:
    vars(owner).update({name: _restore(vars(owner).get(name), state[name], f"{path}.{name}") for name in state})


def _restore(current: Any, saved: Any, path: str) -> Any:
    """The inverse of :func:`_capture`. What is more than plain data is restored into the ``current`` value."""
    match saved:
        case {":kind:": "object", "class": name} if current is None:  # a plain one needs no constructor
            kind: Any = _known_class(*name)
            is_plain = kind is SimpleNamespace or is_dataclass(kind)
            current = kind.__new__(kind) if is_plain else None
    match saved:
        case {":kind:": "setting"}:
            return current
        case {":kind:": "deque", "value": (entries, most)}:
            return deque(_restore(None, entries, path), most)
        case {":kind:": "record", "value": (entries, fields), "class": name}:
            kind = type(current) if hasattr(current, "_make") else _record_class(*name, fields)
            return kind._make(_restore(list(current or ()), entries, path))
        case {":kind:": "enum", "value": value, "class": name}:
            kind = type(current) if isinstance(current, Enum) else _known_class(*name)
            return kind(value) if kind and issubclass(kind, Enum) else value
        case {":kind:": "counter", "value": table}:
            return Counter(table)
        case {":kind:": "numpy generator", "value": state}:
            current = current or np.random.default_rng()
            current.bit_generator.state = state
        case {":kind:": "numpy state", "value": state}:
            (current := current or np.random.RandomState()).set_state(state)
        case {":kind:": "python generator", "value": state}:
            (current := current or random.Random()).setstate(state)
        case {":kind:": "torch generator", "value": state}:
            current = (current or th.Generator()).set_state(state.cpu())
        case {":kind:": "state_dict" | "object"} if current is None:
            warnings.warn(f"{path} starts afresh, since it does not exist yet. Make it in setup().", stacklevel=1)
        case {":kind:": "state_dict", "value": state}:
            current.load_state_dict(deepcopy(state))
        case {":kind:": "object", "value": state}:
            _restore_attributes(current, state, path)
        case dict():
            old = current if isinstance(current, dict) else {}
            current = defaultdict(old.default_factory) if isinstance(old, defaultdict) else type(old)()
            for key, entry in saved.items():
                known = old[key] if isinstance(old, defaultdict) else old.get(key)
                current[key] = _restore(known, entry, path)
        case list() | tuple():
            known = dict(enumerate(current)) if isinstance(current, (list, tuple)) else {}
            return type(saved)(_restore(known.get(n), entry, path) for n, entry in enumerate(saved))
        case th.Tensor() if th.is_tensor(current) and current.requires_grad:
            current.data = saved.to(current.device, copy=True)  # an optimiser may hold it
        case th.Tensor():
            return saved.to(current.device if th.is_tensor(current) else "cpu", copy=True)
        case _:
            return deepcopy(saved)
    return current


class Stateful:
    """Saves every attribute: plain data, tensors, generators, whatever has a ``state_dict``, and objects of those."""

    _not_saved: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        return _capture_attributes(self, type(self).__name__, self._not_saved)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _restore_attributes(self, state, type(self).__name__)
