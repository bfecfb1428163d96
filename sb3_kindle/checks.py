"""Checks of settings. Each returns the clean value, or raises a ValueError that names the value and the fix."""

import difflib
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from sb3_kindle.arrays import as_numpy


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False) -> float:
    """A finite number in ``[low, high]``; ``strict`` leaves both ends out.

    Text is accepted because YAML reads ``3e-4`` as a string.
    """
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if math.isfinite(result) and (low < result < high if strict else low <= result <= high):
        return result
    limits = [f"{'above' if strict else 'at least'} {low:g}"] if low > -math.inf else []
    limits += [f"{'below' if strict else 'at most'} {high:g}"] if high < math.inf else []
    raise ValueError(f"{name}={value!r} is not valid. Use a finite number {' and '.join(limits)}".rstrip() + ".")


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """A whole number in ``[low, high]``. ``1e5`` counts as one."""
    try:
        result = number(name, value, low, high)
    except ValueError:
        result = math.nan
    if not result.is_integer():
        limit = f" and at most {high:g}" if high < math.inf else ""
        raise ValueError(f"{name}={value!r} is not valid. Use a whole number, at least {low}{limit}.")
    return int(result)


def flag(name: str, value: Any) -> bool:
    """True or False. Text such as ``"false"`` is refused, since it would count as true."""
    if not isinstance(value, (bool, np.bool_)):
        raise ValueError(f"{name}={value!r} is not valid. Use True or False.")
    return bool(value)


def choice[T](name: str, value: T, options: Collection[T]) -> T:
    """One of a few options."""
    if value not in options:
        raise ValueError(f"{name}={value!r} is not valid. Use one of {', '.join(map(repr, options))}.")
    return value


def known_keys(owner: str, keys: Iterable[str], known: Collection[str]) -> None:
    """Refuse a misspelt keyword, with the nearest right one."""
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), list(known), n=1)
            fix = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of {', '.join(sorted(known))}."
            raise ValueError(f"{owner} has no keyword {key!r}. {fix}")


def finite(field: str, values: Any, step: int) -> None:
    """Refuse NaN or infinity from an env.

    :param values: One row for each env, shape ``(n_envs, ...)``. It may be a tensor.
    """
    if not isinstance(values, np.ndarray):
        if not values.is_floating_point() or values.isfinite().all():
            return
        values = as_numpy(values)
    if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
        env_index, *position = map(int, np.argwhere(~np.isfinite(values))[0])
        where = f"{field}{position}" if position else field
        raise ValueError(
            f"Env copy {env_index} gave {where} = {values[(env_index, *position)]} at step {step}. "
            "Nothing was learned from it. Make the env return finite values."
        )
