"""Every kernel of the circuit compiles for a GPU. That takes none."""

import numpy as np
import pytest
import torch as th
from circuit_steps import SPACES, life

from sb3_kindle.circuit import team

compiler = pytest.importorskip("numba_cuda_mlir")


@pytest.mark.parametrize("name", SPACES)
def test_the_kernels_compile_for_the_arguments_that_they_get(name, monkeypatch):
    from numba_cuda_mlir import cuda, types

    from sb3_kindle.circuit.cuda import relinked

    def type_of(value):
        array = np.asarray(value)
        scalar = types.boolean if array.dtype == bool else getattr(types, array.dtype.name)
        return types.Array(scalar, array.ndim, "C" if array.flags.c_contiguous else "A") if array.ndim else scalar

    programs, run = [], team._run_on_tensors

    def compile_and_run(function, arguments, many_teams):
        programs.append(cuda.compile_ptx(relinked(function), tuple(map(type_of, arguments)), cc=(9, 0))[0])
        run(function, arguments, many_teams)

    monkeypatch.setattr(team, "_run_on_tensors", compile_and_run)
    life(SPACES[name], (2, 2), [th.device("cpu")])
    assert len(programs) >= 14 and all(".entry" in program for program in programs)
