"""Intercepts a step inside a stack of wrappers, and leaves the user's objects as they are.

Kindle needs values that outer layers discard: the last observation before an autoreset, the observation beneath
``VecNormalize``, and the one that an env's homeostatic variables index. SB3 and Gymnasium have no hook for these, and
an inserted wrapper would change what ``set_attr``, ``venv.envs`` and ``EvalCallback`` see. So Kindle steps a *view*
of the stack, whose layers share the state of the user's layers but refer to another inner env.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from sb3_kindle.collect.env_layers import get_inner_name


class StepProxy:
    """An env with another ``step``. Every other attribute is read from and assigned to the env."""

    __slots__ = ("step", "target_env")
    step: Callable[[Any], Any]
    target_env: Any

    def __init__(self, env: Any, step: Callable[[Any], Any]) -> None:
        object.__setattr__(self, "target_env", env)
        object.__setattr__(self, "step", step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.target_env.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.target_env, name, value)


class ProxyList(list[Any]):
    """The proxies of a list of envs. An assignment to an index also replaces the env in that list."""

    def __init__(self, envs: Any, proxies: Sequence[StepProxy]) -> None:
        super().__init__(proxies)
        self._envs = envs

    def __setitem__(self, index: Any, env: Any) -> None:
        super().__setitem__(index, env)
        self._envs[index] = env


def _forward_slot(name: str) -> property:
    return property(
        lambda view: getattr(view._viewed_layer, name), lambda view, value: setattr(view._viewed_layer, name, value)
    )


@cache
def _create_view_class(layer_class: type, name: str) -> type:
    def set_inner(view: Any, value: Any) -> None:
        setattr(view._viewed_layer, name, value)
        object.__setattr__(view, "_view_value", value)

    slots = inspect.getmembers(layer_class, inspect.ismemberdescriptor)
    namespace: dict[str, Any] = {slot: _forward_slot(slot) for slot, _ in slots if not slot.startswith("_view")}
    namespace["__slots__"] = ("_view_value", "_viewed_layer")
    namespace["__module__"] = layer_class.__module__
    namespace["__del__"] = lambda view: None  # a finalizer would release the resources of the viewed layer
    namespace[name] = property(lambda view: view._view_value, set_inner)
    return type(layer_class.__name__, (layer_class,), namespace)


def create_view(layer: Any, name: str, value: Any) -> Any:
    """An instance of a subclass of the layer's class, which shares all its attributes except ``name``."""
    view: Any = object.__new__(_create_view_class(layer.__class__, name))
    object.__setattr__(view, "__dict__", vars(layer))
    object.__setattr__(view, "_viewed_layer", layer)
    object.__setattr__(view, "_view_value", value)
    return view


def replace_layer(stack: Sequence[Any], depth: int, replacement: Any) -> Any:
    """A view of ``stack[0]`` that has ``replacement`` at the position of ``stack[depth]``.

    :param stack: The layers of an env, from the outside in.
    """
    for layer in reversed(stack[:depth]):
        replacement = create_view(layer, str(get_inner_name(layer)), replacement)
    return replacement
