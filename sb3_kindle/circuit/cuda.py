"""Runs the circuit's kernels on a GPU. It holds no logic of the drives, only the GPU's forms of ``team.py``."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import torch as th

from sb3_kindle.arrays import to_device
from sb3_kindle.circuit import team
from sb3_kindle.jit import Array

try:
    from numba_cuda_mlir import cuda
except ModuleNotFoundError as error:
    fix = 'In a checkout, run: pip install ".[cuda]"'
    raise ImportError(f"The drives need Numba-CUDA-MLIR for an env on a GPU. {fix}") from error

WARP = 32
# A block has at most this many threads. Many teams are about one for each processor of a large GPU.
N_MEMBERS, MANY_TEAMS = 1024, 128


def n_teams() -> int:
    return cuda.gridDim.x


def teams(count: int) -> range:
    return range(cuda.blockIdx.x, count, cuda.gridDim.x)


def members(count: int) -> range:
    return range(cuda.threadIdx.x, count, cuda.blockDim.x)


def everyone(count: int) -> range:
    return range(cuda.grid(1), count, cuda.gridsize(1))


def leads() -> bool:
    return cuda.threadIdx.x == 0


def wait() -> None:
    cuda.syncthreads()


def _warp_sum(value: float) -> float:
    for power in range(5):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, np.int32(16 >> power))
    return value


def team_sum(value: float) -> float:
    sums, value = cuda.shared.array(WARP, np.float64), _warp_sum(value)
    lane = cuda.threadIdx.x % WARP
    cuda.syncthreads()  # the last sums have been read
    if lane == 0:
        sums[cuda.threadIdx.x // WARP] = value
    cuda.syncthreads()
    return _warp_sum(sums[lane] if lane < cuda.blockDim.x // WARP else 0.0)


def add_to(array: Array, index: int, value: Any) -> Any:
    return cuda.atomic.add(array, index, value)


def raise_to(array: Array, index: int, value: Any) -> None:
    cuda.atomic.max(array, index, value)


def _length(array: Array) -> int:
    """Stands in for ``len``, which in Numba-CUDA-MLIR 0.7 counts all the entries of an array with several axes."""
    return array.shape[0]


def relinked(function: Any) -> FunctionType:
    """The same code, calling the GPU's form of each function."""
    code, scope = function.__code__, function.__globals__ | {"_length": _length}
    code = code.replace(co_names=tuple("_length" if name == "len" else name for name in code.co_names))
    named = {name: scope.get(name) for name in code.co_names}
    sources = {name: getattr(value, "py_func", value) for name, value in named.items()}
    called = {name: _device_function(value) for name, value in sources.items() if isinstance(value, FunctionType)}
    return FunctionType(code, scope | called)


@cache
def _device_function(function: FunctionType) -> Any:
    own = globals()[function.__name__] if function.__module__ == team.__name__ else function
    return cuda.jit(relinked(own), device=True)


@cache
def _for_gpu(function: Callable[..., None]) -> Any:
    """A kernel, which is compiled at its first launch."""
    return cuda.jit(relinked(function), launch_bounds=N_MEMBERS)


class _Described:
    """A tensor's description, made once. A launch reads it several times, and torch would make it anew for each."""

    def __init__(self, tensor: th.Tensor) -> None:
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


def launch(function: Callable[..., None], arguments: Sequence[Any], many_teams: bool) -> None:
    """Queue a kernel on torch's stream. Nothing here waits for the GPU."""
    device, n_blocks = arguments[0].device, MANY_TEAMS if many_teams else 1
    placed = [to_device(value, device) if isinstance(value, np.ndarray) else value for value in arguments]
    described = [_Described(value) if isinstance(value, th.Tensor) else value for value in placed]
    with th.cuda.device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grid size")  # one team is all that such a kernel can use
        _for_gpu(function)[n_blocks, N_MEMBERS, th.cuda.current_stream().cuda_stream](*described)
