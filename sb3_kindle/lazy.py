"""Values that are computed only when read, such as a host's copy of what is on a GPU."""

from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import Any


class Lazy:
    """A value that costs something to compute."""

    def __init__(self, compute: Callable[..., Any], *arguments: Any) -> None:
        self._compute, self._arguments, self.was_read = compute, arguments, False

    @property
    def value(self) -> Any:
        if not self.was_read:
            self._value, self.was_read = self._compute(*self._arguments), True
        return self._value


class LazyDict(dict[str, Any]):
    """A dict that resolves a :class:`Lazy` entry when it is read, as the callbacks' ``locals`` are."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, Lazy):
            self[key] = value = value.value
        return value

    def __iter__(self) -> Iterator[str]:
        # Defining this makes dict(locals) and ** go through __getitem__.
        return iter(self.keys())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def copy(self) -> dict[str, Any]:
        return dict(self)
