"""The base of the built-in envs: a board of tiles, drawn as text or as pixels."""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_kindle import checks

TILE_PIXELS = 32
COLOURS = {
    ".": (235, 235, 235),  # empty
    "@": (230, 90, 30),  # agent
    "*": (70, 160, 80),  # food or apple
    "=": (60, 120, 200),  # energy
    "k": (230, 190, 40),  # key
    "D": (110, 70, 40),  # door
}


class TileEnv(gym.Env[np.ndarray, Any]):
    """An env whose state can be shown as rows of tiles."""

    metadata: dict[str, Any] = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = checks.choice("render_mode", render_mode, [None, *self.metadata["render_modes"]])

    @abstractmethod
    def tiles(self) -> list[str]:
        """The board, as rows of equal length."""

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self.render_mode == "ansi":
            return "\n".join(self.tiles())
        board = np.array([[COLOURS[tile] for tile in row] for row in self.tiles()], dtype=np.uint8)
        return board.repeat(TILE_PIXELS, axis=0).repeat(TILE_PIXELS, axis=1)
