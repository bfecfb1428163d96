"""Refuses an env's bad values without waiting for its GPU."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch as th


class LateChecks:
    """Compares tensors with their cleaned copies on their device, and raises once the verdict has reached the host.

    On a CPU that is at once. A GPU may be a few steps behind.
    """

    def __init__(self) -> None:
        #: On the device, whether all has been well since the last error. While it is False, no step may count.
        self.all_good: Any = True
        self._pending: deque[tuple[Any, th.Tensor, Callable[[], None]]] = deque()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LateChecks, ()  # an event cannot be copied

    def add(self, given: Sequence[th.Tensor], cleaned: Sequence[th.Tensor], refuse: Callable[[], None]) -> None:
        """``refuse`` is called, now or at a later call, if any of the ``given`` tensors needed cleaning."""
        verdict = th.stack([(old == new).all() for old, new in zip(given, cleaned, strict=True)]).all()
        self.all_good, backend = verdict & self.all_good, th.get_device_module(verdict.device)
        on_host, copied = verdict.to("cpu", non_blocking=True), backend.Event()
        copied.record(backend.current_stream(verdict.device))
        self._pending.append((copied, on_host, refuse))
        self.settle(wait=False)

    def settle(self, wait: bool = True) -> None:
        """Act on the verdicts that have arrived, or ``wait`` for all."""
        while self._pending and (wait or self._pending[0][0].query()):
            copied, on_host, refuse = self._pending.popleft()
            if wait:
                copied.synchronize()
            if not on_host.numpy():
                self.all_good = True
                self._pending.clear()
                refuse()
