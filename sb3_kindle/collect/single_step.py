"""Steps one env, and reads what its wrappers or the following reset would discard."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_kindle.arrays import as_numpy, copied
from sb3_kindle.circuit.needs import HomeostaticVariable, NeedsReader, as_variables, stock_needs
from sb3_kindle.collect.env_layers import layers
from sb3_kindle.collect.views import StepProxy, replace_layer
from sb3_kindle.layout import Layout

type StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]

ATTRIBUTE = "homeostatic_variables"
INFO_PREFIX = "homeostatic/"
_VALID = np.ones(1, bool)


def find_declared_variables(env: gym.Env) -> tuple[int, list[HomeostaticVariable]]:
    """The depth of the layer whose observation an env's variables index, and the variables."""
    stack = list(layers(env))
    for depth, layer in enumerate(stack):
        if getattr(layer, ATTRIBUTE, None) is not None:
            return depth, as_variables(getattr(layer, ATTRIBUTE))
    return len(stack) - 1, list(stock_needs(stack[-1].spec))


def create_needs_reader(env: gym.Env) -> tuple[int, NeedsReader]:
    """The same depth, and a reader of that layer's observation."""
    depth, variables = find_declared_variables(env)
    space = list(layers(env))[depth].observation_space
    return depth, NeedsReader(variables, Layout(space, lenient=True))


def to_inner_variable(variable: HomeostaticVariable) -> HomeostaticVariable:
    """An *inner* variable is read at the layer that declares it, and passed out in ``info``."""
    return replace(variable, index=None, read=None, info_key=INFO_PREFIX + variable.name)


def select_inner_variables(variables: Sequence[HomeostaticVariable]) -> list[HomeostaticVariable]:
    return [variable for variable in variables if variable.info_key == INFO_PREFIX + variable.name]


def remove_inner_values(info: dict[Any, Any], variables: Sequence[HomeostaticVariable]) -> dict[Any, Any]:
    """A copy of an env's or a vector env's ``info`` without the values of the inner ``variables``."""
    keys = {f"{flag}{variable.info_key}" for variable in variables for flag in ("", "_")}
    return {key: value for key, value in info.items() if key not in keys}


class EnvStepper:
    """Adds the values of inner variables to each ``info``, and copies each episode's last observation and ``info``.

    The reset would overwrite those two in an env that reuses them.
    """

    def __init__(self) -> None:
        self._unwrapped: Any = None
        self._values: dict[str, float] = {}

    def step(self, env: gym.Env, variables: Sequence[HomeostaticVariable], action: Any) -> StepResult:
        """Step ``env``.

        :param variables: Inner variables, with the bands that all the envs of a vector env share.
        """
        if variables:
            observation, reward, terminated, truncated, info = self._create_view(env, variables).step(action)
            info = info | self._values
        else:
            observation, reward, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            observation = copied(observation)
            info = copied(info)
        return observation, reward, terminated, truncated, info

    def _create_view(self, env: gym.Env, variables: Sequence[HomeostaticVariable]) -> Any:
        if self._unwrapped is not env.unwrapped:
            self._depth, self._reader = create_needs_reader(env)
            self._unwrapped = env.unwrapped
        stack = list(layers(env))
        layer = stack[self._depth]
        return replace_layer(stack, self._depth, StepProxy(layer, partial(self._step_and_read, layer, variables)))

    def _step_and_read(self, layer: gym.Env, variables: Sequence[HomeostaticVariable], action: Any) -> StepResult:
        """Each value is moved so that it deviates from the shared band as far as it does from the env's own."""
        result = layer.step(action)
        arrays = [array[None] for array in self._reader.layout.split(as_numpy(result[0]))]
        values = self._reader(arrays, [result[4]], _VALID)[0].tolist()
        shared_bands = {variable.name: variable.band for variable in variables}
        for variable, value in zip(self._reader.variables, values, strict=True):
            if variable.name in shared_bands:
                band = variable.band
                shared = shared_bands[variable.name]
                self._values[INFO_PREFIX + variable.name] = value if band == shared else band.carry(value, shared)
        return result
