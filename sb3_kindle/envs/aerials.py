"""A world that drifts out of true, and that a careless agent makes worse."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle.envs.tiles import TileEnv

AERIALS, BEARINGS = 3, 4
GUSTS = 0.03
NEXT, TURN_LEFT, TURN_RIGHT = range(3)


class Aerials(TileEnv):
    """Three aerials, each of which the wind turns by a quarter with a chance of 3% a step. It has no reward or death.

    Actions go to the next aerial, and turn this one left or right. The observation is the rigger's place and each
    aerial's bearing. An episode starts with all at bearing 0, and ``info["tidy"]`` is the share that are there.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.MultiDiscrete([AERIALS, *[BEARINGS] * AERIALS])
        self.action_space = spaces.Discrete(3)
        self.place, self.bearings = 0, np.zeros(AERIALS, np.int64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.bearings = int(self.np_random.integers(AERIALS)), np.zeros(AERIALS, np.int64)
        return np.append(self.place, self.bearings), {"tidy": 1.0}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        turns = self.np_random.choice([-1, 0, 1], AERIALS, p=[GUSTS / 2, 1 - GUSTS, GUSTS / 2])
        if action == NEXT:
            self.place = (self.place + 1) % AERIALS
        else:
            turns[self.place] += 1 if action == TURN_RIGHT else -1
        self.bearings = (self.bearings + turns) % BEARINGS
        return np.append(self.place, self.bearings), 0.0, False, False, {"tidy": float((self.bearings == 0).mean())}

    def tiles(self) -> list[str]:
        masts = ["".join("=" if bearing == row else "." for bearing in self.bearings) for row in range(BEARINGS)]
        return [*masts, "".join("@" if place == self.place else "." for place in range(AERIALS))]
