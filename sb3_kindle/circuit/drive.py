"""The interface that the four drives share with a user's own."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_kindle import checks
from sb3_kindle.arrays import as_numpy, zeros_beside
from sb3_kindle.circuit.stateful import Stateful


@dataclass(slots=True)
class Steps:
    """``T`` consecutive steps of ``N`` envs. Every array starts with the axes ``(T, N)``.

    A wrapper passes one step at a time and ``Kindle`` a whole rollout, so a drive must give the same values
    however the steps are cut into blocks. A drive gets NumPy arrays, unless it ``takes_tensors``.

    :param observation: The raw observation that each step led to, in the structure of the env's space. At an
        episode's end it is the true last one.
    :param action: The action that the env received.
    :param first: True for the first step of an episode.
    :param terminated: True where the episode ended for a reason other than a time limit.
    :param valid: False for the filler step with which some vector envs reset. It must teach nothing.
    :param needs: The homeostatic variables' values, shape ``(T, N, n_variables)``.
    :param error: The distance between the predicted and the true next z.
    :param expected_error: The distance that the world model expected to be off by.
    :param latent: The true next z, shape ``(T, N, latent_dim)``; only if novelty counts cells of z.
    :param frozen: True in evaluation, when a drive must change none of its state.
    :param observed: False where an env reset without showing its last observation, for which the one before stands
        in. None means that all were shown.
    :param steps_lost: The discounted steps that a termination cuts off. The circuit fills it in.
    :param digest: Cells and buckets of the observation, filled in by the circuit if a drive needs them.
    :param feature_novelty: Filled in with them, as is the number of values that are out of place, ``strays``.
    :param first_visits: True for an episode's first visit to a cell. Novelty fills it in, and ``novelty_terms``.
    :param novelty_terms: The three terms whose sum is novelty, shape ``(3, T, N)``.
    :param before: The observation that each step began on, as the agent's networks read it: after any stacking and
        normalising, and as tensors on their device. It is filled in only if the circuit has more than its own drives.
    :param after: The one that it led to, in the same form.
    """

    observation: Any
    action: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    needs: np.ndarray
    error: np.ndarray
    expected_error: np.ndarray
    latent: np.ndarray | None = None
    frozen: bool = False
    digest: Any = None
    before: Any = None
    after: Any = None
    feature_novelty: Any = None
    strays: Any = None
    first_visits: Any = None
    novelty_terms: Any = None
    steps_lost: float = 0.0
    observed: Any = None

    def zeros(self, dtype: Any = np.float64) -> Any:
        """An array of shape ``(T, N)``, of the same kind and on the same device as the others."""
        return zeros_beside(self.valid, self.valid.shape, dtype)

    def on_host(self) -> "Steps":
        """The same in NumPy, but for ``before`` and ``after``."""
        if isinstance(self.valid, np.ndarray):
            return self
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return Steps(**as_numpy(given | {"before": None, "after": None}) | {"before": self.before, "after": self.after})


class Reading(NamedTuple):
    """What a drive makes of some steps, each of shape ``(T, N)``.

    :param raw: The value that diagnostics show.
    :param payable: The value that is centred, weighted and paid.
    :param ending: A charge for how an episode ended. It is not centred, and no earlier step is credited with it.
    """

    raw: np.ndarray
    payable: np.ndarray
    ending: np.ndarray | None = None


class Drive(Stateful, ABC):
    """A source of reward. Subclass it, set ``name`` and write :meth:`read`.

    Values should be of order 1; the weight brings them to the scale of the other drives. Each env gets its own deep
    copy of the drive that you pass. It may own networks and optimisers; make them in :meth:`setup`, on
    ``self.device``. Its attributes are saved with the model.

    :param weight: The drive's base weight. A drive of weight zero is never read.
    """

    #: The drive is logged as ``reward_<name>``.
    name: str
    #: Whether the running mean is subtracted. An uncentred positive drive is a reward for staying alive.
    centred: bool = True
    weight: float = 0.01
    #: Whether it takes an env's tensors as they are, and answers in tensors. Those are not checked for NaN.
    takes_tensors: ClassVar[bool] = False
    #: Where the agent's networks are. It is set before :meth:`setup`.
    device: th.device = th.device("cpu")
    #: The spaces of ``steps.before`` and ``steps.after``, and of ``steps.action``. They are set before :meth:`setup`.
    agent_observation_space: spaces.Space
    agent_action_space: spaces.Space
    #: The attributes that :meth:`setup` builds on. A later change to one of them is refused.
    fixed_sizes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, weight: float | None = None) -> None:
        self.weight = self.weight if weight is None else weight

    def setup(self, observation_space: spaces.Space, rng: np.random.Generator) -> None:
        """Called at birth, and on a new copy if the device changes. Draw anything random from ``rng``.

        Networks are initialised from the agent's seed.
        """

    def set_copies(self, n_copies: int) -> None:
        """Size the state kept per env. Called after :meth:`setup`, and when the number changes: to 0 on leaving."""

    @abstractmethod
    def read(self, steps: Steps) -> np.ndarray | Reading:
        """The drive's value for each step, shape ``(T, N)``."""


def as_drives(entries: Sequence[Any], taken: Sequence[str]) -> list[Drive]:
    """Drives from instances, or as RL Zoo writes wrappers in YAML: a dotted path, alone or mapped to keywords.

    :param taken: The names that none of them may have.
    """
    drives, taken = [], list(taken)
    for entry in entries:
        drive = {entry: {}} if isinstance(entry, str) else entry
        if isinstance(drive, Mapping) and len(drive) == 1:
            ((path, keywords),) = drive.items()
            try:
                drive_class = pkgutil.resolve_name(path)
            except (ImportError, AttributeError, ValueError) as error:
                raise ValueError(f"The drive {path!r} cannot be imported ({error}). Use 'module.ClassName'.") from error
            drive = drive_class(**(keywords or {}))
        if not isinstance(drive, Drive) or not isinstance(getattr(drive, "name", None), str):
            raise ValueError(f"drives has the entry {drive!r}. Use an instance of a Drive subclass that sets `name`.")
        if drive.name in taken:
            raise ValueError(f"A drive has name={drive.name!r}, which is taken. Use a name other than {taken}.")
        checks.number(f"{drive.name}: weight", drive.weight)
        drives.append(drive)
        taken.append(drive.name)
    return drives
