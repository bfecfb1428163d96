"""Envs that each put one claim to the test."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


class ConstantReward(gym.RewardWrapper):
    """Pays 1 a step: what any always-positive bonus amounts to."""

    def reward(self, reward: Any) -> float:
        return 1.0


class ConstantRewards(VecEnvWrapper):
    """The same for an env that exists only as a vector env."""

    def reset(self) -> np.ndarray:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, np.ones_like(rewards), dones, infos


class ShuffledValues(VecEnvWrapper):
    """Shows a vector's values in another, fixed order. They must all have the same bounds."""

    def reset(self) -> np.ndarray:
        self.order = np.random.default_rng(0).permutation(self.observation_space.shape[0])
        return self.venv.reset()[:, self.order]

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for env_index in dones.nonzero()[0]:
            infos[env_index]["terminal_observation"] = infos[env_index]["terminal_observation"][self.order]
        return observations[:, self.order], rewards, dones, infos


class ScaledReward(gym.wrappers.TransformReward):
    def __init__(self, env: gym.Env, factor: float) -> None:
        super().__init__(env, lambda reward: factor * reward)


class EpisodeMean(gym.Wrapper):
    """Gives ``info["mean"]``: the mean of a key of ``info`` over the episode, or the share of its steps in a band."""

    def __init__(self, env: gym.Env, key: str, band: tuple[float, float] | None = None) -> None:
        super().__init__(env)
        self.key, self.band = key, band

    def reset(self, **keywords: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.total = self.steps = 0
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Step:
        *outcome, info = self.env.step(action)
        self.total += self.band[0] <= info[self.key] <= self.band[1] if self.band else info[self.key]
        self.steps += 1
        return *outcome, info | {"mean": self.total / self.steps}


class NoisyTV(gym.Wrapper):
    """Adds an action that does nothing in the world but show four values of noise. They are 0 otherwise.

    :param idle: The env's own action that is taken meanwhile.
    """

    def __init__(self, env: gym.Env, idle: int) -> None:
        super().__init__(env)
        self.idle, inner = idle, spaces.flatten_space(env.observation_space)
        self.action_space = spaces.Discrete(env.action_space.n + 1)
        self.observation_space = spaces.Box(
            np.float32(np.r_[inner.low, [-1] * 4]), np.float32(np.r_[inner.high, [1] * 4])
        )

    def _shown(self, observation: np.ndarray, watching: bool) -> np.ndarray:
        return np.float32(np.r_[observation.ravel(), self.np_random.uniform(-1, 1, 4) * watching])

    def reset(self, **keywords: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**keywords)
        return self._shown(observation, False), info

    def step(self, action: int) -> Step:
        watching = action == self.action_space.n - 1
        observation, *rest = self.env.step(self.idle if watching else action)
        return self._shown(observation, watching), *rest


class Maze(gym.Env):
    """One fixed maze of ``rooms``² rooms and no loops, entered at a corner. It shows row and column, one-hot.

    ``info["seen"]`` has a flag for each cell, which is set if this env has ever been there.
    """

    def __init__(self, rooms: int = 12) -> None:
        self.size = 2 * rooms - 1
        self.observation_space = spaces.Box(0.0, 1.0, (2 * self.size,))
        self.action_space = spaces.Discrete(len(MOVES))
        rng, self.open, path = np.random.default_rng(0), {(0, 0)}, [(0, 0)]
        while path:
            row, column = path[-1]
            ways = [(row + 2 * down, column + 2 * right) for down, right in MOVES]
            ways = [way for way in ways if way not in self.open and min(way) >= 0 and max(way) < self.size]
            if not ways:
                path.pop()
                continue
            path.append(way := ways[rng.integers(len(ways))])
            self.open |= {way, ((row + way[0]) // 2, (column + way[1]) // 2)}
        self.position, self.seen = (0, 0), dict.fromkeys(sorted(self.open), False)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = (0, 0)
        return self._observe(), {}

    def step(self, action: int) -> Step:
        wanted = (self.position[0] + MOVES[action][0], self.position[1] + MOVES[action][1])
        self.position = wanted if wanted in self.open else self.position
        self.seen[self.position] = True
        return self._observe(), 0.0, False, False, {"seen": list(self.seen.values())}

    def _observe(self) -> np.ndarray:
        return np.eye(self.size, dtype=np.float32)[list(self.position)].ravel()


def coverage(seen: list[list[bool]]) -> float:
    """The share of the maze that any of some envs has seen."""
    return float(np.any(seen, axis=0).mean())


class Sowing(gym.Env):
    """A delayed task unlike KeyToDoor: the right action depends on a cue, and comes at no fixed time.

    At a random one of the first ten steps the soil shows one of three kinds, and the action of that number sows it.
    The harvest, worth 1, comes 25 to 35 steps later, in the middle of the episode. At each other step the weather
    pays N(0, 0.5²), whatever the agent does. The observation is the kind of soil, a harvest flag and the time.
    """

    LENGTH = 50

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0.0, 1.0, (5,))
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.sowing, self.soil, delay = self.np_random.integers([0, 0, 25], [10, 3, 36])
        self.harvest, self.time, self.sown = self.sowing + delay, 0, False
        return self._observe(), {}

    def step(self, action: int) -> Step:
        self.sown |= bool(self.time == self.sowing and action == self.soil)
        reward = float(self.sown) if self.time == self.harvest else 0.5 * self.np_random.normal()
        self.time += 1
        return self._observe(), reward, self.time == self.LENGTH, False, {"is_success": self.sown}

    def _observe(self) -> np.ndarray:
        soil = (np.arange(3) == self.soil) & (self.time == self.sowing)
        return np.float32([*soil, self.time == self.harvest, self.time / self.LENGTH])


class Replayed(gym.Env):
    """A recording of noise that never ends and takes next to no time, for timing what is wrapped round it."""

    NEEDS = tuple({"name": f"value{n}", "target": 0, "tolerance": 1, "index": n} for n in (0, 2))

    def __init__(self, size: int = 4) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = spaces.Discrete(2)
        self.recording = np.random.default_rng(0).standard_normal((4096, size), np.float32)
        self.time = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self.recording[0], {}

    def step(self, action: int) -> Step:
        self.time += 1
        return self.recording[self.time % len(self.recording)], 0.0, False, False, {}


class Frames(Replayed):
    """The same with Atari's stacked frames and 18 buttons."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.action_space = spaces.Discrete(18)
        self.recording = np.random.default_rng(0).integers(256, size=(64, 4, 84, 84), dtype=np.uint8)


gym.register("Benchmark/Maze-v0", Maze, max_episode_steps=400)
gym.register("Benchmark/Sowing-v0", Sowing)
gym.register("Benchmark/MinAtar-v0", "minatar.gym:BaseEnv")
