"""A Gymnasium vector env behind SB3's VecEnv interface, at no Python cost for each env."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_kindle.arrays import as_kind, as_numpy, beside, copied, library_of
from sb3_kindle.collect.access import on_each_env, own_attribute
from sb3_kindle.collect.autoreset import Arrival, Autoreset, LazyInfos, own_part
from sb3_kindle.lazy import Lazy


class VectorEnvAdapter(VecEnv):
    """What ``Kindle`` puts round a ``gymnasium.vector.VectorEnv``. It records episodes as a Monitor does.

    An env that resets on the next step cannot be made to do so at once. Its filler steps are passed on, and marked in
    ``arrival.valid``.
    """

    arrival: Arrival

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env = env
        self.autoreset = Autoreset(env)
        # ManiSkill declares SAME_STEP even when it does not reset.
        if self.autoreset.mode is AutoresetMode.SAME_STEP and own_attribute(env, "auto_reset") is False:
            raise ValueError("The vector env has auto_reset=False, so no episode would restart. Pass auto_reset=True.")
        super().__init__(env.num_envs, self.autoreset.layout.space, env.single_action_space)
        self.start_time = time.time()
        self.returns, self.lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        #: The vector env's own infos that go with the latest observation.
        self.current_infos: Any = {}

    def reset(self) -> Any:
        observation, self.current_infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        return as_numpy(self.autoreset.begin(observation))

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        result = self.advance(self.actions)
        if self.autoreset.kind is None:
            return result
        read = ("observation", "terminated", "valid", "observed")  # by an EnvReader, beneath other wrappers
        self.arrival = self.arrival._replace(**{name: as_numpy(getattr(self.arrival, name)) for name in read})
        return as_numpy(result)

    def advance(self, actions: Any) -> tuple[Any, Any, Any, LazyInfos]:
        """As ``step``, but an env's tensors or JAX arrays stay on their device, as tensors. The infos are in NumPy."""
        autoreset = self.autoreset
        self.arrival = arrival = autoreset.arrive(self.vector_env.step(as_kind(actions, autoreset.kind)))
        observation, done, self.current_infos = arrival.following, arrival.done, arrival.batch_infos
        returns, lengths = beside(done, self.returns) + arrival.rewards, beside(done, self.lengths) + arrival.valid
        self.returns, self.lengths = library_of(done).where(done, 0.0, returns), lengths * ~done
        elapsed = time.time() - self.start_time
        if autoreset.mode is AutoresetMode.DISABLED and done.any():
            observation = self._reset_ended()
        infos = self.arrival.infos
        on_host = Lazy(as_numpy, (done, arrival.terminated, returns, lengths))
        finals = Lazy(as_numpy, arrival.observation)

        def info(env_index: int) -> dict[str, Any]:
            ended, terminated, episode_return, length = (column[env_index] for column in on_host.value)
            own = infos[env_index] | {"TimeLimit.truncated": bool(ended and not terminated)}
            if ended:
                own["terminal_observation"] = autoreset.layout.join([array[env_index] for array in finals.value])
                episode = {"r": float(episode_return), "l": int(length), "t": elapsed}
                own["episode"] = episode | dict(given) if isinstance(given := own.get("episode"), Mapping) else episode
            return own

        return observation, arrival.rewards, done, LazyInfos(self.num_envs, info, infos.column)

    def _reset_ended(self) -> Any:
        """For an env that resets only when it is asked to."""
        n_envs, done, stepped = self.num_envs, as_numpy(self.arrival.done), copied(as_numpy(self.current_infos))
        self.arrival = self.arrival._replace(infos=LazyInfos(n_envs, partial(own_part, stepped, n_envs=n_envs)))
        observation, reset = self.vector_env.reset(options={"reset_mask": done})
        reset = copied(as_numpy(reset))
        self.current_infos = LazyInfos(n_envs, lambda n: own_part(reset if done[n] else stepped, n, n_envs))
        return self.autoreset.begin(observation, done)

    def __getstate__(self) -> dict[str, Any]:
        # The last step's infos are made on demand, by functions that cannot be pickled.
        return {name: value for name, value in vars(self).items() if name != "arrival"} | {"current_infos": {}}

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[Any]:
        frames = self.vector_env.render()  # a sequence of frames, or one array or tensor of shape (N, H, W, 3)
        return [] if frames is None else list(as_numpy(frames))

    def _each(self, values: Sequence[Any], indices: VecEnvIndices) -> list[Any]:
        return [values[index] for index in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        env: Any = self.vector_env.unwrapped
        values = env.get_attr(attr_name) if hasattr(env, "get_attr") else [getattr(env, attr_name)] * self.num_envs
        return self._each(values, indices)

    def has_attr(self, attr_name: str) -> bool:
        # Asking an AsyncVectorEnv for an attribute that it lacks would end its workers.
        found = on_each_env(self, lambda env: env.has_wrapper_attr(attr_name))
        return all(found) if found else own_attribute(self.vector_env, attr_name) is not None

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        env: Any = self.vector_env.unwrapped
        if not hasattr(env, "set_attr"):
            setattr(env, attr_name, value)
            return
        chosen = set(self._get_indices(indices))
        env.set_attr(attr_name, [value if n in chosen else old for n, old in enumerate(env.get_attr(attr_name))])

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if indices is not None:
            raise ValueError(f"indices={indices!r} is not possible: a vector env calls all its envs. Leave it out.")
        env: Any = self.vector_env.unwrapped
        call = partial(env.call, method_name) if hasattr(env, "call") else getattr(env, method_name)
        result = call(*args, **kwargs)
        # A method of the whole batch, such as render() in the mode "human", may return one object or None.
        return list(result) if isinstance(result, Iterable) else [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class.__name__ == "Monitor":
            return self._each([True] * self.num_envs, indices)
        wrapped = on_each_env(self, partial(is_wrapped, wrapper_class=wrapper_class))
        return self._each(wrapped or [False] * self.num_envs, indices)
