"""How a kernel shares out its work, so that one loop serves the host and a GPU.

A kernel is run by *teams* of *members*. On the host there is one team with one member, so the functions here do next to
nothing, and a kernel reads as the plain loop that it then is. On a GPU a team is a block of threads, and ``cuda.py``
gives these functions their meaning there.

A kernel allocates nothing, and writes its results into its last arguments. A member may read what another has written
only after a :func:`wait`, but all may write the same value to one place.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import torch as th

from sb3_kindle.jit import Array, compiled


def _run_on_tensors(function: Any, arguments: Sequence[Any], many_teams: bool) -> None:
    if arguments[0].is_cuda:
        from sb3_kindle.circuit import cuda

        cuda.launch(function, arguments, many_teams)
    else:
        _on_host(function)(*(value.numpy() if isinstance(value, th.Tensor) else value for value in arguments))


@cache
def _on_host(function: Callable[..., None]) -> Callable[..., None]:
    return compiled(function, allocates=False)


def kernel(function: Callable[..., None], many_teams: bool = False) -> Callable[..., None]:
    """Run a loop where its first argument is. Beside tensors, a NumPy array is for reading only."""
    on_host = _on_host(function)

    @wraps(function)
    def run(*arguments: Any) -> None:
        if isinstance(arguments[0], np.ndarray):
            on_host(*arguments)
        else:
            _run_on_tensors(function, arguments, many_teams)

    return run


#: For work that falls into independent parts. Any other kernel has one team, since teams cannot wait for each other.
wide_kernel = partial(kernel, many_teams=True)


@compiled
def n_teams() -> int:
    return 1


@compiled
def teams(count: int) -> range:
    """This team's share of ``range(count)``."""
    return range(count)


@compiled
def members(count: int) -> range:
    """This member's share, within its team. It is the same at each call."""
    return range(count)


@compiled
def everyone(count: int) -> range:
    """This member's share, among the members of all teams."""
    return range(count)


@compiled
def leads() -> bool:
    """True for one member of each team."""
    return True


@compiled
def wait() -> None:
    """Go on once the whole team is here."""


@compiled
def team_sum(value: float) -> float:
    """The sum of each member's value, in a fixed order. It includes a :func:`wait`."""
    return value


@compiled
def add_to(array: Array, index: int, value: Any) -> Any:
    """Add to an entry that others may be adding to, and return what it was."""
    before = array[index]
    array[index] = before + value
    return before


@compiled
def raise_to(array: Array, index: int, value: Any) -> None:
    """Likewise, keep the larger of an entry and a value."""
    array[index] = max(array[index], value)
