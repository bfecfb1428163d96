"""One batch of envs on a Ray actor, and the handle that replaces that actor when it is lost."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_kindle.collect.worker import WorkerEnv
from sb3_kindle.integrations.extras import require

# These say how an episode ended, so they must not be repeated in another step's info.
ABOUT_AN_ENDING = ("episode", "is_success", "terminal_observation")


class Batch:
    """The actor."""

    def serve(self, request: bytes) -> bytes:
        """Run one of the other methods.

        Ray passes bytes on as they are. Its own serialiser is slow for small arrays and makes them read-only, while
        some envs and wrappers change them in place.
        """
        method, arguments = cloudpickle.loads(request)
        return cloudpickle.dumps(getattr(self, method)(*arguments))

    def start(self, env_fns: Sequence[Callable[[], gym.Env]]) -> tuple[gym.Space, gym.Space]:
        # Ray would report an error in a constructor as the actor's death.
        self.env = DummyVecEnv(list(env_fns))
        self.env.envs = [cast(gym.Env, WorkerEnv(env)) for env in self.env.envs]
        return self.env.observation_space, self.env.action_space

    def reset(self, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[Any, list[dict[str, Any]]]:
        self.env._seeds, self.env._options = seeds, options
        return self.env.reset(), self.env.reset_infos

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        return *self.env.step(actions), self.env.reset_infos

    def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return getattr(self.env, method)(*arguments, **keywords)


class WorkerLostError(RuntimeError):
    """A worker died, could not be reached, or did not answer in time."""


class Worker:
    """The learner's side of a :class:`Batch`. The keywords are those of ``RayVecEnv``.

    :param env_indices: The indices of its envs in the whole VecEnv.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        env_indices: list[int],
        actor_options: dict[str, Any],
        timeout: float | None,
        start_timeout: float,
        max_restarts: float,
    ) -> None:
        self._ray = require("ray", "ray")
        self.env_fns, self.env_indices = env_fns, env_indices
        self.timeout, self.start_timeout, self.max_restarts = timeout, start_timeout, max_restarts
        self._actor_class = self._ray.remote(Batch).options(**actor_options)
        #: The calls that have changed its envs for good, the latest under each key. A replacement gets them too.
        self._lasting: dict[Any, tuple[str, Sequence[Any], dict[str, Any]]] = {}
        self.n_lost = self._lost_in_a_row = 0
        self._seeds: list[int | None] = [None] * len(env_indices)
        #: The observations and infos that the learner saw last, and those of a replacement that it has not seen yet.
        self._seen: tuple[Any, list[dict[str, Any]]] | None = None
        self._unseen: tuple[Any, list[dict[str, Any]]] | None = None
        self._launch()

    def __str__(self) -> str:
        return f"The Ray worker of envs {self.env_indices[0]} to {self.env_indices[-1]}"

    def _launch(self) -> None:
        self.actor = self._actor_class.remote()
        self._starting = self.ask("start", self.env_fns)

    def ask(self, method: str, *arguments: Any) -> Any:
        """Begin a call of the actor, and return Ray's reference to its answer."""
        return self.actor.serve.remote(cloudpickle.dumps((method, arguments)))

    def _get(self, reference: Any, timeout: float | None) -> Any:
        errors = self._ray.exceptions
        try:
            return cloudpickle.loads(self._ray.get(reference, timeout=timeout))
        except errors.RayTaskError:
            # The env itself raised. That is a bug to be seen, and another worker would have it too.
            raise
        except errors.GetTimeoutError as error:
            raise WorkerLostError(f"{self} gave no answer within {timeout:g} s.") from error
        except errors.RayError as error:
            raise WorkerLostError(f"{self} is gone ({type(error).__name__}).") from error

    def wait_until_ready(self) -> None:
        """Wait until its envs have been made, which tells their ``spaces``."""
        try:
            self.spaces: tuple[gym.Space, gym.Space] = self._get(self._starting, self.start_timeout)
        except WorkerLostError as error:
            raise WorkerLostError(
                f"{error} It did not start: check that the cluster has room for actor_options and has sb3_kindle on "
                "every node, or raise start_timeout."
            ) from error

    def _replace(self, loss: WorkerLostError) -> None:
        self.n_lost += 1
        while self._lost_in_a_row < self.max_restarts:
            warnings.warn(f"{loss} It is replaced, and its episodes count as truncated.", stacklevel=1)
            self._lost_in_a_row += 1
            self.kill()
            self._launch()
            try:
                return self._restore()
            except WorkerLostError as error:
                loss = error
        raise WorkerLostError(
            f"{loss} It is not replaced, after max_restarts={self.max_restarts} replacements with no step between "
            "them. Look for the cause in Ray's worker logs."
        ) from loss

    def _restore(self) -> None:
        self.wait_until_ready()
        for call in self._lasting.values():
            self._get(self.ask("call", *call), self.timeout)
        # The first seeds again would repeat the first episodes.
        seeds = [
            None if seed is None else int(np.random.SeedSequence([seed, self.n_lost]).generate_state(1)[0])
            for seed in self._seeds
        ]
        self._unseen = self._get(self.ask("reset", seeds, [{} for _ in seeds]), self.start_timeout)

    def remember(self, key: Any, method: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Have each replacement repeat a call of the batch, in place of the earlier one with that key."""
        self._lasting.pop(key, None)  # so that the calls stay in the order in which they were made
        self._lasting[key] = (method, arguments, keywords)

    def send(self, method: str, *arguments: Any) -> None:
        """Begin a call of the actor that can be repeated on a replacement."""
        self._request = (method, arguments)
        self._answer = self.ask(method, *arguments)

    def receive(self) -> Any:
        method, arguments = self._request
        while True:
            try:
                return self._get(self._answer, self.start_timeout if method == "reset" else self.timeout)
            except WorkerLostError as loss:
                self._replace(loss)
                self.send(method, *arguments)

    def send_reset(self, seeds: list[int | None], options: list[dict[str, Any]]) -> None:
        self._seeds = [old if new is None else new for old, new in zip(self._seeds, seeds, strict=True)]
        self.send("reset", seeds, options)

    def receive_reset(self) -> tuple[Any, list[dict[str, Any]]]:
        observations, infos = self.receive()
        self._seen, self._unseen = (observations, infos), None
        return observations, infos

    def send_step(self, actions: np.ndarray) -> None:
        # Actions that were chosen for the lost episodes must not reach the new ones.
        if self._unseen is None:
            self._answer = self.ask("step", actions)

    def receive_step(self) -> tuple[Any, ...]:
        """Observations, rewards, dones, infos and reset infos."""
        if self._unseen is None:
            try:
                observations, rewards, dones, infos, reset_infos = self._get(self._answer, self.timeout)
            except WorkerLostError as loss:
                self._replace(loss)
            else:
                self._seen, self._lost_in_a_row = (observations, infos), 0
                return observations, rewards, dones, infos, reset_infos
        return self._truncation()

    def _truncation(self) -> tuple[Any, ...]:
        """A step that ends each episode where it was last seen, and goes on with the replacement's."""
        assert self._unseen is not None
        observations, reset_infos = self._unseen
        last, last_infos = self._seen or self._unseen
        finals = iterate(batch_space(self.spaces[0], len(self.env_indices)), last)
        infos = [
            # Whatever reads a key at every step, such as an action mask or a need, still finds it.
            {key: value for key, value in info.items() if key not in ABOUT_AN_ENDING}
            | {"TimeLimit.truncated": True, "terminal_observation": final, "step_lost": True}
            for info, final in zip(last_infos, finals, strict=True)
        ]
        self._seen, self._unseen = (observations, infos), None
        return observations, np.zeros(len(infos), np.float32), np.ones(len(infos), bool), infos, reset_infos

    def kill(self) -> None:
        self._ray.kill(self.actor)
