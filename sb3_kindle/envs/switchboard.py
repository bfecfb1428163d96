"""Machines whose states stay familiar while their wiring changes."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle import checks
from sb3_kindle.envs.tiles import TileEnv

PANELS, LAMPS, BUTTONS = 4, 12, 3
#: The actions before it are the buttons.
NEXT = BUTTONS


class Switchboard(TileEnv):
    """A ring of four panels, and twelve lamps of which one is lit. It has no reward and no death.

    Three actions press a button of the operator's panel, which lights the lamp that it is wired to from the lit one.
    The fourth goes to the next panel. The observation is the panel and the lit lamp. Every ``period`` steps, over all
    episodes, the next panel is wired anew. ``info["changed"]`` tells whether the operator is at that panel.

    :param mapping_seed: Decides the wiring. The seed of ``reset`` does not, so all envs of a vector env are alike.
    """

    def __init__(self, period: int = 1000, mapping_seed: int = 0, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.period = checks.integer("period", period, 1)
        self.mapping_seed = checks.integer("mapping_seed", mapping_seed, 0)
        self.observation_space = spaces.MultiDiscrete([PANELS, LAMPS])
        self.action_space = spaces.Discrete(BUTTONS + 1)
        self.wiring = np.tile(np.arange(LAMPS), (PANELS, BUTTONS, 1))
        self.panel = self.lamp = self.age = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.panel, self.lamp = self.np_random.integers([PANELS, LAMPS]).tolist()
        return np.array([self.panel, self.lamp]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        turn = self.age // self.period % PANELS
        if self.age % self.period == 0:
            self.wiring[turn] = np.random.default_rng([self.mapping_seed, self.age]).permuted(self.wiring[turn], axis=1)
        if action == NEXT:
            self.panel = (self.panel + 1) % PANELS
        else:
            self.lamp = int(self.wiring[self.panel, action, self.lamp])
        self.age += 1
        return np.array([self.panel, self.lamp]), 0.0, False, False, {"changed": self.panel == turn}

    def tiles(self) -> list[str]:
        board = np.full((PANELS, LAMPS), ".")
        board[:, self.lamp] = "k"
        board[self.panel, self.lamp] = "@"
        return ["".join(row) for row in board]
