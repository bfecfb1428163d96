"""Gymnasium's vector envs, whichever way they reset, as plain transitions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium.vector import AutoresetMode, VectorEnv

from sb3_kindle.arrays import (
    Kind,
    as_numpy,
    as_tensors,
    beside,
    cast,
    copied,
    flat,
    flat_space,
    is_foreign,
    kind_of,
    library_of,
    where_rows,
)
from sb3_kindle.layout import Arrays, Layout
from sb3_kindle.lazy import Lazy

FINAL_KEYS = ("final_obs", "final_observation")


def own_part(infos: Any, env_index: int, n_envs: int) -> Any:
    """One env's part of a vector env's infos. A value without an entry for each env belongs to all of them."""
    if isinstance(infos, dict):
        # Beside a key, Gymnasium puts "_key", which says for each env whether it gave one.
        flags = {f"_{key}" for key in infos}
        given = [key for key in infos if key not in flags and (f"_{key}" not in infos or infos[f"_{key}"][env_index])]
        return {key: own_part(infos[key], env_index, n_envs) for key in given}
    is_batch = isinstance(infos, (list, tuple)) or getattr(infos, "ndim", 0) > 0
    return infos[env_index] if is_batch and len(infos) == n_envs else infos


def _plain_column(infos: Any, key: str, like: Any) -> Any:
    """A key's values in an array ``like (N,)`` the given one, if they are a number for each env."""
    values: Any = infos.get(key) if isinstance(infos, dict) and f"_{key}" not in infos else None
    is_plain = is_foreign(values) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf")
    if not is_plain or values.shape != like.shape:
        return None
    return as_numpy(values) if isinstance(like, np.ndarray) else as_tensors(values, like.device)


class LazyInfos(Sequence[dict[str, Any]]):
    """A list of info dicts that makes each only when it is read, so that unread envs cost nothing.

    :param column: Gives one key's number for every env at once, or None if the dicts have to be read for it.
    """

    def __init__(
        self, length: int, make: Callable[[int], dict[str, Any]], column: Callable[[str], Any] = lambda _: None
    ) -> None:
        self._indices, self._make, self._column = range(length), make, column
        self._made: dict[int, dict[str, Any]] = {}

    def column(self, key: str) -> Any:
        return None if self._made else self._column(key)  # whoever has read a dict may have changed it

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[env_index] for env_index in self._indices[index]]
        env_index = self._indices[index]
        if env_index not in self._made:
            self._made[env_index] = self._make(env_index)
        return self._made[env_index]


def with_finals(arrays: Arrays, ended: np.ndarray, finals: Sequence[Any], layout: Layout) -> Arrays:
    """A copy of a batch of observations in which the ``ended`` envs show their true last one, not that of the reset."""
    arrays = [array.copy() for array in arrays]
    for env_index, final in zip(ended, finals, strict=True):
        for array, values in zip(arrays, layout.split(final), strict=True):
            array[env_index] = values
    return arrays


def _last_infos(infos: Any, done: Any, resets_at_once: bool) -> LazyInfos:
    """A batch's infos as those of each env, or of its episode's last step."""
    on_host = Lazy(as_numpy, (infos, done))

    def info(env_index: int) -> dict[str, Any]:
        batch, ended = on_host.value
        own = own_part(batch, env_index, len(done))
        return own.get("final_info", own) if resets_at_once and ended[env_index] else own

    def column(key: str) -> Any:
        values = _plain_column(infos, key, done)
        if values is None or not (resets_at_once and "final_info" in infos):
            return values
        last = _plain_column(infos["final_info"], key, done)
        return None if last is None else where_rows(done, last, values)

    return LazyInfos(len(done), info, column)


class Arrival(NamedTuple):
    """What a vector step gave, and where it really led. The arrays are copies, in NumPy or as tensors.

    :param following: The observation that the env returned, which may be that of a reset.
    :param observation: The true next one, by field.
    :param batch_infos: As the env returned them.
    :param infos: Of each env, in NumPy. Where an episode ended, they are of its last step.
    :param valid: False for a filler step, which only resets.
    :param observed: False where the env reset without giving the last observation. The one before stands in for it.
    """

    following: Any
    observation: Arrays
    rewards: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    batch_infos: Any
    infos: LazyInfos
    valid: np.ndarray
    observed: np.ndarray


def find_autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    """The mode that a vector env declares or is known to have, or None."""
    if hasattr(env.unwrapped, "autoreset_mode"):
        return AutoresetMode(env.unwrapped.autoreset_mode)
    # gymnax declares no mode, and before version 1.0 it reports no final observations either.
    if any(base.__name__ == "GymnaxToVectorGymWrapper" for base in type(env.unwrapped).__mro__):
        return AutoresetMode.SAME_STEP
    # The metadata comes last, as it may be a dict that other vector envs share and have overwritten.
    declared = env.metadata.get("autoreset_mode")
    return None if declared is None else AutoresetMode(declared)


class Autoreset:
    """Follows which envs of a vector env are about to take a filler step.

    It never waits for a GPU during a step, unless it has to verify an assumed mode.
    """

    def __init__(self, env: VectorEnv) -> None:
        mode = find_autoreset_mode(env)
        self.mode = mode or AutoresetMode.NEXT_STEP  # Gymnasium's default
        self._mode_is_assumed = mode is None
        self._unsure = not hasattr(env.unwrapped, "autoreset_mode")
        self.layout = Layout(flat_space(env.single_observation_space))
        self.resetting, self.before = np.zeros(env.num_envs, bool), self.layout.zeros(env.num_envs)
        #: Of the env's arrays. It is known from the first reset on.
        self.kind: Kind | None = None
        self._held: Any = None

    def copy(self, value: Any) -> Any:
        """Of what the env has returned, since it may reuse its buffers: in NumPy, or in tensors on its device."""
        return as_tensors(value, th.device(self.kind[1])) if self.kind else copied(as_numpy(value))

    def begin(self, observation: Any, mask: np.ndarray | None = None) -> Any:
        """Take note of a reset, of all envs or of those in a mask, and return a flat copy of its observation."""
        self.kind = kind_of(observation)
        self.resetting = as_numpy(self.resetting) & (False if mask is None else ~mask)
        self.before = self.layout.split(observation := flat(self.copy(observation)))
        return observation

    def arrive(self, result: tuple[Any, ...]) -> Arrival:
        """Take note of what a step returned."""
        following, infos = flat(self.copy(result[0])), copied(result[4]) if self.kind else result[4]
        rewards, terminated, truncated = (self.copy(a if is_foreign(a) else np.asarray(a)) for a in result[1:4])
        # JAX may reuse an array's memory once it is dropped, and the GPU may not have copied it yet.
        self._held = result if self.kind and self.kind[0] != "torch" else None
        terminated, valid = cast(terminated, bool), ~beside(rewards, self.resetting)
        done = terminated | cast(truncated, bool)
        before, self.before = self.before, self.layout.split(following)
        arrays, observed = self.before, library_of(done).ones_like(done)
        if self.kind or done.any():
            finals = self._finals(infos, arrays, done)
            if finals and self._unsure and self.mode is AutoresetMode.NEXT_STEP:
                self.mode = AutoresetMode.SAME_STEP  # only that mode reports final observations
            if self.mode is AutoresetMode.SAME_STEP:
                pairs, observed = zip(finals or before, arrays, strict=True), observed if finals else ~done
                arrays = [where_rows(done, beside(array, last), array) for last, array in pairs]
        if self.mode is AutoresetMode.NEXT_STEP:
            if self._mode_is_assumed:
                self._check_reset_steps(rewards, done, valid)
            self.resetting = done
        each = _last_infos(infos, done, self.mode is AutoresetMode.SAME_STEP)
        return Arrival(following, arrays, rewards, terminated, done, infos, each, valid, observed)

    @staticmethod
    def _check_reset_steps(rewards: np.ndarray, done: np.ndarray, valid: np.ndarray) -> None:
        """In the mode ``NEXT_STEP``, the step after an episode's last one has reward 0 and ends no episode."""
        if (~valid & (done | (rewards != 0))).any():
            raise ValueError(
                "The vector env declares no autoreset mode, and does not follow Gymnasium's default, NEXT_STEP: the "
                "step after the end of an episode had a reward or ended an episode. If the env resets in the step that "
                'ends an episode, set env.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}.'
            )

    def _finals(self, infos: Any, arrays: Arrays, done: np.ndarray) -> Arrays | None:
        """A batch with the last observations of the envs that ended, if they are given."""
        holder = infos if isinstance(infos, dict) else infos[as_numpy(done).argmax()]
        if (key := next((key for key in FINAL_KEYS if holder.get(key) is not None), None)) is None:
            return None
        finals = flat(holder[key])
        if holder is infos and (isinstance(finals, (dict, tuple)) or getattr(finals, "dtype", "O") != "O"):
            return self.layout.split(self.copy(finals))  # a whole batch, not an array of objects
        ended = as_numpy(done).nonzero()[0]
        each = [as_numpy(flat(finals[n] if holder is infos else infos[n][key])) for n in ended]
        return with_finals(as_numpy(arrays), ended, each, self.layout)
