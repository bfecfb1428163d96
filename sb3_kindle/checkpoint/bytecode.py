"""SB3 saves a lambda, or a class from a script, as bytecode. Under another Python that would crash the process."""

import base64
import io
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

# The keyword by which a user gives a saved attribute, where the two differ.
KEYWORDS = {"lr_schedule": "learning_rate", "_records": "homeostasis", "_task_specs": "homeostasis"}


def _discard_arguments(*_: Any) -> None:
    """Replaces the steps of a pickle that build a function's code object and restore its state."""


class _FunctionReplacingUnpickler(pickle.Unpickler):
    """Loads each function that was pickled by value as a function that raises ``ValueError(message)``.

    No code object is built. The names in ``find_class`` are those that cloudpickle writes into its pickles.
    """

    def __init__(self, content: bytes, message: str) -> None:
        super().__init__(io.BytesIO(content))
        self.message = message

    def _make_replacement(self, *_: Any) -> Callable[..., NoReturn]:
        message = self.message

        def raise_version_error(*_: Any, **__: Any) -> NoReturn:
            raise ValueError(message)

        return raise_version_error

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not module.startswith("cloudpickle"):
            return found
        replacements = {
            "_builtin_type": lambda type_name: _discard_arguments if type_name == "CodeType" else found(type_name),
            "_make_function": self._make_replacement,
            "_function_setstate": _discard_arguments,
        }
        return replacements.get(name, found)


def objects_without_foreign_code(settings: Mapping[str, Any], system_info: str) -> dict[str, Any]:
    """The saved attributes that hold another Python's functions. Calling one of those now says what to do."""
    version = re.search(r"Python: (\d+\.\d+)", system_info)
    if version is None or version[1] == "{}.{}".format(*sys.version_info):
        return {}
    objects = {}
    for key, entry in settings.items():
        content = base64.b64decode(entry.get(":serialized:", "")) if isinstance(entry, dict) else b""
        if b"CodeType" in content:
            keyword = KEYWORDS.get(key, key)
            message = (
                f"The saved {keyword} holds a function of Python {version[1]}, which this Python cannot run. "
                f"Give it again: Kindle.load(..., custom_objects={{{keyword!r}: ...}})."
            )
            objects[key] = _FunctionReplacingUnpickler(content, message).load()
    return objects
