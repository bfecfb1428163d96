"""Turns a failed allocation into an error that names the settings to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th


def is_allocation_failure(error: BaseException) -> bool:
    """Torch's CPU allocator raises a plain ``RuntimeError``, which only its message identifies."""
    is_cpu_failure = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpu_failure or isinstance(error, (MemoryError, th.OutOfMemoryError))


@contextmanager
def explain_allocation_failure(subject: str, fix: str) -> Iterator[None]:
    """Raise a ``ValueError`` if the block, which builds ``subject``, runs out of memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_allocation_failure(error):
            raise
        raise ValueError(f"There is not enough memory for {subject}. {fix}") from error
