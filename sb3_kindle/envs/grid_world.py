"""A world with one bodily need and no task."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle.envs.tiles import TileEnv

SIZE = 5
FOOD = ((0, 3), (2, 1), (4, 4))
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
HUNGER = 0.05
MEAL = 0.3


class GridWorld(TileEnv):
    """A 5×5 grid with lasting food on three cells. It has no reward and no death.

    Actions move up, down, left and right. Energy starts at 1, falls by 0.05 a step and rises by 0.3 on food,
    within 0..1. The observation is the position, one-hot, then the energy.
    """

    homeostatic_variables = ({"name": "energy", "target": 0.6, "tolerance": 0.3, "info_key": "energy"},)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(0.0, 1.0, (SIZE * SIZE + 1,), np.float32)
        self.action_space = spaces.Discrete(len(MOVES))
        self.position = (0, 0)
        self.energy = 1.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = divmod(int(self.np_random.integers(SIZE * SIZE)), SIZE)
        self.energy = 1.0
        return self._observe(), {"energy": self.energy}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        row, column = (min(max(at + by, 0), SIZE - 1) for at, by in zip(self.position, MOVES[action], strict=True))
        self.position = (row, column)
        # Rounded, or sums of 0.05 would land a hair outside the comfort band's edges.
        self.energy = min(max(round(self.energy - HUNGER + MEAL * (self.position in FOOD), 6), 0.0), 1.0)
        return self._observe(), 0.0, False, False, {"energy": self.energy}

    def _observe(self) -> np.ndarray:
        observation = np.zeros(SIZE * SIZE + 1, np.float32)
        observation[self.position[0] * SIZE + self.position[1]] = 1.0
        observation[-1] = self.energy
        return observation

    def tiles(self) -> list[str]:
        marks = dict.fromkeys(FOOD, "*") | {self.position: "@"}
        board = ["".join(marks.get((row, column), ".") for column in range(SIZE)) for row in range(SIZE)]
        return [*board, ("=" * round(self.energy * SIZE)).ljust(SIZE, ".")]
