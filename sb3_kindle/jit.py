"""Compiles loops over arrays with Numba. This is the one file that uses its private names."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache

#: A NumPy array, or outside a compiled loop perhaps a tensor.
type Array = Any

# Machine code includes the constants and functions of these files, and Numba watches only a kernel's own.
_SHARED_FILES = ("config.py", "stats.py", "circuit/kernels.py", "circuit/team.py")


class _OptionalCache(FunctionCache):
    """A cache that is damaged or cannot be written costs a compile, and nothing else."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        changed = tuple((Path(__file__).parent / name).stat().st_mtime for name in _SHARED_FILES)
        return super()._index_key(signature, codegen), changed

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


def compiled[F: Callable[..., Any]](function: F, allocates: bool = True) -> F:
    """Compile a function on first use, and keep the machine code on disk.

    :param allocates: If it makes no array, it need not count the references to each row that it takes.
    """
    options: dict[str, Any] = {"error_model": "numpy"} | ({} if allocates else {"_nrt": False})
    dispatcher: Any = numba.njit(function, **options)
    with suppress(RuntimeError):  # there is no folder for a cache, as in many containers
        dispatcher._cache = _OptionalCache(function)
    return cast(F, dispatcher)
