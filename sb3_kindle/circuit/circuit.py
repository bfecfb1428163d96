"""The circuit that turns the drives' readings into one reward."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_kindle.arrays import as_numpy, beside, device_of, moved, zeros_beside
from sb3_kindle.circuit.drive import Drive, Reading, Steps, as_drives
from sb3_kindle.circuit.env_reference import copy_sharing_envs
from sb3_kindle.circuit.focus import Focus
from sb3_kindle.circuit.homeostasis import Homeostasis
from sb3_kindle.circuit.kernels import soften, track_sums
from sb3_kindle.circuit.needs import HomeostaticVariable, NeedsReader
from sb3_kindle.circuit.novelty import Novelty
from sb3_kindle.circuit.order import Order
from sb3_kindle.circuit.surprise import Surprise
from sb3_kindle.circuit.team import kernel, members
from sb3_kindle.circuit.view import Sight, View
from sb3_kindle.config import CircuitConfig, horizon
from sb3_kindle.jit import Array
from sb3_kindle.layout import Layout
from sb3_kindle.models.layers import private_seed

# Surprise, novelty, homeostasis and order come first, and a user's drives after them.
N_OWN_DRIVES = 4
SURPRISE, NOVELTY, HOMEOSTASIS, ORDER = range(N_OWN_DRIVES)
RESERVED_NAMES = ("surprise", "novelty", "homeo", "order", "extrinsic", "intrinsic", "mean", "total", "ending")
# z is layer-normalised, so nearly all of its values lie within this bound.
LATENT_BOUND = 3.0
# A drive's attributes of these types are settings, which a user may change later.
COEFFICIENTS = (bool, int, float, np.float64, str)
FIXED_SIZES = ("count_capacity", "recent_window", "reference_window")


class Rewards(NamedTuple):
    """What the drives pay for a block of steps. The env's own reward is no part of it.

    :param total: The weighted sum of ``paid`` and ``ending``, shape ``(T, N)``.
    :param raw: Each drive's value as it is logged, shape ``(n_drives, T, N)``.
    :param paid: Each drive's centred value, before its weight.
    :param ending: Each drive's charge for how an episode ended, before its weight.
    """

    total: np.ndarray
    raw: np.ndarray
    paid: np.ndarray
    ending: np.ndarray


@kernel
def _centre_and_sum(
    parts: Array,
    valid: Array,
    weights: Array,
    centred: Array,
    means: Array,
    window: float,
    frozen: bool,
    total: Array,
) -> None:
    """Centre the raw, paid and ending ``parts`` in place, and find their weighted ``total``."""
    for drive in range(len(weights)):
        mean, raw, paid, ending = means[drive], parts[0, drive], parts[1, drive], parts[2, drive]
        for t in range(len(valid)):
            summed, count = 0.0, 0.0
            for n in members(valid.shape[1]):
                if not valid[t, n]:
                    raw[t, n] = paid[t, n] = ending[t, n] = 0.0
                    continue
                if centred[drive]:
                    value = soften(paid[t, n])
                    paid[t, n], summed, count = value - mean[0] if mean[1] > 0 else 0.0, summed + value, count + 1.0
                total[t, n] += weights[drive] * (paid[t, n] + ending[t, n])
            if centred[drive] and not frozen:
                track_sums(mean, summed, count, window)


class RewardCircuit:
    """The drives of one task, batched over its envs.

    It is frozen: no gradient reaches it, and its digest and buckets are fixed at birth. Counts, windows and running
    means move, from the past alone. They are kept where the steps come from: in NumPy, or as tensors on any device.

    :param observation_space: Of the raw observation, beneath any normalising or stacking.
    :param latent_dim: The width of z, for counting its cells.
    :param device: For the networks of a user's drives.
    :param agent_spaces: The observation space as the agent's networks read it, and the action space, for those drives.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        variables: Sequence[HomeostaticVariable],
        config: CircuitConfig,
        *,
        n_envs: int,
        latent_dim: int,
        seed: int | np.random.SeedSequence | None,
        device: th.device | str = "cpu",
        agent_spaces: tuple[Any, Any] = (None, None),
    ) -> None:
        rng = np.random.default_rng(seed)
        self.config, self.device, self.agent_spaces = config, th.device(device), agent_spaces
        self.layout = Layout(observation_space)
        #: Of the whole observation, of z, and of each ``novelty_on`` that has been in use, by its signature.
        self.views = {"digest": View(observation_space, rng)}
        self.views["latent"] = View(spaces.Box(-LATENT_BOUND, LATENT_BOUND, (latent_dim,)), rng)
        self._focus: Focus | None = None
        # The saved views of choices that have not been made again since loading.
        self._shelved: dict[str, Any] = {}
        self._drive_seed = int(rng.integers(2**62))
        self.novelty, self.homeostasis = Novelty(config.count_capacity), Homeostasis()
        self.order = Order(config.recent_window, config.reference_window)
        self.drives: list[Drive] = [Surprise(), self.novelty, self.homeostasis, self.order]
        self.means = np.zeros((N_OWN_DRIVES, 2))
        # Of the tensors that hold the state; None for NumPy.
        self._state_device: th.device | None = None
        # The plain attributes with which each of a user's drives was last given.
        self._given: dict[str, dict[str, Any]] = {}
        self._resize(n_envs)
        self.configure(config, variables)

    def configure(self, config: CircuitConfig, variables: Sequence[HomeostaticVariable]) -> None:
        """Go on with other weights, needs or drives. If they are refused, nothing changes."""
        _check_sizes(config, {name: getattr(self.config, name) for name in FIXED_SIZES})
        read_needs = NeedsReader(variables if config.homeostatic_weight else [], self.layout)
        focus = self._focus if config.novelty_on is not None else None
        if config.novelty_on is not None and not (focus and focus.function is config.novelty_on):
            focus = Focus(config.novelty_on, self.layout)
        given = as_drives(config.drives, RESERVED_NAMES)
        # A drive of a known name and class goes on with its state and its mean. Any other is born now.
        kinds = {(drive.name, type(drive).__name__) for drive in self.drives}
        added = {d.name: self._set_up(d) for d in given if (d.name, type(d).__name__) not in kinds}
        by_name = {drive.name: drive for drive in self.drives} | added
        drives = [by_name[drive.name] for drive in [*self.drives[:N_OWN_DRIVES], *given]]
        for drive, known in zip(given, drives[N_OWN_DRIVES:], strict=True):
            _check_sizes(drive, {name: getattr(known, name) for name in known.fixed_sizes})

        if (identities := list(map(id, drives))) != list(map(id, self.drives)):
            means = dict(zip(map(id, self.drives), as_numpy(self.means), strict=True))
            self.means = np.array([means.get(identity, np.zeros(2)) for identity in identities])
        self.config, self.read_needs, self.drives = config, read_needs, drives
        before = {name: plain for name, plain in self._given.items() if name not in added}
        self._given = {d.name: {k: v for k, v in vars(d).items() if type(v) in COEFFICIENTS} for d in given}
        self._take_up_changes(before)
        self.novelty.configure(config.novelty_coefs, config.centring_window)
        self.homeostasis.configure(variables)
        homeostatic_weight = config.homeostatic_weight if variables else 0.0
        own_weights = [config.surprise_weight, config.novelty_weight, homeostatic_weight, config.order_weight]
        #: As the user gave them. ``weights`` are those at which the drives are paid.
        self.base_weights = np.array(own_weights + [float(drive.weight) for drive in given])
        self.weights = self.base_weights.copy()
        for drive, weight in zip(self.drives, self.base_weights.tolist(), strict=True):
            drive.weight = weight
        #: The name under which each drive is logged, in the order of the rows of :class:`Rewards`.
        self.keys = [f"reward_{drive.name}" for drive in self.drives]
        self.centred = np.array([drive.centred for drive in self.drives])
        #: Which drives are part of the task's objective: declared homeostasis, and the user's uncentred drives.
        self.serves_task = ~self.centred & (np.arange(len(self.drives)) >= N_OWN_DRIVES)
        self.serves_task[HOMEOSTASIS] = not all(variable.stock for variable in variables)
        self._active = [(number, drive) for number, drive in enumerate(self.drives) if self.base_weights[number]]
        self.counts_latents = bool(config.novelty_weight) and config.novelty_cells == "latent"
        if focus and self._focus and focus.code != self._focus.code:
            self.views.pop(focus.signature, None)  # its bins are those of another function
        self._focus, self._counted = focus, focus.signature if focus else config.novelty_cells
        if focus and self._counted not in self.views:
            self.views[self._counted] = view = View(focus.space, self._rng_for(self._counted))
            if self._counted in self._shelved:
                view.load_state_dict(self._shelved.pop(self._counted))
            view.set_n_envs(self.n_envs)

    def _rng_for(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._drive_seed, zlib.crc32(name.encode())])

    def _take_up_changes(self, before: dict[str, dict[str, Any]]) -> None:
        """A coefficient that the user has changed reaches the circuit's copy of the drive, which keeps its state."""
        for drive in self.drives[N_OWN_DRIVES:]:
            given = self._given[drive.name]
            vars(drive).update(given.items() - before.get(drive.name, given).items())

    def _set_up(self, prototype: Drive) -> Drive:
        drive = copy_sharing_envs(prototype)
        drive.device = self.device
        drive.agent_observation_space, drive.agent_action_space = self.agent_spaces
        rng = self._rng_for(drive.name)
        with private_seed(int(rng.integers(2**62))), th.inference_mode(False):
            drive.setup(self.layout.space, rng)
        drive.set_copies(self.n_envs)
        return drive

    @property
    def has_added_drives(self) -> bool:
        """Whether any drive may read ``steps.before`` and ``steps.after``, which cost a copy."""
        return len(self.drives) > N_OWN_DRIVES

    def set_n_envs(self, n_envs: int) -> None:
        """Change the number of envs. Going through 0 empties the windows."""
        if n_envs != self.n_envs:  # a user's drive may start its state afresh in set_copies
            self._resize(n_envs)

    def _resize(self, n_envs: int) -> None:
        self.move_state(None)
        self.n_envs = n_envs
        for drive in self.drives:
            drive.set_copies(n_envs)
        for view in self.views.values():
            view.set_n_envs(n_envs)

    def __getstate__(self) -> dict[str, Any]:
        self.move_state(None)  # torch cannot unpickle tensors of uint32
        return vars(self)

    def move_state(self, device: th.device | None) -> None:
        """Keep the own drives' and the views' arrays as tensors on a device, or for None in NumPy."""
        if device is None and self._state_device is None:
            return
        self._state_device, self.means = device, moved(self.means, device)
        for part in (*self.drives[:N_OWN_DRIVES], *(part for view in self.views.values() for part in view.parts)):
            vars(part).update(moved(vars(part), device))

    def compute_rewards(self, steps: Steps) -> Rewards:
        """Read every drive that has a weight. The result does not depend on how a life is cut into blocks.

        Frozen steps must be in NumPy.
        """
        self.move_state(device_of(steps.valid))
        steps.steps_lost = horizon(self.config.gamma) - 1.0
        if self.config.novelty_weight or self.config.order_weight:
            sight = self._see(steps)
            steps.digest, steps.feature_novelty, steps.strays = sight[:2], sight.novelty, sight.strays
        parts, on_host = zeros_beside(steps.valid, (3, len(self.drives), *steps.valid.shape)), None
        raw, paid, ending = parts[0], parts[1], parts[2]  # unpacking an array takes five times as long
        for number, drive in self._active:
            if drive is self.homeostasis and not steps.needs.shape[-1]:
                continue  # its weight was 0 when these steps began, so the needs were not read
            if number < N_OWN_DRIVES:
                reading: Any = drive.read(steps)
            elif drive.takes_tensors and self._state_device:
                reading = _read_learning(drive, steps)
            else:
                on_host = on_host or steps.on_host()
                reading = _read_checked(drive, on_host, parts)
            raw[number], paid[number] = reading.raw, reading.payable
            if reading.ending is not None:
                ending[number] = reading.ending
        total = steps.zeros()
        centring = (self.centred, self.means, float(self.config.centring_window), steps.frozen)
        _centre_and_sum(parts, steps.valid, self.weights, *centring, total)
        return Rewards(total, raw, paid, ending)

    def _see(self, steps: Steps) -> Sight:
        """Order's buckets are of the whole observation, whatever novelty counts."""
        for_novelty, for_order = bool(self.config.novelty_weight), bool(self.config.order_weight)
        see_whole = partial(self.views["digest"], steps.observation, steps, for_order=for_order)
        if self._counted == "digest" or not for_novelty:
            return see_whole(for_novelty=for_novelty)
        chosen = self._focus(steps.observation, steps.valid.shape) if self._focus else steps.latent
        # z's values mean nothing one by one.
        counted = self.views[self._counted](chosen, steps, for_novelty=self._focus is not None)
        return see_whole()._replace(cells=counted.cells, novelty=counted.novelty) if for_order else counted

    def describe(self) -> str:
        """The signals in use, in words."""
        needs = ", ".join(map(str, self.read_needs.variables))
        signals = [f"homeostasis ({needs})" if drive.name == "homeo" else drive.name for _, drive in self._active]
        signals += ["the env's reward"] if self.config.extrinsic_weight else []
        text = ", ".join(signals) or "nothing: every weight is zero"
        return text + ("" if needs else ". No homeostatic variables are in use")

    def state_dict(self) -> dict[str, Any]:
        self.move_state(None)
        return {
            "sizes": {name: getattr(self.config, name) for name in FIXED_SIZES},
            "n_envs": self.n_envs,
            "given": self._given,
            "views": self._shelved | {name: view.state_dict() for name, view in self.views.items()},
            "drives": {drive.name: drive.state_dict() for drive in self.drives},
            "means": {drive.name: mean.copy() for drive, mean in zip(self.drives, self.means, strict=True)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what the circuit has lived through. Its weights and number of envs stay as they are."""
        if missing := set(state["drives"]) - {drive.name for drive in self.drives}:
            fix = "Pass them in circuit_kwargs['drives']."
            raise ValueError(f"The saved state has the drives {sorted(missing)}. {fix}")
        _check_sizes(self.config, state["sizes"])
        self.move_state(None)
        for drive in self.drives:
            if given := state.get("given", {}).get(drive.name):
                _check_sizes(drive, {name: given[name] for name in drive.fixed_sizes if name in given})
        self._shelved = {name: saved for name, saved in state["views"].items() if name not in self.views}
        for name in self.views.keys() & state["views"].keys():
            self.views[name].load_state_dict(state["views"][name])
        for number, drive in enumerate(self.drives):
            if drive.name in state["drives"]:
                drive.load_state_dict(state["drives"][drive.name])
                drive.weight, self.means[number] = float(self.base_weights[number]), state["means"][drive.name]
        self._take_up_changes(state.get("given", {}))
        if state.get("n_envs") != self.n_envs:
            self._resize(self.n_envs)


def _check_sizes(owner: CircuitConfig | Drive, sizes: dict[str, int]) -> None:
    for name, fixed in sizes.items():
        if (size := getattr(owner, name)) != fixed:
            raise ValueError(f"{name}={size} differs from the size that the circuit was born with. Use {name}={fixed}.")


def _read_learning(drive: Drive, steps: Steps) -> Reading:
    """An added drive may train a network of its own while it is read."""
    with th.inference_mode(False), th.enable_grad():
        reading = drive.read(steps)
    return reading if isinstance(reading, Reading) else Reading(reading, reading)


def _read_checked(drive: Drive, steps: Steps, like: Array) -> Reading:
    """A reading of steps in NumPy, in arrays ``like`` the circuit's."""
    reading = _read_learning(drive, steps)
    parts: list[Any] = [part.numpy(force=True) if isinstance(part, th.Tensor) else part for part in reading]
    for values in parts[: 2 if reading.ending is None else 3]:
        if np.shape(values) != steps.valid.shape or not np.isfinite(np.asarray(values, float)[steps.valid]).all():
            raise ValueError(
                f"The drive {drive.name!r} returned {values!r}. "
                f"Return finite values of shape (T, N) = {steps.valid.shape}."
            )
    parts = [part if part is None else beside(like, np.array(part, float)) for part in parts]
    return Reading(*parts)
