"""Counts visits to cells: over the whole life in a table of fixed size, and within each episode."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from sb3_kindle.circuit.drive import Steps
from sb3_kindle.circuit.kernels import mix
from sb3_kindle.circuit.team import add_to, everyone, kernel, members, raise_to, wait, wide_kernel
from sb3_kindle.jit import Array, compiled

# Counting stops here, which leaves room in 32 bits for one more visit from every env.
LARGEST_COUNT = 2**30
# A cell may take any of this many slots in a row.
WAYS = 4
# An endless episode of a frozen circuit forgets its cells when it has seen this many.
MOST_FROZEN_CELLS = 2**16


@compiled
def _tag(cell: Any) -> Any:
    tag = np.int32(cell >> np.uint64(48))
    return tag if tag else np.int32(1)


@compiled
def _find(cell: Any, counts: Array, tags: Array) -> tuple[Any, Any]:
    """A cell's slot and count. One that has no slot yet gets that of the least visited cell within reach."""
    least = home = np.int64(cell % np.uint64(len(counts)))
    for way in range(WAYS):
        slot = (home + way) % len(counts)
        # A slot without a tag belongs to the first cell that is at home in it.
        if tags[slot] == _tag(cell) or (way == 0 and tags[slot] == 0):
            return slot, np.int64(counts[slot])
        least = slot if counts[slot] < counts[least] else least
    return least, np.int64(0)


@kernel
def count_visits(
    cells: Array, valid: Array, counts: Array, tags: Array, frozen: bool, slots: Array, earlier: Array
) -> None:
    """The visits to each of the ``cells (T, N)`` at ``earlier`` steps. ``slots`` is working space for one step."""
    for t in range(len(cells)):
        for env_index in members(len(slots)):
            slots[env_index], earlier[t, env_index] = _find(cells[t, env_index], counts, tags)
        if frozen:
            continue
        wait()
        for env_index in members(len(slots)):
            if valid[t, env_index] and earlier[t, env_index] == 0:
                counts[slots[env_index]] = tags[slots[env_index]] = 0
        wait()
        # Of the cells that want one slot in the same step, that with the largest tag gets it.
        for env_index in members(len(slots)):
            if valid[t, env_index]:
                raise_to(tags, slots[env_index], _tag(cells[t, env_index]))
        wait()
        for env_index in members(len(slots)):
            has_slot = tags[slots[env_index]] == _tag(cells[t, env_index])
            if valid[t, env_index] and has_slot and earlier[t, env_index] < LARGEST_COUNT:
                add_to(counts, slots[env_index], np.int32(1))
        wait()


@wide_kernel
def mark_visits(cells: Array, first: Array, valid: Array, episodes: Array, marks: Array, first_visits: Array) -> None:
    """Find each episode's ``first_visits`` to cells."""
    for t in range(len(cells)):
        for env_index in everyone(len(episodes)):
            if not valid[t, env_index]:
                continue
            if first[t, env_index]:
                episodes[env_index] += 1
            # A mark is of one cell in one episode, so the table never needs clearing.
            bits = mix(cells[t, env_index], episodes[env_index])
            slot, mark = np.int64(bits % np.uint64(marks.shape[1])), np.int32(bits >> np.uint64(33))
            first_visits[t, env_index] = marks[env_index, slot] != mark
            marks[env_index, slot] = mark


class EpisodeVisits:
    """Counts visits within each env's running episode, for a frozen circuit, whose own tables must not change."""

    def __init__(self) -> None:
        self._counts: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def __call__(self, cells: np.ndarray, steps: Steps) -> np.ndarray:
        """The earlier visits to each of the cells in its episode, shape ``(T, N)``."""
        earlier = np.zeros(cells.shape, np.int64)
        for t, env_index in np.argwhere(steps.valid).tolist():
            counts, cell = self._counts[env_index], int(cells[t, env_index])
            if steps.first[t, env_index] or len(counts) > MOST_FROZEN_CELLS:
                counts.clear()
            earlier[t, env_index] = counts[cell]
            counts[cell] += 1
        return earlier
