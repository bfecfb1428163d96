"""Finds an env's homeostatic variables: the user's, else the env's own, else those of the table of stock envs."""

import warnings
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor
from torch.utils.weak import WeakIdKeyDictionary

from sb3_kindle.circuit.needs import HomeostaticVariable, as_variables, stock_needs
from sb3_kindle.collect.access import AnyEnv, foreign_attribute, layers, on_each_env, own_attribute
from sb3_kindle.collect.single_step import ATTRIBUTE, create_needs_reader, find_declared_variables, to_inner_variable
from sb3_kindle.collect.vector_env import VectorEnvAdapter

# These leave observation and info as they are. Beneath any other, a need is read inside the env, which takes longer.
TRANSPARENT = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    Monitor,
    VecMonitor,
    VectorEnvAdapter,
)
_INNER_VARIABLES = WeakIdKeyDictionary()


def as_setting(homeostasis: Any) -> str | list[HomeostaticVariable]:
    """``"auto"``, or the user's variables."""
    if isinstance(homeostasis, str) and homeostasis == "auto":
        return "auto"
    return [replace(variable, stock=False) if variable.stock else variable for variable in as_variables(homeostasis)]


def _is_transparent(env: AnyEnv, depth: int) -> bool:
    return all(type(layer) in TRANSPARENT for layer in list(layers(env))[:depth])


def _survey(env: gym.Env) -> tuple[list[HomeostaticVariable], bool]:
    """The variables, and whether they can be read from outside. A ``read`` may use the env, so it stays there."""
    depth, variables = find_declared_variables(env)
    from_outside = _is_transparent(env, depth) and all(variable.read is None for variable in variables)
    return variables if from_outside else list(map(to_inner_variable, variables)), from_outside


def _check_indices(env: gym.Env) -> None:
    create_needs_reader(env)


# Only for unpickling: a StepTap in a file of format 3 or earlier may refer to this name, and no longer calls it.
_read_inside = _check_indices


def get_inner_variables(env: AnyEnv) -> list[HomeostaticVariable]:
    """The inner variables that :func:`find_variables` has returned for ``env``."""
    return _INNER_VARIABLES.get(env, [])


def find_variables(homeostasis: Any, env: AnyEnv) -> list[HomeostaticVariable]:
    """The variables for an env, in a form that can be read from what an ``EnvStepper`` returns.

    :param homeostasis: ``"auto"``, or the user's own list.
    """
    if isinstance(setting := as_setting(homeostasis), list):
        return setting
    declared_for_all = not isinstance(env, gym.Env) and own_attribute(env, ATTRIBUTE) is not None
    if declared_for_all or not (surveys := on_each_env(env, _survey)):
        return _variables_of_batch(env)
    variables, _ = surveys[0]
    if len(names := {tuple(variable.name for variable in found) for found, _ in surveys}) > 1:
        raise ValueError(f"The envs declare different homeostatic variables, {sorted(names)}. Give all the same names.")
    plain = isinstance(env, gym.Env) or _is_transparent(env, depth=-1)
    if not variables or (plain and all(survey == (variables, True) for survey in surveys)):
        return variables
    on_each_env(env, _check_indices)
    _INNER_VARIABLES[env] = list(map(to_inner_variable, variables))
    return list(_INNER_VARIABLES[env])


def _variables_of_batch(env: AnyEnv) -> list[HomeostaticVariable]:
    """Those of a vector env as a whole, which has no place where a need could be read inside."""
    declared = foreign_attribute(env, ATTRIBUTE)
    variables = as_variables(stock_needs(foreign_attribute(env, "spec")) if declared is None else declared)
    stack = [layer for layer in layers(env) if not isinstance(layer, VectorEnvAdapter)]
    owner = next((number for number, layer in enumerate(stack) if ATTRIBUTE in dir(layer)), len(stack) - 1)
    shapes = {getattr(layer, "single_observation_space", layer.observation_space).shape for layer in stack[: owner + 1]}
    changed = len(shapes) > 1 or any(isinstance(layer, gym.vector.VectorObservationWrapper) for layer in stack[:owner])
    if changed and (misplaced := [variable.name for variable in variables if variable.index is not None]):
        warnings.warn(
            f"The homeostatic variables {misplaced} are not used, because a wrapper changes the observation that they "
            "point into. Pass homeostasis=[...] to say where they are now, or homeostasis=[] to do without.",
            stacklevel=2,
        )
        return [variable for variable in variables if variable.index is None]
    return variables
