"""Has each single env of a vector env stepped by an :class:`EnvStepper`, in this process or in its worker."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from sb3_kindle.circuit.needs import HomeostaticVariable
from sb3_kindle.collect.access import connect_workers, has_workers
from sb3_kindle.collect.env_layers import AnyEnv, get_local_envs, layers
from sb3_kindle.collect.single_step import EnvStepper
from sb3_kindle.collect.views import ProxyList, StepProxy, create_view, replace_layer
from sb3_kindle.collect.worker import VARIABLES_METHOD


class BatchStepper:
    """Holds the steppers of the envs in this process, and configures those in workers."""

    def __init__(self) -> None:
        self._steppers: defaultdict[int, EnvStepper] = defaultdict(EnvStepper)
        self._sent_variables: Sequence[HomeostaticVariable] | None = None

    def prepare_step(self, env: AnyEnv, variables: Sequence[HomeostaticVariable]) -> Any:
        """The object on which to call the next ``step`` of ``env``.

        :param variables: The inner variables, whose values that step adds to each ``info``.
        """
        stack = list(layers(env))
        base = stack[-1]
        envs = get_local_envs(base)
        if envs:
            steps = [partial(self._steppers[index].step, single, variables) for index, single in enumerate(envs)]
            proxies = ProxyList(envs, list(map(StepProxy, envs, steps)))
            return replace_layer(stack, len(stack) - 1, create_view(base, "envs", proxies))
        if variables != self._sent_variables and has_workers(base):
            call = connect_workers(base)
            if variables:  # an empty list would stop the values for another model or wrapper of the same workers
                call(VARIABLES_METHOD, variables)
            self._sent_variables = variables
        return env
