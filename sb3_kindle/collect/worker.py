"""Kindle's side of an env that runs in a worker process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium as gym

from sb3_kindle.circuit.needs import HomeostaticVariable
from sb3_kindle.collect.call_stack import wrap_worker_env
from sb3_kindle.collect.single_step import EnvStepper, StepResult
from sb3_kindle.collect.views import StepProxy

CALL_METHOD = "run_kindle_call"
VARIABLES_METHOD = "set_kindle_variables"


@dataclass(frozen=True)
class RemoteCall:
    """A pickled function of one env.

    :param lasting: Names a call that changes the env. A worker that replaces a lost one has to run it again.
    """

    function: bytes
    lasting: str | None = None


class WorkerEnv(StepProxy):
    """What a worker's loop holds instead of its env. It adds two methods that ``env_method`` can call."""

    __slots__ = ("_inner_variables", "_stepper")
    _inner_variables: list[HomeostaticVariable]
    _stepper: EnvStepper

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env, self._step_env)
        object.__setattr__(self, "_inner_variables", [])
        object.__setattr__(self, "_stepper", EnvStepper())

    def _step_env(self, action: Any) -> StepResult:
        return self._stepper.step(self.target_env, self._inner_variables, action)

    def has_wrapper_attr(self, name: str) -> bool:
        return name in (CALL_METHOD, VARIABLES_METHOD) or self.target_env.has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        if name in (CALL_METHOD, VARIABLES_METHOD, "has_wrapper_attr"):
            return getattr(self, name)
        return self.target_env.get_wrapper_attr(name)

    def set_kindle_variables(self, variables: Sequence[HomeostaticVariable]) -> None:
        self._inner_variables[:] = variables

    def run_kindle_call(self, call: RemoteCall) -> bytes:
        """The pickled result or error. An exception, or a result that cannot be pickled, would end the worker."""
        try:
            return cloudpickle.dumps(cloudpickle.loads(call.function)(self.target_env))
        except Exception as error:
            return cloudpickle.dumps(ValueError(f"In an env's own process: {type(error).__name__}: {error}"))


def _install_worker_env() -> str:
    wrap_worker_env(lambda env: env if type(env) is WorkerEnv else WorkerEnv(env))
    return CALL_METHOD


class WorkerEnvInstaller:
    """A worker that unpickles this puts a :class:`WorkerEnv` round its env, and receives ``CALL_METHOD``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_worker_env, ()
