"""A cost-minimisation task: a heat pump and a battery in a house, under a time-of-use tariff."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEP_HOURS = 0.5
EPISODE_STEPS = 96
BATTERY_KWH = 10.0


def get_price(hour: float) -> float:
    """The cost of 1 kWh."""
    if hour % 24 < 6:
        return 0.08
    return 0.45 if 16 <= hour % 24 < 21 else 0.20


class Heating(gym.Env):
    """Keep the air between 20 °C (16 °C while nobody is at home) and 23 °C, at the lowest cost.

    The actions are the heat pump's power and the battery's. The reward is ``offset - scale * cost``.
    ``info["score"]`` is minus the mean cost of 96 steps, in the episode so far. Random actions score about -48.
    """

    def __init__(self, scale: float = 1.0, offset: float = 0.0) -> None:
        self.scale = scale
        self.offset = offset
        self.observation_space = spaces.Box(-np.inf, np.inf, (10,))
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.air_temperature = self.np_random.uniform(19, 22)
        self.wall_temperature = self.air_temperature
        self.stored_kwh = self.np_random.uniform(0, 5)
        self.climate = self.np_random.uniform(0, 10)
        self.peak_solar_kw = self.np_random.uniform(0.4, 2)
        self.weather = 0.0
        self.step_count = 0
        self.total_cost = 0.0
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        hour = self.step_count * STEP_HOURS % 24
        self.price = get_price(hour)
        self.outdoor_temperature = self.climate + self.weather + 4 * math.sin(math.tau * (hour - 9) / 24)
        self.solar_kw = self.peak_solar_kw * math.sin(math.pi * (hour - 7) / 10) if 7 <= hour <= 17 else 0.0
        self.is_occupied = not 8 <= hour < 17
        temperatures = [self.air_temperature, self.wall_temperature, self.outdoor_temperature]
        supply = [self.stored_kwh, self.price, get_price(hour + 2), self.solar_kw]
        clock = [math.sin(math.tau * hour / 24), math.cos(math.tau * hour / 24)]
        return np.float32([*temperatures, *supply, self.is_occupied, *clock])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        pump_kw = 4 * max(float(action[0]), 0.0)
        stored_kwh = min(max(self.stored_kwh + 3 * STEP_HOURS * float(action[1]), 0.0), BATTERY_KWH)
        charging_kw = (stored_kwh - self.stored_kwh) / STEP_HOURS
        self.stored_kwh = stored_kwh

        from_walls = 0.8 * (self.wall_temperature - self.air_temperature)
        from_outdoors = 0.22 * (self.outdoor_temperature - self.air_temperature) + 0.5 * self.solar_kw
        from_pump = (2.5 + 0.05 * self.outdoor_temperature) * pump_kw
        self.air_temperature += STEP_HOURS * (from_walls + from_outdoors + from_pump) / 2.5
        self.wall_temperature -= STEP_HOURS * from_walls / 12

        bought_kw = 0.4 + pump_kw + charging_kw + 0.05 * abs(charging_kw) - self.solar_kw
        lowest_temperature = 20 if self.is_occupied else 16
        discomfort = max(lowest_temperature - self.air_temperature, self.air_temperature - 23, 0.0)
        cost = STEP_HOURS * self.price * max(bought_kw, 0.0) + 0.3 * discomfort

        self.total_cost += cost
        self.step_count += 1
        self.weather = 0.9 * self.weather + 0.3 * self.np_random.normal()
        info = {"score": -self.total_cost * EPISODE_STEPS / self.step_count}
        return self._observe(), self.offset - self.scale * cost, False, False, info


gym.register("Benchmark/Heating-v0", Heating, max_episode_steps=EPISODE_STEPS)
gym.register("Benchmark/EndlessHeating-v0", Heating)
