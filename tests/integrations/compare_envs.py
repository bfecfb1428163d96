"""Envs whose scores are known, and which fail on demand. Workers import this module for their ids."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Wage(gym.Env):
    """Pays ``wage`` for each of five steps, whatever is done. It shows a value that rises with its own step count.

    :param fault: What happens at step 200, as long as the file ``trigger`` exists.
    """

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, wage=1.0, fault=None, trigger=None, length=5):
        self.wage, self.fault, self.trigger, self.length, self.age = wage, fault, trigger, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([self.age]), {}

    def step(self, action):
        self.time, self.age = self.time + 1, self.age + 1
        if self.age == 200 and self.fault and Path(self.trigger).exists():
            getattr(self, self.fault)()
        return np.float32([self.age]), self.wage, self.time == self.length, False, {"depth": 7}

    def jam(self):
        raise RuntimeError("The wheel is jammed.")

    def crash(self):
        os._exit(1)

    def interrupt(self):
        Path(self.trigger).write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)


def as_dict(env):
    space = spaces.Dict({"age": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda value: {"age": value}, space)


class Gate(Wage):
    """Allows the two actions in turn, and pays for legal ones alone."""

    def action_masks(self):
        return np.arange(2) == self.time % 2

    def step(self, action):
        self.wage = float(self.action_masks()[action])
        return super().step(action)


class Raise(Wage):
    """Pays each step of its n-th episode n."""

    def step(self, action):
        self.wage = self.age // self.length + 1
        return super().step(action)


gym.register("Raise-v0", Raise)
gym.register("Raises-v0", vector_entry_point=lambda num_envs: gym.make_vec("Raise-v0", num_envs))
gym.register("Wage-v0", Wage)
gym.register("Gate-v0", Gate)
