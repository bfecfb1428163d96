"""Steps a VecEnv and reads what really happened, beneath its normalising, stacking and resets."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_kindle import checks
from sb3_kindle.arrays import Kind, as_numpy, copied
from sb3_kindle.circuit.needs import HomeostaticVariable
from sb3_kindle.collect.access import layers, on_each_env, own_attribute
from sb3_kindle.collect.autoreset import with_finals
from sb3_kindle.collect.batch_step import BatchStepper
from sb3_kindle.collect.identity import identify
from sb3_kindle.collect.masks import MaskReader
from sb3_kindle.collect.needs import get_inner_variables
from sb3_kindle.collect.vector_env import VectorEnvAdapter
from sb3_kindle.collect.views import create_view, replace_layer
from sb3_kindle.layout import Arrays, Layout
from sb3_kindle.tasks import EnvDescription, Task

TRANSFORMERS = (VecNormalize, VecFrameStack, VecTransposeImage)


class Outcome(NamedTuple):
    """One vector step, in NumPy or as tensors. Its arrays may be the env's own, and change at the next step.

    :param result: What the VecEnv returned: observation, rewards, dones and infos.
    :param following: Its observation, by field.
    :param arrival: The true next observation, which differs where an env was reset.
    :param raw: The same in the env's own units, as are ``raw_rewards``.
    :param ended: The indices of the envs whose episode ended. With tensors it is empty, since finding them would wait
        for the GPU.
    :param valid: False for a filler step, whose action never ran.
    :param observed: False where the env gave no last observation, and ``arrival`` is the one before it.
    """

    result: tuple[Any, np.ndarray, np.ndarray, Sequence[dict[str, Any]]]
    following: Arrays
    arrival: Arrays
    raw: Arrays
    raw_rewards: np.ndarray
    ended: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    observed: np.ndarray


def check_step(layout: Layout, arrival: Arrays, following: Arrays | None, rewards: Any, step: int) -> None:
    """Refuse bad values in those of a step's arrays that are given."""
    layout.check_values(arrival, step)
    if following is not None:
        layout.check_values(following, step)
    if rewards is not None:
        checks.finite("reward", rewards, step)


def _find_raw_depth(stack: Sequence[Any]) -> int:
    """The depth of the layer beneath all normalising, stacking and transposing."""
    return max((depth + 1 for depth, layer in enumerate(stack) if isinstance(layer, TRANSFORMERS)), default=0)


class _RawStepRecorder(VecEnvWrapper):
    """Reads each step before an outer wrapper changes it."""

    read: Callable[[Any], Outcome]
    outcome: Outcome | None = None

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        self.outcome = self.read(self.venv.step_wait())
        return self.outcome.result


class EnvReader:
    """Reads an env without changing its stack of wrappers, which SB3's EvalCallback compares with its own env's."""

    def __init__(self, env: VecEnv) -> None:
        stack = list(layers(env))
        self.env = env
        self.layout = Layout(env.observation_space)
        self.normalised = any(isinstance(layer, VecNormalize) and layer.norm_obs for layer in stack)
        self._vector = next((layer for layer in stack if isinstance(layer, VectorEnvAdapter)), None)
        self.raw_env: VecEnv = stack[_find_raw_depth(stack)]
        self.raw_layout = Layout(self.raw_env.observation_space)
        self.legal_actions = MaskReader(env)
        self._all_valid = np.ones(env.num_envs, bool)
        self._stepper = BatchStepper()
        self._recorder = None if self.raw_env is env else _RawStepRecorder(self.raw_env)
        #: The observation before the next step, under False, and the same beneath the transformers, under True.
        self._previous: dict[bool, Arrays] = {}

    def __repr__(self) -> str:
        return f"EnvReader({self.env.num_envs} envs)"

    @property
    def array_kind(self) -> Kind | None:
        return self._vector.autoreset.kind if self._vector else None

    @property
    def example_array(self) -> Any:
        """Steps come in arrays like this: tensors if the env has foreign arrays, and no VecEnv wrapper is on it."""
        if self._vector is not self.env or self.array_kind is None:
            return self._all_valid
        return th.zeros(0, device=self.array_kind[1])

    def begin(self, observation: Any) -> None:
        """Record the observation that the next step starts from."""
        self._previous = {False: copied(self.layout.split(as_numpy(observation)))}

    def resume(self, observation: Any, kind: Kind | None) -> None:
        """Go on without a reset, from the last observation and the kind of arrays of an earlier reader."""
        self.begin(observation)
        if self._vector is not None:
            self._vector.autoreset.kind = self.array_kind or kind
            if self._vector is self.env:
                self._vector.autoreset.before = self.layout.split(observation)

    def describe(self, tasks: Iterable[Task] = ()) -> EnvDescription:
        """The env's identity and spaces.

        :param tasks: Those that the description is compared with. They may have fingerprints of an earlier format.
        """
        env = self.env
        known = {fingerprint: task.spec.label for task in tasks for fingerprint in task.spec.fingerprints}
        return EnvDescription(*identify(env, known), env.observation_space, env.action_space, self.raw_layout.space)

    def privileged_keys(self, given: Any, strict: bool) -> list[Any]:
        """The fields that the actor must not read: those that are ``given``, or else those that the env names.

        :param strict: Refuse a given key that the observation lacks.
        """
        names = given
        if given is None:
            declared = on_each_env(self.env, lambda env: getattr(env.unwrapped, "privileged_keys", None))
            names = own_attribute(self.env, "privileged_keys") or next(iter(declared), None) or ()
        names, keys = [names] if isinstance(names, str) else names, [field.key for field in self.layout.fields]
        if not isinstance(names, (list, tuple)):
            raise ValueError(f"privileged_keys={given!r} is not valid. Use a list of keys of the observation.")
        # A name also stands for all that was nested under it.
        found = {name: [key for key in keys if f"{key}/".startswith(f"{name}/")] for name in names}
        hidden = [key for key in keys if any(key in each for each in found.values())]
        if len(hidden) == len(keys) or (strict and not all(found.values())):
            raise ValueError(
                f"privileged_keys={names!r} does not fit {self.layout.space}. "
                "Name keys of a Dict observation, and leave at least one for the actor."
            )
        return hidden

    def with_channels_of(self, space: spaces.Space) -> "EnvReader":
        """A reader of the same env that gives images as in ``space``, which may have their channels elsewhere."""
        env = self.env
        if env.observation_space == space:
            return self
        return EnvReader(env.venv if isinstance(env, VecTransposeImage) else VecTransposeImage(env))

    def step(
        self,
        actions: np.ndarray,
        step: int,
        uses_reward: bool,
        inner_variables: Sequence[HomeostaticVariable] | None = None,
        view: VecEnv | None = None,
    ) -> Outcome:
        """Step the env. Tensors as ``actions`` give tensors, which are left for :func:`check_step`.

        :param step: The number by which an error names this step.
        :param inner_variables: Those to add to each info; by default those that were found for ``raw_env``.
        :param view: Is stepped instead of the env. A wrapper passes its ``venv``, which an outer reader may intercept.
        :raises ValueError: For NaN or infinity, before VecNormalize's statistics have seen it.
        """
        if inner_variables is None:
            inner_variables = get_inner_variables(self.raw_env)
        env = self._stepper.prepare_step(self.env if view is None else view, inner_variables)
        if isinstance(self.env, VectorEnvAdapter) and not isinstance(actions, np.ndarray):
            result = env.advance(actions)
            arrival = self.env.arrival
            observations = (self.layout.split(result[0]), arrival.observation, arrival.observation)
            flags = (arrival.terminated, arrival.valid, arrival.observed)
            return Outcome(result, *observations, arrival.rewards, np.zeros(0, int), *flags)
        if self._recorder is None:
            return self._read(False, step, uses_reward, env.step(actions))
        # VecNormalize keeps no raw copy of an episode's last observation, and its clipping cannot be undone.
        stack = list(layers(env))
        depth = _find_raw_depth(stack)
        recorder = create_view(self._recorder, "venv", stack[depth])
        recorder.read = partial(self._read, True, step, uses_reward)
        recorder.outcome = None
        result = replace_layer(stack, depth, recorder).step(actions)
        raw = recorder.outcome
        if raw is None:
            raise ValueError(
                f"A wrapper of {[type(layer).__name__ for layer in stack[:depth]]} does not step through self.venv, so "
                "the raw observation cannot be read. Call self.venv.step_wait() in the step_wait method of its class."
            )
        return self._read(False, step, uses_reward, result)._replace(raw=raw.raw, raw_rewards=raw.raw_rewards)

    def _read(self, is_inner: bool, step: int, uses_reward: bool, result: Any) -> Outcome:
        """Read what the env has returned, or with ``is_inner`` what the layer beneath the transformers has."""
        source = self.raw_env if is_inner else self.env
        layout = self.raw_layout if is_inner else self.layout
        observation, rewards, dones, infos = result
        vector = self._vector
        terminated = np.array(dones, bool)
        ended = terminated.nonzero()[0]
        arrival = following = layout.split(as_numpy(observation))
        valid = self._all_valid if vector is None else vector.arrival.valid
        observed = self._all_valid if vector is None else vector.arrival.observed
        if source is vector:
            arrival = vector.arrival.observation
            terminated = vector.arrival.terminated
        elif len(ended):
            last = [infos[env_index] for env_index in ended]
            previous = self._previous.get(is_inner, following)
            finals = [info.get("terminal_observation") for info in last]
            observed = observed.copy()
            for position, env_index in enumerate(ended):
                if finals[position] is None:
                    finals[position] = layout.join([array[env_index] for array in previous])
                    observed[env_index] = False
            arrival = with_finals(following, ended, finals, layout)
            terminated[ended] = [not info.get("TimeLimit.truncated") for info in last]
            valid = valid.copy()
            valid[ended] &= [not info.get("step_lost") for info in last]  # as when a worker has been replaced
        check_step(
            layout, arrival, following if len(ended) else None, np.asarray(rewards) if uses_reward else None, step
        )
        if source is not vector:
            self._previous[is_inner] = copied(following)
        return Outcome(result, following, arrival, arrival, rewards, ended, terminated, valid, observed)
