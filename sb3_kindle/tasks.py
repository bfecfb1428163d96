"""The envs of one life. A *task* is one of them, however many instances of it run side by side."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn

from sb3_kindle import config
from sb3_kindle.circuit import HomeostaticVariable, RewardCircuit
from sb3_kindle.circuit.drive_weights import DriveWeights
from sb3_kindle.circuit.novelty import TERM_COUNT
from sb3_kindle.circuit.reward_scale import RewardScale
from sb3_kindle.config import CircuitConfig
from sb3_kindle.data.bandit import HeadBandit
from sb3_kindle.data.replay import ReplayBuffer
from sb3_kindle.models.adapter import AdapterSpec, EnvAdapter
from sb3_kindle.models.credit import CreditRecord
from sb3_kindle.models.heads import HEAD_COUNT
from sb3_kindle.models.layers import private_seed
from sb3_kindle.policies import KindlePolicy
from sb3_kindle.stats import RunningMoments


@dataclass(frozen=True)
class EnvDescription:
    """What can be told of an env by looking at it.

    :param label: Its id, or the name of its class.
    :param fingerprint: A hash of the label and its arguments, from which no argument can be read.
    :param instance: Set if some arguments cannot be seen. It differs from one env object to the next.
    :param variant: A hash of the wrappers too, and of all the envs of a vector env.
    :param raw_space: The observation space beneath any normalising and stacking.
    """

    label: str
    fingerprint: str
    instance: str | None
    variant: str
    observation_space: spaces.Space
    action_space: spaces.Space
    raw_space: spaces.Space


def channels_first(space: spaces.Space) -> Any:
    """A space as SB3 hands it to a policy."""
    if isinstance(space, spaces.Dict):
        return {key: channels_first(entry) for key, entry in space.items()}
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


@dataclass(frozen=True)
class TaskSpec:
    """What it takes to build a task again without its env.

    :param fingerprints: Of every env that has been lived in as this task. So are the ``variants``.
    :param readers: See :class:`AdapterSpec`.
    :param normalised: Whether the observations came through a ``VecNormalize``.
    :param homeostasis: The setting from which the ``variables`` were found.
    """

    name: str
    label: str
    fingerprints: tuple[str, ...]
    observation_space: spaces.Space
    action_space: spaces.Space
    raw_space: spaces.Space
    homeostasis: Any
    variables: Sequence[HomeostaticVariable]
    readers: Sequence[str] = ()
    normalised: bool = False
    variants: tuple[str, ...] = ()
    privileged_keys: Sequence[Any] = ()

    @property
    def adapter_spec(self) -> AdapterSpec:
        return AdapterSpec(self.observation_space, self.action_space, self.readers, self.privileged_keys)

    def fits(self, env: EnvDescription) -> bool:
        pairs = ((self.observation_space, env.observation_space), (self.raw_space, env.raw_space))
        return self.action_space == env.action_space and all(channels_first(a) == channels_first(b) for a, b in pairs)


class Task:
    """All that belongs to one env of the life."""

    _PARTS = ("circuit", "reward_scale", "bandit", "drive_weights")
    _PLAIN = ("steps", "probe", "probe_latents", "drift")

    def __init__(
        self, number: int, spec: TaskSpec, adapter: EnvAdapter, circuit: RewardCircuit, state_dim: int
    ) -> None:
        self.number, self.adapter, self.circuit = number, adapter, circuit
        self.spec = replace(spec, readers=adapter.spec.readers)
        self.buffer = ReplayBuffer(adapter.observations.layout, adapter.actions.width, circuit.device, state_dim)
        self.reward_scale, self.drive_weights, self.credit_record = RewardScale(), DriveWeights(), CreditRecord()
        self.bandit = HeadBandit()
        #: Its mean is the variance of each head's advantages over the last rollouts.
        self.advantage_variance = RunningMoments(HEAD_COUNT)
        #: Of novelty's terms in the replayed steps, before centring.
        self.novelty_moments = RunningMoments(TERM_COUNT)
        self._statistics = nn.ModuleDict(
            {"credit": self.credit_record, "advantage": self.advantage_variance, "novelty": self.novelty_moments}
        ).to(circuit.device)
        self.steps = 0
        #: Stored observations, and the z that their drift is measured from.
        self.probe: list[th.Tensor] = []
        self.probe_latents = th.zeros(0)
        self.drift = 0.0

    @property
    def name(self) -> str:
        return self.spec.name

    def state_dict(self, with_buffer: bool) -> dict[str, Any]:
        return {
            "buffer": self.buffer.state_dict(with_buffer),
            "statistics": dict(self._statistics.state_dict()),
            "masked": self.adapter.masked,
            "chosen_head": self.adapter.chosen_head,
            **{name: getattr(self, name).state_dict() for name in self._PARTS},
            **{name: getattr(self, name) for name in self._PLAIN},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state["buffer"])
        self._statistics.load_state_dict(state["statistics"])
        self.adapter.masked = state["masked"]
        self.adapter.chosen_head = state["chosen_head"]
        for name in self._PARTS:
            getattr(self, name).load_state_dict(state[name])
        vars(self).update({name: state[name] for name in self._PLAIN})


class TaskSet(list[Task]):
    """The one list of a life's tasks, and the one judge of which of them an env is.

    An env is a task if it has that task's spaces, and a fingerprint under which the task has been entered.

    :param specs: Of the tasks whose adapters the policy already has.
    :param seed: From which every task's digest and adapter are drawn.
    :param n_envs: Of the current task.
    """

    def __init__(
        self, policy: KindlePolicy, specs: Sequence[TaskSpec], settings: CircuitConfig, seed: int, n_envs: int
    ) -> None:
        self.policy, self.seed = policy, seed
        for number, spec in enumerate(specs):
            self.append(self._build(number, spec, policy.adapter(number), settings, n_envs * (number == policy.active)))
        #: The env objects that have been entered in this process, where their arguments cannot be compared.
        self.instances: set[str | None] = {None}

    def __repr__(self) -> str:
        return f"TaskSet({[task.name for task in self]})"

    @property
    def current(self) -> Task:
        return self[self.policy.active]

    @property
    def steps(self) -> int:
        """Steps learned from since birth. Unlike ``num_timesteps``, it never restarts."""
        return sum(task.steps for task in self)

    def named(self, name: int | str) -> Task:
        """The task with a name or position."""
        for task in self:
            if name in (task.name, task.number):
                return task
        names = [task.name for task in self]
        raise ValueError(f"env={name!r} is not an env of this life. Use one of {names}, or its position.")

    def find(self, env: EnvDescription, name: str | None = None) -> Task | None:
        """The task that an env is, or that has the given name; None if it is new."""
        if name is not None:
            task = next((task for task in self if task.name == name), None)
            return task and self._fitting(task, env)
        matches = [t for t in (self.current, *self) if env.fingerprint in t.spec.fingerprints and t.spec.fits(env)]
        return matches[0] if matches else None

    def closest(self, env: EnvDescription) -> Task:
        """The task that an env must be: the one that it is, or else one with its spaces, the likeliest first."""
        by_likelihood = sorted((self.current, *self), key=lambda t: (not t.spec.fits(env), t.spec.label != env.label))
        return self.find(env) or self._fitting(by_likelihood[0], env)

    def warn_if_unsure(self, task: Task, env: EnvDescription, fix: str) -> None:
        """Tell the user if an env is taken for a task that it is not known to be."""
        if env.fingerprint not in task.spec.fingerprints:
            reason = "is not known to this life"
        elif env.instance not in self.instances:
            reason = "has arguments that cannot be compared"
        elif task.spec.variants and env.variant not in task.spec.variants:
            reason = "has other wrappers than before, or other envs beside it"
        elif sum(env.fingerprint in other.spec.fingerprints and other.spec.fits(env) for other in self) > 1:
            reason = "has been lived in under several names"
        else:
            return
        warnings.warn(f"This {env.label} {reason}, and is taken for {task.name}. If it is not, {fix}.", stacklevel=3)

    @staticmethod
    def _fitting(task: Task, env: EnvDescription) -> Task:
        if not task.spec.fits(env):
            raise ValueError(
                f"The env's spaces are not those of {task.name}, which had the raw observations {task.spec.raw_space} "
                f"and the actions {task.spec.action_space}. Wrap it as before, or move to a new env with switch_env."
            )
        return task

    def unused_name(self, label: str) -> str:
        names = [label, *(f"{label} #{n + 2}" for n in range(len(self)))]
        return next(name for name in names if all(task.name != name for task in self))

    def _task_seed(self, number: int) -> int:
        return int(np.random.SeedSequence([self.seed, number + 1]).generate_state(1)[0])

    def _build(self, number: int, spec: TaskSpec, adapter: EnvAdapter, settings: CircuitConfig, n_envs: int) -> Task:
        sizes: dict[str, Any] = {"n_envs": n_envs, "latent_dim": self.policy.encoder.latent_dim}
        sizes["agent_spaces"] = (spec.observation_space, spec.action_space)
        circuit = RewardCircuit(
            spec.raw_space, spec.variables, settings, seed=self._task_seed(number), device=self.policy.device, **sizes
        )
        return Task(number, spec, adapter, circuit, self.policy.encoder.state_dim)

    def create(self, spec: TaskSpec, settings: CircuitConfig) -> Task:
        """A new task, which joins the life once it is entered. It raises if the env cannot be served."""
        with private_seed(self._task_seed(len(self))):
            adapter = self.policy.make_adapter(spec.adapter_spec)
        return self._build(len(self), spec, adapter, settings, 0)

    def enter(self, task: Task, env: EnvDescription, n_envs: int) -> None:
        """Make a task the current one, as which ``env`` is known from now on. No order window spans a move."""
        if task is not self.current:
            self.current.circuit.set_n_envs(0)
        if task.number == len(self):
            self.policy.add_adapter(task.adapter)
            self.append(task)
        task.spec = replace(task.spec, fingerprints=tuple(sorted({*task.spec.fingerprints, env.fingerprint})))
        task.spec = replace(task.spec, variants=tuple(sorted({*task.spec.variants, env.variant})))
        self.instances.add(env.instance)
        task.circuit.set_n_envs(n_envs)
        self.policy.activate(task.number)

    def share_out_buffer(self, buffer_size: int | None, rollout_size: int) -> None:
        """Split the experience buffer evenly."""
        for task in self:
            most_bytes = 2**62 if buffer_size else config.BUFFER_BYTES
            default_steps = max(config.BUFFER_STEPS, config.BUFFER_ROLLOUTS * rollout_size * len(self))
            steps = buffer_size or min(default_steps, most_bytes // task.buffer.row_bytes)
            task.buffer.resize(max(1, steps // len(self)), most_bytes // len(self))
