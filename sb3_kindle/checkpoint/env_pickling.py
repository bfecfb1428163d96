"""Pickles the envs in a model's settings by reference, and binds those references to a loaded model's env.

A pickled env would put its credentials into the file, might not be picklable, and would be loaded as a stale copy.
"""

import base64
import inspect
import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import cloudpickle
from torch.utils.weak import WeakIdKeyDictionary

from sb3_kindle.circuit.env_reference import ENV_TYPES, EnvLocation, EnvMethod, EnvReference
from sb3_kindle.circuit.needs import HomeostaticVariable
from sb3_kindle.collect.env_layers import AnyEnv, get_local_envs, layers

# The location of each layer of every env that a model has entered.
_LOCATIONS = WeakIdKeyDictionary()
_LOADING: ContextVar["EnvReferences"] = ContextVar("loading")


def _locate_layers(env: AnyEnv) -> Iterator[tuple[EnvLocation, Any]]:
    """Each layer in this process, under the name of each of its base classes and lastly of its own class."""
    vector_layers = list(layers(env))
    stacks: dict[int | None, list[Any]] = {None: vector_layers}
    for index, single_env in enumerate(get_local_envs(vector_layers[-1])):
        stacks[index] = list(layers(single_env))
    for env_index, stack in stacks.items():
        ranks: Counter[str] = Counter()
        for layer in reversed(stack):
            for base in reversed(type(layer).__mro__):
                yield EnvLocation(base.__name__, env_index, ranks[base.__name__]), layer
                ranks[base.__name__] += 1


def _get_location(env: Any) -> EnvLocation:
    return _LOCATIONS.get(env, EnvLocation(type(env).__name__))


def _is_env_method(value: Any) -> bool:
    if not (inspect.ismethod(value) and isinstance(value.__self__, ENV_TYPES)):
        return False
    return getattr(value.__self__, value.__name__, None) == value


def _strip_signature(method: Any) -> inspect.Signature:
    """The method's signature without annotations and default values, which could be secret or unpicklable."""
    parameters = inspect.signature(method).parameters.values()
    return inspect.Signature(
        [inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else None) for p in parameters]
    )


class EnvReferences:
    """A model's references to envs. Each is bound to the layer at its location in the model's current env."""

    def __init__(self) -> None:
        self._references: dict[EnvLocation, EnvReference] = {}

    def get_reference(self, location: EnvLocation) -> EnvReference:
        return self._references.setdefault(location, EnvReference(location))

    def bind(self, env: AnyEnv) -> None:
        """A reference that fits no layer is unbound, so that using it raises instead of reading an old env."""
        found = dict(_locate_layers(env))
        for location, layer in found.items():
            _LOCATIONS[layer] = location
        for location, reference in self._references.items():
            reference.bound_env = found.get(location)

    def detach_variable(self, variable: HomeostaticVariable) -> HomeostaticVariable:
        """If ``read`` is a method of an env that was entered, the same variable with a reference as its value."""
        method: Any = variable.read
        if not (_is_env_method(method) and method.__self__ in _LOCATIONS):
            return variable
        reference = self.get_reference(_get_location(method.__self__))
        return replace(variable, read=EnvMethod(reference, method.__name__, _strip_signature(method)))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Add the references that are unpickled in the block."""
        token = _LOADING.set(self)
        try:
            yield
        finally:
            _LOADING.reset(token)


def restore_reference(location: EnvLocation) -> EnvReference:
    """Saved files name this function."""
    return _LOADING.get(EnvReferences()).get_reference(location)


class _ReferencePickler(cloudpickle.Pickler):
    has_references = False

    def reducer_override(self, value: Any) -> Any:
        if _is_env_method(value):
            return EnvMethod, (value.__self__, value.__name__, _strip_signature(value))
        if not isinstance(value, (*ENV_TYPES, EnvReference)):
            return super().reducer_override(value)
        self.has_references = True
        return restore_reference, (value.env_location if isinstance(value, EnvReference) else _get_location(value),)


def serialize_env_users(attributes: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """The attributes that refer to an env, each as the JSON entry that SB3 writes for a pickled attribute."""
    entries = {}
    for name, value in attributes.items():
        stream = io.BytesIO()
        pickler = _ReferencePickler(stream)
        pickler.dump(value)
        if pickler.has_references:
            entries[name] = {":type:": str(type(value)), ":serialized:": base64.b64encode(stream.getvalue()).decode()}
    return entries
