"""Describes an env, so that it can be known again. No argument's value leaves this file, since it may be a secret."""

import hashlib
import inspect
import re
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec
from torch.utils.weak import WeakIdKeyDictionary

from sb3_kindle.collect.access import AnyEnv, foreign_attribute, layers, on_each_env

# These change how an env is shown or batched, not what it is.
INCIDENTAL = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs", "max_episode_steps", "wrappers", "seed")
INCIDENTAL_WRAPPERS = (
    "gymnasium.wrappers.common",
    "gymnasium.wrappers.rendering",
    "stable_baselines3.common.monitor",
    "rl_zoo3.gym_patches",
    "sb3_kindle",
)
# The first identity of each env is kept, since the env may go on to change its own attributes.
_IDENTITIES = WeakIdKeyDictionary()
_SCALAR_TYPES = {bool, int, float, complex, str, bytes, type(None)}
# From this many cells on, a table with columns of several types is hashed from the bytes of each column.
MIN_LARGE_TABLE_SIZE = 50_000
# Starts the fingerprint of an env with such a table. Files of format 3 have a hash of each cell's text instead.
TABLE_PREFIX = "t"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

#: The env's label, its fingerprint, and a mark of the instance if some of its arguments cannot be seen.
type Identity = tuple[str, str, str | None]


def fingerprint(text: str | bytes) -> str:
    return hashlib.sha256(text.encode(errors="replace") if isinstance(text, str) else text).hexdigest()[:16]


def _get_table_columns(value: Any) -> list[np.ndarray] | None:
    """The columns of a large DataFrame or 2-D array that NumPy represents as objects; None for any other value."""
    is_frame = hasattr(value, "iloc")
    if not (is_frame or isinstance(value, np.ndarray)) or value.ndim != 2 or value.size < MIN_LARGE_TABLE_SIZE:
        return None
    if np.asarray(value.iloc[:1] if is_frame else value).dtype != object:
        return None
    if not is_frame:
        return list(value.T)
    # Without a dtype, dates with a time zone would become objects.
    return [column.to_numpy(column.dtype.base if column.dtype.kind == "M" else None) for _, column in value.items()]


class _Serializer:
    """Gives ``repr``, but complete for a large array, and the same in every process.

    :param legacy: Serialize a large table cell by cell, as format 3 did. That takes seconds.
    """

    def __init__(self, legacy: bool) -> None:
        self.legacy = legacy
        #: How many large tables it has hashed by column.
        self.table_count = 0
        self._arguments: dict[int, tuple[Any, str, bool]] = {}

    def serialize_argument(self, value: Any) -> tuple[str, bool]:
        """The text, and whether it has a large table. It is cached, since envs often share one large argument."""
        if id(value) not in self._arguments:
            previous_count = self.table_count
            text = self._serialize(value)
            # The reference to the value keeps its id from being reused.
            self._arguments[id(value)] = (value, text, self.table_count > previous_count)
        return self._arguments[id(value)][1:]

    def _serialize_entries(self, values: Collection[Any]) -> Iterable[str]:
        return map(repr if set(map(type, values)) <= _SCALAR_TYPES else self._serialize, values)

    def _hash_column(self, column: np.ndarray) -> str:
        if column.dtype != object:
            return fingerprint(column.tobytes())
        values = column.tolist()
        if set(map(type, values)) == {float}:
            return fingerprint(np.array(values).tobytes())
        return fingerprint(", ".join(self._serialize_entries(values)))

    def _serialize(self, value: Any) -> str:
        if isinstance(value, th.Tensor):
            value = value.numpy(force=True)
        if hasattr(value, "__array__") and not isinstance(value, type) and np.ndim(value):  # a DataFrame too
            columns = None if self.legacy else _get_table_columns(value)
            if columns is not None:
                self.table_count += 1
                return f"table{value.shape}{list(map(self._hash_column, columns))}"
            array = np.asarray(value)
            content = self._serialize(array.tolist()) if array.dtype == object else array.tobytes()
            return f"array{array.shape}{fingerprint(content)}"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self._serialize(entry)}" for key, entry in value.items()) + "}"
        if isinstance(value, (set, frozenset)):
            return "{" + ", ".join(sorted(self._serialize_entries(value))) + "}"
        if type(value) in (list, tuple):
            entries = ", ".join(self._serialize_entries(value))
            return f"[{entries}]" if isinstance(value, list) else f"({entries}{',' * (len(value) == 1)})"
        text = repr(value)
        is_abbreviated = "..." in text and is_dataclass(value) and hasattr(value, "__dict__")
        return self._serialize(vars(value)) if is_abbreviated else text


def _compute_identity(env: Any, spec: Any, serializer: _Serializer) -> Identity:
    serialize = serializer.serialize_argument
    parameters = list(inspect.signature(type(env).__init__).parameters.values())[1:]
    if isinstance(spec, EnvSpec):
        # To spell out a default makes no other env.
        registered = gym.registry.get(spec.id, spec).kwargs
        defaults = {p.name: serialize(p.default) for p in parameters if p.name not in registered}
        found = {name: value for name, value in spec.kwargs.items() if serialize(value) != defaults.get(name)}
        label = spec.id
        expected = set(found)
    else:
        label = type(env).__name__
        expected = {p.name for p in parameters if type(env).__init__ != object.__init__}
        found = {name.lstrip("_"): value for name, value in sorted(vars(env).items()) if name.lstrip("_") in expected}
    arguments = {name: serialize(found[name]) for name in sorted(found) if name not in INCIDENTAL}
    shown = ", ".join(f"{name}={text}" for name, (text, _) in arguments.items())
    # An object that shows only its address says nothing of its content.
    text, n_opaque = _ADDRESS.subn("", f"{label}({shown})" if shown else label)
    hidden = n_opaque or expected - {*found, *INCIDENTAL}
    prefix = TABLE_PREFIX if any(has_table for _, has_table in arguments.values()) else ""
    return label, prefix + fingerprint(text), uuid.uuid4().hex if hidden else None


def _get_identity(base: Any, env: Any, spec: Any, serializer: _Serializer) -> Identity:
    """The identity of ``env``, cached for as long as ``base``, the innermost layer, exists."""
    identities = _IDENTITIES.setdefault(base, {})
    if serializer.legacy not in identities:
        identities[serializer.legacy] = _compute_identity(env, spec, serializer)
    return identities[serializer.legacy]


def _identify_single(serializer: _Serializer, env: gym.Env) -> tuple[Identity, str]:
    wrappers = [type(layer) for layer in layers(env) if isinstance(layer, gym.Wrapper)]
    names = [kind.__name__ for kind in wrappers if not kind.__module__.startswith(INCIDENTAL_WRAPPERS)]
    *_, base = layers(env)
    # Beneath an adapter, `unwrapped` may be an object of another API, such as a PettingZoo game.
    identity = _get_identity(base, env.unwrapped, getattr(env.unwrapped, "spec", None), serializer)
    return identity, f"{identity[1]}{names}"


def _identify_batch(env: AnyEnv, serializer: _Serializer) -> tuple[str, str, str | None, str]:
    found = on_each_env(env, partial(_identify_single, serializer))
    if found:
        return *found[0][0], fingerprint("".join(sorted({variant for _, variant in found})))
    *_, base = layers(env)
    identity = _get_identity(base, base, foreign_attribute(env, "spec"), serializer)
    return *identity, fingerprint(f"{identity[1]}[]")


def identify(env: AnyEnv, known: Mapping[str, str] | None = None) -> tuple[str, str, str | None, str]:
    """By its id and keywords; or without an id, by its class and the arguments that it keeps as attributes.

    The last part is the env's *variant*: a hash of its wrappers, and of the envs after the first. These may make it
    another env, or may be no more than a rank or a clipped reward.

    :param known: The label for each fingerprint that a model has. An env that it knows by a fingerprint of format 3
        keeps that one.
    """
    identity = _identify_batch(env, _Serializer(legacy=False))
    label, current, *_ = identity
    candidates = [key for key, name in (known or {}).items() if name == label]
    if not current.startswith(TABLE_PREFIX) or current in candidates:
        return identity
    if all(key.startswith(TABLE_PREFIX) for key in candidates):
        return identity
    legacy = _identify_batch(env, _Serializer(legacy=True))
    return legacy if legacy[1] in candidates else identity
