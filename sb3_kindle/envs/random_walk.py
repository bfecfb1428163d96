"""The simplest world to predict."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle.envs.tiles import TileEnv

LENGTH = 10


class RandomWalk(TileEnv):
    """A line of ten cells, observed one-hot. Action 0 moves left and action 1 right. It has no reward."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(0.0, 1.0, (LENGTH,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.position = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(LENGTH))
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position = min(max(self.position + (1 if action else -1), 0), LENGTH - 1)
        return self._observe(), 0.0, False, False, {}

    def _observe(self) -> np.ndarray:
        return (np.arange(LENGTH) == self.position).astype(np.float32)

    def tiles(self) -> list[str]:
        return ["".join("@" if cell == self.position else "." for cell in range(LENGTH))]
