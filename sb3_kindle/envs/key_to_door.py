"""A task whose reward comes long after its cause."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle import checks
from sb3_kindle.envs.tiles import TileEnv

KEY_STEP = 2
TAKE_KEY = 1
EAT_APPLE = 2
MAX_LENGTH = 10_000


class KeyToDoor(TileEnv):
    """Take a key at step 2, and be paid 1 for it at the last step, after many noisy distractions.

    Action 1 takes the key, which is not shown afterwards. Half of the steps between key and door offer an apple,
    worth ``1 + N(0, 1)`` to action 2. The observation is the share of time gone, flags for key, apple and door,
    and four values of noise. The last step's ``info["is_success"]`` tells whether the key was taken.

    :param length: Steps in an episode.
    """

    def __init__(self, length: int = 20, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.length = checks.integer("length", length, KEY_STEP + 2, MAX_LENGTH)
        self.observation_space = spaces.Box(np.array([0] * 4 + [-1] * 4, np.float32), 1.0)
        self.action_space = spaces.Discrete(4)
        self.time, self.has_key, self.apple = 0, False, False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.has_key, self.apple = 0, False, False
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.time == KEY_STEP:
            self.has_key = bool(action == TAKE_KEY)
        reward = 1.0 + self.np_random.normal() if self.apple and action == EAT_APPLE else 0.0
        self.time += 1
        self.apple = KEY_STEP < self.time < self.length - 1 and self.np_random.random() < 0.5
        if self.time == self.length:
            return self._observe(), float(self.has_key), True, False, {"is_success": self.has_key}
        return self._observe(), reward, False, False, {}

    def _observe(self) -> np.ndarray:
        signs = (self.time / self.length, self.time == KEY_STEP, self.apple, self.time == self.length - 1)
        return np.array([*signs, *self.np_random.uniform(-1, 1, 4)], np.float32)

    def tiles(self) -> list[str]:
        marks = {KEY_STEP: "." if self.has_key else "k", self.time: "*" if self.apple else ".", self.length - 1: "D"}
        track = "".join("@" if step == self.time else "." for step in range(self.length))
        return ["".join(marks.get(step, ".") for step in range(self.length)), track]
