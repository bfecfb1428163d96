"""Envs so small that the right answer is known."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_kindle import Drive


class Noise(gym.Env):
    """Random observations of any space. It refuses an action outside its space, and keeps those that it took."""

    def __init__(self, observation_space=None, action_space=None, lengths=(7,), truncates=False):
        self.observation_space = deepcopy(spaces.Box(-1, 1, (3,)) if observation_space is None else observation_space)
        self.action_space = deepcopy(spaces.Discrete(3) if action_space is None else action_space)
        self.lengths, self.truncates = lengths, truncates
        self.episode, self.time, self.taken = -1, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.taken.append(np.copy(action))
        self.time += 1
        done = self.time == self.lengths[self.episode % len(self.lengths)]
        reward = float(self.np_random.normal())
        return self.observation_space.sample(), reward, done and not self.truncates, done and self.truncates, {}


class Counter(gym.Env):
    """Resets to 1000, then counts 0..5 and ends."""

    TRANSITIONS = frozenset({(1000, 0), (0, 1), (1, 2), (2, 3), (3, 4), (4, 5)})

    def __init__(self, terminates=True, truncates=False):
        self.observation_space, self.action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)
        self.terminates, self.truncates = terminates, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = -1
        return np.float32([1000]), {}

    def step(self, action):
        self.count += 1
        done = self.count == 5
        return np.float32([self.count]), 1.0, done and self.terminates, done and self.truncates, {"count": self.count}


class Quiz(gym.Env):
    """One-step episodes that show one of some observations, and pay 1 for its answer."""

    def __init__(self, observation_space, questions, answers):
        self.observation_space, self.action_space = observation_space, spaces.Discrete(max(answers) + 1)
        self.questions, self.answers = questions, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = int(self.np_random.integers(len(self.questions)))
        return self.questions[self.asked], {}

    def step(self, action):
        return self.questions[self.asked], float(action == self.answers[self.asked]), True, False, {}


class Misery(gym.Env):
    """Every step hurts, and action 0 ends the episode."""

    homeostatic_variables = ({"name": "pain", "target": 0, "tolerance": 0.1, "scale": 1, "index": 0},)

    def __init__(self, varies):
        self.observation_space, self.action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)
        self.varies = varies

    def _pain(self):
        return np.float32([self.np_random.uniform(0.2, 2) if self.varies else 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pain = self._pain()
        return self.pain, {}

    def step(self, action):
        # Quitting keeps the pain that the agent sees, so that it can pick a good moment.
        self.pain = self._pain() if action else self.pain
        return self.pain, 0.0, bool(action == 0), False, {}


class Masked(Noise):
    """Allows a new random set of actions at each step, and refuses any other."""

    def __init__(self, action_space=None):
        super().__init__(action_space=action_space or spaces.Discrete(5))
        self.sizes = np.ravel(getattr(self.action_space, "nvec", None) if self.action_space.shape else 5)

    def _draw(self):
        self.legal = [self.np_random.permutation(size) < 2 for size in self.sizes]

    def reset(self, **keywords):
        result = super().reset(**keywords)
        self._draw()
        return result

    def step(self, action):
        assert all(legal[choice] for legal, choice in zip(self.legal, np.ravel(action), strict=True)), "illegal"
        self._draw()
        return super().step(action)

    def action_masks(self):
        return np.concatenate(self.legal)


class Glitch(gym.Wrapper):
    """Reports ``info["level"] = 0``, and once puts a value into the observation, the reward or that level."""

    def __init__(self, env, field=None, value=np.nan, at=5):
        super().__init__(env)
        self.field, self.value, self.at, self.steps = field, value, at, 0

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        field = self.field if self.steps == self.at else None
        if field == "interrupt":
            raise KeyboardInterrupt
        if field == "observation":
            observation = observation.copy()
            observation[-1] = self.value
        info = info | {"level": self.value if field == "level" else 0.0}
        return observation, self.value if field == "reward" else reward, terminated, truncated, info


class Tally(Drive):
    """A drive with a memory: its value is the number of steps that it has seen, in hundreds."""

    name = "tally"

    def setup(self, observation_space, rng):
        self.seen = 0

    def read(self, steps):
        counts = self.seen + np.cumsum(steps.valid).reshape(steps.valid.shape)
        self.seen = int(counts[-1, -1])
        return counts / 100


class Parity(gym.Env):
    """Shows ±1 in some unit and from some offset, and pays 1 for naming the sign. Episodes last 10 steps."""

    def __init__(self, unit=1.0, offset=0.0):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)
        self.unit, self.offset = unit, offset

    def _show(self):
        self.positive = int(self.np_random.integers(2))
        return np.float32([(2 * self.positive - 1) * self.unit + self.offset])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show(), {}

    def step(self, action):
        self.time, reward = self.time + 1, float(action == self.positive)
        return self._show(), reward, False, self.time == 10, {}
