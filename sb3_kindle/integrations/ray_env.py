"""A VecEnv whose envs run in batches on Ray actors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, override

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_kindle import checks
from sb3_kindle.collect.worker import CALL_METHOD, VARIABLES_METHOD
from sb3_kindle.integrations.extras import require
from sb3_kindle.integrations.ray_worker import Worker
from sb3_kindle.wrappers import IntrinsicRewardWrapper

# Seconds that envs get to close themselves before their workers are ended, unless there is a timeout.
CLOSING_TIME = 10.0
# An actor that Ray restarted would come back without its envs, and a step that Ray retried could run twice.
NO_RECOVERY_BY_RAY = {"max_restarts": 0, "max_task_retries": 0}
WRAPPER_SWITCHES = ("activate", "freeze")


def _join(batches: Sequence[Any]) -> Any:
    """Batches of observations, as one."""
    if isinstance(batches[0], dict):
        return {key: _join([batch[key] for batch in batches]) for key in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(map(_join, zip(*batches, strict=True)))
    return np.concatenate(batches)


class RayVecEnv(VecEnv):
    """Steps envs on a running Ray cluster. It takes the place of ``SubprocVecEnv``, for any SB3 algorithm.

    A lost worker is replaced. Its envs report one step with no reward that truncates their episodes, and that has
    ``info["step_lost"]`` set because its action never ran. An exception from an env is raised, as in any VecEnv.

    :param env_fns: A function that makes each env, on its worker.
    :param n_workers: Actors, each of which steps its share of the envs in turn. By default one for each CPU of the
        cluster, and at most one for each env.
    :param timeout: Seconds after which a worker that has not answered counts as lost. None waits for ever.
    :param start_timeout: The same for making a worker's envs, and for resetting them all.
    :param max_restarts: Replacements of one worker with no step between them, after which the loss is raised.
        -1 sets no limit, as in Ray.
    :param actor_options: Ray's options for each actor, such as ``{"num_cpus": 1}``. A ``max_restarts`` among them
        is taken for the keyword above, since Ray itself never restarts a worker.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        n_workers: int | None = None,
        *,
        timeout: float | None = None,
        start_timeout: float = 300.0,
        max_restarts: int = 3,
        actor_options: dict[str, Any] | None = None,
    ) -> None:
        self._ray = ray = require("ray", "ray")
        if not ray.is_initialized():
            raise RuntimeError(
                'Ray is not running. Join a cluster with ray.init("auto"), or start one on this machine with '
                "sb3_kindle.integrations.ray_local.local_cluster()."
            )
        n_envs = checks.integer("len(env_fns)", len(env_fns), 1)
        if n_workers is None:
            n_workers = min(n_envs, max(int(ray.cluster_resources().get("CPU", 0)), 1))
        shares = np.array_split(range(n_envs), checks.integer("n_workers", n_workers, 1, n_envs))
        options = {"scheduling_strategy": "SPREAD"} | (actor_options or {})
        max_restarts = checks.integer("max_restarts", options.get("max_restarts", max_restarts), -1)
        settings = (
            options | NO_RECOVERY_BY_RAY,
            None if timeout is None else checks.number("timeout", timeout, 0, strict=True),
            checks.number("start_timeout", start_timeout, 0, strict=True),
            math.inf if max_restarts == -1 else max_restarts,
        )
        # These three have SubprocVecEnv's names, by which other code knows that the envs are in other processes.
        self.remotes = [Worker([env_fns[n] for n in share], share.tolist(), *settings) for share in shares]
        self.waiting = self.closed = False
        try:
            for worker in self.remotes:
                worker.wait_until_ready()
            super().__init__(n_envs, *self.remotes[0].spaces)
        except BaseException:
            self._kill()
            raise

    @property
    def n_lost_workers(self) -> int:
        """How often a worker has been lost."""
        return sum(worker.n_lost for worker in self.remotes)

    def _workers(self) -> list[Worker]:
        if self.closed:
            # Or the ended workers would be taken for lost, and replaced.
            raise RuntimeError("This RayVecEnv is closed. Make a new one.")
        return self.remotes

    @override
    def reset(self) -> VecEnvObs:
        for worker in self._workers():
            own = worker.env_indices
            worker.send_reset([self._seeds[n] for n in own], [self._options[n] for n in own])
        observations, reset_infos = zip(*(worker.receive_reset() for worker in self.remotes), strict=True)
        self.reset_infos, self.waiting = [info for batch in reset_infos for info in batch], False
        self._reset_seeds()
        self._reset_options()
        return _join(observations)

    @override
    def step_async(self, actions: np.ndarray) -> None:
        for worker in self._workers():
            worker.send_step(np.asarray(actions)[worker.env_indices])
        self.waiting = True

    @override
    def step_wait(self) -> VecEnvStepReturn:
        results = [worker.receive_step() for worker in self.remotes]
        observations, rewards, dones, infos, reset_infos = zip(*results, strict=True)
        self.reset_infos, self.waiting = [info for batch in reset_infos for info in batch], False
        # Wrappers change infos in place, and the workers' handles keep the latest.
        return _join(observations), _join(rewards), _join(dones), [dict(info) for batch in infos for info in batch]

    def _kill(self) -> None:
        for worker in self.remotes:
            worker.kill()

    @override
    def close(self) -> None:
        if not self.closed and self._ray.is_initialized():
            closing = [worker.ask("call", "close", (), {}) for worker in self.remotes]
            self._ray.wait(closing, num_returns=len(closing), timeout=self.remotes[0].timeout or CLOSING_TIME)
            self._kill()
        self.closed = True

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        """A method of each worker's whole batch."""
        for worker in self._workers():
            worker.send("call", method, arguments, {})
        return [worker.receive() for worker in self.remotes]

    def _call(
        self, method: str, indices: VecEnvIndices, args: Sequence[Any], kwargs: dict[str, Any], lasting: str | None
    ) -> list[Any]:
        """A method that takes ``indices``, with one answer for each of them.

        :param lasting: Names the change that the call makes, if a replacement needs it too.
        """
        chosen = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        asked = [(worker, own) for worker in self._workers() if (own := [n for n in chosen if n in worker.env_indices])]
        for worker, own in asked:
            worker.send("call", method, args, kwargs | {"indices": list(map(worker.env_indices.index, own))})
        answers: dict[int, Any] = {}
        for worker, own in asked:
            answers.update(zip(own, worker.receive() or [None] * len(own), strict=True))
            for position in map(worker.env_indices.index, own) if lasting else ():
                worker.remember((method, lasting, position), method, args, kwargs | {"indices": position})
        return [answers[n] for n in chosen]

    @override
    def get_images(self) -> Sequence[np.ndarray | None]:
        return [image for batch in self._call_all("get_images") for image in batch]

    @override
    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_all("has_attr", attr_name))

    @override
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call("get_attr", indices, (attr_name,), {}, lasting=None)

    @override
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call("set_attr", indices, (attr_name, value), {}, lasting=attr_name)

    @override
    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        lasting = args[0].lasting if method_name == CALL_METHOD else None
        if method_name == VARIABLES_METHOD:
            lasting = method_name
        if method_name in WRAPPER_SWITCHES and all(self.env_is_wrapped(IntrinsicRewardWrapper, indices)):
            lasting = method_name
        return self._call("env_method", indices, (method_name, *args), kwargs, lasting)

    @override
    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call("env_is_wrapped", indices, (wrapper_class,), {}, lasting=None)
