"""Imports of optional packages."""

from importlib import import_module
from types import ModuleType


class MissingExtraError(ModuleNotFoundError):
    """An optional package is not installed. The message says how to install it."""


def require(module: str, extra: str) -> ModuleType:
    """Import a module that an extra of ``sb3_kindle`` provides, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. It comes with the extra {extra!r}: "
            f'in a checkout of sb3_kindle, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
